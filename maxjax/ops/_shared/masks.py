"""The masks of attention. Each has rank 4, and holds bools, or floats to add to the scores."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

Masks = Sequence[Array]  # at most one holds floats
Keep = Array | None  # true where a query may see a key
Bias = Array | None  # finite, and added to the scores


def kept(masks: Masks) -> Keep:
    flags = [mask if mask.dtype == jnp.bool_ else ~jnp.isneginf(mask) for mask in masks]
    return functools.reduce(jnp.logical_and, flags) if flags else None


def split(masks: Masks, dtype: np.dtype) -> tuple[Keep, Bias]:
    """Returns what to keep and a finite bias: a row of -inf would give NaN."""
    added = next((mask for mask in masks if mask.dtype != jnp.bool_), None)
    if added is None:
        return kept(masks), None
    # The floor keeps every bias above the score that cuDNN gives a hidden key.
    bias = jnp.maximum(added.astype(dtype), jnp.finfo(dtype).min / 2)
    is_data = kept([mask for mask in masks if mask is not added])
    return kept(masks), bias if is_data is None else jnp.where(is_data, bias, 0)


def causal(length: int, key_length: int) -> Array:
    return (jnp.arange(length)[:, None] >= jnp.arange(key_length))[None, None]
