"""`scan`: a loop of a known length, which can be differentiated backward."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch import mode
from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import (
    Handle,
    described,
    device_of,
    is_graph_buffer,
    new_tensor,
    shape_of,
    storage_of,
)
from maxjax._dispatch.storage import Storage
from maxjax._kit.body import firm
from maxjax._kit.op import Spec
from maxjax._kit.shapes import as_size, show
from maxjax._kit.sizes import check_not_negative
from maxjax._types.arrays import Shaped
from maxjax._types.dim import DimLike, Length
from maxjax.errors import ArgumentError, ShapeError, UnsupportedError, UsageError
from maxjax.ops import placement
from maxjax.ops._shared import bodies
from maxjax.ops._shared.branching import SCAN


class _Promoted(Exception):
    """The body gave a Python number in the carry another dtype. It holds the new carry."""


@bodies.keeping_blame
def scan(
    body: Callable[..., object],
    carry: object,
    xs: object = None,
    *,
    length: DimLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Calls `carry, y = body(carry, x)` for each `x` along the first axis of `xs`, as `lax.scan`.

    It returns the last carry, and the stacked `y`s. The body is traced and compiled once, and may
    read and store into the tensors around it. `carry`, `xs` and `y` may be any pytrees of tensors,
    such as a `Module` whose parameters are those of several layers, stacked.

    Args:
        length: The number of steps, which is needed only if `xs` is None.
        reverse: Go from the last `x` to the first. Each `y` keeps the place of its `x`.

    Example:
        >>> total, running = F.scan(lambda total, x: (total + x,) * 2, 0, Tensor([1, 2, 3]))
        >>> total.item(), running.tolist()
        (6.0, [1.0, 3.0, 6.0])
    """
    bodies.check_callable(body=body)
    (first, carry_form), (stacked, xs_form) = _flatten(carry), _flatten(xs)
    if any(map(is_graph_buffer, first)):
        raise UnsupportedError("a buffer cannot be in carry.\nThe body can store into it as it is.")
    steps = _length(stacked, length)
    # Under a transform JAX traces the body, which may then hold any JAX code.
    is_traced = mode.current_recorder() is None and (
        mode.current_trace() is not None or gives_arrays([*first, *stacked])
    )
    as_arrays = is_traced and gives_arrays([*first, *stacked])
    are_tensors = [isinstance(x, Handle) or not as_arrays for x in (*first, *stacked)]
    ys: list[Any] = []  # the form of `y`, and whether each of its leaves is a tensor

    def step(*values: Any) -> list[object]:
        values = tuple(map(_as_kind, values, are_tensors))
        result = body(
            carry_form.unflatten(values[: len(first)]), xs_form.unflatten(values[len(first) :])
        )
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise UsageError(
                f"body must return a pair (carry, y), got {type(result).__name__}.\n"
                "If there is nothing to stack, y is None."
            )
        (new, new_form), (leaves, form) = map(_flatten, result)
        if new_form != carry_form:
            raise UsageError(f"body must return a carry of the form {carry_form}, got {new_form}.")
        ys[:] = form, [isinstance(y, Handle) or not as_arrays for y in leaves]
        return [*new, *leaves]

    def run(start: Sequence[object]) -> list[Any]:
        values, slabs = ([_operand(x, is_traced) for x in part] for part in (start, stacked))
        types = list(map(described, values))

        def check(results: Sequence[Shaped], x64: bool) -> Sequence[Shaped]:
            promoted = list(map(_promoted, start, types, results))
            if any(new is not old for new, old in zip(promoted, start, strict=True)):
                raise _Promoted(promoted)
            return bodies.check_results("body's carry", types, results[: len(types)], x64)

        call = bodies.call_traced if is_traced else bodies.call_recorded
        rows = [_row_of(slab) for slab in slabs]
        return call(SCAN, [(step, check)], [*values, *rows], [values, slabs, steps, reverse])

    results = None
    while results is None:  # one number's new dtype may change that of another
        try:
            results = run(first)
        except _Promoted as promotion:
            first = promotion.args[0]
    results = list(map(_as_kind, results, [*are_tensors[: len(first)], *ys[1]]))
    return carry_form.unflatten(results[: len(first)]), ys[0].unflatten(results[len(first) :])


def _flatten(tree: object) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, lambda node: isinstance(node, Handle))


def _length(stacked: Sequence[object], length: DimLike | None) -> Length:
    shapes = list(map(shape_of, stacked))
    if not all(shapes):
        raise ShapeError("each tensor in xs needs a first axis to go along, but one has rank 0.")
    lengths = dict.fromkeys(
        [*([] if length is None else [as_size(length)]), *(s[0] for s in shapes)]
    )
    if not lengths:
        raise ArgumentError("xs holds no tensor, so length must give the number of steps.")
    if len(lengths) > 1:
        raise ShapeError(f"length and the first axes of xs must be equal, got {show(lengths)}.")
    (steps,) = lengths
    check_not_negative(length=steps)
    return steps


def _is_key(x: object) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _operand(x: Any, is_traced: bool) -> object:
    if is_traced:
        return (
            x if _is_key(x) else firm(jnp.asarray(placement.constant(x) if _is_foreign(x) else x))
        )
    return bodies.as_tensor(SCAN, jax.random.key_data(x) if _is_key(x) else x)


def _is_foreign(x: object) -> bool:
    return not isinstance(x, Handle | Array | int | float | complex)


def _row_of(slab: Any) -> object:
    if isinstance(slab, Handle):
        return Spec(shape_of(slab)[1:], described(slab).dtype, device_of(slab))
    return (
        jax.eval_shape(lambda x: lax.dynamic_index_in_dim(x, 0, keepdims=False), slab)
        if slab.shape[0]
        else jax.ShapeDtypeStruct(slab.shape[1:], slab.dtype)
    )


def _promoted(given: object, old: Shaped, new: Shaped) -> object:
    if type(given) not in (int, float, complex) or new.dtype == old.dtype:
        return given
    cast = np.array(given).astype(new.dtype)
    return cast if cast == given or jnp.issubdtype(new.dtype, jnp.inexact) else given


def _as_kind(x: Any, is_tensor: bool) -> object:
    if _is_key(described(x)) or not is_tensor:
        return storage_of(x).share() if isinstance(x, Handle) else x
    return x if isinstance(x, Handle) else new_tensor(Storage(x, trace=mode.current_trace()))
