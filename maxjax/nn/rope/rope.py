"""Rotary position embeddings, as in RoFormer."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch.define import named_in_errors, op, op_with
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
from maxjax._types.defaults import resolve_dtype
from maxjax.errors import ArgumentError, OutOfRangeError, ShapeError
from maxjax.nn._checks import count
from maxjax.nn._loading import as_parameter
from maxjax.nn.module import Module
from maxjax.tensor import Tensor

__all__ = [
    "RotaryEmbedding",
    "TransposedRotaryEmbedding",
    "embed",
    "positional_embedding",
    "rotate",
    "theta",
]


def _frequencies(dim: int, base: float) -> np.ndarray:
    dim = count("rope", "dim", dim)
    if dim % 2:
        raise ArgumentError(f"dim must be even, since elements rotate in pairs, got {dim}.")
    if not base > 0:
        raise ArgumentError(f"base must be positive, got {base}.")
    return float(base) ** -(np.arange(0, dim, 2) / dim)


def _table(frequencies: np.ndarray, length: int, scale: float = 1.0) -> Tensor:
    """Frequencies stay in float32 at least: a 16-bit one is a radian off within 500 positions."""
    dtype = resolve_dtype()
    precise = Tensor(frequencies.astype(np.float64 if dtype.size_in_bits == 64 else np.float32))
    return (embed(precise, length) * scale).cast(dtype)


@named_in_errors
def theta(dim: int, base: float) -> Tensor:
    """Returns the `dim / 2` frequencies `base ** (-2 * i / dim)`, in the default dtype.

    Example:
        >>> theta(4, 16.0).tolist()
        [1.0, 0.25]
    """
    return Tensor(_frequencies(dim, base).astype(resolve_dtype().dtype))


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


@named_in_errors
def positional_embedding(dim: int, base: float, max_sequence_length: int) -> Tensor:
    """Returns `embed(theta(dim, base), max_sequence_length)`: a `RotaryEmbedding`'s weight.

    Example:
        >>> print(positional_embedding(8, 10000.0, 128).shape)
        [128, 4, 2]
    """
    return _table(_frequencies(dim, base), max_sequence_length)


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


@op_with(name="RotaryEmbedding", rule=_rotate_rule, axes=Sized(exact="weight"))
def _rotate(x: Operand, weight: Operand, start_pos: Exact, adjacent: bool) -> Array:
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


class RotaryEmbedding(Module[..., Any]):
    """Rotates adjacent pairs of a `[batch, length, heads, dim]` input by their position's angles.

    Call it with `x` and, when decoding, `start_pos`: the position of the first element, as an
    int, a dim or a tensor. The result has the dtype of `x`.

    Args:
        weight: `[max_sequence_length, dim / 2, 2]` cosines and sines, as `positional_embedding`
            gives. It is a parameter.

    Example:
        >>> quarter_turns = Tensor([[[1, 0]], [[0, 1]]])
        >>> RotaryEmbedding(quarter_turns)(Tensor([[[[3, 4]]]]), start_pos=1).tolist()
        [[[[-4.0, 3.0]]]]
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = as_parameter("weight", weight)
        if self.weight.rank != 3 or self.weight.shape[2] != 2:
            raise ShapeError(
                f"{type(self).__name__}: weight must be [max_sequence_length, dim / 2, 2], got "
                f"{self.weight.shape}.\nMake it with rope.positional_embedding."
            )

    @property
    def dim(self) -> int:
        """The size of the input's last axis."""
        return 2 * int(self.weight.shape[1])

    @property
    def max_sequence_length(self) -> int:
        """The number of positions in the table."""
        return int(self.weight.shape[0])

    def forward(self, x: Any, start_pos: Any = 0) -> Tensor:
        return _rotate(x, self.weight, start_pos, adjacent=True)

    def __rich_repr__(self) -> Iterable[object]:
        yield "dim", self.dim
        yield "max_sequence_length", self.max_sequence_length


class TransposedRotaryEmbedding(RotaryEmbedding):
    """As `RotaryEmbedding`, but pairs element `i` with `i + dim / 2`, as `transformers` does."""

    def forward(self, x: Any, start_pos: Any = 0) -> Tensor:
        return _rotate(x, self.weight, start_pos, adjacent=False)
