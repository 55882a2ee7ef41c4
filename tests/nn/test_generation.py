"""The cache, sampling and generation, on a decoder small enough to write in NumPy too."""

import jax
import numpy as np
import pytest

import maxjax
from maxjax import DType, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax._graph import sampling
from maxjax._graph.sampling import sample
from maxjax._kit.checks import Report
from maxjax.driver import CPU
from maxjax.nn.generation import generate
from maxjax.nn.kv_cache import CacheFullError, KVCache
from tests.support import counting_compiles

_rng = np.random.default_rng(0)
TOKENS, PLACES = (_rng.normal(size=(n, 8, 3)).astype("f4") for n in (11, 24))
HEAD = _rng.normal(size=(12, 11)).astype("f4")
PROMPTS = [[1, 2, 3, 4, 5], [7], [9, 0, 9]]


def decoder(tokens, cache, window=None):
    x = F.gather(TOKENS, tokens, axis=0) + F.gather(PLACES, cache.positions(tokens), axis=0)
    mixed = cache.attend(0, x[:, :, :4], x[:, :, 4:6], x[:, :, 6:], window=window)
    return cache.last(mixed).reshape([-1, 12]) @ HEAD


def logits_after(tokens, window=0):
    x = TOKENS[tokens] + PLACES[: len(tokens)]
    keys, values = (part[-window:].repeat(2, 1) for part in (x[:, 4:6], x[:, 6:]))
    weights = np.exp(np.einsum("hd,khd->hk", x[-1, :4], keys) / 3**0.5)
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values).ravel() @ HEAD


def greedy(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits_after(text).argmax()))
    return text[len(prompt) :]


def new_cache(capacity=12, **options):
    return KVCache(1, 2, 3, capacity, **options)


def by_row(steps):
    return [[token for token in row if token is not None] for row in zip(*steps, strict=True)]


@pytest.fixture(scope="module")
def step():
    return maxjax.compile(decoder, *new_cache().step_types)


@pytest.mark.parametrize("chunk_size", [1, 2, 512])
def test_a_batch_gives_the_tokens_of_its_prompts_one_by_one(step, chunk_size):
    steps = generate(step, PROMPTS, new_cache(batch=3), 8, chunk_size=chunk_size)
    assert by_row(steps) == [greedy(prompt, 8) for prompt in PROMPTS]


@pytest.mark.bulk
def test_rows_stop_on_their_own_and_then_need_no_capacity(step):
    want = [greedy(prompt, 5) for prompt in PROMPTS]
    stop, cache = want[0][0], new_cache(7, batch=3)
    want = [row[: row.index(stop) + 1] if stop in row else row for row in want]
    assert by_row(generate(step, PROMPTS, cache, 5, stop_tokens=stop)) == want
    assert cache.lengths == tuple(len(a + b) - 1 for a, b in zip(PROMPTS, want, strict=True))


@pytest.mark.bulk
def test_a_full_cache_loses_no_token(step):
    cache, got = new_cache(6), []
    with pytest.raises(CacheFullError, match="holds 6 positions and needs 1 more"):
        for (token,) in generate(step, [[1, 2, 3]], cache):
            got.append(token)
    assert len(got) == 4
    cache.resize(12)
    assert got + by_row(generate(step, [got[-1:]], cache, 4))[0] == greedy([1, 2, 3], 8)


