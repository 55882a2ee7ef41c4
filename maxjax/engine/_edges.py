"""Pads what enters a padded program, and crops what leaves it.

On a CPU that goes through NumPy, since XLA would compile a pad or a slice for each new size. So it
does for a call on host arrays. Otherwise a GPU or a mesh accepts those small compiles, in place of
a trip through the host.
"""

from collections.abc import Iterable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from maxjax._kit.body import Data
from maxjax._kit.packed import Packed

_Tree = TypeVar("_Tree")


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


def crops_on_host(padded_inputs: Iterable[object], is_cpu: bool) -> bool:
    """A caller whose sized inputs all come from the host is taken to read its results there."""
    return is_cpu or {type(x) for x in padded_inputs} == {np.ndarray}


def cropped(tree: _Tree, shape: tuple[int, ...], on_host: bool) -> _Tree:
    """Crops each array of a pytree."""
    if not on_host:
        return jax.tree.map(lambda x: lax.slice(x, [0] * len(shape), shape), tree)
    # JAX borrows a view that is contiguous, and copies it if a store is to overwrite it.
    views = jax.tree.map(lambda x: np.asarray(x)[tuple(map(slice, shape))], tree)
    return jax.device_put(views, jax.tree.map(lambda x: x.sharding, tree))
