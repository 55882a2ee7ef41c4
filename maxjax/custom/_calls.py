"""`F.custom` and `F.inplace_custom`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from maxjax._kit.signature import signature_of
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax.custom import _forms
from maxjax.custom._extensions import CustomExtensionsType, load_extensions
from maxjax.custom._forms import Form, Outputs, OutType, Prepared, as_sequence, op_for, prepare
from maxjax.custom._registry import look_up
from maxjax.errors import ArgumentError, DeviceError, MaxjaxError, UsageError, at_the_call, blame
from maxjax.ops.stores import check_destination


def custom(
    name: str,
    device: DeviceLike | None,
    values: Sequence[object],
    out_types: Sequence[OutType],
    parameters: Mapping[str, object] | None = None,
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
    return _call(_no_writes, name, device, values, out_types, parameters, custom_extensions)


def inplace_custom(
    name: str,
    device: DeviceLike | None,
    values: Sequence[object],
    out_types: Sequence[OutType] | None = None,
    parameters: Mapping[str, object] | None = None,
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
    out_types = () if out_types is None else out_types
    return _call(_writes, name, device, values, out_types, parameters, custom_extensions)


def _call(
    find_writes: Callable[[Form, Prepared, Sequence[object]], tuple[int, ...]],
    name: str,
    device: DeviceLike | None,
    values: Sequence[object],
    out_types: Sequence[OutType],
    parameters: Mapping[str, object] | None,
    custom_extensions: CustomExtensionsType | None,
) -> list[Any]:
    load_extensions(custom_extensions)
    registration = look_up(name)
    try:
        values = with_scalars_typed(unwrapped(as_sequence("values", values)))
        device = _named_device(device)
        frozen, out_types = _forms.freeze_parameters(parameters), _forms.check_out_types(out_types)
        counts = len(values), len(out_types)
        form = Form(registration, frozen, counts, device, jax.enable_x64.value)
        call = prepare(form, out_types)
        writes = find_writes(form, call, values)
        if call.misplaced and mode.current_trace() is None:
            raise DeviceError(f"{call.misplaced}\nMove the result afterwards, with F.transfer_to.")
        if writes:
            buffers = [values[position] for position in writes]
            others = [x for position, x in enumerate(values) if position not in writes]
            return call_op(op_for(form, writes), buffers, others, call.outputs, None)
        is_spread = device and any(map(is_sharded, map(described, values)))
        return call_op(call.op, [], list(values), call.outputs, None if is_spread else device)
    except MaxjaxError as error:
        raise at_the_call(blame(error, name, overrule=True))  # noqa: B904


def _named_device(device: DeviceLike | None) -> DeviceRef | None:
    if device is None or isinstance(device, jax.sharding.Sharding):  # a sharded array's
        return None
    return DeviceRef.from_device(device)


def with_scalars_typed(values: Sequence[object]) -> Sequence[object]:
    if not any(type(x) is float for x in values):
        return values
    dtypes = (described(x).dtype for x in values if isinstance(x, Handle | jax.Array))
    dtype = next(filter(is_float, dtypes), np.dtype(np.float32))
    return [host.cast_quietly(x, dtype) if type(x) is float else x for x in values]


def _no_writes(form: Form, call: Prepared, values: Sequence[object]) -> tuple[int, ...]:
    if form.registration.writes:
        raise UsageError("it writes to its operands.\nUse F.inplace_custom.")
    for position, x in enumerate(values):
        if is_graph_buffer(x):
            raise UsageError(
                f"values[{position}] is a buffer.\n"
                "Read it with buffer[...], or use F.inplace_custom."
            )
    return ()


def _writes(form: Form, call: Prepared, values: Sequence[object]) -> tuple[int, ...]:
    """Finds and checks the operands that are written. Only those have to be buffers."""
    mutable = tuple(position for position, x in enumerate(values) if is_mutable(x))
    if not mutable:
        raise UsageError(
            "values holds nothing that can be stored into.\n"
            "Pass a Tensor, or in a graph an input that has a BufferType."
        )
    writes = form.registration.writes
    if writes is None:
        roles = signature_of(call.op.function).operand_parameters((0, len(values), None, None))
        operands = convert_operands(values, roles, arrays_are_weak=False, widens=False)
        types = Outputs(tuple(map(shape_of, operands)), tuple(described(x).dtype for x in operands))
        found = _forms.traced_writes(form, types, call.outputs, mode.current_trace() is None)
        writes = mutable if found is None else found
    first_use: dict[Storage, int] = {}
    for position in writes:
        x: Any = values[position]
        check_destination(x, f"values[{position}]")
        first = first_use.setdefault(storage_of(x), position)
        if first != position:
            raise ArgumentError(
                f"values[{first}] and values[{position}] are one buffer, and both are written."
            )
        place = None if is_sharded(described(x)) else location(described(x))
        if form.device and place and place != form.device:
            raise DeviceError(
                f"values[{position}] is on {place}, but device is {form.device}.\n"
                "A buffer is written where it is: pass its own device."
            )
    return writes
