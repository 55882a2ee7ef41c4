"""JAX's collectives on a mapped axis, mended where they are inexact or fail under `jax.vmap`."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from maxjax._kit.dtypes import at_least_float32, is_complex, is_float
from maxjax._kit.shapes import is_static
from maxjax.collectives._forms import Form, form_of
from maxjax.ops._tuned._lowering import lowering


def is_vmapped(axis_name: Hashable) -> bool:
    """Whether the axis is one of `jax.vmap`, whose ranks are rows of one array."""
    return not _names(axis_name) & set(jax.sharding.get_abstract_mesh().manual_axes)


def _names(axis_name: Hashable) -> set[Hashable]:
    return set(axis_name) if isinstance(axis_name, tuple) else {axis_name}


def _form(collective: str, x: Array, axis_name: Hashable) -> Form:
    """Only an array of a known size, which each device holds whole, is moved in parts."""
    mesh = jax.sharding.get_abstract_mesh()
    is_local = mesh.are_all_axes_manual and _names(axis_name) <= set(mesh.manual_axes)
    size = x.size if is_local and is_static(x.size) else 0
    return form_of(collective, x.dtype, size, lax.axis_size(axis_name))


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


def _tracks_variance(axis_name: Hashable) -> bool:
    """Whether `shard_map` has `check_vma`, and so knows which values all ranks share."""
    return bool(jax.typeof(lax.axis_index(axis_name)).manual_axis_type.varying)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _shared(x: Array, axis_name: Hashable) -> Array:
    """As `stacked`, but like the result of an all-reduce, it is known to be the same everywhere."""
    to = "invarying" if _tracks_variance(axis_name) else "varying"
    return lax.all_gather(x[None], axis_name, tiled=True, to=to)


@_shared.defjvp
def _shared_jvp(
    axis_name: Hashable, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    if _tracks_variance(axis_name):
        return _shared(x, axis_name), _shared(tangent, axis_name)
    # The transpose of a gather would add up in 16 bits.
    copies = jnp.broadcast_to(at_least_float32(tangent), (lax.axis_size(axis_name), *x.shape))
    return _shared(x, axis_name), lax.all_to_all(
        copies.astype(x.dtype), axis_name, 0, 0, tiled=True
    )


def _in_parts(reduce: Callable[[Array], Array], x: Array, axis_name: Hashable) -> Array:
    """Has each rank reduce one part of all the arrays, along a first axis, and share the result."""
    count = lax.axis_size(axis_name)
    parts = jnp.pad(x.ravel(), (0, -x.size % count)).reshape(count, -1)
    own = reduce(lax.all_to_all(parts, axis_name, 0, 0, tiled=True)).astype(x.dtype)
    return _shared(own, axis_name).ravel()[: x.size].reshape(x.shape)


def summed(x: Array, axis_name: Hashable, *, is_mean: bool = False) -> Array:
    """Adds up in float32 at least, and rounds once."""

    def finish(total: Array) -> Array:
        return (total / lax.axis_size(axis_name) if is_mean else total).astype(x.dtype)

    if _form("allreduce_sum", x, axis_name) is Form.IN_PARTS:
        return _in_parts(lambda parts: finish(summable(parts).sum(0)), x, axis_name)
    return finish(total(summable(x), axis_name))


def scattered_sum(x: Array, axis_name: Hashable, axis: int) -> Array:
    if _form("reduce_scatter", x, axis_name) is Form.SCATTERED:
        parts = x.reshape(*x.shape[:axis], lax.axis_size(axis_name), -1, *x.shape[axis + 1 :])
        own = lax.all_to_all(jnp.moveaxis(parts, axis, 0), axis_name, 0, 0, tiled=True)
        return summable(own).sum(0).astype(x.dtype)
    part = lax.psum_scatter(summable(x), axis_name, scatter_dimension=axis, tiled=True)
    return part.astype(x.dtype)


def _turned(bits: Array) -> Array:
    """Maps the bits of floats to integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _by_keys(choose: Callable[[Array], Array], x: Array, largest: bool) -> Array:
    """Chooses among floats as integers, because a backend's own maximum may drop a NaN."""
    if not is_float(x.dtype):
        return choose(x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x).astype(x.dtype)
    wide = at_least_float32(x)
    limits = np.iinfo(f"int{8 * wide.dtype.itemsize}")
    keys = _turned(lax.bitcast_convert_type(wide, limits.dtype))
    keys = jnp.where(jnp.isnan(wide), limits.max if largest else limits.min, keys)
    return lax.bitcast_convert_type(_turned(choose(keys)), wide.dtype).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def extreme(x: Array, axis_name: Hashable, largest: bool) -> Array:
    def of_stack(stack: Array) -> Array:
        return _by_keys(functools.partial(jnp.max if largest else jnp.min, axis=0), stack, largest)

    if is_vmapped(axis_name):  # JAX's own rule fails on symbolic sizes and explicit mesh axes
        return of_stack(stacked(x, axis_name))
    match _form("allreduce_max", x, axis_name):
        case Form.IN_PARTS:
            return _in_parts(of_stack, x, axis_name)
        case Form.GATHERED:
            return of_stack(_shared(x, axis_name))
    return _by_keys(lambda keys: (lax.pmax if largest else lax.pmin)(keys, axis_name), x, largest)


