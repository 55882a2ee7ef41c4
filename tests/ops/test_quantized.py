import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax.graph.quantization import QuantizationEncoding
from maxjax.ops.quantized import dequantize, qmatmul, quantize
from tests.quantized import ENCODINGS, assert_product, blocks, normal
from tests.support import Case, assert_all_match, assert_refuses, compile_graph, tensor_type


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_dequantize_is_exact(encoding):
    data, want = blocks(encoding, 2, 5, 512)
    np.testing.assert_array_equal(dequantize(QuantizationEncoding[encoding], data), want)


@pytest.mark.parametrize("encoding", ["Q4_0", "Q8_0"])
def test_quantize_gives_the_bytes_of_ggml(encoding):
    x = normal(512, 1024)
    x[0], x[1, :32], x[2:200] = 0, np.arange(32) - 16, x[2:200].astype(jnp.bfloat16)  # ties
    want = gguf.quantize(x, gguf.GGMLQuantizationType[encoding])
    np.testing.assert_array_equal(quantize(encoding.lower(), x), want)


@pytest.mark.bulk
def test_ranks_dtypes_and_empty_axes():
    data, matrix = blocks("Q4_0", 3, 64)

    def case(x, rows=3):
        want = (x.astype(float) @ matrix[:rows].T).astype(x.dtype)
        return Case(lambda x, w: qmatmul("q4_0", None, x, w), [x, data[:rows]], want)

    assert_all_match(
        [
            case(normal(64).astype(np.float64)),
            case(normal(2, 2, 64).astype(jnp.bfloat16)),
            case(normal(0, 64)),
            case(normal(1, 64), rows=0),
            Case(lambda w: dequantize("q4_0", w), [data[:, :0]], matrix[:, :0]),
            Case(lambda x: quantize("q4_0", x), [matrix[:0]], data[:0]),
        ]
    )


@pytest.mark.bulk
def test_rows_are_padded():
    data, matrix = blocks("Q8_0", 3, 64)
    rows = tensor_type("float32", ["batch", "n", 64])
    model = compile_graph(lambda x: qmatmul("q8_0", None, x, data), rows)
    for x in (normal(1, 3, 64), normal(1, 5, 64), normal(1, 7, 64)):
        assert_product(model(x)[0], x, matrix)
    assert "n <= 8" in model.explain()


@pytest.mark.bulk
def test_lowers_for_cuda():
    for encoding in ENCODINGS:
        product = jax.jit(lambda x, w, encoding=encoding: qmatmul(encoding, None, x, w))
        traced = product.trace(normal(1, 4096), blocks(encoding, 130, 4096)[0])
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "HIGHEST" in text and "while" not in text and "custom_call" not in text


X, BYTES = normal(2, 32), np.zeros((3, 18), np.uint8)


@pytest.mark.bulk
@pytest.mark.parametrize(
    ("call", "arrays", "error", "match"),
    [
        (lambda w: dequantize("q8_0", w), [BYTES], ValueError, "whole Q8_0 blocks of 34 bytes"),
        (lambda w: dequantize("gptq", w), [BYTES], ValueError, "GPTQ is not supported"),
        (lambda w: dequantize("q3", w), [BYTES], ValueError, "must be one of Q4_0"),
        (lambda w: dequantize("q4_0", w), [X], TypeError, "must be uint8"),
        (lambda x: quantize("q4_k", x), [X], ValueError, "only Q4_0 and Q8_0"),
        (lambda x: quantize("q4_0", x), [X[:, :5]], ValueError, "of 32 elements, got 5"),
        (lambda *xs: qmatmul("q4_0", None, *xs), [X.T, BYTES], ValueError, "the 32 elements"),
        (lambda *xs: qmatmul("q4_0", None, *xs), [X, BYTES[0]], TypeError, "must be a matrix"),
        (lambda *xs: qmatmul("q4_0", None, *xs), [BYTES, BYTES], TypeError, "real floats"),
        (lambda *xs: qmatmul("q4_0", None, *xs), [X], TypeError, "one matrix"),
    ],
)
def test_refusals(call, arrays, error, match):
    assert_refuses(call, arrays, error, match)
