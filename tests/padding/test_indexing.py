"""Slices, arrays and masks along named dims, with poison in the padding."""

import itertools

import numpy as np
import pytest

import maxjax
from maxjax import Dim, Graph, Tensor, TensorType, nn
from maxjax import functional as F
from maxjax._types.dim import evaluate
from tests.support import assert_same

pytestmark = pytest.mark.bulk

VECTOR, ROWS = TensorType("float32", ["n"]), TensorType("float32", ["n", 3])
BOUNDS = [None, 0, 1, 2, 5, -1, -2, -6, 2**63 - 1]
SLICES = [slice(*parts) for parts in itertools.product(BOUNDS, BOUNDS, [1, 2, -1, -3])]


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def assert_agree(model, function, *arrays):
    for got, want in zip(model(*arrays), function(*arrays), strict=True):
        assert_same(got, want, where=f"at {[x.shape for x in arrays]}")


@pytest.mark.parametrize("first", [np.s_[:], np.s_[2:], np.s_[:7], np.s_[::2]], ids=str)
def test_sizes_of_slices_are_numpys(first):
    graph = Graph("cuts", lambda x: [x[first][cut] for cut in SLICES], [VECTOR])
    for n, (cut, type) in itertools.product(
        range(3, 12), zip(SLICES, graph.output_types, strict=True)
    ):
        assert evaluate(type.shape[0], {"n": n}) == len(range(n)[first][cut]), (n, cut)


def test_slices_of_a_shorter_axis(tmp_path):
    def cuts(x):
        parts = [x[:6], x[-6:], x[2:], x[:-2], x[1:-1], x[2:7:2], x[6::-1], x[:-7:-2], x[2:][:4]]
        return parts + [part.sum(0, keepdims=True) for part in parts]

    compiled = maxjax.compile(cuts, ROWS, buckets={"n": [8]})
    compiled.save(tmp_path / "cuts.maxjax")
    for model, sizes in (
        (compiled, [5, 3, 8, 6, 7]),
        (maxjax.load(tmp_path / "cuts.maxjax"), [4, 7]),
    ):
        for n in sizes:
            assert_agree(model, cuts, counting(n, 3))
        assert model.explain().count("Compiled") == 1
    assert_agree(compiled, cuts, counting(1, 3))


def test_a_cut_size_prints_and_serves_as_a_size():
    table = Tensor(counting(4, 3))

    def embedded(x):
        x = x[:4]
        return x + table[: x.shape[0]] + F.arange(0, x.shape[0])[:, None]

    assert "float32[min(n, 4), 3]" in str(Graph("embedded", embedded, [ROWS]))
    model = maxjax.compile(embedded, ROWS, buckets={"n": [8]})
    for n in (3, 7):
        x = counting(n, 3)
        assert_same(model(x), 2 * x[:4] + counting(min(n, 4), 1))


def test_equal_slices_have_equal_sizes():
    with Graph("sizes", input_types=[VECTOR]) as graph:
        (x,), n = graph.inputs, Dim("n")
        assert x[2:][:3].shape == x[2:5].shape == x[:5][2:].shape == x[-5:-2].shape
        assert x[2:].shape == x[1:-1].shape and x[:8][:4].shape == x[:4][:8].shape
        assert F.concat([x[:3], x[3:]]).shape == [n]
        assert x[:1].shape == x[-1:].shape == [1] and x[1:].shape == [n - 1]


def test_an_op_that_needs_a_whole_slice_checks_it_in_the_run():
    def whole(x):
        y = x[:4] * 2
        y[...] = counting(4, 3)
        return [x[:4] + counting(4, 3), x[2:3] * x, y]

    model = maxjax.compile(whole, ROWS, buckets={"n": [8]})
    assert_agree(model, whole, counting(6, 3))
    with pytest.raises(ValueError, match=r"\[3, 3\], not \[4, 3\].*full length"):
        maxjax.compile(lambda x: whole(x)[0], ROWS)(counting(3, 3))
    with pytest.raises(ValueError, match=r"min\(n, 4\) is not 5"):
        maxjax.compile(lambda x: x[:4] + counting(5, 3), ROWS)


def test_layers_branches_and_loops_take_a_whole_slice():
    linear, ones = nn.Linear(4, 1), np.ones(4, np.float32)

    def whole(x):
        first, second = x[:2]
        return [
            first + second + linear(x[:4]),
            *F.cond(first < 1, [TensorType("float32", [4])], lambda: x[:4], lambda: x[-4:]),
            *F.while_loop(x[:4], lambda y: y.sum() < 9, lambda y: y + ones),
            F.scan(lambda y, row: (y + row * ones, row), x[:4], x)[0],
        ]

    model = maxjax.compile(whole, VECTOR, buckets={"n": [8]})
    for got, want in zip(model(counting(6)), whole(Tensor(counting(6))), strict=True):
        assert_same(got, want)
    with pytest.raises(ValueError, match="full length"):
        model(counting(3))


def test_arrays_and_masks(tmp_path):
    def picks(x, i, j):
        stored, filled, part = x * 1, x * 1, x * 1
        stored[i, :, j] = x[i, :, j] + 100
        filled[x[..., 0] > 4] = -1
        filled[-1, x[0] > 2] = -2
        part[1:, -1, j] = 0
        results = [x[i], x[i, 1, j], x[:, None, j[:, None] % 2, j], x[:3, [0, 1], -1], x[x > 6]]
        return [*results, stored, filled, part, x[i, 0, j].sum(0, keepdims=True)]

    types = TensorType("float32", ["n", 2, "m"]), *[TensorType("int64", ["k"])] * 2
    compiled = maxjax.compile(picks, *types, buckets={"n": [8], "m": [7], "k": [6]})
    compiled.save(tmp_path / "picks.maxjax")
    rng = np.random.default_rng(0)
    for model, (n, m, k) in (
        (compiled, (5, 3, 4)),
        (maxjax.load(tmp_path / "picks.maxjax"), (4, 6, 3)),
    ):
        arrays = counting(n, 2, m), rng.integers(-n, n, k), rng.integers(-m, m, k)
        assert_agree(model, picks, *arrays)
        assert "k <= 6" in model.explain() and "is exact" not in model.explain()
    with pytest.raises(IndexError, match="holds 4, out of range for axis 0 of size 4"):
        model(arrays[0], np.array([0, 4, 1]), arrays[2])
