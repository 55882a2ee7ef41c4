"""The process's random state: one 64-bit integer, which is also the key of the next draw."""

import threading

import numpy as np

# An odd step visits every state. A large one keeps the sequences of nearby seeds apart.
_STEP = 0x9E3779B97F4A7C15

_lock = threading.Lock()
_state = 0


def set_state(seed: int) -> None:
    global _state
    with _lock:
        _state = seed % 2**64


def state() -> np.int64:
    return np.uint64(_state).view(np.int64)


def as_words(seed: int) -> np.ndarray:
    """Returns the data of the Threefry key `jax.random.key(seed)`."""
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


def next_state() -> np.ndarray:
    """Returns the state as two uint32 words, for one draw or one run, and advances it."""
    global _state
    with _lock:
        taken, _state = _state, (_state + _STEP) % 2**64
    return as_words(taken)
