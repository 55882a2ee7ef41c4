"""`cond` and `while_loop` store, check and draw on JAX arrays as they do on Tensors."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Graph, InferenceSession, Tensor, random
from maxjax import functional as F
from maxjax.errors import OutOfRangeError
from maxjax.graph import ops
from tests.support import counting_compiles, tensor_type

pytestmark = pytest.mark.bulk

ONE = tensor_type(np.float32, [1])


@pytest.mark.parametrize("wrap", [jax.device_put, Tensor])
def test_only_the_branch_that_runs_checks_and_stores(wrap):
    x, bad, cell = wrap(np.float32([1, 2])), wrap(np.array([7])), Tensor.zeros([1])

    def fail():
        cell[...] = F.gather(x, bad, 0)

    def store():
        cell[...] = x[1:]

    F.cond(wrap(np.array(False)), None, fail, store)
    assert cell.tolist() == [2]
    with pytest.raises(OutOfRangeError, match="gather: indices holds 7"):
        F.cond(wrap(np.array(True)), None, fail, store)
    assert cell.tolist() == [2]


def test_a_loop_of_arrays_holds_jax_code_stores_and_draws():
    drawn = Tensor.zeros([3])

    def body(i, total):
        drawn[i] = random.uniform([], (1, 2))
        return i + 1, total + jnp.square(i)

    _, total = F.while_loop([jnp.int32(0), jnp.int32(0)], lambda i, _: i < 3, body)
    assert isinstance(total, jax.Array) and total == 0 + 1 + 4
    assert len(set(drawn.tolist())) == 3 and min(drawn.tolist()) >= 1


def test_a_loop_of_arrays_stops_at_a_failed_check():
    table = jnp.int32([1, 2, 9])
    with pytest.raises(OutOfRangeError, match="gather: indices holds 9"):
        F.while_loop(jnp.int32(0), lambda i: i > -(2**31), lambda i: F.gather(table, i, 0))


@pytest.mark.parametrize("wrap", [jax.device_put, Tensor])
def test_equal_branches_compile_once(wrap):
    pred, x, y = wrap(np.array(True)), wrap(np.float32([2])), wrap(np.float32([3]))
    F.cond(pred, [ONE], lambda: x * x, lambda: -x)
    with counting_compiles() as compiles:
        (result,) = F.cond(pred, [ONE], lambda: y * y, lambda: -y)
    assert compiles == [] and result.tolist() == [9]


def test_an_error_in_a_subgraph_gives_the_line_of_the_op():
    vector = tensor_type(np.float32, ["n"])
    inner, line = Graph("inner", lambda x: x[5], [vector]), inspect.currentframe().f_lineno
    outer = Graph("outer", lambda x: ops.call(inner, x), [vector])
    with pytest.raises(OutOfRangeError, match=rf"\.py:{line}\b"):
        InferenceSession().load(outer)(np.ones(2, np.float32))
