"""Reads and stores at points, whose coordinates on some axes are arrays that broadcast together.

The other axes are taken whole. In the *selection*, the axes of the points stand among those at
`position`, and `added` lists the axes of size 1 that `None` has put in.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import none_failed
from maxjax._kit.dtypes import check_bool, check_integer
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Stored, in_form_of
from maxjax._kit.padding import true_shape, with_tail
from maxjax._kit.roles import Exacts, Mask, Operand
from maxjax._kit.shapes import broadcast_shapes, check_axes
from maxjax._kit.sizes import check_broadcasts_to
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.ops._shared import combining
from maxjax.ops._shared.coordinates import own_positions, positions
from maxjax.ops._shared.rereading import rereading
from maxjax.ops._shared.sharding import partitioned, splits
from maxjax.ops.slicing import check_source_dtype


def _points_shape(indices: Sequence[Shaped]) -> tuple[Length, ...]:
    for index in indices:
        check_integer(**{"an index": index})
    return broadcast_shapes(**{f"index {i}": true_shape(x) for i, x in enumerate(indices)})  # type: ignore[arg-type]


def _selection_shape(
    shape: Sequence[Length],
    points: Sequence[Length],
    axes: Sequence[int],
    position: int,
    added: Sequence[int] = (),
) -> tuple[Length, ...]:
    check_axes(axes, len(shape))
    sizes = [size for axis, size in enumerate(shape) if axis not in axes]
    sizes[position:position] = points
    for axis in added:
        sizes.insert(axis, 1)
    return tuple(sizes)


def _where_jax_puts_points(axes: Sequence[int]) -> int:
    return min(axes) if max(axes) - min(axes) == len(axes) - 1 else 0


def _moved(x: Array, count: int, old: int, new: int) -> Array:
    return jnp.moveaxis(x, range(old, old + count), range(new, new + count))


def _key(rank: int, axes: Sequence[int], coordinates: Sequence[Array]) -> combining.Coordinates:
    given = dict(zip(axes, coordinates, strict=True))
    return tuple(given.get(axis, slice(None)) for axis in range(rank))


def _read_rule(x: Spec, indices: list[Spec], axes: Sequence[int], position: int) -> Spec:
    return Spec(_selection_shape(x.shape, _points_shape(indices), axes, position), x.dtype)


@op_with(name="index", rule=_read_rule, axes=SIZED)
def read_points(x: Operand, indices: Exacts, axes: Sequence[int], position: int) -> Array:
    points = _points_shape(indices)
    coordinates = [
        positions(index, true_shape(x), axis) for index, axis in zip(indices, axes, strict=True)
    ]
    if 0 in (shape := _selection_shape(x.shape, points, axes, position)):
        return jnp.zeros(shape, x.dtype)

    @rereading
    def take(x: Array, coordinates: list[Array]) -> Array:
        taken = x.at[_key(x.ndim, axes, coordinates)].get(mode="fill")
        return _moved(taken, len(points), _where_jax_puts_points(axes), position)

    result = [split for axis, split in enumerate(splits(x)) if axis not in axes]
    result[position:position] = [None] * len(points)
    return partitioned(result, take, x, coordinates)


def _source_shape(
    destination: Shaped,
    source: Shaped,
    indices: Sequence[Shaped],
    mask: Shaped | None,
    axes: Sequence[int],
    position: int,
    added: Sequence[int],
) -> tuple[Length, ...]:
    """Checks a store, and returns the shape that its source broadcasts to."""
    check_source_dtype(source, destination.dtype)
    points = _points_shape(indices) if indices else ()
    if mask is not None:
        check_bool(mask=mask)
        points = (1,)
    shape = _selection_shape(destination.shape, points, axes, position, added)
    check_broadcasts_to(shape, source=source)
    return shape


def _write_rule(destination: Spec, *rest: object) -> list[Spec]:
    _source_shape(destination, *rest)  # type: ignore[arg-type]
    return [destination]


def _write(
    destination: Operand,
    source: Operand,
    indices: Exacts,
    mask: Mask | None,
    axes: Sequence[int],
    position: int,
    added: Sequence[int],
) -> list[Stored]:
    """Stores at the points, unless one is out of range or an earlier check of the run has failed.

    A `mask` spans the last of `axes`, beside scalar indices alone. Its points all get the same
    values, so their number need not be known.
    """
    shape = _source_shape(destination, source, indices, mask, axes, position, added)
    sizes = true_shape(destination)
    points = _points_shape(indices) if mask is None else true_shape(mask)
    coordinates = [positions(x, sizes, axis) for x, axis in zip(indices, axes, strict=False)]
    if 0 in (*destination.shape, *points):
        return [destination]
    writes = jnp.ones(points, bool) if mask is None else mask
    writes = with_tail(writes, False, shape=points)
    writes = writes if (ok := none_failed()) is None else writes & ok
    if mask is not None:
        coordinates += [own_positions(mask.shape, axis) for axis in range(mask.ndim)]
    coordinates[-1] = jnp.where(writes, coordinates[-1], destination.shape[axes[-1]])
    start = _where_jax_puts_points(axes)

    def update(old: Array, new: Array) -> Array:
        new = lax.squeeze(jnp.broadcast_to(new, shape), added)
        if mask is not None:
            new = jnp.expand_dims(new, range(position + 1, position + mask.ndim))
        new = _moved(new, len(points), position, start)
        if mask is not None and not indices:  # a select takes a fraction of a scatter's time
            after = range(mask.ndim, old.ndim - start)
            return jnp.where(jnp.expand_dims(writes, after), new, old)
        return combining.into(combining.replace, old, _key(old.ndim, axes, coordinates), new)

    return [jax.tree.map(update, destination, in_form_of(destination, source))]


write_points = Op(
    _write, "index", _write_rule, SIZED, updates=1, takes_packed=True, id="write_points"
)
