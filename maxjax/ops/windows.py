"""Cutting an axis into windows, and adding windows back together."""

from typing import cast

from jax import Array

from maxjax._dispatch.define import op_with
from maxjax._kit.dtypes import at_least_float32
from maxjax._kit.op import Spec
from maxjax._kit.padding import reshaped, true_shape, with_tail
from maxjax._kit.roles import Ints, Operand, Size, Sizes
from maxjax._kit.shapes import at_most, check_axis, check_min_rank, check_rank, is_static, show
from maxjax._kit.sizes import check_at_least, may_equal
from maxjax._kit.traits import Mixes, Parallel, Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import OutOfRangeError, ShapeError
from maxjax.ops._shared.sliding import SlidingWindow, add_windows, overhang, per_axis, take_windows


def _sliding_window_rule(x: Shaped, size: Length, step: int, axis: int) -> Spec:
    axis = check_axis(axis, len(x.shape))
    check_at_least(1, size=size, step=step)
    if not at_most(size, x.shape[axis]):
        raise ShapeError(f"size {size} is more than the {x.shape[axis]} elements of axis {axis}.")
    count = SlidingWindow(size, step).count(x.shape[axis])
    return Spec((*x.shape[:axis], count, size, *x.shape[axis + 1 :]), x.dtype)


@op_with(rule=_sliding_window_rule, axes=Parallel(exact="size"))
def sliding_window(x: Operand, size: Size, step: int = 1, axis: int = -1) -> Array:
    """Replaces an axis of `n` elements by its windows: `[(n - size) // step + 1, size]`.

    The two new axes are adjacent, whereas NumPy and PyTorch put the second one last.

    Example:
        >>> F.sliding_window(jnp.arange(6), 3, step=2).tolist()
        [[0, 1, 2], [2, 3, 4]]
    """
    _sliding_window_rule(x, size, step, axis)
    return take_windows(x, axis % x.ndim, SlidingWindow(size, step))


@op_with(axes=Mixes(None, 0))
def overlap_add(x: Operand, step: int, axis: int = -2) -> Array:
    """Lays windows `step` apart along one axis. Overlaps add up, and gaps are 0.

    Args:
        axis: The axis that counts the windows. With the next, which holds their elements, it
            becomes one axis of `(count - 1) * step + size`.

    Example:
        >>> F.overlap_add(jnp.array([[0, 1, 2], [2, 3, 4]]), step=2).tolist()
        [0, 1, 4, 3, 4]
    """
    check_min_rank(2, x=x)
    check_at_least(1, step=step)
    first = check_axis(axis, x.ndim)
    if first == x.ndim - 1:
        raise OutOfRangeError(
            f"axis {axis} is the last, but the windows' elements must follow it.\n"
            "Name the axis that counts the windows."
        )
    count, size = x.shape[first : first + 2]
    if count == 0 and not at_most(step, size):
        raise ShapeError(f"x has no windows, so the result would have size {size - step}.")
    window = SlidingWindow(size, step)
    return add_windows(at_least_float32(x), first, window, window.extent(count)).astype(x.dtype)


def _fold_rule(input: Shaped, output_size: Ints, *geometry: Ints) -> Spec:
    check_rank(3, input=input)
    height, width = per_axis("output_size", output_size, 2, minimum=0)
    rows, columns = windows = SlidingWindow.along(2, *geometry)
    if problem := overhang("output_size", (height, width), windows):
        raise ShapeError(problem)
    batch, values, blocks = input.shape
    layout = "\ninput is read as [batch, channels * kernel height * kernel width, windows]."
    area = rows.size * columns.size
    if is_static(values) and is_static(area) and values % area:
        raise ShapeError(
            f"axis 1 of input must be a multiple of {area}, for kernel_size "
            f"{show([rows.size, columns.size])}, got {values}.{layout}"
        )
    down, across = rows.count(height), columns.count(width)
    if not may_equal(blocks, down * across):
        raise ShapeError(
            f"input has {blocks} windows, but output_size {show([height, width])} takes "
            f"{down * across}: {down} down and {across} across.{layout}"
        )
    return Spec((batch, values // area, height, width), input.dtype)


@op_with(
    rule=_fold_rule, axes=Sized(exact=lambda input, kernel_size, **_: (input.shape[1], kernel_size))
)
def fold(
    input: Operand,
    output_size: Sizes,
    kernel_size: Sizes,
    stride: Ints = 1,
    dilation: Ints = 1,
    padding: Ints = 0,
) -> Array:
    """Adds sliding windows up into channels-first images, `[batch, channels, height, width]`.

    Args:
        input: `[batch, channels * kernel height * kernel width, windows]`, with the windows in
            row-major order.
        output_size: An int or (height, width), as are the rest.
        stride: The step from one window to the next.
        dilation: The step between a window's pixels.
        padding: A margin on both sides of the image. What lands there is dropped.

    Example:
        >>> F.fold(jnp.ones((1, 4, 2)), output_size=(2, 3), kernel_size=(2, 2)).tolist()
        [[[[1.0, 2.0, 1.0], [1.0, 2.0, 1.0]]]]
    """
    image = _fold_rule(input, output_size, kernel_size, stride, dilation, padding)
    _, channels, height, width = cast(tuple[int, ...], image.shape)
    rows, columns = SlidingWindow.along(2, kernel_size, stride, dilation, padding)
    blocks = rows.size, columns.size, rows.count(height), columns.count(width)
    x = reshaped(input, (true_shape(input)[0], channels, *blocks))
    x = at_least_float32(with_tail(x, 0, [4, 5]))
    # With batch and channels last, each addition is of one contiguous block.
    x = x.transpose(4, 2, 5, 3, 0, 1)
    x = add_windows(add_windows(x, 0, rows, height), 1, columns, width)
    return x.transpose(2, 3, 0, 1).astype(input.dtype)
