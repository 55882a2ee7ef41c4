"""The checks on an argument that takes one of a few values."""

import enum
from collections.abc import Collection, Iterable
from typing import TypeVar

from maxjax.errors import ArgumentError

_Member = TypeVar("_Member", bound=enum.Enum)


def check_member(argument: str, given: object, members: Iterable[_Member]) -> _Member:
    """Returns the member that was given, as itself or by its value."""
    for member in members:
        if given in (member, member.value):
            return member
    listed = ", ".join(f"{member} ({member.value!r})" for member in members)
    shown = given if isinstance(given, enum.Enum) else repr(given)
    raise ArgumentError(f"{argument} must be one of {listed}, got {shown}.")


def check_choice(argument: str, given: object, choices: Collection[str]) -> None:
    if given not in choices:
        *first, last = map(repr, choices)
        raise ArgumentError(f"{argument} must be {', '.join(first)} or {last}, got {given!r}.")
