"""GPT-2 as a program for MAX: `python -m maxjax examples/max_style_gpt2.py --prompt TEXT`.

Nothing here names maxjax. The weights come from torch, through transformers. There is no cache,
so each token is a call at a new length, which compiles: gpt2.py shows the fast way.
"""

import argparse

import numpy as np
import transformers
from max.driver import CPU, Accelerator, accelerator_count
from max.dtype import DType
from max.experimental import functional as F
from max.experimental.nn import Embedding, LayerNorm, Linear, Module, Sequential
from max.experimental.tensor import Tensor, default_device, default_dtype
from max.graph import TensorType


class SelfAttention(Module):
    def __init__(self, width, heads):
        self.heads = heads
        self.c_attn = Linear(width, 3 * width)
        self.c_proj = Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        head_width = int(width) // self.heads
        query, key, value = (
            part.reshape([batch, length, self.heads, head_width]).transpose(1, 2)
            for part in F.split(self.c_attn(x), int(width), axis=2)
        )
        hidden = Tensor.full([length, length], -np.inf, dtype=x.dtype, device=x.device)
        future = F.band_part(hidden, num_upper=0, exclude=True)
        shares = F.softmax(query @ key.T * head_width**-0.5 + future)
        return self.c_proj((shares @ value).transpose(1, 2).reshape(x.shape))


class FeedForward(Module):
    def __init__(self, width, units):
        self.c_fc = Linear(width, units)
        self.c_proj = Linear(units, width)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(Module):
    def __init__(self, config):
        self.ln_1 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = SelfAttention(config.n_embd, config.n_head)
        self.ln_2 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config.n_embd, config.n_inner or 4 * config.n_embd)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(Module):
    def __init__(self, config):
        self.wte = Embedding(config.vocab_size, dim=config.n_embd)
        self.wpe = Embedding(config.n_positions, dim=config.n_embd)
        self.h = Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens):
        positions = Tensor.arange(tokens.shape[1], dtype=tokens.dtype, device=tokens.device)
        return self.ln_f(self.h(self.wte(tokens) + self.wpe(positions))) @ self.wte.weight.T


def compile_gpt2(source, device):
    """Returns a function from `[batch, seqlen]` tokens to logits, with a torch model's weights."""
    with F.lazy(), default_device(device), default_dtype(DType.float32):
        model = GPT2(source.config)
    # GPT-2's checkpoints hold each linear layer's matrix as [in, out].
    state = {
        name: weight.T.contiguous() if ".c_" in name and weight.ndim == 2 else weight
        for name, weight in source.transformer.state_dict().items()
    }
    model.load_state_dict(state)
    return model.to(device).compile(TensorType(DType.int64, ("batch", "seqlen"), device=device))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The meaning of life is")
    parser.add_argument("--max-new-tokens", type=int, default=8)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--compare", action="store_true", help="with the logits of transformers")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    source = transformers.GPT2LMHeadModel.from_pretrained(options.model).float().eval()
    ids = tokenizer(options.prompt, return_tensors="pt").input_ids
    if not 0 < ids.shape[1] <= source.config.n_positions - options.max_new_tokens + 1:
        parser.error("the prompt is empty, or too long for that many new tokens")
    device = Accelerator() if accelerator_count() else CPU()
    logits_of = compile_gpt2(source, device)

    difference = 0.0
    for _ in range(options.max_new_tokens):
        logits = np.from_dlpack(logits_of(Tensor.from_dlpack(ids).to(device)).to(CPU()))
        if options.compare:
            difference = max(difference, abs(logits - source(ids).logits.detach().numpy()).max())
        ids = ids.new_tensor([[*ids[0], logits[0, -1].argmax()]])
        if ids[0, -1] == source.config.eos_token_id:
            break
    print(tokenizer.decode(ids[0], skip_special_tokens=True))
    if options.compare:
        print(f"largest difference from the logits of transformers: {difference:.2e}")


if __name__ == "__main__":
    main()
