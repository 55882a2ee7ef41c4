"""Text generation for any decoder with a key-value cache, and its command line."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from _common import fail, load_config, load_tokenizer, model_folder
from tokenizers import Tokenizer

from maxjax import BufferType, Dim, DType, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax.driver import Buffer, Device

# Each size is a compilation, so prompts are padded to a power of two from this size up, and
# caches to a multiple of it. Runs of about the same length then share their programs.
_GRAIN = 16


class Decoder(Protocol):
    """What generation needs of a model. Its methods are called once, to build a graph."""

    device: Device
    max_positions: int

    def cache_types(self, capacity: Dim) -> list[BufferType]:
        """Returns the buffers that hold the keys and values of `capacity` positions."""

    def hidden_states(self, tokens: Tensor, start: Tensor, caches: list[Tensor]) -> Tensor:
        """Returns `[length, width]` for the tokens from position `start` on, and caches them."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the scores of the next token, `[vocabulary]`, from one hidden state."""


def cache_type(dtype: DType, heads: int, capacity: Dim, width: int, device: Device) -> BufferType:
    """In any other shape, even with a batch axis of 1, XLA's CPU backend copies it every token."""
    return BufferType(dtype, [heads, width, capacity], device)


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    caches: Sequence[Tensor],
    start: Tensor,
    scale: float | None = None,
) -> Tensor:
    """Stores the new keys and values, and lets each query see the positions up to its own.

    The operands and the result are `[1, length, heads, width]`.
    """
    length, capacity = query.shape[1], caches[0].shape[-1]
    window = [..., slice(start, start + length)]
    for cache, new in zip(caches, (key, value), strict=True):
        F.buffer_store_slice(cache, F.permute(F.squeeze(new, 0), [1, 2, 0]), window)
    own = positions(start, length, query.device)
    visible = positions(0, capacity, query.device) <= F.unsqueeze(own, 1)
    keys, values = (F.unsqueeze(F.permute(cache, [2, 0, 1]), 0) for cache in caches)
    return F.scaled_dot_product_attention(query, keys, values, mask=visible, scale=scale)


def positions(start: Tensor | int, count: Dim, device: Device) -> Tensor:
    return start + F.arange(0, count, dtype=DType.int64, device=device)


class Generator:
    """One graph, compiled for a whole prompt (prefill) and for a single token (decode)."""

    def __init__(self, decoder: Decoder) -> None:
        def next_logits(tokens, start, last, *caches):
            tokens, start, *caches = map(Tensor.from_graph_value, (tokens, start, *caches))
            return decoder.logits(decoder.hidden_states(tokens, start, caches)[last])

        self.decoder = decoder
        tokens = TensorType(DType.int64, ["length"], decoder.device)
        position = TensorType(DType.int64, [], decoder.device)
        types = [tokens, position, position, *decoder.cache_types(Dim("capacity"))]
        # `generate` checks the indices itself, which halves the time to compile.
        session = InferenceSession(check_indices=False)
        self.model = session.load(Graph("next_logits", next_logits, types))

    def check(self, prompt: Sequence[int], count: int) -> None:
        length, limit = len(prompt), self.decoder.max_positions
        if not 0 < length <= limit:
            fail(f"the prompt has {length} tokens, but the model takes 1 to {limit}.")
        if count > (room := limit - length + 1):
            fail(
                f"the prompt has {length} tokens and the model takes {limit}, "
                f"so --max-new-tokens can be at most {room}, got {count}."
            )
        (vocabulary,) = self.model.output_metadata[0].shape
        if max(prompt) >= vocabulary:
            fail(f"the prompt has the token {max(prompt)}, but the model knows only {vocabulary}.")

    def generate(
        self,
        prompt: Sequence[int],
        count: int,
        choose: Callable[[np.ndarray], int] = np.argmax,
        end_tokens: Collection[int] = (),
    ) -> Iterator[int]:
        """Yields up to `count` tokens, ending after one of `end_tokens`.

        All compilation is over when the first arrives.
        """
        self.check(prompt, count)
        needed = len(prompt) + count - 1  # the last token is never read back
        capacity = min(_GRAIN * math.ceil(needed / _GRAIN), self.decoder.max_positions)
        caches = [
            Buffer(type.dtype, [int(size) for size in type.shape], type.device)
            for type in self.decoder.cache_types(Dim(capacity))
        ]

        def step(tokens: Sequence[int], start: int, padded: int = 1) -> int:
            # No token sees the padding that follows it, and new tokens overwrite it in the cache.
            ids = np.zeros(padded, np.int64)
            ids[: len(tokens)] = tokens
            (logits,) = self.model(ids, start, len(tokens) - 1, *caches)
            return int(choose(logits.to_numpy()))

        if count > 1:
            self.model(np.zeros(1, np.int64), 0, 0, *caches)  # compiles the decoding step
        padded = min(max(_GRAIN, 1 << (len(prompt) - 1).bit_length()), capacity)
        token = None
        for position in range(len(prompt) - 1, needed):
            token = step(prompt, 0, padded) if token is None else step([token], position)
            yield token
            if token in end_tokens:
                return


