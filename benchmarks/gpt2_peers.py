"""GPT-2 without maxjax: written by hand in JAX, and from transformers."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from jax import lax

from benchmarks.harness import torch_device

# Yields a number of greedy tokens after a prompt.
Generate = Callable[[list[int], int], Iterator[int]]


def jax_decoder(folder: Path) -> Generate:
    """The same model as one jitted step, with a donated cache."""
    checkpoint = gpt2.Checkpoint(folder)
    config = checkpoint.config
    weights = {name: jnp.array(checkpoint[name]) for name in checkpoint.weights}
    heads, head_width = config["n_head"], config["n_embd"] // config["n_head"]

    @functools.partial(jax.jit, donate_argnums=3)
    def step(weights, tokens, start, caches):
        def linear(name, x):
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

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
        logits = weights["wte.weight"] @ norm("ln_f", x[-1])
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


def transformers_decoder(folder: Path) -> Generate:
    """The model's own forward pass and cache, without the overhead of `generate`."""
    device = torch_device()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).eval().to(device)

    @torch.inference_mode()
    def generate(prompt, count):
        tokens, cache = prompt, None
        for _ in range(count):
            ids = torch.tensor([tokens], device=device)
            output = model(ids, cache=cache, logits_to_keep=1)
            tokens, cache = [int(output.logits[0, -1].argmax())], output.cache
            yield tokens[0]

    return generate
