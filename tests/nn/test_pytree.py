import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from maxjax import Tensor, nn, random
from maxjax import functional as F

pytestmark = pytest.mark.bulk


@dataclasses.dataclass
class Config:
    sizes: list


class Holder(nn.Module):
    def __init__(self, extra):
        self.linear = nn.Linear(2, 1, bias=False)
        self.extra = extra

    def forward(self, x):
        return self.linear(x)


def test_the_leaves_are_the_parameters():
    model = nn.Sequential(Holder([1, Tensor(1)]), F.relu, nn.LayerNorm(1))
    leaves = jax.tree.leaves_with_path(model)
    assert [path[0].name for path, _ in leaves] == ["0.linear.weight", "2.weight", "2.bias"]
    for (_, leaf), (_, parameter) in zip(leaves, model.parameters, strict=True):
        assert isinstance(leaf, jax.Array)
        assert leaf.tolist() == parameter.tolist()


@pytest.mark.parametrize("leaf", [None, "text", 3, int])
def test_unflattening_takes_any_leaf_and_skips_init(leaf):
    form = jax.tree.structure(Holder({"a": (1, {2})}))
    state = random.seed().item()
    rebuilt = form.unflatten([leaf])
    assert (rebuilt.extra, rebuilt.linear.bias) == ({"a": (1, {2})}, 0)
    assert jax.tree.leaves(rebuilt) == jax.tree.leaves(leaf)
    assert random.seed().item() == state
    assert repr(rebuilt) == f"Holder(linear=Linear(weight=Tensor({leaf!r})))"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [1, n],
        lambda n: {"a": [n]},
        lambda n: [1, 1.0, True][n],
        lambda n: np.array([1, n]),
        lambda n: jnp.array([1, n]),
        lambda n: Config([n]),
        lambda n: functools.partial(F.softmax, axis=n),
    ],
)
def test_other_attributes_are_compared_by_value(make):
    first, same, other = (jax.tree.structure(Holder(make(n))) for n in (0, 0, 1))
    assert first == same != other
    assert hash(first) == hash(same)


def test_jit_retraces_only_when_an_attribute_changes():
    traces = []

    @jax.jit
    def apply(model, x):
        traces.append(list(model.extra))
        return model, model(x) * sum(model.extra)

    model, x = Holder([1, 2]), jnp.ones(2)
    apply(apply(model, x)[0], x)
    model.extra.append(3)
    np.testing.assert_allclose(apply(model, x)[1], 6 * model(x), rtol=1e-6)
    assert apply(Holder([1, 2]), x)[0].extra == [1, 2]
    assert traces == [[1, 2], [1, 2, 3]]


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 1, bias=False), lambda: Holder([1, 2])])
def test_optax_fits_a_model_with_one_trace(make):
    x = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
    optimizer, traces = optax.adam(0.1), []

    @jax.jit
    def step(model, state):
        traces.append(None)
        gradients = jax.grad(lambda m: jnp.mean((m(x)[:, 0] - x @ np.array([2, -1])) ** 2))(model)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state

    model = make()
    state = optimizer.init(model)
    for _ in range(300):
        model, state = step(model, state)
    np.testing.assert_allclose(jax.tree.leaves(model), [[[2, -1]]], atol=1e-3)
    assert len(traces) == 1


class Aliased(nn.Module):
    """Reaches one number by four routes, and returns its fourth power."""

    def __init__(self):
        with F.lazy():
            self.first, self.second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.first.weight = self.second.weight = Tensor([[2]])
        self.plain_list = [self.first]
        self.method = self.second.forward

    def forward(self, x):
        return self.method(self.plain_list[0](self.second(self.first(x))))


def test_a_shared_parameter_is_one_leaf_with_the_whole_gradient():
    gradients = jax.grad(lambda model: model(jnp.ones(1))[0])(Aliased())
    assert [leaf.item() for leaf in jax.tree.leaves(gradients)] == [4 * 2**3]
    assert gradients.first.weight is gradients.second.weight


def test_vmap_runs_an_ensemble():
    models, x = [Holder(0) for _ in range(3)], jnp.ones(2)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    want = [model.linear.weight.to_numpy().sum(1) for model in models]
    np.testing.assert_allclose(jax.vmap(lambda model: model(x))(stacked), want, atol=1e-6)


def test_a_key_passes_through_a_module():
    class Noise(nn.Module):
        def forward(self, x, key):
            return x + random.uniform_like(x, key=key)

    key, x = jax.random.key(0), jnp.zeros(3)
    np.testing.assert_allclose(Noise()(x, key), jax.random.uniform(key, [3]))


@nn.module_dataclass
class Given(nn.Module):
    scale: Tensor

    def __post_init__(self):
        self.inner = nn.Linear(4, 2)
        self.shift = F.zeros([2]).cast("float16")


def build(key):
    with random.using_key(key):
        return Given(random.normal([3]))


def test_a_module_built_under_a_transform_has_its_parameters():
    keys, shapes = jax.random.split(jax.random.key(0), 5), [(3,), (2,), (2, 4), (2,)]
    want = build(keys[0]).state_dict()
    assert list(want) == ["scale", "shift", "inner.weight", "inner.bias"]
    for name, x in jax.jit(build)(keys[0]).state_dict().items():
        np.testing.assert_allclose(x, want.pop(name), rtol=1e-6)
    assert not want
    assert [x.shape for x in jax.tree.leaves(jax.eval_shape(build, keys[0]))] == shapes
    assert [x.shape for x in jax.tree.leaves(jax.vmap(build)(keys))] == [(5, *x) for x in shapes]


def test_a_later_store_does_not_reach_the_state_of_a_lazy_module():
    with F.lazy():
        layer = nn.RMSNorm(2)
    state = layer.state_dict()
    assert not state["weight"].real
    layer.weight[...] = 5
    assert state["weight"].tolist() == [1, 1]
