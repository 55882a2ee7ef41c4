"""Runs the examples' decoders through a cache."""

import numpy as np

import maxjax
from maxjax.nn.generation import generate


def compiled(decoder):
    return maxjax.compile(decoder, *decoder.new_cache(1).step_types)


def largest_difference(decoder, reference, prompt, count, **options):
    """Generates through the cache, and compares the logits with one pass over the whole text."""
    import torch

    step, seen = compiled(decoder), []

    def watched(tokens, cache):
        seen.append(step(tokens, cache))
        return seen[-1]

    cache = decoder.new_cache(len(prompt) + count - 1)
    tokens = [token for (token,) in generate(watched, [prompt], cache, count, **options)]
    want = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return np.abs(np.concatenate(seen[-count:]) - want.detach().numpy()).max()
