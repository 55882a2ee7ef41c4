"""Ops and their gradients take operands that are split along a mesh's explicit axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.lib.stride_tricks import sliding_window_view

from maxjax import functional as F
from tests.ops import samples

# Control flow, stores and collectives are tested with their own kind.
SAMPLES = {
    name: sample
    for name, sample in (samples.DIFFERENTIABLE | samples.NOT_DIFFERENTIABLE).items()
    if name not in samples.STATE_AND_CONTROL
}
MESH = {"two": 2, "three": 3}


@pytest.fixture(autouse=True)
def _explicit_mesh():
    kinds, cpus = (AxisType.Explicit,) * 2, jax.devices("cpu")[:6]
    mesh = jax.make_mesh(tuple(MESH.values()), tuple(MESH), axis_types=kinds, devices=cpus)
    with jax.set_mesh(mesh), jax.enable_x64(True):
        yield


def split_type(x, mesh_axes):
    """Returns the type of `x`, with each mesh axis on the first axis that it divides."""
    free, spec = list(mesh_axes), []
    for size in x.shape:
        spec.append(next((name for name in free if size % MESH[name] == 0), None))
        free = [name for name in free if name != spec[-1]]
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.P(*spec))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SAMPLES)
def test_every_op_and_its_gradient_can_be_traced(name):
    function, *operands = SAMPLES[name]
    floats = [i for i, x in enumerate(operands) if x.dtype.kind == "f"]

    def total(*operands):
        return sum(jnp.real(r).sum(dtype=float) for r in jax.tree.leaves(function(*operands)))

    traced = jax.grad(total, floats) if name in samples.DIFFERENTIABLE and floats else function
    for chosen in {tuple(range(len(operands))), (0,), (len(operands) - 1,)}:
        types = [split_type(x, MESH if i in chosen else ()) for i, x in enumerate(operands)]
        jax.eval_shape(traced, *types)


X = np.random.default_rng(0).permutation(32).reshape(4, 8).astype(np.float64) + 1
COLUMNS = np.array([[0], [7], [2], [2]])
CHOSEN = np.arange(8) == COLUMNS
IMAGES, GROUPS = X.reshape(4, 2, 4, 1), X.reshape(4, 2, 4)
PATCHES = sliding_window_view(IMAGES, (2, 2), (1, 2))
STANDARD = (GROUPS - GROUPS.mean(-1, keepdims=True)) / GROUPS.std(-1, keepdims=True)
ONE = np.ones((4, 1))


def images(x):
    return x.reshape(IMAGES.shape)


# Each treats the rows of X apart.
BY_ROWS = {
    "where": (lambda x: F.where(x > 9, x, 0.0), np.where(X > 9, X, 0)),
    "where, with a whole mask": (lambda x: F.where(CHOSEN, 0.0, x), np.where(CHOSEN, 0, X)),
    "full_like": (lambda x: F.full_like(x, 3), np.full_like(X, 3)),
    "log2": (F.log2, np.log2(X)),
    "searchsorted": (lambda x: F.searchsorted([5, 20], x), np.searchsorted([5, 20], X)),
    "prod": (F.prod, X.prod(1, keepdims=True)),
    "cumsum": (F.cumsum, X.cumsum(1)),
    "argmax": (F.argmax, X.argmax(1, keepdims=True)),
    "argsort": (F.argsort, X.argsort(1)),
    "top_k": (lambda x: F.top_k(x, 2)[0], -np.sort(-X)[:, :2]),
    "concat": (lambda x: F.concat([ONE, x], 1), np.hstack([ONE, X])),
    "stack": (lambda x: F.stack([x, X], 1), np.stack([X, X], 1)),
    "pad": (lambda x: F.pad(x, [0, 0, 1, 2]), np.pad(X, [(0, 0), (1, 2)])),
    "tile": (lambda x: F.tile(x, [1, 2]), np.tile(X, 2)),
    "band_part": (lambda x: F.band_part(x, -1, 0), np.tril(X)),
    "gather": (lambda x: F.gather(x, [7, 0], 1), X[:, [7, 0]]),
    "a lookup": (lambda x: F.gather(X.ravel(), x.astype(int) - 1, 0), X.take(X.astype(int) - 1)),
    "gather_nd": (lambda x: F.gather_nd(x, COLUMNS, 1), X[CHOSEN]),
    "take_along_axis": (lambda x: F.take_along_axis(x, COLUMNS), X[CHOSEN][:, None]),
    "scatter": (lambda x: F.scatter(x, ONE, COLUMNS), np.where(CHOSEN, 1, X)),
    "scatter_add": (lambda x: F.scatter_add(x, ONE, COLUMNS), X + CHOSEN),
    "masked_scatter": (lambda x: F.masked_scatter(x, CHOSEN, ONE, 4), np.where(CHOSEN, 1, X)),
    "sliding_window": (lambda x: F.sliding_window(x, 3), sliding_window_view(X, 3, 1)),
    "overlap_add": (lambda x: F.overlap_add(x.reshape(GROUPS.shape), 4), X),
    "fold": (lambda x: F.fold(x.reshape(4, 1, 8), (2, 4), 1), X.reshape(4, 1, 2, 4)),
    "max_pool2d": (lambda x: F.max_pool2d(images(x), 2), PATCHES.max((-2, -1))),
    "avg_pool2d": (lambda x: F.avg_pool2d(images(x), 2), PATCHES.mean((-2, -1))),
    "conv2d": (lambda x: F.conv2d(images(x), ONE.reshape(2, 2, 1, 1)), PATCHES.sum((-2, -1))),
    "conv2d_transpose": (
        lambda x: F.conv2d_transpose(images(x), ONE.reshape(2, 2, 1, 1), 2),
        IMAGES.repeat(2, 1).repeat(2, 2),
    ),
    "group_norm": (
        lambda x: F.group_norm(x.reshape(4, 4, 2), np.ones(4), np.zeros(4), 2, 0.0),
        STANDARD.reshape(4, 4, 2),
    ),
}


def test_a_split_batch_gives_the_right_values_and_stays_split():
    run = jax.jit(lambda x: {name: call(x) for name, (call, _) in BY_ROWS.items()})
    results = run(jax.device_put(X, jax.P("two")))
    for name, (_, want) in BY_ROWS.items():
        np.testing.assert_allclose(results[name], want, rtol=1e-13, strict=True, err_msg=name)
    assert [name for name, x in results.items() if jax.typeof(x).sharding.spec[0] != "two"] == []
