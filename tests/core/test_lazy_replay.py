"""A lazy block replays its calls one by one, so it gives what the same eager calls give."""

import gc
import weakref

import jax
import numpy as np
import pytest

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax.driver import CPU
from tests.support import assert_same

pytestmark = pytest.mark.bulk

A = np.float32([1, 0, 3])


def lazily(block, *operands):
    with F.lazy():
        return block(*operands)


def polynomial(x, scale):
    return ((x * scale + 1) * x - 2) * x


def test_a_product_is_rounded_before_it_is_added():
    near_one = np.float32([1 + 2**-12] * 16)
    for _ in range(3):
        result = lazily(lambda x: (x * x - 1) * 1 * 1, Tensor(near_one))
        assert_same(result, near_one * near_one - 1)


def test_a_failed_check_raises_and_cancels_the_store():
    for index in (1, 1, 7, 1):
        out, x, at = Tensor(A), Tensor(A), Tensor([index], dtype=DType.int64)
        with F.lazy():
            before = polynomial(x, 2)
            out[:1] = polynomial(F.gather(before, at, axis=0), 3)
        if index == 7:
            with pytest.raises(IndexError, match="gather: indices holds 7"):
                out.tolist()
            assert before.real
        assert_same(out, A if index == 7 else np.float32([polynomial(polynomial(0, 2), 3), 0, 3]))


def test_a_store_after_the_block_does_not_reach_its_operands():
    for _ in range(3):
        x = Tensor(A)
        result = lazily(polynomial, x, 2)
        x[0] = 100
        assert_same(result, polynomial(A, 2))


def test_each_device_keeps_its_own_calls():
    for _ in range(3):
        result = lazily(lambda x: polynomial(polynomial(x, 2).to(CPU(1)), 3), Tensor(A))
        assert_same(result, polynomial(polynomial(A, 2), 3))
        assert result.device == CPU(1)


def test_a_scalar_that_does_not_fit_is_still_refused():
    small = Tensor([1], dtype=DType.int8)
    assert [lazily(F.add, small, 5).item() for _ in range(2)] == [6, 6]
    with pytest.raises(ValueError, match="300"):
        lazily(F.add, small, 300)


def test_a_dropped_block_frees_its_operands_at_once():
    x = Tensor(A) + 1
    array = weakref.ref(x._storage.value)
    gc.disable()
    try:
        lazily(polynomial, x, 2)
        del x
        assert array() is None
    finally:
        gc.enable()


def test_nothing_runs_on_what_a_failed_check_gave():
    seen = []
    report = F.from_jax(lambda x: jax.pure_callback(lambda y: seen.append(y) or y, x, x))

    def block(index):
        return report(F.gather(Tensor(A) * 1 + 0, Tensor([index], dtype=DType.int64), axis=0) * 1)

    assert [lazily(block, 2).item() for _ in range(2)] == [3, 3]
    with pytest.raises(IndexError, match="holds 7"):
        lazily(block, 7).item()
    assert np.ravel(seen).tolist() == [3, 3]


def test_debug_nans_names_the_op_each_time():
    for _ in range(3):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in log"):
            lazily(lambda x: F.log(x * 2 - 9) + 1, Tensor(A)).tolist()
