"""`shard_and_stack`, `distributed_scatter` and `parallel`."""

import jax
import numpy as np
import pytest

from maxjax import DeviceRef, DType, MaxjaxError, TensorType
from maxjax import functional as F
from maxjax.collectives import Signals, distributed_scatter, parallel, shard_and_stack
from maxjax.graph import Weight
from tests.collectives.ranks import MODES, assert_gives, assert_on, draws, tensors_on
from tests.collectives.test_graphs import DEVICES, load
from tests.collectives.test_mapped import MAPS, VALUES

pytestmark = pytest.mark.bulk


@pytest.mark.parametrize("run", MODES)
def test_shard_and_stack_may_repeat_a_device(run):
    values, ids = draws((2, 6), (2, 6)), (2, 1, 2)
    results = run(lambda xs: shard_and_stack(xs, map(DeviceRef.CPU, ids), -1), values, (0, 0))
    assert_on(results, np.split(np.stack(values), 3, -1), ids)


def test_shard_and_stack_takes_weights_and_named_sizes():
    x, w = draws((6,), (3,))

    def call(inputs):
        weight = Weight("w", DType.float32, [3], DeviceRef.CPU())
        return [*shard_and_stack(inputs, DEVICES), *shard_and_stack([weight], DEVICES)]

    types = [TensorType(DType.float32, ["n"], DeviceRef.CPU())]
    results = load(call, types, weights_registry={"w": w})(x)
    assert_on(results[:3], np.split(x[None], 3, 1))
    assert_on(results[3:], np.split(w[None], 3, 1))


@pytest.mark.parametrize("run", MODES)
def test_a_chunk_goes_to_a_group_of_devices(run):
    values, buffers = draws(2, 3), Signals(DEVICES).buffers()
    results = run(lambda xs: distributed_scatter(xs, buffers), values, (1, 1))
    assert_on(results, [values[0], values[0], values[1]])


def test_parallel():
    values = draws(2, 3, 4)
    assert_gives(lambda xs: parallel(xs, lambda x: [x * 2]), values, [x * 2 for x in values])


def test_gradients():
    def loss(x):
        stacks, chunks = shard_and_stack([x, x], DEVICES), distributed_scatter([x, 2 * x], DEVICES)
        parts = [stack.sum() + chunk.sum() for stack, chunk in zip(stacks, chunks, strict=True)]
        return F.allreduce_sum(parallel(parts, F.negate))[0]

    assert jax.grad(loss)(np.ones(3, np.float32)).tolist() == [-6] * 3


@pytest.mark.parametrize("name", ["shard_map", "pmap", "vmap"])
def test_on_a_mapped_axis(name):
    def both(x):
        stacks = shard_and_stack([x, -x], axis=1, axis_name="d")
        return stacks + distributed_scatter([x, -x], axis_name="d", root=1)

    stacks, chunks = MAPS[name](both)(VALUES)
    own = [np.split(x, 4, 1)[rank] for rank, x in enumerate(VALUES)]
    np.testing.assert_array_equal(stacks, [[x, -x] for x in own])
    np.testing.assert_array_equal(chunks, [VALUES[1]] * 2 + [-VALUES[1]] * 2)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda x, y: shard_and_stack([], DEVICES), "at least one tensor"),
        (lambda x, y: shard_and_stack([x], []), "at least one device"),
        (lambda x, y: shard_and_stack([x], DEVICES), "size 4, which does not divide among 3"),
        (lambda x, y: shard_and_stack([x], DEVICES, 1), "axis 1 is out of range"),
        (lambda x, y: shard_and_stack([x, x[:2]], DEVICES[:2]), "same shape"),
        (lambda x, y: shard_and_stack([x, x > 0], DEVICES[:2]), "same dtype"),
        (lambda x, y: distributed_scatter([x], DEVICES[:1]), "at least 2 devices"),
        (lambda x, y: distributed_scatter([x], DEVICES * 2), "must not repeat a device"),
        (lambda x, y: distributed_scatter([x, y], DEVICES), "must be on one device"),
        (lambda x, y: parallel([], F.relu), "at least one tensor"),
        (lambda x, y: parallel([x], lambda x: [x, x]), "exactly one tensor"),
        (lambda x, y: parallel([x], lambda x: None), "exactly one tensor, got NoneType"),
    ],
)
def test_mistakes_are_refused(call, match):
    with pytest.raises(MaxjaxError, match=match):
        call(*tensors_on(draws(4, 4), (0, 1)))
