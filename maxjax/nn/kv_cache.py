"""The keys and values that a decoder has seen."""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Self, SupportsIndex, TypeAlias, TypeVar, cast

import jax
import numpy as np

from maxjax._dispatch import host, mode
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.handles import described, device_of, shape_of, storage_of
from maxjax._dispatch.storage import location
from maxjax._kit.shapes import is_static, is_tensor, show
from maxjax._types.arrays import ArrayLike
from maxjax._types.defaults import resolve_device, resolve_dtype
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import Dim
from maxjax._types.tensor_type import BufferType, TensorType
from maxjax.dtype import DType, DTypeLike
from maxjax.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
    UsageError,
)
from maxjax.nn._checks import count
from maxjax.ops import caching
from maxjax.ops.gathering import gather
from maxjax.ops.paging import reach
from maxjax.tensor import Tensor

__all__ = ["CacheFullError", "KVCache"]

_R = TypeVar("_R")
Rows: TypeAlias = Iterable[Iterable[SupportsIndex]] | ArrayLike
Counts: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | ArrayLike
# The devices, and the heads on each.
_Layout: TypeAlias = tuple[tuple[DeviceRef, ...], tuple[int, ...]]

_JITTED = type(jax.jit(abs))


class CacheFullError(OutOfRangeError):
    """A row of a `KVCache` is too full for its next tokens. The cache is as it was."""


