"""`cond` and `while_loop`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maxjax._dispatch import mode
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.nodes import Symbol
from maxjax._dispatch.scope import Scope
from maxjax._dispatch.storage import Handle, Storage
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.moving import copy
from maxjax._kit.op import Op
from maxjax._kit.shapes import show
from maxjax._types.tensor_type import TensorType, check_type
from maxjax.errors import ArgumentError, DeviceError, DTypeError, UnsupportedError, UsageError
from maxjax.graph._recorder import spec_of
from maxjax.graph.graph import as_values
from maxjax.graph.value import BufferValue
from maxjax.ops import placement
from maxjax.ops._shared import branching
from maxjax.tensor import Tensor


@named_in_errors
def cond(
    pred: Any,
    out_types: Iterable[TensorType] | None,
    then_fn: Callable[[], Any],
    else_fn: Callable[[], Any],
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
    if gives_arrays([pred]):
        on_arrays = [_on_arrays(name, branch, declared) for name, branch in branches.items()]
        return lax.cond(_check_verdict("pred", jnp.asarray(pred)).reshape(()), *on_arrays)
    pred = _as_tensor(pred)
    _check_verdict("pred", pred._described)
    recorded: list[tuple[Scope, list[Symbol], list[Symbol]]] = []
    for name, branch in branches.items():
        scope = Scope()
        results = _record(scope, branch)
        _check_results(name, results, declared, scope.x64)
        recorded.append((scope, [], results))
    return _call(branching.COND, recorded, pred, results)


@named_in_errors
def while_loop(
    initial_values: Any, predicate: Callable[..., Any], body: Callable[..., Any]
) -> list[Any]:
    """Replaces the values by `body(*values)` while `predicate(*values)`, and returns the last.

    Each function is traced once, and may read and store into the tensors around it. As with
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
    if any(isinstance(value, BufferValue) for value in values):
        raise UnsupportedError(
            "a buffer cannot be one of initial_values.\nThe body can store into it as it is."
        )
    if gives_arrays(values):
        arrays = list(map(jnp.asarray, values))
        return lax.while_loop(
            lambda xs: _check_verdict("predicate's result", jnp.asarray(predicate(*xs))).reshape(
                ()
            ),
            lambda xs: _on_arrays("body", body, arrays)(*xs),
            arrays,
        )
    values = list(map(_as_tensor, values))
    recorded = []
    for function in (predicate, body):
        scope = Scope()
        carried = [scope.parameter(value._described) for value in values]
        recorded.append((scope, carried, _record(scope, function, carried)))
    (_, _, verdicts), (_, _, results) = recorded
    if len(verdicts) != 1:
        raise UsageError(f"predicate must return one bool tensor, got {len(verdicts)} values.")
    _check_verdict("predicate's result", verdicts[0])
    _check_results("body", results, carried, x64=True)
    return _call(branching.WHILE_LOOP, recorded, values, carried)


def _on_arrays(name: str, function: Callable[..., Any], declared: Sequence[Any]) -> Any:
    def checked(*values: jax.Array) -> list[jax.Array]:
        results = list(map(jnp.asarray, as_values(function(*values))))
        _check_results(name, results, declared, x64=False)
        return results

    return checked


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float):
        return mode.giving_tensors(placement.constant, value)
    return value if isinstance(value, Handle) else mode.giving_tensors(call_op, copy, value)


def _record(
    scope: Scope, function: Callable[..., Any], carried: Sequence[Symbol] = ()
) -> list[Symbol]:
    arguments = [Tensor._over(Storage(symbol)) for symbol in carried]
    return scope.run(
        lambda: [scope.read(_as_tensor(x)._storage) for x in as_values(function(*arguments))]
    )


def _check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, got {type(function).__name__}.")


def _check_verdict(name: str, value: Any) -> Any:
    if value.dtype != bool or any(size != 1 for size in value.shape):
        raise DTypeError(f"{name} must be a bool with one element, got {_types([value])}.")
    return value


def _check_results(name: str, results: Sequence[Any], declared: Sequence[Any], x64: bool) -> None:
    wanted = [(x.shape, x.dtype if x64 else allowed_dtype(x.dtype)) for x in declared]
    if [(x.shape, x.dtype) for x in results] != wanted:
        raise DTypeError(f"{name} must return {_types(declared)}, got {_types(results)}.")


def _types(values: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{show(x.shape)}" for x in values) or "nothing"


def _call(
    op: Op,
    recorded: Sequence[tuple[Scope, list[Symbol], list[Symbol]]],
    operand: Any,
    result_types: Sequence[Symbol],
) -> list[Any]:
    """Calls a control-flow op on all that its functions read and store into."""
    scopes = [scope for scope, _, _ in recorded]
    stored = list(dict.fromkeys(storage for scope in scopes for storage in scope.stored))
    outer = list(dict.fromkeys([*stored, *(s for scope in scopes for s in scope.captured)]))
    nodes = [node for scope in scopes for node in scope.nodes]
    devices = {symbol.device for scope in scopes for symbol in scope.captured.values()}
    devices.update(symbol.device for symbol in result_types)
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise DeviceError(f"a branch or a loop runs on one device, but this one uses {names}.")
    blocks = tuple(scope.block(own, outer, len(stored), ends) for scope, own, ends in recorded)
    tensors = list(map(Tensor._over, outer))
    results = mode.giving_tensors(
        call_op,
        branching.variant(op, len(stored), any(node.op.has_effect for node in nodes)),
        tensors[: len(stored)],
        tensors[len(stored) :],
        operand,
        blocks,
        tuple((symbol.shape, symbol.dtype) for symbol in result_types),
        None if outer or not devices or op is branching.WHILE_LOOP else devices.pop(),
    )
    return results[:-1]
