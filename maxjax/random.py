"""Seeded random tensors, drawn with JAX's generator.

A draw takes its key from one global state, which it advances. A lazy draw does so when it is
recorded, and a compiled model on each call. With `key=`, which is required under `jax.jit` and
the like, a draw depends on that key alone.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch import generator
from maxjax._dispatch.define import call_op, composite, named_in_errors, op_with
from maxjax._dispatch.handles import Handle, described, device_of, shape_of
from maxjax._dispatch.storage import is_sharded, location
from maxjax._graph.keys import graph_state, key_for, using_key
from maxjax._kit.dtypes import check_integer, check_real, is_float, is_integer
from maxjax._kit.op import Op
from maxjax._kit.roles import DeviceLike, DTypeLike, Exact, Sizes
from maxjax._kit.shapes import is_tensor, show
from maxjax._kit.sizes import check_broadcasts_to, check_not_negative
from maxjax._kit.traits import PARALLEL, Sized
from maxjax._tensor.contexts import call_on_tensors
from maxjax._types.arrays import ArrayLike, TensorLike
from maxjax._types.defaults import resolve_dtype
from maxjax._types.tensor_type import Type
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UsageError
from maxjax.ops._shared.drawing import by_true_position, unless_indexed
from maxjax.ops._shared.numbers import as_number, check_fits
from maxjax.ops.dropout import check_probability, drop
from maxjax.ops.placement import constant, transfer_to
from maxjax.tensor import Tensor

__all__ = [
    "gaussian",
    "gaussian_like",
    "normal",
    "normal_like",
    "seed",
    "set_seed",
    "uniform",
    "uniform_like",
    "using_key",
]


@named_in_errors
def set_seed(value: SupportsIndex | ArrayLike) -> None:
    """Sets the random state, which fixes the draws and the runs of models that follow.

    In a graph it sets that graph's state instead, so that every run repeats the draws after it.

    Args:
        value: An integer of up to 64 bits, or a tensor that holds one.

    Example:
        >>> from maxjax import random
        >>> random.set_seed(7)
        >>> first = random.uniform([3]).tolist()
        >>> random.set_seed(7)
        >>> random.uniform([3]).tolist() == first
        True
    """
    state = graph_state()
    if state is None:
        generator.set_state(_as_seed(value))
    elif isinstance(value, Handle):
        call_op(_reseed, state, transfer_to(value, device_of(state)))
    else:
        call_op(_reseed, state, np.uint64(_as_seed(value) % 2**64))


def seed() -> Tensor:
    """Returns the random state as an int64 scalar, from which `set_seed` resumes.

    Example:
        >>> from maxjax import random
        >>> random.set_seed(7)
        >>> random.seed().item()
        7
    """
    state = graph_state()
    return Tensor(np.asarray(generator.state()) if state is None else _seed(state))


@composite
def uniform(
    shape: Sizes = (),
    range: Sequence[TensorLike] = (0, 1),
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    key: ArrayLike | None = None,
) -> Array:
    """Returns values drawn evenly from `[low, high)`, in the default dtype unless one is given.

    Args:
        range: `(low, high)`: numbers, or tensors that broadcast to `shape`.
        key: A `jax.random` key to use in place of the global state.

    Example:
        >>> dice = F.uniform([100], (1, 7), dtype=DType.int8, key=jax.random.key(0))
        >>> sorted(set(dice.tolist()))
        [1, 2, 3, 4, 5, 6]
    """
    dtype = _real_dtype(dtype, device)
    if not hasattr(range, "__len__") or len(range) != 2:
        raise ArgumentError(f"range must be a pair (low, high), got {range!r}.")
    low, high = (as_number("range", bound) for bound in range)
    if isinstance(low, int | float) and isinstance(high, int | float):
        if not -np.inf < low <= high < np.inf:
            raise ArgumentError(f"range must be finite, with low <= high, got ({low}, {high}).")
        if dtype.is_integral():
            check_fits("the low end of range", low, dtype)
            check_fits("the last value in range", max(low, high - 1), dtype)
        else:
            low, high = float(low), float(high)
    return _uniform(*key_for(key, device), shape, low, high, dtype, device)


@composite
def gaussian(
    shape: Sizes = (),
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    key: ArrayLike | None = None,
) -> Array:
    """Returns normally distributed values, in the default dtype unless one is given.

    An integer dtype rounds them to the nearest.

    Args:
        mean: A number, or a tensor that broadcasts to `shape`.
        std: The standard deviation, likewise.
        key: A `jax.random` key to use in place of the global state.

    Example:
        >>> F.gaussian([2], mean=5, std=0.01, dtype=DType.int32).tolist()
        [5, 5]
    """
    dtype = _real_dtype(dtype, device)
    mean, std = as_number("mean", mean), as_number("std", std)
    if isinstance(std, int | float) and not std >= 0:
        raise ArgumentError(f"std must be 0 or more, got {std}.")
    return _gaussian(*key_for(key, device), shape, mean, std, dtype, device)


@composite
def uniform_like(
    like: ArrayLike | Type, range: Sequence[TensorLike] = (0, 1), *, key: ArrayLike | None = None
) -> Array:
    """As `uniform`, in the shape, dtype and device of a tensor, an array or a type.

    Example:
        >>> F.uniform_like(jnp.zeros((2, 3))).shape
        (2, 3)
    """
    return call_on_tensors(_draw_like, (uniform, like, range), {"key": key})


@composite
def gaussian_like(
    like: ArrayLike | Type,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    *,
    key: ArrayLike | None = None,
) -> Array:
    """As `gaussian`, in the shape, dtype and device of a tensor, an array or a type.

    Example:
        >>> F.gaussian_like(jnp.zeros((2, 3))).shape
        (2, 3)
    """
    return call_on_tensors(_draw_like, (gaussian, like, mean, std), {"key": key})


@composite
def dropout(
    x: TensorLike, p: float = 0.5, training: bool = True, *, key: ArrayLike | None = None
) -> Array:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    Args:
        training: If false, `x` is returned as it is, and nothing is drawn.
        key: A `jax.random` key to use in place of the global state.

    Example:
        >>> sorted(set(F.dropout(jnp.ones(100), 0.75, key=jax.random.key(0)).tolist()))
        [0.0, 4.0]
    """
    if check_probability(p) == 0 or not training:
        return constant(x)  # type: ignore[return-value]
    device = location(described(x)) if isinstance(x, Handle) else None
    return drop(x, *key_for(key, device), p)  # type: ignore[return-value]


