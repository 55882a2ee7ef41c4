"""The checks on a weight's name, type and values, for graphs and modules alike."""

import difflib
from collections.abc import Sequence

import numpy as np

from maxjax._kit.shapes import show
from maxjax._types.arrays import Shaped
from maxjax._types.quantization import QuantizationEncoding
from maxjax.dtype import DType
from maxjax.errors import DTypeError, MissingWeightError, ShapeError

_NAMES_SHOWN = 5

# 8-bit floats are left out: they mean little without the scales stored beside them.
CAST_AT_LOAD = frozenset({"bfloat16", "float16", "float32", "float64"})


def check_present(missing: Sequence[str], unused: Sequence[str], where: str = "") -> None:
    if missing:
        first, *others = missing
        near = difflib.get_close_matches(first, unused, n=3, cutoff=0.5)
        raise MissingWeightError(
            f"the weight {first!r} is missing{where}"
            + (f", and so {'are' if others[1:] else 'is'} {listed(others)}." if others else ".")
            + (f"\nThese were given and match no parameter: {listed(near)}." if near else "")
        )


def check_weight(name: str, given: Shaped, needed: Shaped, dtype_advice: str = "Cast it.") -> None:
    problem = (
        f"the weight {name!r} is {DType(given.dtype).name}{show(given.shape)}, which is not "
        f"assignable to a parameter of {DType(needed.dtype).name}{show(needed.shape)}."
    )
    if given.shape != needed.shape:
        advice = "\nTranspose it first." if given.shape[::-1] == needed.shape else ""
        raise ShapeError(problem + advice)
    if given.dtype != needed.dtype:
        raise DTypeError(f"{problem}\n{dtype_advice}")


def check_encoding(
    name: str,
    given: QuantizationEncoding | None,
    needed: QuantizationEncoding | None,
    advice: str,
) -> None:
    """Raises if a weight's encoding is not the one that its receiver declares.

    Bare bytes suit any encoding, and a receiver that declares none takes any bytes.
    """
    if given and needed and given != needed:
        raise DTypeError(
            f"the weight {name!r} holds {given.value}, but would be read as {needed.value}.\n"
            + advice
        )


def cast_weight(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns the values in `dtype`, unless a finite one would become an infinity."""
    with np.errstate(over="ignore"):
        result = values.astype(dtype, copy=False)
    may_overflow = dtype.name in CAST_AT_LOAD and not np.can_cast(values.dtype, dtype)
    if may_overflow and (lost := values[np.isinf(result)]).size and np.isfinite(lost).any():
        raise DTypeError(
            f"the weight {name!r} holds {float(lost[np.isfinite(lost)][0]):g}, which is infinite "
            f"in {dtype}.\nLoad it as {'float32' if dtype.itemsize < 4 else 'float64'}."
        )
    return result


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
