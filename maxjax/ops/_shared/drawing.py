"""Keeps a random draw the same in every bucket."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from maxjax._kit.padding import is_padded, known_as, raveled, reshaped
from maxjax._kit.roles import Sizes

THREEFRY = "threefry2x32"


def unless_indexed(generator: str | None, shape: Sizes, **_: object) -> object:
    """Returns the sizes of a draw that must not be padded.

    Only under JAX's default settings does a number depend on its position and not the size.
    """
    is_threefry = (generator or jax.default_prng_impl.value) == THREEFRY
    return () if is_threefry and jax.threefry_partitionable.value else shape


def by_true_position(draw: Callable[..., Array], shape: Sizes, *parameters: Array) -> Array:
    """Calls `draw(shape, *parameters)` so that padding changes none of the numbers."""
    if not is_padded(*shape[1:]):
        return draw(shape, *parameters)
    flat = [
        raveled(known_as(jnp.broadcast_to(x, shape), shape)) if x.ndim else x for x in parameters
    ]
    count = math.prod(shape)
    return reshaped(known_as(draw((count,), *flat), (count,)), shape)
