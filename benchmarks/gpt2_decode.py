"""Times greedy GPT-2 decoding in maxjax, hand-written JAX and transformers, in alternation."""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jax import lax

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import _common
import _generation
import gpt2


def maxjax_decoder(folder):
    return _generation.Generator(gpt2.GPT2(folder)).generate


def jax_decoder(folder):
    """The same model as one jitted step, with a donated cache."""
    checkpoint = gpt2.Checkpoint(folder)
    config = checkpoint.config
    weights = {name: jnp.array(checkpoint[name]) for name in checkpoint.weights}
    heads, head_width = config["n_head"], config["n_embd"] // config["n_head"]

    @functools.partial(jax.jit, donate_argnums=3)
    def step(weights, tokens, start, caches):
        def linear(name, x):
            return (
                jnp.dot(x, weights[f"{name}.weight"], precision="highest") + weights[f"{name}.bias"]
            )

        def norm(name, x):
            centered = x - x.mean(-1, keepdims=True)
            x = centered * lax.rsqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        positions = start + jnp.arange(len(tokens))
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
        updated = []
        for layer, (keys, values) in enumerate(caches):
            name = f"h.{layer}"
            mixed = linear(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
            query, key, value = mixed.reshape(-1, 3, heads, head_width).transpose(1, 2, 0, 3)
            keys = lax.dynamic_update_slice_in_dim(keys, key.mT, start, axis=2)
            values = lax.dynamic_update_slice_in_dim(values, value, start, axis=1)
            updated.append((keys, values))
            scores = jnp.einsum("hqd,hdk->hqk", query, keys) * head_width**-0.5
            shares = jax.nn.softmax(scores, where=jnp.arange(keys.shape[2]) <= positions[:, None])
            mixed = jnp.einsum("hqk,hkd->qhd", shares, values).reshape(x.shape)
            x += linear(f"{name}.attn.c_proj", mixed)
            hidden = jax.nn.gelu(linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
            x += linear(f"{name}.mlp.c_proj", hidden)
        logits = jnp.dot(weights["wte.weight"], norm("ln_f", x[-1]), precision="highest")
        return logits.argmax(), updated

    def generate(prompt, count):
        capacity = len(prompt) + count
        shapes = (heads, head_width, capacity), (heads, capacity, head_width)
        caches = [tuple(map(jnp.zeros, shapes)) for _ in range(config["n_layer"])]
        tokens, start = prompt, 0
        for _ in range(count):
            token, caches = step(weights, np.array(tokens), start, caches)
            tokens, start = [int(token)], start + len(tokens)
            yield tokens[0]

    return generate


def transformers_decoder(folder):
    """The model's own forward pass and cache, without the overhead of `generate`."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).eval().to(device)

    @torch.inference_mode()
    def generate(prompt, count):
        tokens, cache = prompt, None
        for _ in range(count):
            output = model(torch.tensor([tokens], device=device), past_key_values=cache)
            tokens, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
            yield tokens[0]

    return generate


def tokens_per_second(generate, prompt, count):
    """Leaves out the prompt, which the first token pays for."""
    time.sleep(0.3)  # the last contender's threads spin for a while
    times = [time.perf_counter() for _ in generate(prompt, count)]
    return 1 / statistics.median(np.diff(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=gpt2.DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    folder = _common.model_folder(options.model)
    run = list(range(100, 100 + options.prompt_tokens)), options.new_tokens
    decoders = {
        "maxjax": maxjax_decoder(folder),
        "hand-written JAX": jax_decoder(folder),
        "transformers": transformers_decoder(folder),
    }
    if len({tuple(generate(*run)) for generate in decoders.values()}) > 1:
        _common.fail("the contenders disagree about the tokens.")

    speeds = np.array(
        [[tokens_per_second(d, *run) for d in decoders.values()] for _ in range(options.rounds)]
    )
    print(f"{options.model} on {jax.default_backend()}, medians of {options.rounds} rounds")
    print(f"{'':18}tokens/s   maxjax's speed over it (range)")
    for name, speed in zip(decoders, speeds.T, strict=True):
        ratios = speeds[:, 0] / speed
        spread = f"({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name:18}{np.median(speed):8.1f}   {np.median(ratios):.2f} {spread}")


if __name__ == "__main__":
    main()
