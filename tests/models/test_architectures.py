"""Each architecture in a folder, tiny and random, against transformers."""

import json
import pickle

import gguf
import jax
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import maxjax
from maxjax import DType, models, nn
from maxjax.driver import CPU
from maxjax.ops._tuned.native.library import choose_kernels
from tests.models.tiny_gpt2 import torch, transformers
from tests.models.tiny_llama import (
    BLOCKS,
    EXPERTS,
    LLAMA3,
    STRETCH,
    largest_difference,
    reference_in,
    save_tiny_llama,
)

pytestmark = pytest.mark.bulk

LONG, LENGTHS = {"max_position_embeddings": 320}, (1, 2, 15, 16, 17, 100, 300)
GEMMA = {
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 20,
    "final_logit_softcapping": 3.0,
}
ARCHITECTURES = [
    ("llama", {"rope_theta": 50.0, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 20, "dtype": torch.float16}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}}),
    ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "dtype": torch.float32}),
    ("gemma3_text", GEMMA),
]


@pytest.mark.parametrize(("kind", "options"), ARCHITECTURES)
def test_prompts_of_any_length_in_one_call(tmp_path, kind, options):
    reference = save_tiny_llama(tmp_path, kind, **BLOCKS, **LONG, **options)
    model = models.load(tmp_path)
    assert largest_difference(model, reference, LENGTHS) < 1e-3
    stored = DType(str(options.get("dtype", torch.bfloat16)).removeprefix("torch."))
    assert {weight.dtype for _, weight in model.module.parameters} == {stored}
    tokens = np.arange(40).reshape(2, 20)
    want = reference(torch.tensor(tokens)).logits.detach()
    whole = model.module.compile(maxjax.TensorType("int64", ["batch", "length"]))
    np.testing.assert_allclose(whole(tokens), want, atol=1e-3)


@pytest.mark.parametrize(("count", "which"), [(2, 0), (3, 4), (4, 5)])
def test_devices_share_one_program_whether_or_not_the_sizes_divide(tmp_path, count, which):
    kind, options = ARCHITECTURES[which]
    reference = save_tiny_llama(tmp_path, kind, **BLOCKS, **LONG, **options)
    model = models.load(tmp_path, devices=[CPU(i) for i in range(1, count + 1)])
    assert largest_difference(model, reference, LENGTHS[::2]) < 1e-3
    assert "is 1 XLA program" in model.explain()
    with pytest.raises(IndexError, match="257"):
        model.module(np.array([[257]]))


@pytest.mark.skipif(not choose_kernels()[0] or jax.default_backend() != "cpu", reason="no kernels")
@pytest.mark.parametrize(
    ("count", "used", "normalizes"), [(128, 8, True), (16, 3, False), (8, 2, True)]
)
def test_experts_give_the_same_bits_in_any_company(tmp_path, count, used, normalizes):
    options = {"num_experts": count, "num_experts_per_tok": used, "norm_topk_prob": normalizes}
    save_tiny_llama(tmp_path, "qwen3_moe", **BLOCKS | {"hidden_size": 128}, **EXPERTS | options)
    prompts, choices = (
        [[n, 2, n] for n in range(20)],
        {"temperature": 3, "seed": 1, "logprobs": True},
    )
    model = models.load(tmp_path, quantize="q4_0", cache_tokens=640)
    alone = [model.generate([prompt], 12, **choices)[0] for prompt in prompts[:4]]
    assert model.generate(prompts, 12, **choices)[:4] == alone


def test_without_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXJAX_KERNELS", "off")
    reference = save_tiny_llama(tmp_path, "qwen3_moe", norm_topk_prob=True, **EXPERTS, **LONG)
    assert largest_difference(models.load(tmp_path), reference, LENGTHS) < 1e-3


@pytest.mark.parametrize(("kind", "devices"), [("llama", 1), ("qwen3_moe", 2)])
def test_quantizing_at_load(tmp_path, kind, devices):
    options = EXPERTS if "moe" in kind else {"tie_word_embeddings": True}
    reference = save_tiny_llama(tmp_path, kind, num_hidden_layers=1, **BLOCKS, **options)
    encoding = gguf.GGMLQuantizationType.Q4_0
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            blocks = gguf.quantize(weight.detach().numpy(), encoding)
            weight.data = torch.tensor(gguf.dequantize(blocks, encoding))
    model = models.load(tmp_path, quantize="q4_0", devices=devices)
    assert largest_difference(model, reference) < 1e-2  # the kernel rounds its inputs to 16 bits


def edited(folder, change, without=()):
    given = json.loads((path := folder / "config.json").read_text()) | change
    path.write_text(json.dumps({name: x for name, x in given.items() if name not in without}))


YARN = {"type": "yarn", "original_max_position_embeddings": 8}
OLD_GEMMA = {
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 30,
    "rope_theta": 70,
    "sliding_window": 3,
    "sliding_window_pattern": 2,
}


