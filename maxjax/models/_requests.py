"""One prompt on its way to a result."""

import queue
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from maxjax.errors import MaxjaxError
from maxjax.models._sampling import Sampling, log_probability
from maxjax.models._text import TextStream
from maxjax.nn._pages import Page

FinishReason: TypeAlias = Literal["length", "stop"]


@dataclass(frozen=True)
class Completion:
    """What a model has added to a prompt.

    Attributes:
        text: Without an end token or a stop string. None if the model has no tokenizer.
        tokens: The new ones, an end token included.
        logprobs: If they were asked for: one for each token, before temperature and penalty.
        finish_reason: "stop" at an end token or a stop string, and otherwise "length".
        prompt_tokens: How many the prompt has.
        reused_tokens: How many of those the cache held already.
        first_token_seconds: From the call to the first token, with any waiting and compiling.
        seconds: From the call to the last token.
    """

    text: str | None
    tokens: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    prompt_tokens: int
    reused_tokens: int = field(compare=False)
    first_token_seconds: float = field(compare=False, repr=False)
    seconds: float = field(compare=False, repr=False)


class GenerationError(MaxjaxError, ValueError, RuntimeError):
    """A prompt could not be continued, as when its logits are NaN.

    Attributes:
        results: For each prompt of the call its `Completion`, or None if it failed.
    """

    results: Sequence[Completion | None] = ()


@dataclass(eq=False)
class Request:
    """The scheduler's thread alone changes it, but for `is_abandoned`.

    Attributes:
        tokens: The prompt, and then the new ones.
        stored: How many of them have their keys and values in `pages`.
    """

    tokens: list[int]
    limit: int
    ends: Collection[int]
    sampling: Sampling
    rng: np.random.Generator
    text: TextStream | None
    logprobs: list[float] | None
    is_streamed: bool = False

    def __post_init__(self) -> None:
        self.pages: list[Page] = []
        self.stored, self.is_abandoned = 0, False
        self.reused: int | None = None
        self.outcome: Completion | BaseException | None = None
        self._prompt_length = len(self.tokens)
        self._pieces = queue.SimpleQueue[str | None]()
        self._began = self._first_token = time.perf_counter()

    def advance(self, logits: np.ndarray) -> FinishReason | None:
        """Adds the token that follows all of `tokens`, and says why it is the last if it is."""
        if not np.isfinite(best := logits.max()):
            raise GenerationError(f"the logits after {len(self.tokens)} tokens hold {best}.")
        token = self.sampling.choose(logits, self.tokens, self.rng)
        if len(self.tokens) == self._prompt_length:
            self._first_token = time.perf_counter()
        self.tokens.append(token)
        if self.logprobs is not None:
            self.logprobs.append(log_probability(logits, token))
        if self.text and token not in self.ends:
            self._show(self.text.add(token))
        if token in self.ends or (self.text and self.text.has_stopped):
            return "stop"
        return "length" if len(self.tokens) - self._prompt_length == self.limit else None

    def end(self, outcome: FinishReason | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.outcome = outcome
        else:
            self._show(self.text.finish() if self.text else "")
            self.outcome = Completion(
                self.text.text if self.text else None,
                self.tokens[self._prompt_length :],
                self.logprobs,
                "stop" if self.text and self.text.has_stopped else outcome,
                self._prompt_length,
                self.reused or 0,
                self._first_token - self._began,
                time.perf_counter() - self._began,
            )
        self._pieces.put(None)

    def pieces(self) -> Iterator[str]:
        """Waits for the end, and yields the text meanwhile if it `is_streamed`."""
        return iter(self._pieces.get, None)

    def _show(self, piece: str) -> None:
        if piece and self.is_streamed:
            self._pieces.put(piece)
