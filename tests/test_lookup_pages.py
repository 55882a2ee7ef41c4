"""Runs every row of the pages in docs/libraries, against what that library's operation means.

A meaning is a NumPy, SciPy or PyTorch function whose parameters name the page's operands. A
parameter with a default replaces that operand. A row with several calls has a list of meanings.
"""

import inspect
import operator
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from maxjax import Tensor
from tests.support import as_list, assert_same

pytestmark = pytest.mark.bulk

PAGES = Path(__file__).parents[1] / "docs" / "libraries"
COUNTS = {"tensorflow-scala": 111, "dl4s": 22, "maidenx": 95}

NOT_FINITE = np.float32([1, np.inf, -np.inf, np.nan])
DIVIDENDS, DIVISORS = np.float32([1, -7]), np.float32([0.1, 2])
LOWEST = np.finfo(np.float32).min


def of_x(**functions):
    return {name: lambda x, *, f=f: f(x) for name, f in functions.items()}


def of_x_y(**functions):
    return {name: lambda x, y, *, f=f: f(x, y) for name, f in functions.items()}


def in_numpy(names):
    return {name: getattr(np, name) for name in names.split()}


def in_torch(name, *args, **kwargs):
    import torch

    args = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    return operator.attrgetter(name)(torch)(*args, **kwargs).numpy()


def by_segment(reduce, data, ids, count=None, empty=0):
    groups = [data[ids == k] for k in range(count or ids.max() + 1)]
    return np.float32([reduce(g, 0) if len(g) else np.full(g.shape[1:], empty) for g in groups])


def sparse_segment(reduce):
    def meaning(data, indices, ids, num_segments):
        return by_segment(reduce, data[indices], ids, num_segments)

    return meaning


def reduction(function):
    return lambda x, axes, keep_dims: function(x, axis=axes, keepdims=keep_dims)


def scan(function, identity):
    def meaning(x, axis, exclusive, reverse):
        assert (axis, exclusive, reverse) == (0, True, False)
        return np.float32([function(x[:k], 0, initial=identity) for k in range(len(x))])

    return meaning


def with_diagonal(x, a):
    np.fill_diagonal(x, a)
    return x


