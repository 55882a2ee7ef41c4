"""Bands and diagonals. They select and never multiply by a mask, so NaN stays where it is."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.dtypes import at_least_float32, common_dtype, promote
from maxjax._kit.op import Spec
from maxjax._kit.padding import fit, is_padded, true_shape, true_size
from maxjax._kit.roles import DeviceLike, DTypeLike, Operand, Size
from maxjax._kit.shapes import check_min_rank, is_static, show
from maxjax._kit.sizes import check_not_negative
from maxjax._kit.traits import PARALLEL, SIZED, Mixes
from maxjax._types.arrays import Shaped
from maxjax._types.defaults import resolve_dtype
from maxjax._types.dim import Dim, Length
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.combining import into
from maxjax.ops._shared.reducing import countable
from maxjax.ops._shared.sharding import partitioned, sharded_alike, splits


@op_with(axes=PARALLEL)
def band_part(
    x: Operand, num_lower: int | None = None, num_upper: int | None = None, exclude: bool = False
) -> Array:
    """Keeps a band around the diagonal of the last two axes, and zeroes the rest.

    Args:
        num_lower: How many diagonals below the main one are in the band. None or -1 means all.
        num_upper: The same above it.
        exclude: Zero the band and keep the rest.

    Example:
        >>> F.band_part(jnp.array([[1, 2], [3, 4]]), num_upper=0).tolist()
        [[1, 0], [3, 4]]
    """
    check_min_rank(2, x=x)
    below, above = _band_width(num_lower, "num_lower"), _band_width(num_upper, "num_upper")
    in_band = (_diagonals(x.shape) >= -below) & (_diagonals(x.shape) <= above)
    return lax.select(*sharded_alike(~in_band if exclude else in_band, x, jnp.zeros_like(x)))


def _band_width(count: int | None, argument: str) -> int:
    unbounded = jnp.iinfo(jnp.int32).max
    if count is None or count == -1:
        return unbounded
    if count < 0:
        raise ArgumentError(f"{argument} must be 0 or more, or None or -1 for all, got {count}.")
    return min(count, unbounded)


@op_with(axes=SIZED)
def tril(x: Operand, k: int = 0) -> Array:
    """Keeps the lower triangle of the last two axes, and zeroes what is above diagonal `k`.

    Args:
        k: An int or a dim. 0 is the main diagonal, and those above it are positive.

    Example:
        >>> F.tril(jnp.array([[1, 2], [3, 4]])).tolist()
        [[1, 0], [3, 4]]
    """
    check_min_rank(2, x=x)
    return lax.select(*sharded_alike(_diagonals(x.shape) <= _offset(k), x, jnp.zeros_like(x)))


@op_with(axes=SIZED)
def triu(x: Operand, k: int = 0) -> Array:
    """Keeps the upper triangle of the last two axes, and zeroes what is below diagonal `k`.

    Diagonals are numbered as in `tril`.

    Example:
        >>> F.triu(jnp.array([[1, 2], [3, 4]]), 1).tolist()
        [[0, 2], [0, 0]]
    """
    check_min_rank(2, x=x)
    return lax.select(*sharded_alike(_diagonals(x.shape) >= _offset(k), x, jnp.zeros_like(x)))


@composite
def eye(
    n: Size,
    m: Size | None = None,
    k: int = 0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Array:
    """Returns a matrix of zeros with ones on a diagonal, in the default dtype unless one is given.

    Args:
        n: The number of rows.
        m: The number of columns, by default `n`.
        k: The diagonal, numbered as in `tril`.

    Example:
        >>> F.eye(2, 3, k=1).tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    return _eye(n, n if m is None else m, k, resolve_dtype(dtype, device), device)


@op_with(axes=SIZED)
def _eye(n: Size, m: Size, k: int, dtype: DTypeLike, device: DeviceLike | None) -> Array:
    check_not_negative(n=n, m=m)
    return (_diagonals((n, m)) == _offset(k)).astype(dtype)


def _diagonals(shape: tuple[int, ...]) -> Array:
    """Returns the number of the diagonal that each element is on."""
    row, column = (lax.broadcasted_iota(jnp.int32, shape, len(shape) - i) for i in (2, 1))
    return column - row


def _offset(k: int) -> Array:
    most = jnp.iinfo(jnp.int32).max
    return jnp.asarray(max(-most, min(k, most)) if type(k) is int else true_size(k))


def _diagonal_shape(x: Shaped) -> tuple[Length, ...]:
    check_min_rank(2, x=x)
    *batch, rows, columns = x.shape
    if rows == columns:
        return (*batch, rows)
    if isinstance(rows, Dim) or isinstance(columns, Dim):
        # A Dim has no `min`. This quotient is 1 if there are more rows than columns, else 0.
        is_tall = 2 * rows // (rows + columns + 1)
        return (*batch, rows - is_tall * (rows - columns))
    return (*batch, jax.core.min_dim(rows, columns))


