"""What a call returns, which dtypes it works in, where it runs and how it fails."""

import inspect
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Dim, DType, Graph, MaxjaxError, Tensor
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.tensor import default_dtype
from tests.support import (
    assert_matches,
    assert_refuses,
    assert_same,
    counting_compiles,
    tensor_type,
)

pytestmark = pytest.mark.bulk

A = np.float32([[1, -2, 3], [4, 5, -6]])


def test_arrays_in_give_arrays_out():
    tensor, array = Tensor(A), jnp.asarray(A)
    assert all(
        isinstance(x, jax.Array) for x in (F.relu(array), F.add(tensor, array), F.add(A, array))
    )
    assert all(
        isinstance(x, Tensor) for x in (F.relu(A), F.add(1, 2), F.zeros([1]), tensor + array)
    )

    @jax.jit
    def traced(x):
        assert all(isinstance(y, jax.Array) for y in (F.relu(A), F.zeros([1]), F.constant(1)))
        assert all(isinstance(y, Tensor) for y in (F.relu(x), Tensor.zeros([1]), Tensor(A)))
        assert "<traced>" in repr(x)
        return F.relu(x)

    assert_same(traced(tensor), np.maximum(A, 0))


def test_transforms_on_tensors():
    def loss(x):
        return jnp.asarray(F.sum(x * x, axis=None, keepdims=False))

    gradient = jax.grad(loss)(Tensor(A))
    assert isinstance(gradient, Tensor)
    assert_same(gradient, 2 * A)
    assert_same(jax.vmap(F.argmax)(Tensor(A)), np.int32([[2], [1]]))
    total, _ = jax.lax.scan(lambda carry, x: (carry + x, None), Tensor.zeros([3]), Tensor(A))
    assert_same(total, A.sum(0))


@pytest.mark.torch
def test_a_torch_array_takes_the_dtype_of_a_tensor():
    import torch

    lhs, rhs = Tensor(A.astype("f2")), torch.tensor([2])
    assert_same(F.add(lhs, rhs), (A + 2).astype("f2"))


@pytest.mark.parametrize(
    ("lhs", "rhs", "want"),
    [
        (Tensor(A.astype(jnp.bfloat16)), np.float64([2]), (A + 2).astype(jnp.bfloat16)),
        (jnp.asarray(A, "f2"), np.float32([2]), A + 2),
        (Tensor(np.int8([1])), np.int64([2]), np.int8([3])),
        (Tensor(np.int64([1])), 0.5, np.float32([1.5])),
        (Tensor(np.int32([1])), np.float64([0.5]), np.float32([1.5])),
        (Tensor(np.float16([1])), 1e9, np.float16([np.inf])),
        (Tensor(np.float64([1])), 2**70, np.float64([2.0**70])),
        (Tensor(np.float64([1])), 1j, np.complex128([1 + 1j])),
        (Tensor(np.bool_([True])), 2, np.int64([3])),
        (Tensor(np.int32([1])), Dim(2), np.int64([3])),
        (Tensor(jnp.asarray(1.0)), Tensor(np.float16(1)), np.float32(2)),
        (jnp.asarray(1.0), jnp.float16(1), np.float16(2)),
        (1, 2.5, np.float32(3.5)),
    ],
)
def test_operands_take_their_neighbours_dtype(lhs, rhs, want):
    assert_same(F.add(lhs, rhs), want)


def test_an_integer_that_does_not_fit_is_never_wrapped():
    assert_refuses(lambda x: F.add(x, 300), [np.uint8([1])], ValueError, "300.*does not fit uint8")
    assert_matches(lambda x: F.greater(x, -1), [np.uint8([0, 255])], np.array([True, True]))
    big = Tensor(np.int64([2**40]))
    for narrowing in (
        lambda: F.add(jnp.int32(1), big),
        jax.jit(lambda: big + 1),
        big.__jax_array__,
    ):
        with pytest.raises(ValueError, match="does not fit int32"):
            narrowing()


def test_wide_tensors_follow_the_users_setting_under_a_transform():
    wide = Tensor(A.astype("f8"))
    assert_same(jax.jit(lambda x: x * 2)(wide), A * 2)
    assert_same(jax.jit(F.argmax)(wide), np.int32([[2], [1]]))
    assert_same(F.argmax(wide), np.int64([[2], [1]]))
    assert not jax.config.jax_enable_x64


def test_strict_jax_settings_change_no_result():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(Tensor(A) + Tensor(np.int8([1, 2, 3])), A + np.int8([1, 2, 3]))


def test_new_scalars_and_positions_compile_nothing():
    x = Tensor.zeros([8, 3])

    def use(i):
        x[i] = x[i + 1] * (i + 0.5) + F.pow(x[i : i + 2, -i], i + 0.25).sum()
        F.buffer_store_slice(x, x[:1], [slice(i, i + 1)])

    use(1)
    use(1)
    with counting_compiles() as compiles:
        use(2)
        use(np.int32(3))
    assert compiles == []
    with counting_compiles() as compiles:
        F.softmax(Tensor(np.zeros([7, 13], np.float32)))
    assert len(compiles) == 1


