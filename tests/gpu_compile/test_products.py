"""The memory and the dtypes of products, attention and scans."""

import pytest

from maxjax import functional as F
from maxjax._types.quantization import QuantizationEncoding
from tests.gpu_compile.h100 import MIB, compile_for_h100, on_card
from tests.gpu_compile.text import factor_dtypes
from tests.quantized import ENCODINGS

pytestmark = pytest.mark.exhaustive
IN_TEXT = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def qmatmul(encoding, dtype, rows, outputs=14336, inputs=4096, **sizes):
    encoding = QuantizationEncoding(encoding)
    weight = on_card("uint8", outputs, inputs // encoding.elements_per_block * encoding.block_size)
    x = on_card(dtype, rows, inputs)
    return compile_for_h100(lambda x, w: F.qmatmul(encoding, None, x, w), x, weight, **sizes)


@pytest.mark.parametrize(
    ("encoding", "dtype", "rows"),
    [
        *((name, "bfloat16", rows) for name in ENCODINGS for rows in (1, 512)),
        ("Q4_0", "bfloat16", 2),
        ("Q8_0", "float16", 8),
        ("Q4_K", "float32", 1),
        ("Q4_K", "float32", 511),
    ],
)
def test_a_quantized_product_holds_a_panel(encoding, dtype, rows):
    report = qmatmul(encoding, dtype, rows)
    assert report.scratch_bytes < 48 * MIB
    if rows > 1:  # one row is multiplied as it is expanded
        assert factor_dtypes(report) == {IN_TEXT[dtype]}


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (128_257, 4096), (64, 256)])
def test_a_quantized_product_of_padded_rows_and_other_shapes(outputs, inputs):
    report = qmatmul("Q4_K", "bfloat16", "n", outputs, inputs, n=512)
    assert report.scratch_bytes < 48 * MIB
    assert factor_dtypes(report) == {"bf16"}


def attention(length, dtype="bfloat16", key_heads=16, mask=None, is_causal=True, **sizes):
    def attend(query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask=mask, is_causal=is_causal)

    types = [on_card(dtype, 2, length, heads, 128) for heads in (16, key_heads, key_heads)]
    return compile_for_h100(attend, *types, *([on_card(*mask)] if mask else []), **sizes)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (511, {}),
        (4095, {}),
        (4096, {}),
        ("n", {"n": 4096}),
        ("n", {"n": 4096, "is_causal": False, "mask": ("float32", 2, 16, "n", "n")}),
        (4095, {"key_heads": 4, "mask": ("bool", 2, 1, 1, 4095), "dtype": "float16"}),
    ],
    ids=str,
)
def test_attention_holds_no_square(length, options):
    report = attention(length, **options)
    assert report.scratch_bytes < 256 * MIB
    assert factor_dtypes(report) == {IN_TEXT[options.get("dtype", "bfloat16")]}


def test_an_installed_cudnn_is_not_asked_for_attention(monkeypatch):
    """Where it is installed JAX's binding works, and XLA then fails for want of a card."""
    monkeypatch.setattr("jax.nn.dot_product_attention", lambda *_, **__: pytest.fail("asked"))
    assert attention(128).launches > 0


def test_long_attention_in_float32_takes_about_the_room_of_its_operands():
    length = 2**15
    operands = 3 * (2 * length * 16 * 128 * 4)
    assert attention(length, "float32", mask=("bool", 1, length)).scratch_bytes < 1.5 * operands


@pytest.mark.parametrize(
    ("convolve", "dtype", "shapes"),
    [
        (F.conv1d, "float16", [(8, 100, 64), (3, 64, 32)]),
        (F.conv2d, "bfloat16", [(8, 56, 56, 64), (3, 3, 64, 64)]),
        (F.conv3d, "bfloat16", [(2, 8, 8, 8, 16), (3, 3, 3, 16, 32)]),
        (F.conv2d_transpose, "bfloat16", [(8, 28, 28, 64), (4, 4, 32, 64)]),
    ],
)
def test_a_convolution_hands_cudnn_16_bits(convolve, dtype, shapes):
    types = [on_card(dtype, *shape) for shape in shapes]
    report = compile_for_h100(lambda x, filter: convolve(x, filter, stride=2), *types)
    assert factor_dtypes(report) == {IN_TEXT[dtype]}


def test_scans_of_float32_use_no_float64():
    report = compile_for_h100(lambda x: [F.cumsum(x), F.cumprod(x)], on_card("float32", 8, 50_000))
    assert "f32[" in report.text and "f64[" not in report.text
