"""Types the results of a function that JAX can trace only at real sizes, from a few of those.

The engine compares each real result with its type, so a wrong guess can only be an error.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import jax

from maxjax._kit.op import Spec
from maxjax._kit.shapes import as_size
from maxjax._types.dim import Dim, Length, evaluate
from maxjax.ops._jaxpr.tracing import Function, arrays_at

# The function may need sizes that its patches divide, or that its tables have room for.
_UNITS = (224, 32, 96, 4, 1)
_Sizes = Mapping[str, int]


def types_at(function: Function, sizes: _Sizes, operands: Sequence[Spec]) -> list[Spec]:
    types = arrays_at(sizes, operands)
    return [Spec(x.shape, x.dtype) for x in jax.eval_shape(lambda xs: function(sizes, xs), types)]


def guess_types(
    function: Function, names: Sequence[str], operands: Sequence[Spec]
) -> list[Spec] | None:
    for unit in _UNITS:
        first = dict.fromkeys(names, unit)
        last = {name: unit * (3 + number) for number, name in enumerate(names)}
        points = [first, *(first | {name: 2 * unit} for name in names), last]
        with contextlib.suppress(Exception):  # it refuses these sizes, or no formula fits
            found = [types_at(function, sizes, operands) for sizes in points]
            return [_fitted(types, points) for types in zip(*found, strict=True)]
    return None


def _fitted(types: Sequence[Spec], points: Sequence[_Sizes]) -> Spec:
    (dtype,), shape = {x.dtype for x in types}, []
    for sizes in zip(*(x.shape for x in types), strict=True):
        formulas = _formulas(list(map(int, sizes)), points[0])
        shape.append(next(x for x in formulas if tuple(evaluate(x, p) for p in points) == sizes))
    return Spec(tuple(map(as_size, shape)), dtype)


def _formulas(sizes: Sequence[int], first: _Sizes) -> Iterator[Length]:
    """Yields a sum and a product that fit the first size, and those where a name is doubled."""
    base, doubled = sizes[0], dict(zip(first, sizes[1:], strict=False))
    slopes = {name: Fraction(size - base, first[name]) for name, size in doubled.items()}
    terms = sum(Dim(name) * x.numerator // x.denominator for name, x in slopes.items())
    yield terms + base - evaluate(terms, first)
    factors = [
        name for name, size in doubled.items() for _ in range((size // base).bit_length() - 1)
    ]
    scale = Fraction(base, math.prod(first[name] for name in factors))
    yield math.prod(map(Dim, factors)) * scale.numerator // scale.denominator
