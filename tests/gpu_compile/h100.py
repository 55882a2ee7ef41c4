"""Compiles for H100s that XLA knows only from a description. Nothing can run on them."""

import contextlib
import functools
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

from maxjax import DeviceRef, Graph, InferenceSession, TensorType
from maxjax._types import device
from maxjax.engine._compiled import Variant

KIB, MIB = 2**10, 2**20
_CARD = "NVIDIA H100 80GB HBM3"
_FIGURES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80_000 * MIB,
    "memory_bandwidth": 3_350 * 10**9,
    "l2_cache_size": 50 * MIB,
    "shared_memory_per_core": 228 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)


class Collective(NamedTuple):
    kind: str
    bytes: int  # of its result on one card


class Report(NamedTuple):
    scratch_bytes: int
    collectives: list[Collective]
    text: str


def on_card(dtype, *shape, card=0):
    return TensorType(dtype, shape, DeviceRef.GPU(card))


def compile_for_h100(function, *types, **sizes):
    """Compiles the graph of a function as one program, with named dims padded to `sizes`."""
    with _cards_present(), mock.patch.object(jax, "device_put", lambda x, *_, **__: x):
        (stage,) = InferenceSession().load(Graph("test", function, types))._programs
        variant = Variant(tuple(sizes[name] for name in stage.names), tuple(stage.names))
        true_sizes = [np.zeros(len(sizes), np.int64)] if sizes else []
        card = AbstractMesh((), (), abstract_device=AbstractDevice(_CARD, None, "gpu"))
        with jax.enable_x64(True), jax.sharding.use_abstract_mesh(card):
            lowered = stage._jit(variant).lower(*stage.argument_types(sizes), *true_sizes)
            compiled = lowered.compile()
    text = compiled.as_text()
    collectives = [Collective(kind, _bytes(types)) for types, kind in _COLLECTIVE.findall(text)]
    return Report(compiled.memory_analysis().temp_size_in_bytes, collectives, text)


def _bytes(types):
    arrays = re.findall(r"\b[a-z]+?(\d*)(?:e\dm\d\w*)?\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in arrays
    )


@functools.cache
def _cards():
    figures = " ".join(f"{name}: {value}" for name, value in _FIGURES.items())
    hopper = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    target = (
        f'platform_name: "CUDA" device_description_str: "{_CARD}" '
        f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {figures} {hopper} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x8")
    return topology.devices


@contextlib.contextmanager
def _cards_present():
    real = device._local_devices
    with mock.patch.object(device, "_local_devices", lambda k: _cards() if k == "gpu" else real(k)):
        yield
