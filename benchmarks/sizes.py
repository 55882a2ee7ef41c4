"""Models on inputs of ever new shapes, as real sentences and photographs give them."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import _common
import classify
import embeddings
import numpy as np
import torch
import transformers

from benchmarks import onnx_peers
from benchmarks.harness import (
    Comparison,
    alternate,
    check_agreement,
    finish,
    torch_device,
    true_float32,
)
from benchmarks.models import ONNX_MINILM, pooled
from maxjax import DType, Tensor, TensorType, nn
from maxjax import functional as F

BATCHES, SENTENCES, TOKENS = 300, range(1, 9), range(5, 129)
PARTS = 5  # each round times a part of the batches
SAMPLE = 15  # batches, for the model that compiles each shape
IMAGES, SIDES = 100, range(160, 321)

Batch = tuple[np.ndarray, ...]
Encode = Callable[..., Any]


def run() -> Iterator[Comparison]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with true_float32():
        yield from _sentences()
        yield _images()
    yield _depths()


def _batches() -> list[Batch]:
    rng = np.random.default_rng(0)
    shapes = [(rng.choice(SENTENCES), rng.choice(TOKENS)) for _ in range(BATCHES)]
    return [(rng.integers(1000, 20000, shape), np.ones(shape, np.int64)) for shape in shapes]


def _seconds(encode: Encode, batches: Sequence[Batch]) -> float:
    start = time.perf_counter()
    for batch in batches:
        finish(encode(*batch))
    return time.perf_counter() - start


def _peers(folder: Any) -> dict[str, Encode]:
    theirs = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False)
    theirs.to(torch_device())
    onnx = onnx_peers.published(ONNX_MINILM, "model")

    def pytorch(*batch: np.ndarray) -> Any:
        tokens, mask = (torch.tensor(x, device=torch_device()) for x in batch)
        return pooled(theirs(tokens, mask).last_hidden_state, mask)

    def onnx_runtime(tokens: np.ndarray, mask: np.ndarray) -> Any:
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
        return pooled(onnx.run(None, feed)[0], mask.astype(np.float32))

    return {"PyTorch": pytorch, onnx_peers.NAME: onnx_runtime}


def _in_parts(encode: Encode, batches: Sequence[Batch]) -> Callable[[], float]:
    parts = (batches[i::PARTS] for i in range(PARTS))
    return lambda: _seconds(encode, next(parts)) * PARTS


def _sentences() -> Iterator[Comparison]:
    folder, batches = _common.model_folder(embeddings.DEFAULT_MODEL), _batches()
    encoder, peers, sample = embeddings.load_encoder(folder), _peers(folder), batches[1:SAMPLE]
    tokens = TensorType(DType.int64, ["batch", "length"])
    ours, exact = (encoder.compile(tokens, tokens, buckets=x) for x in (True, False))
    contenders = {"maxjax": ours, **peers}

    cold = {who: [_seconds(encode, batches)] for who, encode in contenders.items()}
    yield Comparison(f"MiniLM, {BATCHES} batches, from a cold start", cold, {onnx_peers.NAME: 1.5})
    check_agreement("MiniLM", {who: encode(*sample[0]) for who, encode in contenders.items()})
    warm = alternate({who: _in_parts(f, batches) for who, f in contenders.items()}, PARTS)
    yield Comparison("the same again, warm", warm, {onnx_peers.NAME: 1})

    _seconds(exact, sample)
    models = {"maxjax": ours, "exact compiles": exact}
    few = alternate({who: functools.partial(_seconds, x, sample) for who, x in models.items()}, 3)
    yield Comparison(f"the same, {len(sample)} of the batches", few, {"exact compiles": 1.15})


def _images() -> Comparison:
    folder, rng = _common.model_folder(classify.DEFAULT_MODEL), np.random.default_rng(0)
    images = [rng.standard_normal((1, *rng.choice(SIDES, 2), 3), "f") for _ in range(IMAGES)]
    first = [(x.transpose(0, 3, 1, 2).copy(),) for x in images]
    with torch.inference_mode(False):
        theirs = transformers.ResNetForImageClassification.from_pretrained(folder)
    onnx = onnx_peers.for_any_size(theirs, *first[0], [2, 3])
    ours = classify.load_resnet(folder).compile(TensorType("float32", [1, "height", "width", 3]))
    last = [(x,) for x in images]
    _seconds(ours, last), _seconds(onnx, first)
    check_agreement("ResNet-50", {"maxjax": ours(*last[1]), onnx_peers.NAME: onnx(*first[1])})
    samples = {"maxjax": _in_parts(ours, last), onnx_peers.NAME: _in_parts(onnx, first)}
    name = f"ResNet-50, {IMAGES} images of {SIDES[0]} to {SIDES[-1]} pixels a side, warm"
    return Comparison(name, alternate(samples, PARTS), {onnx_peers.NAME: 1.1})


class _Layer(nn.Module):
    def __init__(self) -> None:
        self.norm, self.attention = nn.LayerNorm(64), nn.MultiheadAttention(64, 4)
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.down(F.gelu(self.up(x)))


def _depths() -> Comparison:
    def compiling(depth: int) -> float:
        """From recording the model to its first result, in a padded program."""
        model = nn.Sequential(*(_Layer() for _ in range(depth)))
        start, states = time.perf_counter(), TensorType("float32", [2, "length", 64])
        finish(model.compile(states, buckets={"length": [16]})(np.ones((2, 9, 64), "f")))
        return time.perf_counter() - start

    compiling(2)
    depths = {"maxjax": 320, "32 layers": 32}
    samples = alternate({who: functools.partial(compiling, n) for who, n in depths.items()}, 5)
    return Comparison("compiling 320 transformer layers", samples, {"32 layers": 12})
