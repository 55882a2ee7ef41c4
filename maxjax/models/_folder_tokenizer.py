"""Makes a folder's tokenizer, as transformers reads it.

A class of transformers' takes only the tokens and merges from `tokenizer.json`. How text is split
is the class's own, with the options in `tokenizer_config.json`.
"""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as splitters

from maxjax.errors import UnsupportedError
from maxjax.models._config import Options
from maxjax.models._files import read_json, read_tokenizer
from maxjax.models._splitting import QWEN2_WORDS, TEKKEN_WORDS, into_bytes, piece_decoder

_END, _PLAIN = "<|endoftext|>", ("", "PreTrainedTokenizer", "TokenizersBackend")
# Each class, with the tokens that it takes for the roles that the files leave out.
_OF_BYTES = {
    "GPT2Tokenizer": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoXTokenizer": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "Qwen2Tokenizer": {"eos": _END, "unk": _END, "pad": _END},
}
_OF_PIECES = {
    "CodeLlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "GemmaTokenizer": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
}
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TEKKEN_TOKENS = 100_000  # Mistral's older tokenizers have fewer


def read(
    folder: Path, config: Mapping[str, object], model: Options
) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and the text of each token that has a role, such as `eos_token`.

    Args:
        config: What `tokenizer_config.json` has. `model` has the keys of `config.json`.
    """
    tokenizer, keys = read_tokenizer(folder), Options(config, "tokenizer_config.json")
    kind = _class_of(tokenizer, keys, model)
    if kind in _OF_BYTES:
        _split_into_bytes(tokenizer, kind, keys)
    elif kind in _OF_PIECES:
        _split_into_pieces(tokenizer, kind, keys)
    elif keys.flag("fix_mistral_regex") and tokenizer.get_vocab_size() > _TEKKEN_TOKENS:
        tokenizer.pre_tokenizer = into_bytes(TEKKEN_WORDS)
    tokenizer.encode_special_tokens = keys.flag("split_special_tokens")

    listed = keys.get("added_tokens_decoder", dict, {})
    tokenizer.add_tokens([_token(listed[x], keys) for x in sorted(listed, key=_as_number)])
    usual = {f"{role}_token": x for role, x in (_OF_BYTES | _OF_PIECES).get(kind, {}).items()}
    given, older = {**usual, **config}, []
    if "added_tokens_decoder" not in keys:  # before that, tokens had files of their own
        given |= read_json(folder / "special_tokens_map.json", is_optional=True)
        numbers = read_json(folder / "added_tokens.json", is_optional=True)
        older = sorted(numbers, key=lambda text: _as_number(numbers[text]))
    roles, others = _special_tokens(Options(given, keys.source))
    special = {x.content: x for x in (*roles.values(), *others)}
    known = {x.content for x in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([special.get(x, x) for x in (*older, *special) if x not in known])
    return tokenizer, {role: x.content for role, x in roles.items()}


def _class_of(tokenizer: Tokenizer, keys: Options, model: Options) -> str:
    """Returns the class that transformers takes, or "" if `tokenizer.json` is used as it is."""
    architecture = model.get("model_type", str, "")
    kind = keys.get("tokenizer_class", str, model.get("tokenizer_class", str, ""))
    kind = kind.removesuffix("Fast")
    if architecture.endswith("stral"):
        return ""
    if architecture == "qwen2" or (architecture.startswith("qwen") and not kind):
        kind = "Qwen2Tokenizer"
    elif architecture.startswith("gemma") and not kind:
        kind = "GemmaTokenizer"
    if kind not in (*_OF_BYTES, *_OF_PIECES, *_PLAIN) and keys.flag("add_prefix_space"):
        raise UnsupportedError(f"{keys.source}'s add_prefix_space is not implemented for {kind}.")
    # Folders do name a class of the other family, which would lose their spaces.
    parts = (x.__getstate__() for x in (tokenizer.pre_tokenizer, tokenizer.decoder) if x)
    family = _OF_BYTES if any(b'"ByteLevel"' in x for x in parts) else _OF_PIECES
    return kind if kind in family and isinstance(tokenizer.model, models.BPE) else ""


def _split_into_bytes(tokenizer: Tokenizer, kind: str, keys: Options) -> None:
    is_spaced = keys.flag("add_prefix_space")
    tokenizer.model.ignore_merges, tokenizer.model.dropout = False, None
    tokenizer.normalizer = None if kind == "GPT2Tokenizer" else normalizers.NFC()
    if kind == "Qwen2Tokenizer":
        tokenizer.pre_tokenizer = into_bytes(QWEN2_WORDS, is_spaced=is_spaced)
    else:
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=is_spaced)
    tokenizer.decoder = decoders.ByteLevel()


def _split_into_pieces(tokenizer: Tokenizer, kind: str, keys: Options) -> None:
    """Llama puts a space before the text, and with `legacy` after each special token too."""
    is_spaced = kind != "GemmaTokenizer" and keys.flag("add_prefix_space", True)
    is_legacy = kind == "LlamaTokenizer" and keys.flag("legacy")
    tokenizer.model.ignore_merges, tokenizer.model.dropout = False, None
    tokenizer.model.byte_fallback = True
    if kind == "GemmaTokenizer":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    else:
        scheme = "never" if not is_spaced else "always" if is_legacy else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = piece_decoder(is_spaced)


def _special_tokens(keys: Options) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Returns those that have a role and the others, in the order that new ones are numbered."""
    extra = keys.given.get("extra_special_tokens")
    named = [x for x in (*_ROLES, *keys.given) if x.endswith("_token")]
    roles = {x: keys.given[x] for x in named if isinstance(keys.given.get(x), str | dict)}
    roles |= extra if isinstance(extra, dict) else {}
    name = "extra" if extra and not isinstance(extra, dict) else "additional"
    others = keys.get(f"{name}_special_tokens", list, [])
    return (
        {role: _token(x, keys, is_special=True) for role, x in roles.items()},
        [_token(x, keys, is_special=True) for x in others],
    )


def _token(given: object, keys: Options, is_special: bool = False) -> AddedToken:
    own = Options(
        given if isinstance(given, dict) else {"content": given}, f"{keys.source}'s token"
    )
    flags = {name: own.flag(name) for name in ("single_word", "lstrip", "rstrip")}
    is_special |= own.flag("special")
    is_normalized = own.flag("normalized", not is_special)
    return AddedToken(
        own.get("content", str), special=is_special, normalized=is_normalized, **flags
    )


def _as_number(number: object) -> str:
    """Sorts as the number does, whether it is an int or the text of one."""
    return str(number).zfill(12)
