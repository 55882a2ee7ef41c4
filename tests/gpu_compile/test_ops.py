"""A case of each op, and a step of a decoder."""

import math
import re

import pytest

from maxjax import functional as F
from maxjax.nn import KVCache
from tests.gpu_compile.h100 import compile_for_h100, on_card
from tests.gpu_compile.text import factor_dtypes
from tests.ops.batches import SAMPLES, in_batches, joined

pytestmark = pytest.mark.exhaustive

# Their samples use `jax.vmap` in place of devices. test_collectives.py has cases on 8 cards.
ACROSS_DEVICES = {
    name for name, (call, *_) in SAMPLES.items() if "across_devices" in call.__qualname__
}
NAMES = [name for name in SAMPLES if name not in {*ACROSS_DEVICES, "transfer_to"}]


@pytest.mark.parametrize("names", in_batches(NAMES, 4), ids=lambda names: f"from {names[0]}")
def test_every_op_compiles(names):
    call, arrays = joined(names)
    report = compile_for_h100(
        lambda *xs: [y for results in call(*xs).values() for y in results],
        *(on_card(x.dtype, *x.shape) for x in arrays),
    )
    assert "fusion(" in report.text
    assert "callback" not in report.text  # which would wait for the host


@pytest.mark.parametrize("batch", [1, 8])
def test_a_step_of_a_decoder_copies_no_cache(batch):
    heads, dim, capacity, width = 8, 128, 8192, 4096

    def step(tokens, table, projection, up, keys, values, span):
        cache = KVCache.tree_unflatten(((tokens.device,), (heads,)), ([[keys, values]], [span]))
        x = F.gather(table, tokens, axis=0)
        qkv = (F.rms_norm(x, table[0], 1e-6) @ projection).reshape([batch, 1, 6 * heads, dim])
        x += cache.attend(0, *F.split(qkv, [4 * heads, heads, heads], 2)).reshape(x.shape)
        return F.argmax(cache.last(x + F.silu(x @ up) @ up.T) @ table.T)

    weights = [
        on_card("bfloat16", *shape)
        for shape in [(1000, width), (width, 6 * heads * dim), (width, 1024)]
    ]
    buffer = on_card("bfloat16", batch * heads, dim, capacity).as_buffer()
    tokens, span = on_card("int64", batch, 1), on_card("int32", 2, batch)
    report = compile_for_h100(step, tokens, *weights, buffer, buffer, span)
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (fusion|copy)\(", report.text)
    size = batch * heads * dim * capacity
    large = [kind for shape, kind in shapes if math.prod(map(int, shape.split(","))) >= size]
    assert large == ["fusion"] * 2  # the updates of the keys and of the values
    assert "bf16" in factor_dtypes(report)
