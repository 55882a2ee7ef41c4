"""Reads a `config.json` as transformers does."""

from collections.abc import Mapping

from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.models._config import Config, LayerConfig, Options, Rotary, check_architecture

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"

# The types of model that run, each with what transformers takes for a key that a file lacks.
_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 2**17, "num_key_value_heads": 8},
    "ministral": {"max_position_embeddings": 2**17, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 2**15},
    "qwen3": {"max_position_embeddings": 2**15, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 2**15, "num_key_value_heads": 4},
    "gemma3_text": {
        "head_dim": 256,
        "max_position_embeddings": 2**17,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
    },
}

# The one value of each option that is implemented.
_IMPLEMENTED = {
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
    "use_bidirectional_attention": False,
}


def read_config(given: Mapping[str, object]) -> Config:
    Options(given).require(_IMPLEMENTED)
    if given.get("model_type") == "gemma3":  # its text model, without the one for images
        given = Options(given).get("text_config", dict) | {"model_type": "gemma3_text"}
    kind = check_architecture(given.get("model_type"), _DEFAULTS)
    keys, is_gemma = Options({**_DEFAULTS[kind], "sliding_window": 4096, **given}), "gemma" in kind
    activation = {"hidden_activation": "gelu_pytorch_tanh"} if is_gemma else {"hidden_act": "silu"}
    keys.require(_IMPLEMENTED | activation)
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    head_dim, kinds = keys.size("head_dim", width // heads), _layer_types(kind, keys)
    stretches = {each: _stretch(keys, each if is_gemma else None) for each in dict.fromkeys(kinds)}
    rotaries = {
        x: Rotary.of(head_dim, y.number("rope_theta"), y.given) for x, y in stretches.items()
    }
    sparse = _sparse_layers(keys) if kind == "qwen3_moe" else set()
    layers = (
        LayerConfig(
            rotaries[x], keys.size("sliding_window") if x == _SLIDING else None, i in sparse
        )
        for i, x in enumerate(kinds)
    )
    has_cap = is_gemma and "final_logit_softcapping" in keys
    return Config(
        architecture=kind,
        vocabulary=keys.size("vocab_size"),
        context=max(keys.size("max_position_embeddings"), *map(stretched, stretches.values())),
        width=width,
        heads=heads,
        key_heads=keys.size("num_key_value_heads", heads),
        head_dim=head_dim,
        units=keys.size("intermediate_size"),
        layers=tuple(layers),
        epsilon=keys.number("rms_norm_eps", 1e-6),
        scale=(keys.number("query_pre_attn_scalar") if is_gemma else head_dim) ** -0.5,
        is_tied=keys.flag("tie_word_embeddings"),
        extras=_biases(kind, keys),
        has_head_norms=is_gemma or kind.startswith("qwen3"),
        experts=_experts(keys) if sparse else 0,
        experts_used=keys.size("num_experts_per_tok", 8) if sparse else 0,
        expert_units=keys.size("moe_intermediate_size", 768) if sparse else 0,
        normalizes_shares=keys.flag("norm_topk_prob"),
        is_gemma=is_gemma,
        logit_cap=keys.number("final_logit_softcapping") if has_cap else None,
    )


def stretched(stretch: Options) -> int:
    """Returns the context that YaRN gives. A file may still have the length from before it."""
    is_yarn = stretch.given.get("rope_type") == "yarn"
    return int(stretch.number("factor") * stretch.number(_ORIGINAL)) if is_yarn else 0


def _stretch(keys: Options, layer_type: str | None) -> Options:
    """Returns the rotary options, of all layers or of Gemma's layers of one type.

    transformers has kept them under several names. `rope_scaling` hides the newer.
    """
    older, newer = (keys.get(name, dict, {}) for name in ("rope_scaling", "rope_parameters"))
    given, base = older or newer, keys.number("rope_theta", 10_000)
    if layer_type == _FULL:
        given, base = Options(newer).get(_FULL, dict, {}) | older, keys.number("rope_theta", 1e6)
    elif layer_type == _SLIDING:
        given = Options(newer).get(_SLIDING, dict, {})
        base = keys.number("rope_local_base_freq", 1e4)
    if any(isinstance(x, dict) for x in given.values()):
        raise UnsupportedError(
            f"config.json's rope_parameters are {given!r}, but must be one set for all layers."
        )
    longest = keys.size("max_position_embeddings")
    usual = {"rope_type": given.get("type") or "default", "rope_theta": base, _ORIGINAL: longest}
    stretch = Options(usual | Options(given).given)
    stretch.require(_IMPLEMENTED)
    stretch.given[_ORIGINAL] = original = keys.number(_ORIGINAL, stretch.number(_ORIGINAL))
    if stretch.given["rope_type"] == "yarn":
        stretch.given.setdefault("factor", longest / original)
    return stretch


def _layer_types(kind: str, keys: Options) -> list[str]:
    layers = range(keys.size("num_hidden_layers"))
    slides = kind != "llama" and bool(keys.get("sliding_window", int, 0))
    slides &= keys.flag("use_sliding_window") or not kind.startswith("qwen")
    first = keys.get("max_window_layers", int, 28) if kind in ("qwen2", "qwen3") else 0
    period = keys.size("sliding_window_pattern", 6) if "gemma" in kind else len(layers) + 1
    usual = [_SLIDING if slides and i >= first and (i + 1) % period else _FULL for i in layers]
    if len(kinds := keys.get("layer_types", list, usual)) != len(layers):
        raise ArgumentError(f"config.json has {len(layers)} layers, but {len(kinds)} layer_types.")
    for each in kinds:
        if each not in (_FULL, _SLIDING):
            raise UnsupportedError(
                f"config.json's layer_types has {each!r}, not {_FULL} or {_SLIDING}."
            )
        if each == _SLIDING and not slides:
            raise ArgumentError(
                f"config.json's layer_types has {each!r}, but it uses no sliding_window."
            )
    return kinds


def _experts(keys: Options) -> int:
    return keys.get("num_local_experts", int, keys.get("num_experts", int, 128))


def _sparse_layers(keys: Options) -> set[int]:
    step, count = keys.size("decoder_sparse_step", 1), keys.size("num_hidden_layers")
    dense = keys.get("mlp_only_layers", list, [])
    return {i for i in range(step - 1, count, step) if _experts(keys) > 0 and i not in dense}


def _biases(kind: str, keys: Options) -> frozenset[str]:
    parts = []
    if kind == "qwen2":
        parts += [f"self_attn.{x}" for x in "qkv"]
    elif not kind.endswith("stral") and keys.flag("attention_bias"):
        parts += [f"self_attn.{x}" for x in "qkvo"]
    if kind == "llama" and keys.flag("mlp_bias"):
        parts += [f"mlp.{x}" for x in ("gate", "up", "down")]
    layers = range(keys.size("num_hidden_layers"))
    return frozenset(f"layers.{i}.{part}_proj.bias" for i in layers for part in parts)
