"""Reads a GGUF file's configuration, tensor names and tokenizer as Hugging Face would have them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from _common import fail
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
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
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
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_TURN_ENDS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"


def renamed(name: str) -> str:
    return ".".join(_PARTS.get(part, part) for part in name.split("."))


def read_config(file: GGUFWeights) -> dict[str, Any]:
    kind = file.metadata.get("general.architecture")

    def found(prefix: str, names: dict[str, str]) -> dict[str, Any]:
        own = {theirs: file.metadata.get(f"{prefix}.{ours}") for ours, theirs in names.items()}
        return {name: value for name, value in own.items() if value is not None}

    if "token_embd.weight" not in file:
        fail("the file has no token_embd.weight, so it is no language model.")
    scaling = found(f"{kind}.rope.scaling", _SCALING)
    return found(kind, _OPTIONS) | {
        "model_type": kind,
        "vocab_size": int(file["token_embd.weight"].data().shape[0]),
        "tie_word_embeddings": "output.weight" not in file,
        "attention_bias": "blk.0.attn_output.bias" in file,
        "mlp_bias": "blk.0.ffn_up.bias" in file,
        "rope_scaling": None if scaling.get("rope_type") == "none" else scaling,
        # llama.cpp's converter reorders Llama's heads, and stores Llama 3's scaling as a tensor.
        "rope_adjacent": kind == "llama",
        "rope_divisors": np.array(file["rope_freqs.weight"]) if "rope_freqs.weight" in file else 1,
    }


def special_token(metadata: Metadata, role: str) -> str:
    number = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return "" if number is None else metadata["tokenizer.ggml.tokens"][number]


def end_tokens(metadata: Metadata, tokenizer: Tokenizer) -> list[int]:
    named = [special_token(metadata, role) for role in ("eos", "eot", "eom")]
    numbers = map(tokenizer.token_to_id, [*named, *_TURN_ENDS])
    return [number for number in numbers if number is not None]


def read_tokenizer(metadata: Metadata) -> Tokenizer:
    own = {re.sub(r"^tokenizer\.ggml\.", "", name): value for name, value in metadata.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama") or "tokens" not in own:
        fail(f"the file's tokenizer is {kind!r}, but this example reads 'gpt2' and 'llama'.")
    numbers = {token: number for number, token in enumerate(own["tokens"])}
    tokenizer = (_byte_pairs if kind == "gpt2" else _sentence_pieces)(own, numbers)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=bool(role != _USER_DEFINED), normalized=False)
            for token, role in zip(own["tokens"], own.get("token_type", ()), strict=False)
            if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    first = special_token(metadata, "bos")
    if first and own.get("add_bos_token", kind == "llama" or own.get("pre") == "llama-bpe"):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, numbers[first])]
        )
    return tokenizer


def _byte_pairs(own: Metadata, numbers: dict[str, int]) -> Tokenizer:
    def by_words(digits: str) -> list[splitters.PreTokenizer]:
        words = splitters.Split(Regex(_WORDS % digits), "isolated")
        return [words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)]

    usual = splitters.ByteLevel(add_prefix_space=False)
    known = {
        "default": [usual],
        "gpt-2": [usual],
        "smollm": [splitters.Digits(individual_digits=True), usual],
        "llama-bpe": by_words(r"\p{N}{1,3}"),
        "qwen2": by_words(r"\p{N}"),
    }
    if (kind := own.get("pre", "default")) not in known:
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
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(numbers, key=lambda piece: -own["scores"][numbers[piece]])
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
