"""The lookup table layers."""

from collections.abc import Sequence
from typing import Any

from maxjax import functional as F
from maxjax._graph.value import TensorValue, on_values
from maxjax._graph.weight import Weight
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import DimLike
from maxjax._types.quantization import EncodingLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DTypeError
from maxjax.graph.nn._parts import across_devices, as_input, device_list, value_on
from maxjax.graph.nn.layer import Module
from maxjax.nn._functions import look_up

__all__ = ["Embedding", "VocabParallelEmbedding"]


class Embedding(Module):
    """Replaces each index by its row of a table. Quantized rows are expanded to float32.

    Args:
        name: The whole name of the weight, in place of `weight`.

    Attributes:
        weight: `[vocab_size, hidden_dim]`.
    """

    def __init__(
        self,
        vocab_size: DimLike,
        hidden_dim: DimLike,
        dtype: DTypeLike,
        device: DeviceLike,
        quantization_encoding: EncodingLike | None = None,
        name: str | None = None,
    ) -> None:
        self.device = DeviceRef.from_device(device)
        shape = vocab_size, hidden_dim
        self.weight = Weight(name or "weight", dtype, shape, device, quantization_encoding)

    def __call__(self, indices: Any) -> TensorValue:
        table, indices = value_on(self.device, self.weight), value_on(self.device, indices)
        return on_values(look_up)(table, indices, self.weight.quantization_encoding)


class VocabParallelEmbedding(Module):
    """An `Embedding` whose rows are divided among devices. An index out of range gives zeros.

    Attributes:
        weight: The whole table, on the CPU.
        shard_size: The rows that each device holds.
    """

    def __init__(
        self,
        vocab_size: int,
        hidden_dim: DimLike,
        dtype: DTypeLike,
        devices: Sequence[DeviceLike],
        quantization_encoding: EncodingLike | None = None,
        name: str | None = None,
    ) -> None:
        self.devices = device_list(self, devices)
        self.vocab_size, self.num_devices = vocab_size, len(self.devices)
        self.shard_size = -(-vocab_size // self.num_devices)
        shape, host = (vocab_size, hidden_dim), DeviceRef.CPU()
        self.weight = Weight(name or "weight", dtype, shape, host, quantization_encoding)

    def __call__(self, indices: Any, signal_buffers: object = None) -> list[TensorValue]:
        """Takes one value, and returns the whole lookup on each device."""
        indices = as_input(indices)
        if not indices.dtype.is_integral():
            raise DTypeError(f"indices must be integers, got {indices.dtype.name}.")
        copies = [indices.to(device) for device in self.devices]
        parts = [self._own_rows(i, copy.cast(DType.int64)) for i, copy in enumerate(copies)]
        return across_devices(F.allreduce_sum, parts, signal_buffers)

    def _own_rows(self, i: int, indices: TensorValue) -> TensorValue:
        rows, first = self.shard_size, i * self.shard_size
        # The last parts overlap those before: with equal shapes, the devices share one program.
        start = min(first, self.vocab_size - rows)
        table = self.weight[start : start + rows].to(indices.device)
        local = on_values(F.clamp)(indices - start, 0, rows - 1)
        found = on_values(look_up)(table, local, self.weight.quantization_encoding)
        is_own = (indices >= first) & (indices < start + rows)
        return on_values(F.where)(is_own.unsqueeze(-1), found, 0)
