"""Continues a prompt with a Llama model, built from `nn` layers, with an in-place cache."""

from pathlib import Path
from typing import Any

import _generation
from _common import fail, first_line, load_config, load_weights, use_compilation_cache

from maxjax import BufferType, Dim, DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.nn.rope import rope
from maxjax.tensor import default_dtype, defaults

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The one value of each option that is implemented here.
IMPLEMENTED = {"hidden_act": "silu", "rope_type": "default", "quantization_config": None}


def read_config(folder: Path) -> dict[str, Any]:
    """Returns a model's configuration, with Llama's defaults in its gaps."""
    config = {name: value for name, value in load_config(folder).items() if value is not None}
    if (kind := config.get("model_type")) != "llama":
        fail(f"the model's type is {kind!r}, but this example runs 'llama'.")
    # transformers has kept the rotary options under several names.
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rotary.get("type", "default"), **rotary}
    for name, wanted in IMPLEMENTED.items():
        if config.get(name, wanted) != wanted:
            fail(f"the model's {name} is {config[name]!r}, but this example needs {wanted!r}.")
    return {
        "attention_bias": False,
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "max_position_embeddings": 2048,
        "mlp_bias": False,
        "num_key_value_heads": config["num_attention_heads"],
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    } | config


class Attention(nn.Module):
    """Each key and value head serves a group of query heads."""

    def __init__(self, config: dict[str, Any]) -> None:
        width, bias = config["hidden_size"], config["attention_bias"]
        self.head_width = config["head_dim"]
        queries = config["num_attention_heads"] * self.head_width
        keys = config["num_key_value_heads"] * self.head_width
        self.q_proj = nn.Linear(width, queries, bias=bias)
        self.k_proj = nn.Linear(width, keys, bias=bias)
        self.v_proj = nn.Linear(width, keys, bias=bias)
        self.o_proj = nn.Linear(queries, width, bias=bias)

    def forward(self, x: Tensor, start: Tensor, rotary: nn.Module, caches: list[Tensor]) -> Tensor:
        length = x.shape[0]
        query, key, value = (
            projection(x).reshape([1, length, -1, self.head_width])
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = rotary(query, start), rotary(key, start)
        mixed = _generation.cached_attention(query, key, value, caches, start)
        return self.o_proj(mixed.reshape([length, -1]))


class GatedMLP(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        width, units, bias = config["hidden_size"], config["intermediate_size"], config["mlp_bias"]
        self.gate_proj = nn.Linear(width, units, bias=bias)
        self.up_proj = nn.Linear(width, units, bias=bias)
        self.down_proj = nn.Linear(units, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = GatedMLP(config)

    def forward(self, x: Tensor, start: Tensor, rotary: nn.Module, caches: list[Tensor]) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), start, rotary, caches)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """All that a checkpoint holds, under the checkpoint's names."""

    def __init__(self, config: dict[str, Any]) -> None:
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        self.embed_tokens = nn.Embedding(vocabulary, dim=width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(
        self, tokens: Tensor, start: Tensor, rotary: nn.Module, caches: list[Tensor]
    ) -> Tensor:
        x = self.embed_tokens(tokens)
        for number, layer in enumerate(self.layers):
            x = layer(x, start, rotary, caches[2 * number : 2 * number + 2])
        return x


class Llama:
    """The weights in a folder, and the rotary table that they lack: a `_generation.Decoder`."""

    def __init__(self, folder: Path, dtype: DType = DType.bfloat16) -> None:
        self.config = config = read_config(folder)
        self.dtype, self.device = defaults(dtype)
        self.max_positions = config["max_position_embeddings"]
        with F.lazy(), default_dtype(dtype):
            self.model = Transformer(config)
        state = {
            name.removeprefix("model."): F.cast(array, dtype)
            for name, array in load_weights(folder).items()
        }
        try:
            self.model.load_state_dict(state, strict=False)  # older files also hold frequencies
        except MaxjaxError as error:
            fail(first_line(error))
        self.rotary = nn.TransposedRotaryEmbedding(
            rope.positional_embedding(config["head_dim"], config["rope_theta"], self.max_positions)
        )

    def cache_types(self, capacity: Dim) -> list[BufferType]:
        sizes = self.config["num_key_value_heads"], capacity, self.config["head_dim"]
        cache = _generation.cache_type(self.dtype, *sizes, self.device)
        return [cache] * (2 * len(self.model.layers))

    def hidden_states(self, tokens: Tensor, start: Tensor, caches: list[Tensor]) -> Tensor:
        return self.model(tokens, start, self.rotary, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(self.model.norm(hidden)).cast(DType.float32)


def main(arguments: list[str] | None = None) -> None:
    parser = _generation.argument_parser(__doc__, DEFAULT_MODEL)
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16",
        help="of the weights and the cache: %(default)s by default, but float32 is faster on a CPU",
    )
    options = parser.parse_args(arguments)
    _generation.run(options, lambda folder: Llama(folder, DType[options.dtype]))


if __name__ == "__main__":
    use_compilation_cache()
    main()
