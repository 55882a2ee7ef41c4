"""Ops on boxes in images: pooling what is in them, and choosing among those that overlap."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import composite, op_with, settle_size
from maxjax._kit.checks import require
from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import (
    as_float,
    at_least_float32,
    check_integer,
    check_real,
    index_dtype,
    precision,
    promote,
)
from maxjax._kit.padding import true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Operand, Size
from maxjax._kit.shapes import check_rank, rebind_advice, show
from maxjax._kit.sizes import check_at_least, check_not_negative
from maxjax._kit.traits import SIZED, Mixes
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.sharding import partitioned, splits


@op_with(axes=SIZED)
def roi_align(
    input: Operand,
    rois: Exact,
    output_height: Size,
    output_width: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: float = 0.0,
    aligned: bool = False,
    mode: str = "AVG",
) -> Array:
    """Cuts each region into a grid of bins, and pools bilinear samples of each, as ONNX does.

    The result is `[regions, output_height, output_width, channels]`. A sample more than a pixel
    outside the image is 0. The gradient goes to `input` alone.

    Args:
        input: `[batch, height, width, channels]`.
        rois: `[regions, 5]`: rows of (image, x1, y1, x2, y2).
        spatial_scale: Turns the coordinates of `rois` into pixels of `input`.
        sampling_ratio: The samples along each side of a bin. 0 means its length, rounded up.
        aligned: Move the regions back by half a pixel, and let them be smaller than one.
        mode: "AVG" takes the mean of the samples. "MAX" takes the largest of their terms, each
            of which is a pixel times its bilinear weight.

    Raises:
        IndexError: If a row names an image that the batch lacks.

    Example:
        >>> image = jnp.array([[0.0, 1.0], [2.0, 3.0]]).reshape(1, 2, 2, 1)
        >>> F.roi_align(image, jnp.array([[0.0, 0.0, 0.0, 1.0, 1.0]]), 1, 1).tolist()
        [[[[1.5]]]]
    """
    _check_regions(input, rois)
    check_at_least(1, output_height=output_height, output_width=output_width)
    check_choice("mode", mode, ("AVG", "MAX"))
    if not 0 <= sampling_ratio < math.inf:
        raise ArgumentError(f"sampling_ratio must be 0 or more, got {sampling_ratio}.")
    batch, height, width, channels = true_shape(input)
    dtype = as_float(input).dtype
    if rois.shape[0] == 0:
        return jnp.zeros((0, output_height, output_width, channels), dtype)
    if 0 in (batch, height, width):
        raise ShapeError(f"input has no pixels to sample: its shape is {show(input.shape)}.")
    rois = lax.stop_gradient(with_tail(rois, 0))
    input, rois = promote(*(at_least_float32(as_float(x)) for x in (input, rois)))
    require(jnp.isfinite(rois).all(), "rois must be finite.", error=ArgumentError)
    images = rois[:, 0].astype(index_dtype())
    culprit = jnp.where(images.min() < 0, images.min(), images.max())
    message = f"rois names image {{}}, but input has {batch}."
    require((culprit >= 0) & (culprit < true_size(batch)), message, culprit)

    def pool(input: Array, images: Array, rois: Array) -> Array:
        x1, y1, x2, y2 = (rois[:, 1:] * spatial_scale - 0.5 * aligned).T
        ratio = math.ceil(sampling_ratio)
        rows = _side(y1, y2, output_height, height, ratio, aligned)
        columns = _side(x1, x2, output_width, width, ratio, aligned)
        if mode == "MAX":
            return _largest(input, images, rows, columns)
        if ratio:
            sums = _sums(input, images, rows, columns, 4 * ratio**2)
        else:
            sums = _adaptive_sums(input, images, rows, columns)
        return sums / jnp.maximum(rows.samples * columns.samples, 1)[..., None, None]

    result = [splits(rois)[0], None, None, splits(input)[3]]
    return partitioned(result, pool, input, images, rois).astype(dtype)


def _check_regions(input: Array, rois: Array) -> None:
    check_real(input=input, rois=rois)
    check_rank(4, input=input)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ShapeError(
            f"rois must have shape [regions, 5], with rows of (image, x1, y1, x2, y2), "
            f"got {show(rois.shape)}."
        )


class _Side(NamedTuple):
    """The samples along one axis. Each has two taps: the pixels before and after it.

    Attributes:
        start: Where each bin begins, as `[regions, bins]`.
        step: The distance between a region's samples, as `[regions, 1]`.
        samples: How many each of its bins has, likewise.
        skipped: How many of a bin's first samples lie outside the image, and need no visit.
        taps: How many taps to visit in each bin.
        size: The image's.
    """

    start: Array
    step: Array
    samples: Array
    skipped: Array
    taps: Array
    size: Array

    def tap(self, number: Array) -> tuple[Array, Array, Array]:
        """Returns each bin's pixel and its weight, and whether the bin has so many taps."""
        sample = self.skipped + number // 2
        position = self.start + (sample + 0.5) * self.step
        counts = (sample < self.samples) & (position >= -1) & (position <= self.size)
        before, share = jnp.divmod(position.clip(0, self.size - 1), 1)
        pixel = jnp.minimum(before + number % 2, self.size - 1).astype(jnp.int32)
        weight = jnp.where(counts, jnp.where(number % 2, share, 1 - share), 0)
        return pixel, weight, sample < self.samples