def sampler(temperature: float, top_k: int, seed: int | None) -> Callable[[np.ndarray], int]:
    """Returns what draws a token from logits: the best one at temperature 0."""
    rng = np.random.default_rng(seed)

    def draw(logits: np.ndarray) -> int:
        logits = logits.astype(np.float64)
        candidates = np.argpartition(logits, -min(top_k, len(logits)))[-top_k:]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        noise = temperature * rng.gumbel(size=len(candidates))
        return candidates[np.argmax(logits[candidates] + noise)]

    return draw if temperature else np.argmax


def text_pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields the text of tokens as they come. A character may take several tokens to complete."""
    ids, text = list(prompt), tokenizer.decode(prompt)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        complete = max(shown, len(text.rstrip("\N{REPLACEMENT CHARACTER}")))
        yield text[shown:complete]
        shown = complete
    yield text[shown:]


def end_tokens(folder: Path) -> list[int]:
    own = "generation_config.json"
    ids = load_config(folder, own if (folder / own).exists() else "config.json").get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def argument_parser(description: str | None, default_model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--prompt", default="The meaning of life is", help="the text to continue")
    add("--max-new-tokens", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--model", default=default_model, help="a Hugging Face name or a folder: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0 (greedy), or 1 with --top-k")
    add("--top-k", type=int, default=0, metavar="K", help="draw among the K likeliest tokens")
    add("--seed", type=int, metavar="S", help="repeats a run that draws its tokens")
    return parser


def _check_options(options: argparse.Namespace) -> None:
    for name in ("max_new_tokens", "temperature", "top_k", "seed"):
        value = getattr(options, name)
        if value is not None and not 0 <= value < math.inf:
            fail(f"--{name.replace('_', '-')} must be 0 or more, got {value}.")
    if not options.prompt:
        fail("the prompt is empty.")
    if options.prompt.encode(errors="replace").decode() != options.prompt:
        fail("the prompt is not valid UTF-8.")


def run(options: argparse.Namespace, load_decoder: Callable[[Path], Decoder]) -> None:
    """Streams the prompt and its continuation to stdout, and reports the speed on stderr."""
    _check_options(options)
    folder = model_folder(options.model)
    generator, tokenizer = Generator(load_decoder(folder)), load_tokenizer(folder)
    prompt = tokenizer.encode(options.prompt).ids
    generator.check(prompt, options.max_new_tokens)
    temperature = float(options.top_k > 0) if options.temperature is None else options.temperature
    choose = sampler(temperature, options.top_k, options.seed)

    def timed_tokens() -> Iterator[int]:
        for token in generator.generate(prompt, options.max_new_tokens, choose, end_tokens(folder)):
            times.append(time.perf_counter())
            yield token

    times = [time.perf_counter()]
    sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks a character
    print(options.prompt, end="", flush=True)
    for piece in text_pieces(tokenizer, prompt, timed_tokens()):
        print(piece, end="", flush=True)
    print(flush=True)
    if len(times) > 1:
        report = f"compile and prefill: {times[1] - times[0]:.2f} s; {len(times) - 1} tokens"
        speed = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if times[2:] else ""
        print(report + speed, file=sys.stderr)
