"""maxjax within ordinary JAX programs: wrappers of arrays, meshes, keys and exports."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from maxjax import DeviceRef, DType, Tensor, nn
from maxjax import functional as F
from tests.ops import samples
from tests.support import compile_graph, tensor_type


class Parameter:
    """Like Flax's: no shape or dtype of its own."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value


def split_by_rows(x):
    return jax.device_put(x, NamedSharding(Mesh(np.array(jax.devices("cpu")[:4]), ("d",)), P("d")))


SAMPLES = samples.ELEMENTWISE | samples.ALONG_AXES | samples.MOVING | samples.LINEAR


@pytest.mark.exhaustive
def test_every_op_takes_an_object_with_jax_array():
    refused = {}
    for name, (call, *operands) in SAMPLES.items():
        arrays = [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in operands]
        want = jax.eval_shape(lambda *xs, call=call: call(*xs), *arrays)
        try:
            got = jax.eval_shape(lambda *xs, call=call: call(*map(Parameter, xs)), *arrays)
        except (TypeError, AttributeError) as error:
            if "'Parameter'" not in str(error):  # else the sample itself used it as an array
                refused[name] = error
        else:
            assert got == want, name
    assert refused == {}


def test_an_object_with_jax_array_is_data_everywhere():
    w = Parameter(jnp.array([[2.0]]))
    layer, x = nn.Linear(1, 1, bias=False), Tensor([[0.0]])
    layer.load_state_dict({"weight": w})
    x[...] = w
    model = compile_graph(F.relu, tensor_type(DType.float32, [1, 1]))
    assert layer(w).tolist() == [[4]]
    assert x.tolist() == Tensor(w).tolist() == model(w)[0].tolist() == [[2]]


def test_a_module_can_split_the_key_that_it_is_given():
    class Noise(nn.Module):
        def forward(self, x, key):
            return F.uniform_like(x, key=jax.random.split(key)[1])

    key = jax.random.key(0)
    want = F.uniform_like(jnp.ones(2), key=jax.random.split(key)[1])
    assert Noise()(jnp.ones(2), key).tolist() == want.tolist()


@pytest.mark.parametrize("history", ["loaded", "moved", "unpickled"])
def test_a_module_takes_a_sharded_batch(history):
    with jax.default_device(jax.devices("cpu")[0]):
        layer = nn.Linear(2, 2, bias=False)
        layer.load_state_dict({"weight": np.ones((2, 2), np.float32)})
        if history == "moved":
            layer.to(DeviceRef.CPU(1)).to(DeviceRef.CPU())
        if history == "unpickled":
            layer = pickle.loads(pickle.dumps(layer))
        batch = split_by_rows(np.ones((4, 2), np.float32))
        assert jax.jit(lambda layer, x: layer(x))(layer, batch).tolist() == [[2, 2]] * 4
        assert layer(batch).tolist() == [[2, 2]] * 4


def test_while_loop_on_a_sharded_tensor():
    with jax.default_device(jax.devices("cpu")[0]):
        start = [Tensor(np.array(0)), Tensor(split_by_rows(np.ones(4, np.float32)))]
        _, x = F.while_loop(start, lambda i, x: i < 3, lambda i, x: [i + 1, 2 * x])
    assert x.tolist() == [8] * 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_work_on_one_device_runs_under_set_mesh(axis_type):
    model = compile_graph(lambda x: x + 1, tensor_type(DType.float32, [2]))
    x = Tensor([1, 2], device=DeviceRef.CPU())
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("d",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        x[0] = 5.0
        assert (x * 2).tolist() == [10, 4]
        assert model(np.ones(2, np.float32))[0].tolist() == [2, 2]


def test_jnp_reshape_takes_a_tensor():
    assert jnp.reshape(Tensor([[1, 2], [3, 4]]), (4,)).tolist() == [1, 2, 3, 4]


def test_a_layer_exports_with_a_symbolic_batch():
    layer = nn.Linear(4, 2, bias=False)
    layer.load_state_dict({"weight": np.ones((2, 4), np.float32)})
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: layer(x)))(spec)
    assert exported.call(jnp.ones((3, 4))).tolist() == [[4, 4]] * 3


@pytest.mark.parametrize("leaf", [(), 1.5, "name"])
def test_a_module_shaped_tree_pickles_whatever_its_leaves_are(leaf):
    tree = jax.tree.map(lambda _: leaf, nn.Linear(2, 2))
    assert jax.tree.flatten(pickle.loads(pickle.dumps(tree))) == jax.tree.flatten(tree)


@pytest.mark.exhaustive
def test_the_first_import_may_happen_under_jit():
    script = """
import jax

@jax.jit
def f(x):
    from maxjax import functional as F
    return F.relu(x)

f.trace(1.0)
from maxjax import DType, Tensor
assert Tensor([2**40], dtype=DType.int64).tolist() == [2**40]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
