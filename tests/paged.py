"""Ragged batches on scattered pages, and their attention in NumPy."""

import dataclasses

import numpy as np
import scipy.special


@dataclasses.dataclass
class Batch:
    """The pool has keys at `[:, 0, 1]` and values at `[:, 1, 1]`, and NaN wherever nothing is."""

    pool: np.ndarray
    table: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray
    query: np.ndarray
    keys: list  # for each sequence, the old and the new
    values: list

    @property
    def layout(self):
        return self.table, self.lengths, self.offsets

    def new(self, each):
        """Returns the step's rows of the keys or the values, and junk for those in no sequence."""
        rows = np.concatenate([x[held:] for x, held in zip(each, self.lengths, strict=True)])
        widths = [(0, len(self.query) - len(rows)), (0, 0), (0, 0)]
        return np.pad(rows, widths, constant_values=np.inf).astype(np.float32)

    def pool_up_to(self, ends):
        pool, size = self.pool.copy(), self.pool.shape[3]
        for part, each in enumerate((self.keys, self.values)):
            for pages, x, end in zip(self.table, each, ends, strict=True):
                at = np.arange(end)
                pool[pages[at // size], part, 1, at % size] = x[:end]
        return pool

    def attended(self, is_causal=True, window=None, chunk=None, sinks=None, bias=None, scale=None):
        result = np.zeros(self.query.shape)
        _, heads, dim = self.query.shape
        for number, (first, last) in enumerate(zip(self.offsets, self.offsets[1:], strict=False)):
            if first == last:
                continue
            keys, values = (
                x[number].repeat(heads // x[number].shape[1], 1) for x in (self.keys, self.values)
            )
            scores = np.einsum("qhd,khd->hqk", self.query[first:last].astype("f8"), keys)
            scores *= scale or dim**-0.5
            own, at = self.lengths[number] + np.arange(last - first)[:, None], np.arange(len(keys))
            seen = ((at <= own) | (not is_causal)) & (at > own - (window or np.inf))
            seen &= chunk is None or at // chunk == own // chunk
            if bias is not None:
                whole = np.broadcast_to(bias, (heads, len(self.query), bias.shape[-1]))
                scores += whole[:, first:last, : len(keys)]
            sink = np.full(heads, -np.inf) if sinks is None else sinks
            sink = np.broadcast_to(sink[:, None, None], (*scores.shape[:2], 1))
            scores = np.concatenate([np.where(seen, scores, -np.inf), sink], -1)
            weights = scipy.special.softmax(scores, -1)[..., :-1]
            result[first:last] = np.einsum("hqk,khd->qhd", weights, values)
        return result


def draw_batch(rng, lengths, counts, size, heads=2, group=2, dim=8, dtype="f4", spare_rows=0):
    totals = np.add(lengths, counts)
    needed = -(-totals // size)
    pages = rng.permutation(needed.sum() + 2)
    table = np.full((len(totals), needed.max() + 1), len(pages), np.uint32)
    for row, own in zip(table, np.split(pages, needed.cumsum()), strict=False):
        row[: len(own)] = own
    keys, values = (
        [rng.normal(size=(n, heads, dim)).astype(dtype).astype("f8") for n in totals] for _ in "kv"
    )
    batch = Batch(
        np.full((len(pages), 2, 2, size, heads, dim), np.nan, dtype),
        table,
        np.array(lengths, np.uint32),
        np.cumsum([0, *counts]).astype(np.uint32),
        rng.normal(size=(sum(counts) + spare_rows, heads * group, dim)).astype("f4"),
        keys,
        values,
    )
    batch.pool = batch.pool_up_to(lengths)
    return batch
