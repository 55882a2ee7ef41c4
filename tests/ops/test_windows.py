import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import functional as F
from maxjax.errors import ArgumentError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk


def numbered(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def cut(x, size, step, axis):
    starts = range(0, x.shape[axis] - size + 1, step)
    return np.stack([x.take(range(start, start + size), axis) for start in starts], axis)


def laid_out(x, step, axis):
    windows = np.moveaxis(x, (axis, axis + 1), (0, 1))
    count, size, *rest = windows.shape
    total = np.zeros(((count - 1) * step + size, *rest), x.dtype)
    for i, window in enumerate(windows):
        total[i * step : i * step + size] += window
    return np.moveaxis(total, 0, axis)


def torch_fold(x, *args, **kwargs):
    import torch

    image = torch.nn.functional.fold(torch.tensor(x.astype(np.float64)), *args, **kwargs)
    return image.numpy().astype(x.dtype)


@pytest.mark.exhaustive
@assert_on_draws(
    ["float32", "float16", "int64", "complex64", "bool"],
    kept=2,
    shape=st.lists(st.integers(1, 6), min_size=2, max_size=3),
    size=st.integers(1, 4),
    step=st.integers(1, 4),
    axis=st.integers(0, 1),
)
def test_cutting_and_adding_agree_with_loops(dtype, shape, size, step, axis):
    x = numbered(*shape, dtype=dtype)

    def call(x):
        windows = F.sliding_window(x, size, step, axis)
        return [windows, F.overlap_add(windows, step, axis)]

    if size > shape[axis]:
        assert_refuses(call, [x], ShapeError, f"size {size} is more than")
        return None
    windows = cut(x, size, step, axis)
    return Case(call, [x], [windows, laid_out(windows, step, axis)])


def test_overlaps_accumulate_in_float32():
    assert F.overlap_add(jnp.ones((300, 300), jnp.bfloat16), 1).max() == 300


@pytest.mark.torch
def test_fold_of_integers():
    x = numbered(2, 12, 12, dtype=np.int32)
    options = {"stride": (2, 1), "dilation": (1, 2), "padding": 1}
    want = torch_fold(x, (5, 4), (3, 2), **options)
    assert_matches(lambda x: F.fold(x, [5, 4], [3, 2], **options), [x], want)


def test_named_dims_through_sliding_window():
    assert_named_dims(
        lambda x: F.sliding_window(x, 3, 2),
        [["b", "n"]],
        [["b", (Dim("n") - 3) // 2 + 1, 3]],
        lambda x: cut(x, 3, 2, 1),
        sizes=[{"b": 2, "n": 8}, {"b": 0, "n": 3}],
    )


def test_named_dims_through_overlap_add():
    assert_named_dims(
        lambda x: F.overlap_add(x, 2),
        [["count", "size"]],
        [[Dim("count") * 2 + "size" - 2]],
        lambda x: laid_out(x, 2, 0),
        sizes=[{"count": 3, "size": 5}, {"count": 1, "size": 1}],
    )


@pytest.mark.torch
def test_named_dims_through_fold():
    def call(x):
        n, values, h, w = x.shape
        return F.fold(F.reshape(x, [n, values, h * w]), (h * 2 + 1, w + 1), (3, 2), (2, 1))

    def reference(x):
        n, values, h, w = x.shape
        return torch_fold(x.reshape(n, values, -1), (h * 2 + 1, w + 1), (3, 2), stride=(2, 1))

    assert_named_dims(
        call,
        [["n", 12, "h", "w"]],
        [["n", 2, Dim("h") * 2 + 1, Dim("w") + 1]],
        reference,
        sizes=[{"n": 2, "h": 3, "w": 4}, {"n": 1, "h": 1, "w": 1}],
    )


@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (lambda x: F.fold(x, (3, 4), 2), (1, 4, 5), "takes 6: 2 down and 3 across"),
        (lambda x: F.fold(x, (3, 4), 2), (1, 6, 6), "must be a multiple of 4"),
        (lambda x: F.fold(x, (1, 4), 2), (1, 4, 0), "spans 2, but output_size has height 1"),
        (lambda x: F.fold(x, (3, 4), 2), (4, 6), "input must have rank 3"),
        (lambda x: F.sliding_window(x, 0), (3,), "size must be at least 1"),
        (lambda x: F.overlap_add(x, 1), (3,), "rank 2 or more"),
        (lambda x: F.overlap_add(x, 3), (0, 2), "no windows"),
    ],
)
def test_says_what_is_wrong(call, shape, message):
    assert_refuses(call, [numbered(*shape)], ArgumentError, message)
