"""Turns a custom call's arguments into an `Op`, once for each form of call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maxjax._kit.body import firm
from maxjax._kit.checks import none_failed
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import unpack
from maxjax._kit.roles import DeviceLike, Exacts
from maxjax._kit.shapes import as_size, is_tensor, show
from maxjax._types.dim import StaticDim
from maxjax._types.tensor_type import TensorType
from maxjax.custom._registry import Registration, check_arguments
from maxjax.custom._running import Launch, is_64_bit
from maxjax.dtype import DType
from maxjax.errors import UsageError

CACHED_FORMS = 1024

# Each parameter's name, value and repr. The repr tells 1 from 1.0 and True, and 0.0 from -0.0.
Parameters = tuple[tuple[str, Any, str], ...]


_OUT_TYPES = (TensorType, jax.ShapeDtypeStruct)
_PLAIN = (bool, int, str, DType)
_NAN = float("nan")  # a tuple compares its items by identity first


def freeze_parameters(parameters: Mapping[str, Any] | None) -> Parameters:
    if parameters is None:
        return ()
    if type(parameters) is not dict and not isinstance(parameters, Mapping):
        raise UsageError(f"parameters must be a dict, got {type(parameters).__name__}.")
    frozen = []
    for name, value in parameters.items():
        value = value if type(value) in _PLAIN else _plain(name, value)
        frozen.append((name, value, repr(value)))
    return tuple(frozen)


def _plain(name: str, value: Any) -> Any:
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


def thaw(parameters: Parameters) -> dict[str, Any]:
    return {name: value for name, value, _ in parameters}


class Outputs(NamedTuple):
    """The outputs' types, as an argument whose named dims a graph can fill in."""

    shapes: tuple[tuple[Any, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, out_types: Sequence[Any]) -> "Outputs":
        shapes = tuple(tuple(map(as_size, t.shape)) for t in out_types)
        return cls(shapes, tuple(DType(t.dtype).dtype for t in out_types))

    def map_sizes(self, convert: Callable[[Any], Any]) -> "Outputs":
        return Outputs(convert(self.shapes), self.dtypes)

    def specs(self) -> list[Spec]:
        return [Spec(shape, allowed_dtype(dtype)) for shape, dtype in zip(*self, strict=True)]

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.specs()]

    def __repr__(self) -> str:
        return show(f"{dtype}{show(shape)}" for shape, dtype in zip(*self, strict=True))


def check_out_types(out_types: Any) -> tuple[Any, ...]:
    out_types = as_sequence("out_types", out_types)
    for position, out_type in enumerate(out_types):
        if not isinstance(out_type, _OUT_TYPES):
            raise UsageError(
                f"out_types[{position}] must be a TensorType or a jax.ShapeDtypeStruct, got "
                f"{type(out_type).__name__}.\nA tensor's type is `tensor.type`."
            )
    return out_types


def as_sequence(argument: str, items: Any) -> tuple[Any, ...]:
    if type(items) is not list and (is_tensor(items) or not hasattr(items, "__iter__")):
        raise UsageError(f"{argument} must be a list, got {type(items).__name__}.")
    return tuple(items)


@functools.lru_cache(maxsize=CACHED_FORMS)
def op_for(
    registration: Registration,
    parameters: Parameters,
    counts: tuple[int, int],
    writes: tuple[int, ...],
    on_gpu: bool,
    user_x64: bool,
) -> Op:
    """Returns the op for calls with `counts` operands and outputs.

    It takes the operands in `writes` as `buffers`, and the others as `values`.
    """
    keywords = thaw(parameters)
    check_arguments(registration, *counts, keywords)

    def rule(buffers: Any, values: Any, out_types: Outputs, device: Any) -> list[Spec]:
        return [*buffers, *out_types.specs()]

    def body(
        buffers: Exacts, values: Exacts, out_types: Outputs, device: DeviceLike | None
    ) -> list[Any]:
        operands: list[Any] = list(map(unpack, values))
        for position, buffer in zip(writes, buffers, strict=True):
            operands.insert(position, buffer)
        operands, outputs = list(map(firm, operands)), out_types.structs()
        # Tensors run with 64-bit types on, where jnp.zeros(n) would not fit a float32 ref.
        x64 = user_x64 or any(is_64_bit(x.dtype) for x in operands + outputs)
        launch = Launch(registration, outputs, keywords, writes, x64)
        launch.validate(operands)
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

    return Op(body, registration.name, rule=rule, updates=len(writes), takes_packed=True)
