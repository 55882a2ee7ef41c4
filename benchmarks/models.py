"""The examples' models, in float32, against transformers and other peers."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import _common
import classify
import embeddings
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import maxjax
from benchmarks import gpt2_peers, onnx_peers
from benchmarks.harness import (
    Comparison,
    alternate,
    check_agreement,
    seconds,
    time_calls,
    torch_device,
    true_float32,
)
from maxjax import Graph, InferenceSession, Tensor
from maxjax import functional as F
from maxjax.nn.generation import generate

ONNX_MINILM = "Xenova/all-MiniLM-L6-v2"
BANDWIDTH = "reading the weights once"
MODEL_LIMITS = dict.fromkeys(["PyTorch", "PyTorch, channels last", onnx_peers.NAME], 0.95)


def run() -> Iterator[Comparison]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with true_float32():
        yield from generation()
        yield sentence_embeddings(32, 128)
        yield sentence_embeddings(1, 16)
        yield classification(1)
        yield classification(8)
        yield joined_weights()


def _decoder(model: gpt2.GPT2) -> gpt2_peers.Generate:
    step = maxjax.compile(model, *model.new_cache(1).step_types)

    def tokens(prompt: list[int], count: int) -> Iterator[int]:
        cache = model.new_cache(len(prompt) + count - 1)
        return (token for (token,) in generate(step, [prompt], cache, count))

    return tokens


def generation() -> Iterator[Comparison]:
    folder = _common.model_folder(gpt2.DEFAULT_MODEL)
    decoders = {
        "maxjax": _decoder(gpt2.GPT2(folder)),
        "PyTorch": gpt2_peers.transformers_decoder(folder),
        "plain JAX": gpt2_peers.jax_decoder(folder),
    }
    prefill, decode = (list(range(100, 228)), 1), (list(range(100, 108)), 24)
    for request in (prefill, decode):
        tokens = {who: list(run(*request)) for who, run in decoders.items()}
        check_agreement("GPT-2", tokens, tolerance=0)

    calls = {who: lambda g=run: list(g(*prefill)) for who, run in decoders.items()}
    with torch.inference_mode(False):
        plain = transformers.GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager")
    causal = torch.full((1, 1, 128, 128), -torch.inf).triu(1)  # its own mask cannot be exported
    options = {"attention_mask": causal, "logits_to_keep": 1, "use_cache": False}
    logits = onnx_peers.exported(plain, np.array(prefill[:1]), **options)
    calls[onnx_peers.NAME] = lambda: [logits().argmax()]
    check_agreement("GPT-2", {who: call() for who, call in calls.items()}, tolerance=0)
    yield Comparison("distilgpt2 prefill, 128 tokens", time_calls(calls), MODEL_LIMITS)

    def seconds_per_token(run: gpt2_peers.Generate) -> float:
        return statistics.median(np.diff([time.perf_counter() for _ in run(*decode)]))

    measures = {who: functools.partial(seconds_per_token, g) for who, g in decoders.items()}
    measures[BANDWIDTH] = _reading_time(gpt2.Checkpoint(folder))
    limits = {"PyTorch": 1 / 2.2, "plain JAX": 1 / 0.97, BANDWIDTH: 1 / 0.8}
    yield Comparison("distilgpt2 decode, a token", alternate(measures), limits)


def _reading_time(checkpoint: gpt2.Checkpoint) -> Any:
    """Returns what times the faster library's sum of as many floats as a token's matrices hold."""
    matrices = [w for name, w in checkpoint.weights.items() if w.ndim == 2 and "wpe" not in name]
    count = sum(matrix.size for matrix in matrices)
    array, tensor = jnp.ones(count), torch.ones(count, device=torch_device())
    sums = [functools.partial(jax.jit(jnp.sum), array), tensor.sum]
    sums[0]()
    return lambda: min(map(seconds, sums))


def pooled(hidden: Any, mask: Any) -> Any:
    total = (hidden * mask[..., None]).sum(1)
    return total / ((total * total).sum(1) ** 0.5)[:, None]


def sentence_embeddings(batch: int, length: int) -> Comparison:
    folder = _common.model_folder(embeddings.DEFAULT_MODEL)
    tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = (np.arange(length) <= np.arange(length - batch, length)[:, None]).astype(np.int64)
    ours = embeddings.load_encoder(folder).compiled()
    theirs = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False)
    theirs.to(torch_device())
    tensors = [torch.tensor(x, device=torch_device()) for x in (tokens, mask)]
    onnx = onnx_peers.published(ONNX_MINILM, "model")
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    calls = {
        "maxjax": functools.partial(ours, Tensor(tokens), Tensor(mask)),
        "PyTorch": lambda: pooled(theirs(*tensors).last_hidden_state, tensors[1]),
        onnx_peers.NAME: lambda: pooled(onnx.run(None, feed)[0], mask.astype(np.float32)),
    }
    check_agreement("MiniLM", {who: call() for who, call in calls.items()})
    return Comparison(f"MiniLM, {batch}×{length} tokens", time_calls(calls), MODEL_LIMITS)


def classification(batch: int) -> Comparison:
    folder = _common.model_folder(classify.DEFAULT_MODEL)
    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32)

    def pytorch(memory_format: torch.memory_format) -> Any:
        model = transformers.ResNetForImageClassification.from_pretrained(folder)
        model.to(torch_device(), memory_format=memory_format)
        pixels = torch.tensor(images, device=torch_device()).permute(0, 3, 1, 2)
        pixels = pixels.contiguous(memory_format=memory_format)
        return lambda: model(pixels).logits

    with torch.inference_mode(False):
        plain = transformers.ResNetForImageClassification.from_pretrained(folder)
    calls = {
        "maxjax": functools.partial(classify.load_resnet(folder).compiled(224), Tensor(images)),
        "PyTorch": pytorch(torch.contiguous_format),
        "PyTorch, channels last": pytorch(torch.channels_last),
        onnx_peers.NAME: onnx_peers.exported(plain, images.transpose(0, 3, 1, 2).copy()),
    }
    check_agreement("ResNet-50", {who: call() for who, call in calls.items()})
    return Comparison(f"ResNet-50, batch {batch}", time_calls(calls), MODEL_LIMITS)


def joined_weights() -> Comparison:
    """Layers that join their query, key and value weights in `forward`, as MAX's do."""
    rng = np.random.default_rng(0)
    x = jnp.array(rng.standard_normal((1, 768), np.float32))
    layers = [
        list(jnp.array(rng.standard_normal((3, 768, 768), np.float32) / 48)) for _ in range(12)
    ]

    def forward(concat: Any, x: Any, layers: Any) -> Any:
        for weights in layers:
            mixed = x @ concat(weights).T
            x = mixed[:, :768] + mixed[:, 768:1536] + mixed[:, 1536:]
        return x

    graph = Graph("joined", lambda x: forward(F.concat, x, layers), [Tensor(x).type])
    model, plain = InferenceSession().load(graph), jax.jit(functools.partial(forward, jnp.concat))
    calls = {"maxjax": lambda: model(x)[0], "plain JAX": lambda: plain(x, layers)}
    check_agreement("joined weights", {who: call() for who, call in calls.items()})
    return Comparison("a row through 12 layers that join their weights", time_calls(calls))
