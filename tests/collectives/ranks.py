"""Puts one array on each of some CPU devices, and checks what comes back from them."""

import jax
import numpy as np

from maxjax import DeviceRef, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F

IDS = (5, 0, 2)  # a subset, out of order


def cpus(ids=IDS):
    return [jax.devices("cpu")[i] for i in ids]


def draws(*shapes, dtype=np.float32):
    """Returns small whole numbers, whose sums are exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 10, shape).astype(dtype) for shape in shapes]


def arrays_on(values, ids=IDS):
    return [jax.device_put(x, device) for x, device in zip(values, cpus(ids), strict=True)]


def tensors_on(values, ids=IDS):
    return [Tensor(x).to(DeviceRef.CPU(i)) for x, i in zip(values, ids, strict=True)]


def types_on(values, ids=IDS):
    return [
        TensorType(x.dtype, x.shape, DeviceRef.CPU(i)) for x, i in zip(values, ids, strict=True)
    ]


def eagerly(call, values, ids):
    return call(tensors_on(values, ids))


def lazily(call, values, ids):
    with F.lazy():
        return call(tensors_on(values, ids))


def in_a_graph(call, values, ids):
    graph = Graph("test", lambda *inputs: call(inputs), types_on(values, ids))
    return InferenceSession().load(graph)(*values)


MODES = (eagerly, lazily, in_a_graph)


def assert_on(results, wants, ids=IDS):
    assert [result.device.id for result in results] == list(ids)
    for result, want in zip(results, wants, strict=True):
        got, want = np.asarray(result), np.asarray(want)
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


def assert_gives(call, values, wants, ids=IDS):
    for run in MODES:
        assert_on(run(call, values, ids), wants, ids)
