"""Makes a GGUF file's tokenizer, as llama.cpp reads it."""

import functools
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.models._config import Options
from maxjax.models._splitting import (
    LLAMA3_WORDS,
    QWEN2_WORDS,
    TEKKEN_WORDS,
    into_bytes,
    piece_decoder,
)

_PREFIX = "tokenizer.ggml."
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
# These take a word that is a token whole, and by default put a token before the text.
_WHOLE_WORDS = "llama-bpe", "tekken"


class TokenizerKeys(Options):
    """The keys that describe the tokenizer, without their prefix."""

    def __init__(self, metadata: Mapping[str, object]) -> None:
        super().__init__(
            {x.removeprefix(_PREFIX): y for x, y in metadata.items() if x.startswith(_PREFIX)},
            "the file",
        )

    @functools.cached_property
    def _tokens(self) -> list[str]:
        return self.get("tokens", list)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self._tokens)}

    @property
    def _is_sentence_piece(self) -> bool:
        return self.get("model", str) == "llama"

    @property
    def _splitter(self) -> str:
        name = self.get("pre", str, "") or "default"
        return next((kind for kind, others in _ALIASES.items() if name in others.split()), name)

    def special_token(self, role: str) -> str:
        """Returns the text of the token that has a role, which is empty if none has."""
        tokens, key = self._tokens, f"{role}_token_id"
        if key in self:
            if not 0 <= (number := self.get(key, int)) < len(tokens):
                raise ArgumentError(
                    f"the file's {key} is {number}, but it has {len(tokens)} tokens."
                )
            return tokens[number]
        usual = ("unknown", "bos", "eos") * self._is_sentence_piece  # it starts with these
        return dict(zip(usual, tokens, strict=False)).get(role, "")

    def start_tokens(self) -> list[int]:
        """Returns what llama.cpp puts before any prompt, that of a chat too."""
        usual = self._is_sentence_piece or self._splitter in _WHOLE_WORDS
        first = self.flag("add_bos_token", usual) and self.special_token("bos")
        return [self._numbers[first]] if first else []

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        named = map(self.special_token, ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        numbers = map(tokenizer.token_to_id, [*named, *_TURN_ENDS])
        return frozenset(number for number in numbers if number is not None)

    def tokenizer(self) -> Tokenizer:
        if (kind := self.get("model", str)) not in ("gpt2", "llama"):
            raise UnsupportedError(f"the file's tokenizer is {kind!r}, not 'gpt2' or 'llama'.")
        tokenizer = self._sentence_pieces() if self._is_sentence_piece else self._byte_pairs()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=bool(role != _USER_DEFINED), normalized=False)
                for token, role in zip(self._tokens, self.get("token_type", list, []), strict=False)
                if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        last = self.flag("add_eos_token") and self.special_token("eos")
        ends = {"first": self.start_tokens(), "last": [self._numbers[last]] if last else []}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="first $A last",
            special_tokens=[
                {"id": end, "ids": ids, "tokens": [self._tokens[i] for i in ids]}
                for end, ids in ends.items()
            ],
        )
        return tokenizer

    def _byte_pairs(self) -> Tokenizer:
        usual = splitters.ByteLevel(add_prefix_space=False)
        known: dict[str, splitters.PreTokenizer] = {
            "default": into_bytes(r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}"),
            "gpt-2": usual,
            "smollm": splitters.Sequence([splitters.Digits(individual_digits=True), usual]),
            "llama-bpe": into_bytes(LLAMA3_WORDS),
            "qwen2": into_bytes(QWEN2_WORDS),
            "tekken": into_bytes(TEKKEN_WORDS),
        }
        if (kind := self._splitter) not in known:
            raise UnsupportedError(
                f"the file's pre-tokenizer is {kind!r}, which is none of {', '.join(known)}."
            )
        merges = [tuple(merge.split(" ")) for merge in self.get("merges", list, [])]
        for pair in merges:
            if len(pair) != 2 or not all(x in self._numbers for x in (*pair, "".join(pair))):
                raise ArgumentError(f"the file's merge {' '.join(pair)!r} is not of its tokens.")
        tokenizer = Tokenizer(models.BPE(self._numbers, merges, ignore_merges=kind in _WHOLE_WORDS))
        if kind == "qwen2":
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = known[kind]
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentence_pieces(self) -> Tokenizer:
        """The file has no merges. Any two pieces that make a third merge, by that one's score."""
        numbers, scores = self._numbers, self.get("scores", list, []) or [0] * len(self._tokens)
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(numbers, key=lambda piece: -scores[numbers[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in numbers and piece[cut:] in numbers
        ]
        tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
        spaced = self.flag("add_space_prefix", True)
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")]
        )
        tokenizer.decoder = piece_decoder(spaced)
        return tokenizer
