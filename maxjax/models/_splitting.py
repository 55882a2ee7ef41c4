"""The parts of tokenizers that folders and GGUF files share."""

from tokenizers import Regex, decoders
from tokenizers import pre_tokenizers as splitters

_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _CAPITAL = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL, _SIGNS = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|%s|{_SIGNS}[\r\n]*{_SPACES}"

LLAMA3_WORDS, QWEN2_WORDS = _WORDS % r"\p{N}{1,3}", _WORDS % r"\p{N}"
TEKKEN_WORDS = (
    rf"{_LEAD}{_CAPITAL}*{_SMALL}+|{_LEAD}{_CAPITAL}+{_SMALL}*|\p{{N}}|{_SIGNS}[\r\n/]*{_SPACES}"
)


def into_bytes(*patterns: str, is_spaced: bool = False) -> splitters.PreTokenizer:
    """Splits by each pattern in turn, and then writes each byte as a character."""
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = splitters.ByteLevel(add_prefix_space=is_spaced, use_regex=False)
    return splitters.Sequence([*splits, last])


def piece_decoder(is_spaced: bool) -> decoders.Decoder:
    """Joins SentencePiece's tokens, less the space that was put before the text."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", int(is_spaced))])
