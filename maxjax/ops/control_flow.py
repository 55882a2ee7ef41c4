"""`cond` and `while_loop`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import (
    Handle,
    described,
    is_graph_buffer,
    new_tensor,
    storage_of,
)
from maxjax._dispatch.scope import Scope
from maxjax._dispatch.storage import Storage
from maxjax._dispatch.traced import trace_all
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.moving import copy
from maxjax._kit.op import Op, spec_of
from maxjax._kit.roles import Operand, Operands
from maxjax._kit.shapes import show
from maxjax._types.arrays import Shaped
from maxjax._types.tensor_type import TensorType, check_type
from maxjax.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    MaxjaxError,
    UnsupportedError,
    UsageError,
    blame,
)
from maxjax.ops import placement
from maxjax.ops._shared import branching

# One of the user's functions, and what checks its results, given whether 64-bit types are real.
_Function: TypeAlias = tuple[Callable[..., object], Callable[[Sequence[Shaped], bool], None]]

# An op that fails within one of the user's functions keeps the blame.
_named = functools.partial(named_in_errors, overrule=False)


@_named
def cond(
    pred: Operand,
    out_types: Iterable[TensorType] | None,
    then_fn: Callable[[], object],
    else_fn: Callable[[], object],
) -> list[Any]:
    """Runs one of two functions, and returns its results as a list.

    Both functions are traced. They take no arguments, and may read and store into the tensors
    around them; only the stores of the one that runs take place.

    Args:
        pred: A bool with one element.
        out_types: The types that both functions return, or None if they return nothing.

    Example:
        >>> x = Tensor([1, 2])
        >>> F.cond(x.sum() > 0, [x.type], lambda: x * 2, lambda: -x)[0].tolist()
        [2.0, 4.0]
    """
    declared = [
        t if isinstance(t, jax.ShapeDtypeStruct) else spec_of(check_type(t, "each of out_types"))
        for t in as_values([out_types] if isinstance(out_types, TensorType) else out_types)
    ]
    branches = {"then_fn": then_fn, "else_fn": else_fn}
    _check_callable(**branches)
    functions = [(f, functools.partial(_check_results, n, declared)) for n, f in branches.items()]
    on_arrays = gives_arrays([pred])
    pred = jnp.asarray(pred) if on_arrays else _as_tensor(branching.COND, pred)
    _check_verdict("pred", [described(pred)])
    return (_traced if on_arrays else _recorded)(branching.COND, functions, pred, [])


@_named
def while_loop(
    initial_values: Operands, predicate: Callable[..., object], body: Callable[..., object]
) -> list[Any]:
    """Replaces the values by `body(*values)` while `predicate(*values)`, and returns the last.

    Each function is traced, and may read and store into the tensors around it. As with
    `lax.while_loop`, derivatives are forward-mode only.

    Args:
        initial_values: A tensor, or several.
        predicate: Gives a bool with one element.
        body: Gives values of the same types.

    Example:
        >>> F.while_loop(Tensor(1), lambda x: x < 100, lambda x: x * 3)[0].item()
        243.0
    """
    values = as_values(initial_values)
    _check_callable(predicate=predicate, body=body)
    if not values:
        raise ArgumentError("initial_values must hold at least one tensor.")
    if any(map(is_graph_buffer, values)):
        raise UnsupportedError(
            "a buffer cannot be one of initial_values.\nThe body can store into it as it is."
        )
    op, on_arrays = branching.WHILE_LOOP, gives_arrays(values)
    values = [jnp.asarray(x) if on_arrays else _as_tensor(op, x) for x in values]
    functions: list[_Function] = [
        (predicate, lambda results, x64: _check_verdict("predicate's result", results)),
        (body, functools.partial(_check_results, "body", list(map(described, values)))),
    ]
    return (_traced if on_arrays else _recorded)(op, functions, values, values)


def as_values(result: object) -> list[Any]:
    """Returns what a function gave as a list: None is no value, and an iterable is several."""
    if result is None:
        return []
    if isinstance(result, Mapping):
        raise UsageError(
            f"values must come one by one or in a list, got {type(result).__name__}.\n"
            "Use list(result.values())."
        )
    is_one = hasattr(result, "dtype")
    return list(result) if isinstance(result, Iterable) and not is_one else [result]


def _traced(
    op: Op, functions: Sequence[_Function], operand: object, carried: Sequence[Array]
) -> list[object]:
    """Calls a control-flow op on functions of JAX arrays."""

    def checked(function: _Function, *values: Array) -> list[Array]:
        results = list(map(jnp.asarray, as_values(function[0](*values))))
        function[1](results, False)
        return results

    stored, captured, bodies = trace_all(
        [functools.partial(checked, f) for f in functions], carried
    )
    states = list(map(new_tensor, stored))
    op = branching.variant(op, len(stored), False)
    return call_op(op, states, captured, operand, *bodies, None)[:-1]


def _recorded(
    op: Op, functions: Sequence[_Function], operand: object, carried: Sequence[Handle]
) -> list[object]:
    """Calls a control-flow op on functions of Tensors, and on all that they read and store into."""
    scopes = [Scope() for _ in functions]
    ends = [_record(op, scope, f, carried) for scope, f in zip(scopes, functions, strict=True)]
    stored = list(dict.fromkeys(storage for scope in scopes for storage in scope.stored))
    outer = list(dict.fromkeys([*stored, *(s for scope in scopes for s in scope.captured)]))
    devices = {symbol.device for scope in scopes for symbol in scope.captured.values()}
    devices.update(symbol.device for symbol in ends[-1][0] or ends[-1][1])
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise DeviceError(f"a branch or a loop runs on one device, but this one uses {names}.")
    bodies = [
        scope.program(outer, own, len(stored), results)
        for scope, (own, results) in zip(scopes, ends, strict=True)
    ]
    has_effect = any(node.op.has_effect for body in bodies for node in body.nodes)
    op, tensors = branching.variant(op, len(stored), has_effect), list(map(new_tensor, outer))
    device = None if outer or carried else next(iter(devices), None)
    states, captured = tensors[: len(stored)], tensors[len(stored) :]
    return mode.giving_tensors(call_op, op, states, captured, operand, *bodies, device)[:-1]


def _record(
    op: Op, scope: Scope, function: _Function, carried: Sequence[Handle]
) -> tuple[list[Symbol], list[Symbol]]:
    """Returns the symbols of a function's arguments and of its results."""
    own = [scope.parameter(described(value)) for value in carried]

    def run() -> list[Symbol]:
        results = as_values(function[0](*(new_tensor(Storage(symbol)) for symbol in own)))
        return [scope.read(storage_of(_as_tensor(op, x))) for x in results]

    results = scope.run(run)
    function[1](results, scope.x64)
    return own, results


