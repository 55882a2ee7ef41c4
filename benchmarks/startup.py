"""A new process's time to its first result, and its peak memory, against transformers."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import _common
import classify
import embeddings
import gpt2

from benchmarks import EXAMPLES
from benchmarks.harness import Comparison, alternate, torch_device

ROUNDS = 3

# For each model, its name on Hugging Face, a program for maxjax and one for transformers.
MODELS = {
    "distilgpt2, 16 tokens": (
        gpt2.DEFAULT_MODEL,
        "import gpt2, maxjax\n"
        "model = gpt2.GPT2(folder)\n"
        "cache = model.new_cache(16)\n"
        "cache.feed(maxjax.compile(model, *cache.step_types), [range(16)]).to_numpy()",
        "model = transformers.GPT2LMHeadModel.from_pretrained(folder).to(device)\n"
        "model(torch.arange(16, device=device)[None], logits_to_keep=1).logits.cpu()",
    ),
    "MiniLM, 32×128 tokens": (
        embeddings.DEFAULT_MODEL,
        "import embeddings\n"
        "embeddings.load_encoder(folder).compiled()(*np.ones((2, 32, 128), int)).to_numpy()",
        "model = transformers.BertModel.from_pretrained(folder).to(device)\n"
        "model(*torch.ones((2, 32, 128), dtype=int, device=device))[0].cpu()",
    ),
    "ResNet-50, batch 8": (
        classify.DEFAULT_MODEL,
        "import classify\n"
        "classify.load_resnet(folder).compiled(224)(np.ones((8, 224, 224, 3), 'f4')).to_numpy()",
        "model = transformers.ResNetForImageClassification.from_pretrained(folder).to(device)\n"
        "model(torch.ones((8, 3, 224, 224), device=device)).logits.cpu()",
    ),
}

_PROGRAM = """
import pathlib, re, sys
folder, device = pathlib.Path(sys.argv[1]), sys.argv[2]
{}
{}
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
_MAXJAX = "import numpy as np"
_PYTORCH = (
    "import torch, transformers\n"
    "torch.set_grad_enabled(False)\n"
    "transformers.logging.disable_progress_bar(); transformers.logging.set_verbosity_error()"
)


def _seconds_and_bytes(program: str, folder: Path, cache: str = "") -> tuple[float, int]:
    environment = {
        **os.environ,
        "MAXJAX_CACHE": cache,
        "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process holds a GPU too
    }
    command = [sys.executable, "-c", program, str(folder), torch_device()]
    start = time.perf_counter()
    kilobytes = subprocess.check_output(command, cwd=EXAMPLES, env=environment)
    return time.perf_counter() - start, 1024 * int(kilobytes)


def run() -> Iterator[Comparison]:
    for name, (model, ours, theirs) in MODELS.items():
        folder = _common.model_folder(model)
        cold, pytorch = (
            functools.partial(_seconds_and_bytes, _PROGRAM.format(*parts), folder)
            for parts in [(_MAXJAX, ours), (_PYTORCH, theirs)]
        )
        with tempfile.TemporaryDirectory() as cache:
            cold(cache)
            warm = functools.partial(cold, cache)
            pairs = alternate({"cold": cold, "warm": warm, "PyTorch": pytorch}, ROUNDS)
        for title, start, column, limits in [
            ("first result", "cold", 0, {"PyTorch": 0.6}),
            ("first result with a cache", "warm", 0, {"PyTorch": 0.3}),
            ("peak memory", "cold", 1, {}),
        ]:
            ends = {"maxjax": pairs[start], "PyTorch": pairs["PyTorch"]}
            samples = {who: [pair[column] for pair in rounds] for who, rounds in ends.items()}
            yield Comparison(f"{name}, {title}", samples, limits, "sB"[column])