@pytest.mark.parametrize(
    ("kind", "change", "length"),
    [
        ("mistral", {"sliding_window": 2, "layer_types": GEMMA["layer_types"]}, 24),
        ("llama", {"sliding_window": 2, "rope_parameters": LLAMA3}, 24),
        ("llama", {"rope_parameters": {"rope_type": "yarn", **STRETCH}}, 24),
        ("llama", {"rope_scaling": YARN | {"factor": None}}, 24),
        ("qwen2", {"rope_scaling": YARN | {"factor": 5.0}, "rope_theta": 50.0}, 40),
        ("gemma3_text", OLD_GEMMA, 24),
    ],
)
def test_an_edited_configuration_means_what_it_does_to_transformers(tmp_path, kind, change, length):
    save_tiny_llama(tmp_path, kind, head_dim=8)
    edited(tmp_path, change, ["layer_types", "rope_parameters"] * (change is OLD_GEMMA))
    model = models.load(tmp_path)
    assert model.max_tokens == length + 1
    assert largest_difference(model, reference_in(tmp_path), [length], 1) < 1e-3


def test_experts_that_are_saved_as_stacks(tmp_path):
    reference = save_tiny_llama(tmp_path, "qwen3_moe", num_hidden_layers=1, **EXPERTS)
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    assert largest_difference(models.load(tmp_path), reference, count=1) < 1e-3


def test_the_text_model_of_a_gemma_that_sees_too(tmp_path):
    text = save_tiny_llama(tmp_path, "gemma3_text", head_dim=8, **GEMMA).config.to_dict()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2, **sizes}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    assert largest_difference(models.load(tmp_path), whole, [12], 1) < 1e-3


def test_the_module_steps_through_a_cache_and_is_saved(tmp_path):
    reference, prompts = save_tiny_llama(tmp_path), [[3, 1, 4, 1, 5], [9], [2, 6]]
    module = pickle.loads(pickle.dumps(models.load(tmp_path, dtype="float32").module))
    cache = module.new_cache(10, batch=3)
    module.compile(*cache.step_types).save(tmp_path / "step.maxjax")
    steps = nn.generate(maxjax.load(tmp_path / "step.maxjax"), prompts, cache, 6)
    for prompt, row in zip(prompts, zip(*steps, strict=True), strict=True):
        want = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert [*prompt, *row] == want[0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs a positive low_freq_factor"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
        ({"layer_types": ["chunked_attention"]}, "layer_types has 'chunked_attention'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "one set for all layers"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 4}, "6 heads are no multiple of its 4"),
        ({"hidden_size": "24"}, "hidden_size is '24', which is no int"),
        ({"intermediate_size": 21}, r"_proj.weight' is bfloat16\[.*20.*\], which is not"),
        ({"num_hidden_layers": 2}, r"layers\.1\..* missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, message):
    save_tiny_llama(tmp_path, num_hidden_layers=1)
    edited(tmp_path, change)
    with pytest.raises(maxjax.MaxjaxError, match=message):
        models.load(tmp_path)


def test_each_tensor_is_read_or_refused(tmp_path):
    save_tiny_llama(tmp_path, "qwen3_moe", num_hidden_layers=1, **EXPERTS)
    state = load_file(path := tmp_path / "model.safetensors")
    expert, norm = "model.layers.0.mlp.experts.{}.up_proj.weight".format, state["model.norm.weight"]
    for tensors, message in [
        (state | {"model.extra": norm.clone()}, "not applied: 'model.extra'"),
        (state | {"norm.weight": norm.clone()}, "which are the same weight"),
        (state | {"model.norm.weight": norm.to(torch.int8)}, "'norm.weight' is int8"),
        ({x: y for x, y in state.items() if x != expert(2)}, "missing for expert 2"),
        ({x: y for x, y in state.items() if x != expert(4)}, r"is bfloat16\[4, 32, 24\]"),
    ]:
        save_file(tensors, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
        with pytest.raises(maxjax.MaxjaxError, match=message):
            models.load(tmp_path)
    path.unlink()
    with pytest.raises(maxjax.MaxjaxError, match=r"holds no \.safetensors"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"top_p": 0.6, "temperature": 0.7},
        {"min_p": 0.3, "repetition_penalty": 3.0},
        {"top_k": 8, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 0.5, "temperature": 2.0},
    ],
)
def test_the_options_of_a_draw_mean_what_they_do_to_transformers(tmp_path, options):
    reference, options = (
        save_tiny_llama(tmp_path, num_hidden_layers=1),
        {"temperature": 1} | options,
    )
    likeliest = reference(torch.tensor([[7]])).logits[0, 0].topk(4).indices.tolist()
    prompt = [*likeliest, 7]
    output = reference.generate(
        torch.tensor([prompt]),
        **{"top_k": 0} | options,
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    want = output.scores[0][0].softmax(-1).numpy()
    results = models.load(tmp_path).generate([prompt] * 3000, 1, seed=range(3000), **options)
    shares = np.bincount([x.tokens[0] for x in results], minlength=257) / 3000
    assert not shares[want == 0].any() and shares[want > 0.004].all()
    np.testing.assert_allclose(shares, want, atol=0.03)
