"""Continues a prompt, or chats, with Llama, Mistral, Qwen2 or Qwen3, built from `nn` layers."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _chat
import _gguf
import _text
from _common import (
    fail,
    first_line,
    load_config,
    load_tokenizer,
    model_folder,
    open_weights,
    use_compilation_cache,
)

from maxjax import DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.graph.weights import GGUFWeights
from maxjax.nn.kv_cache import KVCache
from maxjax.nn.quantization import quantize
from maxjax.nn.rope import rope, scaling
from maxjax.tensor import default_dtype, defaults

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_TYPES = "llama", "mistral", "qwen2", "qwen3"
SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"

# The one value of each option that is implemented here.
IMPLEMENTED = {"hidden_act": "silu", "partial_rotary_factor": 1, "quantization_config": None}

Rotate = Callable[[Tensor], Tensor]


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's configuration, with Llama's defaults in its gaps."""
    config = {name: value for name, value in given.items() if value is not None}
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        fail(f"the model's type is {kind!r}, but this example runs {', '.join(MODEL_TYPES)}.")
    if missing := [name for name in SIZES if name not in config]:
        fail(f"the model's configuration lacks {', '.join(missing)}.")
    # transformers has kept the rotary options under several names.
    rotary = config.get("rope_parameters", {}) | config.get("rope_scaling", {})
    if "type" in rotary:
        rotary["rope_type"] = rotary["type"]
    for name, wanted in IMPLEMENTED.items():
        if (value := (config | rotary).get(name, wanted)) != wanted:
            fail(f"the model's {name} is {value!r}, but this example needs {wanted!r}.")
    config = {
        "attention_bias": False,
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "num_key_value_heads": config["num_attention_heads"],
        "rms_norm_eps": 1e-6,
        "rope_adjacent": False,
        "rope_divisors": 1,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    } | config
    usual = {
        "rope_theta": config["rope_theta"],
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    return config | {"rope_scaling": usual | rotary}


def window_of(config: dict[str, Any], layer: int) -> int | None:
    """Returns how many positions a layer's queries see, if not all."""
    if config["model_type"].startswith("qwen"):
        kinds, first = config.get("layer_types"), config.get("max_window_layers", 28)
        slides = kinds[layer] == "sliding_attention" if kinds else layer >= first
        if not (slides and config.get("use_sliding_window")):
            return None
    return config.get("sliding_window") or None


class Attention(nn.Module):
    """Each key and value head serves a group of query heads."""

    def __init__(self, config: dict[str, Any], layer: int) -> None:
        width, kind = config["hidden_size"], config["model_type"]
        bias = config["attention_bias"] or kind == "qwen2"
        self.layer, self.window = layer, window_of(config, layer)
        self.head_width, self.has_norms = config["head_dim"], kind == "qwen3"
        queries = config["num_attention_heads"] * self.head_width
        keys = config["num_key_value_heads"] * self.head_width
        self.q_proj = nn.Linear(width, queries, bias=bias)
        self.k_proj = nn.Linear(width, keys, bias=bias)
        self.v_proj = nn.Linear(width, keys, bias=bias)
        self.o_proj = nn.Linear(queries, width, bias=bias and kind != "qwen2")
        if self.has_norms:
            self.q_norm = nn.RMSNorm(self.head_width, config["rms_norm_eps"])
            self.k_norm = nn.RMSNorm(self.head_width, config["rms_norm_eps"])

    def forward(self, x: Tensor, rotate: Rotate, cache: KVCache) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = (
            projection(x).reshape([batch, length, -1, self.head_width])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.has_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        mixed = cache.attend(self.layer, rotate(query), rotate(key), value, window=self.window)
        return self.o_proj(mixed.reshape([batch, length, -1]))


class GatedMLP(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        width, units, bias = config["hidden_size"], config["intermediate_size"], config["mlp_bias"]
        self.gate_proj = nn.Linear(width, units, bias=bias)
        self.up_proj = nn.Linear(width, units, bias=bias)
        self.down_proj = nn.Linear(units, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any], layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = GatedMLP(config)

    def forward(self, x: Tensor, rotate: Rotate, cache: KVCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """All that a checkpoint holds, under the checkpoint's names."""

    def __init__(self, config: dict[str, Any]) -> None:
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nn.Embedding(vocabulary, dim=width)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, rotate: Rotate, cache: KVCache) -> Tensor:
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, rotate, cache)
        return x


class Llama:
    """The weights in a folder or a GGUF file, and the rotary frequencies: a `_text.Decoder`."""

    def __init__(self, path: Path, dtype: DType | None = None, encoding: str | None = None) -> None:
        config = None if is_gguf(path) else completed(load_config(path))
        weights = open_weights(path)
        if isinstance(weights, GGUFWeights):
            config, rename = completed(_gguf.read_config(weights)), _gguf.renamed
        else:
            rename = lambda name: name.removeprefix("model.")  # noqa: E731
        self.config, self.metadata = config, weights.metadata
        self.max_positions, self.vocabulary = (
            config["max_position_embeddings"],
            config["vocab_size"],
        )
        usual = DType.float32 if encoding or is_gguf(path) else DType.bfloat16
        self.dtype, self.device = defaults(dtype or usual)
        try:
            rotary = config["rope_scaling"]
            rates, self.gain = scaling.frequencies(config["head_dim"], rotary["rope_theta"], rotary)
            with F.lazy(), default_dtype(self.dtype):
                self.model = Transformer(config)
            if encoding:
                quantize(self.model, encoding)
            state = {rename(name): tensor for name, tensor in weights.items()}
            self.model.load_state_dict(state, strict=False)  # some files also hold frequencies
        except MaxjaxError as error:
            fail(first_line(error))
        self.frequencies = Tensor(rates / config["rope_divisors"], device=self.device)

    def new_cache(self, capacity: int, batch: int = 1) -> KVCache:
        sizes = map(self.config.get, ("num_hidden_layers", "num_key_value_heads", "head_dim"))
        return KVCache(*sizes, capacity, batch=batch, dtype=self.dtype, device=self.device)

    def __call__(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.logits(cache.last(self.hidden_states(tokens, cache)))

    def hidden_states(self, tokens: Tensor, cache: KVCache) -> Tensor:
        angles = cache.positions(tokens).cast(DType.float32)[..., None] * self.frequencies
        cos, sin = F.cos(angles) * self.gain, F.sin(angles) * self.gain
        adjacent = self.config["rope_adjacent"]
        rotate = functools.partial(rope.rotate, cos=cos, sin=sin, adjacent=adjacent)
        return self.model(tokens, rotate, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(self.model.norm(hidden)).cast(DType.float32)


def is_gguf(path: Path) -> bool:
    return path.is_file()


def main(arguments: list[str] | None = None) -> None:
    parser = _text.argument_parser(
        __doc__, DEFAULT_MODEL, "a Hugging Face name, folder or GGUF file"
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of the cache and unquantized weights: bfloat16, or float32 for GGUF and --quantize",
    )
    parser.add_argument(
        "--quantize", choices=["q4_0", "q8_0"], type=str.lower, help="converts the weights at load"
    )
    parser.add_argument(
        "--chat", action="store_true", help="answers each line of stdin, in up to 256 tokens"
    )
    if parser.parse_args(arguments).chat:
        parser.set_defaults(prompt=None, max_new_tokens=256)
    options = parser.parse_args(arguments)
    _text.prepare(options)
    path = model_folder(options.model)
    model = Llama(path, options.dtype and DType[options.dtype], options.quantize)
    if is_gguf(path):
        tokenizer = _gguf.read_tokenizer(model.metadata)
        stop_tokens = _gguf.end_tokens(model.metadata, tokenizer)
        template = options.chat and _chat.gguf_template(model.metadata)
    else:
        tokenizer, stop_tokens = load_tokenizer(path), _text.end_tokens(path)
        template = options.chat and _chat.folder_template(path)
    writer = _text.Writer(model, tokenizer, stop_tokens, options)
    del model  # the compiled step has repacked its weights
    if template:
        with contextlib.suppress(KeyboardInterrupt):
            _chat.converse(writer, template)
    else:
        writer.continue_prompt()


if __name__ == "__main__":
    use_compilation_cache()
    main()
