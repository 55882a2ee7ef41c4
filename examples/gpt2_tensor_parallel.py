"""Continues a prompt with GPT-2, each block's heads and hidden units split over several devices."""

import functools
import sys
from pathlib import Path

import _generation
import jax
from _common import fail, use_compilation_cache
from gpt2 import DEFAULT_MODEL, Block, Checkpoint, Embeddings

from maxjax import BufferType, Dim, Tensor
from maxjax import functional as F
from maxjax.driver import CPU, Accelerator, Device, accelerator_count


class TensorParallelGPT2(Embeddings):
    """A `_generation.Decoder` whose devices each hold a slice of every block, and of the cache.

    Every device has the whole hidden state. It computes its share of what attention or the MLP
    adds to it, and an allreduce gives all of them the sum.
    """

    def __init__(self, folder: Path, devices: list[Device]) -> None:
        checkpoint, count = Checkpoint(folder), len(devices)
        if count > (heads := checkpoint.config["n_head"]):
            fail(f"the model has {heads} heads, so --devices can be at most {heads}, got {count}.")
        super().__init__(checkpoint, devices[0])
        self.devices = devices
        self.layers = [
            [Block(checkpoint, layer, device, part, count) for part, device in enumerate(devices)]
            for layer in range(checkpoint.config["n_layer"])
        ]

    def cache_types(self, capacity: Dim) -> list[BufferType]:
        blocks = (block for layer in self.layers for block in layer)
        return [type for block in blocks for type in block.cache_types(capacity)]

    def hidden_states(self, tokens: Tensor, start: Tensor, caches: list[Tensor]) -> Tensor:
        states = F.distributed_broadcast(self.embed(tokens, start), self.devices)
        starts = F.distributed_broadcast(start, self.devices)
        keys_and_values = (caches[i : i + 2] for i in range(0, len(caches), 2))
        for blocks in self.layers:
            shares = [
                block.attention(x, position, next(keys_and_values))
                for block, x, position in zip(blocks, states, starts, strict=True)
            ]
            states = add_total(states, shares)
            states = add_total(states, list(map(Block.mlp, blocks, states)))
        return states[0]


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
    parser = _generation.argument_parser(__doc__, DEFAULT_MODEL)
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    devices = find_devices(options.devices)
    print("devices:", *(f"{device.label}:{device.id}" for device in devices), file=sys.stderr)
    _generation.run(options, functools.partial(TensorParallelGPT2, devices=devices))


if __name__ == "__main__":
    use_compilation_cache()
    main()
