"""Attention's sums over some of the keys, which can be merged with those over others."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class SoftmaxSums(NamedTuple):
    """What some keys give each query. The last axis has size 1, but for that of `total`."""

    peak: Array  # the highest score, against which the weights are taken
    weight: Array
    total: Array  # of the values, by their weights
    sees: Array  # whether it sees any of the keys

    def merged(self, other: "SoftmaxSums") -> "SoftmaxSums":
        peak = jnp.maximum(self.peak, other.peak)
        own, new = against(peak, self.peak), against(peak, other.peak)
        weight, total = self.weight * own + other.weight * new, self.total * own + other.total * new
        return SoftmaxSums(peak, weight, total, self.sees | other.sees)

    def mean(self) -> Array:
        """A query that sees nothing gets 0. A NaN there would reach the gradient."""
        return self.total / jnp.where(self.sees, self.weight, 1)


def against(peak: Array, scores: Array) -> Array:
    return jnp.exp(scores - jnp.where(jnp.isneginf(peak), 0, peak))
