"""Tiny models of `max.nn` layers against transformers."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from maxjax import DType
from maxjax import functional as F
from maxjax.graph import nn
from tests.porting import architectures, paged_models
from tests.porting.layers import DEVICES, F32

pytestmark = pytest.mark.torch

WORDS, WIDTH, HEADS, UNITS = SIZES = 50, 32, 4, 48
LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "truncate": True}
YARN |= {"beta_fast": 4.0, "beta_slow": 1.0, "original_max_position_embeddings": 16}
OPTIONS = {
    "llama": {"head_dim": 16},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, **LAYER_TYPES},
    "olmo2": {},
    "qwen3_moe": {"head_dim": 16, "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 24, "norm_topk_prob": True},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN, **LAYER_TYPES},
}


def tiny(kind, **options):
    """Returns a model of transformers, whose weights are all exact in bfloat16."""
    import torch
    import transformers

    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": UNITS}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    usual = {"rms_norm_eps": 1e-6, "max_position_embeddings": 64, "tie_word_embeddings": False}
    usual |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes | usual | OPTIONS[kind] | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.float().named_parameters():
        mean = float("norm" in name and kind != "gemma3_text")
        parameter.data = (torch.randn_like(parameter) * 0.25 + mean).bfloat16().float()
    return model.eval()


def state_of(model):
    state = {}
    for name, tensor in model.state_dict().items():
        name = name.removeprefix("model.").replace("mlp.router", "mlp.gate")
        name, array = name.replace("mlp.gate.", "mlp.gate.gate_score."), tensor.numpy()
        if model.config.model_type == "qwen3_moe" and ".experts." in name:
            start, _, stack = name.rpartition(".")
            names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for number, own in enumerate(array):
                for part, matrix in zip(names, np.split(own, len(names)), strict=True):
                    state[f"{start}.{number}.{part}.weight"] = matrix
        else:
            state[name] = array
    return state


def compiled(config, params, state):
    if config.model_type == "olmo2":
        with F.lazy():
            module = architectures.Olmo2(config, params)
        return module.compile(*paged_models.input_types(params), weights=state).model
    if config.model_type == "llama":
        rope = architectures.rotary(config, config.rope_parameters)
        decoder = paged_models.llama(SIZES, params, rope, params.n_devices > 1)
    else:
        decoder = architectures.Decoder(config, params)
    dtypes = {name: weight.dtype for name, weight in decoder.raw_state_dict().items()}
    assert (DType.bfloat16 in dtypes.values()) == (config.model_type not in ("llama", "qwen3"))
    return paged_models.load_decoder(decoder, {x: state[x].astype(dtypes[x].dtype) for x in state})


@pytest.mark.bulk
@pytest.mark.parametrize(
    ("kind", "devices"),
    [(kind, n) for kind in OPTIONS for n in (1, 2) if (kind, n) != ("olmo2", 2)],
)
def test_gives_the_logits_of_transformers_as_one_program(kind, devices):
    import torch

    reference, texts = tiny(kind), paged_models.draw_texts(WORDS)
    with torch.no_grad():
        expected = [reference(torch.from_numpy(x)[None]).logits[0].numpy() for x in texts]
    head_dim = OPTIONS[kind].get("head_dim", WIDTH // HEADS)
    params = nn.KVCacheParams(F32, 2, head_dim, 2, DEVICES[:devices], page_size=paged_models.PAGE)
    model = compiled(reference.config, params, state_of(reference))
    paged_models.assert_logits(model, params, texts, expected)
    assert "is 1 XLA program" in model.explain()


@pytest.fixture
def example(alias):
    path = Path(__file__).parents[2] / "examples/max_style_llama.py"
    spec = importlib.util.spec_from_file_location("max_style_llama", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.bulk
@pytest.mark.parametrize(("devices", "is_tied"), [(1, False), (2, True)])
def test_the_example_gives_the_greedy_tokens_of_transformers(example, tmp_path, devices, is_tied):
    scaling = {"rope_type": "llama3", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    scaling |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    options = {"rope_parameters": scaling, "max_position_embeddings": 256, "eos_token_id": 3}
    tiny("llama", tie_word_embeddings=is_tied, **options).bfloat16().save_pretrained(tmp_path)
    # The last crosses a page while it decodes.
    prompts = [np.random.default_rng(n).integers(4, WORDS, n).tolist() for n in (5, 1, 124)]
    generator = example.Generator(tmp_path, DEVICES[:devices], len(prompts), 134)
    assert generator.generate(prompts, 10) == example.reference(tmp_path, prompts, 10)
    assert "is 1 XLA program" in generator.model.explain()
    assert generator.manager.get_num_used_pages(0) == 0


def test_the_example_refuses_what_it_would_not_apply(example, tmp_path):
    tiny("llama", attention_bias=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="attention_bias must be False"):
        example.Generator(tmp_path, DEVICES[:1], 1, 8)


@pytest.mark.download
@pytest.mark.parametrize("devices", [1, 3])
def test_the_example_gives_smollm2s_tokens(launch, capsys, devices):
    path = Path(__file__).parents[2] / "examples/max_style_llama.py"
    launch(path, "--compare", "--max-new-tokens", 16, "--devices", devices)
    assert "the tokens are those of transformers" in capsys.readouterr().out
