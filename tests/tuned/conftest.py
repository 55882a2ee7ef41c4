import jax
import numpy as np
import pytest

from maxjax.ops._tuned import _lowering

_QUICK = {"xla_backend_optimization_level": 0}  # compiling takes most of these tests' time


@pytest.fixture
def both(monkeypatch):
    """Runs a call through a tuned lowering, which it must reach, and through the plain one."""

    def run(call, arrays):
        traced = jax.jit(lambda *arrays: call(*arrays)).trace(*arrays)
        results = traced.lower().compile(_QUICK)(*arrays)
        return jax.tree.map(np.asarray, results), "platform_index" in str(traced.jaxpr)

    def run_both(call, *arrays, x64=False):
        with jax.enable_x64(x64):
            tuned, is_tuned = run(call, arrays)
            # The setting changes no result here, but JAX keeps apart the traces made under it.
            with monkeypatch.context() as patch, jax.default_matmul_precision("high"):
                patch.setattr(_lowering, "_are_ordinary", lambda *_: False)
                plain, is_still_tuned = run(call, arrays)
        assert is_tuned and not is_still_tuned
        return tuned, plain

    return run_both
