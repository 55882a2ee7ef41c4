import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DeviceRef, Tensor, nn
from maxjax import functional as F
from maxjax.driver import CPU, Device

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
