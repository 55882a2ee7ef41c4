"""The size of one axis: a number, a name, or an expression over names."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from maxjax._types import polynomial
from maxjax._types.polynomial import Polynomial
from maxjax.errors import ArgumentError, ShapeError, UsageError


def _as_numbers(values: Iterable[object]) -> list[object]:
    return [int(value) if isinstance(value, Dim) else value for value in values]


def _arithmetic(
    on_terms: Callable[[Polynomial, Polynomial], Polynomial] | None,
    on_numbers: Callable[..., object],
) -> tuple[Callable[[Dim, object], Any], Callable[[Dim, object], Any]]:
    """Makes an operator and its reflection. A result that is no size is a plain number."""

    def apply(lhs: object, rhs: object) -> Any:
        if not (isinstance(lhs, _OPERANDS) and isinstance(rhs, _OPERANDS)):
            return NotImplemented
        if on_terms is None or not (isinstance(lhs, _SIZES) and isinstance(rhs, _SIZES)):
            return on_numbers(*_as_numbers([lhs, rhs]))
        return _from_terms(on_terms(Dim(lhs)._terms, Dim(rhs)._terms))

    return apply, lambda self, other: apply(other, self)


def _ordering(compare: Callable[..., bool]) -> Callable[[Dim, object], bool]:
    def apply(self: Dim, other: object) -> bool:
        if not isinstance(other, Dim | int | float | np.number):
            return NotImplemented
        if names_in([self, other]):
            raise UsageError(
                f"{self} and {other} cannot be compared: a named dim has no value until the graph "
                "runs.\nTo cut an axis to a limit, slice it: x[:512] leaves a shorter one whole."
            )
        return compare(*_as_numbers([self, other]))

    return apply


class Dim:
    """The size of an axis: static for an int, symbolic for a name, algebraic for an expression.

    Dims are immutable, equal the int or name that they came from, and compare in a canonical
    form. Only a static dim has an integer value and an order.

    Example:
        >>> from maxjax.graph import Dim
        >>> Dim("n") + 1, (Dim("n") * 6) // 3 == Dim("n") + "n"
        (Dim('n') + Dim(1), True)
    """

    __slots__ = ()
    __array_ufunc__: Any = None  # so that `np.int64(2) * dim` is a Dim
    _terms: Polynomial
    _plain: Any  # what it equals and hashes as: an int, a name or its terms

    def __new__(cls, value: DimLike) -> Dim:
        if type(value) is int:
            return _static(value)
        if isinstance(value, Dim):
            return value
        if isinstance(value, str):
            if not value.isidentifier():
                raise ArgumentError(f"the name of a dim must be an identifier, got {value!r}.")
            return _from_terms(polynomial.variable(value))
        try:
            size = operator.index(value)
        except TypeError:
            raise UsageError(f"a size must be an int, a name or a Dim, got {value!r}.") from None
        return _static(size)

    @property
    def parameters(self) -> Iterator[SymbolicDim]:
        """The symbolic dims that this one depends on."""
        return map(SymbolicDim, dict.fromkeys(polynomial.names(self._terms)))

    __add__, __radd__ = _arithmetic(polynomial.add, operator.add)
    __sub__, __rsub__ = _arithmetic(polynomial.subtract, operator.sub)
    __mul__, __rmul__ = _arithmetic(polynomial.multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(polynomial.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(polynomial.modulo, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __neg__(self) -> Dim:
        return 0 - self

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __index__(self) -> int:
        raise UsageError(
            f"the dim {self} has no value until the graph runs.\n"
            "Pass the Dim itself: ops take one as a size, and as an integer operand."
        )

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self._terms == other._terms
        if isinstance(other, int | str | np.integer):
            return bool(self._plain == other)
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._plain)

    def __reduce__(self) -> tuple[object, ...]:
        return _from_terms, (self._terms,)

    def __str__(self) -> str:
        return polynomial.render(self._terms, str)

    def __repr__(self) -> str:
        return polynomial.render(self._terms, lambda atom: f"Dim({atom!r})")


class StaticDim(Dim, int):  # type: ignore[misc]  # its arithmetic gives dims
    """A size that is known. It is an `int` too, so JAX and NumPy take it as a number."""

    def __index__(self) -> int:
        return self._plain

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        return getattr(ufunc, method)(*_as_numbers(inputs), **options)

    @property
    def dim(self) -> int:
        return int(self)

    def __bool__(self) -> bool:
        return bool(self._terms)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __repr__(self) -> str:
        return f"Dim({int(self)})"


class SymbolicDim(Dim):
    """A size that has a name, and a value only when a model runs."""

    __slots__ = ("_plain", "_terms")

    @property
    def name(self) -> str:
        return self._plain

    def __new__(cls, value: DimLike) -> SymbolicDim:
        dim = Dim(value)
        if not isinstance(dim, SymbolicDim):
            raise UsageError(f"a SymbolicDim needs a name, got {value!r}.")
        return dim


class AlgebraicDim(Dim):
    """A size that is computed from named ones."""

    __slots__ = ("_plain", "_terms")


DimLike: TypeAlias = int | str | Dim | np.integer

# A size as the library holds it: an int, or a `Dim` if it is named. Within an op's body, one of
# JAX's symbolic dims may stand in for an int.
Length: TypeAlias = int | Dim

_SIZES = (Dim, int, str, np.integer)
_OPERANDS = (*_SIZES, float, np.floating, np.ndarray, jax.Array)


def _from_terms(terms: Polynomial) -> Dim:
    size = polynomial.as_constant(terms)
    if size is not None:
        return Dim(size)
    name = polynomial.as_factor(terms)
    kind = SymbolicDim if isinstance(name, str) else AlgebraicDim
    dim = cast("SymbolicDim | AlgebraicDim", object.__new__(kind))
    dim._terms, dim._plain = terms, name if isinstance(name, str) else terms
    return dim


@functools.lru_cache(maxsize=4096)
def _static(size: int) -> Dim:
    if not -(2**63) <= size < 2**63:
        raise ArgumentError(f"a size must fit int64, got {size}.")
    dim = int.__new__(StaticDim, size)
    dim._terms, dim._plain = polynomial.constant(size), size
    return dim


def names_in(sizes: Iterable[object]) -> list[str]:
    """Returns the names that the dims among `sizes` depend on, each once."""
    found = (n for size in sizes if isinstance(size, Dim) for n in polynomial.names(size._terms))
    return list(dict.fromkeys(found))


def evaluate(size: object, values: Mapping[str, object]) -> Any:
    """Returns the value of a dim, given those of its names. A plain size is returned as it is."""
    if not isinstance(size, Dim):
        return size
    return polynomial.evaluate(size._terms, values.__getitem__, _lesser)


def minimum(lhs: Length, rhs: Length) -> Dim:
    return _from_terms(polynomial.minimum(Dim(lhs)._terms, Dim(rhs)._terms))


def maximum(lhs: Length, rhs: Length) -> Dim:
    return lhs + rhs - minimum(lhs, rhs)


def _lesser(lhs: Length | jax.Array, rhs: Length | jax.Array) -> object:
    """`min`, for each kind of value that a name may be given."""
    if isinstance(lhs, jax.Array) or isinstance(rhs, jax.Array):
        return jnp.minimum(lhs, rhs)  # type: ignore[arg-type]  # a Dim never meets an array
    if isinstance(lhs, Dim) or isinstance(rhs, Dim):
        return minimum(lhs, rhs)
    return jax.core.min_dim(lhs, rhs)


def limits_reached(size: Length, up_to: float = math.inf) -> Length:
    """Returns what a size is if each `min(x, limit)` in it is its limit, for limits `up_to` one."""

    def lesser(x: Length, limit: Length) -> Length:
        return limit if isinstance(limit, int) and limit <= up_to else minimum(x, limit)

    if not isinstance(size, AlgebraicDim):
        return size
    reached = polynomial.evaluate(size._terms, Dim, lesser)
    return int(reached) if isinstance(reached, int) else reached


_OPERATORS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    "min_": minimum,
    # JAX spells its dims with these.
    ast.Pow: lambda base, exponent: math.prod([base] * int(exponent)),
    "floordiv_": operator.floordiv,
    "mod_": operator.mod,
    "max_": maximum,
}


def parse_dim(text: str, lookup: Callable[[str], Dim] = Dim) -> Dim:
    """Reads the `str` of a `Dim`, or of one of JAX's symbolic dims."""

    def read(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(size)):
                return Dim(size)
            case ast.Name(id=name):
                return lookup(name.removesuffix("_"))
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](read(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(func=ast.Name(id=function), args=arguments):
                return _OPERATORS[function](*map(read, arguments))
        raise KeyError(node)

    # The suffix lets a dim be named like a keyword, such as "in".
    source = re.sub(r"[^\W\d]\w*", r"\g<0>_", text).replace("^", "**")
    try:
        return read(ast.parse(source, mode="eval").body)
    except (KeyError, SyntaxError):
        raise ShapeError(f"the size {text} cannot be written with +, -, *, // and min.") from None
