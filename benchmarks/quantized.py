"""A Llama of 1.07B random weights in GGUF files, against llama.cpp compiled for this CPU."""

import functools
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.harness import Comparison, alternate, check_agreement
from maxjax import DType, models

LAYERS, WIDTH, UNITS, HEADS, KEY_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 49152
PROMPT, STEPS, ROUNDS = list(range(100, 228)), 16, 5
CAPACITY = len(PROMPT) + STEPS

Kind = gguf.GGMLQuantizationType
# The most of llama.cpp's time that a token of each file is to take.
FILES = {"Q4_0": 0.85, "Q4_K_M": 0.85, "Q8_0": 0.95, "BF16": 0.95}

# Where a block has its float16 scales, and a value for them that keeps the weights small.
_SCALES = {
    Kind.Q4_0: ([0], 4e-3),
    Kind.Q8_0: ([0], 2e-4),
    Kind.Q4_K: ([0, 1], 5e-5),
    Kind.Q6_K: ([-1], 1e-5),
}


def _kind_of(file: str, name: str, layer: int) -> Kind:
    """The mix of encodings that llama-quantize gives such a file."""
    gets_more = layer < LAYERS // 8 or layer >= 7 * LAYERS // 8 or (layer - LAYERS // 8) % 3 == 2
    if file.startswith("Q4") and name == "token_embd":
        return Kind.Q6_K
    if file == "Q4_K_M":
        return Kind.Q6_K if gets_more and name in ("attn_v", "ffn_down") else Kind.Q4_K
    return Kind[file]


@functools.cache
def _random_matrix(kind: Kind, rows: int, columns: int) -> np.ndarray:
    """Returns the bytes of one. Drawing blocks is minutes quicker than quantizing floats."""
    rng = np.random.default_rng(0)
    if kind is Kind.BF16:
        values = rng.standard_normal((rows, columns), np.float32) * 0.02
        return values.astype(DType.bfloat16.dtype).view(np.uint8)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, columns // elements, size), np.uint8)
    places, scale = _SCALES[kind]
    blocks.view(np.float16)[..., places] = [scale, 7.5 * scale][: len(places)]
    return blocks.reshape(rows, -1)


def write_model(path: Path, file: str) -> None:
    writer, keys = gguf.GGUFWriter(path, "llama"), WIDTH // HEADS * KEY_HEADS
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(UNITS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")

    def add(prefix: str, name: str, layer: int, *shape: int) -> None:
        kind = _kind_of(file, name, layer)
        writer.add_tensor(f"{prefix}{name}.weight", _random_matrix(kind, *shape), raw_dtype=kind)

    add("", "token_embd", 0, VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    outputs = {"attn_q": WIDTH, "attn_k": keys, "attn_v": keys, "attn_output": WIDTH}
    for layer in range(LAYERS):
        for name, rows in (outputs | {"ffn_gate": UNITS, "ffn_up": UNITS}).items():
            add(f"blk.{layer}.", name, layer, rows, WIDTH)
        add(f"blk.{layer}.", "ffn_down", layer, WIDTH, UNITS)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _random_matrix.cache_clear()


# Feeds tokens, after forgetting the earlier ones if asked to, and returns the last logits.
Feed = Callable[[list[int], bool], np.ndarray]


def ours(model: models.LanguageModel, capacity: int = CAPACITY) -> Feed:
    cache = model.module.new_cache(capacity)
    step = model.module.compile(*cache.step_types)

    def feed(tokens: list[int], is_new: bool) -> np.ndarray:
        if is_new:
            cache.truncate()
        return cache.feed(step, [tokens]).to_numpy()[0]

    return feed


def theirs(path: Path) -> Feed:
    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def feed(tokens: list[int], is_new: bool) -> np.ndarray:
        if is_new:
            model.reset()
        model.eval(tokens)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(model.ctx, -1), (VOCABULARY,)
        ).copy()

    return feed


def seconds(feed: Feed, prompt: list[int]) -> tuple[float, float]:
    """Returns the time of the prompt, and the median time of a token after it."""
    times = [time.perf_counter()]
    for position, tokens in enumerate([prompt, *[[7]] * STEPS]):
        feed(tokens, position == 0)
        times.append(time.perf_counter())
    return times[1] - times[0], statistics.median(np.diff(times[1:]))


def _compare(file: str, path: Path) -> Iterator[Comparison]:
    feeds = {
        "maxjax": ours(models.load(path)),
        "llama.cpp": theirs(path),
    }
    # llama.cpp rounds the activations to 8 bits, and 16 random layers amplify that.
    check_agreement(file, {who: feed([7], True) for who, feed in feeds.items()}, tolerance=0.2)
    feeds["maxjax"](PROMPT, True)
    pairs = alternate(
        {who: functools.partial(seconds, x, PROMPT) for who, x in feeds.items()}, ROUNDS
    )
    for column, (title, limit) in enumerate(
        [("a prompt of 128 tokens", 1), ("a token", FILES[file])]
    ):
        samples = {who: [pair[column] for pair in pairs[who]] for who in pairs}
        yield Comparison(f"{file}, {title}", samples, {"llama.cpp": limit})


def _capacities(path: Path) -> Comparison:
    model = models.load(path)
    feeds = {f"a cache of {size:,}": ours(model, size) for size in (8192, 128)}
    measures = {who: lambda x=x: seconds(x, PROMPT[:100])[1] for who, x in feeds.items()}
    for measure in measures.values():
        measure()
    samples = alternate(measures, ROUNDS)
    return Comparison("Q4_0, a token at position 100 of 8,192", samples, {"a cache of 128": 1.05})


def _peak_memory(path: Path) -> Comparison:
    """Of a new process that loads the file and reads a token."""
    program = (
        "import re, sys\n"
        "from maxjax import models\n"
        "models.load(sys.argv[1]).generate([[7]], 1)\n"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", program, path]))
    size, peer = path.stat().st_size, "the file's size"
    samples = {"maxjax": [peak], peer: [size]}
    return Comparison("Q4_0, peak memory", samples, {peer: 1.25 + 500e6 / size}, unit="B")


def run() -> Iterator[Comparison]:
    for file in FILES:
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "model.gguf"), file)
            if file == "Q4_0":
                yield _peak_memory(path)
                yield _capacities(path)
            yield from _compare(file, path)
        gc.collect()
