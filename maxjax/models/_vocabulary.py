"""A model's tokenizer, chat template and end tokens, and how a prompt becomes token ids."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsIndex, TypeAlias, cast

from tokenizers import Tokenizer

from maxjax._dispatch import host
from maxjax._kit.shapes import is_tensor
from maxjax._types.arrays import ArrayLike
from maxjax.errors import ArgumentError, UsageError
from maxjax.models import _folder_tokenizer, _gguf_tokenizer
from maxjax.models._chat import CHATML, ChatTemplate, Message
from maxjax.models._config import Options
from maxjax.models._files import read_file, read_json

Prompt: TypeAlias = str | Sequence[SupportsIndex] | Sequence[Message] | ArrayLike

_GGUF_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}


@dataclass(frozen=True)
class Vocabulary:
    """How a model reads and ends text.

    Attributes:
        ends: The tokens that end any text.
        turn_ends: Those that end an answer in a chat.
        start: What goes before a chat whose template does not put it there.
    """

    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    ends: frozenset[int]
    turn_ends: frozenset[int]
    start: Sequence[int] = ()

    @classmethod
    def of_folder(cls, folder: Path) -> "Vocabulary":
        model = Options(read_json(folder / "config.json"))
        ends = _end_tokens(folder, model)
        if not (folder / "tokenizer.json").exists():
            return cls(None, None, ends, ends)
        config = read_json(folder / "tokenizer_config.json", is_optional=True)
        tokenizer, tokens = _folder_tokenizer.read(folder, config, model)
        # generation_config.json often keeps the base model's end, and the tokenizer has the chat's.
        turn_end = tokenizer.token_to_id(tokens.get("eos_token", ""))
        source = _template_source(folder, config)
        template = ChatTemplate(source, tokens) if source else None
        return cls(tokenizer, template, ends, ends if turn_end is None else ends | {turn_end})

    @classmethod
    def of_gguf(cls, metadata: Mapping[str, object]) -> "Vocabulary":
        """A file without a template gets ChatML, if it has the tokens for it."""
        own = _gguf_tokenizer.TokenizerKeys(metadata)
        if own.get("model", str, "none") in ("none", "no_vocab"):
            ends = frozenset([own.get("eos_token_id", int)] if "eos_token_id" in own else [])
            return cls(None, None, ends, ends)
        tokenizer = own.tokenizer()
        fallback = CHATML if tokenizer.token_to_id("<|im_start|>") is not None else ""
        source = Options(metadata, "the file").get("tokenizer.chat_template", str, fallback)
        tokens = {f"{role}_token": own.special_token(name) for role, name in _GGUF_ROLES.items()}
        ends = own.end_tokens(tokenizer)
        template = ChatTemplate(source, tokens) if source else None
        return cls(tokenizer, template, ends, ends, own.start_tokens())

    def needed_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(
                f"{purpose} needs a tokenizer, but the model has none.\n"
                "Give it token ids, or put a tokenizer.json in its folder."
            )
        return self.tokenizer

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Returns the ids of those of some texts that are special tokens."""
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer and texts else {}
        return {number for number, x in added.items() if x.special and x.content in texts}

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.needed_tokenizer("text").encode(_valid(prompt)).ids
        if is_chat(prompt):
            tokenizer = self.needed_tokenizer("a chat")
            if self.template is None:
                raise UsageError("the model has no chat template.\nGive it a string.")
            text = _valid(self.template.render(cast(Sequence[Message], prompt)))
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            return ids if ids[: len(self.start)] == list(self.start) else [*self.start, *ids]
        items = host.as_numpy(prompt).tolist() if is_tensor(prompt) else prompt
        if isinstance(items, Sequence) and not isinstance(items, bytes | bytearray):
            with contextlib.suppress(TypeError):
                return list(map(operator.index, cast(Sequence[SupportsIndex], items)))
        raise UsageError(
            "a prompt is a string, a list of token ids or a list of chat messages, "
            f"got {prompt!r:.80}."
        )


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt[:1])


def _valid(text: str) -> str:
    if text.encode(errors="replace").decode() != text:
        raise ArgumentError("the prompt is not valid UTF-8.")
    return text


def _end_tokens(folder: Path, model: Options) -> frozenset[int]:
    if (path := folder / "generation_config.json").exists():
        rules = Options(read_json(path), path.name)
    else:
        rules = Options(model.get("text_config", dict, {}) | model.given)
    given = rules.get("eos_token_id", object, [])
    ends = given if isinstance(given, list) else [given]
    if not all(type(x) is int for x in ends):
        raise ArgumentError(f"{rules.source}'s eos_token_id is {given!r}, which is no token's id.")
    return frozenset(cast(list[int], ends))


def _template_source(folder: Path, config: Mapping[str, object]) -> str | None:
    if (own := folder / "chat_template.jinja").is_file():
        return read_file(own, lambda path: path.read_text("utf-8-sig"))
    source = config.get("chat_template")
    if isinstance(source, list):
        source = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
    source = source.get("default") if isinstance(source, dict) else source
    return source if isinstance(source, str) else None
