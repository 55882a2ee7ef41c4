import jax
import numpy as np
import pytest

from maxjax import BufferType, DeviceRef, DType, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax.errors import OutOfRangeError
from maxjax.graph import ops
from tests.support import compile_graph, tensor_type

ONE = np.ones(1, np.float32)


def test_a_store_after_a_failed_check_on_another_device_writes_nothing():
    def forward(buffer, value, table, index):
        doubled = value * 2
        picked = F.gather(table, index, 0)
        F.buffer_store(buffer, doubled)
        return picked

    cpu, other = DeviceRef.CPU(), DeviceRef.CPU(1)
    types = [BufferType(DType.float32, [1], other), TensorType(DType.float32, [1], other)]
    types += [TensorType(DType.float32, [1], cpu), TensorType(DType.int64, [1], cpu)]
    buffer = Tensor.zeros([1], device=other)
    with pytest.raises(OutOfRangeError):
        compile_graph(forward, *types)(buffer, ONE, ONE, np.array([5]))
    assert buffer.tolist() == [0]


def test_a_store_after_output_is_made():
    type, buffer = tensor_type(DType.float32, [1]), Tensor.zeros([1])
    with Graph("late", input_types=[type.as_buffer(), type]) as graph:
        graph.output(graph.inputs[1])
        F.buffer_store(*graph.inputs)
    InferenceSession().load(graph)(buffer, ONE)
    assert buffer.tolist() == [1]


@pytest.mark.parametrize("value", [2**40 + 1, 1e300, 1e300 + 2j])
def test_print_shows_64_bits_while_its_input_is_being_computed(value, capfd):
    def forward(x):
        ops.print(x, "v")
        return x

    array = np.array([value])
    model, big = compile_graph(forward, tensor_type(array.dtype, [1])), Tensor.ones([700, 700])
    for _ in range(3):
        model(Tensor(array) + F.cast((big @ big)[0, 0] * 0, array.dtype))[0].tolist()
    jax.effects_barrier()
    assert capfd.readouterr().out.splitlines() == [f"v = {array}"] * 3
