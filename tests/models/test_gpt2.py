import json
import re

import numpy as np
import pytest

from maxjax import Tensor, models
from maxjax.driver import CPU
from maxjax.nn.kv_cache import KVCache
from tests.models.decoding import largest_difference
from tests.models.tiny_gpt2 import (
    greedy_text,
    save_tiny_gpt2,
    torch,
    transformers,
)
from tests.support import assert_same, counting_compiles

_common, _text, gpt2 = map(pytest.importorskip, ["_common", "_text", "gpt2"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, save_tiny_gpt2(folder)


def run(capsys, model, prompt, count, *flags):
    capsys.readouterr()
    gpt2.main(["--model", str(model), "--prompt", prompt, "--max-new-tokens", str(count), *flags])
    return capsys.readouterr()


@pytest.mark.parametrize(("length", "count"), [(1, 40), (16, 25), (33, 8), (40, 1)])
def test_logits_match_up_to_the_last_position(tiny, length, count):
    assert largest_difference(gpt2.GPT2(tiny[0]), tiny[1], list(range(length)), count) < 1e-4


def test_options_of_the_config_and_bfloat16_weights(tmp_path):
    options = {"activation_function": "gelu", "n_inner": 10, "tie_word_embeddings": False}
    options |= {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    reference = save_tiny_gpt2(tmp_path, torch.bfloat16, **options)
    assert {w.dtype.name for w in _common.load_weights(tmp_path).values()} == {"bfloat16"}
    assert largest_difference(gpt2.GPT2(tmp_path), reference, [3, 1, 4], 1) < 1e-4


def test_no_token_compiles(tiny, capsys, monkeypatch):
    counts, add = [], models.TextStream.add
    monkeypatch.setattr(
        models.TextStream, "add", lambda *xs: counts.append(len(compiles)) or add(*xs)
    )
    with counting_compiles() as compiles:
        run(capsys, tiny[0], "naïve 猫", 30)
    assert counts == counts[:1] * 30


def test_the_parts_of_a_block_add_up_to_the_whole(tiny):
    folder, reference = tiny
    x = np.random.default_rng(0).normal(size=(5, 24)).astype(np.float32)
    parts = [gpt2.Block(gpt2.Checkpoint(folder), 1, CPU(), part, 2) for part in range(2)]
    x_ = Tensor(x[None], device=CPU())

    def attention(part):
        return part.attention(x_, KVCache(2, 2, 6, 5, device=CPU()))

    block, rows = reference.transformer.h[1], torch.tensor(x[None])
    for got, want in [
        (sum(map(attention, parts)), block.attn(block.ln_1(rows))[0]),
        (sum(part.mlp(x_) for part in parts), block.mlp(block.ln_2(rows))),
    ]:
        assert_same(got, want.detach().numpy(), atol=1e-4)


def test_prints_the_text_of_transformers_and_a_report(tiny, capsys):
    folder, reference = tiny
    output = run(capsys, folder, "naïve 猫", 30)
    assert output.out == greedy_text(reference, folder, "naïve 猫", 30) + "\n"
    assert re.fullmatch(r"compile and prefill: [\d.]+ s; 30 tokens, [\d.]+ tokens/s\n", output.err)


def test_a_token_that_the_model_lacks(tiny):
    with pytest.raises(SystemExit, match="token 257, but the model knows only 257"):
        _text.check_prompt(gpt2.GPT2(tiny[0]), [1, 257], 1)


def test_no_new_tokens(tiny, capsys):
    assert run(capsys, tiny[0], "Hi", 0).out == "Hi\n"


def test_stops_after_an_end_token(tiny, capsys, monkeypatch):
    monkeypatch.setattr(_text, "end_tokens", lambda folder: range(257))
    assert run(capsys, tiny[0], "Hi", 9).err.endswith("; 1 tokens\n")


def test_end_tokens_come_from_the_generation_config_if_there_is_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    assert _text.end_tokens(tmp_path) == [0]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    assert _text.end_tokens(tmp_path) == [1, 2]


def test_a_seed_repeats_a_run_that_draws(tiny, capsys):
    first, again, other = (
        run(capsys, tiny[0], "Hi", 20, "--top-k=50", f"--seed={n}").out for n in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt", "x" * 41], "41 tokens, but the model takes 1 to 40"),
        (["--prompt", "x" * 38], "at most 3, got 4"),
        (["--temperature", "-1"], "--temperature must be 0 or more"),
        (["--model", "./no-such-folder"], "does not exist"),
        (["--model", "not/a/model/name"], "could not be downloaded"),
    ],
)
def test_one_line_errors(tiny, capsys, flags, message):
    with pytest.raises(SystemExit, match=message) as caught:
        run(capsys, tiny[0], "Hi", 4, *flags)
    assert "\n" not in str(caught.value)


def test_a_folder_that_holds_something_else(tmp_path, capsys):
    def assert_fails(message):
        with pytest.raises(SystemExit, match=message):
            run(capsys, tmp_path, "Hi", 4)

    assert_fails("has no config.json")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert_fails("type is 'bert'")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "activation_function": "relu"}')
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert_fails("cannot read .*model.safetensors")


@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_real_models_give_the_text_of_transformers(name, capsys):
    folder = _common.model_folder(name)
    reference = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    for prompt in [
        "The meaning of life is",
        "def fibonacci(n):\n",
        "日本の首都は東京です。Café 🙂",
    ]:
        assert (
            run(capsys, folder, prompt, 32).out == greedy_text(reference, folder, prompt, 32) + "\n"
        )
