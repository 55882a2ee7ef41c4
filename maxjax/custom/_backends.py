"""Launches a kernel over a grid, through one of Pallas's backends.

Each takes `kernel(step, *operand_refs, *output_refs)`, where `step` is the position in the grid,
and gives the new values of the operands in `writes`, then the outputs.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom._triton import TRITON

Kernel = Callable[..., None]

# Mosaic GPU shares a value evenly among this many threads, so its size is a multiple of it.
THREADS = 128
_HOPPER = 9.0
_LONGEST_OUTER_GRID = 2**16 - 1


def launch(
    kernel: Kernel,
    operands: Sequence[Array],
    outputs: Sequence[Any],
    grid: tuple[Any, ...],
    writes: Sequence[int] = (),
    *,
    interpret: bool,
) -> list[Array]:
    """Gives the kernel whole refs, in the interpreter or through Mosaic GPU."""
    if interpret:
        return through_pallas_call(kernel, operands, outputs, grid, writes, interpret=True)
    return _through_mosaic(kernel, operands, outputs, grid, writes)


def through_pallas_call(
    kernel: Kernel,
    operands: Sequence[Array],
    outputs: Sequence[Any],
    grid: tuple[Any, ...],
    writes: Sequence[int],
    specs: Sequence[Any] = (),
    *,
    interpret: bool,
) -> list[Array]:
    """Runs in the interpreter or through Triton. `specs` cuts each ref into blocks."""
    from jax.experimental import pallas as pl

    seen = [*operands, *outputs]
    results = [*writes, *range(len(operands), len(seen))]
    specs = specs or [pl.no_block_spec] * len(seen)

    def body(*refs: Any) -> None:
        # An operand that is written has two refs to one memory, and the later one is used.
        by_position = dict(zip([*range(len(operands)), *results], refs, strict=True))
        kernel([pl.program_id(axis) for axis in range(len(grid))], *by_position.values())

    return pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(seen[i].shape, seen[i].dtype) for i in results],
        grid=grid,
        in_specs=specs[: len(operands)],
        out_specs=[specs[i] for i in results],
        input_output_aliases={position: index for index, position in enumerate(writes)},
        compiler_params=None if interpret else importlib.import_module(TRITON).CompilerParams(),
        interpret=interpret,
    )(*operands)


def _through_mosaic(
    kernel: Kernel,
    operands: Sequence[Array],
    outputs: Sequence[Any],
    grid: tuple[int, ...],
    writes: Sequence[int],
) -> list[Array]:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # Lowering checks none of these, and a launch would be too late to use the reference.
    if accelerator_count() and float(jax_device(DeviceRef.GPU()).compute_capability) < _HOPPER:
        raise NotImplementedError("maxjax uses Mosaic GPU only on an H100 or a later GPU.")
    if math.prod(grid[:-1]) > _LONGEST_OUTER_GRID:
        raise NotImplementedError(f"a grid of {grid} is too large for CUDA.")
    if any(size >= 2**31 for x in (*operands, *outputs) for size in x.shape):
        raise NotImplementedError("an axis is too long for indices of 32 bits.")
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise NotImplementedError("a kernel cannot be sharded, other than by jax.shard_map.")
    names = tuple(f"step{axis}" for axis in range(len(grid)))
    run = pl.kernel(  # `plgpu.kernel` cannot write to an operand on JAX 0.10
        lambda *refs: kernel([lax.axis_index(name) for name in names], *refs),
        mesh=plgpu.Mesh(grid=grid, grid_names=names),
        # The default of later versions. The other cannot lay out `jnp.arange`.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )

    # A batch axis in the grid would shift `pl.program_id`.
    @jax.custom_batching.sequential_vmap
    def call(*operands: Array) -> list[Array]:
        def fill(results: list[Any]) -> None:
            written = dict(zip(writes, results, strict=False))
            run(*(written.get(i, x) for i, x in enumerate(operands)), *results[len(writes) :])

        # With `jax.new_ref`, JAX 0.10 would not get through the rule for `vmap`.
        return pl.run_state(fill)([*(operands[i] for i in writes), *map(pl.empty_like, outputs)])

    return call(*operands)
