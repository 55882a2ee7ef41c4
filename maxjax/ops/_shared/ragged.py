"""Groups of rows that differ in length, as the new tokens of several sequences do."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from maxjax._kit.padding import true_shape, true_size, with_tail


def firsts_of(counts: Array) -> Array:
    """Returns where each group starts, if they lie end to end."""
    return jnp.cumsum(counts, dtype=counts.dtype) - counts


def owners_of(firsts: Array, rows: int) -> Array:
    """Returns the group of each row. Those after the last group count as its own."""
    return (jnp.arange(rows)[:, None] >= firsts).sum(1, dtype=jnp.int32) - 1


class Sequences(NamedTuple):
    """For each sequence of a step: its first row, its count of rows, and their first position."""

    firsts: Array
    counts: Array
    starts: Array

    @classmethod
    def of(cls, span: Array, x: Array) -> "Sequences":
        """`x` is `[rows, heads, dim]`, or `[batch, length, heads, dim]` with a row for each."""
        starts, counts = with_tail(span, 0).astype(jnp.int32)
        if x.ndim == 3:
            return cls(firsts_of(counts), counts, starts)
        counts = jnp.minimum(counts, true_size(true_shape(x)[1])).astype(jnp.int32)
        return cls(jnp.arange(x.shape[0], dtype=jnp.int32) * x.shape[1], counts, starts)

    def of_rows(self, rows: int) -> tuple[Array, Array, Array]:
        """Returns each row's sequence, its position there, and whether it holds a token at all."""
        owners = owners_of(self.firsts, rows)
        steps = jnp.arange(rows, dtype=jnp.int32) - self.firsts[owners]
        return owners, self.starts[owners] + steps, steps < self.counts[owners]


class Tiles(NamedTuple):
    """Groups of rows, cut into tiles of one height, so that each tile lies within one group.

    Attributes:
        owners: `[tiles]`, the group of each.
        rows: `[tiles, height]`, the rows in each.
        is_used: Alike, and false where a group has ended.
        places: For each row, its place in `rows.ravel()`, or one past any if it is in no group.
    """

    owners: Array
    rows: Array
    is_used: Array
    places: Array

    @classmethod
    def of(cls, firsts: Array, counts: Array, rows: int, height: int, tiles: int) -> "Tiles":
        """`tiles` must be enough for any counts. Those that are not needed come last."""
        first_tiles = firsts_of((counts + height - 1) // height)
        owners = owners_of(first_tiles, tiles)
        skipped = (jnp.arange(tiles, dtype=jnp.int32) - first_tiles[owners]) * height
        steps = skipped[:, None] + jnp.arange(height, dtype=jnp.int32)
        own = jnp.minimum(firsts[owners, None] + steps, rows - 1)
        row_owners = owners_of(firsts, rows)
        row_steps = jnp.arange(rows, dtype=jnp.int32) - firsts[row_owners]
        places = first_tiles[row_owners] * height + row_steps
        places = jnp.where(row_steps < counts[row_owners], places, tiles * height)
        return cls(owners, own, steps < counts[owners, None], places)

    def joined(self, results: Array) -> Array:
        """Returns the rows of `[tiles, height, ...]` in their first order, and 0 for the others."""
        flat = results.reshape(self.rows.size, *results.shape[2:])
        return flat.at[self.places].get(mode="fill", fill_value=0)
