"""What each collective sends among 8 cards."""

import jax.numpy as jnp
import pytest

from maxjax import functional as F
from maxjax.collectives._forms import Form, form_of
from tests.gpu_compile.h100 import KIB, MIB, compile_for_h100, on_card

pytestmark = pytest.mark.exhaustive
CARDS = 8
SHARE = (CARDS - 1) / CARDS


def allreduce(op):
    return lambda xs: F.allreduce(xs, op)


# Each with what a ring sends for each byte of an input.
COLLECTIVES = {
    **{f"allreduce_{op}": (allreduce(op), 2 * SHARE) for op in ("sum", "mean", "min", "max")},
    "allreduce_prod": (allreduce("prod"), CARDS - 1 + 2 * SHARE),
    "reduce_scatter": (F.reduce_scatter, SHARE),
    "allgather": (F.allgather, CARDS - 1),
    "all_to_all": (F.all_to_all, SHARE),
    "distributed_broadcast": (
        lambda xs: F.distributed_broadcast(xs[0], [x.device for x in xs]),
        2 * SHARE,
    ),
    "collective_permute": (lambda xs: F.collective_permute(xs, [(0, 1), (1, 0)]), 1),
}


def collectives_of(name, dtype, size):
    types = [on_card(dtype, size, card=card) for card in range(CARDS)]
    return compile_for_h100(lambda *xs: COLLECTIVES[name][0](xs), *types).collectives


def times_a_ring(name, dtype, size):
    sent = sum(each.bytes for each in collectives_of(name, dtype, size))
    return sent / (COLLECTIVES[name][1] * size * jnp.dtype(dtype).itemsize)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_large_collective_sends_the_bytes_of_a_ring(name, dtype):
    # A larger input of one card alone would make a program of its own.
    size = 128 * KIB if name == "distributed_broadcast" else 8 * MIB
    assert 1 <= times_a_ring(name, dtype, size) <= 1.1


@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [
        ("allreduce_sum", "bfloat16", 8 * MIB + 3),
        ("allreduce_sum", "int16", MIB),
        ("allreduce_sum", "float8_e4m3fn", MIB),
        ("allreduce_max", "uint16", MIB),
        ("allreduce_min", "bool", KIB),
        *(("distributed_broadcast", dtype, KIB) for dtype in ("bfloat16", "int16", "bool")),
    ],
)
def test_so_do_other_sizes_and_dtypes(name, dtype, size):
    assert 1 <= times_a_ring(name, dtype, size) <= 1.1


@pytest.mark.parametrize(
    ("name", "form", "want"),
    [
        ("allreduce_sum", Form.WIDENED, ("all-reduce", 2 * SHARE * 4 * KIB)),
        ("reduce_scatter", Form.WIDENED, ("reduce-scatter", SHARE * 4 * KIB)),
        ("allreduce_max", Form.GATHERED, ("all-gather", 2 * KIB * (CARDS - 1))),
    ],
)
def test_a_small_collective_stays_one(name, form, want):
    assert form_of(name, "bfloat16", KIB, CARDS) is form
    assert [(each.kind, each.bytes) for each in collectives_of(name, "bfloat16", KIB)] == [want]
