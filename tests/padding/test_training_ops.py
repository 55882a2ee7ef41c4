"""The ops of training in a bucket, with poison in the padding, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from maxjax import Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from tests.support import assert_same

pytestmark = pytest.mark.bulk

KEY = np.array([7, 11], np.uint32)


def test_one_bucket_serves_each_size():
    def forward(*values):
        x, labels, weight, key = map(Tensor, values)
        mean, var = Tensor.zeros_like(weight), Tensor.ones_like(weight)
        return [
            F.cross_entropy(x, labels),
            F.cross_entropy(x, labels, weight=weight, label_smoothing=0.25, reduction="none"),
            F.batch_norm(x, mean, var, weight, training=True, momentum=1, epsilon=0),
            mean,
            var,
            F.dropout(x, key=key),
        ]

    shapes = ("float32", "bnc"), ("int64", "bn"), ("float32", "c"), ("uint32", [2])
    graph = Graph("training", forward, [TensorType(dtype, list(s)) for dtype, s in shapes])
    model = InferenceSession().load(graph, buckets={"b": [5], "n": [7], "c": [9]})
    rng = np.random.default_rng(0)
    for shape in (3, 4, 6), (5, 2, 3):
        x, weight = np.float32(rng.normal(size=shape)), np.float32(rng.uniform(1, 2, shape[2]))
        labels = rng.integers(shape[2], size=shape[:2])
        surprises, targets = -log_softmax(x, -1), np.eye(shape[2])[labels]
        wanted = [
            (surprises * targets).sum(-1).mean(),
            (surprises * weight * (0.75 * targets + 0.25 / shape[2])).sum(-1),
            (x - x.mean((0, 1))) / x.std((0, 1)) * weight,
            x.mean((0, 1)),
            x.var((0, 1), ddof=1),
            2 * x * (jax.random.uniform(KEY, shape) >= 0.5),
        ]
        for got, want in zip(model(x, labels, weight, KEY), wanted, strict=True):
            assert_same(got, np.float32(want))
    assert all(f"{name} is padded" in model.explain() for name in "bnc")
    labels[0, 0] = 3  # within the bucket, but no class
    with pytest.raises(IndexError, match="holds 3, out of range for 3 classes"):
        model(x, labels, weight, KEY)
