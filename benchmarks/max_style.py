"""SmolLM2 as a program for MAX, `examples/max_style_llama.py`, against `maxjax.models`."""

import functools
import importlib
import itertools
import sys
import time
from collections.abc import Iterator
from types import ModuleType

import llama

from benchmarks.harness import Comparison, alternate
from maxjax import models
from maxjax.experimental import _alias

PROMPT, STEPS, AT_ONCE, LIMIT = 32, 24, 8, 1.15

_fresh = itertools.count(100)


def _prompts(count: int) -> list[list[int]]:
    """Each starts as no earlier one does, so that `maxjax.models` reuses no page."""
    return [[next(_fresh), *range(100, 99 + PROMPT)] for _ in range(count)]


def _import_example() -> ModuleType:
    finders = list(sys.meta_path)
    _alias.install()
    try:
        return importlib.import_module("max_style_llama")
    finally:
        sys.meta_path[:] = finders


def run() -> Iterator[Comparison]:
    example, folder = _import_example(), models.locate(llama.DEFAULT_MODEL)
    model = models.load(folder)
    generator = example.Generator(folder, model.module.devices, AT_ONCE, PROMPT + STEPS + 1)

    def max_style(count: int) -> float:
        requests = [example.Request(i, example.Tokens(x)) for i, x in enumerate(_prompts(count))]
        with generator.manager.reserve([requests]):
            generator.step(requests)
            began = time.perf_counter()
            for _ in range(STEPS):
                generator.step(requests)
            return (time.perf_counter() - began) / (count * STEPS)

    def by_name(count: int) -> float:
        results = model.generate(_prompts(count), STEPS + 1)
        assert all(len(x.tokens) == STEPS + 1 for x in results), "an answer ended early"
        return max(x.seconds - x.first_token_seconds for x in results) / (count * STEPS)

    prompts = _prompts(2)
    if generator.generate(prompts, STEPS) != [x.tokens for x in model.generate(prompts, STEPS)]:
        raise AssertionError("the example and maxjax.models give different tokens.")
    for count, title in [(1, "one request"), (AT_ONCE, f"{AT_ONCE} at once")]:
        contenders = {"max.nn": max_style, "maxjax.models": by_name}
        measures = {name: functools.partial(own, count) for name, own in contenders.items()}
        for measure in measures.values():
            measure()
        samples = alternate(measures)
        yield Comparison(f"SmolLM2, a token of {title}", samples, {"maxjax.models": LIMIT})
