"""What a dry run has found."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Collective(NamedTuple):
    """An exchange between cards.

    Attributes:
        kind: XLA's name for it, such as "all-reduce".
        bytes: The most that one card sends, if the cards form a ring.
        group: The numbers of the cards that take part. If several groups do, the first.
    """

    kind: str
    bytes: int
    group: tuple[int, ...]


@dataclass(frozen=True)
class DryRun:
    """The compiler's figures for one run of a model. Each count of bytes is of the fullest card.

    Attributes:
        sizes: Those that it is compiled for, which for a padded dim is its bucket.
        cache_tokens: The size of a language model's pool.
        card_bytes: The memory of a card.
        data_bytes: The inputs, the outputs and the buffers, such as a cache.
        scratch_bytes: What the program needs beside those and the weights.
        launches: The kernels, copies and calls of libraries. Those in a loop count once.
        collectives: In order, and likewise once for a loop.
        text: The optimized program, or each of several in turn.
    """

    model: str
    target: str
    sizes: Mapping[str, int]
    cards_used: int
    cache_tokens: int | None
    card_bytes: int
    weight_bytes: int
    data_bytes: int
    scratch_bytes: int
    launches: int
    collectives: Sequence[Collective] = field(repr=False)
    text: str = field(repr=False)

    @property
    def total_bytes(self) -> int:
        """The weights, the data and the scratch together."""
        return self.weight_bytes + self.data_bytes + self.scratch_bytes

    @property
    def fits(self) -> bool:
        """Whether they fit the card. By default JAX takes only three quarters of one."""
        return self.total_bytes <= self.card_bytes

    def __str__(self) -> str:
        sizes = "".join(f", {name} = {size}" for name, size in self.sizes.items())
        rows = {
            "cards used": str(self.cards_used),
            **({"tokens in the cache": f"{self.cache_tokens:,}"} if self.cache_tokens else {}),
            "weights": _size(self.weight_bytes),
            "inputs, outputs, buffers": _size(self.data_bytes),
            "scratch": _size(self.scratch_bytes),
            "in all, on a card": _size(self.total_bytes),
            "launches": f"{self.launches:,}",
        }
        for kind, count in collections.Counter(x.kind for x in self.collectives).items():
            sent = sum(x.bytes for x in self.collectives if x.kind == kind)
            rows[f"{count} × {kind}, sending"] = _size(sent)
        verdict = (
            f"It {'fits' if self.fits else 'does not fit'} the card's {_size(self.card_bytes)}"
        )
        if self.fits and self.total_bytes > 0.75 * self.card_bytes:
            verdict += ", if XLA_PYTHON_CLIENT_MEM_FRACTION lets JAX take that much"
        width = max(map(len, rows))
        table = (f"  {name:{width}}  {value:>10}" for name, value in rows.items())
        heading = f"The model {self.model!r}, compiled for {self.target}{sizes}, and not run:"
        return "\n".join([heading, *table, f"{verdict}."])


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB" if power else f"{count} B"
