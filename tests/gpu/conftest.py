import jax
import pytest


@pytest.fixture
def gpu_forms(monkeypatch):
    """Has a CPU run the lowerings for a GPU, one of which the test must reach."""
    if jax.default_backend() == "gpu":
        yield
        return
    reached = []

    def as_for_cuda(*arrays, default, **by_platform):
        reached.append("cuda" in by_platform)
        return by_platform.get("cuda", default)(*arrays)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_for_cuda)
    monkeypatch.setenv("MAXJAX_KERNELS", "off")
    # The setting changes no result, but JAX keeps apart the traces made under it.
    with jax.default_matmul_precision("float32"):
        yield
    assert any(reached)
