"""Starts JAX's backends, and tells one that has failed from one that has no hardware."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import jax

from maxjax.errors import DeviceError

_DEVICE_FILES = Path("/dev")
_NO_CARD = re.compile("CUDA_ERROR_NO_DEVICE|No visible GPU devices")
_ADVICE = "To run on the CPU all the same, set JAX_PLATFORMS=cpu."


def check_backends() -> None:
    """Raises, at every call, if a backend that should run does not."""
    if failure := _failure():
        raise DeviceError(failure)


@functools.cache
def _failure() -> str | None:
    """Returns why a backend cannot start, if one cannot.

    The answer is kept, since JAX raises only once and from then on has the CPU alone.
    """
    asked = jax.config.values["jax_platforms"]
    try:
        with _quiet_without_a_card():
            platform = jax.default_backend()
    except RuntimeError as error:
        if not asked and _NO_CARD.search(str(error)) and not _has_card():
            return None
        return f"JAX cannot start: {error}"
    except AssertionError:  # JAX passed over all that was asked for, for want of a card
        return f"JAX finds no device for JAX_PLATFORMS={asked}.\n{_ADVICE}"
    # The plugin checks the driver and CUDA's libraries as it loads, and JAX only logs a failure.
    if platform == "cpu" and not asked and _has_card() and _has_cuda_plugin():
        return (
            "this machine has an NVIDIA GPU and JAX's CUDA plugin, but the plugin did not start.\n"
            f"JAX has logged why. {_ADVICE}"
        )
    return None


@contextlib.contextmanager
def _quiet_without_a_card() -> Iterator[None]:
    """JAX logs a traceback for a CUDA plugin that cannot start, as none can without a card."""
    log = logging.getLogger("jax")
    level = log.level
    if _has_cuda_plugin() and not _has_card():
        log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def _has_card() -> bool:
    """Whether there is a card that is not hidden from this process, or denied to it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # the last is Slurm's
        return False
    return any(os.access(card, os.R_OK) for card in _DEVICE_FILES.glob("nvidia[0-9]*"))


def _has_cuda_plugin() -> bool:
    return any("cuda" in plugin.value for plugin in metadata.entry_points(group="jax_plugins"))
