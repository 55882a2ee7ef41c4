"""Normalization by the statistics of a batch, or by their running averages."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with
from maxjax._kit.dtypes import at_least_float32, check_real, is_float
from maxjax._kit.op import Spec
from maxjax._kit.roles import Exact, Operand
from maxjax._kit.shapes import check_axis, check_min_rank, is_static, show
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped, TensorLike
from maxjax.errors import ArgumentError, DTypeError, ShapeError, UsageError
from maxjax.ops._shared.reducing import Reduction, divide
from maxjax.ops.stores import check_destination, store


@composite
def batch_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
    *,
    axis: int = -1,
) -> Array:
    """Returns `(input - mean) / sqrt(variance + epsilon) * weight + bias`, for each channel.

    It is computed in float32 at least, and has a float input's own dtype.

    Args:
        input: `[batch, ..., channels]`. The other operands are `[channels]`.
        running_mean: The mean to use. Without it, the batch's own is taken over all other axes.
        running_var: The variance, likewise. Neither of the two gets a gradient.
        training: Use the batch's statistics, and move the running ones toward them in place.
            These must then be Tensors. The variance that is stored is unbiased, as in PyTorch.
        momentum: The batch's share in the new running statistics.
        axis: That of the channels. PyTorch's is 1.

    Example:
        >>> mean, var = Tensor.zeros([1]), Tensor.ones([1])
        >>> F.batch_norm(Tensor([[2], [6]]), mean, var, training=True, momentum=0.5, epsilon=12)
        Tensor([-0.5 0.5], ...)
        >>> mean.item(), var.item()
        (2.0, 4.5)
    """
    if (running_mean is None) != (running_var is None):
        raise UsageError("running_mean and running_var go together: pass both, or neither.")
    updates = bool(training) and running_mean is not None
    if updates:
        check_destination(running_mean, "running_mean")
        check_destination(running_var, "running_var")
    result, *moved = _batch_norm(
        input, running_mean, running_var, weight, bias, updates, momentum, epsilon, axis
    )
    for destination, value in zip((running_mean, running_var), moved, strict=False):
        store(destination, value, ...)
    return result  # type: ignore[return-value]


def _batch_norm_rule(
    input: Shaped,
    running_mean: Shaped | None,
    running_var: Shaped | None,
    weight: Shaped | None,
    bias: Shaped | None,
    updates: bool,
    momentum: float,
    epsilon: float,
    axis: int,
) -> list[Spec]:
    check_min_rank(2, input=input)
    others = list(input.shape)
    channels = others.pop(check_axis(axis, len(others)))
    given = {"running_mean": running_mean, "running_var": running_var}
    vectors = {n: x for n, x in (given | {"weight": weight, "bias": bias}).items() if x is not None}
    check_real(input=input, **vectors)
    for name, x in vectors.items():
        if tuple(x.shape) != (channels,):
            raise ShapeError(
                f"{name} must have shape [{channels}], to match axis {axis} of input, got "
                f"{show(x.shape)}.\nFor channels that come first, pass axis=1."
            )
    if not epsilon >= 0:
        raise ArgumentError(f"epsilon must be 0 or more, got {epsilon}.")
    if not 0 <= momentum <= 1:
        raise ArgumentError(f"momentum must be from 0 to 1, got {momentum}.")
    specs = [Spec(input.shape, input.dtype if is_float(input.dtype) else np.dtype(np.float32))]
    if not updates:
        return specs
    if all(is_static(size) and size == 1 for size in others):
        raise ShapeError(
            f"training needs more than one value for each channel, got shape {show(input.shape)}."
        )
    for name in given:
        if not is_float(vectors[name].dtype):
            raise DTypeError(f"{name} must hold floats to be updated, got {vectors[name].dtype}.")
    return specs + [Spec((channels,), vectors[name].dtype) for name in given]


@op_with(rule=_batch_norm_rule, axes=SIZED)
def _batch_norm(
    input: Operand,
    running_mean: Exact | None,
    running_var: Exact | None,
    weight: Exact | None,
    bias: Exact | None,
    updates: bool,
    momentum: float,
    epsilon: float,
    axis: int,
) -> list[Array]:
    """Returns the result, and then the new running statistics if it `updates` them."""
    dtype = _batch_norm_rule(
        input, running_mean, running_var, weight, bias, updates, momentum, epsilon, axis
    )[0].dtype
    axis = check_axis(axis, input.ndim)
    batch = Reduction(input, tuple(i for i in range(input.ndim) if i != axis), keepdims=True)
    x = at_least_float32(input.astype(dtype))

    def aligned(vector: Array) -> Array:
        return jnp.expand_dims(vector.astype(x.dtype), batch.axes)

    def moved(running: Array, latest: Array) -> Array:
        if is_static(x.size) and x.size == 0:
            return running
        blend = (1 - momentum) * aligned(running) + momentum * latest
        return lax.stop_gradient(blend.squeeze(batch.axes).astype(running.dtype))

    statistics = []
    if running_mean is None or running_var is None or updates:
        mean = batch.centre(x)
        squares = batch.sum(jnp.square(x - mean))
        variance = divide(squares, batch.count)
        if running_mean is not None and running_var is not None:
            unbiased = divide(squares, batch.count - 1)
            statistics = [moved(running_mean, mean), moved(running_var, unbiased)]
    else:
        mean, variance = (aligned(lax.stop_gradient(v)) for v in (running_mean, running_var))
    scale = lax.rsqrt(variance + epsilon)
    y = (x - mean) * (scale if weight is None else scale * aligned(weight))
    return [(y if bias is None else y + aligned(bias)).astype(dtype), *statistics]
