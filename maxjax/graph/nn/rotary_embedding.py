"""Rotary position embeddings. They have no weights: their tables are constants of the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar, overload

import numpy as np

from maxjax import functional as F
from maxjax._graph.value import TensorValue, TensorValueLike, as_value
from maxjax._types.dim import DimLike
from maxjax.errors import ArgumentError, ShapeError
from maxjax.graph.nn._parts import as_input
from maxjax.graph.nn._rotary import Rotary, Yarn, YarnScalingParams, max_yarn
from maxjax.graph.nn.layer import Module
from maxjax.nn.rope._stretching import llama3, magnitude
from maxjax.ops.rotary import embed
from maxjax.tensor import Tensor

__all__ = [
    "DeepseekYarnRopeScalingParams",
    "DeepseekYarnRotaryEmbedding",
    "LinearScalingParams",
    "Llama3RopeScalingParams",
    "Llama3RotaryEmbedding",
    "LongRoPERotaryEmbedding",
    "LongRoPEScalingParams",
    "RotaryEmbedding",
    "YarnRotaryEmbedding",
    "YarnScalingParams",
]

_P = TypeVar("_P")


class _TableOfGraph:
    """As a cached property, with a value for each graph."""

    @overload
    def __get__(self, layer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, layer: "RotaryEmbedding", owner: type) -> TensorValue: ...
    def __get__(self, layer: "RotaryEmbedding | None", owner: type) -> Self | TensorValue:
        return self if layer is None else layer._merged_table()


class RotaryEmbedding(Rotary[TensorValue], Module):
    """Turns the pairs of a `[batch, length, heads, head_dim]` input by their position's angles.

    Subclasses may override `_compute_inv_freqs` or `freqs_cis_base`.

    Args:
        max_seq_len: The table has twice as many positions.
        head_dim: By default `dim // n_heads`.
        _freqs_cis: A table to use, in place of computing one.
        interleaved: Pairs are adjacent. Otherwise `i` pairs with `i + head_dim / 2`.

    Attributes:
        freqs_cis: `freqs_cis_base()`, with its last two axes merged.
    """

    freqs_cis = _TableOfGraph()

    def __init__(
        self,
        dim: int,
        n_heads: int,
        theta: float,
        max_seq_len: int,
        head_dim: int | None = None,
        _freqs_cis: TensorValueLike | None = None,
        interleaved: bool = True,
    ) -> None:
        self._set_up(dim, n_heads, theta, max_seq_len, head_dim)
        self._freqs_cis, self.interleaved = _freqs_cis, interleaved

    def _own_kind(self, tensor: Tensor) -> TensorValue:
        return as_value(tensor)

    def __call__(
        self,
        x: TensorValueLike,
        start_pos: TensorValueLike | None = None,
        seq_len: DimLike | None = None,
    ) -> TensorValue:
        """Rotates `x`, whose first position is `start_pos` and whose length is `seq_len`."""
        return self._turn(as_input(x), self.freqs_cis, start_pos, seq_len)


class _Scaled(RotaryEmbedding, Generic[_P]):
    def __init__(
        self,
        dim: int,
        n_heads: int,
        theta: float,
        max_seq_len: int,
        head_dim: int | None = None,
        _freqs_cis: TensorValueLike | None = None,
        interleaved: bool = True,
        scaling_params: _P | None = None,
    ) -> None:
        super().__init__(dim, n_heads, theta, max_seq_len, head_dim, _freqs_cis, interleaved)
        self.scaling_params = scaling_params


@dataclass
class LinearScalingParams:
    """The factor that positions are divided by, for a model's own subclass to apply."""

    factor: float


@dataclass
class Llama3RopeScalingParams:
    """The settings of Llama 3's scaling."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    orig_max_position: int


class Llama3RotaryEmbedding(_Scaled[Llama3RopeScalingParams]):
    """Divides by `factor` the frequencies that turn less than `low_freq_factor` times.

    That is in the original length. Those above `high_freq_factor` stay, and a ramp joins the two.
    """

    def _frequencies(self) -> np.ndarray:
        frequencies = super()._frequencies()
        if (p := self.scaling_params) is None:
            return frequencies
        turns = p.low_freq_factor, p.high_freq_factor
        return llama3(frequencies, p.orig_max_position, *turns, p.factor)


class YarnRotaryEmbedding(Yarn[TensorValue], _Scaled[YarnScalingParams]):
    """YaRN: slow frequencies are divided by `factor`, and the table is scaled up.

    With `scaling_params`, the table has `max_seq_len` positions.
    """


@dataclass
class DeepseekYarnRopeScalingParams:
    """The settings of DeepSeek's form of YaRN."""

    scaling_factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float


class DeepseekYarnRotaryEmbedding(_Scaled[DeepseekYarnRopeScalingParams]):
    """DeepSeek's form of YaRN, for heads of `dim` elements. It needs `scaling_params`."""

    @property
    def _params(self) -> DeepseekYarnRopeScalingParams:
        if self.scaling_params is None:
            raise ArgumentError("DeepseekYarnRotaryEmbedding needs scaling_params.")
        return self.scaling_params

    def _frequencies(self) -> np.ndarray:
        p = self._params
        length, betas = p.original_max_position_embeddings, (p.beta_fast, p.beta_slow)
        return max_yarn(self.dim, self.theta, length, p.scaling_factor, *betas, slack=0.001)

    def _table(self, frequencies: TensorValue) -> Tensor:
        p = self._params
        gain = magnitude(p.scaling_factor, p.mscale) / magnitude(p.scaling_factor, p.mscale_all_dim)
        return embed(frequencies, self.max_seq_len) * gain

    def compute_scale(self, user_scale: float | None = None) -> float:
        """Returns the usual scale, or `user_scale`, times the square of YaRN's magnitude."""
        p = self._params
        return super().compute_scale(user_scale) * magnitude(p.scaling_factor, p.mscale) ** 2


@dataclass
class LongRoPEScalingParams:
    """The settings of LongRoPE. Each list has a factor for each frequency."""

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_max_position: int
    max_position_embeddings: int


class LongRoPERotaryEmbedding(_Scaled[LongRoPEScalingParams]):
    """Divides the frequencies by `short_factor` in the original length, then by `long_factor`."""

    def _table(self, frequencies: TensorValue) -> Tensor:
        if (p := self.scaling_params) is None:
            return super()._table(frequencies)
        if not len(p.short_factor) == len(p.long_factor) == self.head_dim // 2:
            raise ShapeError(
                f"short_factor and long_factor must each have {self.head_dim // 2} numbers, got "
                f"{len(p.short_factor)} and {len(p.long_factor)}."
            )
        rows = 2 * self.max_seq_len
        near = min(p.original_max_position, rows)
        short, long = (
            frequencies / np.asarray(factors, np.float32)
            for factors in (p.short_factor, p.long_factor)
        )
        return F.concat([embed(short, near), embed(long, rows)[near:]])

    def compute_scale(self, user_scale: float | None = None) -> float:
        """Returns `user_scale`, or the usual scale raised for the longer context."""
        scale, p = super().compute_scale(user_scale), self.scaling_params
        if user_scale is not None or p is None:
            return scale
        stretch = max(p.max_position_embeddings / p.original_max_position, 1)
        return scale * math.sqrt(1 + math.log(stretch, p.original_max_position))
