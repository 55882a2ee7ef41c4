"""MiniLM on batches of ever new shapes, as real sentences give them."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import _common
import embeddings
import jax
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
from maxjax import DType, TensorType

BATCHES, SENTENCES, TOKENS = 300, range(1, 9), range(5, 129)
PARTS = 5  # each round times a part of the batches
SAMPLE = 15  # batches, for the contenders that compile each shape: all would take 20 minutes
FINER = {"batch": [1, 2, 3, 4, 6, 8], "length": [16, 32, 48, 64, 96, 128]}

Batch = tuple[np.ndarray, np.ndarray]
Encode = Callable[..., Any]


def run() -> Iterator[Comparison]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with true_float32():
        yield from _comparisons()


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


def _comparisons() -> Iterator[Comparison]:
    folder, batches = _common.model_folder(embeddings.DEFAULT_MODEL), _batches()
    encoder, peers, sample = embeddings.load_encoder(folder), _peers(folder), batches[:SAMPLE]
    tokens = TensorType(DType.int64, ["batch", "length"])
    ours, finer, exact = (encoder.compile(tokens, tokens, buckets=x) for x in (True, FINER, False))

    cold = {who: [_seconds(encode, batches)] for who, encode in ({"maxjax": ours} | peers).items()}
    jitted = functools.partial(jax.jit(lambda encoder, *batch: encoder(*batch)), encoder)
    first, again = _seconds(jitted, sample), _seconds(jitted, sample)
    shapes = len({x.shape for x, _ in batches})
    cold["jax.jit, scaled up"] = [((first - again) * shapes + again * BATCHES) / SAMPLE]
    yield Comparison(f"MiniLM, {BATCHES} batches, from a cold start", cold)

    _seconds(exact, sample)
    for model in (ours, finer):
        model.warm_up(batch=SENTENCES, length=TOKENS)
    contenders = {"maxjax": ours, "finer": finer, **peers}
    check_agreement("MiniLM", {who: encode(*sample[1]) for who, encode in contenders.items()})

    def in_parts(encode: Encode) -> Callable[[], float]:
        parts = (batches[i::PARTS] for i in range(PARTS))
        return lambda: _seconds(encode, next(parts)) * PARTS

    whole = alternate({who: in_parts(encode) for who, encode in contenders.items()}, PARTS)
    # The first batch is left out, since every model compiles that one exactly.
    models = {"maxjax": ours, "finer": finer, "exact compiles": exact}
    few = alternate(
        {who: functools.partial(_seconds, x, sample[1:]) for who, x in models.items()}, 3
    )
    for who, title in (("maxjax", "default buckets"), ("finer", "36 chosen buckets")):
        samples = {"maxjax": whole[who]} | {peer: whole[peer] for peer in peers}
        yield Comparison(f"after warm_up, {title}", samples, {"PyTorch": 1.5})
        samples = {"maxjax": few[who], "exact compiles": few["exact compiles"]}
        yield Comparison(
            f"the same, {SAMPLE - 1} of the batches", samples, {"exact compiles": 1.35}
        )
