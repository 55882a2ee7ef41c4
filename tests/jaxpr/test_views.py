"""Random chains of transposes, broadcasts and the primitives that are computed through them."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.jaxpr.support import assert_as_jax, compiled

pytestmark = pytest.mark.bulk


def step(x, earlier, rng):
    """The choice depends on ranks alone, so it is the same at any sizes."""
    axis = rng.randrange(x.ndim)
    order = rng.sample(range(x.ndim), x.ndim)
    other = jnp.cos(earlier.sum(axis % earlier.ndim, keepdims=True)).mean()
    weight = np.linspace(-1, 1, 24, dtype="f4").reshape(4, 2, 3)
    match rng.randrange(11):
        case 0:
            return x.transpose(order)
        case 1:
            wide = jnp.expand_dims(x, axis)
            return jnp.broadcast_to(wide, (*x.shape[:axis], rng.choice([1, 2]), *x.shape[axis:]))
        case 2:
            return x - x.max(axis, keepdims=True) * other
        case 3:
            return x.mean(axis) if x.ndim > 2 else x[None]
        case 4:
            return jax.nn.softmax(x, axis)
        case 5:
            return jnp.flip(x, axis) + jnp.cumsum(x, order[0]) / 8
        case 6:
            return x.reshape(
                *x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]
            )
        case 7:
            row = jnp.expand_dims(jnp.arange(4.0), range(x.ndim))
            return jnp.tensordot(jnp.sin(x[..., None] + row), weight, 1) + weight[0]
        case 8:
            labels = list(range(x.ndim))
            return (
                jnp.einsum(x, labels, jnp.tanh(x).transpose(order), order, order[1:] or order) / 8
            )
        case 9:
            moved = jnp.moveaxis(x, axis, -1)[..., None] * jnp.arange(1.0, 3.0) / 2
            return jnp.moveaxis(jax.nn.softmax(moved @ moved.mT) @ moved, -1, 0)
    return (
        jax.nn.standardize(x[..., None] * weight[:, 0, 0] + weight[:, 1, 1] * 9) * weight[:, 1, 0]
    )


def chains(seed, x):
    results = []
    for number in range(12):
        rng, y = random.Random(100 * seed + number), x
        for _ in range(5):
            y = step(y if y.ndim < 6 else y.mean((0, 2)), x, rng)
        results.append(y)
    return results


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 2))]
)
def test_chains_have_jaxs_results(seed):
    function = functools.partial(chains, seed)
    model = compiled(function, ("float32", ["b", 1, "n", 2]), buckets={"b": [4], "n": [8]})
    x = np.random.default_rng(seed).normal(size=(3, 1, 5, 2)).astype("f4")
    assert_as_jax(model(x), jax.jit(function)(x))
    assert model.explain().endswith("b <= 4, n <= 8.")
