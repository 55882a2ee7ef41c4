"""What the examples make of the files in a model's folder."""

import json

import _chat
import _common
import embeddings
import gpt2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.tiny_gpt2 import END, byte_tokenizer, save_tiny_gpt2, transformers

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "no"}]


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ bos_token is defined }} {{ pad_token }}",
        "{% for m in messages %}{% generation %}\n{{ m.content }}\n{% endgeneration %}{% endfor %}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=1, sort_keys=true) }}",
    ],
)
def test_templates_render_as_in_transformers(tmp_path, template):
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), pad_token="<p>", chat_template=template
    )
    reference.save_pretrained(tmp_path)
    want = reference.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert _chat.folder_template(tmp_path)(MESSAGES) == want


def test_a_broken_template_is_one_line(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ 'a' + messages }}")
    with pytest.raises(SystemExit, match="the chat template failed: can only concatenate"):
        _chat.folder_template(tmp_path)(MESSAGES)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_turn_ends_at_the_tokenizers_end(tmp_path, name):
    text = json.dumps({"eos_token": {"content": "<|endoftext|>"}}, indent=1)
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert _chat.turn_ends(tmp_path, byte_tokenizer()) == [END]


def test_any_failure_of_a_download_is_one_line(monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("403 Forbidden\nand more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(SystemExit, match=r"could not be downloaded: 403 Forbidden$"):
        _common.model_folder("some/model")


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
