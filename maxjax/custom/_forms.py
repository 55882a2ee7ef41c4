"""Turns a custom call's arguments into an `Op`, once for each form of call."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maxjax._dispatch import mode
from maxjax._dispatch.handles import shape_of
from maxjax._kit.body import firm
from maxjax._kit.checks import none_failed
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Op, Spec, Statics
from maxjax._kit.packed import Stored, unpack
from maxjax._kit.padding import bucket_shape
from maxjax._kit.roles import DeviceLike, Exacts
from maxjax._kit.shapes import as_size, is_tensor, show
from maxjax._kit.signature import MapsSizes, dims_in, map_sizes
from maxjax._kit.traits import EXACT, Parallel
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceRef, accelerator_count, is_gpu
from maxjax._types.dim import Dim, Length, StaticDim, evaluate, names_in
from maxjax._types.tensor_type import TensorType
from maxjax.custom._refs import operands_written
from maxjax.custom._registry import Registration, check_arguments
from maxjax.custom._running import Launch, any_64_bit
from maxjax.dtype import DType
from maxjax.errors import UsageError

_T = TypeVar("_T")

_CACHE_SIZE = 1024
# What stands for a named dim while a kernel is traced to see which operands it writes.
_TRIAL_SIZE = 1024
# How a kernel, or Pallas, may refuse sizes or dtypes that do not suit it.
_REFUSALS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)

OutType = TensorType | jax.ShapeDtypeStruct

# Each parameter's name, value and repr. The repr tells 1 from 1.0 and True, and 0.0 from -0.0.
Parameters = tuple[tuple[str, object, str], ...]

_PLAIN = (bool, int, str, DType)
_NAN = float("nan")  # one object for every NaN, so that cache keys that hold it are equal


def freeze_parameters(parameters: Mapping[str, object] | None) -> Parameters:
    if parameters is None:
        return ()
    if type(parameters) is not dict and not isinstance(parameters, Mapping):
        raise UsageError(f"parameters must be a dict, got {type(parameters).__name__}.")
    frozen = []
    for name, value in parameters.items():
        value = value if type(value) in _PLAIN else _plain(name, value)
        frozen.append((name, value, repr(value)))
    return tuple(frozen)


def _plain(name: str, value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if value == value else _NAN
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, StaticDim):
        return int(value)
    if isinstance(value, np.dtype | type):
        return DType(value)
    raise UsageError(
        f"the parameter {name!r} must be a bool, int, float, str or DType, got "
        f"{type(value).__name__}.\nParameters fix what is compiled. Pass data in values."
    )


def thaw(parameters: Parameters) -> dict[str, object]:
    return {name: value for name, value, _ in parameters}


class Outputs(NamedTuple):
    """The outputs' types, as an argument whose named dims a graph can fill in."""

    shapes: tuple[tuple[Length, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, out_types: Sequence[OutType]) -> "Outputs":
        shapes = tuple(tuple(map(as_size, t.shape)) for t in out_types)
        return cls(shapes, tuple(DType(t.dtype).dtype for t in out_types))

    def map_sizes(self, convert: MapsSizes) -> "Outputs":
        return Outputs(convert(self.shapes), self.dtypes)

    def specs(self) -> list[Spec]:
        return [Spec(shape, allowed_dtype(dtype)) for shape, dtype in zip(*self, strict=True)]

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(bucket_shape(x.shape), x.dtype) for x in self.specs()]

    def __repr__(self) -> str:
        return show(f"{dtype}{show(shape)}" for shape, dtype in zip(*self, strict=True))


def check_out_types(out_types: Sequence[OutType]) -> tuple[OutType, ...]:
    out_types = as_sequence("out_types", out_types)
    for position, out_type in enumerate(out_types):
        if not isinstance(out_type, OutType):
            raise UsageError(
                f"out_types[{position}] must be a TensorType or a jax.ShapeDtypeStruct, got "
                f"{type(out_type).__name__}.\nA tensor's type is `tensor.type`."
            )
    return out_types


def as_sequence(argument: str, items: Iterable[_T]) -> tuple[_T, ...]:
    if type(items) is not list and (is_tensor(items) or not hasattr(items, "__iter__")):
        raise UsageError(f"{argument} must be a list, got {type(items).__name__}.")
    return tuple(items)


