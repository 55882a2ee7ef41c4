"""Runs a call now, as one dispatch of a cached executable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.recorder import unknown_dim
from maxjax._kit.body import Data, Result, explaining, firm, run_body
from maxjax._kit.checks import Report, collecting
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Op, Statics
from maxjax._kit.packed import unpack
from maxjax._kit.signature import dims_in, signature_of
from maxjax._types.device import DeviceRef, jax_device

# A call's result, and the report of its run-time checks for the caller to raise.
Outcome: TypeAlias = tuple[Result, Report | None]

# An executable takes up to a dozen of a process's 65,530 memory maps.
CACHE_SIZE = 2048

# XLA keeps to vectors of 256 bits even where the CPU has 512. Other platforms ignore the option.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

_LONG_INTEGERS = (np.dtype(np.int64), np.dtype(np.uint64))


class _Executable(NamedTuple):
    run: Callable[..., Outcome]
    long_integers: tuple[int, ...]  # the operands that may not survive narrowing


@functools.lru_cache(maxsize=CACHE_SIZE)
def _executable(
    op: Op,
    statics: Statics,
    types: tuple[tuple[tuple[int, ...], np.dtype], ...],
    device: DeviceRef | None,
    x64: bool,
    donate: bool,
    is_outermost: bool,
) -> _Executable:
    """Makes a `jax.jit` for each signature, so that JAX frees what this cache drops."""
    for dim in dims_in(statics):
        raise unknown_dim(dim)

    def program(*operands: Data) -> Outcome:
        with collecting() as found:
            result = run_body(op, statics, list(map(firm, operands)) if x64 else operands)
        return result, found.report()

    program.__name__ = op.name
    options = jit_options(device, is_outermost)
    if donate:
        options["donate_argnums"] = tuple(range(op.updates))
    integers = tuple(i for i, (_, dtype) in enumerate(types) if dtype in _LONG_INTEGERS)
    return _Executable(jax.jit(program, **options), integers)


def jit_options(device: DeviceRef | None, is_outermost: bool = True) -> dict[str, Any]:
    options: dict[str, Any] = {"keep_unused": True}  # an unread operand still places the result
    if device is not None:
        options["out_shardings"] = jax.sharding.make_single_device_sharding(jax_device(device))
    if is_outermost:  # JAX refuses options on a jit within another
        options["compiler_options"] = COMPILER_OPTIONS
    return options


def executable_for(
    op: Op,
    statics: Statics,
    operands: Sequence[Data],
    device: DeviceRef | None,
    x64: bool,
    donate: bool,
) -> _Executable:
    types = tuple([(x.shape, x.dtype) for x in operands])
    return _executable(op, statics, types, device, x64, donate, mode.current_trace() is None)


def run(
    op: Op,
    statics: Statics,
    operands: Sequence[Data],
    device: DeviceRef | None,
    x64: bool,
    donate: bool = False,
) -> Outcome:
    """Runs a call.

    Args:
        device: Where the result goes, if not with the operands.
        x64: Switch 64-bit types on for the call.
        donate: Let the op reuse the memory of the operands that it updates.
    """
    if not mode.no_mesh() and mode.current_trace() is None and _is_placed(op, operands, device):
        with mode.off_mesh():
            return run(op, statics, operands, device, x64, donate)
    if op.spans_devices:
        return _run_uncompiled(op, statics, operands, x64), None
    executable = executable_for(op, statics, operands, device, x64, donate)
    if x64:
        with jax.enable_x64(True):
            return executable.run(*operands)
    for position in executable.long_integers:
        _check_narrows(operands[position], op, statics, position)
    return executable.run(*operands)


def _is_placed(op: Op, operands: Sequence[Data], device: DeviceRef | None) -> bool:
    """Whether a call is tied to single devices, and so cannot run on a mesh."""
    arrays = [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array) and x.committed]
    return op.spans_devices or bool(device) or any(x.sharding.num_devices == 1 for x in arrays)


def _check_narrows(x: Data, op: Op, statics: Statics, position: int) -> None:
    if x.dtype != allowed_dtype(x.dtype) and not isinstance(x, jax.core.Tracer):
        name = signature_of(op.function).operand_parameters(statics)[position].name
        host.check_fits(x, allowed_dtype(x.dtype), name, host.X64_ADVICE)


def _run_uncompiled(op: Op, statics: Statics, operands: Sequence[Data], x64: bool) -> Result:
    with jax.enable_x64(x64 or jax.enable_x64.value), explaining(op, statics, operands):
        return signature_of(op.function).call(op.function, statics, list(map(unpack, operands)))
