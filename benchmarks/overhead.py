"""What maxjax itself costs: dispatch, stores, the import, recording, and memory over time."""

import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Comparison, alternate, finish, time_calls
from maxjax import DType, Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F

REPEATS = 50  # calls in one timing, so that the clock and the wait count for little
ROW = 1024


def run() -> Iterator[Comparison]:
    yield from _eager_calls()
    yield _many_weights()
    yield from _stores()
    yield _import_time()
    yield from _recording()
    yield from _memory_over_time()


def per_call(name: str, calls: dict[str, Callable[[], Any]], limit: float) -> Comparison:
    def repeated(call: Callable[[], Any]) -> Any:
        for _ in range(REPEATS):
            result = call()
        return result

    loops = {who: functools.partial(repeated, call) for who, call in calls.items()}
    timed = time_calls(loops, rounds=31)  # waking XLA's thread makes single rounds noisy
    samples = {who: [seconds / REPEATS for seconds in times] for who, times in timed.items()}
    return Comparison(name, samples, {list(calls)[1]: limit})


def _eager_calls() -> Iterator[Comparison]:
    x, scale = jnp.ones((2, 3)), jnp.ones(3)
    tensor = Tensor(x)

    def layer_norm() -> jax.Array:
        centered = x - x.mean(-1, keepdims=True)
        return centered * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + scale

    for name, ours, theirs, limit in [
        ("add, arrays", lambda: F.add(x, x), lambda: jnp.add(x, x), 1.5),
        ("add, Tensors", lambda: F.add(tensor, tensor), lambda: jnp.add(x, x), 2),
        ("softmax", lambda: F.softmax(x), lambda: jax.nn.softmax(x), 1 / 3),
        ("layer_norm", lambda: F.layer_norm(x, scale, scale, 1e-5), layer_norm, 1 / 3),
        ("x[0, 1:]", lambda: tensor[0, 1:], lambda: x[0, 1:], 1 / 3),
    ]:
        yield per_call(f"eager {name}", {"maxjax": ours, "JAX": theirs}, limit)


def _many_weights() -> Comparison:
    x, weights = jnp.ones(4), [jnp.full(4, float(i)) for i in range(200)]
    tensor = Tensor(x)
    model = InferenceSession().load(Graph("sum", lambda y: sum(weights, y), [tensor.type]))
    bare = jax.jit(lambda y, terms: sum(terms, y))
    calls = {"maxjax": lambda: model(tensor), "JAX": lambda: bare(x, weights)}
    return per_call("model with 200 weights", calls, 1.5)


def _row_store(megabytes: int, dtype: DType, in_graph: bool) -> Callable[[], None]:
    buffer = Tensor.zeros([megabytes * 2**20 // (ROW * dtype.size_in_bytes), ROW], dtype=dtype)
    row = Tensor.ones([ROW], dtype=dtype)

    def store(destination: Any, source: Any, index: Any) -> None:
        F.buffer_store_slice(destination, source, [index])

    types = [buffer.type.as_buffer(), row.type, TensorType(DType.int64, [], row.device)]
    call = InferenceSession().load(Graph("store", store, types)) if in_graph else store

    def timed() -> None:
        call(buffer, row, 3)
        finish(jax.tree.leaves(buffer._storage.value))  # a public read would share the memory

    return timed


def _stores() -> Iterator[Comparison]:
    for dtype in (DType.float32, DType.bfloat16):
        for where in ("eager", "graph"):
            calls = {f"{size} MB": _row_store(size, dtype, where == "graph") for size in (256, 1)}
            name = f"store a row in 256 MB, {dtype.name}, {where}"
            yield Comparison(name, time_calls(calls), {"1 MB": 2})


def _import_time() -> Comparison:
    with tempfile.TemporaryDirectory() as cache:
        # Compiled to bytecode first, as an installed package is.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}

        def seconds(module: str) -> float:
            program = f"import time; t = time.time(); import {module}; print(time.time() - t)"
            return float(subprocess.check_output([sys.executable, "-c", program], env=environment))

        seconds("maxjax")
        samples = alternate({"maxjax": lambda: seconds("maxjax"), "JAX": lambda: seconds("jax")})
    return Comparison("import", samples, {"JAX": 1.2})


def _chain(nodes: int) -> Graph:
    def forward(x: Any) -> Any:
        for _ in range(nodes):
            x = F.tanh(x)
        return x

    return Graph("chain", forward, [TensorType(DType.float32, ["n"], Tensor(0).device)])


def _recording() -> Iterator[Comparison]:
    def seconds(nodes: int) -> float:
        gc.collect()  # or the last round's graph is freed on this one's clock
        start = time.perf_counter()
        _chain(nodes)
        return time.perf_counter() - start

    def peak_bytes(nodes: int) -> float:
        tracemalloc.start()
        _chain(nodes)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    InferenceSession().load(_chain(50_000))  # which must not recurse
    for name, measure, rounds, unit in [("time", seconds, 7, "s"), ("memory", peak_bytes, 1, "B")]:
        measures = {f"{n:,} nodes": functools.partial(measure, n) for n in (50_000, 5_000)}
        samples = alternate(measures, rounds)
        yield Comparison(f"record 50,000 nodes, {name}", samples, {"5,000 nodes": 12}, unit)


def _resident_bytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _eager_work() -> Callable[[int], object]:
    x = Tensor.ones([8])
    return lambda i: x * i


def _model_work() -> Callable[[int], object]:
    model = InferenceSession().load(_chain(1))
    return lambda i: model(np.zeros(i, np.float32))


def _growth(make_work: Callable[[], Callable[[int], object]], count: int) -> float:
    """Returns the bytes that a process gains in the last four fifths of some calls."""
    call = make_work()
    for i in range(count):
        call(i)
        if i == count // 5:
            early = _resident_bytes()
    return max(_resident_bytes() - early, 1)


def _memory_over_time() -> Iterator[Comparison]:
    """Each is measured in a new process, where no memory that was freed earlier can hide a leak."""
    for name, make_work, count, budget in [
        ("100,000 eager calls", _eager_work, 100_000, 2_000_000),
        ("a model at 500 sizes", _model_work, 500, 20_000_000),  # it compiles four more buckets
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            growth = pool.submit(_growth, make_work, count).result()
        samples = {"maxjax": [growth], "a budget": [budget]}
        yield Comparison(f"memory gained in {name}", samples, {"a budget": 1}, "B")
