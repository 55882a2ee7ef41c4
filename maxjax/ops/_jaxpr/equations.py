"""`Equation`, which an entry of the table gets, and the table itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from jax.extend import core

from maxjax._kit.op import Spec
from maxjax.ops._jaxpr.recording import Body
from maxjax.ops._jaxpr.terms import Shape, View

AnyJaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Entry: TypeAlias = Callable[..., View | Sequence[View]]

_E = TypeVar("_E", bound=Entry)


class Reader(Protocol):
    def inline(self, jaxpr: AnyJaxpr, operands: Sequence[View]) -> list[View]:
        """Returns a jaxpr's results."""

    def body(self, jaxpr: AnyJaxpr) -> Body:
        """Returns a jaxpr as a function that can be recorded elsewhere."""

    def before_rule(self, x: View) -> View:
        """Marks an operand of a function that has a derivative of its own."""


class Equation(NamedTuple):
    """One use of a primitive.

    An entry of the table takes this, the operands, and by name the primitive's parameters, whose
    sizes are ints and `Dim`s. It returns the results, or raises `Unsupported`.
    """

    source: core.JaxprEqn
    results: Sequence[Spec]
    reader: Reader

    @property
    def name(self) -> str:
        return str(self.source.primitive.name)

    @property
    def result(self) -> Spec:
        return self.results[0]

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> np.dtype:
        return self.result.dtype


TABLE: dict[str, Entry] = {}


def entry(*names: str) -> Callable[[_E], _E]:
    """Puts a function in the table, for the primitives of these names."""

    def register(function: _E) -> _E:
        TABLE.update(dict.fromkeys(names, function))
        return function

    return register


def opened(jaxpr: AnyJaxpr) -> tuple[core.Jaxpr, Sequence[object]]:
    """Returns a jaxpr and its constants. Whether it comes with any depends on the JAX."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def called_by(equation: core.JaxprEqn) -> AnyJaxpr | None:
    """Returns the jaxpr that an equation does no more than call."""
    key = CALLS.get(equation.primitive.name)
    return equation.params[key] if key else None


OWN_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# The parameter that holds each call's function.
CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "call", *OWN_DERIVATIVES), "call_jaxpr"),
}
