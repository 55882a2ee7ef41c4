"""Keeps a sharding along a mesh's explicit axes, where JAX wants to be told how.

Without this an op that JAX refuses runs again on whole operands, on every device.
"""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax import Array

from maxjax.ops._shared.closures import on_arrays

# The mesh axes that each axis of an array is split over.
Splits = Sequence[str | tuple[str, ...] | None]


def splits(x: Array) -> Splits:
    return tuple(jax.typeof(x).sharding.spec)


def without(x: Array, axes: Iterable[int]) -> Splits:
    """Returns the splits of `x`, with some axes made whole."""
    whole = set(axes)
    return [None if axis in whole else split for axis, split in enumerate(splits(x))]


def sharded_alike(*arrays: Array) -> list[Array]:
    """Splits each axis of each array as another is split there, if both have the same size."""
    if len({jax.typeof(x).sharding for x in arrays}) == 1 or (mesh := _mesh(arrays)) is None:
        return list(arrays)
    axes = range(arrays[0].ndim)
    leaders = [next((x for x in arrays if splits(x)[axis]), arrays[0]) for axis in axes]

    def follow(x: Array) -> Array:
        wanted = [splits(y)[i] if y.shape[i] == x.shape[i] else None for i, y in enumerate(leaders)]
        return jax.sharding.reshard(x, _spec(wanted))

    with jax.sharding.use_abstract_mesh(mesh):
        return list(map(follow, arrays))


def partitioned(result: Splits, function: Callable[..., Array], *args: object) -> Array:
    """Calls a function, leaving it to XLA how to reach a result that is split as given.

    The function may not call `require`.
    """
    call, arrays = on_arrays(function, *args)
    if (mesh := _mesh(arrays)) is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=_spec(result))
        return automatic(call)(*arrays)


def _mesh(arrays: Iterable[Array]) -> jax.sharding.AbstractMesh | None:
    """Returns the mesh over which one of the arrays is split, if any is."""
    return next((jax.typeof(x).sharding.mesh for x in arrays if any(splits(x))), None)


def _spec(wanted: Splits) -> jax.P:
    """A mesh axis can split only one axis, so the first that wants it has it."""
    names = [{split} if isinstance(split, str) else set(split or ()) for split in wanted]
    is_taken = [any(own & other for other in names[:axis]) for axis, own in enumerate(names)]
    return jax.P(*(None if taken else split for split, taken in zip(wanted, is_taken, strict=True)))
