"""Reads a GGUF file's keys as llama.cpp does. Each of the architecture's is applied or refused."""

from collections.abc import Mapping

import numpy as np

from maxjax._checkpoints.stored import StoredTensor
from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.models._config import Config, LayerConfig, Options, Rotary, check_architecture
from maxjax.models._folder_config import stretched

# What transformers calls each architecture. Mistral's files say that they are Llama's.
_ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
}
_STRETCH = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",  # the older name, which the next overrules
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Keys that change no logit, and keys that change none while they have this value.
_IDLE = "pooling_type", "rope.scaling.finetuned", "tensor_data_layout", "vocab_size"
_IDLE_AT = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "expert_shared_feed_forward_length": 0,
    "rope.scaling.yarn_log_multiplier": 0,
    "use_parallel_residual": False,
}
_GEMMA_27B_LAYERS = 62  # no key says that this one size scales its scores in another way


def read_config(metadata: Mapping[str, object], tensors: Mapping[str, StoredTensor]) -> Config:
    """The tensors have the names of a `Decoder`'s parameters."""
    kind = check_architecture(metadata.get("general.architecture"), _ARCHITECTURES)
    if "embed_tokens.weight" not in tensors:
        raise ArgumentError("the file has no token_embd.weight, so it is no language model.")
    prefix, is_gemma, has_experts = f"{kind}.", kind == "gemma3", kind == "qwen3moe"
    keys = Options(
        {x.removeprefix(prefix): y for x, y in metadata.items() if x.startswith(prefix)}, "the file"
    )
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    count, context = keys.size("block_count"), keys.size("context_length")
    head_dim, stretch = keys.size("attention.key_length", width // heads), _stretch(keys, context)
    rotary = _rotary(keys, head_dim, stretch, tensors)._replace(adjacent=kind == "llama")
    layers = [LayerConfig(rotary, None, has_experts)] * count
    window = keys.get("attention.sliding_window", int, 0)
    if is_gemma and window:
        period = keys.size("attention.sliding_window_pattern", 6)
        local = LayerConfig(Rotary.of(head_dim, keys.number("rope.freq_base_swa", 1e4)), window)
        layers = [local if (i + 1) % period else x for i, x in enumerate(layers)]
    elif window < context:
        keys.require({"attention.sliding_window": 0})
    if not has_experts:
        keys.require({"expert_count": 0, "expert_used_count": 0})
    units = keys.size("feed_forward_length")
    used = keys.size("expert_used_count") if has_experts else 0
    has_cap = is_gemma and keys.get("final_logit_softcapping", object, 0)
    config = Config(
        architecture=_ARCHITECTURES[kind],
        vocabulary=tensors["embed_tokens.weight"].shape[0],
        context=max(context, stretched(stretch)),
        width=width,
        heads=heads,
        key_heads=keys.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        units=units,
        layers=tuple(layers),
        epsilon=keys.number("attention.layer_norm_rms_epsilon", 1e-6),
        scale=(width // heads if is_gemma and count == _GEMMA_27B_LAYERS else head_dim) ** -0.5,
        is_tied="lm_head.weight" not in tensors,
        extras=frozenset(name for name in tensors if name.endswith((".bias", ".scale"))),
        has_head_norms=is_gemma or kind.startswith("qwen3"),
        experts=keys.size("expert_count") if has_experts else 0,
        experts_used=used,
        expert_units=keys.size("expert_feed_forward_length", units // used) if has_experts else 0,
        normalizes_shares=True,
        is_gemma=is_gemma,
        logit_cap=keys.number("final_logit_softcapping") if has_cap else None,
    )
    keys.require(_IDLE_AT | {"attention.value_length": head_dim, "rope.dimension_count": head_dim})
    for key in sorted(keys.given.keys() - keys.read - {*_IDLE}):
        raise UnsupportedError(
            f"the file's {key} is not implemented: it is {keys.given[key]!r:.80}."
        )
    return config


def _stretch(keys: Options, context: int) -> Options:
    """To llama.cpp, a factor without a type is linear, and a factor of 0 is none."""
    given = {theirs: keys.get(ours, object) for ours, theirs in _STRETCH.items() if ours in keys}
    usual = {"rope_type": "linear", "original_max_position_embeddings": context}
    is_none = given.get("rope_type") == "none"
    return Options(
        {} if is_none else usual | given | {"factor": given.get("factor") or 1}, keys.source
    )


def _rotary(
    keys: Options, dim: int, stretch: Options, tensors: Mapping[str, StoredTensor]
) -> Rotary:
    """llama.cpp's converter stores Llama 3's scaling as a tensor of divisors."""
    frequencies, gain, _ = Rotary.of(dim, keys.number("rope.freq_base", 1e4), stretch.given)
    if divisors := tensors.get("rope_freqs.weight"):
        if divisors.shape != (dim // 2,):
            raise ArgumentError(f"the file's rope_freqs.weight must have {dim // 2} elements.")
        frequencies = tuple((np.array(frequencies, np.float32) / divisors.read()).tolist())
    return Rotary(frequencies, gain * keys.number("rope.scaling.attn_factor", 1))