TENSORFLOW = {
    **of_x(**in_numpy("abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor log")),
    **of_x(**in_numpy("log1p reciprocal sign sin sinh sqrt square tan tanh")),
    **of_x(negate=np.negative, round=np.rint, roundInt=np.rint, rsqrt=lambda x: 1 / np.sqrt(x)),
    **of_x(erf=special.erf, erfc=special.erfc, digamma=special.psi, logGamma=special.gammaln),
    **of_x(sigmoid=special.expit, logSigmoid=special.log_expit),
    "isFinite": lambda x=NOT_FINITE: np.isfinite(x),
    "isInf": lambda x=NOT_FINITE: np.isinf(x),
    "isNaN": lambda x=NOT_FINITE: np.isnan(x),
    "conjugate": lambda x, y: x - 1j * y,
    "logicalNot": lambda p: ~p,
    **of_x_y(**in_numpy("add subtract multiply maximum minimum pow atan2 equal greater less")),
    **of_x_y(notEqual=np.not_equal, greaterEqual=np.greater_equal, lessEqual=np.less_equal),
    **of_x_y(realDivide=np.divide, cross=np.cross),
    "addN": lambda x, y: 2 * x + y,
    "scalarMul": lambda x: 2 * x,
    "squaredDifference": lambda z, y: (z - y).conj() * (z - y),
    "divide": [lambda x, y: x / y, lambda i, j: np.int32(i / j)],
    "floorDivide": [lambda x=DIVIDENDS, y=DIVISORS: np.floor(x / y), lambda i, j: i // j],
    "truncateDivide": lambda i, j: np.int32(i / j),
    "mod": lambda i, j: np.fmod(i, j),
    "truncateMod": lambda i, j: np.fmod(i, j),
    "floorMod": lambda i, j: i % j,
    "complex64": lambda x, y: np.complex64(x + 1j * y),
    "complex128": lambda x, y: np.complex128(x + 1j * y),
    "logicalAnd": lambda p, q: p & q,
    "logicalOr": lambda p, q: p | q,
    "logicalXOr": lambda p, q: p ^ q,
    "approximatelyEqual": lambda x, y: abs(x - y) <= 1,
    "select": [
        lambda p, x, y: np.where(p, x, y),
        lambda a, b, x, y: np.stack([x[k] if a[k] > b[k] else y[k] for k in range(2)]),
    ],
    "igamma": lambda a, b: special.gammainc(a, b),
    "igammac": lambda a, b: special.gammaincc(a, b),
    "zeta": lambda a, b: special.zeta(a, b),
    "polygamma": lambda a: np.float32(special.polygamma(2, a)),
    "incompleteBeta": lambda a, b, fraction: special.betainc(a, b, fraction),
    **{name: reduction(f) for name, f in in_numpy("max min prod sum mean").items()},
    "countNonZero": reduction(np.count_nonzero),
    "logSumExp": reduction(special.logsumexp),
    "all": lambda p, axes, keep_dims: p.all(axes, keepdims=keep_dims),
    "any": lambda p, axes, keep_dims: p.any(axes, keepdims=keep_dims),
    "zerosFraction": lambda x: np.float32((x == 0).mean()),
    "argmax": lambda x, axis: x.argmax(axis),
    "argmin": lambda x, axis: x.argmin(axis),
    "cumsum": scan(np.sum, 0),
    "cumprod": scan(np.prod, 1),
    "segmentSum": lambda data, ids: by_segment(np.sum, data, ids),
    "segmentProd": lambda data, ids: by_segment(np.prod, data, ids, empty=1),
    "segmentMean": lambda data, ids: by_segment(np.mean, data, ids),
    "segmentMax": lambda data, ids: by_segment(np.max, data, ids),
    "segmentMin": lambda data, ids: by_segment(np.min, data, ids),
    "unsortedSegmentSum": lambda data, ids: by_segment(np.sum, data, ids, 4),
    "unsortedSegmentMax": lambda data, ids: by_segment(np.max, data, ids, 4, LOWEST),
    "sparseSegmentSum": sparse_segment(np.sum),
    "sparseSegmentMean": sparse_segment(np.mean),
    "sparseSegmentSumSqrtN": sparse_segment(lambda rows, axis: rows.sum(axis) / len(rows) ** 0.5),
    "binCount": [
        lambda ids: np.int32(np.bincount(ids)),
        lambda ids, x: np.float32(np.bincount(ids, x[1])),
    ],
    "bucketize": lambda x: np.int32(np.digitize(x, [0, 2.5])),
    "trace": lambda matrix: np.trace(matrix),
    "diag": lambda x: np.diag(x.ravel()).reshape(2, 3, 2, 3),
    "diagPart": lambda matrix: np.diag(matrix),
    "matrixDiag": lambda x: np.stack([np.diag(row) for row in x]),
    "matrixDiagPart": lambda x: np.diag(x),
    "matrixSetDiag": with_diagonal,
    "matrixBandPart": lambda matrix: np.triu(matrix, -1),
    "matmul": [lambda x, matrix: x @ matrix, lambda z, y: z.conj().T @ y],
    "tensorDot": [lambda x, y: (x * y).sum(), lambda x, y: x.T @ y],
    "range": lambda start, limit, delta: np.arange(start, limit, delta, np.int32),
    "linspace": lambda start, limit, count: np.linspace(start, limit, count, dtype=np.float32),
}

DL4S = {
    **of_x(**in_numpy("exp log sqrt tanh sin cos"), sigmoid=special.expit),
    "matMul": lambda x, vector: x @ vector,
    "stack": lambda x, y, axis: np.concatenate([x, y], axis),
    "sum": [lambda x, axes: x.sum(*axes), lambda x: x.sum()],
    "mean": [lambda x, axes: x.mean(*axes), lambda x: x.mean()],
    "variance": [lambda x, axes: x.var(*axes), lambda x: x.var()],
    "relu": lambda x: np.maximum(x, 0),
    "heaviside": lambda x: np.float32(x > 0),
    "leakyRelu": lambda x, leakage: np.maximum(x, leakage * x),
    "gelu": lambda x: x * special.expit(1.702 * x),
    "elu": lambda x, alpha: in_torch("nn.functional.elu", x, alpha),
    "swishActivated": lambda x, beta: x * special.expit(beta * x),
    "mishActivated": lambda x: in_torch("nn.functional.mish", x),
    "lishtActivated": lambda x: x * np.tanh(x),
    "softmax": lambda x, axis: special.softmax(x, axis),
    "logSoftmax": lambda x, axis: special.log_softmax(x, axis),
}

BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, **in_numpy("maximum minimum")},
}
REDUCTIONS = in_numpy("sum mean max min")
WIDTHS = [(1, 0), (2, 1)]

