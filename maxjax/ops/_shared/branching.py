"""The ops behind `cond` and `while_loop`: they run recorded blocks under `lax`'s control flow."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.blocks import Block
from maxjax._kit.checks import collector
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import in_form_of, unpack
from maxjax._kit.roles import DeviceLike, Exact, Operands

# The results are the stored tensors' new values, the user's own results, and an empty array:
# an op that only prints still needs one.
ResultTypes = tuple[tuple[tuple[Any, ...], Any], ...]


def _threading_checks(control: Callable[..., Any]) -> Any:
    """Carries the status of the run-time checks through a branch or a loop.

    `control(status, traced)` returns the last status and its result, where
    `traced(status, function, *args)` does the same for a function that may make checks.
    """
    found = collector.get()
    if found is None:
        return control(None, lambda status, function, *args: (None, function(*args)))[1]

    def traced(status: Array, function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        found.resume(status)
        result = function(*args)
        return found.status(), result

    status, result = control(found.status(), traced)
    found.resume(status if found.checks else None)
    return result


def _run(
    block: Block, states: Sequence[Any], arguments: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    results = block.run([*states, *arguments])
    return list(map(in_form_of, states, results)), list(map(unpack, results[len(states) :]))


def _cond(
    states: Operands,
    captured: Operands,
    pred: Exact,
    blocks: tuple[Block, Block],
    types: ResultTypes,
    device: DeviceLike | None,
) -> list[Any]:
    def control(status: Any, traced: Callable[..., Any]) -> Any:
        branches = [functools.partial(traced, status, _run, b) for b in blocks]
        return lax.cond(pred.reshape(()), *branches, states, captured)

    new_states, results = _threading_checks(control)
    return [*new_states, *results, jnp.zeros(0, bool)]


def _while_loop(
    states: Operands,
    captured: Operands,
    initial_values: Operands,
    blocks: tuple[Block, Block],
    types: ResultTypes,
    device: DeviceLike | None,
) -> list[Any]:
    predicate, body = blocks

    # The predicate's verdict is carried, so that it too may store and make checks.
    def test(states: list[Any], values: list[Any]) -> tuple[Any, ...]:
        states, (verdict,) = _run(predicate, states, [*captured, *values])
        return verdict.reshape(()), states, values

    def step(_: Array, states: list[Any], values: list[Any]) -> tuple[Any, ...]:
        states, results = _run(body, states, [*captured, *values])
        return test(states, jax.tree.map(lambda new, old: new.astype(old.dtype), results, values))

    def control(status: Any, traced: Callable[..., Any]) -> Any:
        return lax.while_loop(
            lambda carry: carry[1][0] if status is None else carry[1][0] & (carry[0][0] == 0),
            lambda carry: traced(carry[0], step, *carry[1]),
            traced(status, test, states, list(map(unpack, initial_values))),
        )

    _, new_states, results = _threading_checks(control)
    return [*new_states, *results, jnp.zeros(0, bool)]


def _rule(states: list[Spec], *arguments: Any) -> list[Spec]:
    *_, types, _ = arguments
    return [*states, *(Spec(*type) for type in types), Spec((0,), jnp.dtype(bool))]


COND = Op(_cond, "cond", rule=_rule, takes_packed=True)
WHILE_LOOP = Op(_while_loop, "while_loop", rule=_rule, takes_packed=True)


@functools.cache
def variant(op: Op, updates: int, has_effect: bool) -> Op:
    return dataclasses.replace(op, updates=updates, has_effect=has_effect)
