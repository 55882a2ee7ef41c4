"""The built-in kernels go through Mosaic GPU and ptxas."""

import re

import jax
import pytest

from maxjax import functional as F
from tests.gpu_compile.h100 import KIB, compile_for_h100, on_card

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 16384), ("bfloat16", 16384), ("float16", 5000)]
)
@pytest.mark.parametrize(("name", "vectors"), [("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)])
def test_a_row_fits_in_registers(name, vectors, dtype, width, monkeypatch, capfd):
    def call(x, *vectors):
        return F.custom(f"maxjax.{name}", x.device, [x, *vectors], [x.type])

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    report = compile_for_h100(call, on_card(dtype, 512, width), *[on_card(dtype, width)] * vectors)
    assert "mosaic_gpu" in report.text
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}


@pytest.mark.xfail(jax.__version_info__ < (0, 11), reason="XLA copies a buffer in a branch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_a_kv_write_is_in_place(dtype):
    def write(cache, new, start):
        F.inplace_custom("maxjax.kv_cache_write", cache.device, [cache, new, start])

    cache, new = on_card(dtype, 2, 4096, 8, 128).as_buffer(), on_card(dtype, 2, 3, 8, 128)
    report = compile_for_h100(write, cache, new, on_card("int64", 2))
    assert "mosaic_gpu" in report.text
    assert report.scratch_bytes < 64 * KIB
