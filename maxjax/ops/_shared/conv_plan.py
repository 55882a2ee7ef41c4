"""Checks a convolution's arguments, and reads its operands according to their layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from maxjax._kit.choices import check_member
from maxjax._kit.op import Spec
from maxjax._kit.roles import Ints
from maxjax._kit.shapes import at_most, check_rank, is_static, show
from maxjax._kit.sizes import check_at_least, check_not_negative
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax._types.layouts import ConvInputLayout, FilterLayout
from maxjax.errors import ArgumentError, ShapeError
from maxjax.ops._shared.sliding import AXIS_NAMES, SlidingWindow, overhang, per_axis

_SIDES = ("front", "back", "top", "bottom", "left", "right")

# By the number of image axes. MAX's usual order is first, and PyTorch's second.
_FILTER_LAYOUTS = {
    1: (FilterLayout.RSCF, FilterLayout.FCRS, FilterLayout.CFRS),  # each without its R
    2: (FilterLayout.RSCF, FilterLayout.FCRS, FilterLayout.CFRS),
    3: (FilterLayout.QRSCF, FilterLayout.FCQRS),
}


@dataclass(frozen=True)
class ConvPlan:
    """The static arguments of a convolution, with a value for each image axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # two for each axis
    groups: int
    input_layout: ConvInputLayout
    filter_layout: FilterLayout
    output_paddings: tuple[int, ...] | None  # None unless transposed

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def transposed(self) -> bool:
        return self.output_paddings is not None

    @property
    def channel_axis(self) -> int:
        return 1 if self.input_layout is ConvInputLayout.NCHW else self.rank + 1

    @property
    def filter_axes(self) -> list[int]:
        """The permutation that puts the filter in (QR)SCF order."""
        letters = self.filter_layout.value
        # Transposing swaps the roles of C and F, but CFRS is meant as written: (in, out, ...).
        if self.transposed and self.filter_layout is FilterLayout.CFRS:
            letters = "FCRS"
        wanted = "QRSCF"[3 - self.rank :]
        present = [letter for letter in letters if letter in wanted]
        return [present.index(letter) for letter in wanted]

    def image(self, x: Shaped) -> tuple[Length, ...]:
        return x.shape[2:] if self.channel_axis == 1 else x.shape[1:-1]

    def windows(self, filter: Shaped) -> list[SlidingWindow]:
        kernel = [filter.shape[axis] for axis in self.filter_axes[:-2]]
        extras = self.output_paddings or (0,) * self.rank
        after = [crop - extra for crop, extra in zip(self.padding[1::2], extras, strict=True)]
        before = self.padding[::2]
        return list(map(SlidingWindow, kernel, self.stride, self.dilation, before, after))

    def channels(self, filter: Shaped) -> tuple[Length, Length]:
        """Returns how many channels the filter takes and gives."""
        c, f = (filter.shape[axis] for axis in self.filter_axes[-2:])
        return (f, c) if self.transposed else (c * self.groups, f)

    def result_shape(self, x: Shaped, filter: Shaped) -> tuple[Length, ...]:
        shape = [x.shape[0]]
        for length, window in zip(self.image(x), self.windows(filter), strict=True):
            shape.append(window.cropped(length) if self.transposed else window.count(length))
        shape.insert(self.channel_axis, self.channels(filter)[1])
        return tuple(shape)


def make_plan(
    rank: int,
    stride: Ints,
    dilation: Ints,
    padding: Ints,
    groups: int,
    input_layout: object,
    filter_layout: object,
    output_paddings: Ints | None = None,
) -> ConvPlan:
    """Checks the static arguments of a convolution over `rank` image axes."""
    check_at_least(1, groups=groups)
    stride = per_axis("stride", stride, rank)
    if output_paddings is not None:
        output_paddings = per_axis("output_paddings", output_paddings, rank, minimum=0)
        if any(extra >= step for extra, step in zip(output_paddings, stride, strict=True)):
            raise ArgumentError(
                f"output_paddings {show(output_paddings)} must be below stride {show(stride)}."
            )
    return ConvPlan(
        stride,
        per_axis("dilation", dilation, rank),
        _per_side(padding, rank),
        groups,
        check_member("input_layout", input_layout, ConvInputLayout),
        check_member("filter_layout", filter_layout, _FILTER_LAYOUTS[rank]),
        output_paddings,
    )


