"""A cache's five inputs on each device: as types, as a graph's values, and as a run's buffers."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from maxjax._dispatch.handles import Handle
from maxjax._graph.value import BufferValue, TensorValue
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.driver import Buffer
from maxjax.dtype import DType
from maxjax.errors import ArgumentError
from maxjax.graph.nn._parts import as_input
from maxjax.nn._checks import count

__all__ = [
    "AttentionDispatchMetadata",
    "KVCacheInputs",
    "KVCacheInputsPerDevice",
    "PagedCacheValues",
    "unflatten_ragged_attention_inputs",
]

_T = TypeVar("_T")
_Tensor = TypeVar("_Tensor", TensorType, TensorValue)
_INPUTS_PER_DEVICE = 5


class _Listed(abc.ABC, Generic[_T]):
    """Iterates and indexes as the list that `flatten` gives."""

    @abc.abstractmethod
    def flatten(self) -> list[_T]: ...

    def __iter__(self) -> Iterator[_T]:
        return iter(self.flatten())

    def __len__(self) -> int:
        return len(self.flatten())

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...
    def __getitem__(self, index: int | slice) -> _T | list[_T]:
        return self.flatten()[index]


@dataclass
class AttentionDispatchMetadata(Generic[_Tensor]):
    """The type or the value of a cache's fifth input, an int64 vector that no kernel reads."""

    tensor: _Tensor

    def __post_init__(self) -> None:
        if self.tensor.dtype != DType.int64 or self.tensor.rank != 1:
            raise ArgumentError(f"dispatch metadata must be an int64 vector, got {self.tensor!r}.")


@dataclass
class PagedCacheTypes(_Listed[Type]):
    """The types of one device's inputs."""

    kv_blocks: BufferType
    cache_lengths: TensorType
    lookup_table: TensorType
    max_lengths: TensorType
    dispatch_metadata: AttentionDispatchMetadata[TensorType]
    kv_scales: None = None

    def flatten(self) -> list[Type]:
        """Returns the five types, in the order of a graph's inputs."""
        tensors = self.cache_lengths, self.lookup_table, self.max_lengths
        return [self.kv_blocks, *tensors, self.dispatch_metadata.tensor]


class SymbolicInputs(list["PagedCacheTypes | SymbolicInputs"]):
    """The input types of each device, or of each cache."""

    def flatten(self) -> list[Type]:
        """Returns all the types, in the order of a graph's inputs."""
        return [type for item in self for type in item.flatten()]


@dataclass
class PagedCacheValues(_Listed[BufferValue | TensorValue]):
    """One device's cache in a graph. It iterates and indexes as its first four fields.

    Attributes:
        kv_blocks: `[pages, 2, layers, page size, heads, dim]`: keys at 0 and values at 1.
        cache_lengths: How many tokens each sequence had before this run.
        lookup_table: Each sequence's pages, in order. Entries past its end are not read.
        max_lengths: Not read.
        kv_scales: Only None: a float8 cache is not supported.
    """

    kv_blocks: BufferValue
    cache_lengths: TensorValue
    lookup_table: TensorValue
    max_lengths: TensorValue
    kv_scales: BufferValue | None = None
    dispatch_metadata: AttentionDispatchMetadata[TensorValue] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dispatch_metadata, Handle):
            self.dispatch_metadata = AttentionDispatchMetadata(as_input(self.dispatch_metadata))

    def flatten(self) -> list[BufferValue | TensorValue]:
        """Returns the first four fields."""
        return [self.kv_blocks, self.cache_lengths, self.lookup_table, self.max_lengths]


def unflatten_ragged_attention_inputs(
    kv_inputs_flat: Iterable[Handle], *, n_devices: int
) -> list[PagedCacheValues]:
    """Groups a graph's values, or the tensors that `Module.compile` passes, by device."""
    values = list(kv_inputs_flat)
    needed = _INPUTS_PER_DEVICE * count("a paged cache", "n_devices", n_devices, least=1)
    if len(values) != needed:
        raise ArgumentError(
            f"a paged cache has {needed} inputs with n_devices={n_devices}, got {len(values)}."
        )
    caches = []
    for first in range(0, needed, _INPUTS_PER_DEVICE):
        blocks = BufferValue(values[first])  # type: ignore[arg-type]
        lengths, table, most, last = map(as_input, values[first + 1 : first + _INPUTS_PER_DEVICE])
        metadata = AttentionDispatchMetadata(last)
        caches.append(PagedCacheValues(blocks, lengths, table, most, None, metadata))
    return caches


@dataclass
class KVCacheInputsPerDevice(_Listed[Buffer]):
    """One device's buffers for a run. It iterates as those that are not None."""

    blocks: Buffer
    cache_lengths: Buffer
    lookup_table: Buffer
    max_lengths: Buffer
    kv_scales: Buffer | None = None
    attention_dispatch_metadata: Buffer | None = None

    def flatten(self) -> list[Buffer]:
        """Returns the buffers, in the order of a graph's inputs."""
        optional = self.kv_scales, self.attention_dispatch_metadata
        given = [x for x in optional if x is not None]
        return [self.blocks, self.cache_lengths, self.lookup_table, self.max_lengths, *given]


@dataclass
class KVCacheInputs(_Listed[Buffer]):
    """The buffers of all devices. It iterates flat: `model.execute(..., *inputs)`."""

    inputs: Sequence[KVCacheInputsPerDevice]

    def flatten(self) -> list[Buffer]:
        """Returns the buffers, in the order of a graph's inputs."""
        return [buffer for own in self.inputs for buffer in own]
