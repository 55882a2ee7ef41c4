"""Axis orders of images and convolution filters."""

import enum


class FilterLayout(enum.Enum):
    """The order of a filter's axes: Q depth, R height, S width, C inputs and F outputs."""

    RSCF = "RSCF"
    QRSCF = "QRSCF"
    FCRS = "FCRS"
    FCQRS = "FCQRS"
    CFRS = "CFRS"


class ConvInputLayout(enum.Enum):
    """Whether an image's channels come last or right after the batch."""

    NHWC = "NHWC"
    NCHW = "NCHW"
