"""Continues a prompt with GPT-2, each block's heads and hidden units split over several devices."""

import functools
import itertools
import sys
from pathlib import Path

import _text
import jax
import numpy as np
from _common import fail, use_compilation_cache
from gpt2 import DEFAULT_MODEL, Block, Checkpoint, Sizes, run

from maxjax import Tensor
from maxjax import functional as F
from maxjax.driver import CPU, Accelerator, Device, accelerator_count
from maxjax.nn.kv_cache import KVCache


class Ends:
    """One device's rows of the embedding and of the head.

    Devices share one program only if their shapes are equal, so zeros fill out the last rows.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device, part: int, parts: int) -> None:
        def share(name: str) -> Tensor:
            rows = checkpoint[name][part * self.count :][: self.count]
            return Tensor(np.pad(rows, [(0, self.count - len(rows)), (0, 0)]), device=device)

        self.count = -(-len(checkpoint["wte.weight"]) // parts)
        self.first = Tensor(np.array(part * self.count), device=device)
        self.tokens = self.head = share("wte.weight")
        if checkpoint.head_name != "wte.weight":
            self.head = share(checkpoint.head_name)
        self.positions = Tensor(checkpoint["wpe.weight"], device=device)
        self.final_norm = checkpoint.layer_norm("ln_f", device)

    def place(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return F.gather(self.positions, cache.positions(tokens), axis=0)

    def embed(self, tokens: Tensor) -> Tensor:
        """Gives zeros for the tokens of other devices."""
        rows = tokens - self.first
        own = rows.clip(min=0, max=self.count - 1)
        return F.where((rows == own)[..., None], F.gather(self.tokens, own, axis=0), 0)

    def logits(self, x: Tensor, cache: KVCache) -> Tensor:
        return F.tensordot(self.final_norm(cache.last(x)), self.head, (1, 1))


class TensorParallelGPT2(Sizes):
    """Each device holds a slice of every block, of the vocabulary and of the cache.

    Every device has the whole hidden state. It computes its share of what attention or the MLP
    adds to it, and an allreduce gives all of them the sum.
    """

    def __init__(self, folder: Path, devices: list[Device]) -> None:
        checkpoint, count = Checkpoint(folder), len(devices)
        if count > (heads := checkpoint.config["n_head"]):
            fail(f"the model has {heads} heads, so --devices can be at most {heads}, got {count}.")
        super().__init__(checkpoint, devices)
        self.ends = [Ends(checkpoint, device, part, count) for part, device in enumerate(devices)]
        self.layers = [
            [Block(checkpoint, layer, device, part, count) for part, device in enumerate(devices)]
            for layer in range(checkpoint.config["n_layer"])
        ]

    def __call__(self, tokens: Tensor, cache: KVCache) -> Tensor:
        copies, caches = F.distributed_broadcast(tokens, self.devices), itertools.repeat(cache)
        states = list(map(Ends.place, self.ends, copies, caches))
        states = add_total(states, list(map(Ends.embed, self.ends, copies)))
        for blocks in self.layers:
            states = add_total(states, list(map(Block.attention, blocks, states, caches)))
            states = add_total(states, list(map(Block.mlp, blocks, states)))
        logits = list(map(Ends.logits, self.ends, states, caches))
        return F.allgather(logits, axis=1)[0][:, : self.vocabulary]


def add_total(states: list[Tensor], shares: list[Tensor]) -> list[Tensor]:
    return [x + total for x, total in zip(states, F.allreduce_sum(shares), strict=True)]


def find_devices(count: int) -> list[Device]:
    """Returns GPUs if there are enough, and otherwise makes as many CPU devices."""
    if count < 1:
        fail(f"--devices must be 1 or more, got {count}.")
    if jax.config.values["jax_num_cpu_devices"] < count:
        jax.config.update("jax_num_cpu_devices", count)
    kind = Accelerator if accelerator_count() >= count else CPU
    return [kind(i) for i in range(count)]


def main(arguments: list[str] | None = None) -> None:
    parser = _text.argument_parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    devices = find_devices(options.devices)
    print("devices:", *(f"{device.label}:{device.id}" for device in devices), file=sys.stderr)
    use_compilation_cache()  # only now, since it starts JAX's devices
    run(options, functools.partial(TensorParallelGPT2, devices=devices))


if __name__ == "__main__":
    main()
