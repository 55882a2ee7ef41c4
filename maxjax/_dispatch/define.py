"""How an op is defined: `@op` for a function of arrays, `@composite` for a front to other ops."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.dispatcher import dispatch
from maxjax._dispatch.handles import Handle, unwrapped
from maxjax._dispatch.overloads import Decorator
from maxjax._dispatch.recorder import size_is_needed
from maxjax._kit.op import Op
from maxjax._kit.packed import unpack
from maxjax._kit.shapes import as_size, is_tensor
from maxjax._kit.traits import PARALLEL
from maxjax._types.dim import Length, SymbolicDim
from maxjax._types.habits import check_call
from maxjax.errors import MaxjaxError, blame

_P = ParamSpec("_P")
_R = TypeVar("_R")


def call_op(definition: Op, *args: object) -> Any:
    return dispatch(definition, args, {})


def op_with(*, name: str | None = None, **fields: Any) -> Decorator:
    """`@op`, with any of the attributes of `Op`."""

    def decorate(function: Callable[..., object]) -> Callable[..., object]:
        own = function.__name__.lstrip("_")
        definition = Op(function, name or own, **{"id": own, **fields})

        @functools.wraps(function)
        def dispatched(*args: object, **kwargs: object) -> object:
            return dispatch(definition, args, kwargs)

        return dispatched

    return cast(Decorator, decorate)


op = op_with()
elementwise = op_with(axes=PARALLEL, rowwise=True)


def named_in_errors(function: Callable[_P, _R], *, overrule: bool = True) -> Callable[_P, _R]:
    """Puts a function's name on its errors, and if it may `overrule` them, on those of its ops."""

    @functools.wraps(function)
    def front(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            try:
                keywords = kwargs and {name: unwrapped(x) for name, x in kwargs.items()}
                return function(*map(unwrapped, args), **keywords)  # type: ignore[arg-type]
            except TypeError:
                check_call(function, args, kwargs)
                raise
        except MaxjaxError as error:
            blame(error, function.__name__, overrule=overrule)
            raise

    return front


# A composite is not compiled. It gets the caller's own arguments (tensors, arrays, lists, dims),
# looks at no more than their kinds and shapes, and calls ops.
composite = cast(Decorator, named_in_errors)


def settle_size(argument: str, declared: object, measure: Callable[[], Any]) -> Length:
    """Returns the int or `Dim` for a size that a composite's caller may have left to the data.

    Args:
        argument: The parameter's name, for errors.
        declared: An int or a known dim, which is returned unchecked; a new name, which is bound
            to the measured size; or None, which a graph refuses.
        measure: Gives the size: as a one-element tensor, by calling an op, or as an int or a dim.
    """
    recorder = mode.current_recorder()
    if recorder is not None:
        return recorder.settle_size(argument, declared, measure)
    size = None if declared is None else as_size(declared)
    if not (size is None or isinstance(size, SymbolicDim)):
        return size
    measured = measure()
    if not is_tensor(measured):
        return as_size(measured)
    count = measured._storage.read() if isinstance(measured, Handle) else measured
    if isinstance(count, jax.core.Tracer):
        raise size_is_needed(argument, "as an int under jax.jit and the like")
    return int(unpack(count).item())
