"""Reads a GGUF file's configuration, tensor names and tokenizer as Hugging Face would have them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from _common import Config, fail, require
from _llama_config import check_type
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from maxjax.graph.weights import GGUFWeights

Metadata = Mapping[str, Any]

_OPTIONS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.scaling.attn_factor": "rope_gain",
}
_SCALING = {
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
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.scaling.yarn_log_multiplier": 0,
    "use_parallel_residual": False,
}
_PARTS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_TURN_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>"),
    *("<|end_of_text|>", "<|endoftext|>", "</s>", "<｜end▁of▁sentence｜>"),
)
# The other names that llama.cpp has for each pre-tokenizer.
_ALIASES = {
    "gpt-2": "phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "qwen2": "deepseek-r1-qwen kormo f2llmv2 megrez stablelm2",
}


def renamed(name: str) -> str:
    return ".".join(_PARTS.get(part, part) for part in name.split("."))


def read_config(file: GGUFWeights) -> Config:
    """Each key of the architecture is applied or refused."""
    check_type(kind := file.metadata.get("general.architecture"))
    if "token_embd.weight" not in file:
        fail("the file has no token_embd.weight, so it is no language model.")
    keys = {
        x.removeprefix(f"{kind}."): y for x, y in file.metadata.items() if x.startswith(f"{kind}.")
    }

    def take(names: dict[str, str]) -> Config:
        return Config({theirs: keys.pop(ours) for ours, theirs in names.items() if ours in keys})

    config, scaling = take(_OPTIONS), take(_SCALING)
    head_width = _head_width(config)
    _refuse_the_rest(keys, config, head_width)
    # To llama.cpp, a factor without a type is linear, and a factor of 0 is none.
    scaling |= {
        "rope_type": scaling.get("rope_type", "linear"),
        "factor": scaling.get("factor") or 1,
    }
    divisors = np.array(file.get("rope_freqs.weight", np.ones(head_width // 2, np.float32)))
    if divisors.shape != (head_width // 2,):
        fail(f"the file's rope_freqs.weight must have {head_width // 2} elements.")
    config |= {
        "model_type": kind,
        "vocab_size": int(file["token_embd.weight"].data().shape[0]),
        "tie_word_embeddings": "output.weight" not in file,
        "extras": {renamed(name) for name in file if name.endswith((".bias", ".scale"))},
        "sliding_window": None,
        "rope_scaling": None if scaling["rope_type"] == "none" else scaling,
        # llama.cpp's converter reorders Llama's heads, and stores Llama 3's scaling as a tensor.
        "rope_adjacent": kind == "llama",
        "rope_divisors": divisors,
    }
    return config


def _head_width(config: Config) -> int:
    for key, name in _OPTIONS.items():
        if isinstance(value := config.get(name), list | str):
            fail(f"the file's {key} is {value!r}, but this example needs one number.")
    return config.get("head_dim") or config["hidden_size"] // (config["num_attention_heads"] or 1)


def _refuse_the_rest(keys: Metadata, config: Config, head_width: int) -> None:
    idle_at = _IDLE_AT | dict.fromkeys(
        ["attention.value_length", "rope.dimension_count"], head_width
    )
    require(keys, idle_at)
    for key, value in keys.items():
        is_wide_window = key == "attention.sliding_window" and (
            not value or (isinstance(value, int) and value >= config["max_position_embeddings"])
        )
        if not (key in idle_at or key in _IDLE or is_wide_window):
            fail(f"this example does not apply the file's {key}, which is {value!r}.")


def special_token(metadata: Metadata, role: str) -> str:
    """Returns the text of the token that has a role, which is empty if none has."""
    tokens, key = metadata["tokenizer.ggml.tokens"], f"tokenizer.ggml.{role}_token_id"
    if key in metadata:
        if not 0 <= metadata[key] < len(tokens):
            fail(f"the file's {key} is {metadata[key]}, but it has {len(tokens)} tokens.")
        return tokens[metadata[key]]
    is_sentence_piece = metadata.get("tokenizer.ggml.model") == "llama"  # it starts with these
    usual = dict(zip(("unknown", "bos", "eos"), tokens, strict=False)) if is_sentence_piece else {}
    return usual.get(role, "")


def start_tokens(metadata: Metadata) -> list[int]:
    """Returns what llama.cpp puts before any prompt, that of a chat too."""
    usual = metadata["tokenizer.ggml.model"] == "llama" or _pre_tokenizer(metadata) == "llama-bpe"
    first = metadata.get("tokenizer.ggml.add_bos_token", usual) and special_token(metadata, "bos")
    return [metadata["tokenizer.ggml.tokens"].index(first)] if first else []


def end_tokens(metadata: Metadata, tokenizer: Tokenizer) -> list[int]:
    roles = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
    named = [special_token(metadata, role) for role in roles]
    numbers = map(tokenizer.token_to_id, [*named, *_TURN_ENDS])
    return [number for number in numbers if number is not None]


def _pre_tokenizer(metadata: Metadata) -> str:
    name = metadata.get("tokenizer.ggml.pre") or "default"
    return next((kind for kind, others in _ALIASES.items() if name in others.split()), name)


def read_tokenizer(metadata: Metadata) -> Tokenizer:
    own = {re.sub(r"^tokenizer\.ggml\.", "", name): value for name, value in metadata.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama") or "tokens" not in own:
        fail(f"the file's tokenizer is {kind!r}, but this example reads 'gpt2' and 'llama'.")
    numbers = {token: number for number, token in enumerate(own["tokens"])}
    if kind == "gpt2":
        tokenizer = _byte_pairs(own, numbers, _pre_tokenizer(metadata))
    else:
        tokenizer = _sentence_pieces(own, numbers)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=bool(role != _USER_DEFINED), normalized=False)
            for token, role in zip(own["tokens"], own.get("token_type", ()), strict=False)
            if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    last = own.get("add_eos_token") and special_token(metadata, "eos")
    ends = {"first": start_tokens(metadata), "last": [numbers[last]] if last else []}
    tokenizer.post_processor = processors.TemplateProcessing(
        single="first $A last",
        special_tokens=[
            {"id": end, "ids": ids, "tokens": [own["tokens"][i] for i in ids]}
            for end, ids in ends.items()
        ],
    )
    return tokenizer


def _byte_pairs(own: Metadata, numbers: dict[str, int], kind: str) -> Tokenizer:
    def by(*patterns: str) -> list[splitters.PreTokenizer]:
        splits = [splitters.Split(Regex(pattern), "isolated") for pattern in patterns]
        return [*splits, splitters.ByteLevel(add_prefix_space=False, use_regex=False)]

    usual = splitters.ByteLevel(add_prefix_space=False)
    known = {
        "default": by(r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}"),
        "gpt-2": [usual],
        "smollm": [splitters.Digits(individual_digits=True), usual],
        "llama-bpe": by(_WORDS % r"\p{N}{1,3}"),
        "qwen2": by(_WORDS % r"\p{N}"),
    }
    if kind not in known:
        fail(f"the file's pre-tokenizer is {kind!r}, which is none of {', '.join(known)}.")
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", ())]
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=kind == "llama-bpe"))
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitters.Sequence(known[kind])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(own: Metadata, numbers: dict[str, int]) -> Tokenizer:
    """The file has no merges. Any two pieces that make a third merge, by that one's score."""
    scores = own.get("scores") or [0] * len(own["tokens"])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(numbers, key=lambda piece: -scores[numbers[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in numbers and piece[cut:] in numbers
    ]
    tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
    spaced = bool(own.get("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(spaced))])
    return tokenizer
