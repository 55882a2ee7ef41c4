"""The environment variables of nccl-tests: groups of ranks, and the least bandwidth."""

import math
import operator
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from maxjax.errors import ArgumentError

Group = tuple[int, ...]  # ranks of the job, in order

MIN_BW = "NCCL_TESTS_MIN_BW"
_SPLIT, _MASK = "NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"
_WORDS = {"&": "AND", "|": "OR", "%": "MOD", "/": "DIV"}
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "AND": operator.and_,
    "OR": operator.or_,
    "MOD": operator.mod,
    "DIV": operator.floordiv,
}
_NUMBER = r"0X[0-9A-F]+|0B[01]+|[0-9]+"
_A_NUMBER = "a number in decimal, 0x or 0b"


class Split(NamedTuple):
    """Ranks for which `rank <word> operand` is the same form a group, which has that number."""

    word: str = "AND"
    operand: int = 0
    setting: str = ""  # the variable and its text, if one is set

    def group_of(self, rank: int) -> int:
        return _OPERATORS[self.word](rank, self.operand)

    def groups(self, ranks: int) -> tuple[Group, ...]:
        members: dict[int, list[int]] = {}
        for rank in range(ranks):
            members.setdefault(self.group_of(rank), []).append(rank)
        if len(sizes := sorted(set(map(len, members.values())))) > 1:
            raise ArgumentError(
                f"{self.setting} splits {ranks} ranks into groups of unequal size: "
                f"{' and '.join(map(str, sizes))}.\nChange it, or the number of ranks."
            )
        return tuple(map(tuple, members.values()))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _integer(digits: str) -> int:
    return int(digits) if digits.isdecimal() else int(digits, 0)  # base 0 refuses "08"


def split() -> Split:
    """Returns the split that is asked for. If both variables are set, the mask wins."""
    found = Split()
    if text := _text(_SPLIT):
        if not (match := re.fullmatch(rf"(AND|OR|MOD|DIV|[&|%/])\s*({_NUMBER})", text.upper())):
            raise ArgumentError(
                f"{_SPLIT} must be AND, OR, MOD or DIV (or &, |, % or /) and {_A_NUMBER}, "
                f"got {text!r}"
            )
        found = Split(_WORDS.get(match[1], match[1]), _integer(match[2]), f"{_SPLIT}={text!r}")
        if found.word in ("MOD", "DIV") and not found.operand:
            raise ArgumentError(f"{found.setting} divides by zero")
    if text := _text(_MASK):
        if not re.fullmatch(_NUMBER, text.upper()):
            raise ArgumentError(f"{_MASK} must be {_A_NUMBER}, got {text!r}")
        found = Split("AND", _integer(text), f"{_MASK}={text!r}")
    return found


def min_bw() -> float | None:
    if not (text := _text(MIN_BW)):
        return None
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentError(f"{MIN_BW} must be a number of GB/s, 0 or more, got {text!r}")
