"""Turns a jaxpr into terms, an equation at a time."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core

from maxjax._dispatch.storage import DTYPES
from maxjax._kit.op import Spec
from maxjax.ops._jaxpr import boxes, table  # noqa: F401  # importing it fills the table
from maxjax.ops._jaxpr.equations import TABLE, AnyJaxpr, Equation, opened
from maxjax.ops._jaxpr.recording import Body
from maxjax.ops._jaxpr.sizes import TraceSizes, is_symbolic
from maxjax.ops._jaxpr.terms import Term, Unsupported, View, call, constant

# These pass a random key on, and so need not know that it is one.
_TAKING_KEYS = ("jit", "closed_call", "remat2", "scan", "while", "cond")


@dataclasses.dataclass
class Reader:
    """Reads the jaxprs of one trace.

    Attributes:
        parallel: The names that the user lets a box be padded along.
        mark_rule: Takes a tensor that goes into a function with a derivative of its own.
        has_rules: Whether there was such a function.
    """

    sizes: TraceSizes
    parallel: Sequence[str]
    mark_rule: Callable[[object], object]
    has_rules: bool = False

    def inline(self, jaxpr: AnyJaxpr, operands: Sequence[View]) -> list[View]:
        plain, constants = opened(jaxpr)
        given = [*map(as_constant, constants), *operands]
        values = dict(zip([*plain.constvars, *plain.invars], given, strict=True))

        def read(x: core.Var | core.Literal) -> View:
            return constant(x.val, x.aval.dtype) if isinstance(x, core.Literal) else values[x]  # type: ignore[attr-defined]

        for equation in plain.eqns:
            results = self._results(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, plain.outvars))

    def body(self, jaxpr: AnyJaxpr) -> Body:
        inputs = [Term("input", *self.type_of(x)[:2]) for x in opened(jaxpr)[0].invars]
        return Body(inputs, self.inline(jaxpr, [x.whole for x in inputs]))

    def before_rule(self, x: View) -> View:
        self.has_rules = True
        if x.term.constant is not None or not jax.numpy.issubdtype(x.dtype, np.inexact):
            return x
        marked = call(self.mark_rule, Spec(x.term.shape, x.dtype), x.term.whole)
        return x._replace(term=marked.term)

    def type_of(self, x: core.Var | core.Literal) -> Spec:
        array = boxes.stored_type(x.aval)
        if array.dtype not in DTYPES and array.dtype != jax.dtypes.float0:
            raise Unsupported(f"it has values of the type {array.dtype}")
        return Spec(tuple(map(self.sizes.read, array.shape)), array.dtype)

    def _results(self, source: core.JaxprEqn, operands: Sequence[View]) -> Sequence[View]:
        if source.effects:
            raise Unsupported(f"it has a side effect, at {boxes.users_line(source)}")
        equation = Equation(source, list(map(self.type_of, source.outvars)), self)
        has_keys = any(boxes.is_key(x.aval) for x in (*source.invars, *source.outvars))
        if equation.name in TABLE and (equation.name in _TAKING_KEYS or not has_keys):
            parameters = {name: self._plain(x) for name, x in source.params.items()}
            with contextlib.suppress(Unsupported):
                results = TABLE[equation.name](equation, *operands, **parameters)
                results = [results] if isinstance(results, View) else results
                return list(map(_as_declared, results, equation.results))
        if boxes.holds_rules(source):
            operands = list(map(self.before_rule, operands))
        return boxes.boxed(equation, operands, self.sizes, self.parallel)

    def _plain(self, parameter: object) -> object:
        if type(parameter) in (tuple, list):
            return tuple(map(self._plain, parameter))  # type: ignore[call-overload]
        is_size = isinstance(parameter, np.integer) or is_symbolic(parameter)
        return self.sizes.read(parameter) if is_size else parameter


def _as_declared(x: View, declared: Spec) -> View:
    """Gives a result JAX's way to write its sizes, where an entry has used another."""
    if x.shape == declared.shape:
        return x
    return call(lambda tensor: tensor, declared, x)


def as_constant(value: object) -> View:
    if isinstance(value, jax.core.Tracer):
        raise Unsupported("it closes over a value that JAX is tracing")
    is_key = isinstance(value, jax.Array) and boxes.is_key(jax.typeof(value))
    return constant(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
