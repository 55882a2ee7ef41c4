"""What the architectures differ in, whichever kind of file says so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from maxjax.errors import ArgumentError, UnsupportedError
from maxjax.nn.rope import scaling

_T = TypeVar("_T")


class Rotary(NamedTuple):
    """Rotary positions: the frequencies, a factor of the cosines and sines, and which dims pair."""

    frequencies: tuple[float, ...]
    gain: float
    adjacent: bool = False

    @classmethod
    def of(cls, dim: int, base: float, stretch: Mapping[str, object] | None = None) -> "Rotary":
        frequencies, gain = scaling.frequencies(dim, base, stretch)
        return cls(tuple(frequencies.tolist()), gain)


class LayerConfig(NamedTuple):
    """`window` is how many positions a token sees, if not all."""

    rotary: Rotary
    window: int | None = None
    has_experts: bool = False


@dataclass(frozen=True)
class Config:
    """The sizes and parts of a `Decoder`.

    Attributes:
        context: The most positions that it was made for.
        units: Of an MLP. `expert_units` are those of each of its `experts`.
        scale: Of attention's scores.
        extras: The names of the biases and scales that its projections have.
        normalizes_shares: The shares of the experts that a token uses add up to 1.
        is_gemma: It scales the embedding, uses GELU, and has norms around attention and the MLP,
            which multiply by 1 more than their weights.
        logit_cap: The logits approach it by a tanh.
    """

    architecture: str
    vocabulary: int
    context: int
    width: int
    heads: int
    key_heads: int
    head_dim: int
    units: int
    layers: tuple[LayerConfig, ...]
    epsilon: float
    scale: float
    is_tied: bool
    extras: frozenset[str] = frozenset()
    has_head_norms: bool = False
    experts: int = 0
    experts_used: int = 0
    expert_units: int = 0
    normalizes_shares: bool = False
    is_gemma: bool = False
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ArgumentError(
                f"the model's {self.heads} heads are no multiple of its {self.key_heads} for keys."
            )
        if self.experts_used > self.experts:
            raise ArgumentError(
                f"the model uses {self.experts_used} of its {self.experts} experts."
            )

    def __repr__(self) -> str:
        sizes = f"layers={len(self.layers)}, width={self.width}, context={self.context}"
        return f"Config({self.architecture!r}, {sizes})"


class Options:
    """The keys of a file, read by type. One that is null counts as absent.

    Args:
        source: What errors call the file.
    """

    def __init__(self, given: Mapping[str, object], source: str = "config.json") -> None:
        self.source = source
        self.given = {name: value for name, value in given.items() if value is not None}
        self.read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        """Without a default, the key must be there."""
        self.read.add(name)
        if (value := self.given.get(name, default)) is None:
            raise ArgumentError(f"{self.source} lacks {name}.")
        if not isinstance(value, kind):
            raise ArgumentError(
                f"{self.source}'s {name} is {value!r:.80}, which is no {kind.__name__}."
            )
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, int, default))

    def size(self, name: str, default: int | None = None) -> int:
        if (size := self.get(name, int, default)) < 1:
            raise ArgumentError(
                f"{self.source}'s {name} is {size}, but must be a positive integer."
            )
        return size

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, object, default)
        if not (isinstance(value, int | float) and 0 < value < np.inf):
            raise ArgumentError(
                f"{self.source}'s {name} is {value!r}, but must be a positive number."
            )
        return value

    def require(self, implemented: Mapping[str, object]) -> None:
        """Refuses each key that is there, and has not the one value that is implemented."""
        self.read.update(implemented)
        for name, wanted in implemented.items():
            if (value := self.given.get(name, wanted)) != wanted:
                raise UnsupportedError(
                    f"{self.source}'s {name} is {value!r:.80}, but only {wanted!r} is implemented."
                )


def check_architecture(name: object, known: Mapping[str, object]) -> str:
    if not (isinstance(name, str) and name in known):
        raise UnsupportedError(
            f"the model's type is {name!r}, which is none of {', '.join(known)}."
        )
    return name
