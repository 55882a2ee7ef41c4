"""A lazy block of 30 small ops, recorded and run anew each time, against eager ops."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import harness
from benchmarks.harness import Comparison
from maxjax import Tensor
from maxjax import functional as F


def block(library: Any, x: Any, weight: Any, bias: Any) -> Any:
    """Three gated layers of ten ops each."""
    for _ in range(3):
        hidden = library.tanh(x @ weight + bias)
        gate = library.sigmoid(hidden * 1.5)
        x = library.softmax(gate * hidden + (1 - gate) * x, -1)
    return x


def _lazily(*operands: Tensor) -> Tensor:
    with F.lazy():
        result = block(F, *operands)
    result._storage.read()  # any public route would also copy or share the memory
    return result


def compare(rows: int, width: int) -> Comparison:
    rng = np.random.default_rng(0)
    shapes = (rows, width), (width, width), (width,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    ours = list(map(Tensor, arrays))
    theirs = [torch.tensor(x, device=harness.torch_device()) for x in arrays]
    calls = {
        "maxjax": functools.partial(_lazily, *ours),
        "PyTorch": functools.partial(block, torch, *theirs),
        "maxjax, eager": functools.partial(block, F, *ours),
    }
    name = f"a lazy block of 30 ops, {rows}×{width}"
    with harness.true_float32():
        harness.check_agreement(name, {who: call() for who, call in calls.items()})
        return Comparison(name, harness.time_calls(calls), {"PyTorch": 0.8})


def run() -> Iterator[Comparison]:
    return (compare(*size) for size in [(8, 8), (64, 64), (256, 256)])
