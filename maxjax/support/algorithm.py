"""Work on lists."""

from collections.abc import Iterable
from typing import TypeVar

__all__ = ["flatten2d"]

_T = TypeVar("_T")


def flatten2d(arr: Iterable[Iterable[_T]]) -> list[_T]:
    """Returns the items of each row, in one list."""
    return [item for row in arr for item in row]
