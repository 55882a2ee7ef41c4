"""Attention that reads keys and values where they lie."""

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
from maxjax._kit.traits import SIZED, Arguments
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.ops._shared.paged_attention import Scoring
from maxjax.ops._tuned.native.calling import FLOATS, call_handler, kernels_for, run_kernel
from maxjax.ops.attention import scaled_dot_product_attention
from maxjax.ops.caching import LONGEST

# Which axes of an array are the batch, the time, the heads and the dim. An array of a lower rank
# counts as having leading axes of size 1.
Axes = tuple[int, ...]


def as_kept(x: Stored) -> Array:
    """The kernel reads a buffer of bfloat16 as the bits that it is kept as."""
    return x.bits if isinstance(x, Packed) else x


def view_of(shape: Sequence[int], axes: Axes) -> Axes:
    return (*[1] * (4 - len(shape)), *shape, *axes)


def _in_order(kept: Array, like: Spec, axes: Axes) -> Array:
    """Returns keys or values as the op's body takes them. `like` has their true shape."""
    x = kept.view(like.dtype)[(None,) * (4 - kept.ndim)].transpose(axes)
    return known_as(x, [size_along(like.shape, axis) for axis in axes])


def size_along(shape: Sequence[Length], axis: int) -> Length:
    return ((1,) * (4 - len(shape)) + tuple(shape))[axis]


def own_pages(batch: int) -> Array:
    """Returns the table of sequences that are each one page."""
    return jnp.arange(batch, dtype=jnp.int32)[:, None]


def call_attend(
    kernels: str,
    result: Spec,
    query: Array,
    pages: Sequence[Array],
    scoring: Scoring,
    **attributes: object,
) -> Array:
    """`pages` has the keys, the values, the spans, the table and the two parts."""
    scale = query.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    query = query.astype(jnp.float32)[(None,) * (4 - query.ndim)]
    bias = None if scoring.bias is None else _as_bias(scoring.bias)
    extras = (jnp.zeros(0) if x is None else x for x in (bias, scoring.sinks))
    y = call_handler(
        "attend",
        kernels,
        (*query.shape[:3], int(result.shape[-1])),
        query,
        *pages,
        *(x.astype(jnp.float32) for x in extras),
        scale=np.float32(scale),
        window=scoring.window or LONGEST * scoring.is_causal,
        chunk=scoring.chunk or LONGEST,
        **attributes,
    )
    return y.reshape(tuple(map(int, result.shape))).astype(result.dtype)


def _attention_type(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    mask: object,
    key_axes: Axes,
    value_axes: Axes,
    dtype: np.dtype,
    *_: object,
) -> Spec:
    return Spec((*query.shape[:3], size_along(value.shape, value_axes[3])), dtype)


def plain_attention(
    query: Exact,
    key: Exact,
    value: Exact,
    mask: Mask | None,
    key_axes: Axes,
    value_axes: Axes,
    dtype: DTypeLike,
    is_causal: bool,
    scale: float | None,
    kernels: str,
) -> Array:
    result = _attention_type(query, key, value, mask, key_axes, value_axes, dtype)
    if size_along(key.shape, key_axes[1]) == 0:
        return jnp.zeros(result.shape, result.dtype)
    batch, length = map(true_size, true_shape(query)[:2])
    counts = jnp.where(jnp.arange(query.shape[0]) < batch, length, 0)
    key_count = true_size(size_along(true_shape(key), key_axes[1]))
    firsts = jnp.arange(query.shape[0]) * query.shape[1]
    spans = jnp.stack(jnp.broadcast_arrays(firsts, counts, 0, key_count), 1).astype(jnp.int32)

    def kernel(query: Array, key: Array, value: Array, spans: Array, *mask: Array) -> Array:
        bias, part = mask[0][(None,) * (4 - mask[0].ndim)] if mask else None, jnp.int32(0)
        if bias is not None:
            keys = int(size_along(key.shape, key_axes[1]))
            bias = jnp.broadcast_to(bias, (*bias.shape[:3], keys))
        return call_attend(
            kernels,
            result,
            query,
            (key, value, spans, own_pages(len(query)), part, part),
            Scoring(scale, is_causal, None, None, None, bias),
            key_view=view_of(key.shape, key_axes),
            value_view=view_of(value.shape, value_axes),
            parts=1,
            leaks=True,
        )

    views = [(Spec(true_shape(x), x.dtype), y) for x, y in ((key, key_axes), (value, value_axes))]

    def body(query: Array, key: Array, value: Array, spans: Array, *mask: Array) -> Array:
        operands = query, _in_order(key, *views[0]), _in_order(value, *views[1])
        attend = functools.partial(inspect.unwrap(scaled_dot_product_attention), *operands)
        return attend(mask=mask[0] if mask else None, is_causal=is_causal, scale=scale)

    operands = unpack(query), as_kept(key), as_kept(value), spans
    return run_kernel(kernel, body, result, *operands, *([] if mask is None else [unpack(mask)]))


def _as_bias(mask: Array) -> Array:
    bias = jnp.where(mask, 0, -jnp.inf) if mask.dtype == jnp.bool_ else mask
    if mask.dtype == jnp.float64:  # only -inf hides a key, so no finite bias may round to it
        bias = jnp.where(jnp.isneginf(mask), mask, jnp.maximum(mask, np.finfo(np.float32).min))
    return bias


def suits_attention(site: Site, query: Use, *others: Use) -> bool:
    are_floats = all(x.dtype in FLOATS for x in (query, *others))
    sizes = (*query.shape[-2:], site.node.outputs[0].shape[-1])
    return bool(kernels_for(site)) and are_floats and all(is_static(n) and n > 0 for n in sizes)


def as_it_lies(site: Site, x: Use) -> tuple[Use, Axes]:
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
    if not (suits_attention(site, query, key, value) and is_static(key.shape[2])):
        return None
    (key, key_axes), (value, value_axes) = as_it_lies(site, key), as_it_lies(site, value)
    operands = {"query": query, "key": key, "value": value, "mask": mask}
    types = {"key_axes": key_axes, "value_axes": value_axes, "dtype": site.node.outputs[0].dtype}
    return {**operands, **types, **options, "kernels": kernels_for(site)}


_ATTENTION = Op(
    plain_attention,
    "attention",
    _attention_type,
    SIZED,
    rowwise=True,
    takes_packed=True,
    skips_padding=True,
)
RULES = [Rule([scaled_dot_product_attention], _plain, _ATTENTION)]
