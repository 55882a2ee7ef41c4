"""Attention that reads keys and values where they lie, and the store into a cache before it."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._ir.program import Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Packed, Stored, unpack
from maxjax._kit.padding import known_as, true_shape, true_size
from maxjax._kit.roles import DTypeLike, Exact, Mask
from maxjax._kit.shapes import is_static
from maxjax._kit.traits import SIZED, Arguments, Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.ops._tuned.native.calling import FLOATS, call_handler, kernels_for, run_kernel
from maxjax.ops.attention import scaled_dot_product_attention
from maxjax.ops.caching import append, cached_attention, what_to_append, written

_NO_LIMIT = 2**31 - 1  # a window that hides only later keys

# Which axes of an array are the batch, the time, the heads and the dim. An array of a lower rank
# counts as having leading axes of size 1.
_Axes = tuple[int, ...]


def _as_kept(x: Stored) -> Array:
    """The kernel reads a buffer of bfloat16 as the bits that it is kept as."""
    return x.bits if isinstance(x, Packed) else x


def _view(shape: Sequence[int], axes: _Axes) -> _Axes:
    return (*[1] * (4 - len(shape)), *shape, *axes)


def _in_order(kept: Array, like: Spec, axes: _Axes) -> Array:
    """Returns keys or values as the op's body takes them. `like` has their true shape."""
    x = kept.view(like.dtype)[(None,) * (4 - kept.ndim)].transpose(axes)
    return known_as(x, [_size(like.shape, axis) for axis in axes])


def _size(shape: Sequence[Length], axis: int) -> Length:
    return ((1,) * (4 - len(shape)) + tuple(shape))[axis]


def _call_kernel(
    kernels: str, result: Spec, arrays: Sequence[Array], scale: float | None, **attributes: object
) -> Array:
    query, *others = arrays
    scale = query.shape[3] ** -0.5 if scale is None else scale
    shape, query = tuple(map(int, result.shape)), query.astype(jnp.float32)
    y = call_handler(
        "attend", kernels, shape, query, *others, scale=np.float32(scale), **attributes
    )
    return y.astype(result.dtype)


def _attention_type(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    mask: object,
    key_axes: _Axes,
    value_axes: _Axes,
    dtype: np.dtype,
    *_: object,
) -> Spec:
    return Spec((*query.shape[:3], _size(value.shape, value_axes[3])), dtype)


def _attention(
    query: Exact,
    key: Exact,
    value: Exact,
    mask: Mask | None,
    key_axes: _Axes,
    value_axes: _Axes,
    dtype: DTypeLike,
    is_causal: bool,
    scale: float | None,
    kernels: str,
) -> Array:
    result = _attention_type(query, key, value, mask, key_axes, value_axes, dtype)
    batch, length = map(true_size, true_shape(query)[:2])
    counts = jnp.where(jnp.arange(query.shape[0]) < batch, length, 0)
    key_count = true_size(_size(true_shape(key), key_axes[1]))
    spans = jnp.stack(jnp.broadcast_arrays(0, counts, key_count), 1).astype(jnp.int32)

    def kernel(query: Array, key: Array, value: Array, spans: Array, *mask: Array) -> Array:
        bias = (
            _as_bias(mask[0], int(_size(key.shape, key_axes[1])))
            if mask
            else jnp.zeros(0, jnp.float32)
        )
        layout = {
            "key_view": _view(key.shape, key_axes),
            "value_view": _view(value.shape, value_axes),
        }
        arrays, window = (query, key, value, spans, bias), _NO_LIMIT * is_causal
        return _call_kernel(kernels, result, arrays, scale, window=window, leaks=True, **layout)

    views = [(Spec(true_shape(x), x.dtype), y) for x, y in ((key, key_axes), (value, value_axes))]

    def body(query: Array, key: Array, value: Array, spans: Array, *mask: Array) -> Array:
        operands = query, _in_order(key, *views[0]), _in_order(value, *views[1])
        attend = functools.partial(inspect.unwrap(scaled_dot_product_attention), *operands)
        return attend(mask=mask[0] if mask else None, is_causal=is_causal, scale=scale)

    operands = unpack(query), _as_kept(key), _as_kept(value), spans
    return run_kernel(kernel, body, result, *operands, *([] if mask is None else [unpack(mask)]))


def _as_bias(mask: Array, keys: int) -> Array:
    bias = jnp.where(mask, 0, -jnp.inf) if mask.dtype == jnp.bool_ else mask
    if mask.dtype == jnp.float64:  # only -inf hides a key, so no finite bias may round to it
        bias = jnp.where(jnp.isneginf(mask), mask, jnp.maximum(mask, np.finfo(np.float32).min))
    bias = bias.astype(jnp.float32)[(None,) * (4 - mask.ndim)]
    return jnp.broadcast_to(bias, (*bias.shape[:3], keys))


