import jax
import pytest


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Has a CPU run the lowerings for a GPU. Its list says which choices had one."""
    if jax.default_backend() == "gpu":
        yield None
        return
    reached = []

    def as_for_cuda(*arrays, default, **by_platform):
        reached.append("cuda" in by_platform)
        return by_platform.get("cuda", default)(*arrays)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_for_cuda)
    monkeypatch.setenv("MAXJAX_KERNELS", "off")
    # The setting changes no result, but JAX keeps apart the traces made under it.
    with jax.default_matmul_precision("float32"):
        yield reached


@pytest.fixture
def gpu_forms(as_on_a_gpu):
    """Likewise, for a test that must reach such a lowering."""
    yield
    assert as_on_a_gpu is None or any(as_on_a_gpu)
