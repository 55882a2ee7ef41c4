"""Pads what enters a padded program, and crops what leaves it.

On a CPU that goes through NumPy, since XLA would compile a pad or a slice for each new size. A GPU
or a mesh accepts those small compiles, in place of a trip through the host.
"""

import jax
import numpy as np
from jax import Array, lax

from maxjax._kit.body import Data
from maxjax._kit.packed import Packed, Stored


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.zeros(shape, dtype)


def padded(x: Data, bucket: tuple[int, ...], on_host: bool) -> Data:
    if isinstance(x, Packed):
        return jax.tree.map(lambda bits: padded(bits, bucket, on_host), x)
    if not (on_host or isinstance(x, np.ndarray)):
        widths = [(0, new - old, 0) for old, new in zip(x.shape, bucket, strict=True)]
        return lax.pad(x, np.zeros((), x.dtype), widths)
    result = _blank(bucket, x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def cropped(x: Stored, shape: tuple[int, ...], on_host: bool) -> Stored:
    def crop(array: Array) -> Array:
        if not on_host:
            return lax.slice(array, [0] * len(shape), shape)
        # JAX borrows a view that is contiguous, and copies it if a store is to overwrite it.
        return jax.device_put(np.asarray(array)[tuple(map(slice, shape))], array.sharding)

    return jax.tree.map(crop, x)
