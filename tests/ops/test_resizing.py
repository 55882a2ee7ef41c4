import itertools
import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from maxjax.graph import ops
from tests.support import Case, assert_all_match, assert_refuses, assert_same

pytestmark = pytest.mark.bulk

IMAGE = np.random.default_rng(0).normal(size=(2, 2, 6, 11))
HALF = Fraction(1, 2)
ROUNDINGS = [lambda p: math.ceil(p - HALF), lambda p: math.floor(p + HALF), math.floor, math.ceil]


def positions(old, new, mode):
    if new == 1 and mode in (1, 3):
        return [0]
    if mode == 1:
        return [Fraction(i * (old - 1), new - 1) for i in range(new)]
    shift = 0 if mode == 2 else HALF
    return [(i + shift) * Fraction(old, new) - shift for i in range(new)]


def test_every_mode_of_coordinates_and_rounding():
    x, sizes, cases = np.float32([3, 1, 4, 15, 9, 2]), (1, 4, 9), []
    for mode in range(4):
        at = [positions(6, size, mode) for size in sizes]
        want = [np.float32(np.interp(np.float64(p), range(6), x)) for p in at]
        cases.append(Case(lambda x, m=mode: [F.resize_linear(x, [n], m) for n in sizes], [x], want))
    for modes in itertools.product(range(4), range(4)):
        want = x.take(list(map(ROUNDINGS[modes[1]], positions(6, 9, modes[0]))), mode="clip")
        cases.append(Case(lambda x, m=modes: F.resize_nearest(x, [9], *m), [x], want, name=modes))
    assert_all_match(cases)


@pytest.mark.torch
@pytest.mark.parametrize("size", [(9, 4), (1, 2)])  # PyTorch antialiases a width of 1 wrongly
def test_images_match_pytorch(size):
    import torch

    def want(mode, **options):
        return torch.nn.functional.interpolate(torch.tensor(IMAGE), size, mode=mode, **options)

    def call(x):
        shape = [2, 2, *size]
        return [
            F.resize(x, shape),
            F.resize(x, shape, ops.InterpolationMode.BICUBIC),
            F.resize_bicubic(x, shape),
            F.resize_linear(x, shape, 1),
            F.resize_linear(x, shape, antialias=True),
            F.resize_nearest(x, shape, 2, 2),
            F.resize_nearest(x, shape, 0, 1),
        ]

    wanted = [want("bilinear"), want("bicubic"), want("bicubic")]
    wanted += [want("bilinear", align_corners=True), want("bilinear", antialias=True)]
    wanted += [want("nearest"), want("nearest-exact")]
    assert_all_match(
        [Case(call, [IMAGE.astype(t)], [y.numpy().astype(t) for y in wanted]) for t in ("f4", "f8")]
    )


def test_dtypes_and_special_values():
    def case(resize, x, want, dtype):
        x, want = np.array([[[x]]], dtype), np.array([[[want]]], dtype)
        return Case(lambda x: resize(x, want.shape), [x], want)

    assert_all_match(
        [
            case(F.resize_bicubic, [0, 255], [0, 58, 197, 255], np.uint8),
            case(F.resize, [0, 4], [0, 1, 3, 4], jnp.bfloat16),
            case(F.resize, [0, 4j], [0, 1j, 3j, 4j], np.complex64),
            case(F.resize, [1, np.inf], [1, np.inf, np.inf, np.inf], np.float32),
            case(F.resize, [1, 2], [], np.float32),
            case(lambda x, size: F.resize(x, size, "nearest"), [1, 0], [1, 1, 0], bool),
        ]
    )


def test_positions_on_a_long_axis_do_not_overflow():
    got = F.resize_nearest(jnp.arange(60_000), [90_000], 2, 2)
    assert_same(got, np.arange(90_000, dtype=np.int32) * 2 // 3)


def test_modes_read_as_their_values():
    assert list(map(str, ops.InterpolationMode)) == ["nearest", "bilinear", "bicubic"]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda x: F.resize(x[0], [2, 3, 3]), "must have rank 4"),
        (lambda x: F.resize(x, [3, 3]), "shape must have a size for each of the 4 axes"),
        (lambda x: F.resize(x, x.shape, "area"), "interpolation must be one of"),
        (lambda x: F.resize_bicubic(x, [2, 3, 6, 6]), "batch and channels"),
        (lambda x: F.resize_linear(x, x.shape, 4), "coordinate_transform_mode must be"),
        (lambda x: F.resize_nearest(x, x.shape, 0, -1), "round_mode must be"),
        (lambda x: F.resize_nearest(x[:0], x.shape), "input is empty"),
    ],
)
def test_bad_arguments(call, match):
    assert_refuses(call, [IMAGE], ValueError, match)
