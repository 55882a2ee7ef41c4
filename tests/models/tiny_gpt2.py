"""A small random GPT-2 from `transformers`, in the files of a real one."""

import pytest

from tests.language.tiny import END, byte_tokenizer

torch = pytest.importorskip("torch")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")


def save_tiny_gpt2(folder, dtype=torch.float32, **options):
    """Returns the model, in float32."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 40, "n_embd": 24, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(
        **{**sizes, "bos_token_id": END, "eos_token_id": END, **options}
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():  # biases and norms start as zeros and ones
        torch.nn.init.normal_(parameter, std=0.5)
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model.float()


def greedy_text(model, folder, prompt, count):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return tokenizer.decode(tokens[0].tolist())
