"""`cond` and `while_loop`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import (
    described,
    is_graph_buffer,
)
from maxjax._kit.op import spec_of
from maxjax._kit.roles import Operand, Operands
from maxjax._types.arrays import Shaped
from maxjax._types.tensor_type import TensorType, check_type
from maxjax.errors import (
    ArgumentError,
    DTypeError,
    UnsupportedError,
    UsageError,
)
from maxjax.ops._shared import branching
from maxjax.ops._shared.bodies import (
    Checked,
    as_tensor,
    as_values,
    call_recorded,
    call_traced,
    check_callable,
    check_results,
    keeping_blame,
    show_types,
)


@keeping_blame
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
    check_callable(**branches)
    functions = [(f, functools.partial(check_results, n, declared)) for n, f in branches.items()]
    on_arrays = gives_arrays([pred])
    pred = jnp.asarray(pred) if on_arrays else as_tensor(branching.COND, pred)
    _check_verdict("pred", [described(pred)])
    return (call_traced if on_arrays else call_recorded)(branching.COND, functions, [], [pred])


@keeping_blame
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
    check_callable(predicate=predicate, body=body)
    if not values:
        raise ArgumentError("initial_values must hold at least one tensor.")
    if any(map(is_graph_buffer, values)):
        raise UnsupportedError(
            "a buffer cannot be one of initial_values.\nThe body can store into it as it is."
        )
    op, on_arrays = branching.WHILE_LOOP, gives_arrays(values)
    values = [jnp.asarray(x) if on_arrays else as_tensor(op, x) for x in values]
    functions: list[Checked] = [
        (predicate, lambda results, x64: _check_verdict("predicate's result", results)),
        (body, functools.partial(check_results, "body", list(map(described, values)))),
    ]
    return (call_traced if on_arrays else call_recorded)(op, functions, values, [values])


def _check_verdict(name: str, values: Sequence[Shaped]) -> None:
    if len(values) != 1:
        raise UsageError(f"predicate must return one bool tensor, got {len(values)} values.")
    if values[0].dtype != bool or any(size != 1 for size in values[0].shape):
        raise DTypeError(f"{name} must be a bool with one element, got {show_types(values)}.")
