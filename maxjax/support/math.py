"""Arithmetic on sizes."""

from typing import TypeVar

from maxjax._types.dim import Dim

__all__ = ["ceildiv"]

_N = TypeVar("_N", int, Dim)


def ceildiv(n: _N, d: int) -> _N:
    """Returns `n / d`, rounded up."""
    return -(-n // d)
