import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Tensor, custom
from maxjax import functional as F
from maxjax.driver import CPU, Buffer
from maxjax.errors import ArgumentError, DeviceError, UsageError
from tests.support import assert_same, compile_graph, tensor_type

pytestmark = pytest.mark.filterwarnings("ignore:.*running in the Pallas interpreter")


def accumulate(x, total):
    return F.inplace_custom("accumulate", total.device, [x, total])


def program(x, total):
    before = total[...] * 1
    accumulate(x, total)
    between = total[...] * 1
    accumulate(between, total)
    return before, between


def address(tensor):
    return jax.tree.leaves(tensor._storage.value)[0].unsafe_buffer_pointer()


@pytest.mark.parametrize("mode", ["eager", "lazy", "jit", "graph"])
def test_writes_land_in_program_order(mode):
    dtype = jnp.bfloat16  # which some of the modes keep as bits
    ramp, ones = np.arange(6).astype(dtype), np.ones(6, dtype)
    x, total = Tensor(ramp), Tensor(ones)
    if mode == "eager":
        reads = program(x, total)
    elif mode == "lazy":
        with F.lazy():
            reads = program(x, total)
    elif mode == "jit":  # x is only read, so it may come from outside
        reads, total = jax.jit(lambda total: (program(x, total), total))(total)
    else:
        vector, total = tensor_type(dtype, ["n"]), Buffer.from_numpy(ones.copy()).to(x.device)
        reads = compile_graph(program, vector, vector.as_buffer())(ramp, total)
    wanted = [ones, ramp + ones, 2 * (ramp + ones), ramp]
    for got, want in zip([*reads, total, x], wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_write_reuses_the_memory_and_gives_outputs(dtype):
    table, row = Tensor(np.zeros((4, 2), dtype)), np.ones(2, dtype)

    def swap(row, index):
        values = [table, row, index]
        return F.inplace_custom("swap_row", table.device, values, [tensor_type(dtype, [2])])

    assert swap(row, 1)[0].tolist() == [0, 0]
    first = address(table)
    (old,) = swap(jnp.asarray(2 * row), 1)
    assert address(table) == first
    assert (old.tolist(), table[:, 0].tolist()) == ([1, 1], [0, 2, 0, 0])


def test_a_bfloat16_buffer_is_a_real_ref_where_that_is_needed():
    @custom.register("clear")
    def clear(x_ref):
        x_ref.at[:1][...] = jnp.zeros(1, x_ref.dtype)

    x = Tensor(np.ones(2, jnp.bfloat16))
    F.inplace_custom("clear", x.device, [x])
    assert x.tolist() == [0, 1]


def test_other_values_do_not_change():
    array = jnp.ones(4)
    total = Tensor(array)
    assert accumulate(total, total) == []
    assert (total.tolist(), array.tolist()) == ([2] * 4, [1] * 4)


def test_vmap():
    def added(x, total):
        accumulate(x, total)
        return total

    x = np.arange(10, dtype="f4").reshape(2, 5)
    assert_same(jax.vmap(added)(Tensor(x), Tensor(x * x)), x + x * x)


def test_nothing_is_written_after_a_failed_check():
    def gather_and_add(x, indices, total):
        accumulate(F.gather(x, indices, axis=0), total)

    vector, total = tensor_type("float32", [2]), Tensor([1.0, 1.0])
    model = compile_graph(gather_and_add, vector, tensor_type("int64", [2]), vector.as_buffer())
    with pytest.raises(IndexError):
        model(np.ones(2, "f4"), np.array([0, 5]), total)
    model(np.ones(2, "f4"), np.array([0, 1]), total)
    assert total.tolist() == [2, 2]


def test_refusals():
    @custom.register("clear_both")
    def clear_both(a_ref, b_ref):
        a_ref[...] = b_ref[...] = jnp.zeros(4, "f4")

    x = Tensor.ones([4], device=CPU())
    with pytest.raises(TypeError, match="accumulate: values holds nothing that can be stored"):
        F.inplace_custom("accumulate", CPU(), [jnp.ones(4), jnp.ones(4)])
    with pytest.raises(UsageError, match=r"accumulate: values\[1\] is a jax.Array"):
        F.inplace_custom("accumulate", CPU(), [x, jnp.ones(4)])
    with pytest.raises(DeviceError, match=r"values\[1\] is on cpu:0, but device is cpu:1"):
        F.inplace_custom("accumulate", CPU(1), [x, x])
    with pytest.raises(ArgumentError, match="one buffer"):
        F.inplace_custom("clear_both", CPU(), [x, x])
    with pytest.raises(ArgumentError, match="accumulate: block"):
        accumulate(Tensor.ones([9], device=CPU()), x)
    with pytest.raises(UsageError, match="outside this JAX transform"):
        jax.jit(lambda y: accumulate(y, x))(jnp.ones(4))
    assert x.tolist() == [1] * 4
