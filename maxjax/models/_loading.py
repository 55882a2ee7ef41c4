"""`load`: from a name to a `LanguageModel`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import SupportsIndex, cast

from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.handles import described
from maxjax._graph.graph import Graph
from maxjax._types.defaults import resolve_device
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.quantization import EncodingLike
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import DeviceError, DTypeError, UsageError
from maxjax.graph.weights import GGUFWeights, load_weights
from maxjax.models import _checkpoint
from maxjax.models._building import FLOATS, Recipe
from maxjax.models._files import locate
from maxjax.models._model import LanguageModel
from maxjax.models._stepping import Pool, step_graph
from maxjax.models._vocabulary import Vocabulary
from maxjax.nn._checks import count
from maxjax.ops.quantized import writable

_JAX_SHARE = 0.75  # of a card's memory, by default


@named_in_errors
def load(
    name: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    quantize: EncodingLike | None = None,
    cache_tokens: int | None = None,
    devices: Sequence[DeviceLike] | DeviceLike | int | None = None,
) -> LanguageModel:
    """Reads a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE or Gemma 3 model.

    Args:
        name: A model on Hugging Face, a folder in transformers' form, or a GGUF file. A folder that
            holds nothing but a `config.json` gives a model without weights, for `maxjax.dry_run`.
        dtype: Of the cache, and of the weights that are not quantized. By default the weights stay
            as they are stored.
        quantize: "q4_0" or "q8_0", for the matrices that are stored as floats.
        cache_tokens: The size of the pool that all requests share. By default it holds the model's
            context or 32,768 tokens, but takes at most an eighth of the machine's memory, or half
            of what a GPU has left.
        devices: Those to split the heads, the MLPs and the vocabulary over, or how many of them.

    Raises:
        ValueError: If a file is missing or damaged, or has something that is not implemented.
    """
    if dtype is not None and DType(dtype) not in FLOATS:
        raise DTypeError(f"dtype must be float32, bfloat16 or float16, got {DType(dtype).name}.")
    floats = None if dtype is None else DType(dtype)
    encoding = None if quantize is None else writable(quantize)
    tokens = None if cache_tokens is None else count("load", "cache_tokens", cache_tokens, 1)
    places, path = _devices(devices), locate(name)
    checkpoint, file = _opened(path)
    vocabulary = Vocabulary.of_folder(path) if file is None else Vocabulary.of_gguf(file.metadata)
    recipe = Recipe(checkpoint, floats, encoding, tokens)
    module = recipe.build(places, is_lazy=checkpoint.tensors is None)
    pool = Pool.of(module, floats, tokens, _room(places))
    return LanguageModel(module, vocabulary, recipe.without_files(), pool)


def _opened(path: Path) -> tuple[_checkpoint.Checkpoint, GGUFWeights | None]:
    # A GGUF file often comes with a config.json, of which llama.cpp reads nothing.
    if path.is_dir() and (any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))):
        return _checkpoint.from_folder(path), None
    if path.suffix == ".json" or not isinstance(file := load_weights(path), GGUFWeights):
        raise UsageError(f"{path} is no GGUF file.\nFor safetensors, pass the folder.")
    return _checkpoint.from_gguf(file), file


def lazy_step(
    model: LanguageModel | str | os.PathLike[str], cards: Sequence[DeviceRef], memory: int
) -> tuple[Graph, Pool]:
    """Returns the step that a model would have on some cards, and reads or makes no weight."""
    if isinstance(model, LanguageModel):
        recipe = model._recipe
    elif (path := Path(model).expanduser()).name == "config.json":
        recipe = Recipe(_checkpoint.from_config(path.parent), None, None, None)
    elif path.exists():
        recipe = Recipe(_opened(locate(model))[0], None, None, None)
    else:
        folder = locate(model, files=["config.json"])
        recipe = Recipe(_checkpoint.from_config(folder), None, None, None)
    module = recipe.build(cards, is_lazy=True)
    weights = {described(x) for _, x in module.parameters}
    taken = sum(math.prod(map(int, x.shape)) * x.dtype.itemsize for x in weights) // len(cards)
    room = int(_JAX_SHARE * memory - taken) // 2
    pool = Pool.of(module, recipe.dtype, recipe.cache_tokens, room)
    return step_graph(module, pool), pool


def _devices(given: Sequence[DeviceLike] | DeviceLike | int | None) -> list[DeviceRef]:
    if isinstance(given, SupportsIndex):
        kind = resolve_device().device_type
        given = [DeviceRef(kind, number) for number in range(count("load", "devices", given, 1))]
    is_listed = isinstance(given, Sequence) and not isinstance(given, str)
    devices = list(map(resolve_device, cast(list[DeviceLike], given if is_listed else [given])))
    if len(set(devices)) < len(devices) or len({x.device_type for x in devices}) != 1:
        raise DeviceError(f"devices must be distinct and of one kind, got {devices}.")
    for device in devices:
        device.to_device()  # refuses one that this machine lacks
    return devices


def _room(devices: Sequence[DeviceRef]) -> int:
    """Returns the bytes that the pool may take on each device by default."""
    stats = devices[0].to_device().stats
    if devices[0].is_cpu():
        return stats["total_memory"] // (8 * len(devices))
    return stats["free_memory"] // 2
