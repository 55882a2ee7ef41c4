"""Each key and tensor of a GGUF file is applied, or refused by name."""

import _gguf
import gguf
import llama
import numpy as np
import pytest

from tests.examples.test_llama import save_tiny_llama
from tests.examples.tiny_gguf import save_gguf
from tests.models.decoding import largest_difference
from tests.models.tiny_gpt2 import byte_tokenizer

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
    return llama.Llama(folder / "a.gguf")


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
    decoder, want = loaded(tmp_path, model, keys=keys), model.model.rotary_emb
    np.testing.assert_allclose(decoder.frequencies, want.inv_freq.numpy(), rtol=1e-6)
    assert decoder.gain == pytest.approx(want.attention_scaling)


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

    assert largest_difference(loaded(tmp_path, model, edit=edit), model, [3, 1, 4], 1) < 1e-3


def test_what_nothing_reads_is_refused(tmp_path):
    model = one_layer(tmp_path)
    for key, value in {
        "rope.dimension_count": 4,
        "attention.causal": False,
        "attention.sliding_window": 4,
        "final_logit_softcapping": 30.0,
    }.items():
        with pytest.raises(SystemExit, match=key):
            loaded(tmp_path, model, keys={key: value})
    for name in ("blk.0.attn_norm.bias", "blk.1.ffn_up.weight", "token_embd.scale"):
        with pytest.raises(SystemExit, match=f"does not apply the model's '{name}'"):
            loaded(tmp_path, model, edit=lambda x, name=name: x.update({name: np.float32([2])}))
    loaded(tmp_path, model, keys={"rope.dimension_count": 8, "expert_count": 0, "vocab_size": 257})


@pytest.mark.parametrize(
    ("own", "ids"),
    [
        ({"pre": "llama-v3"}, [4, 2, 0]),
        ({"pre": "deepseek-r1-qwen"}, [0, 0, 0, 0]),
        ({"pre": "phi-2", "add_eos_token": True}, [3, 5]),
        ({}, [2, 0]),
    ],
)
def test_pre_tokenizers_by_any_name(own, ids):
    tokens, merges = ["1", "11", "111", "1111", "<b>", "<e>"], ["1 1", "11 11", "11 1"]
    own = own | {"model": "gpt2", "tokens": tokens, "merges": merges}
    own |= {"bos_token_id": 4, "eos_token_id": 5}
    tokenizer = _gguf.read_tokenizer({f"tokenizer.ggml.{key}": x for key, x in own.items()})
    assert tokenizer.encode("1111").ids == ids
