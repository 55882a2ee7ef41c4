"""The formats of checkpoints."""

import enum
from collections.abc import Sequence
from pathlib import Path

from maxjax._checkpoints.files import PathLike
from maxjax.errors import ArgumentError

__all__ = ["WeightsFormat", "weights_format"]


class WeightsFormat(str, enum.Enum):  # noqa: UP042  (it prints as MAX's does)
    """A kind of checkpoint file."""

    gguf = "gguf"
    safetensors = "safetensors"


def weights_format(weight_paths: Sequence[PathLike]) -> WeightsFormat:
    """Returns the one format of some files, going by their suffixes alone."""
    formats = {_format_of(Path(path)) for path in weight_paths}
    if not formats:
        raise ArgumentError("no weight files were given.")
    if len(formats) > 1:
        raise ArgumentError(f"the files mix formats: {', '.join(map(str, weight_paths))}.")
    return formats.pop()


def _format_of(path: Path) -> WeightsFormat:
    if path.suffix[1:] in WeightsFormat.__members__:
        return WeightsFormat(path.suffix[1:])
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
        raise ArgumentError(
            f"{path} is named as a PyTorch pickle, which is not read: loading one can run code.\n"
            "Convert it to safetensors, or pass what torch.load returns as the weights."
        )
    raise ArgumentError(f"{path} is neither a .safetensors file nor a .gguf file.")
