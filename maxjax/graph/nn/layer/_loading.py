"""Fits named data to a module's weights."""

import difflib
from collections.abc import Collection
from typing import NamedTuple, cast

from maxjax._dispatch.handles import described
from maxjax._dispatch.operands import as_weight
from maxjax._graph.cursor import Cursor, encoding_of
from maxjax._graph.weight import Weight
from maxjax._graph.weight_data import WeightData
from maxjax._kit.op import Spec
from maxjax._kit.shapes import is_static
from maxjax._kit.weights import check_encoding, check_weight
from maxjax._types.arrays import ArrayLike
from maxjax._types.quantization import QuantizationEncoding, expanded_shape
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import ArgumentError


class Fit(NamedTuple):
    """Data that suits a weight, and the shape that the weight has with it."""

    data: object
    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    encoding: QuantizationEncoding | None

    def apply(self, weight: Weight, takes_encoding: bool) -> None:
        weight._spec = weight._spec._replace(shape=self.shape)
        weight._stored_shape = None if self.stored_shape == self.shape else self.stored_shape
        if takes_encoding and self.encoding is not None:
            weight.quantization_encoding = self.encoding


def with_its_encoding(name: str, data: object, encoding: QuantizationEncoding | None) -> object:
    """Wraps quantized bytes, so that whatever loads them can check how it reads them."""
    if encoding is None or isinstance(data, WeightData):
        return data
    array = described(as_weight(name, data))
    return WeightData(cast(ArrayLike, data), name, DType(array.dtype), Shape(array.shape), encoding)


def fit(name: str, weight: Weight, given: object, takes_encoding: bool) -> Fit:
    encoding = encoding_of(given)
    if not takes_encoding:
        advice = "Pass override_quantization_encoding=True."
        check_encoding(name, encoding, weight.quantization_encoding, advice)
    given = given.data() if isinstance(given, Cursor) else given
    data = given.data if isinstance(given, WeightData) else given
    is_named = isinstance(given, WeightData) or encoding is not None
    array, needed = described(as_weight(name, data)), described(weight)
    shape = tuple(map(int, array.shape))
    if array.dtype == DType.uint8.dtype and (is_named or _expands_to(shape, weight)):
        own = shape
    elif is_named and {shape, needed.shape} == {(), (1,)}:
        own = () if shape else (1,)
    else:
        sizes = zip(needed.shape, shape, strict=False)
        fits = len(shape) == weight.rank and all(a == b or not is_static(a) for a, b in sizes)
        check_weight(name, Spec(needed.shape if fits else shape, array.dtype), needed)
        own = shape
    advice = "Cast it." if encoding is None else "Give the layer uint8 and a quantization_encoding."
    if array.dtype != needed.dtype:
        check_weight(name, Spec(needed.shape, array.dtype), needed, advice)
    return Fit(with_its_encoding(name, data, encoding), own, shape, encoding)


def _expands_to(shape: tuple[int, ...], weight: Weight) -> bool:
    encoding = weight.quantization_encoding
    if not (shape and encoding and encoding.is_gguf) or shape[-1] % encoding.block_size:
        return False
    return expanded_shape(shape, encoding) == described(weight).shape


def check_names(needed: Collection[str], given: Collection[str]) -> None:
    missing = sorted(name for name in needed if name not in given)
    unexpected = sorted(str(name) for name in given if name not in needed)
    lines = []
    if missing:
        lines.append(f"Missing required weights: {', '.join(missing)}")
    if unexpected:
        lines.append(f"Unexpected keys in state_dict: {', '.join(unexpected)}")
    if missing and (near := difflib.get_close_matches(missing[0], unexpected, n=1)):
        lines.append(f"Did you mean {near[0]!r} for {missing[0]!r}?")
    if lines:
        raise ArgumentError("\n".join(["the names do not match, and strict is true.", *lines]))
