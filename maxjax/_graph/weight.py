"""Values whose data is supplied by name when a graph is loaded."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.handles import new_tensor, view
from maxjax._dispatch.storage import Storage
from maxjax._graph.recorder import current_graph_recorder
from maxjax._graph.sharding import ShardingStrategy
from maxjax._graph.value import TensorValue
from maxjax._kit.op import spec_of
from maxjax._types.arrays import Shaped
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.quantization import EncodingLike, QuantizationEncoding
from maxjax._types.shape import ShapeLike
from maxjax._types.tensor_type import TensorType, check_type
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, DeviceError
from maxjax.tensor import Tensor

if TYPE_CHECKING:
    from maxjax._graph.graph import Graph


class Weight(TensorValue):
    """A named parameter. It joins the current graph when it is first used.

    Its data comes from the `weights_registry` of `InferenceSession.load`, under the name that it
    had at that first use. `align` is kept for compatibility and changes nothing. With a
    `quantization_encoding`, the dtype is uint8 and the last axis counts bytes.

    Attributes:
        shard_idx: The position of one that `shard` made, and otherwise None.
    """

    shard_idx: int | None = None
    _sharding_strategy: ShardingStrategy | None = None
    _stored_shape: tuple[int, ...] | None = None  # of its data, if one is [] and the other [1]

    def __init__(
        self,
        name: str,
        dtype: DTypeLike,
        shape: ShapeLike,
        device: DeviceLike,
        quantization_encoding: EncodingLike | None = None,
        align: int | None = None,
        sharding_strategy: ShardingStrategy | None = None,
    ) -> None:
        if quantization_encoding is not None:
            quantization_encoding = QuantizationEncoding(quantization_encoding)
        self.name = name
        self.quantization_encoding = quantization_encoding
        self.align = align
        self._sharding_strategy = sharding_strategy
        self._spec = spec_of(TensorType(dtype, shape, device))

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """How `shard` divides it. Setting one moves the weight to the CPU, to be divided there."""
        return self._sharding_strategy

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy | None) -> None:
        self._sharding_strategy = strategy
        if strategy is not None:
            self._spec = self._spec._replace(device=DeviceRef.CPU())

    def shard(self, devices: Iterable[DeviceLike]) -> list[Weight]:
        """Returns a weight for each device: its part of this one, which alone is supplied."""
        strategy, refs = self.sharding_strategy, list(map(DeviceRef.from_device, devices))
        if self.shard_idx is not None:
            raise ArgumentError(f"the weight {self.name!r} is a shard already.")
        if not isinstance(strategy, ShardingStrategy):
            raise ArgumentError(
                f"the weight {self.name!r} has no sharding strategy.\n"
                "Set its sharding_strategy to a ShardingStrategy first."
            )
        if len(refs) > strategy.num_devices and not strategy.is_replicate:
            raise DeviceError(f"{strategy.num_devices} parts cannot go to {len(refs)} devices.")
        return [_Shard(self, strategy, i, device) for i, device in enumerate(refs)]

    @property
    def _described(self) -> Shaped:
        return self._spec

    @property
    def _storage(self) -> Storage:  # type: ignore[override]
        return self._value_in(current_graph_recorder(f"the weight {self.name!r}").graph)._storage

    def _value_in(self, graph: Graph) -> TensorValue:
        def declare() -> TensorValue:
            shape = self._spec.shape if self._stored_shape is None else self._stored_shape
            spec = self._spec._replace(shape=shape)
            encoding = self.quantization_encoding and QuantizationEncoding(
                self.quantization_encoding
            )
            symbol = graph._recorder.weight(self.name, spec, encoding)
            value = view(TensorValue, Storage(symbol))
            return value if shape == self._spec.shape else value.reshape(self._spec.shape)

        graph._claim_name(self)
        return graph._once(self, declare)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {super().__repr__().partition('(')[2]}"


class _Shard(Weight):
    """A part of a weight. It follows the whole, which loading may rename, reshape or encode."""

    def __init__(self, whole: Weight, strategy: ShardingStrategy, i: int, device: DeviceRef):
        self.name, self.align, self.shard_idx = f"{whole.name}[{i}]", whole.align, i
        self._whole, self._part = whole, functools.partial(strategy, i=i)
        self._spec = whole._spec._replace(device=device)

    @property
    def quantization_encoding(self) -> QuantizationEncoding | None:
        return self._whole.quantization_encoding

    @quantization_encoding.setter
    def quantization_encoding(self, encoding: QuantizationEncoding | None) -> None:
        self._whole.quantization_encoding = encoding

    @property
    def dtype(self) -> DType:
        return self._whole.dtype

    @property
    def _device(self) -> DeviceRef:
        return cast(DeviceRef, self._spec.device)

    @property
    def _described(self) -> Shaped:
        return self._storage.value

    def _value_in(self, graph: Graph) -> TensorValue:
        return graph._once(self, lambda: self._part(self._whole).to(self._device))

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, dtype={self.dtype!r}, device={self.device})"


@named_in_errors
def constant_external(name: str, type: TensorType) -> Tensor:
    """Returns a tensor whose data is `weights_registry[name]` when the graph is loaded.

    Example:
        >>> from maxjax import Graph, InferenceSession, TensorType
        >>> pair = TensorType(DType.int64, [2], DeviceRef.CPU())
        >>> graph = Graph("double", lambda: F.constant_external("w", pair) * 2)
        >>> model = InferenceSession().load(graph, weights_registry={"w": np.array([1, 2])})
        >>> model()[0].tolist()
        [2, 4]
    """
    recorder = current_graph_recorder(f"the weight {name!r}")
    return new_tensor(Storage(recorder.weight(name, spec_of(check_type(type, "type")))))
