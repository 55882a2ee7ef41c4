"""Attention that a model spells out reaches the kernel, and means what its ops do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import maxjax
from maxjax import TensorType
from maxjax import functional as F
from tests.native.support import assert_near, compile_for, normal, op_counts, run_all, wide

pytestmark = [pytest.mark.bulk, pytest.mark.filterwarnings("ignore:invalid value")]

LOWEST = np.finfo(np.float32).min

# Each takes a library, the product of queries and keys, and a mask of floats.
FORMS = {
    "bare": lambda lib, s, m: s,
    "scaled": lambda lib, s, m: -0.25 * s,
    "added": lambda lib, s, m: s * 0.25 + m,
    "divided": lambda lib, s, m: m + s / 3,
    "selected": lambda lib, s, m: lib.where(m > LOWEST, s / 3, -np.inf),
}


def written(form):
    def attend(query, key, value, mask):
        """The operands have their length before their heads, as products give them."""
        query, value = query.transpose(1, 2), value.transpose(1, 2)
        return F.softmax(form(F, query @ key.permute([0, 2, 3, 1]), mask)) @ value

    return attend


def by_numpy(form, query, key, value, mask):
    scores = wide(query).swapaxes(1, 2) @ wide(key).transpose(0, 2, 3, 1)
    weights = scipy.special.softmax(form(np, scores, mask), -1) if key.shape[1] else scores
    return weights @ wide(value).swapaxes(1, 2)


def operands(rng, batch, length, keys, key_heads=3):
    shapes = (length, 3, 8), (keys, key_heads, 8), (keys, key_heads, 5)
    mask = normal(rng, batch, 1, length, keys)
    mask[rng.random(mask.shape) < 0.3] = -np.inf
    return *(normal(rng, batch, *shape) for shape in shapes), mask


def test_each_form_at_drawn_sizes(kernels):
    rng = np.random.default_rng(0)
    sizes = [(2, 1, 40), (1, 70, 150, 1), (2, 4, 0)]
    cases = [(form, operands(rng, *own)) for form in FORMS.values() for own in sizes]
    results = run_all([(written(form), arrays) for form, arrays in cases], "attention")
    for got, (form, arrays) in zip(results, cases, strict=True):
        assert_near(got, by_numpy(form, *arrays))


@pytest.mark.parametrize("name", ["added", "selected"])
def test_rows_that_see_nothing_and_hidden_nans_at_padded_sizes(kernels, name):
    shapes = ["b", "q", 3, 8], ["b", "k", 3, 8], ["b", "k", 3, 5], ["b", 1, "q", "k"]
    types = [TensorType("float32", shape) for shape in shapes]
    model = maxjax.compile(written(FORMS[name]), *types, buckets={"b": 4, "q": 8, "k": 16})
    for sizes in [(3, 5, 9), (4, 8, 16), (3, 6, 4)]:
        query, key, value, mask = arrays = operands(np.random.default_rng(0), *sizes)
        mask[0, 0, :3] = -np.inf
        mask[0, 0, 1, :2] = mask[0, 0, 2] = LOWEST  # which absorbs the scores
        mask[1:, ..., 1], key[1, 1, 0], value[2, 1, 1] = -np.inf, np.nan, np.nan
        assert_near(np.asarray(model(query, key, value, mask)), by_numpy(FORMS[name], *arrays))
    assert op_counts(model)["attention"] == 1


@pytest.mark.parametrize(
    "form",
    [
        lambda lib, s, m: (s + m) * 2,
        lambda lib, s, m: s * m,
        lambda lib, s, m: 3 / s,
        lambda lib, s, m: lib.where(m > 0, s, -9.0),
        lambda lib, s, m: lib.where(m > 0, -np.inf, s),
        lambda lib, s, m: s + s,
    ],
    ids=["scaled last", "multiplied", "inverted", "filled", "the other way", "read twice"],
)
def test_other_forms_do_not_reach_it(kernels, form):
    arrays = operands(np.random.default_rng(0), 2, 3, 4)
    assert op_counts(compile_for(written(form), *arrays))["attention"] == 0


def test_its_gradient(kernels):
    rng, form = np.random.default_rng(0), FORMS["added"]
    arrays = operands(rng, 2, 3, 9)
    model, steps = compile_for(written(form), *arrays), [normal(rng, *x.shape) for x in arrays]
    slopes = jax.grad(lambda xs: jnp.square(model(*xs)).sum())(list(map(jnp.asarray, arrays)))
    moved = (
        [wide(x) + h * wide(d) for x, d in zip(arrays, steps, strict=True)] for h in (1e-6, -1e-6)
    )
    above, below = (np.square(by_numpy(form, *xs)).sum() for xs in moved)
    along = sum(np.vdot(x, d) for x, d in zip(slopes, steps, strict=True))
    np.testing.assert_allclose(along, (above - below) / 2e-6, rtol=1e-4)
