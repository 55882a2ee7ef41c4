"""Python's collector of cycles rests while a program is built, and is left as it was found."""

import gc
import weakref

import jax
import numpy as np
import pytest

import maxjax
from maxjax import Graph, InferenceSession, TensorType, nn
from maxjax import functional as F

ROWS = TensorType("float32", ["n", 24])


@pytest.fixture(params=[True, False], ids=["on", "off"])
def is_on(request):
    gc.enable() if request.param else gc.disable()
    yield request.param
    gc.enable()


def test_recording_and_tracing_pause_it(is_on):
    seen = []

    def double(x):
        seen.append(gc.isenabled())
        return x * 2

    def listen(event, seconds, **_):
        seen.extend([gc.isenabled()] * event.endswith("/backend_compile_duration"))

    model = maxjax.compile(double, ROWS, buckets=False)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert (np.asarray(model(np.ones((3, 24), "f"))) == 2).all()
        model.warm_up(n=5)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert seen == [False] * 3
    assert gc.isenabled() == is_on


def test_an_error_leaves_it_as_it_was(is_on):
    with pytest.raises(ValueError, match="axis"):
        maxjax.compile(lambda x: F.sum(x, axis=7), ROWS)
    assert gc.isenabled() == is_on


def test_a_dropped_model_frees_its_weights_at_once():
    def weights():
        return sum(x.size >= 24 * 4099 for x in jax.live_arrays())

    before = weights()
    model = nn.Linear(24, 4099).compile(ROWS)
    model(np.ones((3, 24), "f"))
    assert weights() > before
    del model
    assert weights() == before


def test_a_loop_of_builds_does_not_keep_its_graphs():
    graphs = weakref.WeakSet()
    for _ in range(200):
        graphs.add(graph := Graph("g", F.relu, [ROWS]))
        InferenceSession().load(graph)
    assert len(graphs) < 40
