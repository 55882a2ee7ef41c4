"""Graphs that span devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import BufferType, DeviceRef, Dim, DType, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax.collectives import Signals
from maxjax.graph import Weight, ops
from tests.collectives.ranks import IDS, assert_on, cpus, draws, tensors_on, types_on

pytestmark = pytest.mark.bulk

DEVICES = [DeviceRef.CPU(i) for i in IDS]


def vectors(*sizes):
    return [TensorType(DType.float32, [n], d) for n, d in zip(sizes, DEVICES, strict=True)]


def load(call, types, **options):
    return InferenceSession().load(Graph("test", lambda *inputs: call(inputs), types), **options)


def test_a_graph_as_written_for_max():
    signals, values = Signals(DEVICES), draws(4, 4, 4)
    with Graph("test", input_types=[*types_on(values), *signals.input_types()]) as graph:
        buffers = [value.buffer for value in graph.inputs[3:]]
        sums = ops.allreduce.sum([value.tensor for value in graph.inputs[:3]], buffers)
        parts = ops.reducescatter.sum(sums, buffers)
        graph.output(*ops.allgather(parts, buffers))
    model = InferenceSession(devices=DEVICES).load(graph)
    assert_on(model.execute(*tensors_on(values), *signals.buffers()), [3 * sum(values)] * 3)
    assert [device.id for device in model.output_devices] == list(IDS)


def test_each_device_runs_its_own_work_on_its_own_weights():
    x, *weights = draws((2, 4), (4, 3), (4, 3), (4, 3))

    def layer(inputs):
        copies = F.distributed_broadcast(inputs[0], DEVICES)
        parts = [F.relu(x @ Weight(f"w{x.device.id}", "float32", [4, 3], x.device)) for x in copies]
        return [total + i for i, total in enumerate(F.allreduce_sum(parts))]

    registry = {f"w{i}": weight for i, weight in zip(IDS, weights, strict=True)}
    model = load(layer, types_on([x], [0]), weights_registry=registry)
    (x_on_0,) = tensors_on([x], [0])
    model(x_on_0)  # which makes the zeros that stand in for `x` on the other devices
    with jax.transfer_guard("disallow"):
        results = model(x_on_0)
    total = sum(np.maximum(x @ weight, 0) for weight in weights)
    assert_on(results, [total + i for i in range(3)])
    assert "1 XLA program" in model.explain()


def test_a_pipeline_of_transfers():
    def pipeline(inputs):
        stages = [inputs[0]]
        for device in DEVICES:
            stages.append(F.transfer_to(stages[-1], device) * 2 + F.ones([], device=device))
        return stages[1:]

    (x,) = draws(3)
    assert_on(load(pipeline, types_on([x], [7]))(x), [2 * x + 1, 4 * x + 3, 8 * x + 7])


@pytest.mark.parametrize("count", [1, 3])
def test_stores_on_each_device_before_and_after_a_collective(count):
    def step(buffers):
        for buffer in buffers:
            ops.buffer_store(buffer, ops.buffer_load(buffer) + 1)
        sums = F.allreduce_sum([ops.buffer_load(buffer) for buffer in buffers])
        for buffer, total in zip(buffers, sums, strict=True):
            ops.buffer_store(buffer, total * 2)
        return sums

    values, ids = draws(*[2] * count), IDS[:count]
    model = load(step, [BufferType(DType.float32, [2], device) for device in DEVICES[:count]])
    buffers = tensors_on(values, ids)
    first, second = model(*buffers), model(*buffers)
    total = sum(values) + count
    assert_on(first, [total] * count, ids)
    assert_on(second, [count * (2 * total + 1)] * count, ids)
    assert_on(buffers, [2 * count * (2 * total + 1)] * count, ids)


def test_an_output_shares_no_memory_with_an_input_or_another_output():
    (x,) = tensors_on([np.ones(2, np.float32)], [0])
    model = load(lambda xs: F.distributed_broadcast(xs[0], cpus([0, 1])) * 2, [x.type])
    outputs = model(x)
    for i, output in enumerate(outputs):
        output[0] = i + 2
    assert [y.tolist() for y in (x, *outputs)] == [[i, 1] for i in range(1, 6)]


def test_named_dims():
    def gather_and_scatter(inputs):
        wholes = F.allgather(inputs)
        assert list(wholes[0].shape) == [Dim("a") + Dim("b") + 2]
        return [part + F.zeros_like(part) for part in F.reduce_scatter(wholes)]

    model = load(gather_and_scatter, vectors("a", "b", 2))
    for a, b in [(2, 2), (5, 0)]:
        values = draws(a, b, 2)
        assert_on(model(*values), np.array_split(3 * np.concatenate(values), 3))


def test_a_gather_of_sizes_that_depend_on_data():
    def positions(inputs):
        return F.allgather([F.nonzero(x, f"n{i}") for i, x in enumerate(inputs)])

    values = [np.array(row, np.float32) for row in ([0, 1, 1], [0, 0, 0], [1, 0, 0])]
    assert_on(load(positions, vectors(3, 3, 3))(*values), [np.array([[1], [2], [0]])] * 3)


def test_different_names_are_different_shapes():
    with pytest.raises(ValueError, match=r"(?s)\[a\] and inputs\[1\] is \[b\].*F.rebind"):
        load(F.allreduce_sum, vectors("a", "b", "a"))


def test_inputs_and_constants_without_a_device_go_where_they_are_declared():
    constant = Tensor([1, 2]).to(DeviceRef.CPU(7))
    model = load(lambda xs: F.allreduce_sum([*xs, constant]), vectors(2, 2, 2))
    results = model(jnp.ones(2), np.ones(2, np.float32), jnp.ones(2))
    assert_on(results, [np.array([4, 5], np.float32)] * 4, [*IDS, 7])


def test_an_input_on_the_wrong_device_is_refused():
    with pytest.raises(ValueError, match="input 1 must be on cpu:0, but is on cpu:1"):
        load(F.allreduce_sum, vectors(2, 2, 2))(*tensors_on(draws(2, 2, 2), [5, 1, 2]))


def test_an_absent_device_is_refused_at_load():
    types = [TensorType(DType.float32, [2], DeviceRef.CPU(i)) for i in (0, 99)]
    with pytest.raises(ValueError, match="no device cpu:99"):
        load(F.allreduce_sum, types)
