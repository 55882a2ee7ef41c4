import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from maxjax import Tensor
from maxjax import functional as F
from maxjax.engine import InferenceSession
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from maxjax.graph import DeviceRef, Dim, Graph, TensorType
from tests.drawing import assert_on_draws, typed
from tests.support import Case, assert_named_dims, assert_refuses

pytestmark = pytest.mark.bulk

n = Dim("n")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("name", ["constant", "reflect", "edge", "tile", "repeat", "repeat each"])
@assert_on_draws(["?", "i1", "f8"], counts=st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_repeating_matches_numpy(name, dtype, counts):
    x = typed(np.arange(12).reshape(3, 4), dtype)
    repeats = {
        "tile": (lambda x: F.tile(x, counts[:2]), np.tile(x, counts[:2])),
        "repeat": (lambda x: F.repeat_interleave(x, counts[0]), x.repeat(counts[0])),
        "repeat each": (lambda x: F.repeat_interleave(x, counts, -1), x.repeat(counts, -1)),
    }
    if name in repeats:
        call, want = repeats[name]
        return Case(call, [x], want)
    return Case(lambda x: F.pad(x, counts, name), [x], np.pad(x, np.reshape(counts, (2, 2)), name))


def test_named_sizes_multiply():
    assert_named_dims(
        lambda x: [
            F.tile(x, [2, n]),
            F.repeat_interleave(x, 3),
            F.repeat_interleave(x, n, 1, out_dim="wide"),
        ],
        [["n", 2]],
        [[2 * n, 2 * n], [6 * n], ["n", "wide"]],
        lambda x: [np.tile(x, [2, len(x)]), x.repeat(3), x.repeat(len(x), 1)],
        sizes=[{"n": 3}, {"n": 0}],
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad_along_a_named_axis_by_a_named_width(mode):
    assert_named_dims(
        lambda x: F.pad(x, [1, n - 1, 0, 1], mode),
        [["n", 2]],
        [[2 * n, 3]],
        lambda x: np.pad(x, [(1, len(x) - 1), (0, 1)], mode),
        sizes=[{"n": 3}],
    )


def test_pad_keeps_the_dtype_and_every_digit():
    x = np.array([2**60 + 1])
    assert F.pad(Tensor(x), [1, 0], value=0.0).tolist() == [0, 2**60 + 1]
    assert F.pad(Tensor(x), [1, 0], value=2**60 + 3).tolist() == [2**60 + 3, 2**60 + 1]


def test_one_model_serves_every_total_of_tensor_repeats():
    types = [TensorType(dtype, ["n"], DeviceRef.CPU()) for dtype in (np.float32, np.uint8)]
    graph = Graph("repeat", lambda x, counts: F.repeat_interleave(x, counts, 0, "total"), types)
    model = InferenceSession().load(graph)
    for counts in np.array([[200, 0, 100], [0, 0, 0]], np.uint8):
        assert np.array_equal(model.execute(X[1], counts)[0], X[1].repeat(counts))


def test_tensor_repeats_are_checked():
    x = Tensor(X[1])
    with pytest.raises(ShapeError, match="adds up to 3"):
        F.repeat_interleave(x, Tensor(np.array([1, 0, 2])), out_dim=4)
    with pytest.raises(ShapeError, match="holds -1"):
        F.repeat_interleave(x, Tensor(np.array([1, -1, 2])), out_dim="total")


def test_too_large_an_out_dim_reads_nan_under_jit():
    result = jax.jit(lambda x, counts: F.repeat_interleave(x, counts, out_dim=4))(
        jnp.array([1.0, 2.0]), jnp.array([2, 1])
    )
    np.testing.assert_array_equal(result, [1, 1, 2, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.pad(x, [1, 1]), ShapeError, "4 widths"),
        (lambda x: F.pad(x, [0] * 4, value=x), ShapeError, "value must be a scalar"),
        (lambda x: F.repeat_interleave(x, [1, 2], 1), ShapeError, "each of the 3 positions"),
        (lambda x: F.repeat_interleave(x, [1, -2], 0), ShapeError, "negative"),
        (lambda x: F.repeat_interleave(x, 2, 0, 5), ShapeError, "out_dim is 5"),
        (lambda x: F.repeat_interleave(x, x[0], 1), ArgumentError, "out_dim must"),
        (lambda x: F.repeat_interleave(x, x[0], 1, 3), DTypeError, "integers"),
    ],
)
def test_refusals(call, error, match):
    assert_refuses(call, [X], error, match)
