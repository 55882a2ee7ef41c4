"""Streams the tokens that continue a batch of prompts."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import SupportsIndex, TypeAlias

import jax
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.handles import described, shape_of
from maxjax._graph.keys import key_for
from maxjax._graph.sampling import check_options, sample
from maxjax._kit.checks import Postponed, fetched, postponing
from maxjax._kit.shapes import is_tensor, show
from maxjax._types.arrays import ArrayLike
from maxjax.errors import ArgumentError, ShapeError, UsageError
from maxjax.nn._checks import count
from maxjax.nn._compiled import CompiledModule
from maxjax.nn.kv_cache import KVCache, Rows, check_capacity, token_rows
from maxjax.tensor import Tensor

__all__ = ["generate"]

Step: TypeAlias = Callable[[Tensor, KVCache], ArrayLike | tuple[ArrayLike, KVCache]]


@named_in_errors
def generate(
    step: Step,
    prompts: Rows,
    cache: KVCache,
    max_new_tokens: int | None = None,
    *,
    stop_tokens: Iterable[SupportsIndex] | SupportsIndex = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    key: ArrayLike | None = None,
    chunk_size: int = 512,
) -> Iterator[list[int | None]]:
    """Yields lists that hold each row's next token, or None once the row has stopped.

    The prompts follow whatever the cache holds. A token enters the cache only when the next is
    asked for, so to go on later, start the next prompt with the last token. After an error the
    cache is as the last yield left it.

    Args:
        step: A function of `[batch, length]` tokens and the cache, usually compiled. It returns
            the logits after each row's last token, `[batch, vocabulary]`: see `KVCache.last`.
        prompts: Token ids for each row of the cache. Their lengths may differ.
        max_new_tokens: For each row. Without it, rows go on until they stop.
        stop_tokens: A row stops after it has given one of these.
        temperature: 0 takes the likeliest token. It and the next four are as in `F.sample`.
        chunk_size: Prompts are read this many tokens at a time. With 1, a compiled step needs no
            program but that of decoding.

    Raises:
        CacheFullError: When a row exceeds the capacity, after every token so far has been yielded.

    Example:
        >>> def count_on(tokens, cache):
        ...     return F.one_hot(cache.last(tokens) + 1, 10).cast(DType.float32)
        >>> cache = KVCache(layers=1, heads=1, dim=1, capacity=8, batch=2)
        >>> list(generate(count_on, [[1, 2], [4]], cache, stop_tokens=[5]))
        [[3, 5], [4, None], [5, None]]
    """
    if not (callable(step) and isinstance(cache, KVCache)):
        raise UsageError(
            "it takes a function, the prompts and a KVCache, "
            f"got {type(step).__name__} and {type(cache).__name__} for the first and the third."
        )
    rows = token_rows(prompts, cache)
    if not all(rows):
        raise ArgumentError(f"prompt {rows.index([])} is empty, but each needs a token.")
    limit = None if max_new_tokens is None else count("generate", "max_new_tokens", max_new_tokens)
    chunk_size = count("generate", "chunk_size", chunk_size, 1)
    stops = {count("generate", "a stop token", token) for token in _each(stop_tokens)}
    check_options(temperature, top_k, top_p, min_p)
    check_capacity(cache, list(map(len, rows)))
    root = None if key is None else _typed(key)

    def draw(rows: list[list[int]], number: int) -> list[int]:
        lengths = cache.lengths
        try:
            # The checks are read with the token, so that the device is waited for only once.
            later: Postponed = []
            with (
                postponing(later) if isinstance(step, CompiledModule) else contextlib.nullcontext()
            ):
                logits = _read(step, rows, cache, chunk_size)
            own = None if root is None else jax.random.fold_in(root, number)
            with postponing(later):
                drawn = sample(logits, temperature, top_k=top_k, top_p=top_p, min_p=min_p, key=own)
            return fetched(described(drawn), later).tolist()
        except BaseException:
            cache.truncate(lengths)  # or a second try would read the same tokens twice
            raise

    def stream(rows: list[list[int]]) -> Iterator[list[int | None]]:
        for number in itertools.islice(itertools.count(), limit):
            pairs = zip(draw(rows, number), rows, strict=True)
            tokens = [token if row else None for token, row in pairs]
            rows = [[] if token is None or token in stops else [token] for token in tokens]
            yield tokens
            if not any(rows):
                return

    return stream(rows)


def _typed(key: ArrayLike) -> jax.Array:
    data, generator = key_for(key, None)
    return jax.random.wrap_key_data(jax.numpy.asarray(host.as_numpy(data)), impl=generator)


def _each(tokens: object) -> Iterable[object]:
    if is_tensor(tokens):
        return np.ravel(host.as_numpy(tokens))
    return tokens if isinstance(tokens, Iterable) else [] if tokens is None else [tokens]


def _read(step: Step, rows: list[list[int]], cache: KVCache, chunk_size: int) -> ArrayLike:
    """Chunks are counted from the rows' ends, so that the last one has the logits of all."""
    for after in reversed(range(0, max(map(len, rows)), chunk_size)):
        result = cache.feed(step, [row[-after - chunk_size : -after or None] for row in rows])
    match result:
        case [logits, KVCache()]:
            pass
        case _:
            logits = result
    if not is_tensor(logits) or len(shape := shape_of(logits)) != 2 or shape[0] != len(rows):
        got = show(shape_of(logits)) if is_tensor(logits) else type(logits).__name__
        raise ShapeError(
            f"generate: the step must return logits of shape [{len(rows)}, vocabulary], "
            f"got {got}.\ncache.last(x) takes each row's last token."
        )
    return logits
