"""Values whose data is supplied by name when a graph is loaded."""

from __future__ import annotations

from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.handles import new_tensor
from maxjax._dispatch.storage import Storage
from maxjax._kit.op import Spec, spec_of
from maxjax._types.device import DeviceLike
from maxjax._types.quantization import EncodingLike, QuantizationEncoding
from maxjax._types.shape import ShapeLike
from maxjax._types.tensor_type import TensorType, check_type
from maxjax.dtype import DTypeLike
from maxjax.graph._recorder import current_graph_recorder
from maxjax.graph.value import TensorValue
from maxjax.tensor import Tensor

__all__ = ["Weight"]


class Weight(TensorValue):
    """A named parameter. It joins the current graph when it is first used.

    Its data comes from the `weights_registry` of `InferenceSession.load`. `align` and
    `sharding_strategy` are kept for compatibility and change nothing. With a
    `quantization_encoding`, the dtype is uint8 and the last axis counts bytes.
    """

    def __init__(
        self,
        name: str,
        dtype: DTypeLike,
        shape: ShapeLike,
        device: DeviceLike,
        quantization_encoding: EncodingLike | None = None,
        align: int | None = None,
        sharding_strategy: object = None,
    ) -> None:
        if quantization_encoding is not None:
            quantization_encoding = QuantizationEncoding(quantization_encoding)
        self.name = name
        self.quantization_encoding = quantization_encoding
        self.align = align
        self.sharding_strategy = sharding_strategy
        self._spec = spec_of(TensorType(dtype, shape, device))

    @property
    def _described(self) -> Spec:
        return self._spec

    @property
    def _storage(self) -> Storage:  # type: ignore[override]
        graph = current_graph_recorder(f"the weight {self.name!r}").graph
        return graph.add_weight(self)._storage

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {super().__repr__().partition('(')[2]}"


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