@extreme.defjvp
def _extreme_jvp(
    axis_name: Hashable, largest: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    result = extreme(x, axis_name, largest)
    if not is_float(x.dtype):
        return result, tangent
    wins = x == result
    ties = total(at_least_float32(wins.astype(x.dtype)), axis_name)
    shares = total(at_least_float32(jnp.where(wins, tangent, 0)), axis_name)
    return result, (shares / ties).astype(x.dtype)


def _position(axis_name: Hashable) -> Array:
    index = lax.axis_index(axis_name)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return index
    return jax.sharding.reshard(index, PartitionSpec())  # under vmap it belongs to no mesh


def _only_at(root: int, x: Array, axis_name: Hashable) -> Array:
    return jnp.where(_position(axis_name) == root, x, jnp.zeros_like(x))


def _is_widened(bits: Array, axis_name: Hashable) -> bool:
    return bits.dtype == jnp.uint16 and not is_vmapped(axis_name)


@lowering(_is_widened, platform="cuda", any_arrays=True)
def _by_bytes(bits: Array, axis_name: Hashable) -> Array:
    """XLA would widen 16-bit integers for NCCL. With one term that is not 0, nothing carries."""
    pairs = total(lax.bitcast_convert_type(bits, jnp.uint8), axis_name)
    return lax.bitcast_convert_type(pairs, bits.dtype)


_total_of_bits = _by_bytes(total)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def from_root(x: Array, axis_name: Hashable, root: int) -> Array:
    """Broadcasts the root rank's array.

    XLA has no broadcast on CPUs, so this sums. Summing bits keeps -0.0 and subnormals.
    """
    if is_complex(x.dtype):
        return lax.complex(*from_root(jnp.stack([x.real, x.imag]), axis_name, root))
    if x.dtype == jnp.bool_:
        return from_root(x.astype(jnp.uint8), axis_name, root).astype(x.dtype)
    if (jnp.finfo if is_float(x.dtype) else jnp.iinfo)(x.dtype).bits < 8:
        return summed(_only_at(root, x, axis_name), axis_name)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    shared = _total_of_bits(_only_at(root, bits, axis_name), axis_name)
    return lax.bitcast_convert_type(shared, x.dtype)


@from_root.defjvp
def _from_root_jvp(
    axis_name: Hashable, root: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    result, (tangent,) = from_root(*primals, axis_name, root), tangents
    if tangent.dtype == jax.dtypes.float0:
        return result, tangent
    return result, summed(_only_at(root, tangent, axis_name), axis_name)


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
