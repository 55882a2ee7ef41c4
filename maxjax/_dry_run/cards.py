"""Cards that XLA knows only from a description. It can compile for them, and run nothing."""

import contextlib
import functools
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

from maxjax._types.defaults import setting
from maxjax._types.device import DeviceRef, stand_ins
from maxjax._types.device_backends import check_backends
from maxjax.errors import ArgumentError, DeviceError

_KIB, _MIB = 2**10, 2**20
MOST_CARDS = 8  # of one machine
_ADVICE = 'Run: pip install "maxjax[dry-run]". That needs Linux, and no driver.'


class Card(NamedTuple):
    """`figures` have the names that XLA gives them."""

    name: str
    capability: str
    figures: Mapping[str, float]

    @property
    def memory(self) -> int:
        return int(self.figures["device_memory_size"])


_CARDS = {
    "h100": Card(  # the SXM card
        "NVIDIA H100 80GB HBM3",
        "major: 9 feature_extension: ACCELERATED_FEATURES",
        {
            "core_count": 132,
            "fpus_per_core": 128,
            "clock_rate_ghz": 1.98,
            "device_memory_size": 80_000 * _MIB,
            "memory_bandwidth": 3_350 * 10**9,
            "l2_cache_size": 50 * _MIB,
            "shared_memory_per_core": 228 * _KIB,
            "shared_memory_per_block": 48 * _KIB,
            "shared_memory_per_block_optin": 227 * _KIB,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
        },
    ),
}


class Machine(NamedTuple):
    """Some cards of one kind."""

    kind: str
    size: int

    @classmethod
    def named(cls, target: object) -> "Machine":
        match = isinstance(target, str) and re.fullmatch(r"(?:(\d{1,3})x)?(\w+)", target.lower())
        if not (match and match[2] in _CARDS and 0 < int(match[1] or 1) <= MOST_CARDS):
            raise ArgumentError(
                f"a target is {' or '.join(map(repr, _CARDS))}, or up to {MOST_CARDS} of them "
                f"as in '{MOST_CARDS}xh100', got {target!r}."
            )
        return cls(match[2], int(match[1] or 1))

    @property
    def card(self) -> Card:
        return _CARDS[self.kind]

    def devices(self) -> Sequence[jax.Device]:
        with _lock:
            return _described(self.kind)[: self.size]

    @contextlib.contextmanager
    def standing_in(self, places: Mapping[DeviceRef, int]) -> Iterator[None]:
        """Has this thread take some devices for the cards of these numbers."""
        cards = self.devices()
        all_cards = {DeviceRef.GPU(number): card for number, card in enumerate(cards)}
        # Pallas learns the kind of card from this, and JAX's caches keep its traces apart by it.
        kind = AbstractMesh((), (), abstract_device=AbstractDevice(self.card.name, None, "gpu"))
        with (
            setting(stand_ins, all_cards | {x: cards[number] for x, number in places.items()}),
            jax.sharding.use_abstract_mesh(kind),
            _storing_no_programs(),
        ):
            yield


_lock = threading.RLock()  # for the settings that are the whole process's


@contextlib.contextmanager
def _storing_no_programs() -> Iterator[None]:
    """JAX would write them to its persistent cache, and then fail to read them without a card."""
    name = "jax_persistent_cache_min_compile_time_secs"
    with _lock:
        before = jax.config.values[name]
        jax.config.update(name, float("inf"))
        try:
            yield
        finally:
            jax.config.update(name, before)


@functools.cache
def _described(kind: str) -> Sequence[jax.Device]:
    name, capability, figures = _CARDS[kind]
    listed = " ".join(f"{figure}: {value}" for figure, value in figures.items())
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        topology=f"1x1x{MOST_CARDS}",
        target_config=(
            f'platform_name: "CUDA" device_description_str: "{name}" '
            "dnn_version_info { major: 9 minor: 12 } "
            f"gpu_device_info {{ {listed} cuda_compute_capability {{ {capability} }} }}"
        ),
    )
    plugin = _installed_plugin()
    # JAX chooses its backends once, so the plugin cannot become one of them later.
    with contextlib.suppress(DeviceError):  # compiling needs none, and a run will be told
        check_backends()
    try:
        return describe().devices
    except NotImplementedError:  # the plugin has found no driver or libraries, and stepped aside
        _start_unchecked(plugin)
    return describe().devices


def _installed_plugin() -> metadata.EntryPoint:
    plugins = [x for x in metadata.entry_points(group="jax_plugins") if "xla_cuda" in x.value]
    if not (plugins and plugins[0].dist):
        raise DeviceError(
            f"JAX's CUDA plugin, which compiles for a GPU, is not installed.\n{_ADVICE}"
        )
    if (own := plugins[0].dist.version) != (wanted := metadata.version("jaxlib")):
        raise DeviceError(f"JAX's CUDA plugin is version {own}, but jaxlib is {wanted}.\n{_ADVICE}")
    names = "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"
    if not (shutil.which("ptxas") or any(any(metadata.distributions(name=x)) for x in names)):
        raise DeviceError(f"NVIDIA's compiler, nvidia-cuda-nvcc, is not installed.\n{_ADVICE}")
    return plugins[0]


def _start_unchecked(plugin: metadata.EntryPoint) -> None:
    name = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        plugin.load().initialize()
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
