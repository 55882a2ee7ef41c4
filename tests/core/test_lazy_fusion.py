"""A lazy block that is seen again is one program, and nothing else about it changes."""

import gc
import weakref

import jax
import numpy as np
import pytest

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax._dispatch import eager
from maxjax.driver import CPU
from tests.support import assert_same

pytestmark = pytest.mark.bulk

A = np.float32([1, 0, 3])


@pytest.fixture
def single_calls(monkeypatch):
    """The names of the ops that lazy blocks have run on their own."""
    names, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda op, *rest: names.append(op.name) or run(op, *rest))
    return names


def lazily(block, *operands):
    with F.lazy():
        return block(*operands)


def polynomial(x, scale):
    return ((x * scale + 1) * x - 2) * x


def test_a_block_seen_before_is_one_program_whatever_its_scalars(single_calls):
    x = Tensor(A)
    assert_same(lazily(polynomial, x, 2), polynomial(A, 2))
    single_calls.clear()
    for scale in (2, 0.5, -7):
        assert_same(lazily(polynomial, x, scale), polynomial(A, scale))
    assert single_calls == []


def test_blocks_that_differ_in_wiring_shape_or_dtype_are_told_apart():
    blocks = [lambda a, b: (a - b) * a - b + a, lambda a, b: (b - a) * a - b + a]
    for a in [A, A[:2], A.astype(np.int64) + 2**40] * 3:
        for block in blocks:
            assert_same(lazily(block, Tensor(a), Tensor(a[::-1])), block(a, a[::-1]))
            assert_same(lazily(block, *[Tensor(a)] * 2), block(a, a))


def mixed(x, w):
    y = F.softmax(x * x + x) @ w.T
    left, right = F.split(F.gelu(y / 3) * 1.1 - y, [20, 47], axis=1)
    total = F.sum(left * left) + F.mean(F.exp(right) / F.sqrt(F.abs(right) + 0.3))
    normed = F.layer_norm(F.log(F.exp(y)) + total, w[0], w[1], 1e-5)
    return F.cumsum(F.where(normed > 0, normed, F.tanh(normed) * 0.1)) + F.argmax(y)


@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16, DType.float16, DType.float64])
def test_fusing_changes_no_bit(dtype, single_calls):
    x, w = (Tensor(v).cast(dtype) for v in np.random.default_rng(0).standard_normal((2, 67, 67)))
    expected = mixed(x, w).to_numpy()
    lazily(mixed, x, w).to_numpy()
    single_calls.clear()
    assert lazily(mixed, x, w).to_numpy().tobytes() == expected.tobytes()
    assert single_calls == []


def test_a_product_is_rounded_before_it_is_added():
    near_one = np.float32([1 + 2**-12] * 16)
    for _ in range(3):
        result = lazily(lambda x: (x * x - 1) * 1 * 1, Tensor(near_one))
        assert_same(result, near_one * near_one - 1)


def test_tensors_that_are_kept_or_needed_later_are_computed_once(single_calls):
    for _ in range(2):
        single_calls.clear()
        with F.lazy():
            kept = Tensor(A) + 1
            shared = kept * 2
            first, later = polynomial(shared, 3), shared - 1
            del shared
        assert_same(first, polynomial((A + 1) * 2, 3))
        assert kept.real and not later.real
        assert_same(kept, A + 1)
        assert_same(later, (A + 1) * 2 - 1)
    assert [name for name in single_calls if name != "constant"] == ["sub"]


def test_a_failed_check_raises_and_cancels_the_store_as_it_does_unfused():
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
