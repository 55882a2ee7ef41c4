"""`allreduce`, `all_to_all` and `collective_permute`, in every form, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from maxjax import MaxjaxError, collectives
from tests.collectives.ranks import arrays_on, assert_gives, assert_on, cpus, draws, tensors_on
from tests.collectives.test_graphs import load, vectors
from tests.collectives.test_mapped import MAPS, VALUES, all_four, shard_map

pytestmark = pytest.mark.bulk


def reducing(op):
    return (
        functools.partial(collectives.allreduce, op=op),
        lambda xs, np=np: [getattr(np, op)(np.stack(xs), 0)] * len(xs),
    )


def exchanged(xs, np=np):
    parts = [np.split(x, len(xs), -1) for x in xs]
    return [np.concatenate(column, 0) for column in zip(*parts, strict=True)]


CASES = {
    **{op: reducing(op) for op in ("sum", "mean", "min", "max", "prod")},
    "all_to_all": (functools.partial(collectives.all_to_all, split_axis=-1), exchanged),
    "permute": (
        functools.partial(collectives.permute, pairs=np.array([(0, 2), (2, 1), (3, 3)])),
        lambda xs, np=np: [np.zeros_like(xs[0]), xs[2], xs[0], xs[3]],
    ),
}
each_case = pytest.mark.parametrize(("call", "reference"), CASES.values(), ids=CASES)
IDS = (5, 0, 2, 3)
WEIGHTS = 3 * VALUES[::-1] + 3  # so that three ranks that tie get whole shares


def all_kinds(x):
    return [call([x], axis_name="d")[0] for call, _ in CASES.values()]


def assert_all_kinds(results, values=VALUES):
    for result, (_, reference) in zip(results, CASES.values(), strict=True):
        np.testing.assert_array_equal(result, reference(list(values)))


def weighted(results):
    return sum((y.ravel() * w.ravel()).sum() for y, w in zip(results, WEIGHTS, strict=True))


def gradient(reference):
    return jax.grad(lambda xs: weighted(reference(list(xs), jnp)))(VALUES)


@each_case
def test_the_list_form(call, reference):
    assert_gives(call, list(VALUES), reference(list(VALUES)), IDS)


@pytest.mark.exhaustive
@each_case
def test_the_list_form_under_transforms(call, reference):
    results, pull_back = jax.vjp(call, arrays_on(VALUES, IDS))
    cotangents = [w.reshape(y.shape) for y, w in zip(results, WEIGHTS, strict=True)]
    assert_on(*pull_back(arrays_on(cotangents, IDS)), gradient(reference), IDS)
    jitted = jax.jit(jax.grad(lambda xs: weighted(call(list(xs)))))(VALUES)
    np.testing.assert_array_equal(jitted, gradient(reference))
    batches = arrays_on(VALUES[..., None], IDS)
    assert_on(jax.vmap(call, -1)(batches), [y[None] for y in reference(list(VALUES))], IDS)


@pytest.mark.parametrize("name", ["shard_map", "pmap", "vmap"])
def test_on_a_mapped_axis(name):
    assert_all_kinds(MAPS[name](all_kinds)(jnp.asarray(VALUES)))
    got = jax.grad(lambda x: sum(map(weighted, MAPS[name](all_kinds)(x))))
    want = sum(gradient(reference) for _, reference in CASES.values())
    np.testing.assert_allclose(jax.jit(got)(VALUES) if name != "pmap" else got(VALUES), want, 1e-6)


def test_every_reduction_is_known_to_be_replicated():
    results = jax.jit(shard_map(lambda x: all_kinds(x)[:5], P()))(VALUES)
    np.testing.assert_array_equal(results[4], [VALUES.prod(0)])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64", "complex64"])
def test_dtypes(dtype):
    values = [np.abs(x % 3).astype(dtype) for x in VALUES]
    for name in ["prod", "all_to_all", "permute", *["max"] * (dtype != "complex64")]:
        call, reference = CASES[name]
        assert_on(call(tensors_on(values, IDS)), np.array(reference(values)).astype(dtype), IDS)


def test_the_mean_of_integers_and_bools():
    values, mean = [np.int8([127, 1, -1]), np.int8([127, 2, -2])], CASES["mean"][0]
    assert_gives(mean, values, [np.int8([127, 1, -1])] * 2, (1, 2))
    assert_gives(mean, [x > 1 for x in values], [np.float32([1, 0.5, 0])] * 2, (1, 2))


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_wins_from_any_rank(op):
    values = np.float32([[np.nan, 1, -np.inf, -2], [1, -np.nan, 0, -3], [2, 2, np.inf, -1]])
    for result in collectives.allreduce(arrays_on(values), op):
        np.testing.assert_array_equal(result, getattr(np, op)(values, 0))


@each_case
def test_empty_tensors(call, reference):
    values = draws(*[(0, 4)] * 4)
    assert_on(call(arrays_on(values, IDS)), reference(values), IDS)


def test_a_named_size_is_checked_when_the_graph_runs():
    model, values = load(collectives.all_to_all, vectors("n", "n", "n")), draws(6, 6, 6)
    assert_on(model(*values), exchanged(values))
    with pytest.raises(ValueError, match="size 4, which does not divide among 3"):
        model(*draws(4, 4, 4))


def test_under_vmap_on_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((4,), ("m",), (AxisType.Explicit,), devices=cpus(range(4)))
    values = jax.device_put(VALUES, NamedSharding(mesh, P("m")))
    with jax.set_mesh(mesh):
        results = MAPS["vmap"](lambda x: (all_kinds(x), all_four(x)))(values)
        whole = MAPS["vmap"](lambda x: collectives.allgather([x], axis_name="d")[0])(values)
    np.testing.assert_array_equal(whole, [np.concatenate(VALUES)] * 4)
    assert_every_collective(*results)


def assert_every_collective(kinds, four):
    assert_all_kinds(kinds)
    total, whole, part, copy = four
    np.testing.assert_array_equal(total, [VALUES.sum(0)] * 4)
    np.testing.assert_array_equal(whole, [np.concatenate(VALUES, 1)] * 4)
    np.testing.assert_array_equal(part, np.split(VALUES.sum(0), 4, -1))
    np.testing.assert_array_equal(copy, [VALUES[2]] * 4)


@pytest.mark.parametrize("name", ["shard_map", "vmap"])
def test_symbolic_sizes(name):
    function = jax.jit(MAPS[name](lambda x: (all_kinds(x), all_four(x))))
    unsized = jax.ShapeDtypeStruct(export.symbolic_shape("4, n, 4*m"), np.float32)
    exported = export.export(function)(unsized)
    sizes = [str(y.shape) for y in exported.out_avals[-4:]]
    assert sizes == ["(4, n, 4*m)", "(4, n, 16*m)", "(4, n, m)", "(4, n, 4*m)"]
    if name == "shard_map":
        return  # JAX cannot call any shard_map that was exported with symbolic sizes
    assert_every_collective(*exported.call(VALUES))


def test_the_number_of_ranks_cannot_be_symbolic():
    unsized = jax.ShapeDtypeStruct(export.symbolic_shape("n, 4"), np.float32)
    with pytest.raises(MaxjaxError, match="need to know the number of ranks"):
        jax.eval_shape(MAPS["vmap"](all_kinds), unsized)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda xs: collectives.allreduce(xs, "avg"), "op must be one of 'sum', 'mean'"),
        (lambda xs: collectives.allreduce([x * 1j for x in xs], "min"), "must be real"),
        (lambda xs: collectives.all_to_all(xs), "size 4, which does not divide among 3"),
        (lambda xs: collectives.all_to_all(xs, 1), "split_axis 1 is out of range"),
        (lambda xs: collectives.permute(xs, [(0, 3)]), r"rank 3 .* \[0, 2\]"),
        (lambda xs: collectives.permute(xs, [(0, 1), (2, 1)]), "repeat a target"),
        (lambda xs: collectives.permute(xs, [(0, 1), (0, 2)]), "repeat a source"),
        (lambda xs: collectives.permute(xs, [1, 2, 0]), "pairs of ints"),
    ],
)
def test_mistakes_are_refused(call, match):
    with pytest.raises(MaxjaxError, match=match):
        call(arrays_on(draws(4, 4, 4)))
