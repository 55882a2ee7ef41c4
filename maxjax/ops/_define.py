"""How an op is defined: `@op` for a function of arrays, `@composite` for a front to other ops.

Neither knows how a call is carried out. They hand it to the `Dispatcher` that the layer above
installs, which unwraps tensors and runs or records the op.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

from maxjax._types.habits import check_call
from maxjax.errors import MaxjaxError
from maxjax.ops._shapes import unwrapped
from maxjax.ops._signatures import Decorator

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Spec(NamedTuple):
    """An array without data, for shape rules. Sizes are ints, or `Dim`s if not static."""

    shape: tuple[Any, ...]
    dtype: Any
    device: Any = None  # a rule gives it only where it is not that of the operands

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Op:
    """A function of arrays, and what the dispatcher needs to know about it.

    Attributes:
        function: The body. Its annotations give each parameter's role. It returns an array or
            a list of them.
        name: The name in errors, printed graphs and profiles.
        rule: Gives the results' `Spec`s from the same arguments, with `Spec`s for operands.
            It is used when named dims are involved, and needed only where JAX cannot infer them.
        widens: A Python int that the other operands' dtype cannot hold stays an int64,
            where otherwise it is refused.
        updates: How many of the leading operands are stored into. Their memory is donated, and
            as many leading results are their new values.
        takes_packed: The body gets an operand that is stored as `Packed` bits in that form.
        has_effect: The op runs even if nothing uses its results. It has at least one.
        spans_devices: The operands and results may be on several devices. The body is not
            compiled, but runs between programs, and `rule` always gives the results' types.
    """

    function: Callable[..., Any]
    name: str
    rule: Callable[..., Any] | None = None
    widens: bool = False
    updates: int = 0
    takes_packed: bool = False
    has_effect: bool = False
    spans_devices: bool = False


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
