"""Guards the moment when a store has given a tensor's array away, and not yet put the new one in.

Another thread must not see the tensor then, and Ctrl-C must not leave it so.
"""

import signal
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TypeVar

from maxjax._dispatch.storage import Storage

_R = TypeVar("_R")
_Handler = Callable[[int, FrameType | None], object]

# The signals whose handlers commonly raise: Ctrl-C, a request to stop, and a timeout.
_SIGNALS = [int(s) for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGALRM")]


def exclusively(storages: Sequence[Storage], work: Callable[[], _R]) -> _R:
    """Calls `work`, which donates the storages' arrays and replaces them."""
    guard = _Guard(storages)
    try:
        guard.open()
        return work()
    finally:
        guard.is_working = False  # before any call: Python takes a signal only at those
        guard.close()


class _Guard:
    def __init__(self, storages: Sequence[Storage]) -> None:
        self.is_working = self.is_closed = False
        self._storages = sorted(storages, key=id)  # one order for all threads, so none deadlocks
        self._locked: list[Storage] = []
        self._handlers: dict[int, _Handler] = {}
        self._waiting: tuple[int, FrameType | None] | None = None

    def open(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._take)
        for storage in self._storages:
            storage.lock.acquire()
            self._locked.append(storage)
        self.is_working = True

    def _take(self, number: int, frame: FrameType | None) -> None:
        """Passes a signal on at once if that is safe, as it is while compiling, or if repeated."""
        is_safe = self.is_working and not any(storage.is_donated for storage in self._storages)
        if is_safe or self.is_closed or self._waiting:
            self._handlers[number](number, frame)
        else:
            self._waiting = number, frame

    def close(self) -> None:
        for storage in self._locked:
            storage.lock.release()
        self.is_closed = True
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._waiting:
            self._take(*self._waiting)
