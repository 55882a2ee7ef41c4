"""Settings for every test and doctest."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import maxjax

jax.config.update("jax_num_cpu_devices", 8)
# Several test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.__version_info__ < (0, 11):
    # The suite compiles some 15,000 tiny programs, and the older code generator takes half as long.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, F=maxjax.functional)
    doctest_namespace.update(Tensor=maxjax.Tensor, DType=maxjax.DType, DeviceRef=maxjax.DeviceRef)


_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_executables():
    """Thousands of live executables would use up the process's memory maps."""
    if next(_tests_run) % 200 == 0:
        jax.clear_caches()
