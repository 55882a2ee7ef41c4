"""What a cache keeps under JAX's transforms, and what it forgets."""

import copy
import functools
import pickle
import sys

import jax
import numpy as np
import pytest

import maxjax
from maxjax import DType, MaxjaxError, nn
from maxjax import functional as F
from maxjax.driver import CPU


def running_mean(tokens, cache, window=None):
    x = tokens.cast(DType.float32)[..., None, None]
    return cache.last(cache.attend(0, 0 * x, 0 * x, x, window=window))


def new_cache(**options):
    return nn.KVCache(layers=1, heads=1, dim=1, capacity=8, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "transformed",
    [
        lambda types: jax.jit(running_mean),
        lambda types: jax.jit(maxjax.compile(running_mean, *types)),
        lambda types: functools.partial(jax.jit(lambda x, cache: (running_mean(x, cache), cache))),
    ],
)
def test_a_jitted_step_keeps_what_it_stores(transformed, dtype):
    cache = new_cache(dtype=dtype)
    step = transformed(cache.step_types)
    cache.feed(step, [[1, 3]])
    assert jax.tree.leaves(cache.feed(step, [[8]]))[0].item() == pytest.approx(4)


def test_a_step_that_would_lose_its_stores_is_told_what_to_return():
    cache, jitted = new_cache(), jax.jit(running_mean)
    for step in (functools.partial(jitted), jax.jit(lambda x, cache: jitted(x, cache))):
        with pytest.raises(MaxjaxError, match=r"\(logits, cache\) from the step"):
            cache.feed(step, [[1, 3]])
    assert cache.lengths == (0,)


@pytest.mark.parametrize(
    "through",
    [
        jax.jit(lambda cache: cache),
        jax.device_put,
        lambda x: jax.device_put(x, jax.devices("cpu")[1]),
    ],
)
def test_a_cache_that_jax_returns_goes_on(through):
    cache = new_cache(device=CPU())
    cache.feed(running_mean, [[1, 3]])
    moved = through(cache)
    assert moved.feed(running_mean, [[8]]).item() == pytest.approx(4)
    assert (moved.lengths, cache.feed(running_mean, [[2]]).item()) == ((3,), pytest.approx(2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_is_hidden_reaches_no_result(is_compiled):
    table = np.float32([1, 3, np.inf, np.nan, -np.inf])

    def step(tokens, cache):
        x = F.gather(table, tokens, axis=0)[..., None, None]
        key = F.where(F.is_nan(x), x, 0)
        return cache.attend(0, F.zeros_like(x), key, x, window=2)[..., 0, 0]

    cache = new_cache(batch=2)
    step = maxjax.compile(step, *cache.step_types) if is_compiled else step
    means = cache.feed(step, [[0, 2, 1, 0, 3, 1, 1], [1, 4, 2, 0, 0, 0, 3]])
    inf, nan = np.inf, np.nan
    np.testing.assert_equal(
        means.tolist(), [[1, inf, inf, 2, nan, nan, 3], [3, -inf, nan, inf, 1, 1, nan]]
    )
    cache.truncate([0, 1])
    assert cache.feed(step, [[0], [0]]).tolist() == [[1], [2]]


def test_a_window_may_be_longer_than_any_row():
    step = functools.partial(running_mean, window=sys.maxsize)
    assert new_cache().feed(step, [[1, 3]]).item() == 2


def test_a_failed_draw_leaves_the_cache_as_the_last_yield_did():
    factors = iter([1.0, 1.0, np.nan])

    def count_on(tokens, cache):
        return F.one_hot(cache.last(tokens) + 1, 10).cast(DType.float32) * next(factors), cache

    cache = new_cache()
    stream = nn.generate(count_on, [[1, 2]], cache)
    assert [next(stream), next(stream)] == [[3], [4]]
    with pytest.raises(ValueError, match="NaN"):
        next(stream)
    assert cache.lengths == (3,)


def test_generate_names_itself_once():
    with pytest.raises(MaxjaxError, match=r"^generate: max_new_tokens must"):
        nn.generate(running_mean, [[1]], new_cache(), max_new_tokens=[1])


@pytest.mark.bulk
def test_rows_are_forked_reordered_dropped_and_added():
    def of_two_heads(tokens, cache):
        x = tokens.cast(DType.float32)[..., None, None] * np.float32([[1], [10]])
        return cache.last(cache.attend(0, 0 * x, 0 * x, x))[..., 0]

    cache = nn.KVCache(layers=1, heads=2, dim=1, capacity=8, batch=3)
    step = maxjax.compile(of_two_heads, *cache.step_types)
    cache.feed(step, [[1, 3], [9], [5]])
    cache.select([2, 0, None, 0])
    assert cache.feed(step, [[7], [2], [4], [8]]).tolist() == [[6, 60], [2, 20], [4, 40], [4, 40]]
    for rows, message in [
        ([4], "no row 4"),
        ([], "needs a row"),
        (1, "a sequence of row"),
        ([True, False, True, True], "not a mask"),
        (np.ones(4, bool), "not a mask"),
    ]:
        with pytest.raises(MaxjaxError, match=message):
            cache.select(rows)
    with pytest.raises(MaxjaxError, match="between steps"):
        cache.feed(lambda tokens, cache: cache.select([0]), [[1]] * 4)
    assert cache.lengths == (2, 3, 1, 3)


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_copy_goes_its_own_way(fork, is_compiled):
    cache = new_cache(dtype="bfloat16", device=CPU(1))
    step = maxjax.compile(running_mean, *cache.step_types) if is_compiled else running_mean
    cache.feed(step, [[2]])
    twin = fork(cache)
    turns = [(twin, 100), (cache, 4), (twin, 0), (cache, 0)]
    assert [x.feed(step, [[token]]).item() for x, token in turns] == pytest.approx([51, 3, 34, 2])


@pytest.mark.parametrize("numbers", [[1], [2, 1]])
def test_a_pickled_cache_goes_on_from_any_devices(numbers):
    def on_each_device(tokens, cache):
        _, types = cache.step_types
        places = [own[0].device for own in types.tree_flatten()[0][0]]
        return [running_mean(tokens.to(place), cache).item() for place in places]

    cache = nn.KVCache(1, len(numbers), 1, 8, device=list(map(CPU, numbers)))
    cache.feed(on_each_device, [[1, 3]])
    loaded = pickle.loads(pickle.dumps(cache))
    assert loaded.feed(on_each_device, [[8]]) == pytest.approx([4] * len(numbers))


@pytest.mark.bulk
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_bias_by_position_and_a_sink(is_compiled):
    def step(tokens, cache):
        x = tokens.cast(DType.float32)[..., None, None]
        behind = cache.positions(tokens)[:, None, :, None] - np.arange(8)
        bias, sinks = behind.cast(DType.float32) * -np.log(2), np.zeros(1, "f4")
        return cache.last(cache.attend(0, 0 * x, 0 * x, x, bias=bias, sinks=sinks))[:, 0, 0]

    cache = new_cache(batch=2)
    step = maxjax.compile(step, *cache.step_types) if is_compiled else step
    want = [(4 / 4 + 6 / 2 + 7) / 2.75, 5 / 2]
    np.testing.assert_allclose(cache.feed(step, [[4, 6, 7], [5]]), want, rtol=1e-6)
