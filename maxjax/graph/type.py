"""The types of a graph's values, and the layouts of convolutions."""

from maxjax._types.device import DeviceKind, DeviceRef
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax._types.shape import Shape, ShapeLike
from maxjax._types.tensor_type import BufferType, TensorType, Type

__all__ = [
    "BufferType",
    "ConvInputLayout",
    "DeviceKind",
    "DeviceRef",
    "FilterLayout",
    "Shape",
    "ShapeLike",
    "TensorType",
    "Type",
]
