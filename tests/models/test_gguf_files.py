"""Each key and tensor of a GGUF file is applied, or refused by name."""

import gguf
import numpy as np
import pytest

from maxjax import MaxjaxError, models
from tests.models.tiny_gguf import save_gguf
from tests.models.tiny_gpt2 import byte_tokenizer
from tests.models.tiny_llama import BLOCKS, EXPERTS, LLAMA3, largest_difference, save_tiny_llama

pytestmark = pytest.mark.bulk

YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 8}
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 3.0,
    "rope.scaling.original_context_length": 8,
}


def one_layer(folder, **options):
    return save_tiny_llama(folder, num_hidden_layers=1, head_dim=8, **options)


def loaded(folder, model, **changes):
    floats = gguf.GGMLQuantizationType.F32
    save_gguf(folder / "a.gguf", model, byte_tokenizer(), floats, **changes)
    return models.load(folder / "a.gguf")


@pytest.mark.parametrize(
    ("kind", "options", "encoding", "devices"),
    [
        ("llama", {"rope_parameters": LLAMA3}, "Q4_0", 2),
        ("qwen2", {}, "F16", 1),
        ("qwen3", {"tie_word_embeddings": True}, "Q8_0", 1),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, "Q5_1", 1),
        ("gemma3_text", {"sliding_window": 3, "query_pre_attn_scalar": 16}, "F32", 1),
    ],
)
def test_each_architecture_is_its_dequantized_weights(tmp_path, kind, options, encoding, devices):
    layers = 6 if "gemma" in kind else 1
    reference = save_tiny_llama(tmp_path, kind, num_hidden_layers=layers, **BLOCKS, **options)
    divisors, path = None, tmp_path / "a.gguf"
    if kind == "llama":
        plain = np.float32(50.0 ** -(np.arange(8) / 8))
        divisors = plain / reference.model.rotary_emb.inv_freq.numpy()
    save_gguf(path, reference, byte_tokenizer(), gguf.GGMLQuantizationType[encoding], divisors)
    assert largest_difference(models.load(path, devices=devices), reference, [12], 1) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "rotary"),
    [
        ({"rope.scale_linear": 3.0}, {"rope_type": "linear", "factor": 3.0}),
        (
            {"rope.scale_linear": 9.0, "rope.scaling.factor": 3.0},
            {"rope_type": "linear", "factor": 3.0},
        ),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 3.0}, {"rope_type": "default"}),
        (YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.5}, YARN | {"attention_factor": 1.5}),
        (
            YARN_KEYS | {"rope.scaling.attn_factor": 2.0},
            YARN | {"attention_factor": 2 + 0.2 * float(np.log(3))},
        ),
    ],
)
def test_rotary_keys(tmp_path, keys, rotary):
    model = one_layer(tmp_path, rope_parameters={"rope_theta": 50.0, **rotary})
    got, want = loaded(tmp_path, model, keys=keys).config.layers[0].rotary, model.model.rotary_emb
    np.testing.assert_allclose(got.frequencies, want.inv_freq.numpy(), rtol=1e-6)
    assert got.gain == pytest.approx(want.attention_scaling)


def test_each_bias_and_scale_counts_by_itself(tmp_path):
    model = one_layer(tmp_path, attention_bias=True, mlp_bias=True)
    layer = model.model.layers[0]
    for projection in (layer.self_attn.o_proj, layer.mlp.up_proj):
        projection.bias.data.zero_()

    def edit(tensors):
        del tensors["blk.0.attn_output.bias"], tensors["blk.0.ffn_up.bias"]
        for name in ("blk.0.ffn_up", "output"):
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"] / 8
            tensors[f"{name}.scale"] = np.float32([8])

    assert largest_difference(loaded(tmp_path, model, edit=edit), model, count=1) < 1e-3


def test_what_nothing_reads_is_refused(tmp_path):
    model = one_layer(tmp_path)
    for key, value in {
        "rope.dimension_count": 4,
        "attention.causal": False,
        "attention.sliding_window": 4,
        "final_logit_softcapping": 30.0,
    }.items():
        with pytest.raises(MaxjaxError, match=key):
            loaded(tmp_path, model, keys={key: value})
    for name in ("blk.0.attn_norm.bias", "blk.1.ffn_up.weight", "token_embd.scale"):
        with pytest.raises(MaxjaxError, match=f"not applied: '{name}'"):
            loaded(tmp_path, model, edit=lambda x, name=name: x.update({name: np.float32([2])}))
    idle = {"expert_count": 0, "expert_shared_feed_forward_length": 0, "vocab_size": 257}
    loaded(tmp_path, model, keys={"rope.dimension_count": 8, **idle})


def test_a_folder_with_a_gguf_file_beside_a_configuration(tmp_path):
    model = one_layer(tmp_path)
    save_gguf(tmp_path / "a.gguf", model, byte_tokenizer(), gguf.GGMLQuantizationType.F32)
    (tmp_path / "model.safetensors").unlink()
    assert largest_difference(models.load(tmp_path), model, count=1) < 1e-3
