"""Continuous batching: the requests of all threads share steps, and join and leave between them.

The steps run on a thread of their own, so nothing that happens to a caller can break one off.
"""

import atexit
import collections
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from maxjax.models._requests import FinishReason, GenerationError, Request
from maxjax.models._stepping import MOST_SEQUENCES, MOST_TOKENS, PAGE_SIZE, Chunk, Stepper
from maxjax.nn._pages import PageAllocator

_THREAD_NAME = "maxjax.models"


class Usage(NamedTuple):
    """What a model's cache holds now, and the work that it has done.

    Attributes:
        pages: In the pool, each of 16 tokens.
        held_pages: Those of the requests that are running.
        requests: Those that are running or waiting.
        steps: How many have run.
        computed_tokens: In all those steps, of prompts and answers alike.
    """

    pages: int
    held_pages: int
    requests: int
    steps: int
    computed_tokens: int


class Scheduler:
    """Serves requests in the order that they came.

    The oldest is never set aside, and any one request fits the pool. So every request ends.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._pages = PageAllocator(stepper.pool.pages, PAGE_SIZE)
        self._submitted = collections.deque[Request]()  # all that other threads write to
        self._waiting = collections.deque[Request]()
        self._running: list[Request] = []
        self._steps = self._computed = 0
        self._turn, self._is_closed = threading.Lock(), False
        _schedulers.add(self)

    def usage(self) -> Usage:
        requests = len(self._submitted) + len(self._waiting) + len(self._running)
        pages = self._pages
        return Usage(pages.count, pages.count - pages.free, requests, self._steps, self._computed)

    def submit(self, requests: Sequence[Request]) -> None:
        self._submitted.extend(requests)
        threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True).start()

    def close(self) -> None:
        """Ends all requests, after the step that is running."""
        self._is_closed = True

    def _work(self) -> None:
        """Leaves at once if another thread is at work, which looks again after its turn."""
        while self._submitted and self._turn.acquire(blocking=False):
            try:
                while self._gather():
                    self._step()
            finally:
                self._turn.release()

    def _gather(self) -> bool:
        """Takes in the new requests and drops the abandoned ones. Says whether any is left."""
        while self._submitted:
            self._waiting.append(self._submitted.popleft())
        for request in (*self._running, *self._waiting):
            if request.is_abandoned or self._is_closed:
                self._end(request, GenerationError("the request was given up."))
        return bool(self._running or self._waiting)

    def _step(self) -> None:
        try:
            plan = self._plan()
            all_logits = self.stepper.run([_chunk(*pair) for pair in plan])
        except BaseException as error:  # such as a lack of memory; a caller must not wait for ever
            self._start_over(error)
            return
        self._steps += 1
        for (request, count), logits in zip(plan, all_logits, strict=True):
            self._computed += count
            for index in range(request.stored // PAGE_SIZE, (request.stored + count) // PAGE_SIZE):
                self._record(request, index, (index + 1) * PAGE_SIZE)
            request.stored += count
            try:
                if request.stored == len(request.tokens) and (reason := request.advance(logits)):
                    self._end(request, reason)
            except Exception as error:
                self._end(request, error)

    def _plan(self) -> list[tuple[Request, int]]:
        """Returns the requests of the next step, and how many tokens of each it reads."""
        served = 0
        while served < len(self._running):
            if self._pages.grow(self._running[served].pages, len(self._running[served].tokens)):
                served += 1
            else:  # the youngest waits again, and later computes what its pages have lost by then
                self._release(self._running[-1])
                self._waiting.appendleft(self._running.pop())
        plan: list[tuple[Request, int]] = []
        spare = MOST_TOKENS - len(self._running)  # each that is running gets a token at least
        while len(plan) < len(self._running) or (spare > 0 and self._admit()):
            request = self._running[len(plan)]
            spare -= len(plan) >= served
            further = min(len(request.tokens) - request.stored - 1, spare)
            plan.append((request, 1 + further))
            spare -= further
        return plan

    def _admit(self) -> bool:
        """Starts the first waiting request, if that leaves each running one a page to grow into."""
        if not self._waiting or len(self._running) == MOST_SEQUENCES:
            return False
        request = self._waiting[0]
        # Its last token is always computed, since no page holds logits.
        request.pages, request.stored = self._pages.find(request.tokens[:-1])
        missing = self._pages.pages_for(len(request.tokens)) - len(request.pages)
        if missing + len(self._running) > self._pages.free:
            self._release(request)
            return False
        self._pages.grow(request.pages, len(request.tokens))
        request.reused = request.stored if request.reused is None else request.reused
        self._running.append(self._waiting.popleft())
        return True

    def _record(self, request: Request, index: int, end: int) -> None:
        self._pages.record(request.pages, index, request.tokens[index * PAGE_SIZE : end])

    def _release(self, request: Request) -> None:
        if request.stored % PAGE_SIZE:
            self._record(request, request.stored // PAGE_SIZE, request.stored)
        self._pages.release(request.pages)
        request.stored = 0

    def _end(self, request: Request, outcome: FinishReason | BaseException) -> None:
        self._release(request)
        if request in self._running:
            self._running.remove(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        request.end(outcome)

    def _start_over(self, error: BaseException) -> None:
        """Fails the requests of a step that has raised. What the pool held may be lost."""
        failed = list(self._running or self._waiting)
        self._pages, self._running = PageAllocator(self._pages.count, PAGE_SIZE), []
        self.stepper.forget()
        for request in failed:
            request.pages, request.stored = [], 0
            self._end(request, error)


def _chunk(request: Request, count: int) -> Chunk:
    tokens = request.tokens[request.stored : request.stored + count]
    return Chunk(tokens, request.stored, [page.number for page in request.pages])


_schedulers = weakref.WeakSet[Scheduler]()


@atexit.register
def _close_all() -> None:
    """Python would stop a thread in the midst of XLA's work, which aborts the process."""
    for scheduler in list(_schedulers):
        scheduler.close()
    # A thread whose work is done may still be freeing a model that its caller has dropped.
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join()
