"""A number that a narrow float cannot hold is used in float32, and the result is rounded."""

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from tests.support import assert_matches


@pytest.mark.parametrize(
    ("dtype", "x", "call", "want"),
    [
        (np.float16, 20000, lambda x: F.div(x, 80000), 0.25),
        (np.float16, 2**-4, lambda x: F.mul(x, 2.0**18), 2**14),
        (np.float16, 2**15, lambda x: F.mul(2.0**-27, x), 2**-12),
        (np.float16, 0, lambda x: F.less(x, 1e-9), True),
        (np.float16, np.inf, lambda x: F.greater(x, 1e5), True),
        (jnp.float8_e4m3fn, 256, lambda x: F.div(x, 1024), 0.25),
    ],
)
def test_a_scalar_out_of_range(dtype, x, call, want):
    want = np.array([want], bool if want is True else dtype)
    assert_matches(call, [np.array([x], dtype)], want, rtol=0, atol=0)
