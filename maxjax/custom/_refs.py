"""Runs a kernel on refs, by tiling its arrays and launching it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from maxjax._kit.dtypes import is_complex
from maxjax._kit.packed import Packed, unpack
from maxjax.custom._accesses import may_update_a_scalar, written_refs
from maxjax.custom._backends import launch, through_pallas_call
from maxjax.custom._registry import Registration
from maxjax.custom._tiling import Tile, crop, plan_tiles
from maxjax.custom._triton import has_triton
from maxjax.errors import ArgumentError, DTypeError, UsageError


class _PackedRef:
    """Shows a ref to a buffer's bits as one to its floats, converting only what is indexed."""

    def __init__(self, bits: Any, dtype: Any) -> None:
        self._bits, self.dtype = bits, dtype
        self.shape, self.ndim, self.size = bits.shape, len(bits.shape), bits.size

    def __getitem__(self, index: Any) -> Array:
        return lax.bitcast_convert_type(self._bits[index], self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        if value.dtype != self.dtype:
            raise DTypeError(f"a ref of {self.dtype} cannot take {value.dtype}.")
        self._bits[index] = lax.bitcast_convert_type(value, self._bits.dtype)


def run_kernel(
    registration: Registration,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    parameters: Mapping[str, Any],
    writes: Sequence[int],
    interpret: bool,
) -> list[Any]:
    """Returns the new values of the operands in `writes`, then the outputs."""
    call = (outputs, parameters, writes)
    traced = None
    if interpret and (registration.block or any(isinstance(x, Packed) for x in operands)):
        # A kernel that does more with a ref than index it may need the real thing.
        with contextlib.suppress(TypeError, ValueError, AttributeError, NotImplementedError):
            traced = _trace(registration, operands, *call, interpret=True, with_views=True)
    if traced is None:
        operands = list(map(unpack, operands))
        traced = _trace(registration, operands, *call, interpret=True)

    written = written_refs(traced)
    for position in range(len(operands)):
        if position in written:
            raise UsageError(
                f"the kernel writes to values[{position}], which this call only reads.\n"
                "Use F.inplace_custom, or check the order of the refs: values, then out_types."
            )
    for position in range(len(outputs)):
        if len(operands) + len(writes) + position not in written and outputs[position].size != 0:
            raise ArgumentError(
                f"the kernel never writes to the ref for out_types[{position}].\n"
                "It takes a ref for each of values, then one for each of out_types."
            )
    if not interpret:
        uses_mosaic = not has_triton()
        if uses_mosaic and may_update_a_scalar(traced):
            # Every thread stores a scalar, with no barrier, so a late one could read the new value.
            raise NotImplementedError("in Mosaic GPU, threads race to update a single element.")
        traced = _trace(registration, operands, *call, interpret=False, with_views=uses_mosaic)
    results = jaxpr_as_fun(traced)(*jax.tree.leaves(operands))
    for index, position in enumerate(writes):
        if isinstance(operands[position], Packed):
            results[index] = Packed(results[index], operands[position].dtype)
    return results


def operands_written(
    registration: Registration,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    parameters: Mapping[str, Any],
) -> tuple[int, ...]:
    """Returns the positions of the operands that a kernel writes to, by tracing it."""
    written = written_refs(_trace(registration, operands, outputs, parameters, (), interpret=True))
    return tuple(position for position in range(len(operands)) if position in written)


def _trace(
    registration: Registration,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    parameters: Mapping[str, Any],
    writes: Sequence[int],
    *,
    interpret: bool,
    with_views: bool = False,
) -> Any:
    """Returns the call's jaxpr. An operand in `writes` is also an output, in the same memory.

    `with_views` gives the kernel views into whole refs in place of a `BlockSpec`, which Mosaic GPU
    does not take, and with which the interpreter copies whole arrays at each step of the grid.
    """
    from jax.experimental import pallas as pl

    arrays = jax.tree.leaves(list(operands))
    seen = [*arrays, *outputs]
    results = [*writes, *range(len(arrays), len(seen))]
    grid, tiles = plan_tiles(registration.block, [x.shape for x in seen], results)
    if any(is_complex(x.dtype) for x in seen):
        raise DTypeError("Pallas takes no complex numbers.\nPass the two parts, or a reference.")

    def kernel(step: Sequence[Array], *refs: Any) -> None:
        views = list(refs)
        if grid and with_views:
            views = [
                ref.at[tile.window(step)] if tile.shape != tile.padded else ref
                for ref, tile in zip(views, tiles, strict=True)
            ]
        views = list(map(_without_padding, views, seen, tiles))
        for position, x in enumerate(operands):
            if isinstance(x, Packed):
                views[position] = _PackedRef(views[position], x.dtype)
        assert registration.kernel
        if registration.kernel(*views, **parameters) is not None:
            raise UsageError("the kernel returns a value.\nWrite it instead: out_ref[...] = value.")

    def call(*arrays: Array) -> list[Array]:
        padded = [tile.pad(x) for tile, x in zip(tiles, arrays, strict=False)]
        types = [jax.ShapeDtypeStruct(t.padded, x.dtype) for t, x in zip(tiles, seen, strict=True)]
        problem = kernel, padded, types[len(arrays) :], grid, writes
        if with_views:
            padded = launch(*problem, interpret=interpret)
        else:
            specs = [pl.BlockSpec(tile.shape, tile.position) for tile in tiles if grid]
            padded = through_pallas_call(*problem, specs, interpret=interpret)
        return [crop(x, seen[i].shape) for x, i in zip(padded, results, strict=True)]

    try:
        return jax.make_jaxpr(call)(*arrays)
    except (AttributeError, TypeError) as error:
        if "Ref" not in str(error):
            raise
        raise UsageError(
            f"the kernel uses a ref as an array ({error}).\nRead it first: x_ref[...]."
        ) from error
    except ValueError as error:
        if "check_vma" not in str(error):
            raise
        raise UsageError(
            "Pallas cannot track which values vary across a mesh.\n"
            "Pass check_vma=False to jax.shard_map."
        ) from None


def _without_padding(ref: Any, x: Any, tile: Tile) -> Any:
    """Hides the padding of an empty axis that the kernel is to see whole."""
    sizes = [
        0 if n == 0 and axis is None else size
        for n, size, axis in zip(x.shape, tile.shape, tile.grid_axes, strict=True)
    ]
    return jax.new_ref(jnp.zeros(sizes, ref.dtype)) if 0 in sizes else ref
