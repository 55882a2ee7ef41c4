"""A module whose parameters are sharded loads and compiles without gathering them."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import maxjax
from maxjax import MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.graph.weights import load_weights
from tests.support import assert_same

pytestmark = pytest.mark.bulk

RNG = np.random.default_rng(0)
UP, DOWN = RNG.integers(-2, 3, (4, 8)).astype("f4"), RNG.integers(-2, 3, (8, 4)).astype("f4")
STATE, ROWS = {"up.weight": UP.T, "down.weight": DOWN.T}, TensorType("float32", ["rows", 4], CPU())


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape) % 7 - 3


def plain_mlp(x):
    return np.maximum(x @ UP, 0) @ DOWN


def bytes_on_each_device(*arrays):
    shards = {s.data.unsafe_buffer_pointer(): s for x in arrays for s in x.addressable_shards}
    return [sum(s.data.nbytes for s in shards.values() if s.device.id == i) for i in range(4)]


class MLP(nn.Module):
    def __init__(self, width=4, units=8):
        self.up, self.down = (
            nn.Linear(width, units, bias=False),
            nn.Linear(units, width, bias=False),
        )

    def forward(self, x):
        return self.down(F.relu(self.up(x)))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.parametrize(
    ("up", "down", "batch"),
    [(jax.P("x"), jax.P(None, "x"), jax.P()), (jax.P(), jax.P(), jax.P("x"))],
    ids=["tensor parallel", "data parallel"],
)
def test_sharded_parameters_stay_sharded(up, down, batch, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    with F.lazy():
        module = MLP()
    shardings = {
        "up.weight": jax.NamedSharding(mesh, up),
        "down.weight": jax.NamedSharding(mesh, down),
    }
    module.load_state_dict(STATE, shardings=shardings)
    model = module.compile(ROWS)
    held = bytes_on_each_device(*model.model._runner().arrays.values())
    assert held == [(UP.nbytes + DOWN.nbytes) // (4 if up else 1)] * 4
    for size in (8, 12):
        x = jax.device_put(ramp(size, 4), jax.NamedSharding(mesh, batch))
        y = model(x)
        assert_same(y, plain_mlp(ramp(size, 4)))
        assert y.sharding.mesh == mesh
    assert model(jax.device_put(ramp(8, 4), x.sharding)).sharding.is_equivalent_to(x.sharding, 2)
    assert_same(model(Tensor(ramp(13, 4))), plain_mlp(ramp(13, 4)))
    assert "partitioned" in model.explain() and "rows <= 16" in model.explain()


def split(*spec):
    return jax.NamedSharding(
        jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4]), jax.P(*spec)
    )


def test_a_checkpoint_loads_into_a_sharding_which_later_loads_keep(tmp_path):
    safetensors.numpy.save_file(
        {k: x.astype("f2", order="C") for k, x in STATE.items()}, tmp_path / "w.safetensors"
    )
    with F.lazy():
        module = MLP()
    weights = load_weights(tmp_path / "w.safetensors")
    module.load_state_dict(weights, shardings={"up.*": split("x"), "*": split(None, "x")})
    for state in (weights, STATE):
        module.load_state_dict(state)
        assert [x.sharding.spec for x in jax.tree.leaves(module)] == [jax.P("x"), jax.P(None, "x")]
    module.compile(ROWS).save(tmp_path / "model")
    assert_same(maxjax.load(tmp_path / "model")(ramp(3, 4)), plain_mlp(ramp(3, 4)))


def test_a_sharded_buffer_is_updated_and_checks_still_raise():
    table = Tensor(jax.device_put(ramp(8, 4), split(None, "x")))

    def append(cache, index):
        cache[index] = table[index]

    model = maxjax.compile(append, ROWS.as_buffer(), TensorType("int64", [], CPU()))
    cache = Tensor(jax.device_put(np.zeros((2, 4), "f4"), split(None, "x")))
    model(cache, 1)
    with pytest.raises(IndexError, match="index 2 is out of range"):
        model(cache, 2)
    assert cache.tolist() == [[0] * 4, ramp(8, 4)[1].tolist()]
    assert jax.tree.leaves(cache)[0].sharding.is_equivalent_to(split(None, "x"), 2)


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        (lambda: {"op.weight": split()}, "'op.weight', which matches no parameter"),
        (lambda: {"*": jax.P("x")}, "must map names or patterns to JAX's shardings"),
        (lambda: {"*": split("x")}, r"'up.weight' of shape \[6, 4\] does not divide"),
    ],
)
def test_bad_shardings_change_nothing(shardings, message):
    module = MLP(units=6)
    before = dict(module.parameters)
    with pytest.raises(MaxjaxError, match=message):
        module.load_state_dict({k: x.to_numpy() for k, x in before.items()}, shardings=shardings())
    assert all(x is before[name] for name, x in module.parameters)


@pytest.mark.exhaustive
def test_tensor_and_data_parallelism_on_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    example = Path(__file__).parents[2] / "examples" / "sharded_module.py"
    command = [
        sys.executable,
        example,
        "--devices",
        "2",
        "--coordinator",
        address,
        "--processes",
        "2",
    ]
    runs = [
        subprocess.Popen([*command, "--process", str(i)], stdout=subprocess.PIPE, text=True)
        for i in range(2)
    ]
    try:
        outputs = [run.communicate(timeout=200)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [0, 0]
    for output in outputs:
        assert "tensor parallel: a device holds 25% of the weights, and agrees with NumPy" in output
        assert "data parallel: a device holds 100% of the weights, and agrees with NumPy" in output
