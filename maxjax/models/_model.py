"""`LanguageModel`: turns calls into requests, and waits for them."""

import numbers
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from typing import Self, SupportsIndex, TypeAlias

import jax
import numpy as np
from tokenizers import Tokenizer

from maxjax._dispatch import host
from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.handles import storage_of
from maxjax._kit.shapes import is_tensor
from maxjax.errors import (
    ArgumentError,
    MaxjaxError,
    MissingWeightError,
    OutOfRangeError,
    UsageError,
    reword,
)
from maxjax.models._building import Recipe
from maxjax.models._config import Config
from maxjax.models._decoder import Decoder, SplitDecoder
from maxjax.models._files import first_line
from maxjax.models._requests import Completion, GenerationError, Request
from maxjax.models._sampling import Sampling
from maxjax.models._scheduling import Scheduler, Usage
from maxjax.models._stepping import Pool, Stepper
from maxjax.models._text import TextStream
from maxjax.models._vocabulary import Prompt, Vocabulary, is_chat
from maxjax.nn._checks import count
from maxjax.nn._tree import take_apart

# One, or one for each prompt.
_Each: TypeAlias = SupportsIndex | Sequence[SupportsIndex | None] | None


class Stream(Iterator[str]):
    """The pieces of one prompt's text. The request starts at the first `next`.

    Closing it, or dropping it, ends the request.
    """

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._request, self._pieces = request, _pieces(scheduler, request)
        self._is_closed = False

    def __next__(self) -> str:
        try:
            if not self._is_closed:
                return next(self._pieces)
        except GenerationError:
            if not self._is_closed:  # another thread may have closed it meanwhile
                raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the request up, and frees its pages. Any thread may call it."""
        self._is_closed = self._request.is_abandoned = True

    @property
    def result(self) -> Completion | None:
        """The whole `Completion`, once there is one."""
        return outcome if isinstance(outcome := self._request.outcome, Completion) else None


class LanguageModel:
    """A model that `models.load` has read. Any number of threads may call it at once.

    Attributes:
        config: Its sizes.
        tokenizer: That of the package `tokenizers`, or None if the files have none.
    """

    def __init__(
        self, module: Decoder | SplitDecoder, vocabulary: Vocabulary, recipe: Recipe, pool: Pool
    ) -> None:
        self.config: Config = module.config
        self.tokenizer: Tokenizer | None = vocabulary.tokenizer
        self._module, self._vocabulary, self._recipe, self._pool = module, vocabulary, recipe, pool
        self._lock, self._may_have_changed = threading.Lock(), False
        self._scheduler: Scheduler | None = None
        if recipe.checkpoint.tensors is not None:
            self._current()

    @property
    def module(self) -> Decoder | SplitDecoder:
        """The `nn.Module`. If it is changed or replaced, later calls compile it again."""
        self._may_have_changed = True
        return self._module

    @module.setter
    def module(self, module: Decoder | SplitDecoder) -> None:
        if not isinstance(module, Decoder | SplitDecoder) or module.config != self.config:
            raise UsageError(
                f"module must be a decoder of {self.config}, got {type(module).__name__}."
            )
        if len(module.devices) != (own := len(self._module.devices)):
            raise UsageError(
                f"module must be on {own} devices, as the cache is, got {module.devices}."
            )
        self._module, self._may_have_changed = module, True

    @property
    def max_tokens(self) -> int:
        """The most that a prompt and its new tokens can be together, in the model and the pool."""
        return self._pool.longest + 1  # the last token is never read

    def usage(self) -> Usage:
        """Returns what the cache holds now, and counts of the work so far."""
        return self._current().usage()

    def explain(self) -> str:
        """Says which CPU kernels its step runs, and for which sizes that is compiled."""
        return self._current().stepper.model.explain()

    @named_in_errors
    def encode(self, prompt: Prompt) -> list[int]:
        """Returns the token ids that a prompt is read as."""
        return self._vocabulary.encode(prompt)

    @named_in_errors
    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: _Each = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: _Each = None,
        stop: str | Iterable[str] | None = None,
        logprobs: bool = False,
    ) -> list[Completion]:
        """Continues each prompt, and returns the results in order.

        Args:
            prompts: Each is a string, a list of token ids, or a list of chat messages.
            max_new_tokens: One count, or one for each prompt. By default a text goes on until it
                stops, or has `max_tokens`.
            temperature: 0 takes the likeliest token. It and the next four options mean what they
                do in transformers.
            seed: One for all prompts, or one for each. A prompt's draws depend on nothing else.
            stop: A text ends before the first of these strings.
            logprobs: Also return each token's log-probability.

        Raises:
            ValueError: At once, and before any work, if a prompt or an option is bad or cannot fit.
            GenerationError: If some prompts fail, once the others have ended. It has their results.
        """
        listed = _listed(prompts)
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p)
        options, requests = (sampling, self._stops(stop), logprobs), []
        limits, seeds = _each("max_new_tokens", max_new_tokens, listed), _each("seed", seed, listed)
        for number, own in enumerate(zip(listed, limits, seeds, strict=True)):
            try:
                requests.append(self._request(*own, *options))
            except MaxjaxError as error:
                reword(error, f"prompt {number}: {{}}".format if len(listed) > 1 else str)
                raise
        for _ in _pieces(self._current(), *requests):
            pass
        return [x.outcome for x in requests if isinstance(x.outcome, Completion)]

    @named_in_errors
    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: SupportsIndex | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: SupportsIndex | None = None,
        stop: str | Iterable[str] | None = None,
        logprobs: bool = False,
    ) -> Stream:
        """Yields pieces of text as they come, which join to what `generate` would give."""
        self._vocabulary.needed_tokenizer("a stream of text")
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p)
        request = self._request(prompt, max_new_tokens, seed, sampling, self._stops(stop), logprobs)
        request.is_streamed = True
        return Stream(self._current(), request)

    def _stops(self, stop: str | Iterable[str] | None) -> list[str]:
        if stop is None:
            return []
        stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
        if not all(isinstance(x, str) and x for x in stops):
            raise UsageError(f"stop must be strings that are not empty, got {stop!r:.80}.")
        if stops:
            self._vocabulary.needed_tokenizer("stop")
        return stops

    def _request(
        self,
        prompt: Prompt,
        limit: SupportsIndex | None,
        seed: SupportsIndex | None,
        sampling: Sampling,
        stops: Sequence[str],
        logprobs: bool,
    ) -> Request:
        words = self._vocabulary
        tokens, is_answer = words.encode(prompt), is_chat(prompt)
        if not tokens:
            raise ArgumentError("the prompt is empty.")
        for token in (x for x in (min(tokens), max(tokens)) if not 0 <= x < self.config.vocabulary):
            raise OutOfRangeError(
                f"the prompt has the token {token}, "
                f"but the model knows only {self.config.vocabulary}."
            )
        room = self.max_tokens - len(tokens)
        wanted = max(room, 1) if limit is None else count("generate", "max_new_tokens", limit)
        if max(wanted, 1) > room:
            raise OutOfRangeError(self._too_long(len(tokens), wanted))
        # Any int is a seed, as it is in transformers.
        entropy = None if seed is None else count("generate", "seed", seed, -(2**63)) % 2**128
        text = words.tokenizer and TextStream(words.tokenizer, () if is_answer else tokens, stops)
        ends, rng = words.turn_ends if is_answer else words.ends, np.random.default_rng(entropy)
        ends |= words.special_ids(stops)  # the text never shows those
        return Request(tokens, wanted, ends, sampling, rng, text, [] if logprobs else None)

    def _too_long(self, length: int, wanted: int) -> str:
        longest, is_by_pool = self._pool.longest, self._pool.longest < self.config.context
        holder = f"the cache holds {longest}" if is_by_pool else f"the model takes {longest}"
        most = f", so max_new_tokens can be at most {longest + 1 - length}, got {wanted}"
        advice = "\nLoad the model with more cache_tokens." * is_by_pool
        return f"the prompt has {length} tokens and {holder}{most * (length <= longest)}.{advice}"

    def _current(self) -> Scheduler:
        """Returns the scheduler for the module as it is now. An older one ends its own requests."""
        if self._recipe.checkpoint.tensors is None:
            raise MissingWeightError(
                "the model's folder has only a config.json, and no weights.\n"
                "That serves maxjax.dry_run alone."
            )
        with self._lock:
            if self._scheduler is None or (
                self._may_have_changed and self._compiled != self._state()
            ):
                self._scheduler = None  # so that two pools are not held at once
                self._scheduler = Scheduler(Stepper(self._module, self._pool))
                self._compiled: object = self._state()
            return self._scheduler

    def _state(self) -> object:
        tensors, skeleton = take_apart(self._module)
        return skeleton, [(x, x.stores) for x in map(storage_of, tensors.values())]

    def __repr__(self) -> str:
        return f"LanguageModel({self.config!r}, max_tokens={self.max_tokens})"


def _listed(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Refuses one prompt alone, a tokenizer's mapping of columns, and a set, which has no order."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping | Set):
        listed = list(prompts)
        if not any(isinstance(x, Mapping | numbers.Number) for x in listed[:1]):
            return listed
    raise UsageError(
        f"prompts must be a list of prompts, got {prompts!r:.60}.\nFor one, pass [prompt]."
    )


def _each(name: str, given: _Each, prompts: Sequence[object]) -> Sequence[SupportsIndex | None]:
    if isinstance(given, jax.Array) and not isinstance(given.dtype, np.dtype):
        raise UsageError(f"{name} must be an int, or one for each prompt, got a key of JAX's.")
    given = host.as_numpy(given).tolist() if is_tensor(given) else given
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise ArgumentError(f"{name} has {len(given)} items, but there are {len(prompts)} prompts.")
    return list(given)


def _pieces(scheduler: Scheduler, *requests: Request) -> Generator[str, None, None]:
    """Runs some requests to their ends, and gives them up if it is interrupted or closed."""
    try:
        for request in (x for x in requests if x.limit == 0):
            request.end("length")
        scheduler.submit([x for x in requests if x.limit])
        for request in requests:
            yield from request.pieces()
    finally:
        for request in requests:
            request.is_abandoned = True
    for number, request in enumerate(requests):
        if isinstance(cause := request.outcome, BaseException):
            which = f"prompt {number} failed: " * (len(requests) > 1)
            error = GenerationError(which + first_line(cause))
            error.results = [
                x.outcome if isinstance(x.outcome, Completion) else None for x in requests
            ]
            raise error from cause
