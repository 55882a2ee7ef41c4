"""What is saved loads again, and gives what it gave, whatever else the process holds."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import maxjax
from maxjax import DeviceRef, Graph, InferenceSession, TensorType, custom, nn
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.graph import Weight, ops
from tests.support import assert_same

pytestmark = pytest.mark.bulk

X = np.arange(4, dtype="f4")
FOUR = TensorType("float32", [4])
Pair = collections.namedtuple("Pair", "a b")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked:
    a: object
    b: object

    def __post_init__(self):
        assert self.a.shape


@jax.tree_util.register_pytree_node_class
class Unsorted(dict):
    def tree_flatten(self):
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


@pytest.fixture
def again(tmp_path):
    def through_a_file(compiled, **options):
        compiled.save(tmp_path / "model")
        return maxjax.load(tmp_path / "model", **options)

    return through_a_file


@pytest.mark.parametrize("is_held", [True, False])
def test_a_quantized_layer(again, is_held):
    layers = nn.Sequential(nn.Linear(32, 4, bias=False))
    weight = np.tile(np.arange(-8, 8, dtype="f4"), (4, 2))  # which Q4_0 holds exactly
    layers.load_state_dict({"0.weight": weight})
    nn.quantize(layers, "q4_0")
    compiled, x = layers.compile(TensorType("float32", [1, 32])), np.ones((1, 32), "f4")
    layers = layers if is_held else None
    assert_same(again(compiled)(x), x @ weight.T)


def test_each_file_has_a_function_as_it_is_then(again):
    settings = {}
    scaled = F.from_jax(lambda x: x * settings["scale"])
    for settings["scale"] in (2, 3):
        assert_same(again(maxjax.compile(scaled, FOUR))(X), X * settings["scale"])


@pytest.mark.parametrize("make", [Checked, lambda z, a: Unsorted(z=z, a=a)])
def test_results_in_a_class_of_the_user_s_come_as_a_list(again, make):
    first, second = again(maxjax.compile(lambda x: make(x + 1, x * 2), FOUR))(X)
    assert (first.tolist(), second.tolist()) == ([1, 2, 3, 4], [0, 2, 4, 6])


@pytest.mark.parametrize("kind", [Pair, Checked])
def test_inputs_may_still_come_in_the_user_s_class(again, kind):
    assert_same(again(maxjax.compile(lambda p: p.a - p.b, kind(FOUR, FOUR)))(kind(3 * X, X)), 2 * X)


def test_a_size_that_is_a_long_sum(again):
    types = [TensorType("float32", [f"length_of_part_{i}"]) for i in range(60)]
    assert_same(again(maxjax.compile(lambda *xs: F.concat(xs), *types))(*[X] * 60), np.tile(X, 60))


def test_a_kernel_that_relies_on_what_another_op_asks_of_a_size(tmp_path):
    @custom.register("round_trip_third", reference=lambda x: x[2:3])
    def third(x, out):
        out[...] = x[2:3]

    def both(x):
        one = TensorType("float32", [1], x.device)
        return F.top_k(x, 3)[0], ops.custom("round_trip_third", x.device, [x], [one])[0]

    graph = Graph("both", both, [TensorType("float32", ["n"], CPU())])
    InferenceSession().load(graph).save(tmp_path / "model")
    results = InferenceSession([CPU()]).load(tmp_path / "model")(X)
    assert [x.tolist() for x in results] == [[3, 2, 1], [2]]


def test_the_device_that_a_weight_starts_from_is_not_asked_for(again):
    there, held = DeviceRef.CPU(1), jax.device_put(X, jax.devices("cpu")[0])

    def scaled(x):
        return x * Weight("w", "float32", [4], DeviceRef.CPU()).to(there)

    graph = Graph("scaled", scaled, [TensorType("float32", [4], there)])
    loaded = again(InferenceSession().load(graph, weights_registry={"w": held}), devices=[CPU(2)])
    assert loaded.model.input_devices == [CPU(2)]
    assert_same(loaded(X)[0], X * X)


def test_the_same_devices_in_another_order_move_nothing(again):
    types = [TensorType("float32", [4], CPU(i)) for i in range(2)]
    compiled = maxjax.compile(lambda *xs: F.allreduce_sum(xs), *types)
    assert again(compiled, devices=[CPU(1), CPU()]).model.input_devices == [CPU(), CPU(1)]