def _as_tensor(op: Op, value: object) -> Handle:
    if isinstance(value, Handle):
        return value
    try:
        if isinstance(value, float):
            return mode.giving_tensors(placement.constant, value)
        return mode.giving_tensors(call_op, copy, value)
    except MaxjaxError as error:
        raise blame(error, op.name, overrule=True)  # noqa: B904


def _check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, got {type(function).__name__}.")


def _check_verdict(name: str, values: Sequence[Shaped]) -> None:
    if len(values) != 1:
        raise UsageError(f"predicate must return one bool tensor, got {len(values)} values.")
    if values[0].dtype != bool or any(size != 1 for size in values[0].shape):
        raise DTypeError(f"{name} must be a bool with one element, got {_types(values)}.")


def _check_results(
    name: str, declared: Sequence[Shaped], results: Sequence[Shaped], x64: bool
) -> None:
    wanted = [(x.shape, x.dtype if x64 else allowed_dtype(x.dtype)) for x in declared]
    if [(x.shape, x.dtype) for x in results] != wanted:
        raise DTypeError(f"{name} must return {_types(declared)}, got {_types(results)}.")


def _types(values: Sequence[Shaped]) -> str:
    return ", ".join(f"{x.dtype}{show(x.shape)}" for x in values) or "nothing"