def test_a_repeated_call_still_looks_at_what_may_differ():
    small, mask = Tensor(np.uint8([1])), Tensor(np.bool_([True]))
    for _ in range(2):
        assert_same(small + 2, np.uint8([3]))
        assert_same(small + np.int64([2]), np.uint8([3]))
        assert_same(F.where(mask, 1.0, 0.0), np.float32([1]))
        assert_same(F.add(jnp.int32(1), Tensor(np.int64(1))), np.int32(2))
    for too_large in (300, np.int64([300])):
        with pytest.raises(ValueError, match="does not fit"):
            small + too_large
    with pytest.raises(ValueError, match="does not fit"):
        F.add(jnp.int32(1), Tensor(np.int64(2**40)))
    with default_dtype(DType.float16):
        assert_same(F.where(mask, 1.0, 0.0), np.float16([1]))


def test_nothing_moves_between_devices_by_itself():
    here, there = Tensor(A), Tensor(A, device=CPU(1))
    with pytest.raises(ValueError, match=r"lhs is on \w+:0 but rhs is on cpu:1"):
        here + there
    with pytest.raises(ValueError, match="but rhs is on cpu:1"):
        F.add(jax.device_put(A, jax.devices("cpu")[2]), there)
    followers = [
        there + A,
        there + jnp.asarray(A),
        there[Tensor(1, dtype=DType.int64)],
        here.to(CPU(1)),
    ]
    assert [x.device for x in followers] == [CPU(1)] * 4
    assert F.transfer_to(jnp.asarray(A), CPU(3)).devices() == {jax.devices("cpu")[3]}
    assert F.transfer_to(A, CPU(3)).device == CPU(3)


def test_an_error_names_the_op_and_its_operands_at_the_callers_line():
    with Graph("g", input_types=[tensor_type(DType.float32, ["n", 3])]) as graph:
        for x, shown in [(graph.inputs[0], "n, 3"), (Tensor(A), "2, 3")]:
            with pytest.raises(MaxjaxError) as caught:
                F.add(x, np.zeros(4))
            assert str(caught.value).startswith("add: lhs [")
            assert f"\n  lhs: float32[{shown}]\n  rhs: float32[4]" in str(caught.value)
    with pytest.raises(MaxjaxError) as caught:
        F.sum(Tensor(A), axis=2)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, IndexError)
    assert "site-packages" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("mistake", "error_class", "message"),
    [
        (lambda x: F.relu(), TypeError, "relu: missing a required argument"),
        (lambda x: F.relu(x, x), TypeError, "too many"),
        (lambda x: F.softmax(x, dim=0), TypeError, "Use axis= in place of dim="),
        (lambda x: F.relu(None), TypeError, "x must be a tensor"),
        (lambda x: F.softmax(x, 1.0), TypeError, "axis must be one int"),
        (lambda x: F.gelu(x, {}), TypeError, "approximate must be a plain Python value"),
        (lambda x: F.concat(x), TypeError, "sequence of tensors"),
        (lambda x: F.reshape(x, ["n", 3]), ValueError, "n has no size"),
        (lambda x: F.mul(x, Dim("n")), ValueError, "n has no size"),
        (lambda x: F.softmax(x, x), TypeError, "axis must be"),
    ],
)
def test_mistakes(mistake, error_class, message):
    assert_refuses(mistake, [A], error_class, message)


def test_a_traced_value_where_a_plain_one_is_needed():
    with pytest.raises(TypeError, match="static_argnums"):
        jax.jit(lambda size: F.reshape(A, [size, 2]))(3)
    with pytest.raises(TypeError, match=r"F\.stack"):
        jax.jit(lambda x: Tensor([x, x]))(1.0)


def test_a_bad_index_raises_wherever_something_can():
    x, bad = jnp.arange(3.0), jnp.array([0, 5])
    with pytest.raises(IndexError, match="holds 5"):
        jax.grad(lambda x: F.gather(x, bad, 0).sum())(x)
    assert_same(jax.jit(lambda x, i: F.gather(x, i, 0))(x, bad), np.float32([0, np.nan]))
    with pytest.raises(TypeError, match=r"cannot be read under jax\.jit"):
        jax.jit(lambda t: t.item())(Tensor(1))


def test_ops_show_their_own_signature():
    assert list(inspect.signature(F.cumsum).parameters) == ["x", "axis", "exclusive", "reverse"]
    assert all(getattr(F, name).__doc__ for name in F.__all__)


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import sys, jax
before = dict(jax.config.values)
import maxjax
assert before == jax.config.values
assert not {"torch", "safetensors", "jax.experimental.pallas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_host_array_may_be_big_endian():
    assert F.negate(np.array([1, -2], ">f8")).tolist() == [-1, 2]
    assert (Tensor([1], dtype=DType.float16) + np.array([2], ">i2")).tolist() == [3]
