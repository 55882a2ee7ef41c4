"""`cross_entropy`, `batch_norm` and `dropout`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor, random
from maxjax import functional as F
from maxjax.errors import UsageError
from tests.support import Case, assert_all_match, assert_refuses, assert_same

pytestmark = pytest.mark.bulk

_rng = np.random.default_rng(0)
X = _rng.normal(1, 2, (3, 5, 4)).astype(np.float32)
LABELS = np.array([[0, 3, -100, 1, 2], [1, 1, 2, -100, 0], [3, 3, 0, 2, 1]])
MEAN, VAR, WEIGHT, BIAS = _rng.uniform(0.5, 2, (4, 4)).astype(np.float32)
KEY = np.array([7, 11], np.uint32)


def trained(x, mean, var, *parameters, **options):
    mean, var = Tensor(mean), Tensor(var)
    y = F.batch_norm(x, mean, var, *parameters, training=True, **options)
    return [y, *(v if isinstance(y, Tensor) else v.__jax_array__() for v in (mean, var))]


@pytest.mark.torch
def test_cross_entropy_and_its_gradient_match_torch():
    import torch

    cases = []
    for options in [
        {},
        {"reduction": "none", "label_smoothing": 0.2},
        {"reduction": "sum", "weight": WEIGHT},
        {"label_smoothing": 0.3, "weight": WEIGHT},
    ]:
        x = torch.tensor(X, requires_grad=True)
        theirs = {k: torch.tensor(v) if k == "weight" else v for k, v in options.items()}
        want = torch.nn.functional.cross_entropy(x.movedim(-1, 1), torch.tensor(LABELS), **theirs)
        want.sum().backward()
        loss = functools.partial(F.cross_entropy, **options)
        cases.append(Case(loss, [X, LABELS], want.detach().numpy()))
        assert_same(jax.grad(lambda x, f=loss: f(x, LABELS).sum())(X), x.grad.numpy())
    assert_all_match(cases)


def test_cross_entropy_at_its_edges():
    even, log4 = np.zeros((4, 2)), np.log(4)
    half = even.T.astype(jnp.bfloat16)
    summed = functools.partial(F.cross_entropy, reduction="sum")
    assert_all_match(
        [
            Case(functools.partial(F.cross_entropy, axis=0), [even, np.uint8([0, 3])], log4),
            Case(F.cross_entropy, [half, [0, 1]], np.array(log4, half.dtype)),
            Case(F.cross_entropy, [np.float32([0, -np.inf]), 0], np.float32(0)),
            Case(F.cross_entropy, [X[0, :1], [-100]], np.float32("nan")),
            Case(summed, [X[:0], LABELS[:0]], np.float32(0)),
        ]
    )
    poisoned = jnp.array([[0, 0], [np.nan, np.inf]])
    gradient = jax.grad(F.cross_entropy)(poisoned, jnp.array([0, -100]))
    assert gradient.tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_that_is_no_class(label):
    operands, modes = [X[0, :1], np.array([label])], ("tensor", "graph")
    assert_refuses(F.cross_entropy, operands, IndexError, f"holds {label}, .* 4 classes", modes)
    assert np.isnan(jax.jit(F.cross_entropy)(*operands))


@pytest.mark.torch
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_gradients_match_torch(training):
    import torch

    x, weight, bias = (torch.tensor(v, requires_grad=True) for v in (X, WEIGHT, BIAS))
    mean, var = torch.tensor(MEAN), torch.tensor(VAR)
    y = torch.nn.functional.batch_norm(x.movedim(-1, 1), mean, var, weight, bias, training, 0.3)
    y.sin().sum().backward()
    y = y.detach().numpy()
    call = functools.partial(trained if training else F.batch_norm, momentum=0.3)
    moved, vectors = [mean.numpy(), var.numpy()] * training, [MEAN, VAR, WEIGHT, BIAS]
    assert_all_match(
        [
            Case(call, [X, *vectors], [y.swapaxes(1, 2), *moved]),
            Case(functools.partial(call, axis=1), [X.swapaxes(1, 2), *vectors], [y, *moved]),
        ]
    )

    def loss(*operands):
        return jnp.sin(call(*operands)[0] if training else call(*operands)).sum()

    wanted = [x.grad, 0 * MEAN, 0 * VAR, weight.grad, bias.grad]
    for got, want in zip(jax.grad(loss, range(5))(X, *vectors), wanted, strict=True):
        assert_same(got, want, atol=1e-5)


def test_batch_norm_at_its_edges():
    half = X.astype(jnp.bfloat16)
    assert_all_match(
        [
            Case(trained, [X[:0], MEAN, VAR], [X[:0], MEAN, VAR]),
            Case(F.batch_norm, [np.full_like(X, 1e4 / 3)], 0 * X, atol=0),
            Case(F.batch_norm, [half, MEAN, VAR], ((X - MEAN) / VAR**0.5).astype(half.dtype)),
        ]
    )


def test_dropout_and_its_gradient():
    is_kept = np.asarray(jax.random.uniform(KEY, X.shape)) >= 0.25

    def case(x, want, *options):
        return Case(lambda x, key: F.dropout(x, *options, key=key), [x, KEY], want)

    dtypes = np.float32, np.float64, jnp.bfloat16
    cases = [case(x, (x * is_kept / 0.75).astype(x.dtype), 0.25) for x in map(X.astype, dtypes)]
    edges = [case(X, X, 0), case(X, X, 0.5, False), case(X * np.inf, 0 * X, 1), case(X[:0], X[:0])]
    assert_all_match(cases + edges)
    gradient = jax.grad(lambda x: F.dropout(x, 0.25, key=KEY).sum())(X)
    assert_same(gradient, np.float32(is_kept / 0.75))


def test_using_key_numbers_the_draws_and_leaves_the_global_state():
    def draws(x, key):
        with random.using_key(key):
            return [F.uniform_like(x), F.uniform_like(x)]

    state = random.seed().item()
    want = [jax.random.uniform(jax.random.fold_in(KEY, n), X.shape) for n in range(2)]
    assert_all_match([Case(draws, [X, KEY], want, modes=("tensor", "lazy", "jit32", "jit64"))])
    assert random.seed().item() == state
    assert_all_match([Case(draws, [X, KEY], want, modes=("graph",))])
    with random.using_key(KEY), pytest.raises(UsageError, match="opened outside"):
        jax.lax.map(F.dropout, X)


@pytest.mark.parametrize(
    ("call", "operands", "message"),
    [
        (F.cross_entropy, [X, LABELS.T], r"labels must have .*\[3, 5\]"),
        (F.cross_entropy, [X, X[..., 0]], "labels must hold integers"),
        (functools.partial(F.cross_entropy, reduction="max"), [X, LABELS], "reduction must"),
        (functools.partial(F.cross_entropy, label_smoothing=2), [X, LABELS], "from 0 to 1"),
        (F.batch_norm, [X, MEAN], "pass both"),
        (F.batch_norm, [X, MEAN[:3], VAR], r"running_mean must have shape \[4\]"),
        (trained, [X[0, :1], MEAN, VAR], "more than one value"),
        (lambda x: F.batch_norm(x, MEAN, VAR, training=True), [X], "cannot be stored into"),
        (lambda x: F.dropout(x, 1.5), [X], "p must be from 0 to 1"),
    ],
)
def test_refusals(call, operands, message):
    assert_refuses(call, operands, ValueError, message, ("tensor", "graph"))
