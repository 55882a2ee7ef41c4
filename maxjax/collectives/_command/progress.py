"""Notices that the command has stopped getting on. A collective that hangs never raises."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator

_POLL = 0.1  # seconds

# The count of steps is in shared memory, so that a worker's parent can watch it too.
_steps = memoryview(mmap.mmap(-1, 8)).cast("Q")
_activity = "starting"


def step() -> None:
    """Restarts the wait. It is cheap enough for a timed loop."""
    _steps[0] += 1


def activity() -> str:
    return _activity


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """Names what a block does, for the message if it never ends. Both its ends are steps."""
    global _activity
    before, _activity = _activity, what
    step()
    try:
        yield
    finally:
        _activity = before
        step()


@contextlib.contextmanager
def watched(seconds: float, on_stall: Callable[[], object]) -> Iterator[None]:
    """Calls `on_stall`, from another thread, if the block makes no step for so long."""
    done = threading.Event()

    def watch() -> None:
        seen, idle, then = _steps[0], 0.0, time.monotonic()
        while not done.wait(_POLL):
            steps, now = _steps[0], time.monotonic()
            # A long gap means that this thread was suspended too, as by Ctrl-Z.
            idle = idle + min(now - then, 1) if steps == seen else 0
            seen, then = steps, now
            if idle >= seconds:
                on_stall()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
