"""`maxjax.models` with one request and with many, against llama.cpp and transformers."""

import functools
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import llama
import llama_cpp
import numpy as np
import torch
import transformers

from benchmarks import quantized
from benchmarks.harness import Comparison, alternate, torch_device
from maxjax import models

AT_ONCE, PROMPT, STEPS, ROUNDS = 8, 32, 24, 5

_fresh = itertools.count(100)


def _prompt(length: int) -> list[int]:
    """Returns one that starts as no earlier one does, so that no page is reused."""
    return [next(_fresh), *range(100, 99 + length)]


def _ours(model: models.LanguageModel, count: int, length: int = PROMPT) -> float:
    """Returns the time for each new token of some requests at once. Their prompts take one step."""
    results = model.generate([_prompt(length) for _ in range(count)], STEPS + 1)
    return max(x.seconds - x.first_token_seconds for x in results) / (count * STEPS)


def _batched_by_llama_cpp(path: Path) -> Callable[[], float]:
    owner = llama_cpp.Llama(str(path), n_ctx=32, verbose=False)
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_seq_max = 256 * AT_ONCE, AT_ONCE
    options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
    context = llama_cpp.llama_init_from_model(owner.model, options)
    batch = llama_cpp.llama_batch_init(AT_ONCE * PROMPT, 0, 1)

    def decode(positions: range) -> float:
        batch.n_tokens, began = AT_ONCE * len(positions), time.perf_counter()
        for i, (row, position) in enumerate(itertools.product(range(AT_ONCE), positions)):
            batch.token[i], batch.pos[i], batch.logits[i] = 100, position, position == positions[-1]
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama.cpp could not decode {owner.model_path}.")
        return time.perf_counter() - began

    def measure() -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        decode(range(PROMPT))
        return (
            statistics.mean(decode(range(n, n + 1)) for n in range(PROMPT, PROMPT + STEPS))
            / AT_ONCE
        )

    return measure


def _tenth_turn(model: models.LanguageModel) -> Comparison:
    text = _prompt(16)
    for _ in range(10):
        before, text = model.usage().computed_tokens, text + _prompt(16)
        (answer,) = model.generate([text], 8)
        text += answer.tokens
    read = model.usage().computed_tokens - before - (len(answer.tokens) - 1)
    samples = {"maxjax": [read], "its new tokens": [16 + 1]}  # with the last of the answer before
    return Comparison(
        "Q4_0, what a chat's tenth turn reads", samples, {"its new tokens": 1}, "tokens"
    )


def _of_a_billion_weights(path: Path) -> Iterator[Comparison]:
    model, alone = models.load(path), quantized.theirs(path)
    step = quantized.ours(model)
    measures = {
        "one request": functools.partial(_ours, model, 1, len(quantized.PROMPT)),
        "a bare step": lambda: quantized.seconds(step, quantized.PROMPT)[1],
        "llama.cpp": lambda: quantized.seconds(alone, quantized.PROMPT)[1],
        "at once": functools.partial(_ours, model, AT_ONCE),
        "llama.cpp, batched": _batched_by_llama_cpp(path),
    }
    for measure in measures.values():
        measure()
    samples = alternate(measures, ROUNDS)
    for title, subject, limits in [
        ("Q4_0, a token of one request", "one request", {"a bare step": 1.03, "llama.cpp": 0.85}),
        (
            f"Q4_0, a token of {AT_ONCE} at once",
            "at once",
            {"one request": 0.5, "llama.cpp, batched": 1},
        ),
    ]:
        yield Comparison(title, {who: samples[who] for who in (subject, *limits)}, limits)
    yield _tenth_turn(model)


def _without_an_end(folder: Path) -> Path:
    """Lays SmolLM2 out with no end token, so that each answer has the length that is asked for."""
    source = models.locate(llama.DEFAULT_MODEL)
    config = json.loads((source / "config.json").read_bytes()) | {"eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    return folder


def _mixed_requests(folder: Path) -> Comparison:
    """transformers pads a batch to its longest prompt, and runs it until its longest answer."""
    rng, device = np.random.default_rng(0), torch_device()
    lengths, counts = rng.integers(8, 129, 32).tolist(), rng.integers(8, 65, 32).tolist()
    model = models.load(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)

    def ours() -> float:
        prompts, began = list(map(_prompt, lengths)), time.perf_counter()
        results = model.generate(prompts, counts)
        assert [len(x.tokens) for x in results] == counts, "an answer ended early"
        return time.perf_counter() - began

    def theirs() -> float:
        rows = [[0] * (max(lengths) - n) + _prompt(n) for n in lengths]
        ids, began = torch.tensor(rows, device=device), time.perf_counter()
        peer.generate(
            ids, attention_mask=ids > 0, max_new_tokens=max(counts), do_sample=False
        ).cpu()
        return time.perf_counter() - began

    ours()
    samples = alternate({"maxjax": ours, "transformers": theirs}, 3)
    return Comparison("SmolLM2, 32 requests of mixed lengths", samples, {"transformers": 0.5})


def run() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        quantized.write_model(path := Path(folder, "model.gguf"), "Q4_0")
        yield from _of_a_billion_weights(path)
    with tempfile.TemporaryDirectory() as folder:
        yield _mixed_requests(_without_an_end(Path(folder)))