def _diagonal_of(x: Array) -> Array:
    positions = jnp.arange(_diagonal_shape(x)[-1])
    return partitioned([*splits(x)[:-2], None], lambda x, at: x[..., at, at], x, positions)


@op_with(rule=lambda x: Spec(_diagonal_shape(x), x.dtype), axes=PARALLEL)
def diagonal(x: Operand) -> Array:
    """Returns the main diagonal of the last two axes: `[..., m, n]` gives `[..., min(m, n)]`.

    Example:
        >>> F.diagonal(jnp.array([[1, 2, 3], [4, 5, 6]])).tolist()
        [1, 5]
    """
    return _diagonal_of(x)


@op_with(axes=Mixes((-2, -1), 0))
def trace(x: Operand) -> Array:
    """Adds up the main diagonal of the last two axes, which the result lacks, as `sum` would.

    Example:
        >>> F.trace(jnp.array([[1, 2], [3, 4]])).tolist()
        5
    """
    terms = countable(_diagonal_of(x))
    return jnp.sum(at_least_float32(terms), -1, promote_integers=False).astype(terms.dtype)


@op_with(axes=PARALLEL)
def diag_embed(x: Operand) -> Array:
    """Makes each vector the diagonal of a matrix of zeros: `[..., n]` gives `[..., n, n]`.

    Example:
        >>> F.diag_embed(jnp.array([1, 2])).tolist()
        [[1, 0], [0, 2]]
    """
    check_min_rank(1, x=x)
    return _embed(x)


def _embed(x: Array) -> Array:
    shape = (*x.shape, x.shape[-1])
    on_diagonal = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=bool), shape)
    return jnp.where(on_diagonal, x[..., None], jnp.zeros((), x.dtype))


def _set_diagonal_rule(x: Shaped, diagonal: Shaped) -> Spec:
    needed = _diagonal_shape(x)
    rows, columns = x.shape[-2:]
    # Which of two different sizes is the smaller is open while either has only a name.
    compared = len(needed) if rows == columns or is_static(needed[-1]) else -1
    if len(diagonal.shape) != len(needed) or tuple(diagonal.shape[:compared]) != needed[:compared]:
        raise ShapeError(f"diagonal must have shape {show(needed)}, got {show(diagonal.shape)}.")
    return Spec(x.shape, common_dtype(x, diagonal))


@op_with(rule=_set_diagonal_rule, axes=SIZED)
def set_diagonal(x: Operand, diagonal: Operand) -> Array:
    """Returns `x` with the main diagonal of its last two axes replaced.

    Args:
        x: `[..., m, n]`.
        diagonal: `[..., min(m, n)]`.

    Example:
        >>> F.set_diagonal(jnp.array([[1, 2], [3, 4]]), jnp.array([0, 9])).tolist()
        [[0, 2], [3, 9]]
    """
    if is_padded(*true_shape(x), *true_shape(diagonal)):
        diagonal = fit(diagonal, (*x.shape[:-2], min(x.shape[-2:])))
    x, diagonal = promote(x, diagonal)
    _set_diagonal_rule(x, diagonal)
    positions = jnp.arange(diagonal.shape[-1])
    at = (..., positions, positions)
    return into(lambda x, at, new: x.at[at].set(new, unique_indices=True), x, at, diagonal)


@op_with(axes=PARALLEL)
def tensor_diag(x: Operand) -> Array:
    """Returns zeros of shape `x.shape + x.shape` with `x[i]` at `[*i, *i]`, for every index i.

    Example:
        >>> F.tensor_diag(jnp.array([[1, 2]])).tolist()
        [[[[1, 0]], [[0, 2]]]]
    """
    check_min_rank(1, x=x)
    return _embed(x.ravel()).reshape(x.shape * 2)


@op_with(axes=PARALLEL)
def tensor_diag_part(x: Operand) -> Array:
    """Undoes `tensor_diag`: of a tensor of shape S + S, returns `x[*i, *i]` for each index i of S.

    Example:
        >>> F.tensor_diag_part(jnp.array([[[[1, 2]], [[3, 4]]]])).tolist()
        [[1, 4]]
    """
    check_min_rank(2, x=x)
    half = x.shape[: x.ndim // 2]
    if x.shape != half * 2:
        raise ShapeError(f"the shape of x must be the same sizes twice over, got {show(x.shape)}.")
    size = math.prod(half)
    return _diagonal_of(x.reshape(size, size)).reshape(half)
