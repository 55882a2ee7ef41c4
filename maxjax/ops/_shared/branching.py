"""The ops that run programs under `lax`'s control flow, as `cond`, `while_loop` and `scan` do."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.traced import Traced
from maxjax._ir.program import Program
from maxjax._ir.tracing import Twins, trace
from maxjax._kit.checks import consult
from maxjax._kit.op import Op, Spec
from maxjax._kit.packed import Stored, in_form_of, unpack
from maxjax._kit.padding import bucket_shape, fit, is_data, is_padded, true_size, true_sizes
from maxjax._kit.roles import DeviceLike, Exact, Exacts, Operands, Role, Size
from maxjax._kit.traits import PARALLEL, SIZED
from maxjax._types.defaults import setting

_R = TypeVar("_R")

# It takes the stored tensors, the captured ones and a loop's values, and gives the stored tensors'
# new values and then its own results.
Body: TypeAlias = Program | Traced
_Status: TypeAlias = Array | None
_Arrays: TypeAlias = list[Array]
_Checked: TypeAlias = Callable[..., tuple[_Status, _R]]


def _threading_checks(control: Callable[[_Status, _Checked[_R]], tuple[_Status, _R]]) -> _R:
    """Carries the status of the run-time checks through a branch or a loop.

    `control(status, checked)` returns the last status and its result, where
    `checked(status, function, *args)` does the same for a function that may make checks.
    """
    found = consult()
    if found is None:
        return control(None, lambda status, function, *args: (None, function(*args)))[1]

    def checked(status: Array, function: Callable[..., _R], *args: object) -> tuple[Array, _R]:
        found.resume(status)
        result = function(*args)
        return found.status(), result

    status, result = control(found.status(), checked)
    found.resume(status if found.checks else None)
    return result


def _run(
    body: Body, states: Sequence[Stored], arguments: Sequence[Stored]
) -> tuple[list[Stored], list[Array]]:
    operands = [*states, *arguments]
    results = trace(body, operands) if isinstance(body, Program) else body.run(operands)
    return list(map(in_form_of, states, results)), list(map(unpack, results[len(states) :]))


def _cond(
    states: Operands,
    captured: Operands,
    pred: Exact,
    then_fn: Body,
    else_fn: Body,
    device: DeviceLike | None,
) -> list[Stored]:
    def control(status: _Status, checked: _Checked[_R]) -> tuple[_Status, _R]:
        branches = [functools.partial(checked, status, _run, f) for f in (then_fn, else_fn)]
        return lax.cond(pred.reshape(()), *branches, states, captured)

    return _flat(*_threading_checks(control))


def _while_loop(
    states: Operands,
    captured: Operands,
    initial_values: Operands,
    predicate: Body,
    body: Body,
    device: DeviceLike | None,
) -> list[Stored]:
    # The predicate's verdict is carried, so that it too may store and make checks.
    def test(states: list[Stored], values: list[Array]) -> tuple[Array, list[Stored], list[Array]]:
        states, (verdict,) = _run(predicate, states, [*captured, *values])
        return verdict.reshape(()), states, values

    def step(_: Array, states: list[Stored], values: list[Array]) -> tuple[object, ...]:
        states, results = _run(body, states, [*captured, *values])
        return test(states, jax.tree.map(lambda new, old: new.astype(old.dtype), results, values))

    def control(status: Any, checked: _Checked[Any]) -> tuple[_Status, Any]:
        return lax.while_loop(
            lambda carry: carry[1][0] & (carry[0] is None or carry[0][0] == 0),
            lambda carry: checked(carry[0], step, *carry[1]),
            checked(status, test, states, list(map(unpack, initial_values))),
        )

    return _flat(*_threading_checks(control)[1:])


def _scan(
    states: Operands,
    captured: Operands,
    carry: Operands,
    xs: Operands,
    length: Size,
    reverse: bool,
    body: Body,
    device: DeviceLike | None,
) -> list[Stored]:
    def step(states: list[Stored], carry: list[Array], rows: list[Array]) -> tuple[object, ...]:
        states, results = _run(body, states, [*captured, *carry, *rows])
        new = [x.astype(old.dtype) for x, old in zip(results, carry, strict=False)]
        return states, new, results[len(carry) :]

    def control(status: Any, checked: _Checked[Any]) -> tuple[_Status, Any]:
        def run(state: tuple[Any, ...], rows: list[Array]) -> tuple[Any, Any]:
            status, (*kept, ys) = checked(state[0], step, *state[1:], rows)
            return (status, *kept), ys

        def skip(state: tuple[Any, ...], rows: list[Array]) -> tuple[Any, Any]:
            assert isinstance(body, Program)
            return state, [
                jnp.zeros(y.shape, y.dtype) for y in body.outputs[len(states) + len(carry) :]
            ]

        start: Any
        start, rows = (status, states, list(map(unpack, carry))), list(map(unpack, xs))
        if (is_step := is_data([length])) is None:
            (status, *kept), ys = lax.scan(run, start, rows, length, reverse)
        else:  # a step in the tail must not store, check or print
            guarded = lambda state, row: lax.cond(row[0], run, skip, state, row[1])  # noqa: E731
            inputs = is_step, [fit(x, (length, *x.shape[1:])) for x in rows]
            (status, *kept), ys = lax.scan(guarded, start, inputs, reverse=reverse)
        return status, (kept[0], kept[1] + ys)

    return _flat(*_threading_checks(control))


def _scan_rule(states: list[Spec], captured: object, carry: list[Spec], *rest: Any) -> list[Spec]:
    _xs, length, _reverse, body, _device = rest
    ys = (Spec((length, *y.shape), y.dtype) for y in body.outputs[len(states) + len(carry) :])
    return [*states, *carry, *ys, Spec((0,), np.dtype(bool))]


def _flat(states: list[Stored], results: list[Array]) -> list[Stored]:
    """Adds an empty array, since an op that only prints still needs a result."""
    return [*states, *results, jnp.zeros(0, bool)]


def _rule(
    states: list[Spec], captured: object, operand: object, first: Body, last: Body, device: object
) -> list[Spec]:
    assert isinstance(last, Program)  # a function of arrays is never recorded
    results = (Spec(value.shape, value.dtype) for value in last.outputs[len(states) :])
    return [*states, *results, Spec((0,), np.dtype(bool))]


def _unchanged(
    states: Sequence[object],
    captured: Sequence[object],
    carry: Sequence[object] = (),
    xs: Sequence[object] = (),
    **others: object,
) -> list[int]:
    first_row = len(states) + len(captured) + len(carry)
    return [
        *range(len(states), len(states) + len(captured)),
        *range(first_row, first_row + len(xs)),
    ]


_control = functools.partial(Op, takes_packed=True, unchanged=_unchanged)
COND = _control(_cond, "cond", _rule, PARALLEL, id="cond")
WHILE_LOOP = _control(_while_loop, "while_loop", _rule, PARALLEL, id="while_loop")
SCAN = _control(_scan, "scan", _scan_rule, SIZED, id="scan")


def _by_parts(
    operands: Exacts,
    body: Program,
    twins: Annotated[Twins, Role.OTHER],
    cut: tuple[int, ...],
    batch: Size,
) -> list[Array]:
    """Runs a program on each part of the operands that are `cut`, but for those of padding."""
    rows, true = int(body.outputs[0].shape[0]), true_size(batch)

    def on_part(start: Array) -> list[Stored]:
        parts = {i: lax.dynamic_slice_in_dim(operands[i], start, rows) for i in cut}
        own = {str(batch.dim): jnp.minimum(true - start, rows)} if is_padded(batch) else {}
        with setting(true_sizes, {**true_sizes.get(), **own}):
            return trace(body, [parts.get(i, whole) for i, whole in enumerate(operands)], twins)

    def control(status: _Status, checked: _Checked[_Arrays]) -> tuple[_Status, _Arrays]:
        def step(number: Array, before: tuple[_Status, _Arrays]) -> tuple[_Status, _Arrays]:
            start, (failure, wholes) = number * rows, before
            own, parts = checked(status, on_part, start)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(_first_failure, failure, own), list(map(put, wholes, parts))

        blanks = [jnp.zeros(bucket_shape((batch, *x.shape[1:])), x.dtype) for x in body.outputs]
        return lax.fori_loop(0, (true + rows - 1) // rows, step, (status, blanks))

    return _threading_checks(control)


def _first_failure(one: Array, other: Array) -> Array:
    """Returns the status of the first op that failed, in either part."""
    return jnp.where((other[0] == 0) | ((one[0] > 0) & (one[0] <= other[0])), one, other)


BY_PARTS = Op(_by_parts, "by_parts", axes=PARALLEL)
