"""The sizes of all of a tensor's axes."""

from maxjax._types.shape import Shape, ShapeLike

__all__ = ["Shape", "ShapeLike"]
