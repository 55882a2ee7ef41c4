"""Runs a kernel on refs, by tiling its arrays and launching it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from maxjax._kit.dtypes import is_complex
from maxjax._kit.packed import Packed, Stored, unpack
from maxjax._types.arrays import Shaped
from maxjax.custom._backends import launch
from maxjax.custom._tiling import plan_tiles, resized
from maxjax.custom._triton import has_triton, nested
from maxjax.errors import ArgumentError, DTypeError, UsageError

if TYPE_CHECKING:
    from maxjax.custom._running import Launch

# The effects on refs go by name, since JAX does not export their classes.
_READS, _WRITES = ("ReadEffect",), ("WriteEffect", "AccumEffect")


class _PackedRef:
    """Shows a ref to a buffer's bits as one to its floats, converting only what is indexed."""

    def __init__(self, bits: jax.Ref, dtype: np.dtype) -> None:
        self._bits, self.dtype = bits, dtype
        self.shape, self.ndim, self.size = bits.shape, len(bits.shape), bits.size

    def __getitem__(self, index: object) -> Array:
        return lax.bitcast_convert_type(self._bits[index], self.dtype)

    def __setitem__(self, index: object, value: Array) -> None:
        if value.dtype != self.dtype:
            raise DTypeError(f"a ref of {self.dtype} cannot take {value.dtype}.")
        self._bits[index] = lax.bitcast_convert_type(value, self._bits.dtype)


def run_kernel(call: Launch, operands: Sequence[Stored], interpret: bool) -> list[Array]:
    """Returns the operands that it writes, perhaps as bits, and then the outputs."""
    traced = None
    if interpret and (call.registration.block or any(isinstance(x, Packed) for x in operands)):
        # A kernel that does more with a ref than index it may not take a view of one.
        with contextlib.suppress(TypeError, ValueError, AttributeError, NotImplementedError):
            traced = _trace(call, operands, with_views=True)
    if traced is None:
        operands = list(map(unpack, operands))
        traced = _trace(call, operands)
    _check_written(call, _refs_with(traced, _WRITES), len(operands))
    if not interpret:
        uses_mosaic = not has_triton()
        if uses_mosaic and _may_update_a_scalar(traced):
            # Every thread stores it, with no barrier, so a late one could read the new value.
            raise NotImplementedError("in Mosaic GPU, threads race to update a single element.")
        traced = _trace(call, operands, interpret=False, with_views=uses_mosaic)
    return jaxpr_as_fun(traced)(*jax.tree.leaves(operands))


def operands_written(call: Launch, operands: Sequence[Shaped]) -> tuple[int, ...]:
    written = _refs_with(_trace(call, operands), _WRITES)
    return tuple(position for position in range(len(operands)) if position in written)


def _check_written(call: Launch, written: set[int], operand_count: int) -> None:
    if written and min(written) < operand_count:
        raise UsageError(
            f"the kernel writes to values[{min(written)}], which this call only reads.\n"
            "Use F.inplace_custom, or check the order of the refs: values, then out_types."
        )
    for position, output in enumerate(call.outputs):
        if operand_count + len(call.writes) + position not in written and output.size != 0:
            raise ArgumentError(
                f"the kernel never writes to the ref for out_types[{position}].\n"
                "It takes a ref for each of values, then one for each of out_types."
            )


def _trace(
    call: Launch, operands: Sequence[Shaped], *, interpret: bool = True, with_views: bool = False
) -> ClosedJaxpr:
    """`with_views` gives the kernel views into whole refs, in place of `BlockSpec`s.

    Mosaic GPU takes no `BlockSpec`, and with one the interpreter copies whole arrays each step.
    """
    from jax.experimental import pallas as pl

    arrays = jax.tree.leaves(list(operands))
    seen = [*arrays, *call.outputs]
    results = [*call.writes, *range(len(arrays), len(seen))]
    grid, tiles = plan_tiles(call.registration.block, [x.shape for x in seen], results)
    if any(is_complex(x.dtype) for x in seen):
        raise DTypeError("Pallas takes no complex numbers.\nPass the two parts, or a reference.")
    specs = None if with_views else [pl.BlockSpec(t.shape, t.position) for t in tiles if grid]

    def kernel(step: Sequence[Array], *refs: jax.Ref) -> None:
        views: list[object] = []
        for ref, x, tile in zip(refs, [*operands, *call.outputs], tiles, strict=True):
            if with_views and tile.shape != tile.padded:
                ref = ref.at[tile.window(step)]
            # An empty axis that the kernel is to see whole has been padded: hide that.
            axes = zip(x.shape, tile.shape, tile.grid_axes, strict=True)
            sizes = [0 if n == 0 and axis is None else size for n, size, axis in axes]
            if 0 in sizes:
                ref = jax.new_ref(jnp.zeros(sizes, ref.dtype))
            views.append(_PackedRef(ref, x.dtype) if isinstance(x, Packed) else ref)
        assert call.registration.kernel
        if call.registration.kernel(*views, **call.parameters) is not None:
            raise UsageError("the kernel returns a value.\nWrite it instead: out_ref[...] = value.")

    def launched(*arrays: Array) -> list[Array]:
        padded = [resized(x, tile.padded) for tile, x in zip(tiles, arrays, strict=False)]
        pairs = zip(tiles[len(arrays) :], call.outputs, strict=True)
        outputs = [jax.ShapeDtypeStruct(tile.padded, x.dtype) for tile, x in pairs]
        padded = launch(kernel, padded, outputs, grid, call.writes, specs, interpret=interpret)
        return [resized(x, seen[i].shape) for x, i in zip(padded, results, strict=True)]

    try:
        return jax.make_jaxpr(launched)(*arrays)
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


def _kernel_in(traced: ClosedJaxpr) -> Any:
    return next(e for e in traced.eqns if e.primitive.name == "pallas_call").params["jaxpr"]


def _refs_with(traced: ClosedJaxpr, effects: Sequence[str]) -> set[int]:
    """Returns the positions, in its `pallas_call`, of the refs on which a kernel has an effect."""
    kernel = _kernel_in(traced)
    refs = [e.input for e in kernel.effects if type(e).__name__ in effects]
    return {position for position, ref in enumerate(kernel.invars) if ref in refs}


def _may_update_a_scalar(traced: ClosedJaxpr) -> bool:
    """Whether a kernel stores single elements, and reads from a ref that it writes."""
    stores_scalar = False
    for jaxpr in nested(_kernel_in(traced)):
        inputs = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
        used = {x for x in inputs if isinstance(x, Var)}
        for equation in jaxpr.eqns:
            if equation.primitive.name == "swap" and equation.invars[1].aval.size == 1:
                if equation.outvars[0] in used:  # the old value
                    return True
                stores_scalar = True
    return stores_scalar and bool(_refs_with(traced, _READS) & _refs_with(traced, _WRITES))
