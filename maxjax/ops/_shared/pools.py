"""Reads and writes the positions of sequences in a pool of pages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.packed import Stored, in_form_of, unpack
from maxjax._kit.shapes import is_static
from maxjax.ops._shared.ragged import Sequences


class Pool(NamedTuple):
    """Keys or values, and where each sequence has its own.

    Attributes:
        pages: `[pages, *parts, page size, heads, dim]`. Without a table, each sequence is one
            page, and they are `[sequences * heads, dim, capacity]`, as in `nn.KVCache`.
        table: `[sequences, pages]`, the pages of each in order.
        part: A flat index into the axes `parts`, such as a layer, or -1 for a bad one.
    """

    pages: Stored
    table: Array | None = None
    part: Array | None = None

    @property
    def capacity(self) -> int:
        """The most positions that a sequence can have."""
        shape = self.pages.shape
        return shape[2] if self.table is None else self.table.shape[1] * shape[-3]

    def heads_and_dim(self, sequences: int) -> tuple[int, ...]:
        shape = self.pages.shape
        return (shape[0] // sequences, shape[1]) if self.table is None else shape[-2:]

    def _index(self, owners: Array, positions: Array, is_used: Array | bool) -> tuple[Array, ...]:
        """A position that is not in use, or has no page, gets the page after the last."""
        assert self.table is not None
        count, *parts, size, _, _ = self.pages.shape
        entries = self.table.astype(jnp.int32).at[owners, positions // size]
        pages = entries.get(mode="fill", fill_value=-1)
        is_used &= self.part is None or self.part >= 0
        pages = jnp.where(is_used & (pages >= 0) & (positions >= 0), pages, count)
        within = () if self.part is None else jnp.unravel_index(self.part, parts)
        return pages, *within, positions % size

    def read(self, owners: Array, positions: Array) -> Array:
        """Returns `[..., heads, dim]` from pages that have a table, and NaN where there is none."""
        index = self._index(owners, positions, True)
        found = unpack(jax.tree.map(lambda x: x.at[index].get(mode="clip"), self.pages))
        return jnp.where((index[0] < self.pages.shape[0])[..., None, None], found, jnp.nan)

    def block(self, owners: Array, first: Array, count: int, sequences: int) -> Array:
        """Returns `[owners, count, heads, dim]`: the same positions of some sequences."""
        if self.table is not None:
            return self.read(owners[:, None], first + jnp.arange(count, dtype=jnp.int32))
        heads, dim = self.heads_and_dim(sequences)

        def own(x: Array) -> Array:
            corners = jax.vmap(lambda n: jnp.stack([n * heads, 0 * n, first]))(owners)
            found = jax.vmap(lambda at: lax.dynamic_slice(x, at, (heads, dim, count)))(corners)
            # Or XLA on a GPU would transpose all the pages, to save transposing this part.
            return lax.optimization_barrier(found.ravel()).reshape(found.shape)

        return unpack(jax.tree.map(own, self.pages)).transpose(0, 3, 1, 2)


@jax.jit  # so that it is traced once for all layers
def written(pool: Pool, new: Array, sequences: Sequences) -> Stored:
    """Returns the pages with each sequence's rows of `new` at their positions."""
    new = new.astype(pool.pages.dtype)
    if pool.table is None:
        pages = _with_columns(pool.pages, new, sequences)
    else:
        index = pool._index(*sequences.of_rows(new.shape[0]))
        rows = in_form_of(pool.pages, new)
        pages = jax.tree.map(lambda old, x: old.at[index].set(x, mode="drop"), pool.pages, rows)
    return lax.optimization_barrier(pages)


def _with_columns(pages: Stored, new: Array, sequences: Sequences) -> Stored:
    """A position is a column here. If XLA saw the pages reshaped, it would copy all of them."""
    (batch, length, heads, dim), capacity = new.shape, pages.shape[2]
    _, counts, starts = sequences

    def as_window(old: Array, new: Array) -> Array:
        width = min(length, capacity)
        first = jnp.minimum(starts[0], capacity - width)  # so that all the window fits
        at = jnp.arange(width) - (starts[0] - first)
        new = new if length == 1 else jnp.take(new, at, 2, mode="clip")
        kept = lax.dynamic_slice_in_dim(old, first, width, 2)
        new = jnp.where((at >= 0) & (at < counts[0]), new, kept)
        return lax.dynamic_update_slice_in_dim(old, new, first, 2)

    def scattered(old: Array, new: Array) -> Array:
        steps = jnp.arange(length)
        at = jnp.where(steps < counts[:, None], starts[:, None] + steps, capacity)
        # Every axis is indexed, or XLA would transpose the buffer to bring those that are first.
        rows, columns = jnp.arange(batch * heads)[:, None, None], jnp.arange(dim)[:, None]
        return old.at[rows, columns, jnp.repeat(at, heads, 0)[:, None]].set(new, mode="drop")

    is_one_row = all(map(is_static, (batch, length, capacity))) and batch == 1
    new = new.transpose(0, 2, 3, 1).reshape(batch * heads, dim, length)
    return jax.tree.map(as_window if is_one_row else scattered, pages, in_form_of(pages, new))
