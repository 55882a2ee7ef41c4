"""The real SmolLM2, against transformers."""

import _common
import llama
import pytest

from maxjax import DType
from tests.models.decoding import largest_difference
from tests.models.tiny_gpt2 import torch, transformers


@pytest.mark.download
def test_float32_logits_match_transformers():
    folder = _common.model_folder(llama.DEFAULT_MODEL)
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = _common.load_tokenizer(folder).encode("The capital of France is").ids
    error = largest_difference(llama.Llama(folder, DType.float32), reference, prompt, 16)
    print(f"largest difference: {error:.1e}")
    assert error < 1e-3
