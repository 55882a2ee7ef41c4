"""Small random language models from `transformers`, and how far maxjax's are from them."""

import numpy as np

from tests.models.tiny_gpt2 import END, byte_tokenizer, torch, transformers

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
BLOCKS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STRETCH = {"factor": 3.0, "original_max_position_embeddings": 8, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.3, "high_freq_factor": 1.0, **STRETCH}


def save_tiny_llama(folder, kind="llama", dtype=torch.bfloat16, **options):
    """Saves 16-bit weights, and returns the model that they give in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return reference_in(folder)


def reference_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def largest_difference(model, reference, lengths=(5,), count=3):
    """Compares the log-probabilities of drawn tokens with one pass over each whole text."""
    prompts = [np.random.default_rng(n).integers(0, 256, n).tolist() for n in lengths]
    results = model.generate(prompts, count, temperature=2, seed=0, logprobs=True)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + result.tokens[:-1]])).logits
        rows = logits[0, len(prompt) - 1 :].log_softmax(-1).numpy()
        errors += list(rows[np.arange(len(rows)), result.tokens] - result.logprobs)
    return np.abs(errors).max()
