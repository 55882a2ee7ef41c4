"""Losses."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import require
from maxjax._kit.dtypes import at_least_float32, check_integer, check_real, index_dtype, is_float
from maxjax._kit.op import Spec
from maxjax._kit.padding import is_data, true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Indices, Operand
from maxjax._kit.shapes import check_axis, check_min_rank, show
from maxjax._kit.traits import SIZED
from maxjax._types.arrays import Shaped
from maxjax.errors import ArgumentError, ShapeError


def _cross_entropy_rule(
    logits: Shaped,
    labels: Shaped,
    *,
    weight: Shaped | None,
    ignore_index: int | None,
    label_smoothing: float,
    reduction: str,
    axis: int,
) -> Spec:
    check_real(logits=logits)
    check_min_rank(1, logits=logits)
    check_integer(labels=labels)
    rows = list(logits.shape)
    classes = rows.pop(check_axis(axis, len(rows)))
    if list(labels.shape) != rows:
        raise ShapeError(
            f"labels must have the shape of logits without the classes on axis {axis}, "
            f"{show(rows)}, got {show(labels.shape)}."
        )
    if weight is not None:
        check_real(weight=weight)
        if tuple(weight.shape) != (classes,):
            raise ShapeError(f"weight must have shape [{classes}], got {show(weight.shape)}.")
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, got {label_smoothing}.")
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    dtype = logits.dtype if is_float(logits.dtype) else np.dtype(np.float32)
    return Spec(tuple(rows) if reduction == "none" else (), dtype)


@op_with(rule=_cross_entropy_rule, axes=SIZED)
def cross_entropy(
    logits: Operand,
    labels: Indices,
    *,
    weight: Exact | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    axis: int = -1,
) -> Array:
    """Returns the negative log-probability that `softmax(logits)` gives to the labels.

    It is computed in float32 at least. The mean and the sum have rank 0, as `jax.grad` needs.

    Args:
        labels: Integers, in the shape of `logits` without `axis`.
        weight: A factor for each class. The mean then divides by the sum of the labels' factors.
        ignore_index: A label that adds nothing to the loss, its gradient or the mean's count.
            The mean of no labels is NaN.
        label_smoothing: The share of each target that is spread evenly over all classes.
        reduction: "none" gives a loss for each label.
        axis: That of the classes. PyTorch's is 1.

    Raises:
        IndexError: If a label is no class. Under `jax.jit` its loss is NaN.

    Example:
        >>> logits = jnp.array([[0.0, -200.0], [0.0, -50.0], [3.0, 4.0]])
        >>> F.cross_entropy(logits, jnp.array([0, 1, -100])).item()
        25.0
    """
    dtype = _cross_entropy_rule(
        logits,
        labels,
        weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        axis=axis,
    ).dtype
    axis = check_axis(axis, logits.ndim)
    rows, classes = true_shape(labels), true_shape(logits)[axis]
    labels = labels.astype(index_dtype())
    counts = jnp.ones_like(labels, bool) if ignore_index is None else labels != ignore_index
    if (is_row := is_data(rows)) is not None:
        counts &= is_row
    is_valid = ~counts | ((labels >= 0) & (labels < true_size(classes)))
    require(is_valid, f"labels holds {{}}, out of range for {classes} classes.", labels)

    scores = at_least_float32(jnp.moveaxis(logits, axis, -1).astype(dtype))
    # Masking only the loss would let a NaN in an ignored row reach the gradient.
    scores = with_tail(jnp.where(counts[..., None], scores, 0), -math.inf, shape=(classes,))
    surprises = -jax.nn.log_softmax(scores)
    is_target = labels[..., None] == lax.broadcasted_iota(labels.dtype, scores.shape, labels.ndim)
    shares = counts.astype(scores.dtype)
    losses = jnp.where(is_target, surprises, 0).sum(-1)
    spread = with_tail(surprises, 0, shape=(classes,))
    if weight is not None:
        factors = jnp.broadcast_to(with_tail(weight, 0).astype(scores.dtype), scores.shape)
        shares *= jnp.where(is_target, factors, 0).sum(-1)
        losses, spread = losses * shares, spread * factors
    if label_smoothing:
        evenly = spread.sum(-1) / jnp.asarray(true_size(classes), scores.dtype)
        losses = (1 - label_smoothing) * losses + label_smoothing * evenly
    losses = jnp.where(is_valid, jnp.where(counts, losses, 0), jnp.nan)
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return losses.astype(dtype)
