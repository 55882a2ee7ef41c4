"""What type checkers see in a user's file. Nothing here runs: `make lint` checks it with mypy.

Each `type: ignore` marks a call that must be flagged, since an unused one is an error.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import assert_type

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax import DeviceRef, DType, Graph, InferenceSession, Tensor, TensorType, nn
from maxjax import functional as F
from maxjax.driver import Buffer
from maxjax.engine import Model
from maxjax.graph import TensorValue


def results_follow_the_operands(array: Array, tensor: Tensor, host: np.ndarray) -> None:
    assert_type(F.relu(array), Array)
    assert_type(F.relu(tensor), Tensor)
    assert_type(F.relu(host), Tensor)
    assert_type(F.add(array, 1), Array)
    assert_type(F.add(tensor, 1), Tensor)
    assert_type(F.sub(1, array), Array)
    assert_type(F.sub(1, tensor), Tensor)
    assert_type(F.matmul(tensor, array), Array)
    assert_type(F.gather(tensor, array, axis=0), Array)
    assert_type(F.zeros_like(array), Array)


def lists(array: Array, tensor: Tensor) -> None:
    assert_type(F.concat([array, array]), Array)
    assert_type(F.stack((tensor, tensor), axis=1), Tensor)
    assert_type(F.split(array, [1, 2]), list[Array])
    assert_type(F.top_k(tensor, k=2), list[Tensor])
    assert_type(F.allreduce_sum([tensor, tensor]), list[Tensor])


def new_tensors() -> None:
    assert_type(F.zeros([2, 3], dtype=DType.int32), Tensor)
    assert_type(F.ones([]), Tensor)
    assert_type(F.uniform(()), Tensor)
    assert_type(F.arange(0, 4), Tensor)


def keywords(array: Array, tensor: Tensor) -> None:
    assert_type(F.sum(array, axis=None, keepdims=False), Array)
    assert_type(F.gelu(tensor, approximate="tanh"), Tensor)
    F.softmax(value=tensor, axis=0)


def mistakes(array: Array, tensor: Tensor) -> None:
    F.softmax(array, dim=0)  # type: ignore[call-overload]
    F.softmax(tensor, dim=0)  # type: ignore[call-overload]
    F.softmax(tensor, axis="last")  # type: ignore[call-overload]
    F.matmul(tensor)  # type: ignore[call-overload]
    F.no_such_op(tensor)  # type: ignore[attr-defined]


def classes(tensor: Tensor, graph: Graph) -> None:
    assert_type((2 * tensor @ tensor.T)[0].sum(), Tensor)
    assert_type(tensor.dtype, DType)
    assert_type(TensorType(DType.float32, ["n", 4], DeviceRef.CPU()).dtype, DType)
    assert_type(nn.Linear(2, 3).to(DeviceRef.CPU()), nn.Linear)
    model = assert_type(InferenceSession().load(graph), Model)
    assert_type(model.execute(tensor), list[Buffer])


def operands(array: Array, tensor: Tensor, host: np.ndarray, value: TensorValue) -> None:
    assert_type(tensor + array - host, Tensor)
    assert_type(-tensor / np.float32(2) < tensor.shape[0], Tensor)
    assert_type(1.5 * value**2 + tensor, TensorValue)
    assert_type(Tensor([[1, 2.5], (3, 4)]), Tensor)
    nn.Linear(2, 3)(array)
    tensor + None  # type: ignore[arg-type]


def dtypes(array: Array, tensor: Tensor) -> None:
    assert_type(tensor.cast("int8").cast(np.float32).cast(array.dtype).cast(DType.bool), Tensor)
    assert_type(DType(jnp.bfloat16), DType)
    tensor.cast(32)  # type: ignore[arg-type]
