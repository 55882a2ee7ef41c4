"""Rotary tables that are computed from settings, for graph layers and `common_layers` alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import numpy as np

from maxjax import functional as F
from maxjax._dispatch import mode
from maxjax._dispatch.handles import shape_of
from maxjax._graph.recorder import GraphRecorder
from maxjax._graph.value import TensorValue, TensorValueLike, as_value
from maxjax._tensor.operators import Operators
from maxjax._types.defaults import setting
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import DimLike
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, MaxjaxError
from maxjax.nn.rope._stretching import index_of, magnitude, yarn
from maxjax.nn.rope.rope import _frequencies
from maxjax.ops.rotary import embed, rotate_from
from maxjax.tensor import Tensor

_V = TypeVar("_V", bound=Operators)  # what a graph layer gives, or a module


@dataclass
class YarnScalingParams:
    """The settings of YaRN. `truncate` changes nothing."""

    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int
    truncate: bool


def _at_once(make: Callable[[], Operators]) -> Operators:
    """Computes a table now, where it can be. If it were recorded, every run would compute it."""
    try:
        with setting(mode.current, mode.tensors()):
            return make()
    except MaxjaxError:  # a subclass reads a weight, say; a mistake is raised again below
        pass
    return mode.giving_tensors(make)


class Rotary(Generic[_V]):
    """The table, and the rotation by it. A subclass says what kind of tensor it gives."""

    dim: int
    head_dim: int
    theta: float
    max_seq_len: int
    interleaved: bool
    _freqs_cis: TensorValueLike | None

    def _set_up(
        self, dim: int, n_heads: int, theta: float, max_seq_len: int, head_dim: int | None
    ) -> None:
        self.dim, self.n_heads, self.theta, self.max_seq_len = dim, n_heads, theta, max_seq_len
        self.head_dim = dim // n_heads if head_dim is None else head_dim

    def _own_kind(self, tensor: Tensor) -> _V:
        return cast(_V, tensor)

    def _table_device(self) -> DeviceLike:
        return DeviceRef.CPU()

    def _frequencies(self) -> np.ndarray:
        return _frequencies(self.head_dim, self.theta)

    def _table(self, frequencies: _V) -> Tensor:
        return embed(frequencies, 2 * self.max_seq_len)

    def _compute_inv_freqs(self) -> _V:
        """Returns the `head_dim / 2` frequencies, in float32. Subclasses may override it."""
        frequencies = self._frequencies().astype(np.float32)
        return self._own_kind(
            mode.giving_tensors(F.constant, frequencies, DType.float32, self._table_device())
        )

    def freqs_cis_base(self) -> _V:
        """Returns the cosine and sine of each position's angles: `[positions, head_dim / 2, 2]`."""
        table: Operators | TensorValueLike | None = self._freqs_cis
        if table is None:
            table = _at_once(lambda: self._table(self._compute_inv_freqs()))
        return self._own_kind(mode.giving_tensors(F.constant, table))

    def _merged_table(self) -> TensorValue:
        """A graph gets one table, however many layers ask for it."""

        def merged() -> TensorValue:
            table = mode.giving_tensors(F.constant, _at_once(self.freqs_cis_base))
            return as_value(table.flatten(1))

        recorder = mode.current_recorder()
        if recorder and isinstance(recorder.root, GraphRecorder):
            return recorder.root.graph._once(self, merged)
        return merged()

    def compute_scale(self, user_scale: float | None = None) -> float:
        """Returns the scale of attention's scores: `user_scale`, or `1 / sqrt(head_dim)`."""
        return self.head_dim**-0.5 if user_scale is None else user_scale

    def _turn(self, x: _V, table: _V, start_pos: object, seq_len: DimLike | None) -> _V:
        if x.rank == 3:
            return self._turn(x.unsqueeze(0), table, start_pos, seq_len).squeeze(0)
        if seq_len is not None and x.rank == 4:
            x = x.rebind([x.shape[0], seq_len, *x.shape[2:]], "seq_len must be the length of x")
        table = table.to(x._device).reshape([shape_of(table)[0], -1, 2])
        start = 0 if start_pos is None else start_pos
        return self._own_kind(mode.giving_tensors(rotate_from, x, table, start, self.interleaved))


class Yarn(Rotary[_V]):
    """YaRN's frequencies and table. With `scaling_params`, the table has `max_seq_len` rows."""

    scaling_params: YarnScalingParams | None

    def _frequencies(self) -> np.ndarray:
        if (p := self.scaling_params) is None:
            return super()._frequencies()
        length = p.original_max_position_embeddings
        return max_yarn(self.head_dim, self.theta, length, p.factor, p.beta_fast, p.beta_slow)

    def _table(self, frequencies: _V) -> Tensor:
        if self.scaling_params is None:
            return super()._table(frequencies)
        return embed(frequencies, self.max_seq_len) * magnitude(self.scaling_params.factor)


def max_yarn(
    dim: int, base: float, length: int, factor: float, fast: float, slow: float, slack: float = 0.0
) -> np.ndarray:
    """Returns YaRN's frequencies, with the ends of the ramp rounded as MAX's layers do."""
    if base <= 1 or min(length, factor, fast, slow) <= 0:
        raise ArgumentError(
            "YaRN needs a theta above 1, and a positive original length, factor and betas, got "
            f"{base}, {length}, {factor}, {fast} and {slow}."
        )
    start = max(math.floor(index_of(fast, dim, base, length)), 0)
    end = min(math.trunc(index_of(slow, dim, base, length)) + 1, dim - 1) + slack
    return yarn(_frequencies(dim, base), start, end, factor)
