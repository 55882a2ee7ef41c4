"""Pickles that users already hold. tests/data/README.md has the program that wrote them."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

from maxjax import BufferType, DeviceRef, Dim, DType, Tensor, TensorType, driver, errors, graph, nn
from maxjax.engine import InferenceSession, TensorSpec
from tests.support import assert_same

PICKLES = Path(__file__).parent / "data" / "pickles-1"
N = Dim("n")


@nn.module_dataclass
class Scaled(nn.Module):
    layer: nn.Linear
    factor: int

    def forward(self, x):
        return self.layer(x) * self.factor


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Scaled if module == "__main__" else super().find_class(module, name)


def load(name):
    with (PICKLES / f"{name}.pickle").open("rb") as file:
        return Unpickler(file).load()


def test_tensors_and_dtypes():
    tensors, dtypes = load("tensors"), load("dtypes")
    assert {"bool", "int64", "bfloat16", "float4_e2m1fn", "complex128"} <= set(tensors)
    for name, tensor in tensors.items():
        assert isinstance(tensor, Tensor)
        assert tensor.dtype is dtypes[name] is DType[name]
        assert_same(tensor, np.array([[1, 2, 4]]).astype(name), rtol=0, atol=0)
    scalar, empty = load("scalar_and_empty")
    assert_same(scalar + 1, np.array(2**60 + 2))
    assert_same(empty, np.zeros((0, 2), "f4"))


def test_a_buffer_takes_stores():
    buffer = load("buffer")
    assert isinstance(buffer, driver.Buffer)
    buffer[0] = 5
    assert_same(buffer.to_numpy(), np.array([5, 2], "i2"))


_VALUES = {
    "dims": [Dim(3), N, (2 * N + 1) // Dim("m")],
    "shape": graph.Shape([2, N, N + 1]),
    "tensor_type": TensorType(DType.bfloat16, [N, 3], DeviceRef.CPU()),
    "buffer_type": BufferType(DType.int64, [4, N], DeviceRef.GPU(1)),
    "tensor_spec": TensorSpec("input0", DType.float32, [None, 3]),
    "device_refs": [DeviceRef.CPU(), DeviceRef.GPU(1)],
    "device": driver.CPU(),
    "enums": [graph.DeviceKind.GPU, graph.FilterLayout.RSCF, graph.ConvInputLayout.NHWC],
}


@pytest.mark.parametrize("name", _VALUES)
def test_a_value_equals_a_new_one(name):
    got, want = load(name), _VALUES[name]
    assert (type(got), got, repr(got)) == (type(want), want, repr(want))


@pytest.mark.parametrize("name", ["dims", "device_refs", "shape"])
def test_a_value_finds_its_entry_in_a_dict(name):
    assert {tuple(_VALUES[name]): "found"}[tuple(load(name))] == "found"


def test_a_type_and_a_device_can_be_used():
    assert Tensor([1.0], device=load("device")).device == driver.CPU()
    doubled = graph.Graph("double", lambda x: x + x, [load("tensor_type")])
    assert list(doubled.output_types) == [_VALUES["tensor_type"]]


def test_finfo_and_an_error():
    limits, error = load("finfo"), load("error")
    assert (limits.bits, limits.max, limits.eps) == (16, 65504, 2**-10)
    assert (type(error), str(error)) == (errors.ShapeError, "too long.")


# Each weight counts up from 1. With an epsilon of 3, the norms divide [1, -1] by 2.
_CALLS = {
    "linear": ([1.0, 1.0], [4, 9]),
    "linear_without_bias": ([1.0, 1.0], [3, 7]),
    "embedding": (np.array([2, 0], "i4"), [[5, 6], [1, 2]]),
    "conv": ([[[[1.0, 1.0], [9.0, 9.0], [2.0, 0.0]]]], [[[[4], [3]]]]),
    "layer_norm": ([1.0, -1.0], [1.5, 1]),
    "group_norm": ([[1.0, -1.0]], [[1.5, 1]]),
    "rms_norm": ([1.0, -1.0], [0.5, -1]),
    "gemma_rms_norm": ([1.0, -1.0], [1, -1.5]),
    "rotary": ([[[[1.0, 2.0, 3.0, 4.0]]]], [[[[-2, 1, -4, 3]]]]),
    "transposed_rotary": ([[[[1.0, 2.0, 3.0, 4.0]]]], [[[[-3, -4, 1, 2]]]]),
    "tied": ([1.0, 1.0], [23, 50]),
    "own_module": ([1.0, 1.0], [40, 90]),
}


@pytest.mark.parametrize("name", _CALLS)
def test_a_module_runs_as_a_pytree(name):
    x, want = _CALLS[name]
    got = jax.jit(lambda module, x: module(x))(load(name), Tensor(x))
    assert_same(got, np.array(want, "f4"))


def test_modules_keep_their_names_and_ties():
    tied, modules = load("tied"), load("module_list")
    assert tied[0] is tied[1]
    assert isinstance(modules, nn.ModuleList)
    weights = {name: weight.tolist() for name, weight in modules.parameters}
    assert weights == {"0.weight": [[1, 2], [3, 4]], "0.bias": [1, 2]}
    assert_same(modules[0](Tensor([1.0, 1.0])), np.array([4, 9], "f4"))


def test_the_shards_of_a_weight_keep_their_strategy():
    first, second = load("shards")
    model = InferenceSession().load(
        graph.Graph("parts", lambda: [first, second]),
        weights_registry={"w": np.arange(8, dtype="f4").reshape(4, 2)},
    )
    assert [part.tolist() for part in model()] == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
