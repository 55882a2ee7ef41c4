"""A conversation in a model's own template."""

import datetime
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import _gguf
import _text
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
from _common import fail, first_line, optional_config, read_file
from tokenizers import Tokenizer

Template = Callable[[list[dict[str, str]]], str]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)


_GGUF_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}


def special_tokens(folder: Path) -> dict[str, str]:
    """Returns the text of each token that has a role, such as `eos_token`."""
    config = optional_config(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # before that, tokens had a file of their own
        config |= optional_config(folder, "special_tokens_map.json")
    tokens = {role: token for role, token in config.items() if role.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        tokens |= extra
    texts = {role: x.get("content") if isinstance(x, dict) else x for role, x in tokens.items()}
    return {role: text for role, text in texts.items() if isinstance(text, str)}


def turn_ends(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """generation_config.json often keeps the base model's end, and the tokenizer has the chat's."""
    number = tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))
    return [] if number is None else [number]


def folder_template(folder: Path) -> Template:
    if (own := folder / "chat_template.jinja").is_file():
        source = read_file(own, lambda path: path.read_text("utf-8"))
    else:
        source = optional_config(folder, "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}
    if isinstance(source, dict):
        source = source.get("default")
    return _template(source, special_tokens(folder))


def gguf_template(metadata: _gguf.Metadata) -> Template:
    """A file without a template gets ChatML, if it has the tokens for it."""
    fallback = _CHATML if "<|im_start|>" in metadata["tokenizer.ggml.tokens"] else None
    tokens = {
        f"{role}_token": _gguf.special_token(metadata, own) for role, own in _GGUF_ROLES.items()
    }
    return _template(metadata.get("tokenizer.chat_template", fallback), tokens)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as they do."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **options: object
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _template(source: str | None, tokens: Mapping[str, str]) -> Template:
    if not source:
        fail("the model has no chat template, so run it without --chat.")
    # A template is a stranger's code.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    names = {
        **tokens,
        "add_generation_prompt": True,
        "documents": None,  # templates ask `is not none`, which is true of an undefined name
        "tools": None,
        "raise_exception": lambda message: fail(f"the chat template says: {message}"),
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }

    def render(messages: list[dict[str, str]]) -> str:
        try:
            return sandbox.from_string(source).render(messages=messages, **names)
        except Exception as error:  # its expressions raise whatever Python's do
            fail(f"the chat template failed: {first_line(error)}")

    return render


def _turns(first: str | None) -> Iterator[str]:
    if first:
        yield first
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def converse(writer: _text.Writer, template: Template, start: Sequence[int] = ()) -> None:
    """Answers `--prompt`, if there is one, and then each line of stdin.

    The tokens `start` go before a prompt that does not begin with them.
    """
    messages = []
    for turn in _turns(writer.options.prompt):
        _text.check_text(turn)
        messages.append({"role": "user", "content": turn})
        prompt = writer.tokenizer.encode(template(messages), add_special_tokens=False).ids
        if prompt[: len(start)] != list(start):
            prompt = [*start, *prompt]
        writer.check(prompt, 1)
        count = min(writer.options.max_new_tokens, writer.max_positions - len(prompt) + 1)
        messages.append({"role": "assistant", "content": writer.write(prompt, count, after=[])})
