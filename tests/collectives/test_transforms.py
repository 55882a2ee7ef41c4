"""The list form under `jax.grad`, `jvp`, `vmap` and `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor
from maxjax import functional as F
from tests.collectives.ranks import arrays_on, assert_on, cpus, draws, tensors_on

pytestmark = pytest.mark.bulk

# For each: the call, its input shapes, the same map in NumPy, and that map's transpose.
CASES = {
    "allreduce": (F.allreduce_sum, [(), (), ()], lambda xs: [sum(xs)] * 3, lambda c: [sum(c)] * 3),
    "allgather": (
        F.allgather,
        [(1, 2), (3, 2), (2, 2)],
        lambda xs: [np.concatenate(xs)] * 3,
        lambda c: np.split(sum(c), [1, 4]),
    ),
    "allgather of scalars": (
        F.allgather,
        [(), (), ()],
        lambda xs: [np.stack(xs)] * 3,
        lambda c: list(sum(c)),
    ),
    "reduce_scatter": (
        F.reduce_scatter,
        [(2, 4)] * 3,
        lambda xs: np.array_split(sum(xs), 3, -1),
        lambda c: [np.concatenate(c, -1)] * 3,
    ),
}
each_case = pytest.mark.parametrize(
    ("call", "shapes", "forward", "backward"), CASES.values(), ids=CASES
)


@each_case
def test_derivatives_are_on_the_devices_of_their_values(call, shapes, forward, backward):
    values = draws(*shapes)
    results, pull_back = jax.vjp(call, arrays_on(values))
    assert_on(results, forward(values))
    cotangents = draws(*(x.shape for x in results))
    assert_on(*pull_back(arrays_on(cotangents)), backward(cotangents))
    tangents = [x + 1 for x in values]
    _, pushed = jax.jvp(call, [arrays_on(values)], [list(map(jnp.asarray, tangents))])
    assert_on(pushed, forward(tangents))


@each_case
def test_under_jit_the_values_are_the_same(call, shapes, forward, backward):
    values = draws(*shapes)
    cotangents = draws(*(x.shape for x in forward(values)))

    def both_ways(inputs):
        results, pull_back = jax.vjp(call, inputs)
        return results + pull_back(cotangents)[0]

    assert_on(
        jax.jit(both_ways)(arrays_on(values, [1] * 3)),
        forward(values) + backward(cotangents),
        [1] * 6,
    )


@each_case
def test_vmap_keeps_the_devices(call, shapes, forward, backward):
    values = draws(*shapes)
    batches = arrays_on([np.stack([x, 2 * x], -1) for x in values])
    assert_on(jax.vmap(call, -1)(batches), [np.stack([y, 2 * y]) for y in forward(values)])


def test_grad_of_one_result_reaches_every_tensor():
    values = draws(3, 3, 3)
    grads = jax.grad(lambda xs: jnp.asarray(F.allreduce_sum(xs)[1] ** 2).sum())(tensors_on(values))
    assert all(isinstance(grad, Tensor) for grad in grads)
    assert_on(grads, [2 * sum(values)] * 3)


def test_second_derivatives():
    x, *others = arrays_on([np.float32(v) for v in (1, 2, 3)])

    def cube(x):
        return F.allreduce_sum([x, *others])[0] ** 3

    assert jax.grad(jax.grad(cube))(x) == 6 * 6


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_gradient_of_a_broadcast_sums_over_the_copies(transform):
    def weighted(x):
        copies = F.distributed_broadcast(x, cpus())
        return F.allreduce_sum([copy * (i + 1) for i, copy in enumerate(copies)])[2].sum()

    (x,) = arrays_on(draws(2), [2])
    assert transform(jax.grad(weighted))(x).tolist() == [6, 6]


def test_a_tensor_parallel_gradient_through_transfers():
    x, *weights = draws((2,), (2,), (2,), (2,))

    def loss(x):
        parts = [F.transfer_to(x, d) * w for d, w in zip(cpus(), arrays_on(weights), strict=True)]
        return F.allreduce_sum(parts)[0].sum()

    assert jax.grad(loss)(*arrays_on([x], [0])).tolist() == sum(weights).tolist()


def test_shapes_are_checked_under_jit():
    with pytest.raises(ValueError, match=r"allreduce_sum: .*same shape"):
        jax.jit(F.allreduce_sum)(draws(2, 3))
