"""An infinity or a NaN in the true data of any operand gives what it does without padding.

Zeros in a tail are not harmless then: times an infinite weight, they are NaN.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Graph, MaxjaxError, Tensor, TensorType
from maxjax import functional as F
from tests.ops.samples import KEY
from tests.padding import test_every_op as every_op
from tests.padding import test_reordering_and_resampling as reordering
from tests.padding import test_signals as signals
from tests.padding.test_every_op import (
    assert_same_results,
    attention,
    image,
    in_a_bucket,
    on_inputs,
    with_names,
)
from tests.support import as_list, assert_same

pytestmark = pytest.mark.bulk

_rng = np.random.default_rng(0)


def drawn(*shape):
    """Returns an array, and a shape with the names that `every_op.INPUTS` gives these sizes."""
    sizes = [{"b": every_op.B, "n": every_op.N, "m": every_op.M}.get(n, n) for n in shape]
    return np.array(_rng.uniform(0.5, 2, sizes), np.float32), list(shape)


INPUTS = reordering.OPERANDS | {
    "p": drawn("b", "n", 4),
    "q": drawn("b", "m", 4),
    "row": drawn(4),
    "matrix": drawn(4, 4),
    "taps": drawn(4, 2, 4),
    "filter": drawn(3, 3, 1, 1),
    "window": drawn(6),
    "scale": drawn(),
    "weights": drawn("n"),
    "mask": drawn("n", "m"),
    "volume": drawn(1, "b", "n", "m", 1),
}

# Weights are operands here, and most have no padded dim.
WEIGHTED = {
    "products": lambda x, y, matrix: [x @ matrix, x @ matrix.T, x.T @ x, F.softmax(x @ y.T) @ y],
    # Of one sign, since inf * (2 - 1) is not inf * 2 - inf, and the order depends on the sizes.
    "einsum": lambda p, q, row, weights, scale: [
        F.einsum("bnd,d,n->", p, row, weights),
        F.einsum("bnd,d->", p, row),
        F.einsum("bnd,->d", p, scale),
        F.einsum("bnd,bmd->b", p, q),
        F.einsum("bnd,bnd->d", p, q[:, :1]),
        F.einsum("n,bnd,bmd,d->m", weights, p, q, row),
        F.einsum("bnd,bnd,d,n->b", q[:, :1], q[:, 1:2], row, weights),
        F.einsum("bnn,n,d->d", p @ p.T, weights, row),
    ],
    "convolutions": lambda x, volume, taps, filter: [
        F.conv1d(x, taps.T),
        F.conv1d(x, taps[:, :1], stride=2, groups=4),
        F.conv2d(image(x), filter),
        F.conv3d(volume, filter[None]),
    ],
    "complex": lambda x: [
        F.prod(z := signals.spectra(x), 1),
        F.sum(z, 1),
        F.cumprod(z, 1),
        F.cumprod(z, 1, reverse=True),
    ],
    "signals": lambda x, window: [
        F.stft(x.T, 6, 2, window=window),
        *(F.istft(signals.spectra(x), 6, 2, window=window, length=n) for n in (None, 20)),
    ],
    "attention": lambda x, y, mask: [
        attention(x, y, mask=mask, is_causal=is_causal) for is_causal in (False, True)
    ],
    "cross_entropy": lambda x, ids, weights, row: [
        F.cross_entropy(scores, labels, weight=weight, label_smoothing=smoothing)
        for scores, labels, weight in [(x, abs(ids) % 4, row), (x.T, abs(ids[:, :4]), weights)]
        for smoothing in (0.0, 0.25)
    ],
    "norms": lambda x, row, weights: [
        F.batch_norm(x, weight=row, bias=row),
        F.group_norm(x.T, row, row, 2, 1e-3),
        F.layer_norm(x.T, weights, weights, 1e-3),
        F.rms_norm(x.T, weights, 1e-3),
    ],
    "scattered": lambda x, ids, matrix, row: [
        *(
            scatter(row, x[0, :, 0], ids[0] % 4)
            for scatter in (F.scatter_add, F.scatter_mul, F.scatter_max, F.scatter_min)
        ),
        F.index_add(matrix, x[0], ids[0] % 4),
        F.bincount(abs(ids), x[..., 0], length=6),
    ],
}
CASES = {
    **{name: (case, INPUTS) for name, case in (every_op.CASES | reordering.CASES).items()},
    **{
        f"signal {name}": (case, {"x": (signals.X, ["b", "n", 4])})
        for name, case in signals.CASES.items()
    },
    **{f"weighted {name}": (case, INPUTS) for name, case in WEIGHTED.items()},
}
del CASES["looped"]  # it would never end

# XLA multiplies a filter by the zeros around an image for some sizes and not for others, so the
# unpadded op is no reference for a bad tap. Convolutions with no border are among the cases, and
# transposed ones are compared with NumPy.
BORDERED = {"conv1d", "conv2d", "conv3d", "conv1d_transpose", "conv2d_transpose"}


def spoiled(operands, spared=()):
    """Yields the operands with one bad float, at each corner and in the middle of each in turn."""
    for which, x in enumerate(operands):
        if which in spared or not jnp.issubdtype(x.dtype, jnp.inexact):
            continue
        places = {
            *itertools.product(*({0, n - 1} for n in x.shape)),
            tuple(n // 2 for n in x.shape),
        }
        for place, bad in itertools.product(sorted(places), (np.inf, -np.inf, np.nan)):
            changed = x.copy()
            changed[place] = bad
            note = f"with {bad} at {place} of operand {which}"
            yield note, [*operands[:which], changed, *operands[which + 1 :]]


def sweep(graph, function, operands, spared=()):
    """Only the data changes, so each of the two sides is compiled once."""
    model, _ = in_a_bucket(graph, operands)
    for note, arrays in spoiled(operands, spared):
        try:
            try:
                want = as_list(function(*map(Tensor, arrays)))
            except MaxjaxError as refusal:
                with pytest.raises(type(refusal)):
                    model(*arrays)
            else:
                assert_same_results(model(*arrays), want)
        except BaseException as error:
            error.add_note(note)
            raise


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(every_op.SAMPLES.keys() - {"while_loop"}))
def test_every_op(name):
    function, *operands = every_op.SAMPLES[name]
    operands = [x if x is KEY else np.asarray(x) for x in operands]
    sweep(with_names(function, operands), function, operands, [1] if name in BORDERED else [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_every_case(name):
    function, inputs = CASES[name]
    graph, operands = on_inputs(function, inputs)
    sweep(graph, function, operands)


def spread(x, filter, stride, dilation, padding, output_paddings):
    """`conv2d_transpose` as a sum over the pixels and the taps."""
    sizes = (np.array(x.shape[1:3]) - 1) * stride + (np.array(filter.shape[:2]) - 1) * dilation + 1
    total = np.zeros((len(x), *(sizes + output_paddings), filter.shape[2]), x.dtype)
    with np.errstate(invalid="ignore"):
        for h, w, r, s in np.ndindex(*x.shape[1:3], *filter.shape[:2]):
            terms = x[:, h, w, None] * filter[r, s]
            total[:, h * stride + r * dilation, w * stride + s * dilation] += terms.sum(-1)
    height, width = np.array(total.shape[1:3]) - padding
    return total[:, padding:height, padding:width]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [(1, 1, 0, 0), (2, 1, 0, 0), (2, 1, 1, 1), (2, 2, 1, 0), (3, 1, 0, 2), (5, 1, 0, 4)]
)
def test_transposed_convolutions(options):
    def function(volume, filter):
        return F.conv2d_transpose(volume[0], filter, *options)

    graph, operands = on_inputs(function, INPUTS)
    model, _ = in_a_bucket(graph, operands)
    for note, (volume, filter) in spoiled(operands):
        assert_same(model(volume, filter)[0], spread(volume[0], filter, *options), where=note)


def run_padded(function, *inputs):
    """Takes pairs of an array and its shape with names, and returns the one result."""
    types = [TensorType(x.dtype, shape) for x, shape in inputs]
    graph = Graph("g", lambda *xs: function(*map(Tensor, xs)), types)
    operands = [x for x, _ in inputs]
    model, names = in_a_bucket(graph, operands)
    (result,) = model(*operands)
    assert all(f"{name} <= " in model.explain() for name in names)
    return np.ravel(result).tolist()


def ones(*shape):
    return np.ones(shape, np.float32)


def test_an_einsum_of_three_keeps_an_infinity():
    row = np.float32([1] * 19 + [np.inf])
    inputs = (ones(5, 20), ["n", 20]), (row, [20]), (ones(5), ["n"])
    assert run_padded(lambda *xs: F.einsum("ij,j,i->", *xs), *inputs) == [np.inf]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "complex64", "int8"])
def test_einsum_and_transposed_convolution_take_other_dtypes(dtype):
    def forward(x, taps):
        spread = F.conv1d_transpose(x, taps)
        return F.einsum("bnc,kcc,bnc->", spread, taps, spread)

    inputs = (np.ones((1, 3, 1), dtype), [1, "n", 1]), (np.ones((2, 1, 1), dtype), [2, 1, 1])
    assert run_padded(forward, *inputs) == [2 * (1 + 4 + 4 + 1)]


def test_an_infinite_tap_stays_out_of_the_end_of_a_transposed_convolution():
    taps = np.float32([np.inf, 2, 3]).reshape(3, 1, 1)
    got = run_padded(lambda x: F.conv1d_transpose(x, taps), (ones(1, 3, 1), [1, "n", 1]))
    assert got == [np.inf, np.inf, np.inf, 2 + 3, 3]


def test_a_complex_product_keeps_an_infinity():
    factors = np.complex64([1 + 1j, complex(np.inf, 1)])
    assert run_padded(F.prod, (factors, ["n"])) == [complex(np.inf, np.inf)]


def test_a_query_whose_scores_are_all_minus_infinity_reads_no_hidden_value():
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    query, value = np.float32([[-np.inf, 0], [2, 4]]).reshape(2, 1, 2, 1, 1)
    operands = query, ones(1, 2, 1, 1), value
    np.testing.assert_equal(np.ravel(attend(*operands)), [np.nan, 3])
    padded = run_padded(attend, *((x, [1, "n", 1, 1]) for x in operands))
    np.testing.assert_equal(padded, [np.nan, 3])
