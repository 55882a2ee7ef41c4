"""Turns the functions that a user gives to `cond`, `while_loop` and `scan` into an op's bodies."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from maxjax._dispatch import mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.handles import (
    Handle,
    described,
    new_tensor,
    storage_of,
)
from maxjax._dispatch.scope import Scope
from maxjax._dispatch.storage import Storage
from maxjax._dispatch.traced import trace_all
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.moving import NEEDS_FULL_LENGTH, copy, rebinding
from maxjax._kit.op import Op, variant
from maxjax._kit.shapes import show
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length, limits_reached
from maxjax.errors import (
    DeviceError,
    DTypeError,
    MaxjaxError,
    UsageError,
    blame,
)
from maxjax.ops import placement

# One of the user's functions, and what checks its results, given whether 64-bit types are real.
# The check may return the types that the first results are declared to have.
Checked: TypeAlias = tuple[
    Callable[..., object], Callable[[Sequence[Shaped], bool], Sequence[Shaped] | None]
]

# An op that fails within one of the user's functions keeps the blame.
keeping_blame = functools.partial(named_in_errors, overrule=False)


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


def call_traced(
    op: Op, functions: Sequence[Checked], carried: Sequence[Any], others: Sequence[object]
) -> list[Any]:
    """Calls a control-flow op on functions of JAX arrays like `carried`, and on `others`."""

    def checked(function: Checked, *values: Array) -> list[Array]:
        results = list(map(jnp.asarray, as_values(function[0](*values))))
        function[1](results, False)
        return results

    stored, captured, bodies = trace_all(
        [functools.partial(checked, f) for f in functions], carried
    )
    states = list(map(new_tensor, stored))
    op = variant(op, len(stored), False, op.name)
    return call_op(op, states, captured, *others, *bodies, None)[:-1]


def call_recorded(
    op: Op, functions: Sequence[Checked], carried: Sequence[object], others: Sequence[object]
) -> list[Any]:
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
    op, tensors = variant(op, len(stored), has_effect, op.name), list(map(new_tensor, outer))
    device = None if outer or carried else next(iter(devices), None)
    states, captured = tensors[: len(stored)], tensors[len(stored) :]
    return mode.giving_tensors(call_op, op, states, captured, *others, *bodies, device)[:-1]


def _record(
    op: Op, scope: Scope, function: Checked, carried: Sequence[object]
) -> tuple[list[Symbol], list[Symbol]]:
    """Returns the symbols of a function's arguments and of its results."""
    own = [scope.parameter(described(value)) for value in carried]

    def run() -> list[Symbol]:
        results = as_values(function[0](*(new_tensor(Storage(symbol)) for symbol in own)))
        return [scope.read(storage_of(as_tensor(op, x))) for x in results]

    def rebound(result: Symbol, shape: tuple[Length, ...]) -> Symbol:
        tensor = call_op(rebinding, new_tensor(Storage(result)), shape, NEEDS_FULL_LENGTH)
        return scope.read(storage_of(tensor))

    results = scope.run(run)
    for place, type in enumerate(function[1](results, scope.x64) or ()):
        if results[place].shape != type.shape:
            results[place] = scope.run(functools.partial(rebound, results[place], type.shape))
    return own, results


def as_tensor(op: Op, value: object) -> Handle:
    if isinstance(value, Handle):
        return value
    try:
        if isinstance(value, float):
            return mode.giving_tensors(placement.constant, value)
        return mode.giving_tensors(call_op, copy, value)
    except MaxjaxError as error:
        raise blame(error, op.name, overrule=True)  # noqa: B904


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, got {type(function).__name__}.")


def check_results(
    name: str, declared: Sequence[Shaped], results: Sequence[Shaped], x64: bool
) -> Sequence[Shaped]:
    """Returns `declared`. A slice's `min(n, 8)` passes for 8, which the run then checks."""

    def full(x: Shaped) -> list[Length]:
        return list(map(limits_reached, x.shape))

    wanted = [(full(x), x.dtype if x64 else allowed_dtype(x.dtype)) for x in declared]
    if [(full(x), x.dtype) for x in results] != wanted:
        raise DTypeError(f"{name} must return {show_types(declared)}, got {show_types(results)}.")
    return declared


def show_types(values: Sequence[Shaped]) -> str:
    return ", ".join(f"{x.dtype}{show(x.shape)}" for x in values) or "nothing"