def test_a_padded_prompt_fits_up_to_the_last_position_and_compiles_once():
    step = maxjax.compile(decoder, *new_cache().step_types, buckets={"length": [16]})
    cache, text = new_cache(), [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
    for start, end in [(0, 3), (3, 8), (8, 12)]:
        got = cache.feed(step, [text[start:end]])
        np.testing.assert_allclose(got[0], logits_after(text[:end]), atol=1e-5)
    assert "length is padded" in step.explain() and step.explain().count("Compiled") == 1


def test_a_step_takes_the_memory_of_its_cache_and_compiles_nothing(step):
    def addresses():
        return [x._storage.value.unsafe_buffer_pointer() for x in cache._buffers[0]]

    tokens = generate(step, [[1]], cache := new_cache())
    next(tokens)
    before = addresses()
    with counting_compiles() as compiles:
        next(tokens)
    assert addresses() == before and not compiles


@pytest.mark.parametrize(("dtype", "atol"), [(DType.float32, 1e-5), (DType.bfloat16, 0.1)])
@pytest.mark.bulk
def test_an_eager_step_with_a_window_and_a_truncated_cache(dtype, atol):
    cache = new_cache(batch=2, dtype=dtype)
    cache.feed(decoder, np.array([[1, 2, 3], [4, 5, 6]]))
    cache.truncate([3, 1])
    got = cache.feed(lambda *inputs: decoder(*inputs, window=3), [[7], [8, 9, 0]])
    want = [logits_after(text, 3) for text in ([1, 2, 3, 7], [4, 8, 9, 0])]
    np.testing.assert_allclose(got, want, atol=atol)


@pytest.mark.bulk
def test_a_bad_token_leaves_the_cache_as_it_was(step):
    cache = new_cache()
    with pytest.raises(IndexError, match="11"):
        next(generate(step, [[1, 2, 11]], cache, chunk_size=1))
    assert cache.lengths == (0,)
    assert by_row(generate(step, [[4]], cache, 3)) == [greedy([4], 3)]


@pytest.mark.bulk
def test_a_step_that_is_called_directly_checks_its_capacity(step):
    with pytest.raises(IndexError, match="a row needs 13 positions"):
        step(np.ones((1, 13), np.int64), new_cache())


@pytest.mark.bulk
def test_a_saved_step_generates(step, tmp_path):
    step.save(tmp_path / "step.maxjax")
    model = InferenceSession().load(tmp_path / "step.maxjax")

    def loaded(*inputs):
        return model(*jax.tree.leaves(inputs, lambda x: isinstance(x, Tensor)))[0]

    assert by_row(generate(loaded, [[4]], new_cache(), 3)) == [greedy([4], 3)]


@pytest.mark.bulk
def test_a_key_repeats_a_run(step):
    def run(seed):
        options = {"temperature": 50.0, "key": jax.random.key(seed)}
        return by_row(generate(step, [[1]], new_cache(), 10, **options))[0]

    assert run(0) == run(0) != run(1) and len(set(run(0))) > 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: generate(decoder, [1, 2], new_cache()), r"pass \[tokens\]"),
        (lambda: generate(decoder, [[]], new_cache()), "prompt 0 is empty"),
        (lambda: generate(decoder, [[-1]], new_cache()), "0 or more, got -1"),
        (lambda: generate(decoder, PROMPTS, new_cache()), "3 rows, but the cache has batch=1"),
        (lambda: generate(decoder, [[1] * 13], new_cache()), "the cache is full"),
        (lambda: generate(decoder, [[1]], new_cache(), top_p=2), "top_p must be from 0 to 1"),
        (lambda: next(generate(lambda x, _: x[0], [[1]], new_cache())), "must return logits"),
        (lambda: new_cache().truncate(1), r"hold \[0\]"),
        (lambda: new_cache(device=[CPU(0), CPU(0)]), "distinct devices"),
        (lambda: new_cache().attend(0, *[Tensor.ones([1, 1, 4, 3])] * 3), "key must be"),
        (lambda: sample(Tensor([1.0]), -1), "temperature must be"),
        (lambda: sample(Tensor([1.0]), Tensor(-1.0)), "temperature must be"),
        (lambda: sample(Tensor([1.0, np.nan]), 0), "holds NaN"),
        (lambda: sample(Tensor([-np.inf])), "nothing but -inf"),
        (lambda: sample(Tensor(1.0)), "logits must be"),
    ],
)
@pytest.mark.bulk
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5, "top_k": 9, "top_p": 1}, [1, 16, 4, 9, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_p": 0.71}, [0, 4, 2, 3, 0]),
        ({"top_p": 0.71, "top_k": 3}, [0, 4, 0, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.45}, [0, 4, 2, 3, 0]),
        ({"temperature": np.zeros(4000, "f4")}, [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.bulk
def test_draws_follow_the_filtered_softmax(options, weights):
    logits = np.tile(np.float32([*np.log([1, 4, 2, 3]), -np.inf]), (4000, 1))
    drawn = sample(logits, **options, key=jax.random.key(0)).tolist()
    shares = np.bincount(drawn, minlength=5) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert ((shares > 0) == np.greater(weights, 0)).all()


@pytest.mark.bulk
def test_padding_changes_no_draw():
    def draw(x):
        return sample(x, top_p=0.9, key=np.array([1, 2], "uint32"))

    padded = maxjax.compile(draw, TensorType("float32", ["n", "v"]), buckets={"n": 32, "v": 16})
    assert padded(HEAD - 9).tolist() == draw(Tensor(HEAD - 9)).tolist()


@pytest.mark.bulk
def test_a_token_is_one_wait_for_the_device(step, monkeypatch):
    waits, failure, device_get = [], Report.failure, jax.device_get

    def watched(report):
        waits.extend(["a status"] * isinstance(report.status, jax.Array))
        return failure(report)

    monkeypatch.setattr(Report, "failure", watched)
    monkeypatch.setattr(jax, "device_get", lambda x: waits.append("a token") or device_get(x))
    tokens = by_row(generate(step, [[1]], new_cache(), 3, temperature=0.01, key=jax.random.key(0)))
    assert tokens == [greedy([1], 3)] and waits == ["a token"] * 3


@pytest.mark.bulk
@pytest.mark.parametrize("least_kept", [sampling._least_kept, sampling._least_kept.__wrapped__])
def test_both_forms_of_top_p_keep_the_fewest_that_reach_it(least_kept):
    weights = np.float32([[0.25, 1, 0.5, 0.25, 0]] * 5)
    top_p = np.float32([[0], [0.5], [0.6], [0.8], [1]])
    kept = weights >= least_kept(jax.numpy.asarray(weights), jax.numpy.asarray(top_p))
    assert (kept & (weights > 0)).sum(-1).tolist() == [1, 1, 2, 4, 4]
