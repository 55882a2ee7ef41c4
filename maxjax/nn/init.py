"""Scaled starting weights. Layers start standard normal, as in MAX, until `apply` redraws them."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeVar

from maxjax import random
from maxjax._dispatch import mode
from maxjax._dispatch.define import named_in_errors
from maxjax._kit.shapes import check_axes
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import DeviceLike
from maxjax._types.shape import Shape, ShapeLike
from maxjax.dtype import DTypeLike
from maxjax.errors import ArgumentError, UsageError
from maxjax.nn import _marks, _tree
from maxjax.nn._loading import as_parameter
from maxjax.nn.conv import Conv1d, Conv2d
from maxjax.nn.embedding import Embedding
from maxjax.nn.linear import Linear
from maxjax.tensor import Tensor

__all__ = [
    "Scheme",
    "apply",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "xavier_normal",
    "xavier_uniform",
]

_M = TypeVar("_M", bound=_tree.Branch)
_Mode = Literal["fan_in", "fan_out", "fan_avg"]


@dataclass(frozen=True)
class Scheme:
    """Draws weights with mean 0 and standard deviation `gain / sqrt(fan)`.

    Attributes:
        mode: The fan: how many inputs an output has, the reverse, their mean, or None for 1.
        distribution: A normal one is not truncated.

    Example:
        >>> from maxjax import nn
        >>> weight = nn.init.lecun_uniform()([5, 300])
        >>> print(weight.shape, abs(weight.to_numpy()).max() <= 0.1)
        [5, 300] True
    """

    gain: float = 1.0
    mode: _Mode | None = "fan_in"
    distribution: Literal["normal", "uniform"] = "normal"

    def __post_init__(self) -> None:
        if not isinstance(self.gain, Real):
            raise UsageError(
                f"gain must be a number, got {type(self.gain).__name__}.\nMake a scheme first, "
                "and call it with a shape or pass it to nn.init.apply."
            )
        if not 0 <= self.gain < math.inf:
            raise ArgumentError(f"gain must be finite and 0 or more, got {self.gain}.")
        if self.mode not in ("fan_in", "fan_out", "fan_avg", None):
            raise ArgumentError(f"mode must be fan_in, fan_out or fan_avg, got {self.mode!r}.")
        if self.distribution not in ("normal", "uniform"):
            raise ArgumentError(
                f"distribution must be normal or uniform, got {self.distribution!r}."
            )

    def __call__(
        self,
        shape: ShapeLike,
        *,
        in_axis: int = 1,
        out_axis: int = 0,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        key: ArrayLike | None = None,
    ) -> Tensor:
        """Returns a weight, laid out by default as a `Linear`'s. Further axes are a kernel's."""
        sizes, fan = [int(size) for size in Shape(shape)], 1.0
        if self.mode is not None:
            axes = check_axes((out_axis, in_axis), len(sizes))
            fan_in, fan_out = (math.prod(sizes) / max(sizes[axis], 1) for axis in axes)
            fan = {"fan_in": fan_in, "fan_out": fan_out}.get(self.mode, (fan_in + fan_out) / 2)
        std = self.gain / math.sqrt(fan or 1)
        options = {"dtype": dtype, "device": device, "key": key}
        if self.distribution == "normal":
            return mode.giving_tensors(random.normal, sizes, 0.0, std, **options)
        limit = math.sqrt(3) * std
        return mode.giving_tensors(random.uniform, sizes, (-limit, limit), **options)


def lecun_normal(gain: float = 1.0) -> Scheme:
    """A variance of `gain² / fan_in`, which keeps that of a layer's input."""
    return Scheme(gain, "fan_in", "normal")


def lecun_uniform(gain: float = 1.0) -> Scheme:
    """As `lecun_normal`, drawn evenly."""
    return Scheme(gain, "fan_in", "uniform")


def xavier_normal(gain: float = 1.0) -> Scheme:
    """Glorot's variance, `2 gain² / (fan_in + fan_out)`."""
    return Scheme(gain, "fan_avg", "normal")


def xavier_uniform(gain: float = 1.0) -> Scheme:
    """As `xavier_normal`, drawn evenly."""
    return Scheme(gain, "fan_avg", "uniform")


def kaiming_normal(gain: float = math.sqrt(2), mode: _Mode = "fan_in") -> Scheme:
    """He's variance, `2 / fan_in` by default, for layers that ReLU follows."""
    return Scheme(gain, mode, "normal")


def kaiming_uniform(gain: float = math.sqrt(2), mode: _Mode = "fan_in") -> Scheme:
    """As `kaiming_normal`, drawn evenly."""
    return Scheme(gain, mode, "uniform")


def normal(std: float = 0.02) -> Scheme:
    """One standard deviation whatever the sizes, as in GPT-2 and BERT."""
    return Scheme(std, None, "normal")


@named_in_errors
def apply(module: _M, scheme: Scheme | None = None, where: _marks.Where = "*") -> _M:
    """Redraws each `Linear`, `Embedding` and convolution in a module, and returns the module.

    Their biases become zeros. Other parameters and frozen ones stay, and tied ones stay tied.

    Args:
        scheme: By default `lecun_normal()`. An embedding's `fan_in` is the size of a row.
        where: Which parameters, as for `Module.freeze`.

    Example:
        >>> from maxjax import nn
        >>> model = nn.init.apply(nn.Sequential(nn.Linear(4, 2)), nn.init.kaiming_normal())
        >>> model[0].bias.tolist()
        [0.0, 0.0]
    """
    scheme = Scheme() if scheme is None else scheme
    if not isinstance(module, _tree.Branch):
        raise UsageError(f"module must be a Module, got {type(module).__name__}.")
    if not isinstance(scheme, Scheme):
        raise UsageError(f"scheme must be a Scheme, such as xavier_normal(), got {scheme!r}.")
    chosen = _marks.select(module, where) - _marks.marked(module, _marks.FROZEN)
    places, drawn = list(_tree.places(module)), {}
    for path, layer, name, old in places:
        if id(old) not in chosen or id(old) in drawn or name not in ("weight", "bias"):
            continue
        assert isinstance(old, Tensor)
        if isinstance(layer, Linear | Embedding | Conv1d | Conv2d) and old.dtype.is_float():
            is_flipped = isinstance(layer, Conv1d | Conv2d) and not layer.permute
            inputs, outputs = (-2, -1) if is_flipped else (1, 0)
            if name == "bias":
                new = Tensor.zeros(old.shape, dtype=old.dtype)
            else:
                new = scheme(old.shape, in_axis=inputs, out_axis=outputs, dtype=old.dtype)
            drawn[id(old)] = as_parameter(path, new, old)
    for place in places:
        if id(place.value) in drawn:
            _tree.assign(place.owner, place.name, drawn[id(place.value)])
    return module