class Form(NamedTuple):
    """What the calls that share an `Op` have in common."""

    registration: Registration
    parameters: Parameters
    counts: tuple[int, int]  # of operands and of outputs
    device: DeviceRef | None
    x64: bool  # the user's setting


class Prepared(NamedTuple):
    """What follows from a form and its `out_types`."""

    op: Op  # for a call that writes to no operand
    outputs: Outputs
    misplaced: str | None  # what is wrong with the outputs' devices


@functools.lru_cache(maxsize=_CACHE_SIZE)
def prepare(form: Form, out_types: tuple[OutType, ...]) -> Prepared:
    misplaced = (
        f"out_types[{position}] is on {out_type.device}, but device is {form.device}."
        for position, out_type in enumerate(out_types)
        if form.device and isinstance(out_type, TensorType) and out_type.device != form.device
    )
    return Prepared(op_for(form, ()), Outputs.of(out_types), next(misplaced, None))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def op_for(form: Form, writes: tuple[int, ...] = ()) -> Op:
    """Returns an op that takes the operands in `writes` as `buffers`, and the rest as `values`."""
    if form.device and form.device.id:  # one op for all devices of a kind, so that they match
        return op_for(form._replace(device=DeviceRef(form.device.device_type)), writes)
    registration, keywords = form.registration, thaw(form.parameters)
    check_arguments(registration, *form.counts, keywords)

    def rule(buffers: list[Spec], values: object, out_types: Outputs, device: object) -> list[Spec]:
        return [*buffers, *out_types.specs()]

    def body(
        buffers: Exacts, values: Exacts, out_types: Outputs, device: DeviceLike | None
    ) -> list[Stored]:
        operands: list[Stored] = list(map(unpack, values))
        for position, buffer in zip(writes, buffers, strict=True):
            operands.insert(position, buffer)
        operands, outputs = list(map(firm, operands)), out_types.structs()
        # Tensors run with 64-bit types on, where jnp.zeros(n) would not fit a float32 ref.
        x64 = form.x64 or any_64_bit(x.dtype for x in operands + outputs)
        launch = Launch(registration, outputs, keywords, writes, x64)
        launch.validate(operands)
        on_gpu = is_gpu(form.device) if form.device else accelerator_count() > 0
        ok = none_failed() if writes else None
        if ok is None:
            return launch.run(operands, on_gpu)
        # As with any store, nothing is written once a check of the run has failed.
        return lax.cond(
            ok,
            lambda *xs: launch.run(xs, on_gpu),
            lambda *xs: [*(xs[i] for i in writes), *(jnp.zeros(x.shape, x.dtype) for x in outputs)],
            *operands,
        )

    def mixed(buffers: Statics, values: Statics, **others: object) -> object:
        operands = (*buffers, *values) if 0 in writes else (*values, *buffers)
        shape = shape_of(operands[0]) if operands else ()
        axes, chosen = range(len(shape)), registration.parallel
        parallel = (
            axes[chosen]
            if isinstance(chosen, slice)
            else [a % len(shape) for a in chosen if -len(shape) <= a < len(shape)]
        )
        free = {*names_in(shape)} - {*names_in(shape[a] for a in axes if a not in parallel)}
        names = names_in(dims_in((operands, *others.values())))
        return tuple(Dim(name) for name in names if name not in free)

    axes = Parallel(exact=mixed) if registration.parallel else EXACT
    return Op(body, registration.name, rule, axes, updates=len(writes), takes_packed=True)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def traced_writes(
    form: Form, operands: Outputs, outputs: Outputs, may_widen: bool
) -> tuple[int, ...] | None:
    """Returns the operands that a kernel writes, or None if it refuses types like these."""
    operands, outputs = map_sizes(
        (operands, outputs), lambda dim: evaluate(dim, dict.fromkeys(names_in([dim]), _TRIAL_SIZE))
    )
    x64 = form.x64 or (may_widen and any_64_bit(operands.dtypes + outputs.dtypes))
    with jax.enable_x64(x64), setting(mode.current, None), contextlib.suppress(*_REFUSALS):
        launch = Launch(form.registration, outputs.structs(), thaw(form.parameters))
        return operands_written(launch, operands.structs())
    return None
