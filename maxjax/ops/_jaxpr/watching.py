"""Notes what a function asks about its symbolic sizes while JAX traces it.

JAX answers `n == 1` with False and `if n % 2` with True, whatever `n` may be, and has no way to
tell that it was asked. So its class of dims gets wrappers around those operators for that time.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple, cast

from jax.errors import InconclusiveDimensionOperation

from maxjax._kit.shapes import is_static
from maxjax._kit.stand_ins import symbolic
from maxjax._types.defaults import setting
from maxjax.ops._jaxpr.sizes import is_symbolic
from maxjax.ops._shared.freezing import is_users_file

# These are written to mean the same at every size, whichever way their own tests of a size go.
_TRUSTED = frozenset({"jax", "jaxlib", "maxjax"})
_Method = Callable[..., object]


class Question(NamedTuple):
    """Whether `small <= large`. The sizes are JAX's."""

    small: int
    large: int
    is_a_branch: bool  # the function itself asked, and not JAX on its behalf

    def negated(self) -> "Question":
        return Question(self.large + 1, self.small, self.is_a_branch)


@dataclass
class Answers:
    """What the function was told about its sizes.

    Attributes:
        ordered: The questions that were answered with yes.
        unequal: The pairs of sizes that were said to differ.
        undecided: The questions for which JAX raised an error.
        as_number: Where it used a size as a key or converted it to an int, if it did.
    """

    ordered: list[Question] = field(default_factory=list)
    unequal: list[tuple[int, int]] = field(default_factory=list)
    undecided: list[Question] = field(default_factory=list)
    as_number: str = ""


_answers: ContextVar[Answers | None] = ContextVar("answers", default=None)
_wrapping = threading.RLock()


@contextmanager
def watching() -> Iterator[Answers]:
    kind = type(symbolic(["n"], [])[0])
    with _wrapping, ExitStack() as undo:
        for name, wrap in _WRAPPERS.items() if _answers.get() is None else ():
            if own := vars(kind).get(name):
                undo.callback(setattr, kind, name, own)
            else:
                undo.callback(delattr, kind, name)
            setattr(kind, name, wrap(own))
        with setting(_answers, answers := Answers()):
            yield answers


def _is_a_branch(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _TRUSTED


def _is_size(x: object) -> bool:
    return is_static(x) or is_symbolic(x)


def _ordering(as_pair: Callable[[int, int], tuple[int, int]], compare: _Method) -> _Method:
    def watched(lhs: int, rhs: int) -> object:
        if (answers := _answers.get()) is None or not _is_size(rhs):
            return compare(lhs, rhs)
        question = Question(*as_pair(lhs, rhs), _is_a_branch(sys._getframe(1)))
        try:
            answer = compare(lhs, rhs)
        except InconclusiveDimensionOperation:
            answers.undecided.append(question)
            raise
        if question.is_a_branch:
            answers.ordered.append(question if answer else question.negated())
        return answer

    return watched


def _equality(if_unequal: bool, compare: _Method) -> _Method:
    def watched(lhs: int, rhs: int) -> object:
        answer, answers = compare(lhs, rhs), _answers.get()
        if answers and answer == if_unequal and _is_a_branch(sys._getframe(1)):
            other = int(rhs) if isinstance(rhs, float) and rhs % 1 == 0 else rhs
            answers.unequal += [(lhs, other)] * _is_size(other)
        return answer

    return watched


def _truth(size: int) -> bool:
    if (answers := _answers.get()) and _is_a_branch(sys._getframe(1)):
        answers.unequal.append((size, 0))
    return True


def _conversion(convert: _Method) -> _Method:
    """Libraries hash sizes for their caches, but in the user's code it may be `n in {1, 2}`."""

    def watched(size: int) -> int:
        frame = sys._getframe(1)
        if (answers := _answers.get()) and _is_a_branch(frame):
            file = frame.f_code.co_filename
            answers.as_number = (
                f"{file}:{frame.f_lineno}" * is_users_file(file) or answers.as_number
            )
        return cast(int, convert(size))

    return watched


_WRAPPERS: dict[str, Callable[..., _Method]] = {
    "__le__": functools.partial(_ordering, lambda a, b: (a, b)),
    "__lt__": functools.partial(_ordering, lambda a, b: (a + 1, b)),
    "__ge__": functools.partial(_ordering, lambda a, b: (b, a)),
    "__gt__": functools.partial(_ordering, lambda a, b: (b + 1, a)),
    "__eq__": functools.partial(_equality, False),
    "__ne__": functools.partial(_equality, True),
    "__bool__": lambda _: _truth,
    "__hash__": _conversion,
    "__int__": _conversion,
}
