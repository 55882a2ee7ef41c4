"""The values and derivatives of narrow collectives, in each form, on all devices of a machine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor
from maxjax import functional as F
from maxjax.collectives import _forms
from maxjax.collectives._forms import Form, form_of

DEVICES = jax.devices()
COUNT = len(DEVICES)
MESH, SPLIT = jax.sharding.Mesh(DEVICES, ["ranks"]), jax.P("ranks")
pytestmark = [pytest.mark.bulk, pytest.mark.skipif(COUNT < 2, reason="needs two devices")]
slow = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _large_from_4_kib(monkeypatch):
    monkeypatch.setattr(_forms, "LARGE", 2**12)


def draws(dtype, *shape):
    """Whole numbers, whose sums are exact in float32, and not in 16 bits."""
    values = np.random.default_rng(shape).integers(-2000, 2000, (COUNT, *shape))
    return (values / 64 if np.dtype(dtype).itemsize == 1 else values).astype(dtype)


def reduced(op, x):
    return getattr(np, op)(x.astype(np.float32), 0).astype(x.dtype)


def on_ranks(call, check_vma=True, out_specs=SPLIT):
    def body(x):
        return call([x[0]], axis_name="ranks")[0][None]

    return jax.shard_map(body, mesh=MESH, in_specs=SPLIT, out_specs=out_specs, check_vma=check_vma)


def allreduce(op):
    return lambda xs, **axis: F.allreduce(xs, op, **axis)


def assert_equal(got, want):
    got = np.asarray(got)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype("f4"), np.broadcast_to(want.astype("f4"), got.shape))


@pytest.mark.parametrize(
    ("name", "dtype", "size", "form"),
    [
        ("allreduce_sum", "bfloat16", 2**11, Form.IN_PARTS),
        ("allreduce_mean", "float16", 2**11 - 1, Form.WIDENED),
        ("allreduce_sum", "float32", 2**20, Form.DIRECT),
        ("reduce_scatter", "float16", 2**11, Form.SCATTERED),
        ("allreduce_min", "int16", 2**8, Form.IN_PARTS),
        ("allreduce_max", "bfloat16", 2**8 - 1, Form.GATHERED),
        ("distributed_broadcast", "bfloat16", 2**20, Form.DIRECT),
    ],
)
def test_the_choice_of_a_form(name, dtype, size, form):
    assert form_of(name, dtype, size, 8) is form


@pytest.mark.parametrize("size", [pytest.param(3, marks=slow), 1367])  # which no ranks divide
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=slow) for d in ["float16", "float8_e4m3fn", "int16"])],
)
def test_a_reduction_rounds_once_and_is_known_to_be_shared(dtype, size):
    x, ops = draws(dtype, 3, size), ["sum", "min", "max", *["mean"] * (dtype != "int16")]
    if dtype != "int16":
        x[-1, 0, 0] = x[0, 0, 1] = np.nan
    results = jax.jit(lambda x: [on_ranks(allreduce(op), out_specs=jax.P())(x) for op in ops])(x)
    for op, got in zip(ops, results, strict=True):
        assert_equal(got, reduced(op, x))


@slow
@pytest.mark.parametrize("dtype", ["float16", "int16"])
def test_a_broadcast_keeps_every_bit(dtype, gpu_forms):
    root = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = np.stack([root, *[root[::-1]] * (COUNT - 1)])
    got = jax.jit(on_ranks(lambda xs, **axis: F.distributed_broadcast(xs[0], **axis)))(x)
    assert np.asarray(got).tobytes() == root.tobytes() * COUNT


@slow
def test_the_list_form_with_parts_of_unequal_length():
    x = draws("bfloat16", 5, 1001)
    tensors = [Tensor(jax.device_put(row, device)) for row, device in zip(x, DEVICES, strict=True)]
    want = reduced("sum", x)
    for got in F.allreduce_sum(tensors):
        assert_equal(got, want)
    parts = F.reduce_scatter(tensors, axis=1)
    for got, part in zip(parts, np.array_split(want, COUNT, 1), strict=True):
        assert_equal(got, part)


@slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_round_once_too(check_vma):
    x, cotangent = draws("bfloat16", 513 * COUNT), draws("bfloat16", 513 * COUNT + 1)[:, 1:]

    def pulled_back(call, cotangent):
        return jax.jit(lambda x, c: jax.vjp(on_ranks(call, check_vma), x)[1](c)[0])(x, cotangent)

    assert_equal(pulled_back(F.allreduce_sum, cotangent), reduced("sum", cotangent))
    assert_equal(pulled_back(F.reduce_scatter, cotangent[:, :513]), cotangent[:, :513].ravel())
    wins = x == reduced("max", x)
    shares = (wins * COUNT / wins.sum(0)).astype(x.dtype)
    assert_equal(pulled_back(allreduce("max"), np.ones_like(x)), shares)


@slow
def test_forward_mode_vmap_and_pmap():
    x = draws("bfloat16", 2, 2051)
    want = reduced("sum", x)

    def total(x):
        return F.allreduce_sum([x], axis_name="ranks")[0]

    assert_equal(jax.pmap(jax.vmap(total), "ranks")(x), want)
    assert_equal(jax.jit(jax.vmap(on_ranks(F.allreduce_sum), 1, 1))(x), want)
    assert_equal(jax.vmap(total, axis_name="ranks")(x), want)
    assert_equal(jax.jvp(jax.jit(on_ranks(F.allreduce_sum)), [jnp.zeros_like(x)], [x])[1], want)


@slow
@pytest.mark.skipif(COUNT % 2, reason="needs two rows of devices")
def test_over_two_axes_of_a_mesh():
    x, axes = draws("bfloat16", 512 * COUNT), ("inner", "outer")
    mesh = jax.sharding.Mesh(np.reshape(DEVICES, (2, -1)), axes[::-1])

    @jax.shard_map(mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P(axes))
    def both(x):
        return [
            call([x[0]], axis_name=axes)[0][None] for call in (F.allreduce_sum, F.reduce_scatter)
        ]

    whole, parts = jax.jit(both)(x)
    assert_equal(whole, reduced("sum", x))
    assert_equal(np.ravel(parts), reduced("sum", x))
