"""Continues a prompt with GPT-2, written with `F` and compiled with an in-place key-value cache."""

import functools
from pathlib import Path
from typing import Any

import _generation
import numpy as np
from _common import fail, load_config, load_weights, use_compilation_cache

from maxjax import BufferType, Dim, DType, Tensor
from maxjax import functional as F
from maxjax.driver import Device
from maxjax.tensor import defaults

DEFAULT_MODEL = "distilbert/distilgpt2"

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Checkpoint:
    """The configuration and the float32 weights in a model's folder."""

    def __init__(self, folder: Path) -> None:
        self.config: dict[str, Any] = load_config(folder)
        if (kind := self.config.get("model_type")) != "gpt2":
            fail(f"the model's type is {kind!r}, but this example runs 'gpt2'.")
        if (activation := self.config.get("activation_function")) not in ACTIVATIONS:
            fail(f"the activation {activation!r} is none of {', '.join(ACTIVATIONS)}.")
        self.weights = {k.removeprefix("transformer."): v for k, v in load_weights(folder).items()}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.weights:
            fail(f"the model has no weight {name!r}.")
        return self.weights[name].astype(np.float32, copy=False)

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
        self.device = device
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

    def cache_types(self, capacity: Dim) -> list[BufferType]:
        sizes = self.heads, capacity, self.head_width
        return [_generation.cache_type(DType.float32, *sizes, self.device)] * 2

    def attention(self, x: Tensor, start: Tensor, caches: list[Tensor]) -> Tensor:
        length = x.shape[0]
        heads = self.to_heads(self.attention_norm(x))
        heads = F.reshape(heads, [1, length, 3 * self.heads, self.head_width])
        query, key, value = F.chunk(heads, 3, axis=2)
        mixed = _generation.cached_attention(query, key, value, caches, start, self.scale)
        return self.from_heads(F.reshape(mixed, [length, self.heads * self.head_width]))

    def mlp(self, x: Tensor) -> Tensor:
        return self.from_hidden(self.activation(self.to_hidden(self.mlp_norm(x))))


class Embeddings:
    """Both ends of the model: from tokens to the first block, and from the last to logits."""

    def __init__(self, checkpoint: Checkpoint, device: Device) -> None:
        self.device = device
        self.max_positions = checkpoint.config["n_positions"]
        self.tokens = self.head = Tensor(checkpoint["wte.weight"], device=device)
        if not checkpoint.config.get("tie_word_embeddings", True):
            self.head = Tensor(checkpoint["lm_head.weight"], device=device)
        self.positions = Tensor(checkpoint["wpe.weight"], device=device)
        self.final_norm = checkpoint.layer_norm("ln_f", device)

    def embed(self, tokens: Tensor, start: Tensor) -> Tensor:
        positions = _generation.positions(start, tokens.shape[0], self.device)
        return F.gather(self.tokens, tokens, axis=0) + F.gather(self.positions, positions, axis=0)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.tensordot(self.final_norm(hidden), self.head, (0, 1))


class GPT2(Embeddings):
    """The whole model on one device: a `_generation.Decoder`."""

    def __init__(self, folder: Path) -> None:
        checkpoint, (_, device) = Checkpoint(folder), defaults()
        super().__init__(checkpoint, device)
        self.blocks = [Block(checkpoint, i, device) for i in range(checkpoint.config["n_layer"])]

    def cache_types(self, capacity: Dim) -> list[BufferType]:
        return [type for block in self.blocks for type in block.cache_types(capacity)]

    def hidden_states(self, tokens: Tensor, start: Tensor, caches: list[Tensor]) -> Tensor:
        x = self.embed(tokens, start)
        for layer, block in enumerate(self.blocks):
            x = x + block.attention(x, start, caches[2 * layer : 2 * layer + 2])
            x = x + block.mlp(x)
        return x


def main(arguments: list[str] | None = None) -> None:
    options = _generation.argument_parser(__doc__, DEFAULT_MODEL).parse_args(arguments)
    _generation.run(options, GPT2)


if __name__ == "__main__":
    use_compilation_cache()
    main()
