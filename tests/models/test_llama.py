"""The real SmolLM2, against transformers."""

import _common
import gguf
import llama
import pytest

from maxjax import DType
from maxjax.nn.generation import generate
from tests.models.decoding import compiled, largest_difference
from tests.models.tiny_gpt2 import torch, transformers


@pytest.mark.download
def test_float32_logits_match_transformers():
    folder = _common.model_folder(llama.DEFAULT_MODEL)
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = _common.load_tokenizer(folder).encode("The capital of France is").ids
    error = largest_difference(llama.Llama(folder, DType.float32), reference, prompt, 16)
    print(f"largest difference: {error:.1e}")
    assert error < 1e-3


@pytest.mark.download
def test_q8_0_gives_the_tokens_of_its_dequantized_weights():
    folder, kind = _common.model_folder(llama.DEFAULT_MODEL), gguf.GGMLQuantizationType.Q8_0
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for matrix in (x for x in reference.parameters() if x.ndim == 2):
        blocks = gguf.quantize(matrix.detach().numpy(), kind)
        matrix.data = torch.tensor(gguf.dequantize(blocks, kind))
    prompt = _common.load_tokenizer(folder).encode("Once upon a time, in a small town").ids
    ours = llama.Llama(folder, encoding="q8_0")
    tokens = [x for (x,) in generate(compiled(ours), [prompt], ours.new_cache(64), 48)]
    want = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1)
    assert tokens == want.tolist()
