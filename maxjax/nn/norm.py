"""The normalization layers. Each returns a float input's own dtype."""

from collections.abc import Iterable
from typing import Any

from maxjax import functional as F
from maxjax._dispatch.handles import shape_of
from maxjax._types.arrays import TensorLike
from maxjax._types.dim import Dim, DimLike
from maxjax._types.habits import explains_bad_calls
from maxjax.errors import OutsideStoreError, UsageError
from maxjax.nn._checks import check_axis_size, count, grouped
from maxjax.nn._functions import group_norm, layer_norm
from maxjax.nn.module import Module
from maxjax.ops.batch_norm import batch_norm
from maxjax.ops.dropout import check_probability
from maxjax.tensor import Tensor

__all__ = ["BatchNorm", "GemmaRMSNorm", "GroupNorm", "LayerNorm", "RMSNorm"]


class LayerNorm(Module[[TensorLike], Any]):
    """Gives the last axis mean 0 and variance 1, then scales and shifts it.

    Args:
        keep_dtype: If false, cast to float32 first and back afterwards.
        elementwise_affine: If false, there are no parameters.
        use_bias: If false, there is no shift.

    Attributes:
        weight: `[dim]`, ones at first; or None.
        bias: `[dim]`, zeros at first; or None.

    Example:
        >>> from maxjax import nn
        >>> nn.LayerNorm(2, eps=3.0)(Tensor([0, 2])).tolist()
        [-0.5, 0.5]
    """

    def __init__(
        self,
        dim: DimLike,
        eps: float = 1e-5,
        *,
        keep_dtype: bool = True,
        elementwise_affine: bool = True,
        use_bias: bool = True,
    ) -> None:
        self.dim = count(self, "dim", dim)
        self.eps = eps
        self.keep_dtype = keep_dtype
        self.elementwise_affine = elementwise_affine
        self.use_bias = use_bias
        self.weight = Tensor.ones([self.dim]) if elementwise_affine else None
        self.bias = Tensor.zeros([self.dim]) if elementwise_affine and use_bias else None

    def forward(self, x: Any) -> Tensor:
        check_axis_size(self, x, -1, self.dim, "dim")
        return layer_norm(x, self.weight, self.bias, self.eps, self.keep_dtype)

    def __rich_repr__(self) -> Iterable[object]:
        yield "dim", self.dim
        yield "eps", self.eps, 1e-5
        yield "keep_dtype", self.keep_dtype, True
        yield "elementwise_affine", self.elementwise_affine, True
        yield "use_bias", self.use_bias, True


class RMSNorm(Module[[TensorLike], Any]):
    """Computes `x / sqrt(mean(x²) + eps) * weight` on the last axis.

    Attributes:
        weight: `[dim]`, ones at first.

    Example:
        >>> from maxjax import nn
        >>> nn.RMSNorm(2, eps=12.0)(Tensor([2, -2])).tolist()
        [0.5, -0.5]
    """

    def __init__(self, dim: DimLike, eps: float = 1e-6) -> None:
        self.weight = Tensor.ones([count(self, "dim", dim)])
        self.eps = eps

    @property
    def dim(self) -> Dim:
        """The size of the input's last axis."""
        return self.weight.shape[0]

    def forward(self, x: Any) -> Tensor:
        check_axis_size(self, x, -1, shape_of(self.weight)[0], "dim")
        return F.rms_norm(x, self.weight, self.eps)

    def __rich_repr__(self) -> Iterable[object]:
        yield "dim", self.dim
        yield "eps", self.eps, 1e-6


class GemmaRMSNorm(RMSNorm):
    """As `RMSNorm`, but scales by `1 + weight`, before a 16-bit result is rounded.

    Example:
        >>> from maxjax import nn
        >>> nn.GemmaRMSNorm(2, eps=12.0)(Tensor([2, -2])).tolist()
        [1.0, -1.0]
    """

    def forward(self, x: Any) -> Tensor:
        check_axis_size(self, x, -1, shape_of(self.weight)[0], "dim")
        return F.rms_norm(x, self.weight, self.eps, weight_offset=1.0, multiply_before_cast=True)


