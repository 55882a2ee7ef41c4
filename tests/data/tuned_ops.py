"""Writes the files of `tuned-ops/`. Only commit 7d40534 gives them their ops: see README.md."""

import gc
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import maxjax
from maxjax import Tensor, TensorType, nn
from maxjax import functional as F


def weight(*shape):
    """Multiples of 1/8 with -1 in every block, which bfloat16 and Q4_0 hold exactly."""
    return ((np.arange(np.prod(shape)) % 29 % 16 - 8) / 8).reshape(shape).astype(np.float32)


def linear(dtype, outputs=256, encoding=None):
    layer = nn.Linear(256, outputs, bias=False)
    layer.weight = Tensor(weight(outputs, 256).astype(dtype))
    return (nn.quantize(layer, encoding) if encoding else layer).compile(
        TensorType(dtype, ["rows", 256])
    )


def three_rows():
    large, small = Tensor(weight(512, 1024)), Tensor(weight(1024, 2))
    scores = TensorType("float32", [1, 16, 16])
    return maxjax.compile(
        lambda x, s: (x @ large @ small, F.softmax(s) @ s), TensorType("float32", [3, 512]), scores
    )


if __name__ == "__main__":
    models = {
        "q4_0": linear(jnp.float32, encoding="q4_0"),
        "bfloat16": linear(jnp.bfloat16),
        "small-bfloat16": linear(jnp.bfloat16, outputs=2),
        "three-rows": three_rows(),
    }
    gc.collect()  # with the source weights gone, that commit saved its tuned program
    for name, model in models.items():
        model.save(Path(sys.argv[1], f"{name}.maxjax"))
