"""One trace stands only for the sizes at which the function would take the same way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import maxjax
from maxjax import MaxjaxError, TensorType
from maxjax import functional as F
from tests.jaxpr.support import assert_as_jax, compiled, compiles_of, saved_ops

pytestmark = pytest.mark.bulk

ROWS = "float32", ["b", "n"]


def rows(b, n):
    return np.random.default_rng(0).normal(size=(b, n)).astype("f4")


def guarded(x):
    try:
        return x * (2 if x.shape[1] > 6 else 3)
    except Exception:
        return x


# Each function, and sizes at which it takes another way than at (3, 7).
BRANCHES = {
    "equal": (lambda x: x * (2 if x.shape[1] == 6 else 3), (3, 6)),
    "unequal": (lambda x: x * (2 if x.shape[0] != 1 else 3), (1, 7)),
    "square": (lambda x: x * (2 if x.shape[0] == x.shape[1] else 3), (6, 6)),
    "shapes": (lambda x: x * (2 if x.shape == (3, 6) else 3), (3, 6)),
    "odd": (lambda x: x * (2 if x.shape[1] % 2 else 3), (3, 6)),
    "above": (lambda x: x * (2 if x.shape[1] > 6 else 3), (3, 6)),
    "below": (lambda x: x * (2 if x.shape[1] < 100 else 3), (3, 100)),
    "least": (lambda x: x * max(x.shape[1], 7), (3, 5)),
    "caught": (guarded, (3, 6)),
    "inner": (jax.jit(lambda x: x * (2 if x.shape[1] == 6 else 3)), (3, 6)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_another_branch_is_traced_exactly_or_refused_by_a_file(name, tmp_path):
    function, other = BRANCHES[name]
    model = compiled(function, ROWS, buckets={"b": [8], "n": [8, 128]})
    model.save(tmp_path / "model")
    loaded = maxjax.load(tmp_path / "model")
    for x in (rows(3, 7), rows(*other)):
        assert_as_jax(model(x), function(x))
    assert "was traced for" in model.explain()
    assert_as_jax(loaded(rows(4, 7)), function(rows(4, 7)))
    with pytest.raises(MaxjaxError, match="the saved model needs"):
        loaded(rows(*other))


def test_a_size_that_is_looked_up_is_never_assumed():
    def function(x):
        return x * {6: 2}.get(x.shape[1], 3)

    model = compiled(function, ROWS)
    for n in (5, 7, 6):
        assert_as_jax(model(rows(2, n)), function(rows(2, n)))
    assert "as one box" in model.explain() and "needs a named size" in model.explain()


def test_a_function_that_needs_real_sizes_is_compiled_for_each():
    def function(x):
        b, n = x.shape
        return x + np.arange(n, dtype="f4"), x.reshape(b * n // 2, 2), x.reshape(b, -1, 2)[1:]

    model = compiled(function, ROWS)
    for shape in [(2, 4), (3, 6)]:
        assert_as_jax(model(rows(*shape)), function(rows(*shape)))
    assert "JAX cannot trace it at symbolic sizes" in model.explain()


def test_the_least_bound_is_recorded(tmp_path):
    def last(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 3), "VALID")[:, -1]

    model = compiled(last, ROWS)
    for n in (9, 10, 16, 13):
        assert_as_jax(model(rows(2, n)), last(rows(2, n)))
    assert compiles_of(model) == 2 and "n >= 3." in model.explain()
    model.save(tmp_path / "model")
    assert_as_jax(maxjax.load(tmp_path / "model")(rows(2, 3)), last(rows(2, 3)))


def test_a_table_of_positions_limits_the_length_but_not_its_bucket():
    table = jnp.arange(12.0)
    model = compiled(lambda x: x + table[: x.shape[1]], ROWS)
    for n in (9, 10, 12):
        assert_as_jax(model(rows(2, n)), rows(2, n) + table[:n])
    assert model.explain().endswith("n <= 16.")
    with pytest.raises(MaxjaxError, match="ncompatible shapes"):
        model(rows(2, 13))


def test_a_branch_within_a_loop_falls_back_too():
    step = F.from_jax(BRANCHES["equal"][0])
    twice = lambda x: F.scan(lambda x, _: (step(x), None), x, length=2)[0]  # noqa: E731
    model = maxjax.compile(twice, TensorType(*ROWS))
    for n, factor in [(5, 9), (7, 9), (6, 4)]:
        assert_as_jax(model(rows(2, n)), rows(2, n) * factor)


def test_a_box_keeps_only_its_own_dims_exact(tmp_path):
    def function(x):
        return x + lax.cumlogsumexp(x.sum(1))[:, None]

    model = compiled(function, ROWS)
    for n in (5, 6, 7):
        assert_as_jax(model(rows(3, n)), function(rows(3, n)))
    line = function.__code__.co_firstlineno + 1
    assert f"cumlogsumexp, at {__file__}:{line}" in model.explain()
    assert model.explain().endswith("b = 3, n <= 8.")
    assert saved_ops(model, tmp_path / "model").count("kernel") == 1
    assert_as_jax(maxjax.load(tmp_path / "model")(rows(4, 2)), function(rows(4, 2)))


def test_boxes_with_keys_and_with_functions_of_their_own():
    def function(x):
        noise = jax.random.normal(jax.random.fold_in(key, 1), x.shape)
        return noise, jnp.linalg.solve(x @ x.T + jnp.eye(x.shape[0]), x), jnp.fft.rfft(x)

    key = jax.random.key(0)
    model = compiled(function, ROWS)
    for shape in [(3, 5), (4, 6)]:
        assert_as_jax(model(rows(*shape)), jax.jit(function)(rows(*shape)))
    assert "as one box" not in model.explain()


def test_jaxs_dims_are_left_as_they_were():
    kind = type(jax.export.symbolic_shape("n")[0])
    before = dict(vars(kind))
    compiled(BRANCHES["odd"][0], ROWS)
    assert dict(vars(kind)) == before
