"""Every op against finite differences, in both modes, and under `vmap` against a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor
from maxjax import functional as F
from tests.ops.samples import (
    DIFFERENTIABLE,
    FORWARD_ONLY,
    NOT_DIFFERENTIABLE,
    NOT_FUNCTIONS_OF_TENSORS,
)
from tests.support import as_list, assert_same

pytestmark = pytest.mark.bulk

STEP = 1e-6


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def neighbour(x):
    """Returns another valid operand, for the second row of a batch."""
    if x.ndim == 0:
        return np.asarray(x * 1.01 if is_inexact(x) else x == 0, x.dtype)
    return np.roll(x * 0.95 if is_inexact(x) else x, 1, axis=0)


class Sample:
    """A sample call as a function from one vector of reals to another.

    The vector holds the float operands, end to end. `others` are the integer and bool ones.
    """

    def __init__(self, call, *operands):
        self.call, self.operands = call, operands

    @staticmethod
    def pack(operands):
        point = np.concatenate([x.ravel() for x in operands if is_inexact(x)])
        return point, [x for x in operands if not is_inexact(x)]

    def __call__(self, point, others, wrap=lambda x: x):
        operands, others = [], iter(others)
        for x in self.operands:
            if is_inexact(x):
                operands.append(point[: x.size].reshape(x.shape))
                point = point[x.size :]
            else:
                operands.append(next(others))
        results = [jnp.asarray(y).ravel() for y in as_list(self.call(*map(wrap, operands)))]
        parts = [[y.real, y.imag] if y.dtype.kind == "c" else [y] for y in results]
        return jnp.concatenate([part.astype(point.dtype) for pair in parts for part in pair])


def finite_differences(function, point):
    """Returns the Jacobian, with a column for each element of `point`."""
    steps = np.eye(point.size) * STEP
    return np.array([function(point + h) - function(point - h) for h in steps]).T / (2 * STEP)


def weights(vector):
    """Returns a direction in which every element counts, and no two the same."""
    return 1.5 + np.cos(np.arange(vector.size))


def test_every_name_is_in_exactly_one_list():
    lists = [DIFFERENTIABLE, NOT_DIFFERENTIABLE, NOT_FUNCTIONS_OF_TENSORS]
    listed = [name for names in lists for name in names if "/" not in name]
    assert sorted(listed) == sorted(F.__all__)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@jax.enable_x64(True)
def test_derivatives_and_vmap(name):
    sample = Sample(*DIFFERENTIABLE[name])
    rows = [sample.pack(sample.operands), sample.pack(list(map(neighbour, sample.operands)))]
    batch = jax.tree.map(lambda *x: np.stack(x), *rows)

    @jax.jit
    def run(point, others, batch):
        def function(point):
            return sample(point, others)

        found = {"value": function(point), "mapped": jax.vmap(sample)(*batch)}
        found["forward"] = jax.jvp(function, [point], [weights(point)])[1]
        if name not in FORWARD_ONLY:
            (found["reverse"],) = jax.vjp(function, point)[1](weights(found["value"]))
        return found

    def value(point, others=rows[0][1]):
        return np.asarray(run(point, others, batch)["value"])

    point, others = rows[0]
    found, jacobian = run(point, others, batch), finite_differences(value, point)
    assert np.isfinite(jacobian).all()
    assert_same(found["forward"], jacobian @ weights(point), rtol=1e-6, atol=1e-7)
    if name not in FORWARD_ONLY:
        assert_same(found["reverse"], weights(found["value"]) @ jacobian, rtol=1e-6, atol=1e-7)
    assert_same(found["mapped"], [value(*row) for row in rows], rtol=1e-12, atol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NOT_DIFFERENTIABLE)
@jax.enable_x64(True)
def test_no_floats_in_or_out_and_vmap(name):
    call, *operands = NOT_DIFFERENTIABLE[name]
    rows = [operands, list(map(neighbour, operands))]

    @jax.jit
    def run(rows):
        batch = map(jnp.stack, zip(*rows, strict=True))
        mapped = jax.vmap(lambda batch: call(*batch), axis_size=2)(list(batch))
        return mapped, jnp.stack([call(*row) for row in rows])

    mapped, looped = run(rows)
    assert not (any(map(is_inexact, operands)) and is_inexact(looped))
    assert_same(mapped, looped, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    ["mish", "std", "top_k", "scatter_add", "conv2d", "gaussian", "cond", "buffer_store_slice"],
)
@jax.enable_x64(True)
def test_derivatives_of_calls_on_tensors(name):
    sample = Sample(*DIFFERENTIABLE[name])
    point, others = sample.pack(sample.operands)

    @jax.jit
    def run(point):
        def function(point):
            return sample(point, others, wrap=Tensor)

        return function(point), jax.jacfwd(function)(point), jax.jacrev(function)(point)

    _, forward, reverse = run(point)
    jacobian = finite_differences(lambda point: np.asarray(run(point)[0]), point)
    assert_same(forward, jacobian, rtol=1e-6, atol=1e-7)
    assert_same(reverse, jacobian, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("wrap", [jnp.asarray, Tensor])
def test_stop_gradient_makes_a_constant(wrap):
    def function(x):
        return jnp.asarray(F.mul(wrap(x), F.stop_gradient(wrap(x))))

    assert jax.value_and_grad(function)(3.0) == (9, 3)
    assert jax.jvp(function, [3.0], [1.0]) == (9, 3)


def test_transforms_take_and_give_tensors():
    x = np.array([[0.5, -1], [2, 0]], np.float32)

    def cube(x):
        return F.mul(F.square(x), x)

    ones = Tensor.ones([2, 2])
    results = [
        jax.grad(lambda x: jnp.asarray(F.sum(cube(x), None, keepdims=False)))(Tensor(x)),
        jax.jvp(cube, [Tensor(x)], [ones])[1],
        jax.vjp(cube, Tensor(x))[1](ones)[0],
        jax.vmap(lambda row: jax.vjp(cube, row)[1](F.ones_like(row))[0])(Tensor(x)),
    ]
    for result in results:
        assert isinstance(result, Tensor)
        assert_same(result, 3 * x**2)


@pytest.mark.parametrize(
    ("function", "point", "want"),
    [
        (F.abs, [0, -2], [0, -1]),
        (lambda x: F.div(x[0], x[1]), [0, 1e-25], [1e25, 0]),
        (lambda x: F.div(x[0], x[1]), [1e-30, 1e-25], [1e25, -1e20]),
        (lambda x: F.atan2(x[0], x[1]), [3e-25, 4e-25], [1.6e24, -1.2e24]),
        (lambda x: F.scatter_mul(jnp.ones(1), x, [0, 0]), [1e-30, 2e-30], [2e-30, 1e-30]),
    ],
)
def test_gradients_where_finite_differences_cannot_reach(function, point, want):
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(np.float32(point))
    assert_same(gradient, np.float32(want), atol=0)
