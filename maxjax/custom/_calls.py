"""`F.custom` and `F.inplace_custom`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op
from maxjax._dispatch.handles import (
    Handle,
    described,
    is_graph_buffer,
    is_mutable,
    shape_of,
    storage_of,
    unwrapped,
)
from maxjax._dispatch.operands import convert_operands
from maxjax._dispatch.storage import Storage, is_sharded, location
from maxjax._kit.dtypes import is_float
from maxjax._kit.op import Op
from maxjax._kit.signature import map_sizes, signature_of
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceLike, DeviceRef, accelerator_count
from maxjax._types.dim import evaluate, names_in
from maxjax._types.tensor_type import TensorType
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.custom._forms import (
    CACHED_FORMS,
    Outputs,
    Parameters,
    as_sequence,
    check_out_types,
    freeze_parameters,
    op_for,
    thaw,
)
from maxjax.custom._refs import operands_written
from maxjax.custom._registry import Registration, look_up
from maxjax.custom._running import is_64_bit
from maxjax.errors import ArgumentError, DeviceError, MaxjaxError, UsageError, at_the_call, blame
from maxjax.ops.stores import check_destination

OutType = TensorType | jax.ShapeDtypeStruct

# What stands for a named dim while a kernel is traced to see which operands it writes.
_TRIAL_SIZE = 1024


def custom(
    name: str,
    device: DeviceLike | None,
    values: Sequence[Any],
    out_types: Sequence[OutType],
    parameters: Mapping[str, Any] | None = None,
    custom_extensions: CustomExtensionsType | None = None,
) -> list[Any]:
    """Runs the kernel that is registered under `name`, and returns a list of its outputs.

    Args:
        device: Where it runs. None means with the operands, which suits `jax.jit`.
        values: The operands. A Python float takes the dtype of the first float among them.
        out_types: A `TensorType` or `jax.ShapeDtypeStruct` for each output.
        parameters: Keywords for the kernel: bools, ints, floats, strings or `DType`s. A new
            value compiles again.
        custom_extensions: Python files that register kernels, or folders of them, to load first.

    Example:
        >>> x = Tensor([[1.0, 1.0]])
        >>> F.custom("maxjax.softmax", x.device, [x], [x.type])[0].tolist()
        [[0.5, 0.5]]
    """
    load_extensions(custom_extensions)
    registration = look_up(name)
    try:
        values = unwrapped(as_sequence("values", values))
        call = _prepare(registration, device, values, out_types, parameters)
        if registration.writes:
            raise UsageError("it writes to its operands.\nUse F.inplace_custom.")
        for position, x in enumerate(values):
            if is_graph_buffer(x):
                raise UsageError(
                    f"values[{position}] is a buffer.\n"
                    "Read it with buffer[...], or use F.inplace_custom."
                )
        return _dispatch(call, call.op, with_scalars_typed(values), ())
    except MaxjaxError as error:
        raise at_the_call(blame(error, name, overrule=True))  # noqa: B904


def inplace_custom(
    name: str,
    device: DeviceLike | None,
    values: Sequence[Any],
    out_types: Sequence[OutType] | None = None,
    parameters: Mapping[str, Any] | None = None,
    custom_extensions: CustomExtensionsType | None = None,
) -> list[Any]:
    """As `custom`, but what the kernel writes to its operands is stored in them, in program order.

    An operand that is written must be a `Tensor`, a `Buffer`, or in a graph a `BufferValue`.

    Example:
        >>> cache = Tensor.zeros([1, 3])
        >>> F.inplace_custom("maxjax.kv_cache_write", cache.device, [cache, Tensor([[7.0]]), 1])
        []
        >>> cache.tolist()
        [[0.0, 7.0, 0.0]]
    """
    load_extensions(custom_extensions)
    registration = look_up(name)
    try:
        values = with_scalars_typed(unwrapped(as_sequence("values", values)))
        out_types = () if out_types is None else out_types
        call = _prepare(registration, device, values, out_types, parameters)
        if not any(is_mutable(x) for x in values):
            raise UsageError(
                "values holds nothing that can be stored into.\n"
                "Pass a Tensor, or in a graph an input that has a BufferType."
            )
        writes = registration.writes
        if writes is None:
            writes = _find_writes(registration, call, values)
        _check_destinations(values, writes, call.device)
        counts = len(values), len(call.outputs.shapes)
        op = op_for(registration, call.parameters, counts, writes, call.on_gpu, call.x64)
        return _dispatch(call, op, values, writes)
    except MaxjaxError as error:
        raise at_the_call(blame(error, name, overrule=True))  # noqa: B904


class _Call(NamedTuple):
    """What follows from a call's arguments, but for its operands."""

    op: Op  # for a call that writes to no operand
    outputs: Outputs
    parameters: Parameters
    device: DeviceRef | None
    on_gpu: bool
    x64: bool
    misplaced: str | None  # what is wrong with the outputs' devices