def _suits(site: Site, query: Use, *others: Use) -> bool:
    are_floats = all(x.dtype in FLOATS for x in (query, *others))
    sizes = (*query.shape[2:], site.node.outputs[0].shape[3])
    return bool(kernels_for(site)) and are_floats and all(is_static(n) and n > 0 for n in sizes)


def _as_it_lies(site: Site, x: Use) -> tuple[Use, _Axes]:
    """Returns the array that `x` is a view of, so that XLA need not copy it."""
    source, axes = site.viewed(x)
    if len(source.shape) > 4:
        return x, (0, 1, 2, 3)
    known = [None if axis is None else axis + 4 - len(source.shape) for axis in axes]
    spare = (axis for axis in range(4) if axis not in known)
    return source, tuple(next(spare) if axis is None else axis for axis in known)


def _plain(
    site: Site, query: Use, key: Use, value: Use, mask: Use | None, **options: object
) -> Arguments | None:
    if not (_suits(site, query, key, value) and is_static(key.shape[2])):
        return None
    (key, key_axes), (value, value_axes) = _as_it_lies(site, key), _as_it_lies(site, value)
    operands = {"query": query, "key": key, "value": value, "mask": mask}
    types = {"key_axes": key_axes, "value_axes": value_axes, "dtype": site.node.outputs[0].dtype}
    return {**operands, **types, **options, "kernels": kernels_for(site)}


def _cached_type(query: Shaped, keys: Shaped, values: Shaped, *_: object) -> Spec:
    return Spec((*query.shape[:3], values.shape[1]), query.dtype)


def _cached_attention(
    query: Exact,
    keys: Exact,
    values: Exact,
    span: Exact,
    scale: float | None,
    window: int | None,
    kernels: str,
) -> Array:
    result, dtype = _cached_type(query, keys, values), keys.dtype
    starts, counts = span.astype(jnp.int32)
    counts = jnp.minimum(counts, true_size(true_shape(query)[1]))
    spans = jnp.stack(jnp.broadcast_arrays(starts, counts, keys.shape[2]), 1).astype(jnp.int32)

    def kernel(query: Array, keys: Array, values: Array, spans: Array) -> Array:
        batch, heads = len(query), len(keys) // len(query)
        views = (_view((batch, heads, *x.shape[1:]), (0, 3, 1, 2)) for x in (keys, values))
        options = dict(
            zip(("key_view", "value_view"), views, strict=True), window=window or _NO_LIMIT
        )
        arrays = query, keys, values, spans, jnp.zeros(0, jnp.float32)
        return _call_kernel(kernels, result, arrays, scale, leaks=False, **options)

    def body(query: Array, keys: Array, values: Array, spans: Array) -> Array:
        keys, values = (x.view(dtype) for x in (keys, values))
        return inspect.unwrap(cached_attention)(query, keys, values, spans.T[:2], scale, window)

    return run_kernel(kernel, body, result, unpack(query), _as_kept(keys), _as_kept(values), spans)


def _cached(site: Site, **arguments: Use) -> Arguments | None:
    suits = _suits(site, arguments["query"], arguments["keys"], arguments["values"])
    return {**arguments, "kernels": kernels_for(site)} if suits else None


def _append(buffer: Exact, new: Exact, span: Exact, check_room: bool, kernels: str) -> list[Stored]:
    spans = jnp.stack(what_to_append(buffer, new, unpack(span), check_room), 1).astype(jnp.int32)
    kept, dtype = _as_kept(buffer), buffer.dtype

    def kernel(kept: Array, new: Array, spans: Array) -> Array:
        new = new.astype(dtype).view(kept.dtype)
        return call_handler("append", kernels, kept.shape, kept, new, spans)

    def body(kept: Array, new: Array, spans: Array) -> Array:
        return unpack(written(kept.view(dtype), new, *spans.T)).view(kept.dtype)

    result = run_kernel(kernel, body, kept, kept, unpack(new), spans)
    return [Packed(result, dtype) if isinstance(buffer, Packed) else result]


def _appending(site: Site, **arguments: Use) -> Arguments | None:
    suits = kernels_for(site) and arguments["buffer"].dtype in FLOATS
    return {**arguments, "kernels": kernels_for(site)} if suits else None


_APPEND = dataclasses.replace(
    append, function=_append, rule=lambda buffer, *_: [Spec(buffer.shape, buffer.dtype)], id=""
)

RULES = [
    Rule([append], _appending, _APPEND),
    Rule(
        [scaled_dot_product_attention],
        _plain,
        Op(
            _attention,
            "attention",
            _attention_type,
            SIZED,
            rowwise=True,
            takes_packed=True,
            skips_padding=True,
        ),
    ),
    Rule(
        [cached_attention],
        _cached,
        Op(
            _cached_attention,
            "attention",
            _cached_type,
            Sized(exact="keys"),
            takes_packed=True,
            skips_padding=True,
        ),
    ),
]
