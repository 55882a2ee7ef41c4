"""Products with packed weights, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import Tensor, TensorType, nn
from maxjax import functional as F
from tests.native.support import assert_near, compile_for, normal, op_counts, run_all, wide
from tests.quantized import ENCODINGS, blocks

pytestmark = [pytest.mark.bulk, pytest.mark.filterwarnings("ignore:invalid value")]


def times(weight):
    return lambda x: x @ Tensor(weight)


def times_blocks(encoding, data):
    return lambda x: F.qmatmul(encoding, None, x, Tensor(data))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_floats_of_drawn_sizes(kernels, dtype):
    rng = np.random.default_rng(0)
    sizes = [(rows, *rng.integers(33, 200, 2)) for rows in (0, 1, 2, 3, 4, 5, 6, 7, 19)]
    sizes += [(301, 1031, 275), (1, 2049, 530), (9, 1, 1100), (2, 130, 8)]
    cases = [(normal(rng, m, k), normal(rng, k, n, dtype=dtype)) for m, k, n in sizes]
    results = run_all([(times(w), [x]) for x, w in cases], "product")
    for got, (x, w) in zip(results, cases, strict=True):
        assert_near(got, wide(x) @ wide(w))


def test_every_spelling_reaches_the_kernel():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 2, 3, 40), normal(rng, 40, 50)
    layer, flipped = nn.Linear(40, 50, bias=False), Tensor(w.T)
    layer.weight = flipped
    calls = [
        (times(w), [x]),
        (times(w), [x[0, 0]]),
        (lambda x: x @ flipped.T, [x]),
        (lambda x: F.tensordot(x, w, 1), [x]),
        (layer, [x]),
        (times(w.astype(jnp.bfloat16)), [x.astype(jnp.bfloat16)]),
    ]
    *results, narrow = run_all(calls, "product")
    for got, (_, [x]) in zip(results, calls, strict=False):
        assert_near(got, wide(x) @ wide(w))
    assert narrow.dtype == jnp.bfloat16
    assert_near(narrow, wide(calls[-1][1][0]) @ wide(w.astype(jnp.bfloat16)))


def gelu(x):
    return x * scipy.special.ndtr(x)


def tanh_gelu(x):
    return x * scipy.special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


def test_what_follows_a_product_joins_it(kernels):
    rng = np.random.default_rng(0)
    x, skip = normal(rng, 7, 40), normal(rng, 7, 37)
    gate, up, bias = normal(rng, 40, 37), normal(rng, 40, 37), normal(rng, 37)

    def forward(x, skip):
        gated = F.silu(x @ gate) * (x @ up) + skip
        return gated, F.relu(skip + (x @ up + bias) * 0.5), F.gelu(bias + x @ up, "tanh")

    compiled = compile_for(forward, x, skip)
    assert op_counts(compiled) == {"product": 4, "copy": 3}
    a, b = wide(x) @ gate, wide(x) @ up
    wanted = (
        a * scipy.special.expit(a) * b + skip,
        (skip + (b + bias) / 2).clip(0),
        tanh_gelu(b + bias),
    )
    for got, want in zip(compiled(x, skip), wanted, strict=True):
        assert_near(np.asarray(got), want)


def test_a_result_that_is_read_twice_or_broadcast_is_left_alone():
    rng = np.random.default_rng(0)
    x, w, column = normal(rng, 3, 40), normal(rng, 40, 37), normal(rng, 3, 1)
    compiled = compile_for(
        lambda x: (y := x @ w, F.relu(y), x @ w + column, F.silu(x @ w, beta=2)), x
    )
    y = wide(x) @ w
    wanted = y, y.clip(0), y + column, y * scipy.special.expit(2 * y)
    for got, want in zip(compiled(x), wanted, strict=True):
        assert_near(np.asarray(got), want)


def test_activations_keep_their_tails_nan_and_infinities(kernels):
    x = np.float32([*np.linspace(-12, 12, 193), -80, 80, 1e30, -1e30, np.inf, -np.inf, np.nan])[
        :, None
    ]
    pairs = [
        (F.relu, lambda x: np.maximum(x, 0)),
        (F.silu, lambda x: x * scipy.special.expit(x)),
        (F.gelu, gelu),
        (lambda x: F.gelu(x, "tanh"), tanh_gelu),
    ]
    calls = [(lambda x, f=f: f(x @ np.ones((1, 1024), "f4"))[:, :1], [x]) for f, _ in pairs]
    for got, (_, reference) in zip(run_all(calls, "product"), pairs, strict=True):
        np.testing.assert_allclose(got, reference(wide(x)), rtol=2e-5, atol=1e-36)


def spoiled(x):
    """Gives some rows an outlier, NaN, infinities, tiny or huge values, or nothing at all."""
    x = x.copy()
    x[0, 5], x[0, -1], x[1, 9], x[2, 3], x[3, :2] = 3e4, -700, np.nan, np.inf, (np.inf, -np.inf)
    x[4], x[5], x[6] = x[4] * 1e-30, x[5] * 1e30, 0
    return x


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_quantized_weights(kernels, encoding):
    rng = np.random.default_rng(0)
    data, matrix = blocks(encoding, 83, 768)
    x, weight = spoiled(normal(rng, 151, 768)), Tensor(data)
    parts = [x, x[:0], *x[:8, None], x[7:9], x[:3], x[:7], x[:14], x[:16]]
    calls = [(lambda x: F.qmatmul(encoding, None, x, weight), [part]) for part in parts]
    whole, *others = run_all(calls, "product")
    assert_near(whole, wide(x) @ wide(matrix).T, 1e-4)
    np.testing.assert_array_equal(np.concatenate(others), whole[np.r_[:8, 7:9, :3, :7, :14, :16]])
    np.testing.assert_array_equal(weight, data)


def test_an_outlier_that_meets_zeros_spoils_no_neighbour(kernels):
    rng = np.random.default_rng(0)
    matrix, x = normal(rng, 64, 2048), normal(rng, 5, 2048)
    matrix[:, ::500] = 0
    x[:, ::500] = np.float32([[20], [100], [1e3], [1e5], [1e20]])
    data = F.quantize("q8_0", matrix)
    (got,) = run_all([(times_blocks("q8_0", data), [x])], "product")
    assert_near(got, wide(x) @ wide(F.dequantize("q8_0", data)).T, 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_row_has_the_same_bits_in_any_batch(kernels, dtype):
    rng = np.random.default_rng(0)
    x, w = spoiled(normal(rng, 200, 1100)), normal(rng, 1100, 150, dtype=dtype)
    w[3, 7], w[0, 8], w[8, 9] = 0, np.inf, np.nan
    weight = Tensor(w)
    whole, *parts = run_all(
        [(lambda x: x @ weight, [x[:n]]) for n in (200, 1, 2, 5, 13)], "product"
    )
    assert_near(whole, wide(x) @ wide(w))
    for part in parts:
        np.testing.assert_array_equal(part, whole[: len(part)])


def test_named_rows_and_transforms(tmp_path):
    rng = np.random.default_rng(0)
    (data, matrix), w, bias = blocks("Q4_0", 48, 64), normal(rng, 48, 40), normal(rng, 40)
    first, second = Tensor(data), Tensor(w)
    forward = lambda x: F.relu(F.qmatmul("q4_0", None, x, first) @ second + bias)  # noqa: E731
    compiled = maxjax.compile(forward, TensorType("float32", ["n", 64]))
    assert "product (2)" in compiled.explain()
    both = wide(matrix).T @ w
    for rows in (3, 5, 7):
        x = normal(rng, rows, 64)
        assert_near(np.asarray(compiled(x)), want := (x @ both + bias).clip(0), 1e-4)
    x = jax.device_put(x, jax.devices("cpu")[0])
    assert "maxjax_convolve" in jax.jit(compiled).lower(x).as_text()
    assert_near(np.asarray(jax.jit(compiled)(x)), want, 1e-4)
    assert_near(np.asarray(jax.vmap(compiled)(x[:, None])[:, 0]), want, 1e-4)
    assert_near(np.asarray(jax.grad(lambda x: compiled(x).sum())(x)), (want > 0) @ both.T)
    exported = jax.export.export(jax.jit(compiled), platforms=["cpu"])(x)
    assert_near(np.asarray(exported.call(x)), want)
    compiled.save(tmp_path / "model")
    np.testing.assert_array_equal(maxjax.load(tmp_path / "model")(x), compiled(x))


def test_a_padded_batch_of_padded_sequences():
    rng = np.random.default_rng(0)
    (data, matrix), w, scale = blocks("Q8_0", 64, 32), normal(rng, 64, 32), normal(rng, 32)

    def forward(x):
        return F.rms_norm(F.qmatmul("q8_0", None, x, Tensor(data)) @ w + x, scale, 1e-5)

    compiled = maxjax.compile(forward, TensorType("float32", ["batch", 2, "length", 3, 32]))
    for batch, length in [(1, 1), (3, 9), (4, 16), (3, 13)]:
        x = normal(rng, batch, 2, length, 3, 32)
        y = x @ wide(matrix).T @ w + x
        want = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5) * scale
        assert_near(np.asarray(compiled(x)), want, 1e-4)


def test_the_layers_of_a_scan():
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 3, 40), normal(rng, 4, 40, 40)
    compiled = compile_for(
        lambda x: F.scan(lambda x, w: (x + x @ w.T, None), x, Tensor(weights))[0], x
    )
    assert op_counts(compiled)["product"] == 1
    want = wide(x)
    for w in weights:
        want = want + want @ w.T
    assert_near(np.asarray(compiled(x)), want)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "Q4_0", "Q6_K"])
def test_an_embedding_that_is_also_a_head_is_held_once(kind):
    is_float = "float" in kind
    data, matrix = (
        [normal(np.random.default_rng(0), 35, 256, dtype=kind)] * 2
        if is_float
        else blocks(kind, 35, 256)
    )
    table = Tensor(data)

    def forward(ids, x):
        product = x @ table.T if is_float else F.qmatmul(kind, None, x, table)
        return F.gather(table, ids, axis=0), product

    compiled = maxjax.compile(forward, TensorType("int64", [1, "n"]), TensorType("float32", [256]))
    assert len(compiled.model._runner().arrays) == 1
    for ids in ([[0, 34]], [[17, -1, 16]]):
        rows, product = compiled(np.array(ids), np.ones(256, "f4"))
        np.testing.assert_array_equal(rows, data[np.array(ids)])
    assert_near(np.asarray(product), wide(matrix).sum(1), 1e-4)
    with pytest.raises(IndexError, match="gather: indices holds 35"):
        compiled(np.array([[1, 2, 35]]), np.ones(256, "f4"))
