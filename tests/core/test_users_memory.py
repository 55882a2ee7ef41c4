"""A copy from the user's memory is complete when the call returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, Tensor, nn
from maxjax import functional as F
from maxjax.driver import Buffer
from tests.support import compile_graph, tensor_type

SIZE = 2**20
VECTOR = tensor_type(DType.float32, [SIZE])


def aligned_ones():
    """JAX borrows memory that is aligned to 64 bytes, where it copies any other."""
    memory = np.ones(SIZE + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:SIZE]


def copied_in_place(source):
    buffer = Buffer.zeros([SIZE], DType.float32)
    buffer.inplace_copy_from(source)
    return buffer


def stored(source):
    x = Tensor.zeros([SIZE])
    x[...] = source
    return x


def loaded(source):
    layer = nn.Linear(SIZE, 1, bias=False)
    layer.load_state_dict({"weight": source[None]})
    return layer.weight


def as_a_weight(source):
    graph = Graph("weight", lambda: F.constant_external("w", VECTOR))
    return InferenceSession().load(graph, weights_registry={"w": source})()[0]


COPIES = {
    "Tensor": Tensor,
    "from_numpy": Buffer.from_numpy,
    "from_dlpack with copy": lambda source: Buffer.from_dlpack(source, copy=True),
    "Tensor of a borrowed one": lambda source: Tensor(Tensor.from_dlpack(source)),
    "copy of a borrowed buffer": lambda source: Buffer.from_dlpack(source).copy(),
    "inplace_copy_from": copied_in_place,
    "store": stored,
    "store of a borrowed tensor": lambda source: stored(Tensor.from_dlpack(source)),
    "operand": F.relu,
    "model input": lambda source: compile_graph(F.relu, VECTOR)(source)[0],
    "state dict": loaded,
    "weight": as_a_weight,
}


@pytest.mark.parametrize("name", COPIES)
def test_the_source_may_be_refilled_at_once(name):
    for _ in range(4):
        source = aligned_ones()
        copy = COPIES[name](source)
        source[-1000:] = 7
        assert copy.to_numpy().max() == 1


def test_from_dlpack_takes_bfloat16_from_any_producer():
    array = jnp.array([1, 2], jnp.bfloat16)

    class Producer:
        def __dlpack__(self, **options):
            return array.__dlpack__(**options)

        def __dlpack_device__(self):
            return array.__dlpack_device__()

    x = Tensor.from_dlpack(Producer())
    assert (x.dtype, x.tolist()) == (DType.bfloat16, [1, 2])


@pytest.mark.torch
def test_from_dlpack_takes_a_pinned_torch_tensor(monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)
    x = Tensor.from_dlpack(torch.ones(2))
    assert x.device.is_host and x.tolist() == [1, 1]


@pytest.mark.torch
def test_from_dlpack_takes_a_torch_tensor_that_requires_a_gradient():
    import torch

    on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    x = torch.ones(2, 3, requires_grad=True, device="cuda" if on_gpu else "cpu")
    assert Tensor.from_dlpack(x.T).tolist() == [[1, 1]] * 3
