"""The collectives with `axis_name`, inside the user's `shard_map`, `pmap` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from maxjax import MaxjaxError, Tensor
from maxjax import functional as F
from tests.collectives.ranks import cpus, draws

pytestmark = pytest.mark.bulk

(VALUES,) = draws((4, 2, 8))


def shard_map(function, out_specs=P("d")):  # noqa: B008
    mesh = Mesh(np.array(cpus(range(4))), ("d",))
    return jax.shard_map(
        lambda x: jax.tree.map(lambda y: y[None], function(x[0])),
        mesh=mesh,
        in_specs=P("d"),
        out_specs=out_specs,
    )


MAPS = {
    "shard_map": lambda f: jax.jit(shard_map(f)),
    "eager shard_map": shard_map,
    "pmap": lambda f: jax.pmap(f, "d", devices=cpus(range(4))),
    "vmap": lambda f: jax.vmap(f, axis_name="d"),
}


def all_four(x):
    return [
        *F.allreduce_sum([x], axis_name="d"),
        *F.allgather([x], axis=1, axis_name="d"),
        *F.reduce_scatter([x], axis_name="d"),
        *F.distributed_broadcast([x], axis_name="d", root=2),
    ]


@pytest.mark.parametrize("name", MAPS)
def test_each_takes_and_returns_a_list_of_one(name):
    total, whole, part, copy = MAPS[name](all_four)(jnp.asarray(VALUES))
    np.testing.assert_array_equal(total, [VALUES.sum(0)] * 4)
    np.testing.assert_array_equal(whole, [np.concatenate(VALUES, 1)] * 4)
    np.testing.assert_array_equal(part, np.split(VALUES.sum(0), 4, -1))
    np.testing.assert_array_equal(copy, [VALUES[2]] * 4)


@pytest.mark.parametrize("name", ["shard_map", "pmap"])
def test_they_lower_to_collectives(name):
    text = MAPS[name](all_four).lower(VALUES).compile().as_text()
    assert all(f" {op}(" in text for op in ("all-reduce", "all-gather", "reduce-scatter"))


def test_gradients():
    def loss(values):
        return sum(y.sum() for y in shard_map(all_four)(values))

    want = np.full(VALUES.shape, 4 + 4 + 1)
    want[2] += 4
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(VALUES), want)


def test_a_tensor_gives_a_tensor_that_is_known_to_be_replicated():
    def total(x):
        (result,) = F.allreduce_sum([Tensor(x)], axis_name="d")
        assert isinstance(result, Tensor)
        return jnp.asarray(result)

    np.testing.assert_array_equal(jax.jit(shard_map(total, P()))(VALUES), [VALUES.sum(0)])


def test_one_axis_of_a_mesh_or_several():
    def sums(x):
        return [F.allreduce_sum([x], axis_name=name)[0] for name in ("b", ("a", "b"))]

    mesh, spec = Mesh(np.reshape(cpus(range(8)), (2, 4)), ("a", "b")), P("a", "b")
    mapped = jax.jit(jax.shard_map(sums, mesh=mesh, in_specs=spec, out_specs=spec))
    rows, everything = mapped(np.arange(8).reshape(2, 4))
    assert rows.tolist() == [[6] * 4, [22] * 4]
    assert everything.tolist() == [[28] * 4] * 2


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda x: F.allreduce_sum([x], axis_name="e"), "'e' names no mapped axis"),
        (lambda x: F.allreduce_sum([x, x], axis_name="d"), "list of one tensor, got 2"),
        (lambda x: F.allreduce_sum([x]), "axis_name is needed"),
        (lambda x: F.allgather([x]), "axis_name is needed"),
        (lambda x: F.reduce_scatter([x], axis=0, axis_name="d"), "2, which does not divide"),
        (lambda x: F.distributed_broadcast(x, axis_name="d", root=4), r"root 4 .* \[0, 3\]"),
    ],
)
@pytest.mark.parametrize("name", ["shard_map", "pmap"])
def test_mistakes_are_refused(name, call, match):
    with pytest.raises(MaxjaxError, match=match):
        MAPS[name](call)(VALUES)
