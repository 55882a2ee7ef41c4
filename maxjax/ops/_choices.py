"""The check on an argument that takes a member of an enum."""

import enum
from collections.abc import Iterable
from typing import Any, TypeVar

from maxjax.errors import ArgumentError

_Member = TypeVar("_Member", bound=enum.Enum)


def check_member(argument: str, given: Any, members: Iterable[_Member]) -> _Member:
    """Returns the member that was given, as itself or by its value."""
    for member in members:
        if given in (member, member.value):
            return member
    listed = ", ".join(f"{member} ({member.value!r})" for member in members)
    shown = given if isinstance(given, enum.Enum) else repr(given)
    raise ArgumentError(f"{argument} must be one of {listed}, got {shown}.")
