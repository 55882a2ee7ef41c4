"""The command line that the language models share: from a prompt to text on the screen."""

import argparse
import math
import secrets
import sys
import time
from pathlib import Path
from typing import Protocol

import jax
from _common import errors_as_exits, fail, load_config, load_tokenizer, note_unused_decoding

import maxjax
from maxjax import Tensor, models
from maxjax.nn.generation import generate
from maxjax.nn.kv_cache import KVCache

# Up to this length, reading a prompt token by token takes less time than compiling for its length.
SHORT_PROMPT = 64


class Decoder(Protocol):
    max_positions: int
    vocabulary: int

    def new_cache(self, capacity: int, batch: int = 1) -> KVCache: ...

    def __call__(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Returns the logits that follow each row of tokens."""


def continue_prompt(decoder: Decoder, folder: Path, options: argparse.Namespace) -> None:
    """Streams a decoder's text to stdout, and reports its speed on stderr."""
    tokenizer, count = load_tokenizer(folder), options.max_new_tokens
    prompt, ends = tokenizer.encode(options.prompt).ids, end_tokens(folder)
    check_prompt(decoder, prompt, count)
    choices = sampling(options)
    choices["key"] = jax.random.key(choices.pop("seed"))
    choices["chunk_size"] = 1 if len(prompt) <= SHORT_PROMPT else 512
    print(options.prompt, end="", flush=True)
    text, began, times = models.TextStream(tokenizer, after=prompt), time.perf_counter(), []
    with errors_as_exits():
        cache = decoder.new_cache(len(prompt) + max(count - 1, 0))
        step = maxjax.compile(decoder, *cache.step_types)
        if count > 1:  # so that all compiling is over when the first token comes
            step.warm_up(batch=1, length=1, capacity=cache.capacity)
        for (token,) in generate(step, [prompt], cache, count, stop_tokens=ends, **choices):
            times.append(time.perf_counter() - began)
            print(text.add(token), end="", flush=True)
    print(text.finish(), flush=True)
    if times:
        report(len(times), times[0], times[-1])


def check_prompt(decoder: Decoder, prompt: list[int], count: int) -> None:
    length, limit = len(prompt), decoder.max_positions
    if not 0 < length <= limit:
        fail(f"the prompt has {length} tokens, but the model takes 1 to {limit}.")
    if count > (most := limit - length + 1):
        fail(
            f"the prompt has {length} tokens and the model takes {limit}, "
            f"so --max-new-tokens can be at most {most}, got {count}."
        )
    if (token := max(prompt)) >= decoder.vocabulary:
        fail(f"the prompt has the token {token}, but the model knows only {decoder.vocabulary}.")


def report(count: int, first: float, last: float) -> None:
    """`first` and `last` are the seconds until those two of the new tokens."""
    speed = f", {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
    if count:
        print(f"compile and prefill: {first:.2f} s; {count} tokens{speed}", file=sys.stderr)


def sampling(options: argparse.Namespace, turn: int = 0) -> dict[str, object]:
    filters = {name: getattr(options, name) for name in ("top_k", "top_p", "min_p")}
    is_filtered = options.top_k > 0 or (options.top_p, options.min_p) != (None, None)
    temperature = float(is_filtered) if options.temperature is None else options.temperature
    seed = secrets.randbits(32) if options.seed is None else (options.seed + turn) % 2**32
    return {"temperature": temperature, "seed": seed, **filters}


def end_tokens(folder: Path) -> list[int]:
    own = "generation_config.json"
    rules = load_config(folder, own if (folder / own).exists() else "config.json")
    note_unused_decoding(rules)
    ids = rules.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def argument_parser(
    description: str | None, default_model: str, kinds: str = "a Hugging Face name or a folder"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--prompt", default="The meaning of life is", help="the text to continue")
    add("--max-new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--model", default=default_model, help=f"{kinds}: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0 (greedy), or 1 with a filter")
    add("--top-k", type=int, default=0, metavar="K", help="draw among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="draw among those P times as likely as the best")
    add("--seed", type=int, metavar="S", help="repeats a run that draws its tokens")
    return parser


def prepare(options: argparse.Namespace) -> None:
    """Checks the options before a model is loaded, and readies the terminal."""
    for name in ("max_new_tokens", "temperature", "top_k", "seed", "top_p", "min_p"):
        value, flag = getattr(options, name), f"--{name.replace('_', '-')}"
        if value is not None and not 0 <= value < math.inf:
            fail(f"{flag} must be 0 or more, got {value}.")
        if value is not None and name.endswith("_p") and value > 1:
            fail(f"{flag} must be at most 1, got {value}.")
    if options.prompt is not None:
        check_text(options.prompt)
    sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks a character


def check_text(prompt: str) -> None:
    if not prompt:
        fail("the prompt is empty.")
    if prompt.encode(errors="replace").decode() != prompt:
        fail("the prompt is not valid UTF-8.")