def _prepare(
    registration: Registration, device: Any, values: Sequence[Any], out_types: Any, parameters: Any
) -> _Call:
    is_open = device is None or isinstance(device, jax.sharding.Sharding)  # a sharded array's
    device = None if is_open else DeviceRef.from_device(device)
    frozen, x64 = freeze_parameters(parameters), jax.enable_x64.value
    return _cached_call(registration, device, len(values), check_out_types(out_types), frozen, x64)


@functools.lru_cache(maxsize=CACHED_FORMS)
def _cached_call(
    registration: Registration,
    device: DeviceRef | None,
    count: int,
    out_types: tuple[OutType, ...],
    parameters: Parameters,
    x64: bool,
) -> _Call:
    on_gpu = device.is_gpu() if device else accelerator_count() > 0
    op = op_for(registration, parameters, (count, len(out_types)), (), on_gpu, x64)
    outputs = Outputs.of(out_types)
    misplaced = (
        f"out_types[{position}] is on {out_type.device}, but device is {device}."
        for position, out_type in enumerate(out_types)
        if device and isinstance(out_type, TensorType) and out_type.device != device
    )
    return _Call(op, outputs, parameters, device, on_gpu, x64, next(misplaced, None))


def _dispatch(call: _Call, op: Op, values: Sequence[Any], writes: tuple[int, ...]) -> list[Any]:
    if call.misplaced and mode.current_trace() is None:
        raise DeviceError(f"{call.misplaced}\nMove the result afterwards, with F.transfer_to.")
    is_placed = bool(writes) or any(is_sharded(described(x)) for x in values)
    buffers = [values[position] for position in writes]
    others = [x for position, x in enumerate(values) if position not in writes]
    return call_op(op, buffers, others, call.outputs, None if is_placed else call.device)


def with_scalars_typed(values: Sequence[Any]) -> Sequence[Any]:
    if not any(type(x) is float for x in values):
        return values
    dtypes = (described(x).dtype for x in values if isinstance(x, Handle | jax.Array))
    dtype: Any = next(filter(is_float, dtypes), np.dtype(np.float32))
    return [host.cast_quietly(x, dtype) if type(x) is float else x for x in values]


def _find_writes(registration: Registration, call: _Call, values: Sequence[Any]) -> tuple[int, ...]:
    """Returns the operands that a kernel writes. The rest need not be copied, or be buffers."""
    roles = signature_of(call.op.function).operand_parameters((0, len(values), None, None))
    operands = convert_operands(values, roles, arrays_are_weak=False, widens=False)
    types = Outputs(tuple(map(shape_of, operands)), tuple(described(x).dtype for x in operands))
    may_widen = mode.current_trace() is None
    found = _traced_writes(registration, call.parameters, types, call.outputs, call.x64, may_widen)
    if found is None:
        return tuple(i for i, x in enumerate(values) if is_mutable(x))
    return found


@functools.lru_cache(maxsize=CACHED_FORMS)
def _traced_writes(
    registration: Registration,
    parameters: Parameters,
    operands: Outputs,
    outputs: Outputs,
    user_x64: bool,
    may_widen: bool,
) -> tuple[int, ...] | None:
    operands, outputs = map_sizes(
        (operands, outputs), lambda dim: evaluate(dim, dict.fromkeys(names_in([dim]), _TRIAL_SIZE))
    )
    x64 = user_x64 or (may_widen and any(map(is_64_bit, operands.dtypes + outputs.dtypes)))
    try:
        with jax.enable_x64(x64), setting(mode.current, None):
            return operands_written(
                registration, operands.structs(), outputs.structs(), thaw(parameters)
            )
    except Exception:  # the trial size may not suit it; a real fault shows when the call is traced
        return None


def _check_destinations(
    values: Sequence[Any], writes: tuple[int, ...], device: DeviceRef | None
) -> None:
    first_use: dict[Storage, int] = {}
    for position in writes:
        x = values[position]
        check_destination(x, f"values[{position}]")
        first = first_use.setdefault(storage_of(x), position)
        if first != position:
            raise ArgumentError(
                f"values[{first}] and values[{position}] are one buffer, and both are written."
            )
        place = None if is_sharded(described(x)) else location(described(x))
        if device and place and place != device:
            raise DeviceError(
                f"values[{position}] is on {place}, but device is {device}.\n"
                "A buffer is written where it is: pass its own device."
            )
