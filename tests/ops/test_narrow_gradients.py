"""The gradient of a 16-bit element that is read many times is added up in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F

# A sum of ones stops at 256 in bfloat16, and at 2048 in float16.
N = 4096
IDS = np.zeros(N, np.int32)


def many(x):
    return jnp.ones(N, x.dtype)


# Each reads its one element N times, with slope 1.
READERS = {
    "gather": lambda x: F.gather(x, IDS, 0),
    "gather_nd": lambda x: F.gather_nd(x, IDS[:, None]),
    "gather_nd of everything": lambda x: F.gather_nd(x, np.zeros((N, 0), np.int32)),
    "take_along_axis": lambda x: F.take_along_axis(x, IDS),
    "masked_scatter": lambda x: F.masked_scatter(many(x), IDS == 0, x, N),
    "broadcast_to": lambda x: F.broadcast_to(x, [N]),
    "full_like": lambda x: F.full_like(many(x), x),
    "tile": lambda x: F.tile(x, [N]),
    "repeat_interleave": lambda x: F.repeat_interleave(x, N),
    "repeat_interleave by counts": lambda x: F.repeat_interleave(x, jnp.array([N]), out_dim=N),
    "pad with the edge": lambda x: F.pad(x, [0, N - 1], "edge"),
    "pad with a value": lambda x: F.pad(many(x), [N, 0], value=x[0]),
    "add": lambda x: F.add(many(x), x),
    "div": lambda x: F.div(x, many(x)),
    "where": lambda x: F.where(IDS == 0, x, many(x)),
    "outer": lambda x: F.outer(x, many(x)),
    "matmul": lambda x: F.matmul(many(x).reshape(N, 1, 1), x[None, None]),
    "segment_max": lambda x: F.segment_max(many(x), IDS, N + 1, fill_value=x[0]),
    "layer_norm": lambda x: F.layer_norm(many(x)[:, None], jnp.ones_like(x), x, 1.0),
    "max_pool2d": lambda x: F.max_pool2d(x.reshape(1, 1, 1, 1), 64, padding=63),
}


def gradient(function, x):
    return jax.grad(lambda x: function(x).astype(jnp.float32).sum())(x)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_reading_counts(dtype):
    run = jax.jit(lambda x: {name: gradient(read, x) for name, read in READERS.items()})
    found = {name: slope.item() for name, slope in run(jnp.ones(1, dtype)).items()}
    assert found == dict.fromkeys(READERS, N)


def test_windows_and_ties():
    @jax.jit
    def run(x):
        ties = [
            gradient(lambda x, f=f: f(x[:1], x[1:], IDS[:1023]), x)
            for f in (F.scatter_max, F.scatter_min)
        ]
        return gradient(lambda x: F.sliding_window(x, 512), x), ties

    readings, ties = run(jnp.ones(1024, jnp.bfloat16))
    assert (
        readings.tolist() == np.convolve(np.ones(512), np.ones(513)).astype(jnp.bfloat16).tolist()
    )
    assert [shares.tolist() for shares in ties] == [[1 / 1024] * 1024] * 2


def test_it_holds_under_vmap_and_for_second_derivatives():
    def total(x, ids):
        return (F.gather(x, ids, 0).astype(jnp.float32) ** 2).sum()

    run = jax.jit(jax.vmap(jax.hessian(total), (None, 0)))
    found = run(jnp.ones(2, jnp.bfloat16), np.stack([IDS, IDS + 1]))
    assert found.tolist() == [[[2 * N, 0], [0, 0]], [[0, 0], [0, 2 * N]]]


def test_a_padding_value_has_its_own_small_gradient_beside_a_large_one():
    weights = np.array([1, 1e30, 2], np.float32)
    slopes = jax.grad(lambda x, value: F.pad(x, [1, 1], value=value) @ weights, (0, 1))
    assert [s.item() for s in jax.jit(slopes)(jnp.ones(1), 0.0)] == [weights[1], 3]
