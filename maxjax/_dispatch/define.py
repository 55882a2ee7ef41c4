"""How an op is defined: `@op` for a function of arrays, `@composite` for a front to other ops.

Neither knows how a call is carried out. They hand it to the `Dispatcher` that the layer above
installs, which unwraps tensors and runs or records the op.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from maxjax._dispatch.overloads import Decorator
from maxjax._kit.op import Op
from maxjax._kit.shapes import unwrapped
from maxjax._types.habits import check_call
from maxjax.errors import MaxjaxError

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Dispatcher(Protocol):
    tensor: Callable[[Any], Any]

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def settle_size(self, argument: str, declared: Any, measure: Callable[[], Any]) -> Any: ...


_dispatcher: Dispatcher


def install(dispatcher: Dispatcher) -> None:
    global _dispatcher
    _dispatcher = dispatcher


def call_op(definition: Op, *args: Any) -> Any:
    return _dispatcher.call(definition, args, {})


def wrap_storage(storage: Any) -> Any:
    """Returns the dispatcher's kind of tensor, for the layers below the one that defines it."""
    return _dispatcher.tensor(storage)


def op_with(*, name: str | None = None, **traits: Any) -> Decorator:
    """`@op`, with any of the attributes of `Op`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        definition = Op(function, name or function.__name__.lstrip("_"), **traits)

        @functools.wraps(function)
        def dispatched(*args: Any, **kwargs: Any) -> Any:
            return _dispatcher.call(definition, args, kwargs)

        return dispatched

    return cast(Decorator, decorate)


op = op_with()


def named_in_errors(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Puts a function's name on the errors of the ops that it calls."""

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
            error._op = function.__name__
            raise

    return front


# A composite is not compiled. It gets the caller's own arguments (tensors, arrays, lists, dims),
# looks at no more than their kinds and shapes, and calls ops.
composite = cast(Decorator, named_in_errors)


def settle_size(argument: str, declared: Any, measure: Callable[[], Any]) -> Any:
    """Returns the int or `Dim` for a size that a composite's caller may have left to the data.

    Args:
        argument: The parameter's name, for errors.
        declared: An int or a known dim, which is returned unchecked; a new name, which is bound
            to the measured size; or None, which a graph refuses.
        measure: Gives the size: as a one-element tensor, by calling an op, or as an int or a dim.
    """
    return _dispatcher.settle_size(argument, declared, measure)
