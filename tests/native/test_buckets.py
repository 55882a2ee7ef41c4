"""Where kernels skip the padding, a wide program serves the sizes of several buckets."""

import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import TensorType
from maxjax import functional as F
from tests.native.support import assert_near, normal, wide

pytestmark = [pytest.mark.bulk, pytest.mark.usefixtures("kernels")]

WEIGHT = normal(np.random.default_rng(0), 512, 512) / 23
ROWS = TensorType("float32", ["n", 2])


def products(x):
    return F.relu(x @ WEIGHT[:2]) @ WEIGHT


def compiled_for(sizes, function=products, model=None, **options):
    model = model or maxjax.compile(function, ROWS, **options)
    for n in sizes:
        x = normal(np.random.default_rng(n), n, 2)
        got = np.asarray(model(x))
        if function is products:
            assert_near(got, np.maximum(wide(x) @ WEIGHT[:2], 0) @ WEIGHT)
    return [line[15:-1] for line in model.explain().splitlines() if line.startswith("Compiled")]


def test_a_wide_program_serves_smaller_sizes_but_not_one_row():
    assert compiled_for([100, 120, 50, 20, 7, 1]) == ["= 100", "<= 128", "= 1"]


def test_a_new_program_is_as_wide_as_the_widest_size_seen():
    assert compiled_for([64, 5, 20, 60]) == ["= 64", "<= 64"]


def test_not_if_xla_would_work_on_much_padding():
    assert compiled_for([100, 120, 7], lambda x: F.sort(products(x))) == ["= 100", "<= 128", "<= 8"]


def test_not_if_it_takes_much_memory():
    assert compiled_for([9000, 9001, 100]) == ["= 9000", "<= 12288", "<= 8192"]  # of 16 MB


def test_chosen_buckets_and_warm_up_keep_their_meaning():
    assert compiled_for([100, 7], buckets={"n": [8, 128]}) == ["<= 128", "<= 8"]
    model = maxjax.compile(products, ROWS)
    model.warm_up(n=[30, 7])
    assert compiled_for([25, 6], model=model) == ["<= 8", "<= 32"]


def test_several_padded_dims_get_finer_buckets_unless_warmed_up(monkeypatch):
    monkeypatch.setattr("maxjax.engine._waste._FREE_BYTES", 0)
    cube = TensorType("float32", ["a", "b", "c"])
    cold, warm = (maxjax.compile(lambda x: F.softmax(x, 1), cube) for _ in range(2))
    warm.warm_up(a=[9, 16], b=[9, 16], c=[9, 16])
    for model in (cold, warm):
        for side in (3, 9):
            x = normal(np.random.default_rng(0), side, side, side)
            assert_near(np.asarray(model(x)), scipy.special.softmax(wide(x), 1))
    assert "a <= 12, b <= 12, c <= 12" in cold.explain()
    assert "a <= 16, b <= 16, c <= 16" in warm.explain() and "12" not in warm.explain()


def test_a_wide_bucket_that_the_user_chose_makes_no_other_finer(monkeypatch):
    monkeypatch.setattr("maxjax.engine._waste._FREE_BYTES", 0)
    model = maxjax.compile(F.relu, TensorType("float32", ["a", "b"]), buckets={"b": [64]})
    for rows in (3, 5):
        model(np.ones((rows, 3), "f"))
    assert "a <= 8, b <= 64" in model.explain()
