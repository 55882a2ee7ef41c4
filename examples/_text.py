"""The command line that the language models share: from a prompt to text on the screen."""

import argparse
import math
import secrets
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import jax
from _common import fail, first_line, load_config, note_unused_decoding
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import maxjax
from maxjax import MaxjaxError, Tensor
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


class Writer:
    """A compiled decoder and its cache. It reads only the part of a prompt that is new to it."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
        options: argparse.Namespace,
    ) -> None:
        self.tokenizer, self.stop_tokens, self.options = tokenizer, stop_tokens, options
        self.max_positions, self.vocabulary = decoder.max_positions, decoder.vocabulary
        self.cache = decoder.new_cache(1)
        self.step = maxjax.compile(decoder, *self.cache.step_types)
        self.seen: list[int] = []

    def check(self, prompt: list[int], count: int) -> None:
        length, limit = len(prompt), self.max_positions
        if not 0 < length <= limit:
            fail(f"the prompt has {length} tokens, but the model takes 1 to {limit}.")
        if count > (most := limit - length + 1):
            fail(
                f"the prompt has {length} tokens and the model takes {limit}, "
                f"so --max-new-tokens can be at most {most}, got {count}."
            )
        if (token := max(prompt)) >= self.vocabulary:
            fail(f"the prompt has the token {token}, but the model knows only {self.vocabulary}.")

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        """Yields up to `count` tokens. All compilation is over when the first arrives."""
        if count == 0:
            return
        cache, (held,) = self.cache, self.cache.lengths
        pairs = zip(self.seen[:held], prompt[:-1], strict=False)
        kept = next((i for i, (a, b) in enumerate(pairs) if a != b), min(held, len(prompt) - 1))
        cache.truncate(kept)
        if (needed := len(prompt) + count - 1) > cache.capacity:
            # Each capacity compiles, and each token reads all of it: only a chat gets extra.
            cache.resize(min(needed * (2 if self.seen else 1), self.max_positions))
        self.seen, new = list(prompt), prompt[kept:]
        if count > 1:
            self.step.warm_up(batch=1, length=1, capacity=cache.capacity)
        for (token,) in generate(
            self.step,
            [new],
            cache,
            count,
            stop_tokens=self.stop_tokens,
            chunk_size=1 if len(new) <= SHORT_PROMPT else 512,
            **sampling(self.options, len(prompt)),
        ):
            self.seen.append(token)
            yield token

    def write(self, prompt: list[int], count: int, after: list[int]) -> str:
        """Streams to stdout the text that follows the tokens `after`, and reports on stderr."""
        times, text = [time.perf_counter()], ""

        def timed_tokens() -> Iterator[int]:
            for token in self.tokens(prompt, count):
                times.append(time.perf_counter())
                yield token

        try:
            for piece in text_pieces(self.tokenizer, after, timed_tokens()):
                print(piece, end="", flush=True)
                text += piece
        except MaxjaxError as error:
            fail(first_line(error))
        print(flush=True)
        if made := len(times) - 1:
            report = f"compile and prefill: {times[1] - times[0]:.2f} s; {made} tokens"
            speed = f", {(made - 1) / (times[-1] - times[1]):.1f} tokens/s" if made > 1 else ""
            print(report + speed, file=sys.stderr)
        return text

    def continue_prompt(self) -> None:
        prompt, count = self.tokenizer.encode(self.options.prompt).ids, self.options.max_new_tokens
        self.check(prompt, count)
        print(self.options.prompt, end="", flush=True)
        self.write(prompt, count, after=prompt)


def sampling(options: argparse.Namespace, turn: int) -> dict[str, object]:
    filters = {name: getattr(options, name) for name in ("top_k", "top_p", "min_p")}
    is_filtered = options.top_k > 0 or (options.top_p, options.min_p) != (None, None)
    temperature = float(is_filtered) if options.temperature is None else options.temperature
    if not temperature:
        return {}
    seed = secrets.randbits(32) if options.seed is None else options.seed % 2**32
    key = jax.random.fold_in(jax.random.key(seed), turn)
    return {"temperature": temperature, "key": key, **filters}


def text_pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields the text of tokens as they come. A character may take several tokens to complete."""
    stream, held = DecodeStream(prompt, skip_special_tokens=True), []
    # The stream holds back text that ends in this character, and would then repeat the prompt.
    echo = text if (text := tokenizer.decode(prompt)).endswith("\N{REPLACEMENT CHARACTER}") else ""
    for token in tokens:
        held.append(token)
        try:
            piece = stream.step(tokenizer, token) or ""
        except Exception:  # a stray byte has changed text that is shown; there is no narrower class
            piece, stream = tokenizer.decode(held), DecodeStream([token], skip_special_tokens=True)
        yield piece.removeprefix(echo)
        if piece:
            held, echo = [], ""
    yield tokenizer.decode(held)


def end_tokens(folder: Path) -> list[int]:
    own = "generation_config.json"
    rules = load_config(folder, own if (folder / own).exists() else "config.json")
    note_unused_decoding(rules)
    ids = rules.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def argument_parser(
    description: str | None, default_model: str, models: str = "a Hugging Face name or a folder"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--prompt", default="The meaning of life is", help="the text to continue")
    add("--max-new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--model", default=default_model, help=f"{models}: %(default)s")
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
