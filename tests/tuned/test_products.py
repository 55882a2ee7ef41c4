"""The tuned products of a few rows and a weight give NumPy's sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def spoiled_weight(*shape, dtype):
    weight = whole_numbers(*shape, dtype=dtype)
    weight[0, 0], weight[1, -1], weight[2, :9] = np.nan, np.inf, -np.inf
    return weight


def check(results, x, weight, axes):
    with np.errstate(invalid="ignore"):
        want = np.tensordot(x.astype(float), weight.astype(float), axes).astype(x.dtype)
    for got in results:
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got.astype(float), want.astype(float), strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((515,), 0, np.float64),
        ((1, 515), 1, np.float32),
        ((2, 515, 3), 1, np.float32),
        ((64, 515), 1, np.float16),
        ((1, 1, 515), 2, jnp.bfloat16),
        ((1, 4099, 1), 1, jnp.bfloat16),
    ],
)
def test_rows_through_a_linear_layer(both, shape, axis, dtype):
    x, weight = whole_numbers(*shape, dtype=dtype), spoiled_weight(129, shape[axis], dtype=dtype)
    results = both(lambda x, w: F.tensordot(x, w, (axis, 1)), x, weight, x64=True)
    check(results, x, weight, (axis, 1))


@pytest.mark.parametrize(("rows", "is_by_columns"), [(64, True), (65, False)])
def test_many_rows_are_left_to_xla(rows, is_by_columns):
    operands = [jax.ShapeDtypeStruct((count, 1024), jnp.float32) for count in (rows, 1024)]
    layer = jax.jit(lambda x, weight: F.tensordot(x, weight, (1, 1)))
    text = layer.trace(*operands).lower(lowering_platforms=("cpu",)).as_text()
    assert ("optimization_barrier" in text) == is_by_columns


def test_a_batch_of_rows_is_a_matrix_product(both):
    layer = jax.vmap(lambda row, weight: F.tensordot(row, weight, (0, 1)), (0, None))
    operands = whole_numbers(3, 515), whole_numbers(513, 515)
    gradient = jax.grad(lambda *operands: layer(*operands).sum(), (0, 1))
    np.testing.assert_equal(*both(lambda *x: (layer(*x), gradient(*x)), *operands))
    long_rows = [jax.ShapeDtypeStruct((count, 4096), jnp.bfloat16) for count in (3, 129)]
    assert "stablehlo.reduce" not in jax.jit(layer).lower(*long_rows).as_text()


def test_a_linear_layer_can_be_transposed():
    x, weight = whole_numbers(4, 515), whole_numbers(513, 515)
    back = jax.linear_transpose(lambda x: F.tensordot(x, weight, (1, 1)), x)
    np.testing.assert_array_equal(back(x[:, :513])[0], x[:, :513] @ weight)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_linear_layer_does_not_copy_its_weight(rows, dtype):
    operands = [
        jnp.ones((count, 512), dtype, device=jax.devices("cpu")[0]) for count in (rows, 512)
    ]
    layer = jax.jit(lambda x, weight: F.tensordot(jnp.tanh(x), weight, (1, 1)))
    assert layer.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 2**17
