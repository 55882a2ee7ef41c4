"""Continues a prompt with GPT-2, written with `F` and compiled with an in-place key-value cache."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _text
import numpy as np
from _common import (
    as_float32,
    fail,
    load_config,
    load_weights,
    model_folder,
    refuse_unread,
    renamed_state,
    require,
    use_compilation_cache,
)

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax.driver import Device
from maxjax.nn.kv_cache import KVCache
from maxjax.tensor import defaults

DEFAULT_MODEL = "distilbert/distilgpt2"

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}

# The one value of each option that is implemented here.
IMPLEMENTED = {"add_cross_attention": False, "is_causal": True, "quantization_config": None}

BLOCK = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
IDLE_TENSORS = r"h\.\d+\.attn\.(masked_)?bias"  # older files hold the causal mask


class Checkpoint:
    """The configuration and the float32 weights in a model's folder."""

    def __init__(self, folder: Path) -> None:
        self.config = load_config(folder)
        if (kind := self.config.get("model_type")) != "gpt2":
            fail(f"the model's type is {kind!r}, but this example runs 'gpt2'.")
        if (activation := self.config.get("activation_function")) not in ACTIVATIONS:
            fail(f"the activation {activation!r} is none of {', '.join(ACTIVATIONS)}.")
        require(self.config, IMPLEMENTED)
        self.weights = renamed_state(load_weights(folder), lambda x: x.removeprefix("transformer."))
        layers = ["ln_f", *(f"h.{i}.{x}" for i in range(self.config["n_layer"]) for x in BLOCK)]
        read = {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")}
        read |= {"wte.weight", "wpe.weight", "lm_head.weight"}
        refuse_unread(self.weights.keys() - read, IDLE_TENSORS)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.weights:
            fail(f"the model has no weight {name!r}.")
        return as_float32(name, self.weights[name])

    @functools.cached_property
    def head_name(self) -> str:
        """As in transformers, a head that differs from the embedding is not tied to it."""
        head = self.weights.get("lm_head.weight")
        is_same = head is None or np.array_equal(head, self.weights.get("wte.weight"))
        is_tied = is_same and self.config.get("tie_word_embeddings", True)
        return "wte.weight" if is_tied else "lm_head.weight"

    def layer_norm(self, name: str, device: Device) -> Any:
        gamma, beta = (Tensor(self[f"{name}.{p}"], device=device) for p in ("weight", "bias"))
        epsilon = self.config["layer_norm_epsilon"]
        return lambda x: F.layer_norm(x, gamma, beta, epsilon)


def linear(weight: np.ndarray, bias: np.ndarray, device: Device) -> Any:
    matrix, offset = Tensor(weight, device=device), Tensor(bias, device=device)
    return lambda x: F.matmul(x, matrix) + offset


class Block:
    """A transformer block, or one of `parts` slices of its heads and hidden units.

    The results of `attention`, and those of `mlp`, add up over the parts to the whole block's.
    """

    def __init__(
        self, checkpoint: Checkpoint, layer: int, device: Device, part: int = 0, parts: int = 1
    ) -> None:
        def projections(first: str, second: str, groups: int, units: int) -> tuple[Any, Any]:
            """Returns this part's columns of one linear layer, and its rows of the next."""

            def share(array: np.ndarray, *shape: int) -> np.ndarray:
                return np.array_split(array.reshape(*shape, units, -1), parts, len(shape))[part]

            first, second = f"h.{layer}.{first}", f"h.{layer}.{second}"
            columns = share(checkpoint[f"{first}.weight"], width, groups).reshape(width, -1)
            rows = share(checkpoint[f"{second}.weight"]).reshape(-1, width)
            return (
                linear(columns, share(checkpoint[f"{first}.bias"], groups).ravel(), device),
                linear(rows, checkpoint[f"{second}.bias"] * (part == 0), device),
            )

        config = checkpoint.config
        width, heads = config["n_embd"], config["n_head"]
        self.layer = layer
        self.heads = len(np.array_split(range(heads), parts)[part])
        self.head_width = width // heads
        self.scale = self.head_width**-0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            self.scale /= layer + 1
        self.activation = ACTIVATIONS[config["activation_function"]]
        self.attention_norm = checkpoint.layer_norm(f"h.{layer}.ln_1", device)
        self.mlp_norm = checkpoint.layer_norm(f"h.{layer}.ln_2", device)
        self.to_heads, self.from_heads = projections("attn.c_attn", "attn.c_proj", 3, heads)
        units = config.get("n_inner") or 4 * width
        self.to_hidden, self.from_hidden = projections("mlp.c_fc", "mlp.c_proj", 1, units)

    def attention(self, x: Tensor, cache: KVCache) -> Tensor:
        batch, length, _ = x.shape
        heads = self.to_heads(self.attention_norm(x))
        heads = F.reshape(heads, [batch, length, 3 * self.heads, self.head_width])
        mixed = cache.attend(self.layer, *F.chunk(heads, 3, axis=2), scale=self.scale)
        return self.from_heads(F.reshape(mixed, [batch, length, self.heads * self.head_width]))

    def mlp(self, x: Tensor) -> Tensor:
        return self.from_hidden(self.activation(self.to_hidden(self.mlp_norm(x))))


class Sizes:
    """What a `_text.Decoder` tells of itself, for GPT-2 on any number of devices."""

    def __init__(self, checkpoint: Checkpoint, devices: list[Device]) -> None:
        self.config, self.devices = checkpoint.config, devices
        self.max_positions = self.config["n_positions"]
        self.vocabulary = len(checkpoint["wte.weight"])

    def new_cache(self, capacity: int, batch: int = 1) -> KVCache:
        layers, heads, width = (self.config[name] for name in ("n_layer", "n_head", "n_embd"))
        options = {"batch": batch, "dtype": DType.float32, "device": self.devices}
        return KVCache(layers, heads, width // heads, capacity, **options)


class GPT2(Sizes):
    """The whole model on one device."""

    def __init__(self, folder: Path) -> None:
        checkpoint, (_, device) = Checkpoint(folder), defaults()
        super().__init__(checkpoint, [device])
        self.tokens = self.head = Tensor(checkpoint["wte.weight"], device=device)
        if checkpoint.head_name != "wte.weight":
            self.head = Tensor(checkpoint[checkpoint.head_name], device=device)
        self.positions = Tensor(checkpoint["wpe.weight"], device=device)
        self.blocks = [Block(checkpoint, i, device) for i in range(checkpoint.config["n_layer"])]
        self.final_norm = checkpoint.layer_norm("ln_f", device)

    def __call__(self, tokens: Tensor, cache: KVCache) -> Tensor:
        x = F.gather(self.tokens, tokens, axis=0)
        x = x + F.gather(self.positions, cache.positions(tokens), axis=0)
        for block in self.blocks:
            x = x + block.attention(x, cache)
            x = x + block.mlp(x)
        return F.tensordot(self.final_norm(cache.last(x)), self.head, (1, 1))


def run(options: argparse.Namespace, load: Callable[[Path], _text.Decoder]) -> None:
    _text.prepare(options)
    folder = model_folder(options.model)
    _text.continue_prompt(load(folder), folder, options)


def main(arguments: list[str] | None = None) -> None:
    run(_text.argument_parser(__doc__, DEFAULT_MODEL).parse_args(arguments), GPT2)


if __name__ == "__main__":
    use_compilation_cache()
    main()
