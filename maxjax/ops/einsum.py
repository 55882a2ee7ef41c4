"""Einstein summation, and the reading of its equations."""

import math
import re
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.dtypes import at_least_float32, precision, promote
from maxjax._kit.padding import is_padded, true_shape, with_tail
from maxjax._kit.roles import Operand, Operands
from maxjax._kit.shapes import is_tensor, rebind_advice, show
from maxjax._kit.traits import SIZED
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.ops._shared.sharding import partitioned, splits
from maxjax.ops._tuned import vector_product

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


@composite
def einsum(equation: str, *operands: Operand) -> Array:
    """Multiplies operands whose axes are labelled, and sums over the labels that the result lacks.

    The notation is NumPy's. A label that repeats in one operand takes its diagonal, `...` stands
    for any number of axes, and axes of size 1 broadcast. Without `->`, the result has the axes
    of `...` and then the labels that occur once, in alphabetical order. 16-bit floats accumulate
    in float32.

    Example:
        >>> F.einsum("ij,j->i", jnp.array([[1, 2], [3, 4]]), jnp.array([10, 1])).tolist()
        [12, 34]
    """
    if not isinstance(equation, str):
        raise UsageError(
            f'equation must be a string such as "ij,jk->ik", got {type(equation).__name__}.'
        )
    is_listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    factors: Operands = operands[0] if is_listed and all(map(is_tensor, operands[0])) else operands
    _split(equation, len(factors))
    return _einsum(factors, equation)


@op_with(axes=SIZED)
def _einsum(operands: Operands, equation: str) -> Array:
    terms, result = _labels(equation, operands)
    sizes = _sizes(terms, operands)
    summed = ([axis for axis, label in enumerate(term) if label not in result] for term in terms)
    factors = promote(*(with_tail(x, 0, axes) for x, axes in zip(operands, summed, strict=True)))
    dtype = at_least_float32(factors[0]).dtype
    padded = {
        label: size
        for term, x in zip(terms, operands, strict=True)
        for label, size in zip(term, true_shape(x), strict=True)
        if is_padded(size) and label not in result
    }

    def product(*factors: Array) -> Array:
        if len(factors) > 2 and factors[0].dtype.itemsize == 1:
            # JAX will not multiply a float32 intermediate by an 8-bit float.
            factors = tuple(map(at_least_float32, factors))
        if padded and len(factors) > 2:
            return _by_pairs(terms, result, factors, dtype, padded)
        return _contract(terms, result, factors, dtype)

    labels = "".join(terms)
    own = ([label for label in term if labels.count(label) == 1] for term in terms)
    free_sizes = [math.prod(sizes[label] for label in term) for term in own]
    all_splits = (split for x in factors for split in splits(x))
    split_of = {label: split for label, split in zip(labels, all_splits, strict=True) if split}
    wanted = [split_of.get(label) for label in result]
    total = partitioned(wanted, vector_product.multiply, product, free_sizes, *factors)
    return total.astype(factors[0].dtype)


def _contract(
    terms: Sequence[str], result: str, factors: Sequence[Array], dtype: np.dtype
) -> Array:
    equation = f"{','.join(terms)}->{result}"
    return jnp.einsum(equation, *factors, precision=precision(), preferred_element_type=dtype)


def _by_pairs(
    terms: Sequence[str],
    result: str,
    factors: Sequence[Array],
    dtype: np.dtype,
    padded: Mapping[str, int],
) -> Array:
    """Contracts in JAX's order, and zeroes the tails of the `padded` labels after each step.

    A tail of zeros is NaN once it has met an infinity, and a later step would add that up.
    """
    steps, _ = jnp.einsum_path(f"{','.join(terms)}->{result}", *factors, optimize="auto")
    left = list(zip(terms, factors, strict=True))
    for step in steps:
        own_terms, own = zip(*(left.pop(i) for i in sorted(step, reverse=True)), strict=True)
        needed = result + "".join(term for term, _ in left)
        kept = "".join(label for label in dict.fromkeys("".join(own_terms)) if label in needed)
        term = kept if left else result
        x = _contract(own_terms, term, own, dtype)
        # An axis of size 1 only broadcasts against the padded one.
        shape = [n if n == 1 else padded.get(c, n) for c, n in zip(term, x.shape, strict=True)]
        left.append((term, with_tail(x, 0, shape=shape)))
    return left[0][1]


def _split(equation: str, count: int) -> tuple[list[str], str]:
    """Returns the operands' terms and the result's, as written or implied."""
    compact = "".join(equation.split())
    if not _EQUATION.fullmatch(compact):
        raise ArgumentError(
            f'equation must be like "ij,jk->ik", with letters and at most one "..." in each term, '
            f"got {equation!r}."
        )
    inputs, arrow, result = compact.partition("->")
    terms = inputs.split(",")
    if len(terms) != count:
        raise ArgumentError(f"{equation!r} is for {len(terms)} operands, got {count}.")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    for label in filter(str.isalpha, result):
        if label not in inputs:
            raise ArgumentError(f"the result of {equation!r} has {label!r}, which no operand has.")
        if result.count(label) > 1:
            raise ArgumentError(f"the result of {equation!r} repeats {label!r}.")
    return terms, result


def _labels(equation: str, operands: Sequence[Array]) -> tuple[list[str], str]:
    """Returns a label for every axis. Those under "..." get letters that no equation has."""
    terms, result = _split(equation, len(operands))
    counts = [
        x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    for position, (term, count) in enumerate(zip(terms, counts, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(
                f"{term!r} does not label the axes of operand {position}, "
                f"which has shape {show(operands[position].shape)}."
            )
    spare = "".join(chr(ord("α") + i) for i in range(max(counts)))
    pairs = zip(terms, counts, strict=True)
    expanded = [term.replace("...", spare[len(spare) - count :]) for term, count in pairs]
    return expanded, result.replace("...", spare)


def _sizes(terms: Sequence[str], operands: Sequence[Array]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            # Operands broadcast against each other, but a diagonal is square.
            first = x.shape[term.index(label)]
            known = first if first != size else sizes.get(label, 1)
            if first != size or (known != size and known != 1 and size != 1):
                name = label if label.isascii() else "..."
                raise ShapeError(
                    f"the axes labelled {name!r} must have one size, got {known} and {size}."
                    + rebind_advice(known, size)
                )
            sizes[label] = known if size == 1 else size
    return sizes
