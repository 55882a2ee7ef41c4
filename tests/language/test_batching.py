"""Requests that share steps and pages."""

import concurrent.futures
import gc
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

from maxjax import models
from maxjax.models._stepping import Stepper
from maxjax.ops._tuned.native.library import choose_kernels
from tests.language.tiny import POISON, assert_right, prompt_of

pytestmark = pytest.mark.bulk


def settled(model):
    """Returns the usage once the model has noticed the requests that were given up."""
    deadline = time.monotonic() + 60
    while (usage := model.usage()).requests:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert usage.held_pages == 0
    return usage


@pytest.fixture
def steps(monkeypatch):
    """A list that gains the lengths of each step's chunks."""
    seen, run = [], Stepper.run

    def watched(self, chunks):
        seen.append([len(chunk.tokens) for chunk in chunks])
        return run(self, chunks)

    monkeypatch.setattr(Stepper, "run", watched)
    return seen


def test_a_long_prompt_is_read_in_chunks_beside_decoding(model, steps):
    prompts = [prompt_of(3, 1), prompt_of(400, 1)]
    for prompt, result in zip(prompts, model.generate(prompts, [4, 1], logprobs=True), strict=True):
        assert_right(prompt, result)
    assert steps == [[3, 253], [1, 147], [1], [1]]


def test_a_next_turn_reads_only_its_new_tokens(model, steps):
    text = prompt_of(21, 2)
    for turn in range(10):
        (result,) = model.generate([text], 6, logprobs=True)
        assert_right(text, result)
        assert turn == 0 or (steps[0], result.reused_tokens) == ([1 + 4], len(text) - 5)
        text += result.tokens + prompt_of(4, turn)
        steps.clear()


def test_a_pool_that_is_too_small_changes_no_result(model):
    prompts = [prompt_of(40, 3) + prompt_of(n) for n in range(1, 25)]
    before = model.usage().computed_tokens
    results = model.generate(prompts, 60, logprobs=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(prompt, result)
    once = sum(x.prompt_tokens - x.reused_tokens + len(x.tokens) - 1 for x in results)
    assert settled(model).computed_tokens - before > once, "none was computed again"
    assert any(x.reused_tokens for x in results)


@pytest.mark.skipif(not choose_kernels()[0] or jax.default_backend() != "cpu", reason="no kernels")
def test_a_seeded_request_gives_the_same_tokens_in_any_company(model):
    options = {"temperature": 0.8, "top_k": 20, "seed": 5}
    (alone,) = model.generate([own := prompt_of(9, 4)], 30, **options)
    for others in ([prompt_of(300, 4)], [prompt_of(n, 4) for n in range(1, 30)]):
        assert model.generate([*others, own], 30, **options)[-1] == alone
    assert model.generate([own], 30, **options | {"seed": 6})[0] != alone


def test_a_row_of_nan_fails_alone_and_spoils_no_page(model):
    prompts = [prompt_of(20, 5), [*prompt_of(18, 5), POISON] * 9, prompt_of(3, 5)]
    with pytest.raises(models.GenerationError, match=r"prompt 1 failed: .* hold nan") as caught:
        model.generate(prompts, 8, logprobs=True)
    first, failed, last = caught.value.results
    assert failed is None and settled(model)
    assert_right(prompts[0], first)
    assert_right(prompts[2], last)
    for prompt in (prompt_of(18, 5), prompt_of(500, 5)):
        assert_right(prompt, model.generate([prompt], 3, logprobs=True)[0])


def test_a_step_that_raises_fails_its_requests_and_no_later_one(model, monkeypatch):
    def run_out(self, chunks):
        raise MemoryError("no room")

    with monkeypatch.context() as patch, pytest.raises(models.GenerationError, match="no room"):
        patch.setattr(Stepper, "run", run_out)
        model.generate([[1], [2]], 3)
    assert_right([1], model.generate([[1]], 3, logprobs=True)[0])


@pytest.mark.parametrize("how", ["close", "drop", "interrupt"])
def test_a_request_that_is_given_up_frees_its_pages(model, monkeypatch, request, how):
    run, may_go_on, began = Stepper.run, threading.Event(), model.usage().steps

    def held_up(self, chunks):
        if model.usage().steps == began + 20:
            if how == "interrupt":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            may_go_on.wait(60)
        return run(self, chunks)

    monkeypatch.setattr(Stepper, "run", held_up)
    if how == "interrupt":
        if threading.current_thread() is not threading.main_thread():
            pytest.skip("only the main thread gets signals")
        # A shell starts its background jobs with Ctrl-C ignored.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
        with pytest.raises(KeyboardInterrupt):
            model.generate([[7]], 400)
    else:
        next(stream := model.stream([7], 400))
        stream.close() if how == "close" else None
        del stream
    may_go_on.set()
    assert settled(model).steps <= began + 21


def test_another_thread_closes_a_stream_that_is_being_read(model, monkeypatch):
    stream, run = model.stream([7], 400), Stepper.run
    monkeypatch.setattr(Stepper, "run", lambda *arguments: stream.close() or run(*arguments))
    assert len(list(stream)) <= 1 and stream.result is None and settled(model)


@pytest.mark.exhaustive
def test_a_thousand_requests_from_sixteen_threads(folder):
    compiles, model = [], models.load(folder, cache_tokens=400)

    def note(event, seconds, **_):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    def call(number):
        rng = np.random.default_rng(number)
        prompt = prompt_of(40, number % 3)[: rng.integers(40)] + prompt_of(rng.integers(1, 60))
        if number % 7 == 0:
            return next(model.stream(prompt, 200), None)
        more = [[token] for token in range(40)] * (number % 100 == 1)
        result, *_ = model.generate([prompt, *more], rng.integers(1, 40), logprobs=True)
        return assert_right(prompt, result)

    jax.monitoring.register_event_duration_secs_listener(note)
    counts = []
    try:
        for half in (range(500), range(500, 1000)):
            with concurrent.futures.ThreadPoolExecutor(16) as threads:
                list(threads.map(call, half))
            settled(model)
            gc.collect()
            requests = [x for x in gc.get_objects() if type(x).__name__ in ("Request", "Page")]
            counts.append((len(requests), sum(x.nbytes for x in jax.live_arrays())))
            del requests
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(compiles) <= 9
    assert counts[1][1] <= counts[0][1] and counts[1][0] <= counts[0][0] + model.usage().pages


@pytest.mark.exhaustive
def test_a_process_ends_cleanly_in_the_midst_of_a_stream(folder):
    script = f"""from maxjax import models
kept = models.load({str(folder)!r}).stream("Hi", 500)
next(kept)"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_batch_that_is_filled_out_as_on_a_gpu(model, monkeypatch):
    monkeypatch.setattr(model._scheduler.stepper, "_fills_batch", True)
    prompts = [prompt_of(n, 6) for n in (1, 2, 30)]
    for prompt, result in zip(prompts, model.generate(prompts, 3, logprobs=True), strict=True):
        assert_right(prompt, result)
