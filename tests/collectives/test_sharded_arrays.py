"""An op gives the same values for a sharded array as for a whole one, without the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from maxjax import Tensor
from maxjax import functional as F
from tests.collectives.ranks import cpus
from tests.support import assert_same

pytestmark = pytest.mark.bulk

VALUES = np.random.default_rng(0).uniform(0.5, 2, (4, 4)).astype(np.float32)


def image(x):
    return F.reshape(x, [1, 4, 4, 1])


ELEMENTWISE = {
    "activations": F.gelu,
    "arithmetic": lambda x: F.mul(x, x),
    "a scalar operand": lambda x: F.add(x, 1),
    "comparisons": lambda x: F.greater(x, x),
    "exponentials": F.exp,
    "rounding": lambda x: F.cast(x, "int32"),
    "special": F.erf,
    "trigonometry": F.sin,
}
# Each works across the sharded axis.
FAMILIES = {
    **ELEMENTWISE,
    "attention": lambda x: F.scaled_dot_product_attention(*[image(x)] * 3),
    "convolution": lambda x: F.conv2d(image(x), F.reshape(x, [2, 2, 1, 4])),
    "creation": F.ones_like,
    "gathering": lambda x: F.gather(x, F.argmax(x), axis=0),
    "joining": lambda x: F.concat(F.split(x, [1, 3])),
    "matrices": lambda x: F.band_part(x, 1, 0),
    "normalization": lambda x: F.softmax(x, axis=0),
    "ordering": lambda x: F.top_k(x, 3, axis=0)[0],
    "pooling": lambda x: F.max_pool2d(image(x), (2, 2)),
    "products": lambda x: F.matmul(x, x),
    "reductions": lambda x: F.sum(x, axis=0),
    "repeating": lambda x: F.pad(x, [1, 0, 0, 0]),
    "scans": lambda x: F.cumsum(x, axis=0),
    "scattering": lambda x: F.scatter(x, F.max(x), F.argmin(x)),
    "segments": lambda x: F.segment_sum(x, F.squeeze(F.argmax(x), 1), 4),
    "shaping": lambda x: F.reshape(x, [2, 8]),
    "slicing": lambda x: F.slice_tensor(x, [slice(1, 4)]),
    "spectral": lambda x: F.irfft(F.reshape(x, [4, 2, 2]), axis=0, input_is_complex=True),
}
AXIS_TYPES = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}


def sharding(axis_type=AxisType.Auto):
    return NamedSharding(Mesh(np.array(cpus([3, 1])), ("d",), axis_types=(axis_type,)), P("d"))


@functools.cache
def unsharded():
    return jax.jit(every_family)(VALUES)


def every_family(x):
    return {name: call(x) for name, call in FAMILIES.items()}


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", AXIS_TYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_named_sharding(family, axes):
    x = jax.device_put(VALUES, sharding(AXIS_TYPES[axes]))
    allows_scalars = jax.transfer_guard_host_to_device("allow")
    with jax.transfer_guard("disallow"), allows_scalars:
        result = FAMILIES[family](x)
    assert_same(result, unsharded()[family])
    assert result.devices() == x.devices()
    if family in ELEMENTWISE:
        assert result.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("axes", AXIS_TYPES)
def test_a_tensor_keeps_its_sharding_through_operators_and_a_store(axes):
    x = jax.device_put(VALUES, sharding(AXIS_TYPES[axes]))
    tensor = Tensor(x) * 2 + Tensor(x)
    assert jnp.asarray(tensor).sharding.is_equivalent_to(x.sharding, 2)
    tensor[0] = 0
    assert_same(tensor, 3 * VALUES * (np.arange(4) > 0)[:, None])


def test_explicit_axes_under_jit():
    x = jax.device_put(VALUES, sharding(AxisType.Explicit))
    with jax.set_mesh(x.sharding.mesh):
        results = jax.jit(every_family)(x)
    jax.tree.map(assert_same, results, unsharded())


def test_shard_map():
    mesh = sharding().mesh
    mapped = jax.shard_map(every_family, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    results = jax.jit(mapped)(np.concatenate([VALUES] * 2))
    jax.tree.map(lambda y, want: assert_same(y, np.concatenate([want] * 2)), results, unsharded())


def test_pmap():
    results = jax.pmap(every_family, devices=cpus([3, 1]))(np.stack([VALUES] * 2))
    jax.tree.map(lambda y, want: assert_same(y, np.stack([want] * 2)), results, unsharded())
    assert F.exp(results["shaping"]).sharding.is_equivalent_to(results["shaping"].sharding, 3)
