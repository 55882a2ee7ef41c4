from importlib import metadata

import jax
import pytest

_COMPILER = {"jax-cuda13-plugin", "nvidia-cuda-nvcc"}


@pytest.fixture(autouse=True, scope="package")
def _the_compiler():
    if not all(any(metadata.distributions(name=name)) for name in _COMPILER):
        pytest.skip("needs the extra dry-run: see `make test-gpu-compile`")
    # JAX can write such a program to its cache, but only a card could load it again.
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
