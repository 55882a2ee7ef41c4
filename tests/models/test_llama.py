"""The real SmolLM2, against transformers."""

import json

import gguf
import llama
import pytest

from maxjax import models
from maxjax.models._vocabulary import Vocabulary
from tests.models.tiny_gguf import save_gguf
from tests.models.tiny_gpt2 import torch, transformers
from tests.models.tiny_llama import largest_difference, reference_in

pytestmark = pytest.mark.download

PROMPTS = ["Once upon a time, in a small town", "def fibonacci(n):\n", "日本の首都は 1234"]
CHAT = [{"role": "user", "content": "Name three rivers."}]


def assert_greedy_tokens_agree(model, reference, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    encoded = [*map(tokenizer.encode, PROMPTS), chat]
    for ids, result in zip(encoded, model.generate([*PROMPTS, CHAT], 40), strict=True):
        want = reference.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)
        assert result.tokens == want[0, len(ids) :].tolist()
        assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)


def test_text_is_split_as_in_transformers():
    folder, text = models.locate(llama.DEFAULT_MODEL), "Steps:\n\n1. Add  2½ cups<|im_end|>"
    want = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert Vocabulary.of_folder(folder).encode(text) == want


def test_safetensors():
    folder, model = models.locate(llama.DEFAULT_MODEL), models.load(llama.DEFAULT_MODEL)
    assert_greedy_tokens_agree(model, reference := reference_in(folder), folder)
    assert largest_difference(model, reference, [1, 300], 16) < 1e-3


@pytest.mark.parametrize("encoding", ["F16", "Q8_0"])
def test_gguf(tmp_path, encoding):
    folder = models.locate(llama.DEFAULT_MODEL)
    reference, tokenizer = reference_in(folder), models.read_tokenizer(folder)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    keys = {"tokenizer.ggml.pre": "smollm", "tokenizer.chat_template": template}
    save_gguf(
        tmp_path / "a.gguf", reference, tokenizer, gguf.GGMLQuantizationType[encoding], keys=keys
    )
    assert_greedy_tokens_agree(models.load(tmp_path / "a.gguf"), reference, folder)
