"""Settings for every test and doctest."""

import gc
import importlib.util
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax.ops._tuned.native import library

jax.config.update("jax_num_cpu_devices", 8)
# Several test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Another build of the kernels. An option would be read after tests/native has loaded the usual one.
if _folder := os.getenv("MAXJAX_TEST_KERNELS"):
    library._FOLDER = Path(_folder).resolve()

if importlib.util.find_spec("hypothesis"):  # `make test-gpu` does without
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=12,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")

# These cannot be imported without torch, so a marker inside them would come too late.
_TORCH_FILES = [
    "tests/examples/test_classify.py",
    "tests/examples/test_embeddings.py",
    "tests/examples/test_gpt2_tensor_parallel.py",
    "tests/examples/test_llama.py",
    "tests/examples/test_transcribe.py",
    "tests/models/*.py",
    "tests/porting/test_max_style_gpt2.py",
    "tests/test_benchmarks.py",
]
_HAS_TORCH = importlib.util.find_spec("torch") is not None

# An executable takes up to a dozen of a process's 65,530 memory maps.
_MOST_EXECUTABLES = 2500
_executables = 0


def pytest_addoption(parser):
    parser.addoption(
        "--bulk",
        action="store_true",
        help="run only the tests marked `bulk`, and compile them without optimizations",
    )


def pytest_configure(config):
    jax.monitoring.register_event_duration_secs_listener(_count_executable)
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / "build/jax-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if config.getoption("--bulk"):
        _compile_cheaply()


def _compile_cheaply():
    """XLA reads its flags once, so the tests that compile as a user's need another process."""
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.getenv("XLA_FLAGS", "")])
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_ignore_collect(collection_path, config):
    without_torch = not _HAS_TORCH or "not torch" in config.getoption("markexpr")
    return (without_torch and any(map(collection_path.match, _TORCH_FILES))) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("bulk")
        if any(map(item.path.match, _TORCH_FILES)):
            item.add_marker("torch")
        if item.get_closest_marker("torch") and not _HAS_TORCH:
            item.add_marker(pytest.mark.skip(reason="needs torch"))
    if config.getoption("--bulk"):
        items[:] = [item for item in items if item.get_closest_marker("bulk")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every module and test again
    gc.set_threshold(20_000)  # tracing makes many objects, and few cycles


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, F=maxjax.functional)
    doctest_namespace.update(Tensor=maxjax.Tensor, DType=maxjax.DType, DeviceRef=maxjax.DeviceRef)


def _count_executable(event, seconds, **_):
    global _executables
    _executables += event.endswith("/backend_compile_duration")


@pytest.fixture(autouse=True)
def _free_executables():
    global _executables
    if _executables > _MOST_EXECUTABLES:
        jax.clear_caches()
        _executables = 0
