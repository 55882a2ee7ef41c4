"""Keeps Python's collector of cycles out of the way while a program is built."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Puts collections off until the block ends, and then collects what is new.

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
        # Older generations get their usual turns, which a loop of builds would never give them.
        (_, *counts), (_, *limits) = gc.get_count(), gc.get_threshold()
        gc.collect(2 if counts[1] > limits[1] else 1 if counts[0] > limits[0] else 0)
