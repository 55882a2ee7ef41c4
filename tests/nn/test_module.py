import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DeviceRef, DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.driver import CPU, Device
from tests.support import compile_graph, tensor_type

pytestmark = pytest.mark.bulk


class Inner(nn.Module[[Tensor], Tensor]):
    def __init__(self):
        self.linear = nn.Linear(2, 2, bias=False)
        self.scale = Tensor(2)

    def forward(self, x):
        assert isinstance(x, Tensor)
        return self.linear(x) * self.scale


class Outer(nn.Module):
    def __init__(self):
        self.blocks = nn.ModuleList([Inner()])
        self.shift = Tensor([1, 2])
        self.norm = nn.RMSNorm(2)
        self.ignored = [Tensor(0)]
        self.ignored.append(nn.RMSNorm(2))


def names(pairs):
    return [name for name, _ in pairs]


def test_members_are_listed_in_order():
    module = Outer()
    assert names(module.local_parameters) == ["shift"]
    assert names(module.parameters) == [
        "shift",
        "blocks.0.scale",
        "blocks.0.linear.weight",
        "norm.weight",
    ]
    assert names(module.children) == ["blocks", "norm"]
    assert names(module.descendants) == ["blocks", "blocks.0", "blocks.0.linear", "norm"]


def test_a_module_needs_forward():
    with pytest.raises(NotImplementedError, match="Outer cannot be called"):
        Outer()(Tensor(1))


def test_a_call_returns_the_kind_that_it_was_given():
    module, x = Inner(), np.array([[1, 2]], np.float32)
    want = 2 * x @ module.linear.weight.to_numpy().T
    results = module(Tensor(x)), module(jnp.asarray(x)), jax.jit(module)(x)
    for result, kind in zip(results, (Tensor, jax.Array, jax.Array), strict=True):
        assert isinstance(result, kind)
        np.testing.assert_allclose(result, want, rtol=1e-5)


def test_map_copies_and_apply_replaces():
    module = Outer()
    doubled = module.map_parameters(lambda name, x: x * 2 if name == "shift" else x)
    doubled.norm.weight[0] = 5
    doubled.blocks.append(Inner())
    assert (doubled.shift.tolist(), module.shift.tolist()) == ([2, 4], [1, 2])
    assert (module.norm.weight.tolist(), len(module.blocks)) == ([1, 1], 1)
    module.apply_to_parameters(lambda name, x: np.array(len(name)))
    assert [x.item() for _, x in module.parameters] == [5, 14, 22, 11]


def test_a_failed_apply_changes_nothing():
    module = Outer()
    with pytest.raises(TypeError, match=r"'norm\.weight' must be an array, got NoneType"):
        module.apply_to_parameters(lambda name, x: None if name == "norm.weight" else -x)
    assert module.shift.tolist() == [1, 2]


def test_to_moves_in_place_and_keeps_ties_and_laziness():
    with F.lazy():
        module = Outer()
    module.norm.weight = module.shift
    assert module.device == CPU()
    assert module.to(DeviceRef.CPU(2)) is module
    assert module.norm.weight is module.shift
    assert not any(x.real for _, x in module.parameters)
    places = {x.device for _, x in (*module.parameters, *module.descendants)}
    assert places == {module.device} == {DeviceRef.CPU(2).to_device()}
    assert module.shift.tolist() == [1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_values_and_ties(clone):
    module = Outer().to(CPU())
    module.norm.weight = module.shift
    twin = clone(module)
    assert twin.blocks[0] is not module.blocks[0]
    assert twin.norm.weight is twin.shift
    assert [(n, x.tolist()) for n, x in twin.parameters] == [
        (n, x.tolist()) for n, x in module.parameters
    ]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_dataclasses(options):
    @nn.module_dataclass(**options)
    class Affine(nn.Module):
        device: Device
        weight: Tensor
        bias: Tensor | int = 0
        tags: list = dataclasses.field(default_factory=list, repr=False)

        def forward(self, x):
            return x * self.weight + self.bias

    module = Affine(CPU(), Tensor([1, 2]))
    assert repr(module).count("=") == repr(CPU()).count("=") + repr(module.weight).count("=") + 2
    assert "bias=Tensor" in repr(Affine(CPU(), module.weight, module.weight))
    module.load_state_dict({"weight": np.array([3, 4], np.float32)})
    assert jax.jit(module)(2.0).tolist() == [6, 8]
    assert jax.tree.map(jnp.negative, module)(2.0).tolist() == [-6, -8]


def test_reprs():
    with F.lazy():
        linear = nn.Linear(1, 3, bias=False)
        model = nn.Sequential(Inner(), nn.ModuleList([linear, nn.Embedding(5, dims=[2, 3])]))
    assert repr(linear) == "Linear(in_dim=Dim(1), out_dim=Dim(3), bias=False)"
    assert repr(nn.ModuleList()) == "ModuleList()"
    assert repr(model).splitlines() == [
        "Sequential(",
        "    Inner(linear=Linear(in_dim=Dim(2), out_dim=Dim(2), bias=False)),",
        "    ModuleList(",
        "        Linear(in_dim=Dim(1), out_dim=Dim(3), bias=False),",
        "        Embedding(vocab_size=Dim(5), dims=[Dim(2), Dim(3)])",
        "    )",
        ")",
    ]


def test_to_casts_floats():
    model = nn.Sequential(nn.Linear(32, 2), nn.Linear(32, 2), nn.Embedding(3, dim=32))
    model[1].weight = model[0].weight
    model[0].register_buffer("steps", Tensor([1], dtype=DType.int32))
    nn.quantize(model[2], "q8_0")
    want = model[0].weight.to_numpy().astype(jnp.bfloat16)
    assert model.to(DType.bfloat16) is model and model[1].weight is model[0].weight
    np.testing.assert_array_equal(model[0].weight.to_numpy(), want, strict=True)
    assert (model[0].steps.dtype, model[2].weight.dtype) == (DType.int32, DType.uint8)
    assert model[2](np.array([0])).dtype == DType.bfloat16


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: layer.to(CPU(1), "float16"),
        lambda layer: layer.to(jnp.float16, CPU(1)),
        lambda layer: layer.to().to(dtype=DType.float16, device=CPU(1)),
    ],
)
def test_to_takes_a_device_and_a_dtype_and_computes_nothing_lazy(move):
    with F.lazy():
        layer = nn.Linear(2, 2)
    weight = move(layer).weight
    assert (weight.real, weight.dtype, weight.device) == (False, DType.float16, CPU(1))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["int8"], "must be a float dtype"),
        (["float16", "float32"], "only one dtype"),
        (["cpu"], r"Use CPU\(\)"),
        (["float16"], "'bias' holds 100000, which is infinite"),
    ],
)
def test_to_refuses_and_changes_nothing(args, message):
    layer = nn.Linear(2, 1)
    layer.bias = Tensor([1e5])
    with pytest.raises(MaxjaxError, match=message):
        layer.to(*args)
    assert layer.weight.dtype == DType.float32


def test_forward_sees_tensors_in_a_graph():
    class Assigns(nn.Module):
        def forward(self, x, seen):
            y = x * 2
            y[0] = x.ndim
            seen["kind"] = type(x)
            return y

    seen = {}
    model = compile_graph(lambda x: Assigns()(x, seen), tensor_type("float32", ["n"]))
    assert model(np.ones(3, np.float32))[0].to_numpy().tolist() == [1, 2, 2]
    assert seen == {"kind": Tensor}
