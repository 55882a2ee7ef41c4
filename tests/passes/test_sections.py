"""A long program calls sections of itself, and means the same."""

import jax
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, Tensor, TensorType
from maxjax import functional as F
from maxjax._ir import tracing


@pytest.mark.parametrize("buckets", [False, {"n": 8}])
def test_values_checks_and_stores_cross_sections(monkeypatch, buckets):
    def forward(total, x, order):
        first = x + 1
        for _ in range(6):
            x = F.gather(x * 2, order, axis=0)
        total[...] = x.sum()
        return x + first, first

    monkeypatch.setattr(tracing, "_SECTION", 3)
    types = BufferType("float32", [1]), TensorType("float32", ["n"]), TensorType("int64", ["n"])
    model, total = maxjax.compile(forward, *types, buckets=buckets), Tensor.zeros([1])
    x = np.float32([1, 2, 3])
    with pytest.raises(IndexError, match="indices holds 3"):
        model(total, x, np.array([0, 1, 3]))
    assert total.item() == 0
    results = model(total, x, np.array([1, 0, 2]))
    assert [y.tolist() for y in results] == [[66, 131, 196], [2, 3, 4]] and total.item() == 384
    (stage,) = model.model._programs
    with jax.enable_x64(True):
        assert 'inlineable = "false"' in stage.lowered(stage.variant_for({"n": 3})).as_text()
