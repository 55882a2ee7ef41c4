"""The checks on a weight's name, shape and dtype, for graphs and modules alike."""

import difflib
from collections.abc import Sequence

from maxjax._kit.shapes import show
from maxjax._types.arrays import Shaped
from maxjax.dtype import DType
from maxjax.errors import DTypeError, MissingWeightError, ShapeError

_NAMES_SHOWN = 5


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


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
