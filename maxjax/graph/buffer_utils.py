"""Casts of buffers. `session` is kept for compatibility, and changes nothing."""

from collections.abc import Sequence

from maxjax._dispatch import host
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import DeviceLike
from maxjax.driver import Buffer, _now
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DTypeError
from maxjax.ops.rounding import cast

__all__ = ["cast_dlpack_to", "cast_tensor_to", "cast_tensors_to"]


def cast_tensor_to(tensor: Buffer, new_dtype: DTypeLike, session: object = None) -> Buffer:
    """Returns a buffer in another dtype on the same device, or itself if it has that dtype."""
    return tensor if tensor.dtype == DType(new_dtype) else _now(cast, tensor, new_dtype)


def cast_tensors_to(
    tensors: Sequence[Buffer] | None, new_dtype: DTypeLike, session: object = None
) -> list[Buffer]:
    """Casts each of some buffers. None gives an empty list."""
    return [cast_tensor_to(tensor, new_dtype) for tensor in tensors or ()]


def cast_dlpack_to(
    raw_tensor: ArrayLike,
    old_dtype: DTypeLike,
    new_dtype: DTypeLike,
    device: DeviceLike,
    session: object = None,
) -> Buffer:
    """Reads an array's bytes as `old_dtype`, moves them to a device, and casts them."""
    raw, old = host.as_numpy(raw_tensor), DType(old_dtype)
    if raw.itemsize != old.size_in_bytes:
        raise DTypeError(f"{raw.dtype} cannot be read as {old.name}, which has another size.")
    return cast_tensor_to(Buffer.from_numpy(raw.view(old.dtype)).to(device), new_dtype)
