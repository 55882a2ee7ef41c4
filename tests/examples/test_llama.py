import json

import _generation
import llama
import numpy as np
import pytest

from maxjax import DType
from tests.models.tiny_gpt2 import END, byte_tokenizer, greedy_text, torch, transformers

SIZES = {
    "vocab_size": 257,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 24,
    "eos_token_id": END,
}


def save_tiny_llama(folder, **options):
    """Saves bfloat16 weights, and returns the model that they give in float32."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def largest_difference(decoder, reference, prompt, count):
    """Generates through the cache, and compares the logits with one pass over the whole text."""
    seen = []

    def choose(logits):
        seen.append(logits)
        return logits.argmax()

    tokens = list(_generation.Generator(decoder).generate(prompt, count, choose))
    want = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return np.abs(np.stack(seen) - want.detach().numpy()).max()


def test_logits_match_up_to_the_last_position(tmp_path):
    options = {"head_dim": 8, "rope_theta": 50.0, "attention_bias": True, "mlp_bias": True}
    reference = save_tiny_llama(tmp_path, **options)
    decoder = llama.Llama(tmp_path, DType.float32)
    assert largest_difference(decoder, reference, [3, 1, 4, 1, 5], 20) < 1e-3


def test_bfloat16_is_the_default_and_stays_close(tmp_path):
    reference = save_tiny_llama(tmp_path, num_hidden_layers=1)
    decoder = llama.Llama(tmp_path)
    assert {weight.dtype for _, weight in decoder.model.parameters} == {DType.bfloat16}
    assert largest_difference(decoder, reference, [3, 1, 4], 1) < 0.1


def test_prints_the_text_of_transformers_with_tied_weights(tmp_path, capsys):
    reference = save_tiny_llama(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    flags = ["--prompt", "Hello", "--max-new-tokens", "8", "--dtype", "float32"]
    llama.main(["--model", str(tmp_path), *flags])
    assert capsys.readouterr().out == greedy_text(reference, tmp_path, "Hello", 8) + "\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is 'linear'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
        ({"num_hidden_layers": 2}, r"layers\.1\..* missing"),
    ],
)
def test_what_is_not_implemented_is_refused_in_one_line(tmp_path, change, message):
    save_tiny_llama(tmp_path, num_hidden_layers=1)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=message) as caught:
        llama.main(["--model", str(tmp_path)])
    assert "\n" not in str(caught.value)
