"""Reads the configuration of a Llama, Mistral or Qwen model as transformers does."""

from _common import Config, fail, require

SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"

# The one value of each option that is implemented here.
IMPLEMENTED = {
    "hidden_act": "silu",
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
}

# The types of model that run, each with the length that it takes if its file gives none.
_LENGTHS = {"llama": 2048, "mistral": 2**17, "ministral": 2**17, "qwen2": 2**15, "qwen3": 2**15}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def completed(given: Config) -> Config:
    """Returns a configuration without gaps.

    It gains `windows`, how many positions each layer sees if not all, and `extras`, the names of
    the biases and scales that the projections have.
    """
    config = Config({name: value for name, value in given.items() if value is not None})
    check_type(kind := config.get("model_type"))
    if missing := [name for name in SIZES if name not in config]:
        fail(f"the model's configuration lacks {', '.join(missing)}.")
    for name in (*SIZES, "head_dim", "num_key_value_heads", "max_position_embeddings"):
        if not (isinstance(size := config.get(name, 1), int) and size > 0):
            fail(f"the model's {name} is {size!r}, but must be a positive integer.")
    usual = {
        "extras": _biases(config),
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "max_position_embeddings": _LENGTHS[kind],
        "num_key_value_heads": config["num_attention_heads"],
        "rms_norm_eps": 1e-6,
        "rope_adjacent": False,
        "rope_divisors": 1,
        "rope_gain": 1,
        "tie_word_embeddings": False,
    }
    config = Config(usual | config)
    config["rope_scaling"] = rotary = _rotary(config)
    require(config | rotary, IMPLEMENTED)
    if rotary["rope_type"] == "yarn":  # a file may still give the length from before the stretch
        stretched = int(rotary["factor"] * rotary["original_max_position_embeddings"])
        config["max_position_embeddings"] = max(config["max_position_embeddings"], stretched)
    # Only here does null differ from a gap: it means no window.
    config["windows"] = _windows(config, given.get("sliding_window", 4096))
    return config


def check_type(kind: object) -> None:
    if kind not in list(_LENGTHS):
        fail(f"the model's type is {kind!r}, but this example runs {', '.join(_LENGTHS)}.")


def _rotary(config: Config) -> Config:
    """transformers has kept these options under several names. `rope_scaling` hides the newer."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(x, dict) for x in given.values()):
        fail(f"the model's rope_parameters are {given!r}, but must be one set for all layers.")
    longest, original = config["max_position_embeddings"], "original_max_position_embeddings"
    usual = {
        "rope_type": given.get("type") or "default",
        "rope_theta": config.get("rope_theta", 10000.0),
        original: longest,
    }
    rotary = Config(usual | {name: value for name, value in given.items() if value is not None})
    rotary[original] = config.get(original, rotary[original])
    for name in ("rope_theta", "factor", original):
        if not (isinstance(value := rotary.get(name, 1), int | float) and value > 0):
            fail(f"the model's {name} is {value!r}, but must be a positive number.")
    if rotary["rope_type"] == "yarn":
        rotary.setdefault("factor", longest / rotary[original])
    return rotary


def _windows(config: Config, window: int | None) -> list[int | None]:
    kind, layers = config["model_type"], config["num_hidden_layers"]
    first_sliding = 0
    if kind == "llama":
        window = None
    elif kind.startswith("qwen"):
        first_sliding = config.get("max_window_layers", 28)
        window = window if config.get("use_sliding_window") else None
    usual = [_SLIDING if window and i >= first_sliding else _FULL for i in range(layers)]
    kinds = config.get("layer_types", usual)
    if len(kinds) != layers:
        fail(f"the model has {layers} layers, but {len(kinds)} layer_types.")
    for each in kinds:
        if each not in (_FULL, _SLIDING):
            fail(f"the model's layer_types has {each!r}, not {_FULL} or {_SLIDING}.")
        if each == _SLIDING and not window:
            fail(f"the model's layer_types has {each!r}, but it uses no sliding_window.")
    return [window if each == _SLIDING else None for each in kinds]


def _biases(config: Config) -> set[str]:
    kind, parts = config["model_type"], []
    if kind == "qwen2":
        parts += [f"self_attn.{x}" for x in "qkv"]
    elif kind in ("llama", "qwen3") and config.get("attention_bias"):
        parts += [f"self_attn.{x}" for x in "qkvo"]
    if kind == "llama" and config.get("mlp_bias"):
        parts += [f"mlp.{x}" for x in ("gate", "up", "down")]
    layers = range(config["num_hidden_layers"])
    return {f"layers.{i}.{part}_proj.bias" for i in layers for part in parts}
