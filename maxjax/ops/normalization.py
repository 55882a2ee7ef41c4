"""Softmax, and the normalization layers. All compute in float32 at least."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import (
    as_float,
    at_least_float32,
    check_real,
    common_dtype,
    is_float,
    promote,
)
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_padded, known_as, true_shape
from maxjax._kit.roles import Operand
from maxjax._kit.shapes import check_axis, check_min_rank, is_static, show
from maxjax._kit.traits import SIZED, Mixes, Sized
from maxjax._types.arrays import Shaped
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.elementwise import real_valued
from maxjax.ops._shared.reducing import Reduction, centre
from maxjax.ops._shared.sharding import partitioned, splits
from maxjax.ops._tuned.normalization import by_statistics


@op_with(axes=Mixes("axis", -math.inf), rowwise=lambda value, axis: axis % len(value.shape) > 0)
def softmax(value: Operand, axis: int = -1) -> Array:
    """Returns `exp(value)` scaled to add up to 1 along an axis, without overflow.

    An element of -inf gets weight 0. A row of nothing else gives NaN.

    Example:
        >>> F.softmax(jnp.array([1000.0, 1000.0, -jnp.inf])).tolist()
        [0.5, 0.5, 0.0]
    """
    return _along_axis(jax.nn.softmax, value, axis)


@op_with(axes=Mixes("axis", -math.inf), rowwise=lambda value, axis: axis % len(value.shape) > 0)
def logsoftmax(value: Operand, axis: int = -1) -> Array:
    """Returns the logarithm of `softmax`, accurate even where that rounds to 0.

    Example:
        >>> F.logsoftmax(jnp.array([0.0, -200.0])).tolist()
        [0.0, -200.0]
    """
    return _along_axis(jax.nn.log_softmax, value, axis)


def _along_axis(function: Callable[[Array, int], Array], value: Array, axis: int) -> Array:
    return real_valued(lambda x: function(x, check_axis(axis, x.ndim)), value=value)


@op_with(axes=SIZED, rowwise=lambda input, **_: len(input.shape) > 1)
def layer_norm(input: Operand, gamma: Operand, beta: Operand, epsilon: float) -> Array:
    """Returns `(input - mean) / sqrt(variance + epsilon) * gamma + beta`, over the last axis.

    A row of equal values gives exactly `beta`.

    Args:
        gamma: The scale, one for each position on the last axis.
        beta: The shift, likewise.
        epsilon: A positive number.

    Example:
        >>> F.layer_norm(jnp.array([0.0, 2.0]), jnp.ones(2), jnp.zeros(2), epsilon=3.0).tolist()
        [-0.5, 0.5]
    """
    check_min_rank(1, input=input)
    _check_parameters(input, -1, gamma=gamma, beta=beta)
    if not epsilon > 0:
        raise ArgumentError(f"epsilon must be positive, got {epsilon}.")
    last = Reduction(input, -1, keepdims=True)
    input, gamma, beta = map(as_float, promote(input, gamma, beta))
    normalized = _standardize(at_least_float32(input), last, epsilon)
    return _scale_and_shift(normalized, gamma, beta, input.ndim - 1).astype(input.dtype)


@op_with(axes=SIZED, rowwise=lambda input, **_: len(input.shape) > 1)
def rms_norm(
    input: Operand,
    weight: Operand,
    epsilon: float,
    weight_offset: float = 0.0,
    multiply_before_cast: bool = False,
) -> Array:
    """Returns `input / sqrt(mean(input²) + epsilon) * (weight + weight_offset)`, on the last axis.

    The result has the dtype of `input`, or float32 for integers.

    Args:
        weight: The scale, one for each position on the last axis.
        multiply_before_cast: Round a 16-bit result once, at the end, as Gemma does. By default
            both factors are rounded before they are multiplied, as in Llama.

    Example:
        >>> F.rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 3.0]), epsilon=12.0).tolist()
        [0.5, -1.5]
    """
    check_min_rank(1, input=input)
    _check_parameters(input, -1, weight=weight)
    _check_epsilon(epsilon)
    last, input = Reduction(input, -1, keepdims=True), as_float(input)
    normalized = _divide_by_rms(at_least_float32(input), epsilon, last)
    scale = jnp.broadcast_to(weight.astype(normalized.dtype) + weight_offset, input.shape)
    if not multiply_before_cast:
        normalized, scale = normalized.astype(input.dtype), scale.astype(input.dtype)
    return (normalized * scale).astype(input.dtype)


def _group_norm_rule(
    input: Shaped, gamma: Shaped, beta: Shaped, num_groups: int, epsilon: float
) -> Spec:
    check_min_rank(2, input=input)
    _check_parameters(input, 1, gamma=gamma, beta=beta)
    _check_epsilon(epsilon)
    channels = input.shape[1]
    if num_groups < 1 or (is_static(channels) and channels % num_groups):
        raise ShapeError(
            f"num_groups must be a positive divisor of the {channels} channels on axis 1, "
            f"got {num_groups}."
        )
    dtype = common_dtype(input, gamma, beta)
    return Spec(input.shape, dtype if is_float(dtype) else jnp.dtype(jnp.float32))


@op_with(rule=_group_norm_rule, axes=Sized(exact="gamma"))
def group_norm(
    input: Operand, gamma: Operand, beta: Operand, num_groups: int, epsilon: float
) -> Array:
    """Normalizes each sample's groups of consecutive channels, as `layer_norm` does a row.

    Args:
        input: `[batch, channels, ...]`. Unlike in a convolution, channels come first.
        gamma: The scale, one for each channel.
        beta: The shift, likewise.
        num_groups: A divisor of the number of channels.

    Example:
        >>> x = jnp.array([[0.0, 2.0, 7.0, 5.0]])
        >>> F.group_norm(x, jnp.ones(4), jnp.zeros(4), num_groups=2, epsilon=3.0).tolist()
        [[-0.5, 0.5, 0.5, -0.5]]
    """
    dtype = _group_norm_rule(input, gamma, beta, num_groups, epsilon).dtype
    batch, channels, *image = true_shape(input)
    # Axes with tails stay apart, since merging them would move every element.
    group = (channels // num_groups, *image)
    group = group if is_padded(*image) else (math.prod(input.shape[1:]) // num_groups,)

    def by_groups(x: Array) -> Array:
        grouped = known_as(x.reshape(batch, num_groups, *group), (batch, num_groups, *group))
        reduction = Reduction(grouped, tuple(range(2, grouped.ndim)), keepdims=True)
        return _standardize(grouped, reduction, epsilon).reshape(x.shape)

    normalized = partitioned(splits(input), by_groups, at_least_float32(input.astype(dtype)))
    return _scale_and_shift(normalized, gamma, beta, 1).astype(dtype)


def _check_parameters(input: Shaped, axis: int, **parameters: Shaped) -> None:
    check_real(input=input, **parameters)
    for name, parameter in parameters.items():
        if tuple(parameter.shape) != (input.shape[axis],):
            raise ShapeError(
                f"{name} must have shape [{input.shape[axis]}], to match axis {axis} of input, "
                f"got {show(parameter.shape)}."
            )


def _check_epsilon(epsilon: float) -> None:
    if not epsilon >= 0:
        raise ArgumentError(f"epsilon must be 0 or more, got {epsilon}.")


def _divide_by_rms(x: Array, epsilon: float, over: Reduction | None = None) -> Array:
    if over and is_padded(over.count):
        return x * lax.rsqrt(over.mean(jnp.square(x)) + epsilon)
    return x * lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + epsilon)


@by_statistics
def _standardize_about(x: Array, mean: Array, epsilon: float) -> Array:
    # Centre first: mean(x²) - mean(x)² cancels to noise when the mean is large.
    return _divide_by_rms(x - mean, epsilon)


def _standardize(x: Array, over: Reduction, epsilon: float) -> Array:
    if is_padded(over.count):
        return _divide_by_rms(x - over.centre(x), epsilon, over)
    return _standardize_about(x, centre(x, jnp.mean(x, -1, keepdims=True), (x.ndim - 1,)), epsilon)


def _scale_and_shift(x: Array, gamma: Array, beta: Array, axis: int) -> Array:
    gamma, beta = (lax.broadcast_in_dim(v.astype(x.dtype), x.shape, [axis]) for v in (gamma, beta))
    return x * gamma + beta