normal = gaussian
normal_like = gaussian_like


def _draw_like(draw: Callable[..., object], like: Any, *parameters: object, key: object) -> object:
    if not is_tensor(like):
        raise UsageError(
            f"like must be a tensor, an array or a TensorType, got {type(like).__name__}.\n"
            f"{draw.__name__} takes a shape."
        )
    device = None if is_sharded(described(like)) else location(described(like))
    return draw(shape_of(like), *parameters, dtype=like.dtype, device=device, key=key)


def _real_dtype(dtype: DTypeLike | None, device: DeviceLike | None) -> DType:
    dtype = resolve_dtype(dtype, device)
    if not (is_float(dtype.dtype) or is_integer(dtype.dtype)):
        raise DTypeError(
            f"dtype must be a float or an integer, got {dtype.name}.\n"
            "For bools, compare a draw: uniform(shape) < probability."
        )
    return dtype


def _as_seed(value: Any) -> int:
    try:
        number = operator.index(value.item() if is_tensor(value) else value)
    except (TypeError, ValueError):
        raise UsageError(f"the seed must be one integer, got {value!r}.") from None
    if not -(2**63) <= number < 2**64:
        raise ArgumentError(f"the seed must fit in 64 bits, got {number}.")
    return number


def _state_from(state: Exact, seed: Exact) -> list[Array]:
    check_integer(seed=seed)
    if seed.size != 1:
        raise ShapeError(f"the seed must be one integer, got shape {show(seed.shape)}.")
    bits = seed.reshape(()).astype(jnp.uint64)
    return [jnp.stack([bits >> 32, bits]).astype(jnp.uint32)]


_reseed = Op(_state_from, "set_seed", axes=PARALLEL, updates=1, id="set_seed")


@op_with(axes=PARALLEL)
def _seed(state: Exact) -> Array:
    high, low = state.astype(jnp.int64)
    return high << 32 | low


def _working_dtype(dtype: np.dtype) -> type:
    """Returns the dtype to draw in.

    Narrow floats are rounded from float32, which has enough bits for the tails.
    """
    return jnp.float64 if dtype.itemsize == 8 else jnp.float32


@op_with(axes=Sized(exact=unless_indexed))
def _uniform(
    key: Exact,
    generator: str | None,
    shape: Sizes,
    low: Exact,
    high: Exact,
    dtype: DTypeLike,
    device: DeviceLike | None,
) -> Array:
    check_not_negative(shape=shape)
    check_broadcasts_to(shape, low=low, high=high)
    check_real(low=low, high=high)
    key = jax.random.wrap_key_data(key, impl=generator)
    if is_integer(dtype):
        low, high = (x if is_integer(x.dtype) else jnp.ceil(x).astype(int) for x in (low, high))
        return by_true_position(partial(jax.random.randint, key, dtype=dtype), shape, low, high)
    working = _working_dtype(dtype)
    values = by_true_position(
        lambda shape, *ends: jax.random.uniform(key, shape, working, *ends), shape, low, high
    ).astype(dtype)
    # Rounding can reach the high end, which is excluded.
    last = jnp.nextafter(*(lax.stop_gradient(x).astype(dtype) for x in (high, low)))
    return jnp.where(values > last, last, values)


@op_with(axes=Sized(exact=unless_indexed))
def _gaussian(
    key: Exact,
    generator: str | None,
    shape: Sizes,
    mean: Exact,
    std: Exact,
    dtype: DTypeLike,
    device: DeviceLike | None,
) -> Array:
    check_not_negative(shape=shape)
    check_broadcasts_to(shape, mean=mean, std=std)
    check_real(mean=mean, std=std)
    working = _working_dtype(dtype)
    key = jax.random.wrap_key_data(key, impl=generator)
    noise = by_true_position(partial(jax.random.normal, key, dtype=working), shape)
    values = noise * std.astype(working) + mean.astype(working)
    return (jnp.round(values) if is_integer(dtype) else values).astype(dtype)
