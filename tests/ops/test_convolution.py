import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import functional as F
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.errors import ArgumentError, ShapeError
from maxjax.graph import Dim
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

PYTORCH_ORDER = {"input_layout": ConvInputLayout.NCHW, "filter_layout": FilterLayout.FCRS}


def whole_numbers(*shape, dtype=np.float32):
    """Small enough that every sum of products is exact."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def in_torch(name, x, filter, **kwargs):
    """Runs one of PyTorch's convolutions, in float64, on operands in MAX's order."""
    import torch

    image = torch.tensor(np.moveaxis(x, -1, 1).astype(np.float64))
    weight = torch.tensor(np.moveaxis(filter, (-1, -2), (0, 1)).astype(np.float64))
    return np.moveaxis(getattr(torch, name)(image, weight, **kwargs).numpy(), 1, -1).astype(x.dtype)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.torch
@assert_on_draws(
    ["float32", "float64", "float16", "int32", "int64"],
    kept=2,
    image=pairs(1, 7),
    kernel=pairs(1, 3),
    stride=pairs(1, 3),
    dilation=pairs(1, 2),
    padding=pairs(0, 2),
    groups=st.integers(1, 2),
)
def test_conv2d_agrees_with_pytorch(dtype, image, kernel, stride, dilation, padding, groups):
    x = typed(whole_numbers(2, *image, 2 * groups), dtype)
    filter = whole_numbers(*kernel, 2, 4, dtype=dtype)

    def call(x, filter):
        return F.conv2d(x, filter, stride, dilation, np.repeat(padding, 2).tolist(), groups)

    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    try:
        want = in_torch("conv2d", x, filter, **options)
    except RuntimeError:
        assert_refuses(call, [x, filter], ShapeError, "the window spans")
        return None
    return Case(call, [x, filter], want)


@pytest.mark.torch
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_transposed_may_crop_more_than_the_filter_spans(dtype):
    x, filter = whole_numbers(1, 5, 4, 2, dtype=dtype), whole_numbers(2, 3, 3, 2, dtype=dtype)
    options = {"stride": (3, 2), "dilation": (1, 2), "padding": (3, 0), "output_padding": (2, 1)}
    assert_matches(
        lambda x, f: F.conv2d_transpose(x, f, (3, 2), (1, 2), (3, 3, 0, 0), (2, 1)),
        [x, filter],
        in_torch("conv_transpose2d", x, filter, **options),
    )


@pytest.mark.torch
@pytest.mark.parametrize("layout", [FilterLayout.FCRS, FilterLayout.CFRS])
def test_transposed_takes_pytorchs_weights(layout):
    import torch

    x, weight = whole_numbers(1, 2, 3, 4), whole_numbers(2, 3, 2, 3)
    got = F.conv2d_transpose(x, weight, stride=2, input_layout="NCHW", filter_layout=layout)
    want = torch.conv_transpose2d(torch.tensor(x), torch.tensor(weight), stride=2)
    np.testing.assert_array_equal(got, want)


@pytest.mark.torch
def test_conv3d_of_grouped_integers():
    x = whole_numbers(1, 3, 4, 5, 4, dtype=np.int16)
    filter = whole_numbers(2, 1, 3, 2, 6, dtype=np.int16)
    assert_matches(
        lambda x, f: F.conv3d(x, f, stride=2, padding=1, groups=2),
        [x, filter],
        in_torch("conv3d", x, filter, stride=2, padding=1, groups=2),
    )


def test_an_integer_image_takes_the_filters_dtype():
    x, filter = jnp.full((1, 1, 2, 1), 200, jnp.uint8), jnp.full((1, 2, 1, 1), 0.75)
    got = F.conv2d(x, filter)
    assert (got.dtype, got.item()) == (np.float32, 300)


def test_bfloat16_is_rounded_once_after_the_bias():
    x, filter = jnp.ones((1, 1, 1, 257), jnp.bfloat16), jnp.ones((1, 1, 257, 1), jnp.bfloat16)
    assert F.conv2d(x, filter, bias=jnp.array([-256], jnp.bfloat16)).item() == 1


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_empty_operands(batch, inputs, outputs, dtype):
    got = F.conv2d(jnp.ones((batch, 3, 3, inputs), dtype), jnp.ones((2, 2, inputs, outputs), dtype))
    np.testing.assert_array_equal(got, np.zeros((batch, 2, 2, outputs), dtype), strict=True)


def test_transposed_is_the_gradient_of_conv2d():
    x, filter = whole_numbers(1, 7, 6, 2), whole_numbers(3, 2, 2, 3)
    options = {"stride": 2, "dilation": (1, 2), "padding": (1, 0, 2, 1)}
    y, pull_back = jax.vjp(lambda x: F.conv2d(x, filter, **options), jnp.asarray(x))
    got = F.conv2d_transpose(y, filter, output_paddings=(1, 0), **options)
    np.testing.assert_array_equal(got, pull_back(y)[0])


SIZES = [{"n": 2, "h": 6, "w": 5}, {"n": 1, "h": 1, "w": 2}]


@pytest.mark.torch
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_named_dims_through_conv2d(dtype):
    assert_named_dims(
        lambda x, f: F.conv2d(x, f, stride=(2, 1), padding=(1, 1, 0, 0)),
        [["n", "h", "w", 2], [3, 2, 2, 4]],
        [["n", (Dim("h") - 1) // 2 + 1, Dim("w") - 1, 4]],
        lambda x, f: in_torch("conv2d", x, f, stride=(2, 1), padding=(1, 0)),
        sizes=SIZES,
        atol=1e-5,
        dtypes=[dtype, dtype],
    )


@pytest.mark.torch
def test_a_filter_of_named_sizes():
    import torch

    assert_named_dims(
        lambda x, f: F.conv3d(x, f, groups=2, input_layout="NCHW", filter_layout="FCQRS"),
        [[1, 4, "d", 3, "w"], ["f", 2, "q", 2, "w"]],
        [[1, "f", Dim("d") - "q" + 1, 2, 1]],
        lambda x, f: torch.conv3d(torch.tensor(x), torch.tensor(f), groups=2).numpy(),
        sizes=[{"d": 4, "w": 2, "f": 6, "q": 2}],
        atol=1e-5,
    )


@pytest.mark.torch
def test_named_dims_through_conv2d_transpose():
    assert_named_dims(
        lambda x, f: F.conv2d_transpose(x, f, stride=2, padding=1),
        [["n", "h", "w", 2], [4, 3, 3, 2]],
        [["n", Dim("h") * 2, Dim("w") * 2 - 1, 3]],
        lambda x, f: in_torch("conv_transpose2d", x, f, stride=2, padding=1),
        sizes=SIZES,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("x", "filter", "options", "message"),
    [
        (
            (1, 3, 32, 32),
            (5, 5, 3, 8),
            {},
            r"(?s)x has 32 channels but filter expects 3.*F.permute\(x, \[0, 2, 3, 1\]\)",
        ),
        ((1, 9, 9, 3), (8, 3, 5, 5), {}, "order, pass filter_layout=FilterLayout.FCRS"),
        ((1, 9, 9, 3), (16, 3, 3, 3), {}, "(?s)spans 16, but x has height 9.*FilterLayout.FCRS"),
        ((1, 3, 9, 9), (8, 3, 5, 5), {}, "ConvInputLayout.NCHW, filter_layout=FilterLayout.FCRS"),
        ((1, 9, 9, 3), (8, 3, 5, 5), PYTORCH_ORDER, r"F.permute\(x, \[0, 3, 1, 2\]\)"),
        ((1, 9, 9, 8), (3, 3, 1, 8), {}, "pass groups=8"),
        ((1, 9, 9, 4), (3, 3, 2, 3), {"groups": 2}, "3 output channels do not split into 2"),
        ((1, 9, 9, 1), (0, 3, 1, 1), {}, "must not be empty"),
        ((1, 9, 9, 1), (3, 3, 1, 2), {"bias": np.ones(3)}, r"bias must have shape \[2\]"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"padding": (1, 2)}, r"pass \(1, 1, 2, 2\)"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"padding": -1}, "padding must not be negative"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"stride": (1, 0)}, "stride must be at least 1"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"dilation": (1, 1, 1)}, r"an int or \(height, width\)"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"padding": ((1, 1), (1, 1))}, "must be a flat sequence"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"groups": 0}, "groups must be at least 1"),
        ((1, 9, 9, 1), (3, 3, 1, 1), {"filter_layout": FilterLayout.QRSCF}, "must be one of"),
    ],
)
def test_conv2d_says_what_is_wrong(x, filter, options, message):
    operands = [whole_numbers(*x), whole_numbers(*filter)]
    assert_refuses(lambda x, f: F.conv2d(x, f, **options), operands, ArgumentError, message)


@pytest.mark.parametrize(
    ("filter", "options", "message"),
    [
        ((3, 3, 2, 5), {}, r"pass F.transpose\(filter, 2, 3\)"),
        ((2, 5, 3, 3), {}, "pass filter_layout=FilterLayout.FCRS"),
        ((3, 3, 5, 2), {"padding": 3}, "crops all of the result's height, 6"),
    ],
)
def test_conv2d_transpose_says_what_is_wrong(filter, options, message):
    operands = [whole_numbers(1, 4, 4, 2), whole_numbers(*filter)]
    assert_refuses(lambda x, f: F.conv2d_transpose(x, f, **options), operands, ShapeError, message)