def check_operands(plan: ConvPlan, x: Shaped, filter: Shaped, bias: Shaped | None) -> None:
    check_rank(plan.rank + 2, x=x, filter=filter)
    if problem := _misfit(plan, x, filter):
        layouts = f"x is read as {plan.input_layout.value} and filter as {plan.filter_layout.value}"
        if plan.transposed:
            is_rscf = plan.filter_layout is FilterLayout.RSCF
            kernel = ", ".join(AXIS_NAMES[plan.rank])
            layouts += f", here ({kernel}, out, in)" if is_rscf else f", here (in, out, {kernel})"
        if plan.rank == 1:
            layouts += ", with no height axis"
        raise ShapeError("\n".join([problem, f"{layouts}.", *_remedies(plan, x, filter)]))
    _, outputs = plan.channels(filter)
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(
            f"bias must have shape [{outputs}], a value for each output channel, "
            f"got {show(bias.shape)}."
        )


def _per_side(padding: Ints, rank: int) -> tuple[int, ...]:
    check_not_negative(padding=padding)
    if not isinstance(padding, Sequence):
        return (padding,) * (2 * rank)
    if len(padding) != 2 * rank:
        sides = ", ".join(_SIDES[-2 * rank :])
        message = f"padding must be an int or ({sides}), got {show(padding)}."
        if len(padding) == rank:
            doubled = tuple(width for width in padding for _ in range(2))
            message += f"\nTo pad both sides of each axis, pass {doubled}."
        raise ArgumentError(message)
    return tuple(padding)


def _misfit(plan: ConvPlan, x: Shaped, filter: Shaped) -> str | None:
    """Says why the operands' shapes do not go together, if they do not."""
    image, channels = plan.image(x), x.shape[plan.channel_axis]
    inputs, outputs = plan.channels(filter)
    windows = plan.windows(filter)
    if channels != inputs:
        split = f" ({plan.groups} groups of {inputs // plan.groups})" if plan.groups > 1 else ""
        return f"x has {channels} channels but filter expects {inputs}{split}."
    if is_static(outputs) and outputs % plan.groups:
        return f"filter's {outputs} output channels do not split into {plan.groups} groups."
    if any(window.size == 0 for window in windows):
        return f"filter's window must not be empty, got {show(w.size for w in windows)}."
    if not plan.transposed:
        return overhang("x", image, windows)
    for name, length, window in zip(AXIS_NAMES[plan.rank], image, windows, strict=True):
        if length == 0:
            return f"x's {name} must be at least 1, got 0."
        uncropped = window.extent(length)
        if not at_most(window.before + window.after + 1, uncropped):
            return f"padding {show(plan.padding)} crops all of the result's {name}, {uncropped}."
    return None


def _remedies(plan: ConvPlan, x: Shaped, filter: Shaped) -> Iterator[str]:
    """Suggests each change of layouts or groups under which the operands would fit."""
    usual, pytorch, *_ = _FILTER_LAYOUTS[plan.rank]
    image = range(2, plan.rank + 2)
    if plan.input_layout is ConvInputLayout.NHWC:
        input_layout, x_is, order = ConvInputLayout.NCHW, "channels-first", [0, *image, 1]
    else:
        input_layout, x_is = ConvInputLayout.NHWC, "channels-last"
        order = [0, plan.rank + 1, *(axis - 1 for axis in image)]
    if plan.filter_layout is usual:
        filter_layout, filter_is = pytorch, "in PyTorch's order"
    else:
        filter_layout, filter_is = usual, "channels-last"

    other_x = replace(plan, input_layout=input_layout)
    if not _misfit(other_x, x, filter):
        yield f"If x is {x_is}, pass input_layout={input_layout} or F.permute(x, {order})."
    if not _misfit(replace(plan, filter_layout=filter_layout), x, filter):
        yield f"If filter is {filter_is}, pass filter_layout={filter_layout}."
    if not _misfit(replace(other_x, filter_layout=filter_layout), x, filter):
        yield (
            f"If x is {x_is} and filter {filter_is}, "
            f"pass input_layout={input_layout}, filter_layout={filter_layout}."
        )

    channels, per_group = x.shape[plan.channel_axis], filter.shape[plan.filter_axes[-2]]
    if plan.transposed:
        *kernel, c, f = filter.shape
        swapped = Spec((*kernel, f, c), filter.dtype)
        if plan.filter_layout is usual and not _misfit(plan, x, swapped):
            yield (
                f"If filter is ({', '.join(AXIS_NAMES[plan.rank])}, in, out), "
                f"pass F.transpose(filter, {plan.rank}, {plan.rank + 1})."
            )
    elif is_static(channels) and is_static(per_group) and channels >= per_group > 0:
        groups = channels // per_group
        if not _misfit(replace(plan, groups=groups), x, filter):
            yield f"If each filter is to see {per_group} of the channels, pass groups={groups}."
