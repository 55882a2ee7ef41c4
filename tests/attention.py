"""Attention and its gradients in NumPy."""

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def wide(arrays):
    return [x if x.dtype == bool else x.astype(np.float64) for x in arrays]


def by_numpy(query, key, value, mask=np.True_, is_causal=False):
    """Returns the result, and the gradients of half its square. A key head serves two others."""
    query, key, value, mask = wide([query, key, value, mask])
    key, value = key.repeat(2, 2), value.repeat(2, 2)
    scale = query.shape[3] ** -0.5
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) * scale
    scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    sees = np.isfinite(scores).any(-1, keepdims=True)
    weights = softmax(np.where(sees, scores, 0)) * sees
    result = np.einsum("bhqk,bkhd->bqhd", weights, value)
    d_weights = np.einsum("bqhd,bkhd->bhqk", result, value)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_query = np.einsum("bhqk,bkhd->bqhd", d_scores, key) * scale
    d_key = np.einsum("bhqk,bqhd->bkhd", d_scores, query) * scale
    d_value = np.einsum("bhqk,bqhd->bkhd", weights, result)
    d_key, d_value = (x[:, :, ::2] + x[:, :, 1::2] for x in (d_key, d_value))
    return result, d_query, d_key, d_value, d_scores