@jax.tree_util.register_pytree_node_class
class KVCache:
    """Each layer's keys and values, updated in place, with a length for each row of a batch.

    A *step* is a function of `[batch, length]` tokens and a cache. It calls `attend` in each
    layer, and may be compiled with `step_types`. `feed` and `nn.generate` run one.

    Args:
        heads: Of keys and values. Each serves a group of consecutive query heads.
        dim: The size of a head.
        capacity: The most positions in a row. A step reads only those in use.
        device: One, or a list to split the heads over, as `numpy.array_split` does.

    Example:
        >>> cache = KVCache(layers=1, heads=1, dim=1, capacity=8)
        >>> def running_mean(tokens, cache):
        ...     x = tokens.cast(DType.float32)[..., None, None]
        ...     return cache.last(cache.attend(0, 0 * x, x, x))
        >>> cache.feed(running_mean, [[1, 3]]).item(), cache.feed(running_mean, [[8]]).item()
        (2.0, 4.0)
        >>> cache.lengths
        (3,)
    """

    def __init__(
        self,
        layers: int,
        heads: int,
        dim: int,
        capacity: int,
        *,
        batch: int = 1,
        dtype: DTypeLike | None = None,
        device: DeviceLike | Sequence[DeviceLike] | None = None,
    ) -> None:
        sizes = {"layers": layers, "heads": heads, "dim": dim, "capacity": capacity, "batch": batch}
        layers, heads, dim, capacity, batch = (count(self, *size, 1) for size in sizes.items())
        listed = (
            device if isinstance(device, Sequence) and not isinstance(device, str) else [device]
        )
        self._devices = tuple(map(resolve_device, listed))
        if not 0 < len(set(self._devices)) == len(listed) <= heads:
            raise DeviceError(
                f"KVCache: {heads} heads need 1 to {heads} distinct devices, got {self._devices}."
            )
        if not (dtype := resolve_dtype(dtype, self._devices[0])).is_float():
            raise DTypeError(f"KVCache: dtype must be a float, got {dtype.name}.")
        self._heads = tuple(map(len, np.array_split(range(heads), len(listed))))
        # For each device, the keys and then the values of each layer.
        self._buffers = [
            [
                Tensor.zeros([batch * own, dim, capacity], dtype=dtype, device=place)
                for _ in range(2 * layers)
            ]
            for place, own in zip(self._devices, self._heads, strict=True)
        ]
        self._spans: list[ArrayLike] = []
        self._set(np.zeros(batch, np.int32))

    @property
    def capacity(self) -> int:
        """The most positions that a row can hold."""
        return int(self._buffers[0][0].shape[2])

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many positions each row holds. Inside a compiled step, use `positions`."""
        return tuple(self._lengths().tolist())

    @property
    def step_types(self) -> tuple[TensorType, KVCache]:
        """The types of a step's tokens and cache, whose dims are batch, length and capacity."""
        batch, like = Dim("batch"), self._buffers[0][0]
        buffers = [
            [BufferType(like.dtype, [batch * heads, like.shape[1], "capacity"], device)] * len(own)
            for device, heads, own in zip(self._devices, self._heads, self._buffers, strict=True)
        ]
        spans = [TensorType(DType.int32, [2, batch], device) for device in self._devices]
        tokens = TensorType(DType.int64, [batch, "length"], self._devices[0])
        return tokens, self.tree_unflatten((self._devices, self._heads), (buffers, spans))

    @named_in_errors
    def positions(self, tokens: Tensor) -> Tensor:
        """Returns the position of each of a step's tokens, and 0 for those that fill out a row."""
        return mode.giving_tensors(caching.token_positions, self._span_for(tokens), tokens)

    @named_in_errors
    def last(self, x: Tensor) -> Tensor:
        """Returns `[batch, ...]` from `[batch, length, ...]`: each row at its own last token."""
        return mode.giving_tensors(caching.last_of_each_row, self._span_for(x), x)

    @named_in_errors
    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Stores keys and values after each row's length, and returns causal attention over all.

        The operands and the result are `[batch, length, heads, dim]`. In a cache on several
        devices they hold the heads of the device that `query` is on.

        Args:
            scale: Of the scores, by default `1 / sqrt(dim)`.
            window: A query sees only this many positions, its own included.
            sinks: `[heads]`. Each is a score that joins its head's softmax, and has no value.
            bias: Floats to add to the scores, which broadcast to `[batch, heads, length, keys]`.
                The last axis is a key's position, and must cover the longest row.
        """
        span, part = self._span_for(query), self._part_of(query)
        if (layer := count(self, "layer", layer)) >= (layers := len(self._buffers[part]) // 2):
            raise OutOfRangeError(f"layer is {layer}, but the cache has {layers} layers.")
        window = reach("window", window)
        keys, values = self._buffers[part][2 * layer : 2 * layer + 2]
        _check_operands(query, key, value, self._heads[part], int(keys.shape[1]))
        # Check the capacity once in a step: a check in each layer doubles the time to compile.
        checks = layer == 0 or mode.current_recorder() is None
        mode.giving_tensors(call_op, caching.append, keys, key, span, checks)
        mode.giving_tensors(call_op, caching.append, values, value, span, False)
        attend = functools.partial(caching.cached_attention, sinks=sinks, bias=bias)
        return mode.giving_tensors(attend, query, keys, values, span, scale, window)

    @named_in_errors
    def feed(self, step: Callable[[Tensor, Self], _R], rows: Rows) -> _R:
        """Runs a step on each row's next tokens, adds them to `lengths`, and returns its result.

        Rows may differ in length, and some may be empty. If the step raises, `lengths` stay.

        JAX's transforms work on a copy of the cache. A step that is `jax.jit(function)` is seen to.
        Any other that hands the cache to a transform must return `(result, cache)`.

        Raises:
            CacheFullError: If a row would exceed the capacity. The step is not run.
        """
        listed = token_rows(rows, self)
        check_capacity(self, counts := list(map(len, listed)))
        if not any(counts):
            raise ArgumentError("every row is empty.")
        tokens = np.zeros((len(listed), max(counts)), np.int64)
        for padded, row in zip(tokens, listed, strict=True):
            padded[: len(row)] = row
        self._set(lengths := self._lengths(), counts)
        try:
            result = self._run(step, Tensor(tokens, device=self._devices[0]))
            lengths = lengths + counts
        finally:
            self._set(lengths)
        return result

    @named_in_errors
    def truncate(self, lengths: Counts = 0) -> None:
        """Forgets all but the first positions of each row. Give one length, or one for each."""
        held, kept = self._lengths(), np.asarray(lengths)
        if kept.dtype.kind not in "iu" or kept.shape not in ((), held.shape):
            raise UsageError(f"lengths must be an int, or {len(held)} of them, got {lengths!r}.")
        if ((kept < 0) | (kept > held)).any():
            raise OutOfRangeError(f"the rows hold {held.tolist()}, so cannot keep {kept.tolist()}.")
        self._set(np.broadcast_to(kept, held.shape))

    @named_in_errors
    def resize(self, capacity: int) -> None:
        """Changes the capacity, and keeps what the rows hold. A step compiles for each capacity."""
        capacity = count(self, "capacity", capacity, max(1, *self.lengths))

        def resized(old: Tensor) -> Tensor:
            new = Tensor.zeros([*old.shape[:2], capacity], dtype=old.dtype, device=old.device)
            new[..., :shared] = old[..., :shared]
            return new

        shared = min(capacity, self.capacity)
        if capacity != self.capacity:
            self._buffers = [list(map(resized, own)) for own in self._buffers]

    @named_in_errors
    def select(self, rows: Iterable[SupportsIndex | None] | ArrayLike) -> None:
        """Makes row `i` a copy of what row `rows[i]` holds now, or an empty one for None.

        So rows can be reordered, forked, dropped and added, as beam search needs. It copies the
        cache, and a step compiles for each number of rows.

        Example:
            >>> cache = KVCache(layers=1, heads=1, dim=1, capacity=8, batch=2)
            >>> cache.feed(lambda tokens, cache: None, [[1], [2, 3]])
            >>> cache.select([1, 1, 0, None])
            >>> cache.lengths
            (2, 2, 1, 0)
        """
        held, given = self._lengths(), host.as_numpy(rows) if is_tensor(rows) else rows
        if not (isinstance(given, Iterable) and getattr(given, "ndim", 1) == 1):
            raise UsageError(f"rows must be a sequence of row numbers, got {rows!r:.80}.")
        if np.asarray(self._spans[0])[1, 0] != caching.LONGEST:
            raise UsageError("a step cannot change its cache's rows. Select them between steps.")
        listed = list(given)
        if any(isinstance(row, bool | np.bool_) for row in listed):
            raise UsageError("rows must be row numbers, not a mask. Pass numpy.flatnonzero(mask).")
        chosen = [None if row is None else count(self, "a row", row) for row in listed]
        if not chosen:
            raise ArgumentError("a cache needs a row, but none is selected.")
        if (sources := np.array([row or 0 for row in chosen])).max() >= len(held):
            raise OutOfRangeError(f"there is no row {sources.max()} in a batch of {len(held)}.")

        def selected(buffers: list[Tensor], heads: int) -> list[Tensor]:
            lines = (sources[:, None] * heads + np.arange(heads)).ravel()
            return [mode.giving_tensors(gather, x, lines, 0) for x in buffers]

        self._buffers = list(map(selected, self._buffers, self._heads))
        self._set(np.array([0 if row is None else held[row] for row in chosen]))

    def _run(self, step: Callable[[Tensor, Self], _R], tokens: Tensor) -> _R:
        """Calls a step, and makes sure that what it stores reaches this cache."""
        storages = [storage_of(buffer) for own in self._buffers for buffer in own]
        before = [(storage.value, storage.shares) for storage in storages]
        returned: object
        if type(step) is _JITTED:
            result, returned = _returning_the_cache(step)(tokens, self)
        else:
            result = step(tokens, self)
            returned = result[-1] if isinstance(result, tuple | list) and result else None
        if isinstance(returned, KVCache):
            buffers = (buffer for own in returned._buffers for buffer in own)
            for storage, buffer in zip(storages, buffers, strict=True):
                if storage is not storage_of(buffer):
                    storage.share_from(storage_of(buffer))
            return result
        for storage, (value, shares) in zip(storages, before, strict=True):
            if storage.value is value and storage.shares > shares:
                raise UsageError(
                    "the step gave the cache to jax.jit or the like, which stored into a copy.\n"
                    "Return that copy from the transform, and (logits, cache) from the step."
                )
        return result

    def _knows_lengths(self) -> bool:
        span = self._spans[0]
        return isinstance(span, np.ndarray | jax.Array) and not isinstance(span, jax.core.Tracer)

    def _lengths(self) -> np.ndarray:
        if not self._knows_lengths():
            raise UsageError(
                "a cache's lengths are not known while a step is compiled.\n"
                "Use cache.positions(tokens) in the step, and feed the cache outside it."
            )
        return cast(np.ndarray, np.asarray(self._spans[0])[0])

    def _set(self, lengths: np.ndarray, counts: Sequence[int] | None = None) -> None:
        span = np.array([lengths, counts or [caching.LONGEST] * len(lengths)], np.int32)
        self._spans = [span] * len(self._devices)

    def _part_of(self, x: Tensor) -> int:
        if len(self._devices) == 1:
            return 0
        if (device := device_of(x)) not in self._devices:
            raise DeviceError(f"the tensor is on {device}, but the cache on {self._devices}.")
        return self._devices.index(device)

    def _span_for(self, x: Tensor) -> ArrayLike:
        if not is_tensor(x):
            raise UsageError(f"a tensor is needed, got {type(x).__name__}.")
        span, shape = self._spans[self._part_of(x)], shape_of(x)
        if len(shape) < 2 or shape[0] != (batch := shape_of(span)[1]):
            raise ShapeError(
                f"the shape must be [{shape_of(span)[1]}, length, ...], as the cache's batch is, "
                f"got {show(shape)}."
            )
        if shape[1] == 0:
            raise ShapeError(f"a step needs a token, got shape [{batch}, 0, ...].")
        return span

    def tree_flatten(self) -> tuple[tuple[object, object], _Layout]:
        """For JAX, to which a cache is a pytree."""
        return (self._buffers, self._spans), (self._devices, self._heads)

    @classmethod
    def tree_unflatten(cls, layout: _Layout, children: Sequence[object]) -> Self:
        """For JAX, to which a cache is a pytree."""
        cache = object.__new__(cls)
        cache._devices, cache._heads = layout
        vars(cache).update(zip(("_buffers", "_spans"), children, strict=True))
        if all(isinstance(span, jax.Array) for span in cache._spans) and cache._knows_lengths():
            cache._follow_buffers()  # `jax.device_put` may have moved them
        return cache

    def _follow_buffers(self) -> None:
        pairs = zip(self._buffers, self._devices, strict=True)
        self._devices = tuple(location(described(own[0])) or old for own, old in pairs)

    def __copy__(self) -> Self:
        buffers = [list(map(copy.copy, own)) for own in self._buffers]
        return self.tree_unflatten((self._devices, self._heads), (buffers, self._spans))

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)  # the deep copy of a Tensor is that Tensor, stores and all

    def __setstate__(self, state: dict[str, object]) -> None:
        """Tensors are unpickled on the default device, which the parts of a split cannot share."""
        vars(self).update(state)
        if len(self._devices) > 1 and isinstance(self._buffers[0][0], Tensor):
            pairs = zip(self._buffers, self._devices, strict=True)
            self._buffers = [[x.to(device) for x in own] for own, device in pairs]
        self._follow_buffers()

    def __repr__(self) -> str:
        like = self._buffers[0][0]
        known = f", lengths={self.lengths}" if self._knows_lengths() else ""
        return (
            f"KVCache(layers={len(self._buffers[0]) // 2}, heads={sum(self._heads)}, "
            f"dim={like.shape[1]}, capacity={like.shape[2]}{known})"
        )


_Jitted: TypeAlias = Callable[[Tensor, KVCache], tuple[object, KVCache]]
_returning = weakref.WeakKeyDictionary[object, _Jitted]()


def _returning_the_cache(
    step: Callable[[Tensor, KVCache], _R],
) -> Callable[..., tuple[_R, KVCache]]:
    """Jits the function of a jitted step again, with the cache as a further result."""
    if step not in _returning:
        function = weakref.ref(step.__wrapped__)  # type: ignore[attr-defined]
        _returning[step] = jax.jit(lambda tokens, cache: (cache._run(function(), tokens), cache))
    return cast(Callable[..., tuple[_R, KVCache]], _returning[step])


def _check_operands(query: Tensor, key: Tensor, value: Tensor, heads: int, dim: int) -> None:
    shape = shape_of(query)
    if len(shape) != 4 or not is_static(shape[2]) or shape[2] % heads or shape[3] != dim:
        raise ShapeError(
            f"query must be [batch, length, a multiple of {heads}, {dim}], got {show(shape)}."
        )
    needed = (*shape[:2], heads, dim)
    for name, x in {"query": query, "key": key, "value": value}.items():
        if not (is_tensor(x) and DType(x.dtype).is_float()):
            raise DTypeError(f"{name} must be a tensor of floats, got {getattr(x, 'dtype', x)}.")
        if name != "query" and tuple(shape_of(x)) != needed:
            raise ShapeError(f"{name} must be {show(needed)}, got {show(shape_of(x))}.")


def token_rows(rows: Rows, cache: KVCache) -> list[list[int]]:
    """Returns a list of token ids for each row of a cache."""
    given = host.as_numpy(rows) if is_tensor(rows) else rows
    try:
        listed = [
            list(map(operator.index, host.as_numpy(row) if is_tensor(row) else row))
            for row in cast(Iterable[Iterable[SupportsIndex]], given)
        ]
    except TypeError:
        raise UsageError(
            f"each row must be a sequence of token ids, got {rows!r:.80}.\n"
            "For one row, pass [tokens]."
        ) from None
    if len(listed) != (batch := len(cache.lengths)):
        raise ShapeError(f"there are {len(listed)} rows, but the cache has batch={batch}.")
    if (lowest := min((min(row) for row in listed if row), default=0)) < 0:
        raise OutOfRangeError(f"a token id must be 0 or more, got {lowest}.")
    return listed


def check_capacity(cache: KVCache, counts: Sequence[int]) -> None:
    capacity = cache.capacity
    for row, (held, more) in enumerate(zip(cache.lengths, counts, strict=True)):
        if held + more > capacity:
            raise CacheFullError(
                f"the cache is full: row {row} holds {held} positions and needs {more} more, but "
                f"the capacity is {capacity}.\nCall cache.resize, and go on from the last token."
            )
