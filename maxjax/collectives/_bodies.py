"""JAX's collectives on a mapped axis, mended where they are inexact or fail under `jax.vmap`."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from maxjax._kit.dtypes import at_least_float32, is_complex, is_float


def is_vmapped(axis_name: Hashable) -> bool:
    """Whether the axis is one of `jax.vmap`, whose ranks are rows of one array."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return not set(names) & set(jax.sharding.get_abstract_mesh().manual_axes)


def stacked(x: Array, axis_name: Hashable) -> Array:
    """Returns every rank's array, along a new first axis."""
    if not is_vmapped(axis_name):  # only the tiled form is lowered for symbolic sizes
        return lax.all_gather(x[None], axis_name, tiled=True)
    stack, own = lax.all_gather(x, axis_name), jax.typeof(x).sharding
    if not own.mesh.explicit_axes:
        return stack
    # Under vmap the new axis is still sharded as the mapped one, which no result may repeat.
    return jax.sharding.reshard(stack, own.update(spec=PartitionSpec(None, *own.spec)))


def summable(x: Array) -> Array:
    return x.astype(jnp.int32) if x.dtype == jnp.bool_ else at_least_float32(x)


def total(x: Array, axis_name: Hashable) -> Array:
    if is_vmapped(axis_name):  # JAX's own rule fails on symbolic sizes and explicit mesh axes
        return stacked(x, axis_name).sum(0, dtype=x.dtype)
    return lax.psum(x, axis_name)


def _turned(bits: Array) -> Array:
    """Maps the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def extreme(x: Array, axis_name: Hashable, largest: bool) -> Array:
    """Floats travel as integers, because a backend's own maximum may drop a NaN."""
    if is_float(x.dtype):
        limits = np.iinfo(f"int{8 * x.dtype.itemsize}")
        keys = _turned(lax.bitcast_convert_type(x, limits.dtype))
        keys = jnp.where(jnp.isnan(x), limits.max if largest else limits.min, keys)
        return lax.bitcast_convert_type(_turned(extreme(keys, axis_name, largest)), x.dtype)
    if is_vmapped(axis_name):  # JAX's own rule fails on symbolic sizes and explicit mesh axes
        return (jnp.max if largest else jnp.min)(stacked(x, axis_name), 0)
    return (lax.pmax if largest else lax.pmin)(x, axis_name)


@extreme.defjvp
def _extreme_jvp(
    axis_name: Hashable, largest: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    result = extreme(x, axis_name, largest)
    if not is_float(x.dtype):
        return result, tangent
    wins = x == result
    ties = total(wins.astype(x.dtype), axis_name)
    return result, total(jnp.where(wins, tangent, 0), axis_name) / ties


def _position(axis_name: Hashable) -> Array:
    index = lax.axis_index(axis_name)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return index
    return jax.sharding.reshard(index, PartitionSpec())  # under vmap it belongs to no mesh


def _sum_of_root(x: Array, axis_name: Hashable, root: int) -> Array:
    own = jnp.where(_position(axis_name) == root, x, jnp.zeros_like(x))
    return total(summable(own), axis_name).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def from_root(x: Array, axis_name: Hashable, root: int) -> Array:
    """Broadcasts the root rank's array.

    XLA has no broadcast on CPUs, so this sums. Summing bits keeps -0.0 and subnormals.
    """
    if is_complex(x.dtype):
        return lax.complex(*from_root(jnp.stack([x.real, x.imag]), axis_name, root))
    if not jnp.issubdtype(x.dtype, jnp.floating) or jnp.finfo(x.dtype).bits < 8:
        return _sum_of_root(x, axis_name, root)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_sum_of_root(bits, axis_name, root), x.dtype)


@from_root.defjvp
def _from_root_jvp(
    axis_name: Hashable, root: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    result, (tangent,) = from_root(*primals, axis_name, root), tangents
    if tangent.dtype == jax.dtypes.float0:
        return result, tangent
    return result, _sum_of_root(tangent, axis_name, root)


def own_row(rows: Array, axis_name: Hashable, choices: Sequence[int]) -> Array:
    """Returns row `choices[rank]` on each rank."""
    # A gather would have no sharding under vmap, on a mesh with explicit axes.
    position, own = _position(axis_name), rows[choices[0]]
    for rank, choice in enumerate(choices):
        own = jnp.where(position == rank, rows[choice], own)
    return own


def permuted(x: Array, axis_name: Hashable, pairs: Sequence[tuple[int, int]]) -> Array:
    if not pairs:
        return jnp.zeros_like(x)
    if not is_vmapped(axis_name):
        return lax.ppermute(x, axis_name, pairs)
    # Under vmap, JAX takes only a permutation of all the ranks.
    count, sources = lax.axis_size(axis_name), {target: source for source, target in pairs}
    rows = jnp.concatenate([stacked(x, axis_name), jnp.zeros_like(x)[None]])
    return own_row(rows, axis_name, [sources.get(rank, count) for rank in range(count)])
