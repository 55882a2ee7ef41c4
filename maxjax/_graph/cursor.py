"""What the formats share: a place among named tensors, which is also a mapping of them."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import numpy.typing as npt

from maxjax._checkpoints.stored import StoredTensor
from maxjax._dispatch import host
from maxjax._graph.weight import Weight
from maxjax._graph.weight_data import WeightData
from maxjax._kit.shapes import show
from maxjax._tensor.encodings import noted_encoding
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.quantization import EncodingLike, QuantizationEncoding, expanded_shape
from maxjax._types.shape import Shape, ShapeLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import ArgumentError, DTypeError, MissingWeightError, ShapeError


class Cursor(Mapping[str, "Cursor"]):
    """As a mapping, its keys are the names below it, without its own. A tensor is array-like."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, tensors: Mapping[str, StoredTensor], metadata: Mapping[str, object]) -> None:
        self._tensors, self._metadata, self._name = tensors, metadata, ""
        self._allocated: dict[str, ArrayLike] = {}

    @property
    def name(self) -> str:
        """The dotted name so far, which is empty at the root."""
        return self._name

    @property
    def metadata(self) -> Mapping[str, object]:
        """What the files hold besides tensors, such as a GGUF file's sizes and tokenizer."""
        return self._metadata

    @property
    def allocated_weights(self) -> dict[str, ArrayLike]:
        """The data of all that was allocated from this checkpoint, for `weights_registry`."""
        return self._allocated

    def __getitem__(self, idx: int | str) -> Self:
        deeper = object.__new__(type(self))
        vars(deeper).update(vars(self), _name=self._below(idx))
        return deeper

    def __getattr__(self, attr: str) -> Self:
        if attr.startswith("_"):
            raise AttributeError(attr)
        return self[attr]

    def _below(self, part: object) -> str:
        return f"{self._name}.{part}" if self._name else str(part)

    def __contains__(self, name: object) -> bool:
        return self._below(name) in self._tensors

    def __iter__(self) -> Iterator[str]:
        prefix = self._below("")
        return (name.removeprefix(prefix) for name in self._tensors if name.startswith(prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def get(self, key: str, default: object = None) -> object:  # type: ignore[override]
        """Returns the place of a tensor, or `default` if there is none of that name."""
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> list[tuple[str, Self]]:  # type: ignore[override]
        """Returns the full name and the place of each tensor at or below this one."""
        root = self[""]
        root._name = ""
        prefix = self._below("")  # with its dot, so that layers.10 is not below layers.1
        return [(name, root[name]) for name in self._tensors if f"{name}.".startswith(prefix)]

    def exists(self) -> bool:
        """Whether a tensor has exactly this name."""
        return self._name in self._tensors

    def _stored(self) -> StoredTensor:
        if not self.exists():
            near = difflib.get_close_matches(self._name, self._tensors, n=1)
            advice = f"\nDid you mean {near[0]!r}?" if near else ""
            raise MissingWeightError(f"the checkpoint has no tensor {self._name!r}.{advice}")
        return self._tensors[self._name]

    def data(self) -> WeightData:
        """Reads the tensor of this name, or raises a `KeyError`."""
        stored = self._stored()
        dtype, shape = DType(stored.dtype), Shape(stored.shape)
        return WeightData(stored.read(), self._name, dtype, shape, stored.encoding)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._stored().read(), dtype)

    def allocate(
        self,
        dtype: DTypeLike | None = None,
        shape: ShapeLike | None = None,
        quantization_encoding: EncodingLike | None = None,
        device: DeviceLike | None = None,
    ) -> Weight:
        """Returns a `Weight` for this tensor. What is given is checked, and never converted.

        Args:
            shape: Of a quantized tensor, that of the floats it stands for.
            device: By default the CPU.
        """
        stored, subject = self._stored(), f"the weight {self._name!r}"
        if dtype is not None and DType(dtype).dtype != stored.dtype:
            raise DTypeError(f"{subject} is {stored.dtype}, not {DType(dtype).name}.")
        expanded = expanded_shape(stored.shape, stored.encoding)
        if shape is not None and Shape(shape) != Shape(expanded):
            raise ShapeError(f"{subject} has shape {show(expanded)}, not {Shape(shape)}.")
        # A file mixes encodings, so as in MAX any one stands for the tensor's own.
        if quantization_encoding is not None and stored.encoding is None:
            asked = QuantizationEncoding(quantization_encoding).value
            raise ArgumentError(f"{subject} is not quantized: it is {stored.dtype}, not {asked}.")
        return self._allocate(self.data(), device)

    def _allocate(self, data: WeightData, device: DeviceLike | None = None) -> Weight:
        self._allocated[self._name] = data if data.quantization_encoding else data.data
        device = device or DeviceRef.CPU()
        return Weight(self._name, data.dtype, data.shape, device, data.quantization_encoding)

    def __repr__(self) -> str:
        if self.exists():
            stored = self._stored()
            kind = stored.encoding.name if stored.encoding else stored.dtype
            held = f"{kind}{show(expanded_shape(stored.shape, stored.encoding))}"
        else:
            held = f"{len(self)} tensors"
        return f"{type(self).__name__}({f'{self._name!r}, ' if self._name else ''}{held})"


def encoding_of(weight: object) -> QuantizationEncoding | None:
    """Returns the encoding that an entry of a state carries. Bare bytes have none."""
    if isinstance(weight, Cursor):
        return weight._stored().encoding
    if isinstance(weight, WeightData):
        return weight.quantization_encoding or noted_encoding(weight.data)
    return noted_encoding(weight)


def as_stored(weight: object) -> StoredTensor | None:
    """Returns a checkpoint's tensor unread, or quantized `WeightData` with its encoding."""
    if isinstance(weight, Cursor):
        return weight._stored()
    if isinstance(weight, WeightData) and (encoding := encoding_of(weight)):
        return StoredTensor.of(host.as_numpy(weight.data), encoding)
    return None
