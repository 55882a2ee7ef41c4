"""Reads the header of a GGUF file.

`gguf.GGUFReader` makes two arrays for each token of the vocabulary, which takes seconds and much
memory.
"""

import struct
from collections import Counter
from typing import NamedTuple

from maxjax._checkpoints.open_file import OpenFile
from maxjax.errors import ArgumentError

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # `struct`'s codes, by GGUF's
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    kind: int
    offset: int


class Header:
    """The metadata, where each tensor is, and the `start` that their offsets count from."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position, path = file, 0, file.path
        if self._take(4) != b"GGUF":
            raise ArgumentError(f"{path} is not a GGUF file: it does not start with 'GGUF'.")
        if (version := self._number("I")) not in (2, 3):
            cause = "is big-endian" if version % 2**16 == 0 else f"has GGUF version {version}"
            raise ArgumentError(f"{path} {cause}. Little-endian versions 2 and 3 are read.")
        tensors, fields = self._numbers("Q", 2)
        pairs = [(self._string(), self._value(self._number("I"))) for _ in range(fields)]
        self.metadata = dict(pairs)
        self.entries = [self._entry() for _ in range(tensors)]
        file.check_unchanged()
        for names in (Counter(key for key, _ in pairs), Counter(x.name for x in self.entries)):
            if repeated := [name for name, count in names.items() if count > 1]:
                raise ArgumentError(f"{path} is damaged: it has {repeated[0]!r} twice.")
        alignment = self.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ArgumentError(f"{path} is damaged: its alignment is {alignment!r}.")
        self.start = self._position + -self._position % alignment

    def _take(self, size: int) -> bytes:
        self._position += size
        self._file.check_reaches(self._position)
        if len(data := self._file.stream.read(size)) < size:
            self._file.check_unchanged()
        return data

    def _numbers(self, code: str, count: int) -> tuple[int, ...]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _string(self) -> str:
        return str(self._take(int.from_bytes(self._take(8), "little")), "utf-8", "replace")

    def _value(self, kind: int) -> object:
        if kind == _STRING:
            return self._string()
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind != _ARRAY:
            path = self._file.path
            raise ArgumentError(f"{path} is damaged: it has a value of unknown type {kind}.")
        kind, count = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        return [self._value(kind) for _ in range(count)]

    def _entry(self) -> Entry:
        name, shape = self._string(), self._numbers("Q", self._number("I"))
        return Entry(name, shape[::-1], self._number("I"), self._number("Q"))
