"""Keeps Python's collector of cycles out of the way while a program is built."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Puts collections off until the block ends, and then collects only what is new.

    Recording, planning and lowering make many objects. That would set off full collections, each
    of which visits all that the process holds. It would also make a graph old, so that its cycles
    held the weights of a dropped model until the next full collection.
    """
    if not gc.isenabled():  # by the user, or by a block that will enable it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.collect(0)
