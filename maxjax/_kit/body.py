"""Runs an op's body on traced arrays, in the same way for every mode."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar, cast, overload

import jax
import numpy as np
from jax import Array, lax

from maxjax._kit.checks import collector
from maxjax._kit.op import Op, Statics
from maxjax._kit.packed import Packed, Stored, unpack
from maxjax._kit.shapes import show
from maxjax._kit.signature import signature_of
from maxjax._types.arrays import Shaped
from maxjax.errors import ArgumentError, MaxjaxError, blame

_T = TypeVar("_T")

Data: TypeAlias = Stored | np.ndarray
Result: TypeAlias = Stored | list[Stored]

_OPERANDS_SHOWN = 6


def run_body(op: Op, statics: Statics, operands: Sequence[Data]) -> Result:
    found = collector.get()
    if found is not None:
        found.op = op.name
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.named_scope(op.name),
        explaining(op, statics, operands),
    ):
        arrays = [_as_array(x if op.takes_packed else unpack(x)) for x in operands]
        result = _call(op, statics, arrays)
        return list(map(firm, result)) if isinstance(result, list | tuple) else firm(result)


@overload
def as_list(result: Result) -> list[Stored]: ...
@overload
def as_list(result: _T | list[_T]) -> list[_T]: ...
def as_list(result: object) -> Sequence[object]:
    return result if isinstance(result, list) else [result]


def _call(op: Op, statics: Statics, arrays: list[Stored]) -> Result:
    signature = signature_of(op.function)
    try:
        return signature.call(op.function, statics, arrays)
    except Exception as error:
        # On a mesh with explicit axes, JAX refuses an op whose result has no obvious sharding.
        split = [s for s in map(_sharding, jax.tree.leaves(arrays)) if any(s.spec)]
        if isinstance(error, MaxjaxError) or not split:
            raise
    with jax.sharding.use_abstract_mesh(split[0].mesh.abstract_mesh):
        whole = jax.sharding.reshard(arrays, split[0].update(spec=jax.P()))
        result = signature.call(op.function, statics, whole)
        for position, destination in enumerate(arrays[: op.updates]):
            shardings = jax.tree.map(_sharding, destination)
            result[position] = jax.sharding.reshard(result[position], shardings)
    return result


def _sharding(x: Array) -> jax.NamedSharding:
    return jax.typeof(x).sharding


def _as_array(x: Data) -> Stored:
    """Narrows an operand where 64-bit types are off."""
    if isinstance(x, Packed):
        return x
    dtype = cast(np.dtype, jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True))
    return x if isinstance(x, Array) and x.dtype == dtype else jax.numpy.asarray(x, dtype)


def firm(x: _T) -> _T:
    """Drops JAX's weak typing, which would let the next operand decide a tensor's dtype."""
    if isinstance(x, Array) and x.weak_type:
        return cast(_T, lax.convert_element_type(x, x.dtype))
    return x


@contextmanager
def explaining(op: Op, statics: Statics, operands: Sequence[Shaped]) -> Iterator[None]:
    """Adds the op's name and its operands' types to a refusal, be it the op's own or JAX's."""
    try:
        try:
            yield
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
            if isinstance(error, MaxjaxError) or _is_our_bug(error):
                raise
            raise ArgumentError(str(error)) from error
    except MaxjaxError as error:
        parameters = signature_of(op.function).operand_parameters(statics)
        shown = list(zip(parameters, operands, strict=True))[:_OPERANDS_SHOWN]
        blame(error, op.name, (f"  {p.name}: {x.dtype}{show(x.shape)}" for p, x in shown))
        raise


def _is_our_bug(error: Exception) -> bool:
    """Whether maxjax's own code failed. JAX hides its frames, but then leaves a note or a cause."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("maxjax.")
    return is_ours and not (hasattr(error, "__notes__") or error.__cause__)
