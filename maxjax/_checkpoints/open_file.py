"""A checkpoint's file, which gives the bytes that it had when it was opened, or an error.

It is read and not mapped. A mapping shows later writes, and once the file has been cut short,
touching it kills the process with SIGBUS.
"""

import os
import threading
import time
import weakref
from pathlib import Path

import numpy as np

from maxjax._checkpoints.files import check_file, truncated
from maxjax.errors import ArgumentError

_CLOCK_TICK = 0.02  # seconds; writes that are closer than this may get the same time stamp


class OpenFile:
    """A file that is held open, so it keeps its bytes if it is deleted or replaced by a rename.

    Attributes:
        stream: For reading the header. Call `check_unchanged` afterwards.
    """

    def __init__(self, path: Path, stamp: tuple[int, int] | None = None) -> None:
        check_file(path)
        self.path, self.stream, self._lock = path, path.open("rb"), threading.Lock()
        weakref.finalize(self, self.stream.close)
        self.size, written = self._stamp = stamp or self._present_stamp()
        if abs(time.time() - written / 1e9) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)  # so that the next write has another stamp

    def __reduce__(self) -> tuple[object, ...]:
        return OpenFile, (self.path, self._stamp)

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._present_stamp() != self._stamp:
            raise ArgumentError(
                f"{self.path} was written to after it was opened.\nCall load_weights again."
            )

    def check_reaches(self, end: int) -> None:
        if end > self.size:
            raise truncated(self.path, end)

    def read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns a new array of the bytes from `start` on."""
        array = np.empty(shape, dtype)
        rest = array.reshape(-1).view(np.uint8).data
        while rest and (count := self._read_into(rest, start)):  # a call gives 2 GiB at most
            rest, start = rest[count:], start + count
        self.check_unchanged()
        if rest:
            raise truncated(self.path, start + len(rest))
        return array

    def _read_into(self, buffer: memoryview, start: int) -> int:
        if hasattr(os, "preadv"):  # it has no position for threads and forks to share
            return os.preadv(self.stream.fileno(), [buffer], start)
        with self._lock:
            self.stream.seek(start)
            return self.stream.readinto(buffer)
