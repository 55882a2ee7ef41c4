import io
import json

import _gguf
import gguf
import llama
import numpy as np
import pytest

from maxjax import DType
from maxjax.nn.generation import generate
from maxjax.nn.kv_cache import KVCache
from tests.examples.tiny_gguf import save_gguf
from tests.models.decoding import compiled, largest_difference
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


BLOCKS = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
STRETCH = {"factor": 3.0, "original_max_position_embeddings": 8, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.3, "high_freq_factor": 1.0, **STRETCH}


def save_tiny_llama(folder, kind="llama", **options):
    """Saves bfloat16 weights, and returns the model that they give in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_theta": 50.0, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", **STRETCH}}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}}),
    ],
)
def test_logits_match_up_to_the_last_position(tmp_path, kind, options):
    reference = save_tiny_llama(tmp_path, kind, head_dim=8, **options)
    decoder = llama.Llama(tmp_path, DType.float32)
    assert largest_difference(decoder, reference, [3, 1, 4, 1, 5], 20) < 1e-3


YARN = {"type": "yarn", "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("kind", "change", "length"),
    [
        (
            "mistral",
            {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"]},
            24,
        ),
        ("llama", {"sliding_window": 2}, 24),
        ("llama", {"rope_scaling": YARN | {"factor": None}}, 24),
        ("qwen2", {"rope_scaling": YARN | {"factor": 5.0}, "rope_theta": 50.0}, 40),
    ],
)
def test_an_edited_configuration_means_what_it_does_to_transformers(tmp_path, kind, change, length):
    save_tiny_llama(tmp_path, kind, head_dim=8)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    decoder = llama.Llama(tmp_path, DType.float32)
    assert decoder.max_positions == length
    assert largest_difference(decoder, reference, [3, 1, 4, 1, 5], 1) < 1e-3


def test_a_batch_gives_the_tokens_of_transformers_for_each_prompt(tmp_path):
    reference, prompts = save_tiny_llama(tmp_path), [[3, 1, 4, 1, 5], [9], [2, 6]]
    decoder = llama.Llama(tmp_path, DType.float32)
    steps = generate(compiled(decoder), prompts, decoder.new_cache(10, batch=3), 6)
    for prompt, row in zip(prompts, zip(*steps, strict=True), strict=True):
        want = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert [*prompt, *row] == want[0].tolist()


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_gguf_file_gives_the_text_of_its_dequantized_weights(tmp_path, capsys, kind):
    options = {"rope_parameters": LLAMA3} if kind == "llama" else {"tie_word_embeddings": True}
    reference = save_tiny_llama(tmp_path, kind, num_hidden_layers=1, **BLOCKS, **options)
    divisors = np.float32(50.0 ** -(np.arange(4) / 4)) / reference.model.rotary_emb.inv_freq.numpy()
    path, encoding = tmp_path / "a.gguf", gguf.GGMLQuantizationType.Q4_0
    save_gguf(path, reference, byte_tokenizer(), encoding, divisors if kind == "llama" else None)
    assert largest_difference(llama.Llama(path), reference, [3, 1, 4, 1, 5], 1) < 1e-3
    want = greedy_text(reference, tmp_path, "Héllo", 8) + "\n"
    for model in ([str(path)], [str(tmp_path), "--quantize", "q4_0"]):
        llama.main(["--model", *model, "--prompt", "Héllo", "--max-new-tokens", "8"])
        assert capsys.readouterr().out == want


def test_sentence_pieces_merge_by_score_and_fall_back_to_bytes():
    tokens = ["<s>", "<0x21>", "▁", "a", "b", "ab", "▁a", "▁b"]
    own = {"model": "llama", "tokens": tokens, "scores": [0, 0, -9, -9, -9, -1, -2, -3]}
    own |= {"token_type": [3, 6, *[1] * 6], "bos_token_id": 0}
    tokenizer = _gguf.read_tokenizer({f"tokenizer.ggml.{k}": v for k, v in own.items()})
    assert tokenizer.encode("ab b!").ids == [0, 2, 5, 7, 1]
    assert tokenizer.decode([0, 2, 5, 7, 1]) == "ab b!"


def test_a_chat_follows_the_template_and_reads_its_start_once(tmp_path, capsys, monkeypatch):
    reference = save_tiny_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    text, replies, starts, feed = "", [], [], KVCache.feed
    for turn in ("Hi", "More"):
        text += f"u:{turn};a:"
        replies.append(greedy_text(reference, tmp_path, text, 4).removeprefix(text))
        text += replies[-1] + ";"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n"))
    monkeypatch.setattr(KVCache, "feed", lambda c, *xs: starts.extend(c.lengths) or feed(c, *xs))
    llama.main(["--model", str(tmp_path), "--chat", "--max-new-tokens", "4", "--dtype", "float32"])
    assert capsys.readouterr().out == "".join(reply + "\n" for reply in replies)
    assert [starts.count(position) for position in range(7)] == [1] * 7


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
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs a positive low_freq_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
        ({"layer_types": ["chunked_attention"]}, "layer_types has 'chunked_attention'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "one set for all layers"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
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
