"""Draws NumPy indices that hold arrays."""

import numpy as np


def draw_index(rng, shape, distinct=False):
    """Returns a tuple of arrays, masks, lists, ints, slices, `None` and `...`.

    If `distinct`, it selects no element twice, and no bound is out of range.
    """
    while True:
        key = _attempt(rng, shape, distinct)
        try:
            selected = np.arange(np.prod(shape)).reshape(shape)[key]
        except IndexError:
            continue
        has_array = any(isinstance(entry, np.ndarray | list) for entry in key)
        if has_array and (not distinct or len(np.unique(selected)) == selected.size):
            return key


def _attempt(rng, shape, distinct):
    entries, axis = [], 0
    while axis < len(shape):
        size, kind = shape[axis], rng.choice(["array", "mask", "int", "slice", "whole"])
        width = rng.integers(1, 3) if kind == "mask" else 1
        if kind == "array":
            own = [(2,), (3,), (1,), (2, 1), (2, 3)][rng.integers(5)]
            entry = rng.integers(-size, size, own).astype(rng.choice(["int64", "int8"]))
            entry = entry.tolist() if rng.random() < 0.2 else entry
        elif kind == "mask":
            entry = rng.random(shape[axis : axis + width]) < 0.5
        elif kind == "int":
            entry = int(rng.integers(-size, size))
        elif kind == "slice":
            reach = size + 2 * (not distinct)
            bounds = (int(rng.integers(-reach, reach)) if rng.integers(2) else None for _ in "ab")
            entry = slice(*bounds, int(rng.choice([1, 2, -1])))
        else:
            entry = slice(None)
        entries.append(entry)
        axis += width
    start, stop = sorted(rng.integers(len(entries) + 1, size=2))
    if rng.integers(2):
        entries[start:stop] = [...]
    for _ in range(rng.integers(3)):
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries)


def with_arrays(key, arrays, replacements):
    """Returns an index with something else in place of some of its arrays."""
    new = dict(zip(map(id, arrays), replacements, strict=True))
    return tuple(new.get(id(entry), entry) for entry in key)
