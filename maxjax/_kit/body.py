"""Runs an op's body on traced arrays, in the same way for every mode."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax import lax

from maxjax._dispatch import mode
from maxjax._kit.checks import collector
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Op
from maxjax._kit.packed import Packed, unpack
from maxjax._kit.shapes import show
from maxjax._kit.signature import signature_of
from maxjax._types.defaults import setting
from maxjax.errors import ArgumentError, MaxjaxError

_OPERANDS_SHOWN = 6


def run_body(op: Op, statics: tuple[Any, ...], operands: Sequence[Any]) -> Any:
    """Returns the op's result: an array or a list of them."""
    found = collector.get()
    if found is not None:
        found.op = op.name
    with (
        setting(mode.current, None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.named_scope(op.name),
        explaining(op, statics, operands),
    ):
        arrays = [_as_array(x if op.takes_packed else unpack(x)) for x in operands]
        result = _call(op, statics, arrays)
        return list(map(firm, result)) if isinstance(result, list | tuple) else firm(result)


def _call(op: Op, statics: tuple[Any, ...], arrays: list[Any]) -> Any:
    signature = signature_of(op.function)
    try:
        return signature.call(op.function, statics, arrays)
    except Exception as error:
        # On a mesh with explicit axes, JAX refuses an op whose result has no obvious sharding.
        split = [s for s in map(_sharding, jax.tree.leaves(arrays)) if any(s.spec)]
        if isinstance(error, MaxjaxError) or not split:
            raise
    with jax.sharding.use_abstract_mesh(split[0].mesh):
        whole = jax.sharding.reshard(arrays, split[0].update(spec=jax.P()))
        result = signature.call(op.function, statics, whole)
        for position, destination in enumerate(arrays[: op.updates]):
            shardings = jax.tree.map(_sharding, destination)
            result[position] = jax.sharding.reshard(result[position], shardings)
    return result


def _sharding(x: Any) -> Any:
    return jax.typeof(x).sharding


def _as_array(x: Any) -> Any:
    """Narrows an operand where 64-bit types are off."""
    if isinstance(x, Packed) or (isinstance(x, jax.Array) and x.dtype == allowed_dtype(x.dtype)):
        return x
    return jax.numpy.asarray(x, allowed_dtype(x.dtype))


def firm(x: Any) -> Any:
    """Drops JAX's weak typing, which would let the next operand decide a tensor's dtype."""
    return lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


@contextmanager
def explaining(op: Op, statics: tuple[Any, ...], operands: Sequence[Any]) -> Iterator[None]:
    """Adds the op's name and its operands' types to an error."""
    try:
        try:
            yield
        except MaxjaxError:
            raise
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
            raise ArgumentError(str(error)) from error
    except MaxjaxError as error:
        error._op = error._op or op.name
        if not error._operands:
            parameters = signature_of(op.function).operand_parameters(statics)
            shown = list(zip(parameters, operands, strict=True))[:_OPERANDS_SHOWN]
            error._operands = tuple(f"  {p.name}: {x.dtype}{show(x.shape)}" for p, x in shown)
        raise


def at_the_call(error: MaxjaxError) -> MaxjaxError:
    """Drops the frames below the call, and JAX's note about having hidden its own."""
    vars(error).pop("__notes__", None)
    return error.with_traceback(None)
