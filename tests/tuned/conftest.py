import jax
import numpy as np
import pytest

from maxjax.ops._tuned import _lowering

# Only for the plain definition, which is the reference. The tuned one compiles as a user's does.
_CHEAPLY = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    _CHEAPLY["xla_cpu_use_fusion_emitters"] = False


@pytest.fixture
def both(monkeypatch):
    """Runs a call through a tuned lowering, which it must reach, and through the plain one."""

    def run(call, arrays, options=None):
        traced = jax.jit(lambda *arrays: call(*arrays)).trace(*arrays)
        results = traced.lower().compile(options)(*arrays)
        return jax.tree.map(np.asarray, results), "platforms=(('cpu',)" in str(traced.jaxpr)

    def run_both(call, *arrays, x64=False):
        with jax.enable_x64(x64):
            tuned, is_tuned = run(call, arrays)
            # The setting changes no result here, but JAX keeps apart the traces made under it.
            with monkeypatch.context() as patch, jax.default_matmul_precision("high"):
                patch.setattr(_lowering, "_are_ordinary", lambda *_: False)
                plain, is_still_tuned = run(call, arrays, _CHEAPLY)
        assert is_tuned and not is_still_tuned
        return tuned, plain

    return run_both
