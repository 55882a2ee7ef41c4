"""Runs graph layers on random weights."""

import numpy as np

from maxjax import DeviceRef, DType, Graph, InferenceSession, TensorType

CPU, F32 = DeviceRef.CPU(), DType.float32
DEVICES = [DeviceRef.CPU(i) for i in range(4)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def filled(layer):
    """Loads random weights, and returns them."""
    state = {
        name: normal(*weight.shape.static_dims, seed=seed)
        for seed, (name, weight) in enumerate(layer.raw_state_dict().items(), 1)
    }
    layer.load_state_dict(state)
    return state


def load(forward, state, *arrays):
    graph = Graph("test", forward, [TensorType(x.dtype, x.shape, CPU) for x in arrays])
    return InferenceSession().load(graph, weights_registry=state)


def run(forward, state, *arrays):
    return [result.to_numpy() for result in load(forward, state, *arrays)(*arrays)]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=False)
    assert np.shape(got) == np.shape(expected)
