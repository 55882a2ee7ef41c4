"""The base of the layers whose weight may be quantized."""

from collections.abc import Iterator

from maxjax._dispatch.handles import described
from maxjax._kit.op import Spec
from maxjax._tensor.encodings import with_encoding
from maxjax._types.quantization import QuantizationEncoding, expanded_shape
from maxjax.dtype import DType
from maxjax.nn import _tree
from maxjax.tensor import Tensor


class Quantizable(_tree.Branch):
    """With an encoding, `weight` holds the bytes of blocks."""

    weight: Tensor
    quantization_encoding: QuantizationEncoding | None = None
    _float_dtype = DType.float32  # of the weight that the blocks stand for
    _quantized_rank = 2  # a weight of any other rank stays as it is


def float_type(layer: Quantizable) -> Spec:
    """Returns the type that the weight has, or would have if it were not quantized."""
    weight = described(layer.weight)
    if layer.quantization_encoding is None:
        return Spec(weight.shape, weight.dtype)
    shape = expanded_shape(tuple(map(int, weight.shape)), layer.quantization_encoding)
    return Spec(shape, layer._float_dtype.dtype)


def set_weight(layer: Quantizable, weight: Tensor, encoding: QuantizationEncoding | None) -> None:
    if encoding is not None:
        _tree.set_attribute(layer, "_float_dtype", DType(float_type(layer).dtype))
        _tree.set_attribute(layer, "quantization_encoding", encoding)
    _tree.set_attribute(layer, "weight", with_encoding(weight, encoding))


def set_float_dtype(layer: Quantizable, dtype: DType) -> None:
    """Makes the blocks of a quantized layer stand for another dtype."""
    if layer.quantization_encoding is not None:
        _tree.set_attribute(layer, "_float_dtype", dtype)


def given_out(owner: _tree.Branch, name: str, parameter: Tensor) -> Tensor:
    """Returns a parameter, which from now on carries its layer's encoding if it has one."""
    if name == "weight" and isinstance(owner, Quantizable):
        return with_encoding(parameter, owner.quantization_encoding)
    return parameter


def quantizable_layers(root: _tree.Branch) -> Iterator[tuple[str, Quantizable]]:
    """Yields each layer by its weight's name, unless that is also some other kind of parameter."""
    places = [place for place in _tree.places(root) if isinstance(place.value, Tensor)]
    others = {
        id(p.value) for p in places if p.name != "weight" or not isinstance(p.owner, Quantizable)
    }
    for path, owner, _, value in places:
        is_free = id(value) not in others
        if (
            is_free
            and isinstance(owner, Quantizable)
            and owner.weight.rank == owner._quantized_rank
        ):
            yield path, owner
