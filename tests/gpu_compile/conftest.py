from importlib import metadata

import pytest

_COMPILER = {"jax-cuda13-plugin", "nvidia-cuda-nvcc"}


@pytest.fixture(autouse=True, scope="package")
def _the_compiler():
    if not all(any(metadata.distributions(name=name)) for name in _COMPILER):
        pytest.skip("needs the extra dry-run: see `make test-gpu-compile`")
