"""The sizes of a paged cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from maxjax._types.device import DeviceRef
from maxjax._types.tensor_type import BufferType, TensorType
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.graph.nn._parts import device_list
from maxjax.graph.nn.kv_cache.input_types import (
    AttentionDispatchMetadata,
    PagedCacheTypes,
    SymbolicInputs,
)
from maxjax.nn._checks import count

__all__ = ["KVCacheParamInterface", "KVCacheParams", "MultiKVCacheParams"]


@runtime_checkable
class KVCacheParamInterface(Protocol):
    """What describes one cache, or several."""

    def get_symbolic_inputs(self) -> SymbolicInputs:
        """Returns the types that it adds to a graph's inputs."""


@dataclass
class KVCacheParams:
    """The sizes of a paged cache. Its heads are divided evenly among its devices.

    The options for prefix caching and for swapping change no result, and are ignored. `is_mla`, a
    `data_parallel_degree` above 1 and a `kvcache_quant_config` are refused.

    Example:
        >>> from maxjax.graph.nn import KVCacheParams
        >>> params = KVCacheParams(DType.float32, 4, 64, 3, [DeviceRef.CPU(0), DeviceRef.CPU(1)])
        >>> params.shape_per_block, len(params.get_symbolic_inputs().flatten())
        ([2, 3, 128, 2, 64], 10)
    """

    dtype: DType
    n_kv_heads: int
    head_dim: int
    num_layers: int
    devices: Sequence[DeviceRef]
    enable_prefix_caching: bool = False
    enable_kvcache_swapping_to_host: bool = False
    host_kvcache_swap_space_gb: float | None = None
    page_size: int = 128
    is_mla: bool = False
    num_q_heads: int | None = None
    data_parallel_degree: int = 1
    n_kv_heads_per_device: int = 0
    kvcache_quant_config: None = None
    disk_offload_dir: str | None = None
    disk_offload_max_gb: float = 50.0
    disk_offload_direct_io: bool = False
    lmcache_config_file: str | None = None

    def __post_init__(self) -> None:
        self.dtype, self.devices = DType(self.dtype), device_list(self, self.devices)
        for size in ("n_kv_heads", "head_dim", "num_layers", "page_size"):
            setattr(self, size, count(self, size, getattr(self, size), least=1))
        usual = {"is_mla": False, "data_parallel_degree": 1, "kvcache_quant_config": None}
        for option, only in usual.items():
            if (given := getattr(self, option)) != only:
                raise UnsupportedError(f"KVCacheParams: {option} must be {only}, got {given!r}.")
        self.n_kv_heads_per_device, spare = divmod(self.n_kv_heads, self.n_devices)
        if spare:
            raise ArgumentError(
                f"KVCacheParams: {self.n_devices} devices do not divide n_kv_heads, "
                f"{self.n_kv_heads}."
            )

    @property
    def n_devices(self) -> int:
        return len(self.devices)

    @property
    def tensor_parallel_degree(self) -> int:
        """How many devices share the heads: all of them."""
        return self.n_devices

    @property
    def shape_per_block(self) -> list[int]:
        """The shape of a page on one device."""
        return [2, self.num_layers, self.page_size, self.n_kv_heads_per_device, self.head_dim]

    @property
    def bytes_per_block(self) -> int:
        """The size of a page, on all devices together."""
        return math.prod(self.shape_per_block) * self.dtype.size_in_bytes * self.n_devices

    def get_symbolic_inputs(self) -> SymbolicInputs:
        """Returns a list with the five input types of each device. `flatten()` lists them all."""
        batch, host = "replica_0_batch_size", DeviceRef.CPU()
        return SymbolicInputs(
            PagedCacheTypes(
                BufferType(self.dtype, ["total_num_pages", *self.shape_per_block], device),
                TensorType(DType.uint32, [batch], device),
                TensorType(DType.uint32, [batch, "replica_0_max_num_pages"], device),
                TensorType(DType.uint32, ["replica_0_steps_remaining", 2], host),
                AttentionDispatchMetadata(TensorType(DType.int64, [4], host)),
            )
            for device in self.devices
        )


@dataclass
class MultiKVCacheParams:
    """Several caches of one graph, such as those of a model and its draft."""

    params: Sequence[KVCacheParams]

    @classmethod
    def from_params(cls, *params: KVCacheParams) -> MultiKVCacheParams:
        if not params:
            raise ArgumentError("MultiKVCacheParams needs at least one KVCacheParams.")
        return cls(list(params))

    def get_symbolic_inputs(self) -> SymbolicInputs:
        """Returns a list with the input types of each cache. `flatten()` lists them all."""
        return SymbolicInputs(own.get_symbolic_inputs() for own in self.params)
