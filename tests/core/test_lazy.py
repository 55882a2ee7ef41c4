import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, Tensor
from maxjax import functional as F
from maxjax.driver import CPU, Buffer
from maxjax.graph import TensorValue, ops
from maxjax.tensor import default_device
from tests.support import assert_same, compile_graph, tensor_type

pytestmark = pytest.mark.bulk

A = np.float32([1, 0, 3])


def test_realizing_computes_only_what_is_needed():
    with F.lazy():
        x = Tensor([1, 2])
        needed = x * 2
        result = needed + 1
        huge = Tensor.zeros([10**6, 10**6]) + x[0]
        with pytest.raises(TypeError, match="inside the F"):
            result.tolist()
    assert "<unrealized>" in repr(result) and not (x.real or result.real)
    with pytest.raises(TypeError, match="until it is real"):
        _ = result.driver_tensor
    assert asyncio.run(result.realize) is result
    assert (x.real, needed.real, result.real, huge.real) == (True, True, True, False)
    assert result.tolist() == [3, 5]


def test_await_and_later_use_realize():
    async def main():
        with F.lazy(), F.lazy():
            a, b = Tensor.ones([1]), Tensor.ones([1])
        return (await a).real, (b + 1).real, b.real

    assert asyncio.run(main()) == (True, True, True)


def test_moving_and_compiling_leave_a_tensor_unrealized():
    with F.lazy():
        x = Tensor.ones([2])
    moved = x.to(CPU(1))
    assert InferenceSession().load(Graph("use", lambda: moved * 2))()[0].tolist() == [2, 2]
    assert (x.real, moved.real, moved.device) == (False, False, CPU(1))
    assert jax.jit(lambda: x * 3)().tolist() == [3, 3] and x.tolist() == [1, 1]


def test_a_tensor_is_realized_on_the_device_that_it_was_recorded_for():
    with default_device(CPU(1)):
        with F.lazy():
            x = Tensor.ones([2])
        assert (x.tolist(), x.device) == ([1, 1], CPU(1))


def test_a_long_chain_needs_no_recursion():
    with F.lazy():
        x = Tensor(0)
        for _ in range(3000):
            x = x + 1
    assert x.item() == 3000


def test_sizes_may_depend_on_data():
    with F.lazy():
        found = F.nonzero(Tensor(A), "count")
        filled = Tensor.ones([found.shape[0] + 1]) * found.shape[0]
    assert filled.shape == [found.shape[0] + 1]
    with F.lazy():
        again = filled + F.nonzero(Tensor([1]), "count")[0]
    assert (again.tolist(), found.tolist(), found.shape) == ([2, 2, 2], [[0], [2]], [2, 1])


def test_stores_keep_program_order():
    x = Tensor(A)
    with F.lazy():
        before = x + 0
        x[0] = 5
        between = x + 0
        x[1] = 6
    assert (x.tolist(), between.tolist(), before.tolist()) == ([5, 6, 3], [5, 0, 3], A.tolist())


@pytest.mark.parametrize("bad_source", [False, True])
def test_a_store_that_fails_later_loses_nothing(bad_source):
    x, bad = Tensor(A), Tensor(7, dtype=DType.int64)
    with F.lazy():
        x[0 if bad_source else bad] = Tensor(A)[bad] if bad_source else 1
    with pytest.raises(IndexError, match="index 7"):
        x.tolist()
    assert_same(x, A)


def test_lazy_is_refused_under_a_transform():
    with pytest.raises(TypeError, match="lazy"):
        jax.jit(lambda: F.lazy().__enter__())()


@F.functional
def spread(x, scale=1):
    """Its own docstring."""
    assert F.in_graph_context()
    return ops.max(TensorValue(x)) * scale, x.min()


def test_functional_follows_the_rule_for_what_a_call_returns():
    assert (spread.__name__, spread.__doc__, F.in_graph_context()) == (
        "spread",
        "Its own docstring.",
        False,
    )
    for results, kind in [
        (spread(Tensor(A), scale=2), Tensor),
        (spread(jnp.asarray(A), scale=2), jax.Array),
        (jax.jit(spread)(Tensor(A), 2), jax.Array),
        (compile_graph(lambda x: spread(x, 2), tensor_type(DType.float32, ["n"]))(A), Buffer),
    ]:
        assert isinstance(results, list) and all(isinstance(x, kind) for x in results)
        assert [x.tolist() for x in results] == [[6], [0]]
    assert spread(Tensor(A))[0].real
    assert F.functional(F.argmax)(jnp.asarray(A)).dtype == jnp.int32
    assert F.functional(lambda: {"a": A, "b": None})()["a"].tolist() == A.tolist()


def test_values_cannot_be_read_inside_a_functional_body():
    with pytest.raises(TypeError, match="cannot be read inside"):
        F.functional(lambda x: (x + 1).item())(Tensor(1))


def test_an_op_may_have_no_result():
    with F.lazy():
        assert F.split(Tensor(np.zeros((0, 3), np.float32)), 4) == []
