"""What the examples make of the files in a model's folder."""

import json

import embeddings
import gpt2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.tiny_gpt2 import save_tiny_gpt2


def test_gpt2_reads_or_refuses_each_tensor(tmp_path):
    save_tiny_gpt2(tmp_path)
    state = load_file(path := tmp_path / "model.safetensors")
    table = state["transformer.wte.weight"]
    save_file(state | {"lm_head.weight": -table, "transformer.h.0.attn.bias": table}, path)
    np.testing.assert_array_equal(gpt2.GPT2(tmp_path).head, -table)
    for change, message in [
        ({"transformer.h.2.ln_1.bias": table}, "does not apply the model's 'h.2.ln_1.bias'"),
        ({"wte.weight": table}, "which are the same weight"),
        ({"transformer.wte.weight": table.astype(np.int8)}, "'wte.weight' is int8"),
    ]:
        save_file(state | change, path)
        with pytest.raises(SystemExit, match=message):
            gpt2.GPT2(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pooling_mode_cls_token"),
        ("modules.json", [{"type": "models.Dense", "path": "2_Dense"}], "the Dense step"),
        (
            "config.json",
            {"model_type": "bert", "hidden_act": "gelu", "is_decoder": True},
            "is_decoder",
        ),
        ("config.json", [], "cannot read .*config.json"),
        ("other.json", {}, "lacks hidden_size"),
    ],
)
def test_an_encoder_of_another_kind_is_refused(tmp_path, name, contents, message):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_act": "gelu"}))
    (tmp_path / name).write_text(json.dumps(contents))
    with pytest.raises(SystemExit, match=message):
        embeddings.load_encoder(tmp_path)