def _side(low: Array, high: Array, bins: int, size: int, ratio: int, aligned: bool) -> _Side:
    extent, pixels = (jnp.asarray(true_size(n), low.dtype) for n in (bins, size))
    length = (high - low if aligned else jnp.maximum(high - low, 1))[:, None]
    # XLA would multiply by a reciprocal, and a whole quotient could then round up to the next.
    length /= lax.optimization_barrier(jnp.full_like(length, extent))
    start = low[:, None] + jnp.arange(bins, dtype=low.dtype) * length
    count = jnp.full_like(length, ratio) if ratio else jnp.ceil(length).clip(0)
    step = length / jnp.maximum(count, 1)
    if ratio:
        return _Side(start, step, count, jnp.zeros_like(start), jnp.int32(2 * ratio), pixels)
    # Samples are over half a pixel apart, so however large a bin is, few fall in the image.
    skipped = jnp.where(count > 1, jnp.floor((-1 - start) / step - 1).clip(0, count - 1), 0)
    taps = 2 * jnp.fmin(count.max(), 2 * pixels + 8).astype(jnp.int32)
    return _Side(start, step, count, skipped, taps, pixels)


def _terms(
    input: Array, images: Array, rows: _Side, columns: _Side, number: Array
) -> tuple[Array, Array]:
    """Returns a weighted pixel for each bin, and whether it has one.

    `number` counts pairs of taps. It is a scalar, or one for each element of the result.
    """

    def spread(side: _Side, axes: tuple[int, int]) -> _Side:
        return _Side(*(lax.expand_dims(x, axes) if x.ndim else x for x in side))

    row, column = jnp.divmod(number, jnp.maximum(columns.taps, 1))
    y, row_weight, has_row = spread(rows, (2, 3)).tap(row)
    x, column_weight, has_column = spread(columns, (1, 3)).tap(column)
    if number.ndim:
        at = images[:, None, None, None], y, x, jnp.arange(input.shape[3])
        pixels = input.at[at].get(mode="fill")
    else:
        pixels = input.at[images[:, None, None], y[..., 0], x[..., 0]].get(mode="fill")
    weight = row_weight * column_weight
    return jnp.where(weight == 0, 0, pixels) * weight, has_row & has_column


def _zeros(input: Array, rows: _Side, columns: _Side) -> Array:
    return jnp.zeros((*rows.start.shape, columns.start.shape[1], input.shape[3]), input.dtype)


