"""An integer's quotient and remainder by 0 are both 0."""

import jax
import numpy as np

from maxjax import functional as F


@jax.enable_x64(True)
def test_every_integer_dtype():
    dtypes = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    pairs = [np.array([[7, -7, 0, 7], [0, 0, 0, 1]]).astype(dtype) for dtype in dtypes]

    @jax.jit
    def divide(pairs):
        return [[f(*pair) for f in (F.floor_div, F.trunc_div, F.mod, F.fmod)] for pair in pairs]

    for pair, results in zip(pairs, divide(pairs), strict=True):
        want = np.array([[0, 0, 0, 7]] * 2 + [[0] * 4] * 2).astype(pair.dtype)
        np.testing.assert_array_equal(np.array(results), want, strict=True)
