"""A conversation in a model's own template."""

import datetime
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import _gguf
import _text
import jinja2.sandbox
from _common import fail, first_line, load_config

Template = Callable[[list[dict[str, str]]], str]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)


def folder_template(folder: Path) -> Template:
    config, own = load_config(folder, "tokenizer_config.json"), folder / "chat_template.jinja"
    source = own.read_text("utf-8") if own.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    tokens = (config.get(name) or "" for name in ("bos_token", "eos_token"))
    return _template(source, *(x["content"] if isinstance(x, dict) else x for x in tokens))


def gguf_template(metadata: Mapping[str, Any]) -> Template:
    """A file without a template gets ChatML, if it has the tokens for it."""
    fallback = _CHATML if "<|im_start|>" in metadata["tokenizer.ggml.tokens"] else None
    tokens = (_gguf.special_token(metadata, role) for role in ("bos", "eos"))
    return _template(metadata.get("tokenizer.chat_template", fallback), *tokens)


def _template(source: str | None, bos_token: str, eos_token: str) -> Template:
    if not source:
        fail("the model has no chat template, so run it without --chat.")
    # A template is a stranger's code.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, **{"ensure_ascii": 0} | options)
    names = {
        "add_generation_prompt": True,
        "bos_token": bos_token,
        "eos_token": eos_token,
        "raise_exception": lambda message: fail(f"the chat template says: {message}"),
        "strftime_now": datetime.datetime.now().strftime,
    }

    def render(messages: list[dict[str, str]]) -> str:
        try:
            return sandbox.from_string(source).render(messages=messages, **names)
        except jinja2.TemplateError as error:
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


def converse(writer: _text.Writer, template: Template) -> None:
    """Answers `--prompt`, if there is one, and then each line of stdin."""
    messages = []
    for turn in _turns(writer.options.prompt):
        _text.check_text(turn)
        messages.append({"role": "user", "content": turn})
        prompt = writer.tokenizer.encode(template(messages), add_special_tokens=False).ids
        writer.check(prompt, 1)
        count = min(writer.options.max_new_tokens, writer.max_positions - len(prompt) + 1)
        messages.append({"role": "assistant", "content": writer.write(prompt, count, after=[])})
