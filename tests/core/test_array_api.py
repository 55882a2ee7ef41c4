"""`__array_namespace__` against NumPy's functions of the same names, and einops on top of it."""

import numpy as np
import pytest
from einops.array_api import pack, rearrange, reduce, repeat, unpack

from maxjax import Dim, Tensor
from tests.support import Case, assert_all_match, assert_named_dims, assert_same

pytestmark = pytest.mark.bulk

X = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)

UNARY = """abs acos asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf
isnan log log1p log2 log10 negative positive real reciprocal round sign sin sinh sqrt square tan
tanh trunc tril triu flip sort argsort matrix_transpose zeros_like ones_like asarray"""
BINARY = """add atan2 divide equal floor_divide greater greater_equal less less_equal maximum
minimum multiply not_equal pow remainder subtract"""
REDUCTIONS = "all any argmax argmin count_nonzero max mean min prod std sum var"

CALLS = [
    lambda xp, x: [getattr(xp, name)(x) for name in UNARY.split()],
    lambda xp, x: [getattr(xp, name)(x, x[0]) for name in BINARY.split()],
    lambda xp, x: [getattr(xp, name)(x) for name in REDUCTIONS.split()],
    lambda xp, x: [getattr(xp, name)(x, axis=1) for name in REDUCTIONS.split()],
    lambda xp, x: [xp.max(x, keepdims=True), xp.argmax(x, keepdims=True), xp.acosh(x + 1)],
    lambda xp, x: [xp.sum(x, axis=(0, 2), dtype=xp.float64), xp.var(x, correction=1)],
    lambda xp, x: [
        xp.cumulative_sum(x[0, 0]),
        xp.cumulative_prod(x, axis=-2, include_initial=True),
    ],
    lambda xp, x: [xp.logical_xor(x > 0.5, xp.logical_not(x > 0.2)), xp.where(x > 0.5, x, 0)],
    lambda xp, x: [xp.logical_and(x > 0.2, xp.logical_or(x < 0.4, x > 0.7)), xp.clip(x, max=0.5)],
    lambda xp, x: [xp.reshape(x, (4, -1)), xp.permute_dims(x, (2, 0, 1)), xp.moveaxis(x, 0, -1)],
    lambda xp, x: [xp.squeeze(x[:1, :1], (0, 1)), xp.expand_dims(x, axis=1), xp.roll(x, 2, axis=1)],
    lambda xp, x: [xp.concat([x, x], axis=None), xp.concat([x, x]), xp.stack([x, x], axis=1)],
    lambda xp, x: [*xp.unstack(x, axis=1), *xp.broadcast_arrays(x[0], x[:, :1])],
    lambda xp, x: [xp.repeat(x, 2, axis=1), xp.tile(x, (2,)), xp.tile(x[0], (2, 1, 2))],
    lambda xp, x: [
        xp.take(x, xp.asarray([2, 0]), axis=1),
        xp.take_along_axis(x, xp.argsort(x), -1),
    ],
    lambda xp, x: [xp.matmul(x, x[0].T), xp.tensordot(x, x[0], axes=2), *xp.nonzero(x > 0.5)],
    lambda xp, x: [xp.searchsorted(xp.sort(x[0, 0]), x), xp.astype(x * 9, xp.int8)],
    lambda xp, x: [xp.arange(x.shape[1]), xp.full((2,), 7), xp.full_like(x, 2, dtype=xp.int32)],
    lambda xp, x: [xp.asarray([True]), xp.asarray([1.5], dtype=xp.float32), xp.full(2, True)],
    lambda xp, x: [f(2, dtype=xp.float32) for f in (xp.zeros, xp.ones, xp.eye)],
    lambda xp, x: [xp.linspace(0, 1, 4, dtype=xp.float32, endpoint=end) for end in (True, False)],
]


def test_functions_mean_what_numpys_do():
    def case(number, call):
        def run(x):
            return call(x.__array_namespace__(), x)

        return Case(run, [X], call(np, X), ["graph"], name=f"call {number}")

    assert_all_match([case(*numbered) for numbered in enumerate(CALLS)])


def test_descending_order():
    xp = Tensor(X).__array_namespace__()
    assert_same(xp.sort(Tensor(X), descending=True), -np.sort(-X))
    assert_same(xp.argsort(Tensor(X), axis=1, descending=True), np.argsort(-X, 1))


def test_mistakes():
    xp = Tensor(X).__array_namespace__(api_version="2023.12")
    with pytest.raises(ValueError, match="api_version must be one of"):
        Tensor(X).__array_namespace__(api_version="1999.12")
    with pytest.raises(ValueError, match="axis is required"):
        xp.take(Tensor(X), [0])


def with_einops(x):
    packed, shapes = pack([x[:, 0], x, x[:, :, :2]], "b *")
    return [
        rearrange(x, "b n (h d) -> b h n d", h=2),
        rearrange([x, x], "two b n c -> (b n) (two c)"),
        reduce(x, "b n (h d) -> b h", "mean", d=2),
        reduce(x, "... c -> c", "max"),
        repeat(x, "b n c -> b (n r) c", r=2),
        packed,
        *unpack(packed, shapes, "b *"),
    ]


def test_einops():
    for got, want in zip(with_einops(Tensor(X)), with_einops(X), strict=True):
        assert isinstance(got, Tensor)
        assert_same(got, want)


def test_einops_on_named_dims():
    b, n = Dim("b"), Dim("n")
    shapes = [[b, 2, n, 2], [b * n, 8], [b, 2], [4], [b, 2 * n, 4], [b, 6 * n + 4]]
    shapes += [[b, 4], [b, n, 4], [b, n, 2]]
    sizes = [{"b": 2, "n": 3}, {"b": 3, "n": 5}]
    assert_named_dims(with_einops, [["b", "n", 4]], shapes, with_einops, sizes)
