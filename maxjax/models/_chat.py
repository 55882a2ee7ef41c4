"""Writes a conversation in a model's own template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn, TypeAlias

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from maxjax.errors import ArgumentError, UsageError
from maxjax.models._files import first_line

Message: TypeAlias = Mapping[str, object]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as they do."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the chat template says: {message}")


class ChatTemplate:
    """`tokens` has the text of each special token by its role, such as `eos_token`."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self._source = source
        self._names = {
            **tokens,
            "add_generation_prompt": True,
            "documents": None,  # templates ask `is not none`, which is true of an undefined name
            "tools": None,
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        # A template is a stranger's code.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationBlock],
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox.from_string(self._source)

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the conversation, and the start of the assistant's next turn."""
        for x in messages:
            # Jinja would write a missing part as nothing, and None as a word.
            if not (
                isinstance(x, Mapping)
                and "role" in x
                and (x.get("content") is not None or "tool_calls" in x)
            ):
                raise UsageError(f"a message is a dict with a role and a content, got {x!r:.80}.")
        try:
            return self._compiled.render(messages=list(messages), **self._names)
        except ArgumentError:
            raise
        except Exception as error:  # its expressions raise whatever Python's do
            raise ArgumentError(f"the chat template failed: {first_line(error)}") from error