def _sums(input: Array, images: Array, rows: _Side, columns: _Side, pairs: int | Array) -> Array:
    def add(number: Array, sums: Array) -> Array:
        return sums + _terms(input, images, rows, columns, jnp.asarray(number))[0]

    return lax.fori_loop(0, pairs, add, _zeros(input, rows, columns))


@jax.custom_jvp
def _adaptive_sums(input: Array, images: Array, rows: _Side, columns: _Side) -> Array:
    return _sums(input, images, rows, columns, rows.taps * columns.taps)


@_adaptive_sums.defjvp
def _adaptive_sums_jvp(
    primals: tuple[Array, Array, _Side, _Side], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """JAX cannot run a loop of unknown length backward, but the sums are two matrix products."""
    input, images, rows, columns = primals

    def matrices(side: _Side, size: int) -> Array:
        def add(number: Array, weights: Array) -> Array:
            pixel, weight, _ = side.tap(number)
            return weights + weight[..., None] * (pixel[..., None] == lax.iota(jnp.int32, size))

        return lax.fori_loop(0, side.taps, add, jnp.zeros((*side.start.shape, size), input.dtype))

    def of_region(region: tuple[Array, Array, Array]) -> Array:
        image, down, across = region
        product = functools.partial(jnp.einsum, precision=precision())
        return product("jx,ixc->ijc", across, product("iy,yxc->ixc", down, tangents[0][image]))

    regions = images, matrices(rows, input.shape[1]), matrices(columns, input.shape[2])
    return _adaptive_sums(*primals), lax.map(of_region, regions)


def _largest(input: Array, images: Array, rows: _Side, columns: _Side) -> Array:
    """Finds which term wins and then reads it again, so that no gradient passes the loop."""
    values, zeros = lax.stop_gradient(input), _zeros(input, rows, columns)

    def compare(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        best, winner = state
        term, exists = _terms(values, images, rows, columns, number)
        wins = exists & ((term > best) | jnp.isnan(term))
        return jnp.where(wins, term, best), jnp.where(wins, number, winner)

    start = zeros - jnp.inf, zeros.astype(jnp.int32)
    _, winners = lax.fori_loop(0, rows.taps * columns.taps, compare, start)
    return _terms(input, images, rows, columns, winners)[0]


@composite
def non_maximum_suppression(
    boxes: Operand,
    scores: Operand,
    max_output_boxes_per_class: Exact,
    iou_threshold: Exact,
    score_threshold: Exact,
    out_dim: Size = "num_selected",
) -> Array:
    """Picks boxes from the highest score down, leaving out those that overlap an earlier pick.

    Returns int64 rows of (image, class, box), by image, then class, then falling score. Of equal
    scores the first box wins. The three limits are numbers or one-element tensors.

    Args:
        boxes: `[batch, count, 4]`: two opposite corners, as (y1, x1, y2, x2).
        scores: `[batch, classes, count]`. Each class of each image is treated apart.
        iou_threshold: A box is left out if its intersection over union with a pick exceeds this.
        score_threshold: Only a box whose score exceeds this is picked.
        out_dim: The number of rows, or a name for it, as in `nonzero`. Each call in a graph
            needs a name of its own.

    Example:
        >>> boxes = jnp.array([[[0.0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
        >>> F.non_maximum_suppression(boxes, jnp.array([[[0.8, 0.9, 0.3]]]), 9, 0.5, 0.0).tolist()
        [[0, 0, 1], [0, 0, 2]]
    """
    picks = _picks(boxes, scores, max_output_boxes_per_class, iou_threshold, score_threshold)
    return _rows(picks, settle_size("out_dim", out_dim, lambda: _count(picks)))


@op_with(name="non_maximum_suppression", axes=SIZED)
def _picks(
    boxes: Exact,
    scores: Exact,
    max_output_boxes_per_class: Exact,
    iou_threshold: Exact,
    score_threshold: Exact,
) -> Array:
    """Returns, in the shape of `scores`, each class's picks counted from 1, and then zeros."""
    check_real(boxes=boxes, scores=scores)
    check_rank(3, boxes=boxes, scores=scores)
    if boxes.shape != (needed := (scores.shape[0], scores.shape[2], 4)):
        raise ShapeError(
            f"boxes must have shape {show(needed)}, to match scores [batch, classes, count], "
            f"got {show(boxes.shape)}.{rebind_advice(*needed, *boxes.shape)}"
        )
    check_integer(max_output_boxes_per_class=max_output_boxes_per_class)
    most, overlap, least = _scalars(
        max_output_boxes_per_class=max_output_boxes_per_class,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
    )
    message = "max_output_boxes_per_class must not be negative, got {}."
    require(most >= 0, message, most, ArgumentError)
    require(
        (overlap >= 0) & (overlap <= 1), "iou_threshold must be in [0, 1].", error=ArgumentError
    )
    if scores.size == 0:
        return jnp.zeros(scores.shape, jnp.int32)
    shape = true_shape(scores)
    boxes, scores = (at_least_float32(as_float(lax.stop_gradient(x))) for x in (boxes, scores))
    scores = with_tail(scores, -math.inf, shape=shape)
    scores = jnp.where(scores > least.astype(scores.dtype), scores, -math.inf)
    result = [*splits(scores)[:2], None]
    return partitioned(result, _greedily, boxes, scores, most, overlap.astype(boxes.dtype))


def _scalars(**limits: Array) -> list[Array]:
    check_real(**limits)
    for name, limit in limits.items():
        if limit.size != 1:
            raise ShapeError(f"{name} must be one number, got shape {show(limit.shape)}.")
    return [lax.stop_gradient(limit).reshape(()) for limit in limits.values()]


def _greedily(boxes: Array, scores: Array, most: Array, overlap: Array) -> Array:
    """Makes one pick for every class at a time. A box that is out has the score -inf."""
    corners = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    low, high = jnp.minimum(*corners), jnp.maximum(*corners)

    def area(low: Array, high: Array) -> Array:
        sides = (high - low).clip(0)
        return sides[..., 0] * sides[..., 1]

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        turn, scores, _ = state
        return (turn < most) & (scores > -math.inf).any()

    def pick(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, scores, picks = state
        best = lax.argmax(scores, 2, jnp.int32)[..., None]
        own_low, own_high = (jnp.take_along_axis(x, best[..., None], 2) for x in (low, high))
        shared = area(jnp.maximum(low, own_low), jnp.minimum(high, own_high))
        union = area(low, high) + area(own_low, own_high) - shared
        is_out = (shared / union > overlap) | (lax.iota(jnp.int32, scores.shape[2]) == best)
        number = jnp.where(jnp.take_along_axis(scores, best, 2) > -math.inf, best + 1, 0)
        picks = lax.dynamic_update_slice_in_dim(picks, number, turn, 2)
        return turn + 1, jnp.where(is_out, -math.inf, scores), picks

    start = jnp.int32(0), scores, jnp.zeros(scores.shape, jnp.int32)
    return lax.while_loop(goes_on, pick, start)[2]


@op_with(name="non_maximum_suppression", axes=Mixes(None, 0))
def _count(picks: Operand) -> Array:
    return (picks > 0).sum(dtype=index_dtype())


@op_with(name="non_maximum_suppression", axes=Mixes(None, 0))
def _rows(picks: Operand, out_dim: Size) -> Array:
    check_not_negative(out_dim=out_dim)
    dtype, found = index_dtype(), picks.ravel() > 0
    count = found.sum(dtype=dtype)
    message = f"out_dim is {out_dim}, but {{}} boxes are selected."
    require(count == true_size(out_dim), message, count, ShapeError)
    images, classes = (lax.broadcasted_iota(dtype, picks.shape, axis) for axis in (0, 1))
    rows = jnp.stack([x.ravel() for x in (images, classes, picks - 1)], 1)
    places = jnp.where(found, jnp.cumsum(found, dtype=dtype) - 1, out_dim)
    return jnp.full((out_dim, 3), jnp.iinfo(dtype).min, dtype).at[places].set(rows, mode="drop")
