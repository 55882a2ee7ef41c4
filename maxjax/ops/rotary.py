"""The ops behind rotary position embeddings: the table of angles, and the rotations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch.define import op, op_with
from maxjax._kit.checks import require
from maxjax._kit.dtypes import (
    allowed_dtype,
    as_float,
    at_least_float32,
    check_integer,
    check_real,
    index_dtype,
    is_float,
)
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_shape, true_size
from maxjax._kit.roles import Exact, Operand, Size
from maxjax._kit.shapes import at_most, check_rank, show
from maxjax._kit.sizes import check_broadcasts_to, check_not_negative
from maxjax._kit.traits import Parallel, Sized
from maxjax._types.arrays import Shaped
from maxjax.errors import OutOfRangeError, ShapeError


@op
def embed(frequencies: Operand, max_sequence_length: Size) -> Array:
    """Returns the cosine and sine of each position times each frequency.

    The shape is `[max_sequence_length, len(frequencies), 2]`. Angles are computed in float64.

    Example:
        >>> embed(Tensor([0.0]), 2).tolist()
        [[[1.0, 0.0]], [[1.0, 0.0]]]
    """
    check_rank(1, frequencies=frequencies)
    check_not_negative(max_sequence_length=max_sequence_length)
    wide = allowed_dtype(np.float64)
    angles = jnp.outer(jnp.arange(max_sequence_length, dtype=wide), frequencies.astype(wide))
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], -1).astype(as_float(frequencies).dtype)


def _rotate_rule(x: Any, weight: Shaped, start_pos: Any, adjacent: bool) -> Spec:
    positions, pairs, _ = weight.shape
    if x.ndim != 4 or x.shape[3] != 2 * pairs:
        raise ShapeError(f"x must be [batch, length, heads, {2 * pairs}], got {show(x.shape)}.")
    check_integer(start_pos=start_pos)
    if any(size != 1 for size in start_pos.shape):
        raise ShapeError(f"start_pos must be one integer, got shape {show(start_pos.shape)}.")
    if not at_most(x.shape[1], positions):
        raise OutOfRangeError(f"x has length {x.shape[1]}, but max_sequence_length is {positions}.")
    return Spec(x.shape, x.dtype if is_float(x.dtype) else np.dtype(np.float32))


@op_with(id="rotate", name="RotaryEmbedding", rule=_rotate_rule, axes=Sized(exact="weight"))
def rotate_from(x: Operand, weight: Operand, start_pos: Exact, adjacent: bool) -> Array:
    check_real(x=x)
    dtype = _rotate_rule(x, weight, start_pos, adjacent).dtype
    positions, length = weight.shape[0], x.shape[1]
    start = start_pos.reshape(()).astype(index_dtype())
    require(
        (start >= 0) & (start + true_size(true_shape(x)[1]) <= positions),
        f"positions from start_pos {{}} are out of range: max_sequence_length is {positions}.",
        start,
    )
    table = at_least_float32(as_float(weight)).at[start + jnp.arange(length), None]
    cos, sin = jnp.unstack(table.get(mode="fill", wrap_negative_indices=False), axis=-1)
    return _turned(x.astype(dtype), cos, sin, adjacent)


def _turned(x: Array, cos: Array, sin: Array, adjacent: bool) -> Array:
    pairs = cos.shape[-1]
    split, axis = ((pairs, 2), -1) if adjacent else ((2, pairs), -2)
    first, second = jnp.unstack(at_least_float32(x).reshape(*x.shape[:3], *split), axis=axis)
    rotated = jnp.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return rotated.reshape(x.shape).astype(x.dtype)


def _by_angles_rule(x: Shaped, cos: Shaped, sin: Shaped, *, adjacent: bool) -> Spec:
    check_real(x=x, cos=cos, sin=sin)
    if len(x.shape) != 4 or not cos.shape or x.shape[3] != 2 * cos.shape[-1]:
        raise ShapeError(
            "x must be [batch, length, heads, dim] and cos [batch, length, dim / 2], "
            f"got {show(x.shape)} and {show(cos.shape)}."
        )
    check_broadcasts_to((*x.shape[:2], cos.shape[-1]), cos=cos, sin=sin)
    return Spec(x.shape, x.dtype if is_float(x.dtype) else np.dtype(np.float32))


@op_with(
    id="rotate_by_angles", rule=_by_angles_rule, axes=Parallel(exact=lambda x, **_: x.shape[3:])
)
def rotate(x: Exact, cos: Exact, sin: Exact, *, adjacent: bool = False) -> Array:
    """Rotates `[batch, length, heads, dim]` by angles that may differ for each row of the batch.

    Args:
        cos: With `sin`, those of the angles. Both broadcast to `[batch, length, dim / 2]`.
        adjacent: Pairs neighbours, and not element `i` with `i + dim / 2`.

    Example:
        >>> rotate(Tensor([[[[3, 4]]]]), cos=Tensor([0]), sin=Tensor([1])).tolist()
        [[[[-4.0, 3.0]]]]
    """
    dtype = _by_angles_rule(x, cos, sin, adjacent=adjacent).dtype
    cos, sin = (jnp.atleast_1d(part)[..., None, :] for part in (cos, sin))
    return _turned(x.astype(dtype), cos, sin, adjacent)
