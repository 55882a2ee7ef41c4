import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra import numpy as hnp
from scipy.special import log_softmax, softmax

from maxjax import functional as F
from maxjax.errors import ArgumentError, OutOfRangeError, ShapeError
from tests.drawing import assert_on_draws
from tests.support import Case, assert_matches, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

EPSILON = 0.01


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def standardize(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPSILON)


def divide_by_rms(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON)


def group_norm(x, gamma, beta, groups):
    normalized = standardize(x.reshape(len(x), groups, -1)).reshape(x.shape)
    return np.moveaxis(np.moveaxis(normalized, 1, -1) * gamma + beta, -1, 1)


# Each call of (x, gamma, beta), and the same in NumPy.
ALONG_LAST_AXIS = [
    (lambda x, g, b: F.softmax(x), lambda x, g, b: softmax(x, -1)),
    (lambda x, g, b: F.logsoftmax(x), lambda x, g, b: log_softmax(x, -1)),
    (lambda x, g, b: F.layer_norm(x, g, b, EPSILON), lambda x, g, b: standardize(x) * g + b),
    (lambda x, g, b: F.rms_norm(x, g, EPSILON, 1.0), lambda x, g, b: divide_by_rms(x) * (g + 1)),
]


def along_last_axis(*operands):
    return [call(*operands) for call, _ in ALONG_LAST_AXIS]


def along_last_axis_in_numpy(*arrays):
    return [reference(*arrays) for _, reference in ALONG_LAST_AXIS]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "index", range(len(ALONG_LAST_AXIS)), ids=["softmax", "logsoftmax", "layer_norm", "rms_norm"]
)
@assert_on_draws(["float16", "float32", "float64"], shape=hnp.array_shapes(max_dims=3, max_side=4))
def test_normalizations_match_numpy(index, dtype, shape):
    call, reference = ALONG_LAST_AXIS[index]
    arrays = [normal(*shape), normal(shape[-1], seed=1), normal(shape[-1], seed=2)]
    arrays = [a.astype(dtype) for a in arrays]
    return Case(call, arrays, reference(*(a.astype(float) for a in arrays)).astype(dtype))


@pytest.mark.parametrize(("shape", "groups"), [((2, 6, 3, 2), 3), ((2, 4), 1), ((1, 4, 5), 4)])
def test_group_norm(shape, groups):
    arrays = [normal(*shape), normal(shape[1], seed=1), normal(shape[1], seed=2)]
    want = group_norm(*arrays, groups)
    assert_matches(lambda *xs: F.group_norm(*xs, groups, EPSILON), arrays, want)


def test_rms_norm_rounds_where_it_is_told_to():
    x, weight = normal(4, 64).astype(jnp.bfloat16), normal(64, seed=1).astype(jnp.bfloat16)
    normalized = divide_by_rms(x.astype(np.float32))
    rounded_first = normalized.astype(x.dtype) * weight
    rounded_last = (normalized * weight.astype(np.float32)).astype(x.dtype)
    assert (rounded_first != rounded_last).any()
    assert_matches(
        lambda x, w: [F.rms_norm(x, w, EPSILON, multiply_before_cast=m) for m in (False, True)],
        [x, weight],
        [rounded_first, rounded_last],
        rtol=0,
        atol=0,
    )


def test_float16_statistics_do_not_overflow():
    x, ones = np.array([6e4, -6e4], np.float16), np.ones(2, np.float16)
    assert_matches(
        lambda x, g: [F.layer_norm(x, g, g, EPSILON), F.rms_norm(x, g, EPSILON)],
        [x, ones],
        [np.array([2, 0], np.float16), np.array([1, -1], np.float16)],
    )


def test_integers_give_float32():
    x = np.array([1, 2, 3], np.int64)
    want = [r.astype(np.float32) for r in along_last_axis_in_numpy(x, x, x)]
    assert_matches(along_last_axis, [x, x, x], want)


def test_gradients_of_masked_logits_are_finite():
    logits = jnp.array([0.0, -jnp.inf, 0.0])
    assert jax.grad(lambda x: F.softmax(x)[0])(logits).tolist() == [0.25, 0, -0.25]
    assert jax.grad(lambda x: F.logsoftmax(x)[0])(logits).tolist() == [0.5, 0, -0.5]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x, g: F.softmax(x, 2), OutOfRangeError, "axis 2"),
        (lambda x, g: F.rms_norm(x, x, EPSILON), ShapeError, r"weight must have shape \[4\]"),
        (lambda x, g: F.rms_norm(x, g, -1.0), ArgumentError, "epsilon"),
        (lambda x, g: F.group_norm(x, g, g, 3, EPSILON), ShapeError, "divisor of the 4 channels"),
        (lambda x, g: F.group_norm(x, g, g, 0, EPSILON), ShapeError, "positive divisor"),
        (lambda x, g: F.group_norm(g, g, g, 2, EPSILON), ShapeError, "rank 2 or more"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [normal(2, 4), normal(4)], error, match)


def test_named_dims():
    assert_named_dims(
        lambda *xs: [*along_last_axis(*xs), F.group_norm(*xs, 2, EPSILON)],
        [["n", "c"], ["c"], ["c"]],
        [["n", "c"]] * 5,
        lambda *xs: [*along_last_axis_in_numpy(*xs), group_norm(*xs, 2)],
        sizes=[{"n": 3, "c": 6}, {"n": 1, "c": 2}],
    )
