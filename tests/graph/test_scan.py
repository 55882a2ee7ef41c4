import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F
from tests.support import MODES, assert_matches, assert_refuses, assert_same, counting_compiles

pytestmark = pytest.mark.bulk

XS = np.float32([[1, 2], [3, 4], [5, 6]])
ALL_MODES = (*MODES, "jax32")


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_of_pytrees(reverse):
    def call(xs, scale):
        def body(carry, x):
            total = F.add(carry["total"], F.mul(x[0], scale))
            return {"total": total, "steps": F.add(carry["steps"], 1)}, (total, None)

        start = {"total": F.zeros_like(scale), "steps": 0.0}
        carry, (running, nothing) = F.scan(body, start, [xs], reverse=reverse)
        assert nothing is None
        return carry["total"], F.cast(carry["steps"], "float32"), running

    order = slice(None, None, -1 if reverse else 1)
    want = [XS.sum(0) * XS[0], np.float32(3), np.cumsum(XS[order] * XS[0], 0)[order]]
    assert_matches(call, [XS, XS[0]], want, ALL_MODES)


def test_a_number_in_the_carry_takes_the_dtype_that_the_body_gives_it():
    assert_matches(
        lambda xs: F.scan(lambda c, x: (F.add(c, x), None), 0, xs)[0],
        [XS[:, 0]],
        np.float32(9),
        ALL_MODES,
    )


def test_no_xs_and_no_steps():
    def call(x, empty):
        return *F.scan(lambda c, _: (F.mul(c, 2), c), x, length=3), *F.scan(
            lambda c, y: (y, y), x, empty
        )

    want = [XS[0] * 8, XS[0] * np.float32([[1], [2], [4]]), XS[0], XS[:0]]
    assert_matches(call, [XS[0], XS[:0]], want, ALL_MODES)


class Stack(nn.Module):
    def __init__(self, weights):
        layers = [nn.Linear(2, 2, bias=False) for _ in weights]
        for layer, weight in zip(layers, weights, strict=True):
            layer.load_state_dict({"weight": weight})
        self.layers = jax.tree.map(lambda *xs: jnp.stack(xs), *layers)

    def forward(self, x):
        return F.scan(lambda x, layer: (layer(x), None), x, self.layers)[0]


def test_stacked_layers_run_compile_and_have_gradients():
    weights = np.arange(12, dtype=np.float32).reshape(3, 2, 2) / 4
    model, want = Stack(weights), XS @ weights[0].T @ weights[1].T @ weights[2].T
    compiled = model.compile(TensorType("float32", ["batch", 2]))
    for got in (model(Tensor(XS)), model(jnp.asarray(XS)), jax.jit(model)(XS), compiled(XS)):
        assert_same(got, want)
    slopes = jax.grad(lambda model: model(jnp.asarray(XS)).sum())(model).layers.weight
    assert_same(slopes[2], np.ones((2, 3), np.float32) @ XS @ weights[0].T @ weights[1].T)


def test_keys_and_jax_code_under_a_transform():
    keys = jax.random.split(jax.random.key(0), 3)

    def body(x, key):
        return jax.checkpoint(lambda x: x * 2)(x), F.uniform([], key=key)

    want = jnp.stack([jax.random.uniform(key) for key in keys])
    last, drawn = jax.jit(lambda x: F.scan(body, x, keys))(Tensor([1]))
    assert isinstance(last, Tensor) and last.item() == 8
    assert_same(drawn, want)
    with F.lazy():
        _, drawn = F.scan(lambda c, key: (c, F.uniform([], key=key)), None, keys)
    assert_same(drawn, want)


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_in_the_padding_neither_store_nor_check(reverse):
    def call(count, table, ids):
        def body(total, index):
            count[...] = count + 1
            total = total + F.gather(table, index - 1, 0) + table[0]
            return total, total

        return F.scan(body, F.zeros([]), ids, reverse=reverse)

    types = BufferType("int64", []), TensorType("float32", ["m"]), TensorType("int64", ["n"])
    model = maxjax.compile(call, *types, buckets={"n": [8], "m": [8]})
    count, table = Tensor(np.array(0)), np.float32([1, 20, 300])
    total, running = model(count, table, np.array([1, 3, 2]))
    assert (count.item(), total.item()) == (3, 324)
    assert running.tolist() == ([324, 322, 21] if reverse else [2, 303, 324])
    with pytest.raises(IndexError, match="holds 3, out of range for axis 0 of size 3"):
        model(count, table, np.array([1, 4, 2]))
    assert "n <= 8" in model.explain()


@pytest.mark.parametrize("wrap", [Tensor, jax.device_put])
def test_an_eager_scan_compiles_once(wrap):
    for xs in (XS, XS + 1):
        operands = wrap(xs[0]), wrap(xs)
        with counting_compiles() as compiles:
            total, _ = F.scan(lambda c, x: (F.add(c, x), None), *operands)
        assert_same(total, xs[0] + xs.sum(0))
    assert compiles == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xs: F.scan(lambda c, x: c, xs[0], xs), r"must return a pair \(carry, y\)"),
        (lambda xs: F.scan(lambda c, x: ([c], x), xs[0], xs), "a carry of the form"),
        (lambda xs: F.scan(lambda c, x: (c[:1], x), xs[0], xs), r"float32\[2\], got float32\[1\]"),
        (lambda xs: F.scan(lambda c, x: (c, x), xs, [xs, xs[0]]), r"must be equal, got \[3, 2\]"),
        (lambda xs: F.scan(lambda c, x: (c, x), xs), "length must give"),
        (lambda xs: F.scan(lambda c, x: (c, x), xs, xs[0, 0]), "one has rank 0"),
    ],
)
def test_mistakes(call, message):
    assert_refuses(call, [XS], MaxjaxError, f"scan: .*{message}")


def test_one_number_in_the_carry_may_change_the_dtype_of_another():
    xs = jnp.array([1.0, 2.0])
    (total, totals), _ = F.scan(lambda c, x: ((c[0] + x, c[1] + c[0]), None), (0, 0), xs)
    assert (total.item(), totals.item()) == (3, 1)


def test_a_fraction_in_the_carry_is_not_made_an_integer():
    with pytest.raises(TypeError, match="carry"):
        F.scan(lambda c, x: (x, c * 1.0), 0.5, jnp.array([1, 2]))
