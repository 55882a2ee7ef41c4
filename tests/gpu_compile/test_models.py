"""What `dry_run` takes, and what it reports."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import maxjax
from maxjax import Graph, TensorType, inspect, models, nn
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.graph import Weight, ops
from tests.gpu_compile.h100 import KIB, MIB, compile_for_h100, on_card
from tests.gpu_compile.text import factor_dtypes
from tests.language import tiny

pytestmark = pytest.mark.exhaustive

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}


def test_a_lazy_module_that_no_card_holds():
    with F.lazy():
        module = nn.Linear(2**18, 2**17)
    report = maxjax.dry_run(module.compile(TensorType("float32", ["n", 2**18])), "h100", n=8)
    assert report.weight_bytes == 4 * (2**35 + 2**17)
    assert (report.data_bytes, report.collectives) == (4 * 8 * (2**18 + 2**17), [])
    assert report.launches > 0 and not report.fits
    assert "128.0 GiB" in str(report) and "does not fit" in str(report)


def test_a_graph_needs_no_weights_and_its_buffers_count_once():
    def forward(total, x):
        total[...] = x @ Weight("w", "bfloat16", [64, 32], x.device)

    types = on_card("bfloat16", 8, 32).as_buffer(), on_card("bfloat16", 8, 64)
    report = maxjax.dry_run(Graph("g", forward, types), "h100")
    assert (report.weight_bytes, report.data_bytes) == (2 * 64 * 32, 2 * 8 * (32 + 64))


def test_a_saved_model_by_the_command_and_once_loaded(tmp_path, capsys):
    path, weight = tmp_path / "model.maxjax", np.ones((64, 64), "f4")
    maxjax.compile(lambda x: x @ weight, TensorType("float32", ["n", 64])).save(path)
    report = maxjax.dry_run(loaded := maxjax.load(path), "h100", n=3)
    assert report.weight_bytes == weight.nbytes and "maxjax_convolve" not in report.text
    assert loaded(weight[:3]).tolist() == [[64] * 64] * 3
    inspect._main([str(path), "--target", "h100", "--size", "n=3"])
    assert capsys.readouterr().out == f"{report}\n"
    with pytest.raises(SystemExit, match="as in --size n=8"):
        inspect._main([str(path), "--target", "h100"])


def test_padding_counts_and_what_is_released_does_not():
    padded = maxjax.compile(F.exp, TensorType("float32", ["n", KIB]), buckets={"n": KIB})
    report = maxjax.dry_run(padded, "h100", n=8)
    assert (report.sizes, report.data_bytes) == ({"n": KIB}, 8 * MIB)

    def to_and_fro(x):
        for turn in range(1, 9):
            x = F.exp(x.to(maxjax.DeviceRef.GPU(turn % 2)))
        return x

    assert compile_for_h100(to_and_fro, on_card("float32", MIB)).data_bytes == 3 * 4 * MIB


def test_prints_are_left_out(capsys):
    def doubled(x):
        ops.print(x)
        return 2 * x

    def forward(x):
        ops.print("start")
        return ops.while_loop([x], lambda x: x[0] < 100, doubled)

    model = maxjax.compile(forward, TensorType("float32", [2]))
    report = maxjax.dry_run(model, "h100")
    assert report.data_bytes == 2 * 2 * 4 and " while(" in report.text
    assert not capsys.readouterr().out
    model(np.array([60, 1], "f4"))
    assert capsys.readouterr().out == "start\ndebug_tensor = [60.  1.]\n"


def test_a_callback_of_jax_is_refused_by_name():
    sine = F.from_jax(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct([2], "f4"), x))
    with pytest.raises(ValueError, match="calls back into Python"):
        compile_for_h100(sine, on_card("float32", 2))


def test_cpus_are_taken_for_cards():
    types = [TensorType("float32", [KIB], CPU(number)) for number in (1, 3, 4)]
    model = maxjax.compile(lambda *xs: F.allreduce_sum(xs), *types)
    assert maxjax.dry_run(model, "4xh100").collectives == [("all-reduce", 5461, (0, 1, 2))]
    with pytest.raises(ValueError, match="needs 3 cards, but the target has 1"):
        maxjax.dry_run(model, "h100")


def test_weights_on_a_mesh():
    with F.lazy():
        module = nn.Linear(4096, 64, bias=False)
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("a", "b")), jax.P(None, "a"))
    module.load_state_dict({"weight": np.ones((64, 4096), "f4")}, shardings={"weight": sharding})
    report = maxjax.dry_run(module.compile(TensorType("float32", [4, 4096])), "8xh100")
    assert report.weight_bytes == 4 * 64 * 4096 // 2
    assert {x.group for x in report.collectives} == {(0, 4)}


def test_a_large_language_model_from_its_configuration(tmp_path):
    """With 4 of its layers. docs/gpu.md has the command for all 80."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 4}))
    report = maxjax.dry_run(model := models.load(tmp_path), "8xh100")
    layer = 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
    assert report.weight_bytes == 2 * ((4 * layer + 2 * 128256 * 8192) // 8 + 9 * 8192)
    assert report.text.count("\nENTRY ") == 1 and report.scratch_bytes < 8 * MIB
    assert [x.kind for x in report.collectives].count("all-reduce") == 2 + 2 * 4
    with pytest.raises(ValueError, match="a step has up to 256 tokens"):
        maxjax.dry_run(tmp_path / "config.json", "h100", tokens=4096)
    with pytest.raises(ValueError, match=r"only a config\.json"):
        model.generate([[1]], 1)


def test_a_folder_without_weights_may_hold_other_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": 1}))
    for name in ("README.md", "tokenizer.json", "model.safetensors.index.json"):
        (tmp_path / name).write_text("{}")
    layer = 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
    want = 2 * (layer + 2 * 128256 * 8192 + 3 * 8192)
    assert maxjax.dry_run(tmp_path, "h100").weight_bytes == want


def test_a_loaded_model_is_built_anew_for_the_cards(tmp_path):
    model = models.load(tiny.save(tmp_path), dtype="bfloat16", quantize="q8_0")
    report = maxjax.dry_run(model, "h100", tokens=200, batch=5)
    sizes = {name: x.size for name, x in tiny.WEIGHTS.items()}
    blocks = {name: size for name, size in sizes.items() if tiny.SHAPES[name][1:] == (32,)}
    floats = sum(sizes.values()) - sum(blocks.values())
    assert report.weight_bytes == sum(blocks.values()) // 32 * 34 + 2 * floats
    assert "bf16" in factor_dtypes(report)
    tiny.assert_right([7], models.load(tmp_path).generate([[7]], 1, logprobs=True)[0])


@pytest.mark.parametrize("length", [511, 4095, 4096])
@pytest.mark.parametrize("is_paged", [False, True])
def test_attention_over_a_cache_holds_no_square(is_paged, length):
    def paged(pool, x, *batch):
        F.paged_store(pool, x, *batch, at=0)
        F.paged_store(pool, x, *batch, at=1)
        return F.paged_attention(x, pool, pool, *batch, keys_at=0, values_at=1)

    def by_rows(keys, values, x, span):
        cache = nn.KVCache.tree_unflatten(((x.device,), (16,)), ([[keys, values]], [span]))
        return cache.attend(0, x, x, x)

    if is_paged:
        pool = on_card("bfloat16", 1024, 2, 16, 16, 128).as_buffer()
        batch = on_card("int32", 2, 512), on_card("int32", 2), on_card("int32", 3)
        report = compile_for_h100(paged, pool, on_card("bfloat16", 2 * length, 16, 128), *batch)
    else:
        buffer, x = (
            on_card("bfloat16", 32, 128, 8191).as_buffer(),
            on_card("bfloat16", 2, length, 16, 128),
        )
        report = compile_for_h100(by_rows, buffer, buffer, x, on_card("int32", 2, 2))
    assert report.scratch_bytes < 256 * MIB
    assert factor_dtypes(report) == {"bf16"}


def test_top_p_is_no_loop():
    report = compile_for_h100(
        lambda x, key: F.sample(x, top_p=0.9, key=key),
        on_card("float32", 8, 50_000),
        on_card("uint32", 2),
    )
    assert " while(" not in report.text


def test_it_needs_no_variable_and_changes_nothing_for_the_process(tmp_path):
    script = """if True:
        import os, jax, maxjax
        model = maxjax.compile(lambda x: x @ x, maxjax.TensorType("float32", [64, 64]))
        state = lambda: (dict(os.environ), dict(jax.config.values), jax.devices())
        x = maxjax.Tensor.ones([64, 64])
        model(x)
        before = state()
        assert all(maxjax.dry_run(model, "h100").launches for _ in range(2))
        assert state() == before and maxjax.driver.accelerator_count() == 0
        assert model(x)[0, 0].item() == 64 and maxjax.Tensor([1]).device.is_host
    """
    plain = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment = plain | {"MAXJAX_CACHE": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-Werror::UserWarning", "-c", script],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
