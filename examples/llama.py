"""Continues a prompt, or chats, with Llama, Mistral, Qwen or Gemma."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import _text
from _common import errors_as_exits, use_compilation_cache

from maxjax import models

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(stream: models.Stream) -> str:
    """Prints text as it comes, and then its speed on stderr."""
    for piece in stream:
        print(piece, end="", flush=True)
    print(flush=True)
    result = stream.result
    _text.report(len(result.tokens), result.first_token_seconds, result.seconds)
    return result.text


def turns(first: str | None) -> Iterator[str]:
    if first:
        yield first
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def chat(model: models.LanguageModel, options: argparse.Namespace) -> None:
    """Answers `--prompt`, if there is one, and then each line of stdin."""
    messages = []
    for turn in turns(options.prompt):
        messages.append({"role": "user", "content": turn})
        count = min(options.max_new_tokens, max(model.max_tokens - len(model.encode(messages)), 1))
        answer = model.stream(messages, count, **_text.sampling(options, len(messages) // 2))
        messages.append({"role": "assistant", "content": write(answer)})


def main(arguments: list[str] | None = None) -> None:
    kinds = "a Hugging Face name, folder or GGUF file"
    parser = _text.argument_parser(__doc__, DEFAULT_MODEL, kinds)
    add, dtypes = parser.add_argument, ["bfloat16", "float16", "float32"]
    add("--dtype", choices=dtypes, help="of the cache and unquantized weights; default: as stored")
    add("--quantize", choices=["q4_0", "q8_0"], type=str.lower, help="converts the weights at load")
    add("--chat", action="store_true", help="answers each line of stdin, in up to 256 tokens")
    if parser.parse_args(arguments).chat:
        parser.set_defaults(prompt=None, max_new_tokens=256)
    options = parser.parse_args(arguments)
    _text.prepare(options)
    with errors_as_exits():
        model = models.load(options.model, dtype=options.dtype, quantize=options.quantize)
        model.generate([[0]], 1)  # compiles the step for one token, which the speed leaves out
        if options.chat:
            with contextlib.suppress(KeyboardInterrupt):
                chat(model, options)
        else:
            text = model.stream(options.prompt, options.max_new_tokens, **_text.sampling(options))
            print(options.prompt, end="", flush=True)
            write(text)


if __name__ == "__main__":
    use_compilation_cache()
    main()
