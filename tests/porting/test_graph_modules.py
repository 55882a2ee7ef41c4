import copy

import jax
import numpy as np
import pytest

from maxjax import DType, Graph, TensorType
from maxjax._graph.graph import frozen
from maxjax._ir.tracing import trace
from maxjax.graph import ShardingStrategy, Weight, nn, ops
from maxjax.graph.nn.layer import add_layer_hook, clear_hooks, recursive_named_layers
from maxjax.graph.quantization import QuantizationEncoding
from maxjax.graph.weights import WeightData
from tests.porting.layers import CPU, F32, assert_close, filled, normal, run

pytestmark = pytest.mark.bulk


class Block(nn.Module):
    def __init__(self, gain=None):
        self.linear = nn.Linear(3, 3, F32, CPU, has_bias=True)
        self.set_shared_weight("tied", gain or Weight("gain", F32, [], CPU))
        super().__init__()

    def __call__(self, x, others=()):
        return ops.tanh(self.linear(x)) * self.tied + sum(others)


class Stack(nn.Module):
    def __init__(self, count, by_subgraph=False):
        self.scale = Weight("gain", F32, [], CPU)
        self.layers = nn.LayerList([Block(self.scale) for _ in range(count)])
        self.by_subgraph = by_subgraph

    def __call__(self, x):
        first = x
        if self.by_subgraph:
            block = self.layers[0].build_subgraph("block", [x.type, [x.type]], "layers.0.")
        for i, layer in enumerate(self.layers):
            if self.by_subgraph:
                (x,) = ops.call(block, x, first, prefix=f"layers.{i}.")
            else:
                x = layer(x, [first])
        return x


@pytest.mark.parametrize("by_subgraph", [False, True])
def test_twelve_layers(by_subgraph):
    model, x = Stack(12, by_subgraph), normal(2, 3)
    state, y = filled(model), x
    for i in range(12):
        weight, bias = (state[f"layers.{i}.linear.{name}"] for name in ("weight", "bias"))
        y = np.tanh(y @ weight.T + bias) * state["gain"] + x
    assert_close(run(model, state, x)[0], y)


@pytest.mark.parametrize("by_subgraph", [False, True])
def test_ops_carry_their_module_path(by_subgraph):
    model = Stack(2, by_subgraph)
    model.state_dict()
    program = frozen(Graph("g", model, [TensorType(F32, [2, 3], CPU)])).program
    inputs = [np.zeros(x.value.shape, np.float32) for x in program.inputs]
    text = jax.jit(lambda *xs: trace(program, xs)).lower(*inputs).as_text(debug_info=True)
    assert "Stack.layers.0.linear/" in text and "Stack.layers.1.linear/" in text


def test_names():
    model = Stack(1)
    names = ["gain", "layers.0.linear.weight", "layers.0.linear.bias"]
    assert list(model.raw_state_dict()) == names and model.layers[0].linear.bias.name == "bias"
    with pytest.raises(ValueError, match="'gain' was not loaded"):
        model.state_dict(auto_initialize=False)
    assert not model.state_dict()[names[1]].to_numpy().any()
    assert [weight.name for weight in model.raw_state_dict().values()] == names
    assert list(copy.deepcopy(model).raw_state_dict()) == names
    paths = [path for path, _ in recursive_named_layers(model)]
    assert paths == ["", "layers", "layers.0", "layers.0.linear"]
    model.layers.extend([nn.RMSNorm(2, F32)])
    del model.layers[0], model.scale
    assert list(model.raw_state_dict()) == ["layers.0.weight"]
    assert repr(model) == "Stack(1 layers, 0 weights)"
    with pytest.raises(TypeError, match="abstract"):
        nn.Module()


def test_loading():
    layer, weight = nn.Linear(2, 3, F32, CPU, has_bias=True), normal(3, 2)
    with pytest.raises(ValueError, match=r"(?s)required weights: bias\n.*state_dict: bais\n"):
        layer.load_state_dict({"weight": weight, "bais": normal(3)}, weight_alignment=1)
    for bad in (normal(2), normal(3).astype(np.float16), [1.0, 2.0, 3.0]):
        with pytest.raises(ValueError, match="'bias'"):
            layer.load_state_dict({"weight": -weight, "bias": bad}, strict=False)
    assert layer.state_dict()["weight"] is weight and layer.weight.align == 1


def test_what_loading_changes():
    model = Stack(0)
    model.open = Weight("open", F32, ["n"], CPU)
    model.packed = Weight("packed", DType.uint8, [1, 32], CPU, "q4_0")
    packed = WeightData.from_numpy(np.zeros((1, 34), np.uint8), "")
    packed.quantization_encoding = QuantizationEncoding.Q8_0
    state = {"gain": WeightData.from_numpy(normal(1), ""), "open": normal(5), "packed": packed}
    model.load_state_dict(state, override_quantization_encoding=True)
    assert (model.packed.shape, model.packed.quantization_encoding.name) == ([1, 34], "q8_0")
    gain, opened = run(lambda: (model.scale, model.open), state)
    assert (gain.tolist(), opened.tolist()) == (normal(1)[0], normal(5).tolist())


def test_hooks():
    class Child(nn.Identity):
        def __call__(self, x):
            return super().__call__(x)

    add_layer_hook(lambda layer, args, kwargs, y: y + 1 if isinstance(layer, Child) else None)
    try:
        assert nn.Sequential([Child(), Child()])(0) == 2
    finally:
        clear_hooks()
    assert Child()(0) == 0


def test_each_branch_may_declare_a_weight():
    def w():
        return Weight("w", F32, [2], CPU)

    def forward(flag):
        return ops.cond(flag, [w().type], lambda: w() + 1, lambda: w() * 2)

    assert_close(run(forward, {"w": normal(2)}, np.array(False))[0], normal(2) * 2)
    with pytest.raises(ValueError, match="another weight 'w'"):
        run(lambda flag: [w() + 0, *forward(flag)], {}, np.array(False))


def test_a_weight_keeps_the_name_of_its_first_use():
    weight = Weight("old", F32, [2], CPU)

    def forward():
        doubled = weight * 2
        weight.name = "new"
        assert doubled and weight
        return doubled + weight

    assert_close(run(forward, {"old": normal(2)})[0], 3 * normal(2))


def test_a_subgraph_of_a_quantized_shard():
    layers = nn.LayerList([nn.Linear(64, 2, DType.uint8, CPU, False, "q8_0") for _ in range(2)])
    layers[0].sharding_strategy = ShardingStrategy.head_aware_columnwise(2, 2, 32)
    second = layers[0].shard([CPU, CPU])[1]
    values = np.random.default_rng(0).integers(-9, 9, (2, 2, 2, 32), np.int8)
    ones = np.ones((2, 2, 2, 1), np.float16).view(np.uint8)
    blocks = np.concatenate([ones, values.view(np.uint8)], -1).reshape(2, 2, 68)
    layers.load_state_dict({"0.weight": blocks[0], "1.weight": blocks[1]})

    def forward(x):
        return ops.call(second.build_subgraph("part", [x.type], "0."), x, prefix="1.")

    assert_close(run(forward, layers.state_dict(), normal(32))[0], values[1, :, 1] @ normal(32))
