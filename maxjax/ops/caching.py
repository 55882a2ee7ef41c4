"""The ops behind `nn.KVCache`.

A buffer is `[batch * heads, dim, capacity]`. In any other shape, even with a batch axis of 1, XLA's
CPU backend copies it on every token. A `span` is `[2, batch]`: how many positions each row holds,
and at most how many of a step's tokens are its own. The others only fill out the batch.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import none_failed, require
from maxjax._kit.dtypes import at_least_float32, index_dtype, precision
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Stored, in_form_of
from maxjax._kit.padding import true_shape, true_size
from maxjax._kit.roles import Exact
from maxjax._kit.shapes import is_static
from maxjax._kit.traits import Parallel, Sized
from maxjax._types.arrays import Shaped
from maxjax.ops.attention import scaled_dot_product_attention


def _starts_and_counts(span: Array, x: Array) -> tuple[Array, Array]:
    starts, counts = span.astype(index_dtype())
    return starts, jnp.minimum(counts, true_size(true_shape(x)[1]))


@op_with(rule=lambda span, x: Spec(x.shape[:2], index_dtype()), axes=Sized(exact="span"))
def token_positions(span: Exact, x: Exact) -> Array:
    starts, counts = _starts_and_counts(span, x)
    steps = jnp.arange(x.shape[1], dtype=starts.dtype)
    return jnp.where(steps < counts[:, None], starts[:, None] + steps, 0)


@op_with(rule=lambda span, x: Spec((x.shape[0], *x.shape[2:]), x.dtype), axes=Sized(exact="span"))
def last_of_each_row(span: Exact, x: Exact) -> Array:
    last = jnp.maximum(_starts_and_counts(span, x)[1] - 1, 0)
    if is_static(x.shape[1]) and x.shape[1] == 1:
        return x[:, 0]
    return x.at[jnp.arange(x.shape[0]), last].get(mode="promise_in_bounds")


def _append(buffer: Exact, new: Exact, span: Exact, check_room: bool) -> list[Stored]:
    return [written(buffer, new, *what_to_append(buffer, new, span, check_room))]


def what_to_append(
    buffer: Stored, new: Array, span: Array, check_room: bool
) -> tuple[Array, Array]:
    """Returns where each row's new tokens start, and how many: none once a check has failed."""
    starts, counts = _starts_and_counts(span, new)
    if check_room:
        capacity = buffer.shape[2]
        message = f"the cache is full: a row needs {{}} positions, and its capacity is {capacity}."
        require(starts + counts <= capacity, message, starts + counts)
    ok = none_failed()
    return starts, counts if ok is None else jnp.where(ok, counts, 0)


@jax.jit  # so that it is traced once for all layers
def written(buffer: Stored, new: Array, starts: Array, counts: Array) -> Stored:
    (batch, length, heads, dim), capacity = new.shape, buffer.shape[2]

    def as_window(old: Array, new: Array) -> Array:
        width = min(length, capacity)
        first = jnp.minimum(starts[0], capacity - width)  # so that all the window fits
        at = jnp.arange(width) - (starts[0] - first)
        new = new if length == 1 else jnp.take(new, at, 2, mode="clip")
        kept = lax.dynamic_slice_in_dim(old, first, width, 2)
        new = jnp.where((at >= 0) & (at < counts[0]), new, kept)
        return lax.dynamic_update_slice_in_dim(old, new, first, 2)

    def scattered(old: Array, new: Array) -> Array:
        steps = jnp.arange(length)
        at = jnp.where(steps < counts[:, None], starts[:, None] + steps, capacity)
        # Every axis is indexed, or XLA would transpose the buffer to bring those that are first.
        rows, columns = jnp.arange(batch * heads)[:, None, None], jnp.arange(dim)[:, None]
        return old.at[rows, columns, jnp.repeat(at, heads, 0)[:, None]].set(new, mode="drop")

    is_one_row = all(map(is_static, (batch, length, capacity))) and batch == 1
    new = new.astype(buffer.dtype).transpose(0, 2, 3, 1).reshape(batch * heads, dim, length)
    write = as_window if is_one_row else scattered
    return lax.optimization_barrier(jax.tree.map(write, buffer, in_form_of(buffer, new)))


def _append_rule(buffer: Shaped, new: Shaped, span: Shaped, check_room: bool) -> list[Spec]:
    return [Spec(buffer.shape, buffer.dtype)]


append = Op(
    _append,
    "KVCache",
    _append_rule,
    Sized(exact="buffer"),
    updates=1,
    takes_packed=True,
    id="cache_append",
)


def _attention_rule(
    query: Shaped, keys: Shaped, values: Shaped, span: Shaped, scale: object, window: object
) -> Spec:
    return Spec((*query.shape[:3], values.shape[1]), query.dtype)


@op_with(rule=_attention_rule, axes=Parallel(exact="keys"))
def cached_attention(
    query: Exact, keys: Exact, values: Exact, span: Exact, scale: float | None, window: int | None
) -> Array:
    """Attends to the keys and values that each row of the cache holds.

    The rows of the batch count as further heads, so that the buffers are read as they lie.
    """
    batch, length, heads, dim = query.shape
    own = span[0, :, None, None] + jnp.arange(length, dtype=np.int32)[:, None]
    behind = own - jnp.arange(keys.shape[2], dtype=np.int32)
    visible = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    is_one_row = is_static(batch) and batch == 1
    mixed = inspect.unwrap(scaled_dot_product_attention)(
        query.swapaxes(0, 1).reshape(1, length, batch * heads, dim),
        *(x.transpose(2, 0, 1)[None] for x in (keys, values)),
        mask=(visible if is_one_row else jnp.repeat(visible, heads, 0))[None],
        scale=scale,
    )
    mixed = mixed.reshape(length, batch, heads, values.shape[1]).swapaxes(0, 1).astype(query.dtype)
    # A hidden position has the weight 0, but 0 times an infinity that was left there is NaN.
    mixed = lax.cond(
        jnp.isnan(mixed).any(),
        lambda: _of_visible_alone(query, keys, values, visible, scale),
        lambda: mixed,
    )
    is_own = jnp.arange(length) < span[1, :, None]  # the other tokens only fill out the batch
    return jnp.where(is_own[..., None, None], mixed, 0)


def _of_visible_alone(
    query: Array, keys: Array, values: Array, visible: Array, scale: float | None
) -> Array:
    """Computes attention that no hidden position reaches, at the cost of copying the buffers."""
    batch, length, heads, dim = query.shape
    dtype = jnp.result_type(*map(at_least_float32, (query, keys)))
    keys, values = (x.astype(dtype).reshape(batch, -1, *x.shape[1:]) for x in (keys, values))
    groups = query.astype(dtype).reshape(batch, length, keys.shape[1], -1, dim)
    scores = jnp.einsum("blhgd,bhdc->blhgc", groups, keys, precision=precision())
    scores *= dim**-0.5 if scale is None else scale
    weights = jax.nn.softmax(jnp.where(visible[:, :, None, None], scores, -jnp.inf))
    finite = jnp.where(jnp.isfinite(values), values, 0)
    mixed = jnp.einsum("blhgc,bhdc->blhgd", weights, finite, precision=precision())
    for infinity in (jnp.inf, -jnp.inf):  # a NaN counts as both, whose sum it is
        is_it = (values == infinity) | jnp.isnan(values)
        seen = jnp.einsum("blc,bhdc->blhd", visible.astype(dtype), is_it.astype(dtype))
        mixed += jnp.where(seen > 0, infinity, 0)[:, :, :, None]
    return mixed.reshape(batch, length, heads, -1).astype(query.dtype)
