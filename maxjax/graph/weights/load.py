"""Finds a checkpoint's files, and opens them."""

from collections.abc import Sequence

from maxjax._checkpoints.files import PathLike, as_paths
from maxjax._checkpoints.folders import checkpoint_at
from maxjax._dispatch.define import named_in_errors
from maxjax._kit.weights import listed
from maxjax.errors import ArgumentError
from maxjax.graph.weights.format import WeightsFormat, weights_format
from maxjax.graph.weights.load_gguf import GGUFWeights
from maxjax.graph.weights.load_safetensors import SafetensorWeights

__all__ = ["load_weights"]


@named_in_errors
def load_weights(paths: PathLike | Sequence[PathLike]) -> SafetensorWeights | GGUFWeights:
    """Opens a checkpoint, and reads none of its tensors yet.

    The result is a mapping that `load_state_dict`, `compile(weights=)` and `weights_registry` take.

    Args:
        paths: A GGUF file, a safetensors file, an index of shards, a folder that holds one of
            these, or a list of safetensors files.

    Raises:
        ValueError: If a file is missing, damaged or of another format, or a folder holds several
            checkpoints and no `model.safetensors` or index of that name.
    """
    checkpoints = [checkpoint_at(path) for path in as_paths(paths)]
    files = [file for checkpoint in checkpoints for file in checkpoint.files]
    if weights_format(files) is WeightsFormat.safetensors:
        return SafetensorWeights._of(checkpoints)
    if len(files) > 1:
        names = listed([str(file) for file in files])
        raise ArgumentError(f"only one GGUF file can be read, got {names}.\nPass the one to use.")
    return GGUFWeights(files[0])
