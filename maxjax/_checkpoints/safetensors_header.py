"""Reads the header of a safetensors file, for checkpoints and for saved models.

The `safetensors` library only checks a file. It would map or copy each tensor, and gives NumPy no
8-bit floats.
"""

import json
from pathlib import Path
from typing import BinaryIO, NamedTuple

from maxjax._checkpoints.open_file import OpenFile
from maxjax._checkpoints.stored import StoredTensor
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError

_LONGEST_HEADER = 2**27  # bytes; a little over the library's own limit
_DTYPES = {
    "BOOL": DType.bool,
    "BF16": DType.bfloat16,
    "C64": DType.complex64,
    "F8_E4M3": DType.float8_e4m3fn,
    "F8_E4M3FNUZ": DType.float8_e4m3fnuz,
    "F8_E5M2": DType.float8_e5m2,
    "F8_E5M2FNUZ": DType.float8_e5m2fnuz,
    "F8_E8M0": DType.float8_e8m0fnu,
    **{f"F{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DType(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Header(NamedTuple):
    """A header that is not parsed yet, and the offset of the tensors' bytes in its file."""

    text: bytes
    start: int

    @classmethod
    def read(cls, stream: BinaryIO) -> "Header":
        length = int.from_bytes(stream.read(8), "little")
        return cls(stream.read(min(length, _LONGEST_HEADER)), 8 + length)

    def entries(self) -> list[tuple[str, str, tuple[int, ...], slice]]:
        """Returns each tensor's name, dtype and shape, and the range of its bytes in the file."""
        entries = {name: x for name, x in json.loads(self.text).items() if name != "__metadata__"}
        places = (slice(*(self.start + i for i in x["data_offsets"])) for x in entries.values())
        return [(name, x["dtype"], tuple(x["shape"]), next(places)) for name, x in entries.items()]


def open_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors of a checkpoint's file, unread, and its metadata."""
    import safetensors  # on first use, to keep `import maxjax` quick

    file = OpenFile(path)
    header, tensors = Header.read(file.stream), {}
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        file.check_reaches(_promised_size(header))
        raise ArgumentError(f"{path} is not a valid safetensors file: {error}") from None
    file.check_unchanged()
    for name, dtype, shape, place in header.entries():
        if dtype not in _DTYPES:
            raise DTypeError(f"{name!r} in {path} is {dtype}, which is not read.")
        tensors[name] = StoredTensor.at(file, place.start, shape, _DTYPES[dtype].dtype)
    return tensors, metadata


def _promised_size(header: Header) -> int:
    """Returns the file size that a refused header asks for, or 0 if it makes no sense."""
    try:
        return max(place.stop for *_, place in header.entries())
    except (ValueError, TypeError, LookupError, AttributeError):
        return header.start if header.text[:1] in (b"{", b"") else 0