MAIDENX = {
    **of_x_y(**BINARY),
    **of_x_y(add_=np.add, sub_=np.subtract, mul_=np.multiply, div_=np.divide),
    **{f"{name}_scalar": lambda x, s, *, f=f: f(x, s) for name, f in BINARY.items()},
    "div": [lambda x, y: x / y, lambda i, j: np.float32(i / j)],
    "logical_and": lambda p, q: p & q,
    "logical_or": lambda p, q: p | q,
    "logical_xor": lambda p, q: p ^ q,
    "logical_not": [lambda p: ~p, lambda x: np.logical_not(x)],
    "matmul": lambda x, row: x @ row,
    **of_x(**in_numpy("abs sign square sqrt tanh sin cos tan log log10 log2 exp exp2")),
    **of_x(neg=np.negative, ln=np.log, recip=np.reciprocal),
    **of_x(exp10=special.exp10, sigmoid=special.expit),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: in_torch("nn.functional.gelu", x, approximate="tanh"),
    "pow": lambda x, s: x**s,
    "leaky_relu": lambda x, s: in_torch("nn.functional.leaky_relu", x, s),
    "elu": lambda x, s: in_torch("nn.functional.elu", x, s),
    **{name: lambda x, dim, *, f=f: f(x, dim) for name, f in REDUCTIONS.items()},
    **of_x(**{f"{name}_all": f for name, f in REDUCTIONS.items()}),
    "norm": lambda x, dim: np.linalg.norm(x, 3, dim),
    "norm_all": lambda x: np.linalg.norm(x.ravel(), 3),
    "var": lambda x, dim, unbiased: in_torch("var", x, dim, unbiased),
    "std": lambda x, dim, unbiased: in_torch("std", x, dim, unbiased),
    "var_all": lambda x, unbiased: in_torch("var", x, unbiased=unbiased),
    "std_all": lambda x, unbiased: in_torch("std", x, unbiased=unbiased),
    "sum_to_shape": lambda x: in_torch("Tensor.sum_to_size", x, 2, 1),
    "fold": lambda x, step: np.pad(x[0], (0, step)) + np.pad(x[1], (step, 0)),
    "view": lambda x: x.reshape(3, 2),
    "reshape": lambda x: x.reshape(3, 2),
    "squeeze": lambda column, dim: column.squeeze(dim),
    "squeeze_all": lambda column: column.squeeze(),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "transpose": lambda x, dim: x.swapaxes(0, dim),
    "slice": lambda x, dim: x.take([0, 2], dim),
    "unfold": lambda x, dim, size, step: in_torch("Tensor.unfold", x, dim, size, step),
    "broadcast": lambda row: np.stack([row, row]),
    "broadcast_like": lambda column: column.repeat(3, 1),
    "broadcast_left": lambda x: np.stack([x] * 4),
    "pad": lambda x, s: np.pad(x, WIDTHS, constant_values=s),
    "pad_with_constant": lambda x, s: np.pad(x, WIDTHS, constant_values=s),
    "pad_with_reflection": lambda x: np.pad(x, WIDTHS, "reflect"),
    "pad_with_replication": lambda x: np.pad(x, WIDTHS, "edge"),
    "index": lambda x, indices: x[indices],
    "index_select": lambda x, dim, indices: in_torch("index_select", x, dim, indices),
    "gather": lambda x, dim, index: in_torch("gather", x, dim, np.int64(index)),
    "index_add_": lambda x, dim, indices, y: in_torch("index_add", x, dim, indices, y),
    "scatter_add_": lambda x, dim, index, y: in_torch("scatter_add", x, dim, np.int64(index), y),
    "index_put_": [lambda x, row: np.stack([x[0], row]), lambda x, row: np.r_[row[:1], x[0, :2]]],
    "bincount": [
        lambda indices: np.int32(np.bincount(indices, minlength=3)),
        lambda indices, row: np.float32(np.bincount(indices, row, 3)),
    ],
}

MEANINGS = {"tensorflow-scala": TENSORFLOW, "dl4s": DL4S, "maidenx": MAIDENX}


def read(page):
    return (PAGES / f"{page}.md").read_text(encoding="utf-8")


def rows_of(page):
    """Returns each operation's name, with the calls that stand for it."""
    rows = re.findall(r"^\| `(?:\w+\.)?(\w+)\(.*?` \| (.+?) \|", read(page), re.MULTILINE)
    return [(name, re.findall(r"`(F\..+?)`", calls)) for name, calls in rows]


def operands_of(page):
    namespace = {}
    exec(re.search(r"```python\n(.+?)```", read(page), re.DOTALL)[1], namespace)
    return namespace


def expected(meaning, namespace):
    """Returns a meaning's value, after putting the operands that it replaces in `namespace`."""
    arguments = []
    for name, parameter in inspect.signature(meaning).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if parameter.default is not parameter.empty:
            namespace[name] = Tensor(parameter.default)
        value = namespace[name]
        arguments.append(np.array(value) if isinstance(value, Tensor) else value)
    with np.errstate(all="ignore"):
        return meaning(*arguments)


@pytest.mark.parametrize(("page", "count"), COUNTS.items())
def test_a_page_has_one_row_for_each_operation(page, count):
    names = [name for name, _ in rows_of(page)]
    assert sorted(names) == sorted(MEANINGS[page])
    assert len(names) == count
    assert f"each of the {count} " in read(page)


def row_case(page, name, calls):
    meanings = filter(inspect.isfunction, as_list(MEANINGS[page].get(name)))
    needs_torch = any("in_torch" in meaning.__code__.co_names for meaning in meanings)
    marks = [pytest.mark.torch] if needs_torch else []
    return pytest.param(page, name, calls, id=f"{page}-{name}", marks=marks)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("page", "name", "calls"),
    [row_case(page, *row) for page in COUNTS for row in rows_of(page)],
)
def test_a_row_computes_its_operation(page, name, calls):
    meanings = MEANINGS[page][name]
    for call, meaning in zip(calls, as_list(meanings), strict=True):
        namespace = operands_of(page)
        want = expected(meaning, namespace)
        got = eval(call, namespace)
        if store := re.match(r"F\.buffer_store\w*\((\w+)", call):
            got = namespace[store[1]]
        assert_same(got, want, where=call)
