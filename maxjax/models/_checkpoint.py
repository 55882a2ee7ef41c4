"""A model's configuration and tensors, from a folder or a GGUF file, under a `Decoder`'s names."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxjax._checkpoints.stored import StoredTensor
from maxjax._graph.cursor import Cursor, as_stored
from maxjax._kit.shapes import show
from maxjax.errors import ArgumentError, MissingWeightError, ShapeError, UnsupportedError
from maxjax.graph.weights import load_weights
from maxjax.models import _folder_config, _gguf_config
from maxjax.models._config import Config, Options
from maxjax.models._files import read_json

_GGUF_PARTS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA_PARTS = _GGUF_PARTS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PREFIX = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
# Rotary frequencies come from the configuration, and text needs none of Gemma 3's parts for images.
_IDLE = re.compile(
    r"rope_freqs\.weight|.*rotary_emb\.inv_freq|(vision_tower|multi_modal_projector)\..*"
)
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")


class Checkpoint(NamedTuple):
    """Nothing is read yet.

    Attributes:
        tensors: None if there is only a configuration.
        sources: What the file calls each tensor, for errors.
        dtype: The name of the type that the configuration gives its weights, if it gives one.
    """

    config: Config
    tensors: Mapping[str, StoredTensor] | None
    sources: Mapping[str, str]
    dtype: str | None = None


def from_config(folder: Path) -> Checkpoint:
    keys = Options(given := read_json(folder / "config.json"))
    dtype = keys.get("dtype", str, keys.get("torch_dtype", str, ""))
    return Checkpoint(_folder_config.read_config(given), None, {}, dtype)


def from_folder(folder: Path) -> Checkpoint:
    bare, keys = from_config(folder), Options(read_json(folder / "config.json"))
    if all(x.name == "config.json" or x.name.startswith(".") for x in folder.iterdir()):
        return bare
    if (folder / "adapter_config.json").exists():
        raise UnsupportedError(
            f"{folder} has an adapter_config.json, which is not applied. Merge it."
        )
    file = load_weights(folder / keys.get("transformers_weights", str, ""))
    tensors, sources = _renamed(file, functools.partial(_PREFIX.sub, ""))
    return bare._replace(tensors=_with_stacked_experts(_in_use(tensors)), sources=sources)


def from_gguf(file: Cursor) -> Checkpoint:
    is_gemma = file.metadata.get("general.architecture") == "gemma3"
    parts = _GEMMA_PARTS if is_gemma else _GGUF_PARTS
    tensors, sources = _renamed(
        file, lambda name: ".".join(parts.get(x, x) for x in name.split("."))
    )
    config = _gguf_config.read_config(file.metadata, tensors)
    for name, x in tensors.items():
        if is_gemma and name.endswith("norm.weight"):  # the converter has added Gemma's 1
            tensors[name] = changed(x, x.shape, lambda weight: weight - 1)
    return Checkpoint(config, _in_use(tensors), sources)


def changed(
    x: StoredTensor, shape: Sequence[int], change: Callable[[np.ndarray], np.ndarray]
) -> StoredTensor:
    """Returns a tensor that is made from another when it is read."""
    nbytes = x.nbytes * int(np.prod(shape)) // max(int(np.prod(x.shape)), 1)
    return dataclasses.replace(x, shape=tuple(shape), nbytes=nbytes, read=lambda: change(x.read()))


def _renamed(
    file: Cursor, rename: Callable[[str], str]
) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    sources: dict[str, str] = {}
    for name in file:
        if (other := sources.setdefault(rename(name), name)) != name:
            raise ArgumentError(
                f"the model has both {other!r} and {name!r}, which are the same weight."
            )
    return {new: x for new, old in sources.items() if (x := as_stored(file[old]))}, sources


def _in_use(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {name: x for name, x in tensors.items() if not _IDLE.fullmatch(name)}


def _with_stacked_experts(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """transformers saves a matrix for each expert, or else stacks with the gate and up as one."""
    result: dict[str, StoredTensor] = {}
    stacks: dict[str, dict[int, StoredTensor]] = {}
    for name, x in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = x
        elif name.endswith(".experts.gate_up_proj") and len(x.shape) == 3:
            shape = x.shape[0], x.shape[1] // 2, x.shape[2]
            for half, part in enumerate(("gate", "up")):
                own = name.replace("gate_up_proj", f"{part}_proj.weight")
                result[own] = changed(x, shape, functools.partial(_half, half))
        else:
            result[name + ".weight" * name.endswith(".experts.down_proj")] = x
    return result | {name: _stacked(name, own) for name, own in stacks.items()}


def _half(number: int, stack: np.ndarray) -> np.ndarray:
    return np.array_split(stack, 2, 1)[number]


def _stacked(name: str, experts: Mapping[int, StoredTensor]) -> StoredTensor:
    for number in range(len(experts)):
        if number not in experts:
            raise MissingWeightError(f"the weight {name!r} is missing for expert {number}.")
        if (own := experts[number]).shape != experts[0].shape or own.dtype != experts[0].dtype:
            raise ShapeError(
                f"the weight {name!r} is {own.dtype}{show(own.shape)} for expert {number} alone."
            )
    first, count = experts[0], len(experts)

    def read() -> np.ndarray:
        return np.stack([experts[number].read() for number in range(count)])

    return StoredTensor((count, *first.shape), first.dtype, count * first.nbytes, read)
