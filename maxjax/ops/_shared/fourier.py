"""What Fourier transforms share: their dtypes, and the call into JAX."""

from collections.abc import Callable

import numpy as np
from jax import Array

from maxjax._kit.dtypes import as_float, at_least_float32
from maxjax._types.arrays import Shaped
from maxjax.ops._shared.sharding import partitioned, without


def spectrum_dtype(x: Shaped) -> np.dtype:
    return np.dtype(np.complex128 if x.dtype in (np.float64, np.complex128) else np.complex64)


def transform(
    function: Callable[..., Array], x: Array, n: int | None, axis: int, normalization: str
) -> Array:
    """Calls a function of `jnp.fft`, in float32 or wider."""
    x, axis = at_least_float32(as_float(x)), axis % x.ndim
    return partitioned(without(x, [axis]), lambda x: function(x, n, axis, normalization), x)
