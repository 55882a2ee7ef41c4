"""Rotary position embeddings that compute their own tables, and so have no parameters."""

from maxjax._graph.value import TensorValueLike
from maxjax._types.arrays import TensorLike
from maxjax._types.device import DeviceLike, DeviceRef
from maxjax._types.dim import DimLike
from maxjax.graph.nn._rotary import Rotary, Yarn, YarnScalingParams
from maxjax.nn import Module
from maxjax.tensor import Tensor

__all__ = ["RotaryEmbedding", "YarnRotaryEmbedding", "YarnScalingParams"]


class _Table:
    """Holds a tensor where a module does not take it for a parameter."""

    def __init__(self, tensor: TensorValueLike | None) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Table) and self.tensor is other.tensor

    def __hash__(self) -> int:
        return id(self.tensor)


class RotaryEmbedding(Rotary[Tensor], Module[..., Tensor]):
    """As `graph.nn.RotaryEmbedding`, on Tensors. Run eagerly, each call computes the table."""

    def __init__(
        self,
        dim: int,
        n_heads: int,
        theta: float,
        max_seq_len: int,
        device: DeviceLike | None = None,
        head_dim: int | None = None,
        interleaved: bool = True,
        *,
        _freqs_cis: Tensor | None = None,
    ) -> None:
        self._set_up(dim, n_heads, theta, max_seq_len, head_dim)
        self._freqs_cis, self.interleaved = _freqs_cis, interleaved
        if device is not None:
            self.device = DeviceRef.from_device(device).to_device()

    @property
    def _freqs_cis(self) -> TensorValueLike | None:
        return self._given.tensor

    @_freqs_cis.setter
    def _freqs_cis(self, table: TensorValueLike | None) -> None:
        self._given = _Table(table)

    def _table_device(self) -> DeviceLike:
        return self.device

    @property
    def freqs_cis(self) -> Tensor:
        """`freqs_cis_base()` on the module's device, with its last two axes merged."""
        return Tensor(self._merged_table()).to(self.device)

    def forward(
        self, x: Tensor, start_pos: TensorLike | None = None, seq_len: DimLike | None = None
    ) -> Tensor:
        return self._turn(x, self.freqs_cis, start_pos, seq_len)


class YarnRotaryEmbedding(Yarn[Tensor], RotaryEmbedding):
    """As `graph.nn.YarnRotaryEmbedding`, on Tensors."""

    def __init__(
        self,
        dim: int,
        n_heads: int,
        theta: float,
        max_seq_len: int,
        device: DeviceLike | None = None,
        head_dim: int | None = None,
        interleaved: bool = True,
        scaling_params: YarnScalingParams | None = None,
        *,
        _freqs_cis: Tensor | None = None,
    ) -> None:
        super().__init__(
            dim, n_heads, theta, max_seq_len, device, head_dim, interleaved, _freqs_cis=_freqs_cis
        )
        self.scaling_params = scaling_params