class GroupNorm(Module[[TensorLike], Any]):
    """Normalizes groups of consecutive channels of a `[batch, channels, ...]` input.

    Args:
        affine: If false, there are no parameters.

    Attributes:
        weight: `[num_channels]`, ones at first; or None.
        bias: `[num_channels]`, zeros at first; or None.

    Example:
        >>> from maxjax import nn
        >>> nn.GroupNorm(2, 4, eps=3.0)(Tensor([[0, 2, 7, 5]])).tolist()
        [[-0.5, 0.5, 0.5, -0.5]]
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups, self.num_channels = grouped(self, num_groups, num_channels=num_channels)
        self.eps = eps
        self.affine = affine
        self.weight = Tensor.ones([self.num_channels]) if affine else None
        self.bias = Tensor.zeros([self.num_channels]) if affine else None

    def forward(self, x: Any) -> Tensor:
        check_axis_size(self, x, 1, self.num_channels, "num_channels")
        return group_norm(x, self.weight, self.bias, self.num_groups, self.eps)

    def __rich_repr__(self) -> Iterable[object]:
        yield "num_groups", self.num_groups
        yield "num_channels", self.num_channels
        yield "eps", self.eps, 1e-5
        yield "affine", self.affine, True


class BatchNorm(Module[[TensorLike], Any]):
    """Applies `F.batch_norm` to a `[batch, ..., channels]` input of any rank.

    While training it uses the batch's statistics, and updates the running ones in place: under a
    JAX transform, pass the model in and return it. After `eval()` it uses the running ones.

    Args:
        momentum: The batch's share in the new running statistics.
        affine: If false, there are no parameters.
        track_running_stats: If false, there are no buffers, and both modes use the batch's.
        axis: That of the channels. PyTorch's is 1.

    Attributes:
        weight: `[num_features]`, ones at first; or None.
        bias: `[num_features]`, zeros at first; or None.
        running_mean: A buffer, `[num_features]`, zeros at first; or None.
        running_var: Likewise, ones at first.

    Example:
        >>> from maxjax import nn
        >>> layer = nn.BatchNorm(1, eps=12.0, momentum=0.5)
        >>> layer(Tensor([[2], [6]])).tolist(), layer.running_mean.tolist()
        ([[-0.5], [0.5]], [2.0])
    """

    running_mean: Tensor | None = None
    running_var: Tensor | None = None

    @explains_bad_calls
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        axis: int = -1,
    ) -> None:
        self.num_features = count(self, "num_features", num_features)
        self.eps = eps
        self.momentum = check_probability(momentum, "BatchNorm: momentum")
        self.axis = axis
        self.weight = Tensor.ones([self.num_features]) if affine else None
        self.bias = Tensor.zeros([self.num_features]) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", Tensor.zeros([self.num_features]))
            self.register_buffer("running_var", Tensor.ones([self.num_features]))

    def forward(self, x: Tensor) -> Tensor:
        check_axis_size(self, x, self.axis, self.num_features, "num_features")
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        try:
            return batch_norm(x, *vectors, self.training, self.momentum, self.eps, axis=self.axis)
        except OutsideStoreError:
            raise UsageError(
                "BatchNorm is training, but the update of its running statistics would be lost.\n"
                "Call model.eval() to compile or to infer. To train under a JAX transform, pass "
                "the model in as an argument, and return it."
            ) from None

    def __rich_repr__(self) -> Iterable[object]:
        yield "num_features", self.num_features
        yield "eps", self.eps, 1e-5
        yield "momentum", self.momentum, 0.1
        yield "affine", self.weight is not None, True
        yield "track_running_stats", self.running_mean is not None, True
        yield "axis", self.axis, -1
