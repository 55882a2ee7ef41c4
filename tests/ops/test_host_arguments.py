"""Sizes, counts and bounds that come as NumPy or PyTorch arrays act as numbers do."""

import numpy as np
import pytest

from maxjax import DType
from maxjax import functional as F
from tests.support import assert_matches, needing_torch, torch_tensor

pytestmark = pytest.mark.bulk

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("host", [np.array, needing_torch(torch_tensor)])
def test_host_arrays_need_no_out_dim(host):
    def call(x):
        return [
            F.repeat_interleave(x, host([1, 2]), 0),
            F.repeat_interleave(x, host(2), 0),
            F.broadcast_to(x, host([2, 2, 3])),
            F.arange(0, host(3), dtype=DType.int32),
            *F.split(x, host(2), 1),
            *F.split(x, host([1, 1])),
        ]

    want = [X.repeat([1, 2], 0), X.repeat(2, 0), np.stack([X, X]), np.arange(3, dtype=np.int32)]
    assert_matches(call, [X], [*want, X[:, :2], X[:, 2:], X[:1], X[1:]], modes=["lazy", "graph"])
