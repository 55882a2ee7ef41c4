"""Continues a prompt, or chats, with Llama, Mistral, Qwen2 or Qwen3, built from `nn` layers."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import _chat
import _gguf
import _text
from _common import (
    Config,
    fail,
    first_line,
    load_config,
    load_into,
    load_tokenizer,
    model_folder,
    open_weights,
    use_compilation_cache,
)
from _llama_config import completed

from maxjax import DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.graph.weights import GGUFWeights
from maxjax.nn.kv_cache import KVCache
from maxjax.nn.quantization import quantize
from maxjax.nn.rope import rope, scaling
from maxjax.tensor import default_dtype, defaults

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Rotary frequencies are no parameters: they come from the configuration.
IDLE_TENSORS = r"rope_freqs\.weight|.*rotary_emb\.inv_freq"

Rotate = Callable[[Tensor], Tensor]


class ScaledLinear(nn.Linear):
    """A GGUF file may keep a factor of a matrix beside it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.scale = Tensor.ones([1])

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.scale


def linear(config: Config, name: str, inputs: int, outputs: int) -> nn.Linear:
    """Returns the projection of this name, with the bias or else the scale that the model has."""
    has_bias, has_scale = (f"{name}.{extra}" in config["extras"] for extra in ("bias", "scale"))
    if has_scale and not has_bias:
        return ScaledLinear(inputs, outputs)
    return nn.Linear(inputs, outputs, bias=has_bias)


class Attention(nn.Module):
    """Each key and value head serves a group of query heads."""

    def __init__(self, config: Config, layer: int) -> None:
        width, kind = config["hidden_size"], config["model_type"]
        name = f"layers.{layer}.self_attn"
        self.layer, self.window = layer, config["windows"][layer]
        self.head_width, self.has_norms = config["head_dim"], kind == "qwen3"
        queries = config["num_attention_heads"] * self.head_width
        keys = config["num_key_value_heads"] * self.head_width
        self.q_proj = linear(config, f"{name}.q_proj", width, queries)
        self.k_proj = linear(config, f"{name}.k_proj", width, keys)
        self.v_proj = linear(config, f"{name}.v_proj", width, keys)
        self.o_proj = linear(config, f"{name}.o_proj", queries, width)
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
    def __init__(self, config: Config, layer: int) -> None:
        width, units, name = (
            config["hidden_size"],
            config["intermediate_size"],
            f"layers.{layer}.mlp",
        )
        self.gate_proj = linear(config, f"{name}.gate_proj", width, units)
        self.up_proj = linear(config, f"{name}.up_proj", width, units)
        self.down_proj = linear(config, f"{name}.down_proj", units, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = GatedMLP(config, layer)

    def forward(self, x: Tensor, rotate: Rotate, cache: KVCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """All that a checkpoint holds, under the checkpoint's names."""

    def __init__(self, config: Config) -> None:
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nn.Embedding(vocabulary, dim=width)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = linear(config, "lm_head", width, vocabulary)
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
            try:
                config, rename = completed(_gguf.read_config(weights)), _gguf.renamed
            except MaxjaxError as error:
                fail(first_line(error))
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
            rates, gain = scaling.frequencies(config["head_dim"], rotary["rope_theta"], rotary)
            with F.lazy(), default_dtype(self.dtype):
                self.model = Transformer(config)
            if encoding:
                quantize(self.model, encoding)
        except MaxjaxError as error:
            fail(first_line(error))
        load_into(self.model, weights, rename, IDLE_TENSORS)
        self.gain = gain * config["rope_gain"]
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
        start = _gguf.start_tokens(model.metadata)
    else:
        tokenizer, stop_tokens = load_tokenizer(path), _text.end_tokens(path)
        template, start = options.chat and _chat.folder_template(path), []
        if template:
            stop_tokens += _chat.turn_ends(path, tokenizer)
    writer = _text.Writer(model, tokenizer, stop_tokens, options)
    if template:
        with contextlib.suppress(KeyboardInterrupt):
            _chat.converse(writer, template, start)
    else:
        writer.continue_prompt()


if __name__ == "__main__":
    use_compilation_cache()
    main()
