"""A backend that fails is an error. One that has no hardware is not."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from maxjax._types import device_backends
from maxjax.errors import DeviceError

pytestmark = pytest.mark.bulk


def python(program):
    environment = os.environ | {"JAX_PLATFORMS": ""}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_a_failure_to_start_is_raised_every_time():
    result = python("""
import pytest, maxjax
from jax.extend.backend import register_backend_factory
from maxjax.collectives.__main__ import main

def burn():
    raise RuntimeError("smoke")

register_backend_factory("card", burn, priority=900, fail_quietly=False)
for use in (lambda: maxjax.Tensor([1]), maxjax.driver.accelerator_count, maxjax.driver.CPU):
    with pytest.raises(maxjax.errors.DeviceError, match="smoke"):
        use()
raise SystemExit(main(["all_reduce", "-e", "1K"]))
""")
    assert (result.returncode, result.stdout, "smoke" in result.stderr) == (2, "", True)


@pytest.mark.exhaustive
def test_processes_exchange_messages_without_a_cpu_backend():
    result = python("""
import jax, pytest, maxjax
from jax.extend.backend import register_backend_factory
from jaxlib.xla_client import make_cpu_client
from maxjax.collectives._ranks import from_every_process

register_backend_factory("card", make_cpu_client)
jax.config.update("jax_platforms", "card")
assert from_every_process([1, "a"]) == [[1, "a"]]
with pytest.raises(ValueError, match="Add cpu to JAX_PLATFORMS"):
    maxjax.driver.CPU()
""")
    assert result.returncode == 0, result.stderr


NO_DEVICE = RuntimeError("cuInit(0) failed: CUDA_ERROR_NO_DEVICE")


@pytest.mark.parametrize(
    ("machine", "asked", "outcome", "error"),
    [
        ("card plugin", "", "gpu", None),
        ("card plugin", "", "cpu", "the plugin did not start"),
        ("card plugin", "cpu", "cpu", None),
        ("card plugin hidden", "", "cpu", None),
        ("card", "", "cpu", None),
        ("plugin", "", "cpu", None),
        ("plugin", "", NO_DEVICE, None),
        ("card plugin", "", NO_DEVICE, "CUDA_ERROR_NO_DEVICE"),
        ("plugin", "cuda", NO_DEVICE, "CUDA_ERROR_NO_DEVICE"),
        ("plugin", "cuda", AssertionError(), "no device for JAX_PLATFORMS=cuda"),
    ],
)
def test_what_counts_as_a_failure(monkeypatch, tmp_path, machine, asked, outcome, error):
    (tmp_path / ("nvidia3" if "card" in machine else "nvidiactl")).touch()
    plugins = [SimpleNamespace(value="jax_plugins.xla_cuda12")] * ("plugin" in machine)
    jax = mock.Mock(**{"default_backend.side_effect": [outcome]})
    jax.config.values = {"jax_platforms": asked}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if "hidden" in machine else "0")
    with mock.patch.multiple(
        device_backends,
        jax=jax,
        metadata=SimpleNamespace(entry_points=lambda group: plugins),
        _DEVICE_FILES=tmp_path,
        _failure=device_backends._failure.__wrapped__,  # past the cache
    ):
        if error is None:
            device_backends.check_backends()
        else:
            with pytest.raises(DeviceError, match=error):
                device_backends.check_backends()


@pytest.mark.parametrize("has_card", [False, True])
def test_the_plugins_log_is_shown_only_beside_a_card(monkeypatch, caplog, has_card):
    log = logging.getLogger("jax.plugin")
    monkeypatch.setattr(device_backends, "_has_cuda_plugin", lambda: True)
    monkeypatch.setattr(device_backends, "_has_card", lambda: has_card)
    monkeypatch.setattr(device_backends.jax, "default_backend", lambda: log.error("no driver"))
    device_backends._failure.__wrapped__()
    log.error("later")
    assert caplog.messages == ["no driver"] * has_card + ["later"]
