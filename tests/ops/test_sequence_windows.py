"""Convolutions and pools along one axis, and the adaptive pool."""

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from maxjax.errors import ArgumentError, ShapeError
from tests.support import Case, assert_all_match, assert_refuses

pytestmark = pytest.mark.bulk

DTYPES = [np.float32, np.float64, jnp.bfloat16, np.int32]


def whole(*shape):
    """Returns small whole numbers, on which every dtype's sums are exact."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float64)


def by_torch(name, x, *others, **options):
    """Calls a function of `torch.nn.functional` on a channels-last `x`."""
    import torch

    operands = map(torch.tensor, (np.moveaxis(x, -1, 1), *others))
    return np.moveaxis(getattr(torch.nn.functional, name)(*operands, **options).numpy(), 1, -1)


def cases(op, operands, want, dtypes=DTYPES[:1], **options):
    return [
        Case(
            lambda *xs: op(*xs, **options),
            [x.astype(dtype) for x in operands],
            want.astype(dtype),
            name=f"{np.dtype(dtype)} {options}",
        )
        for dtype in dtypes
    ]


@pytest.mark.torch
def test_conv1d_agrees_with_torch():
    def conv(x, filter, bias, **options):
        return F.conv1d(x, filter, bias=bias, **options)

    x, bias, found = whole(2, 9, 4), whole(8), []
    for kernel, dtypes, options in [
        (3, DTYPES, {"stride": 2, "dilation": 2, "padding": 1, "groups": 2}),
        (4, DTYPES[:1], {"padding": 2, "groups": 4}),
        (1, DTYPES[:1], {"stride": [3], "groups": 1}),
    ]:
        weight = whole(8, 4 // options["groups"], kernel)
        want = by_torch("conv1d", x, weight, bias, **options)
        found += cases(conv, [x, weight.T, bias], want, dtypes, **options)
    weight = whole(8, 4, 3)
    causal = by_torch("conv1d", np.pad(x, [(0, 0), (2, 0), (0, 0)]), weight)
    layouts = {"input_layout": "NCHW", "filter_layout": "FCRS"}
    found += cases(F.conv1d, [x.mT, weight], causal.mT, padding=(2, 0), **layouts)
    found += cases(F.conv1d, [x[:0], weight.T], causal[:0], padding=(2, 0))
    assert_all_match(found)


@pytest.mark.torch
def test_conv1d_transpose_agrees_with_torch():
    x, found = whole(2, 6, 3), []
    for kernel, dtypes, extra, options in [
        (3, DTYPES, 1, {"stride": 2, "padding": 1}),
        (4, DTYPES[:1], 0, {"stride": 2, "padding": 1}),
        (2, DTYPES[:1], 2, {"stride": 3, "dilation": 2}),
    ]:
        weight = whole(3, 2, kernel)
        want = by_torch("conv_transpose1d", x, weight, output_padding=extra, **options)
        options["output_paddings"] = extra
        found += cases(F.conv1d_transpose, [x, weight.T], want, dtypes, **options)
    layouts = {"input_layout": "NCHW", "filter_layout": "CFRS"}
    found += cases(F.conv1d_transpose, [x.mT, weight], want.mT, **options, **layouts)
    assert_all_match(found)


@pytest.mark.torch
def test_pools_agree_with_torch():
    x, options = whole(2, 9, 3), {"kernel_size": 3, "stride": 2, "padding": 1}
    more = {"kernel_size": 2, "stride": 2, "dilation": 2, "ceil_mode": True}
    own = by_torch("avg_pool1d", x, count_include_pad=False, **options)
    assert_all_match(
        cases(F.max_pool1d, [x], by_torch("max_pool1d", x, **options), DTYPES, **options)
        + cases(F.max_pool1d, [x[:, 1:]], by_torch("max_pool1d", x[:, 1:], **more), **more)
        + cases(F.avg_pool1d, [x], by_torch("avg_pool1d", x, **options), DTYPES, **options)
        + cases(F.avg_pool1d, [x], own, count_boundary=False, **options)
    )


@pytest.mark.torch
def test_adaptive_pool_agrees_with_torch_and_keeps_nan_in_its_windows():
    x, found = whole(2, 6, 8, 3), []
    marked = x.copy()
    marked[0, 2, 3, 0], marked[1, 5, 7, 1] = np.nan, np.inf
    for image, size, dtypes in [
        (x, (4, 3), DTYPES),
        (x, 1, DTYPES),
        *((marked, size, DTYPES[:1]) for size in ([3, 5], (7, 19))),
    ]:
        want = by_torch("adaptive_avg_pool2d", image, output_size=size)
        found += cases(F.adaptive_avg_pool2d, [image], want, dtypes, output_size=size)
    assert_all_match(found)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.conv1d(x, x[0]), ShapeError, "filter must have rank 3"),
        (lambda x: F.conv1d(x, x.T), ShapeError, "spans 5, but x has length 3"),
        (lambda x: F.conv1d(x, x), ShapeError, "4 channels but filter expects 3"),
        (lambda x: F.conv1d(x, x, stride=(1, 1)), ArgumentError, "stride must be an int, got"),
        (lambda x: F.conv1d(x, x, padding=(1, 1, 1)), ArgumentError, r"or \(left, right\)"),
        (lambda x: F.conv1d_transpose(x, x.T), ShapeError, r"F.transpose\(filter, 1, 2\)"),
        (lambda x: F.max_pool1d(x, 4), ShapeError, r"(?s)length 3.*\[0, 2, 1\]"),
        (lambda x: F.avg_pool1d(x[0], 2), ShapeError, "input must have rank 3"),
        (lambda x: F.adaptive_avg_pool2d(x[None], 0), ShapeError, "output_size must be at least"),
        (lambda x: F.adaptive_avg_pool2d(x[None, :0], 1), ShapeError, "must not be empty"),
    ],
)
def test_bad_calls_are_refused(call, error, message):
    assert_refuses(call, [np.ones((5, 3, 4), np.float32)], error, message, ["tensor", "graph"])
