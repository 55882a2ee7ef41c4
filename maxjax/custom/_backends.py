"""Launches a kernel over a grid, through one of Pallas's backends."""

import importlib
import math
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceRef, accelerator_count, jax_device
from maxjax.custom._triton import TRITON

# Mosaic GPU shares a value evenly among this many threads, so its size is a multiple of it.
THREADS = 128
_HOPPER = 9.0
_LONGEST_OUTER_GRID = 2**16 - 1


def launch(
    kernel: Callable[..., None],
    operands: Sequence[Array],
    outputs: Sequence[Shaped],
    grid: tuple[int, ...],
    writes: Sequence[int] = (),
    blocks: Sequence[object] | None = None,
    *,
    interpret: bool,
) -> list[Array]:
    """Calls `kernel(step, *operand_refs, *output_refs)` at each position `step` of a grid.

    Returns the new values of the operands in `writes`, then the outputs. With `blocks`, the refs'
    `BlockSpec`s, Triton compiles the kernel. Without, Mosaic GPU does, and it sees whole refs.
    """
    if blocks is None and not interpret:
        return _through_mosaic(kernel, operands, outputs, grid, writes)
    from jax.experimental import pallas as pl

    seen: list[Shaped] = [*operands, *outputs]
    results = [*writes, *range(len(operands), len(seen))]
    specs = blocks or [pl.no_block_spec] * len(seen)

    def body(*refs: jax.Ref) -> None:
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
    kernel: Callable[..., None],
    operands: Sequence[Array],
    outputs: Sequence[Shaped],
    grid: tuple[int, ...],
    writes: Sequence[int],
) -> list[Array]:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # JAX would find these only when the program runs, too late to fall back on the reference.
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
        # Later versions of JAX default to this. Lane semantics cannot lay out `jnp.arange`.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )

    # A batch axis in the grid would shift `pl.program_id`.
    @jax.custom_batching.sequential_vmap
    def call(*operands: Array) -> list[Array]:
        def fill(results: list[jax.Ref]) -> None:
            written = dict(zip(writes, results, strict=False))
            run(*(written.get(i, x) for i, x in enumerate(operands)), *results[len(writes) :])

        # JAX 0.10 cannot apply `sequential_vmap` to a function that calls `jax.new_ref`.
        return pl.run_state(fill)([*(operands[i] for i in writes), *map(pl.empty_like, outputs)])

    return call(*operands)
