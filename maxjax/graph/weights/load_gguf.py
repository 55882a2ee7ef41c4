"""Reads GGUF files."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from maxjax._checkpoints.files import PathLike, as_paths
from maxjax._checkpoints.gguf_header import Entry, Header
from maxjax._checkpoints.open_file import OpenFile
from maxjax._checkpoints.stored import StoredTensor
from maxjax._graph.cursor import Cursor
from maxjax._types.quantization import QuantizationEncoding
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    import gguf

__all__ = ["GGUFWeights"]

_DTYPES = {
    "BF16": DType.bfloat16,
    **{f"F{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
}


class GGUFWeights(Cursor):
    """The tensors of a GGUF file, as `Weights`. Shapes are in NumPy's order.

    A tensor in a `QuantizationEncoding` is uint8, `[..., bytes]`. One in any other encoding is
    expanded to float32 when it is read, with a warning.

    Args:
        source: A path, or a `gguf.GGUFReader`.
    """

    def __init__(self, source: PathLike | gguf.GGUFReader) -> None:
        import gguf

        [path] = as_paths([source.data.filename if isinstance(source, gguf.GGUFReader) else source])
        file = OpenFile(path)
        header = Header(file)
        if (parts := header.metadata.get("split.count", 1)) not in (0, 1):
            raise ArgumentError(
                f"{path} is one of {parts} parts.\nJoin them with `llama-gguf-split --merge`."
            )
        tensors = {x.name: _locate(file, header.start, x) for x in header.entries}
        super().__init__(tensors, header.metadata)


def _locate(file: OpenFile, start: int, entry: Entry) -> StoredTensor:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(entry.kind)
        shape = gguf.quant_shape_to_byte_shape(entry.shape or (1,), kind)
    except ValueError as error:
        raise ArgumentError(f"{entry.name!r} in {file.path} cannot be read: {error}.") from None
    start += entry.offset
    if kind.name in _DTYPES:
        return StoredTensor.at(file, start, entry.shape, _DTYPES[kind.name].dtype)
    blocks = StoredTensor.at(file, start, shape, np.dtype(np.uint8))
    if kind.name in QuantizationEncoding.__members__:
        return dataclasses.replace(blocks, encoding=QuantizationEncoding(kind.name))
    read = functools.partial(_expand, file.path, kind, blocks)
    return StoredTensor(entry.shape, np.dtype(np.float32), blocks.nbytes, read)


def _expand(path: Path, kind: gguf.GGMLQuantizationType, blocks: StoredTensor) -> np.ndarray:
    import gguf

    try:
        values = gguf.dequantize(blocks.read(), kind)
    except NotImplementedError:
        raise UnsupportedError(f"{path} has {kind.name} tensors, which gguf cannot read.") from None
    warnings.warn(
        f"the {kind.name} tensors of {path} are expanded to floats, which take more memory.",
        stacklevel=1,  # one place, so that Python shows it once for a file
    )
    return values
