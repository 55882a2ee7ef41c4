"""A store loses nothing to Ctrl-C, to a failed call or to another thread."""

import contextlib
import contextvars
import random
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax.errors import LostValueError
from tests.support import compile_graph, tensor_type


def set_second(x):
    x[1] = 3.0


def set_in_a_branch(x):
    F.cond(x[0] < 1, None, lambda: set_second(x), lambda: None)


def set_lazily(x):
    with F.lazy():
        set_second(x)
    x.tolist()


def repeat_until_interrupted(step, delay):
    def repeat():  # apart, since on Python 3.13.0 an interrupt at a loop's jump escapes its `with`
        end = time.monotonic() + 0.1  # a collector's callback may swallow the interrupt
        signal.setitimer(signal.ITIMER_REAL, delay)
        while time.monotonic() < end:
            step()

    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), jax.enable_x64(False):
            repeat()
    except ValueError as error:  # JAX's caches wrap an interrupt that comes as they compare keys
        if "KeyboardInterrupt" not in str(error):
            raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16])
@pytest.mark.parametrize("store", [set_second, set_in_a_branch, set_lazily, "model"])
def test_ctrl_c_leaves_the_old_value_or_the_new(store, dtype):
    if store == "model":
        store = compile_graph(set_second, tensor_type(dtype, [4]).as_buffer())
    delays = random.Random(0)
    for _ in range(40):
        x = Tensor([0, 1, 2, 3], dtype=dtype)
        store(x)
        delay = delays.uniform(0.001, 0.004)
        contextvars.copy_context().run(repeat_until_interrupted, lambda x=x: store(x), delay)
        assert x.tolist() == [0, 3, 2, 3]


def test_a_store_leaves_the_signal_handlers_as_they_were():
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    set_second(Tensor([0, 1]))
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="limits the host's memory")
def test_a_lost_buffer_says_so_and_a_whole_store_mends_it():
    def attend(cache, x):
        column = F.unsqueeze(x, 1)
        cache[0] = F.sum(F.softmax(column @ column.T) @ column, axis=None, keepdims=False)
        return cache[0]

    types = tensor_type(DType.float32, [2]).as_buffer(), tensor_type(DType.float32, ["n"])
    model, cache = compile_graph(attend, *types), Tensor([1, 2])
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**40, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"(?i)memory"):
            model(cache, np.ones(2**20, np.float32))[0].tolist()  # asks for 4 TB
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    with pytest.raises(LostValueError, match="gives it a value again"):
        cache.tolist()
    cache[...] = Tensor([5, 6])
    assert cache.tolist() == [5, 6]


@pytest.mark.parametrize("through_a_model", [False, True])
def test_threads_that_store_into_one_tensor_lose_no_store(through_a_model):
    def store(table, row, column):
        table[row, column] = 1.0

    table, index = Tensor.zeros([4, 100]), tensor_type(DType.int64, [])
    if through_a_model:
        store = compile_graph(store, table.type.as_buffer(), index, index)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: [store(table, row, i) for i in range(100)], range(4)))
    assert table.to_numpy().min() == 1


def test_a_read_beside_a_store_gives_whole_values_or_explains():
    x = Tensor.zeros([64])

    def read():
        for _ in range(300):
            with contextlib.suppress(LostValueError):
                assert len(set((x + 1).tolist())) == 1

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        for step in range(300):
            x[...] = float(step)
        reading.result()
    assert x.tolist() == [299] * 64
