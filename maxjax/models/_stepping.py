"""A decoder's compiled step on a ragged batch, and the pool that it stores into."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from maxjax import functional as F
from maxjax._dispatch import host
from maxjax._dispatch.handles import device_of, new_tensor
from maxjax._dispatch.storage import Hold, Storage
from maxjax._graph.graph import Graph
from maxjax._kit.op import spec_of
from maxjax._types.device import DeviceRef, jax_device
from maxjax._types.dim import Dim
from maxjax._types.tensor_type import BufferType, TensorType, Type
from maxjax.dtype import DType
from maxjax.engine import InferenceSession
from maxjax.engine._garbage import collector_paused
from maxjax.errors import ArgumentError
from maxjax.models._config import Config
from maxjax.models._decoder import Decoder, SplitDecoder
from maxjax.ops._tuned.native.caching import blank_pages
from maxjax.tensor import Tensor

PAGE_SIZE = 16
MOST_TOKENS, MOST_SEQUENCES = 256, 64  # in a step
# One is a bucket of its own, so there are at most 9 programs.
BUCKETS = {"tokens": [16, 64, MOST_TOKENS], "batch": [16, MOST_SEQUENCES]}
_USUAL_TOKENS = 2**15


class Chunk(NamedTuple):
    """A sequence's part of a step: its new tokens, how many it has stored, and its pages."""

    tokens: Sequence[int]
    stored: int
    pages: Sequence[int]


class Pool(NamedTuple):
    """The size and dtype of the cache. `config` is that of one device's share."""

    config: Config
    dtype: DType
    tokens: int

    @classmethod
    def of(
        cls, module: Decoder | SplitDecoder, dtype: DType | None, tokens: int | None, room: int
    ) -> "Pool":
        """By default it holds a whole context, or many short ones, in `room` bytes a device."""
        part = module.parts[0] if isinstance(module, SplitDecoder) else module
        config, dtype = part.config, dtype or part.dtype
        each = 2 * len(config.layers) * config.key_heads * config.head_dim * dtype.size_in_bytes
        wanted = min(MOST_SEQUENCES * config.context, max(config.context, _USUAL_TOKENS))
        return cls(config, dtype, tokens or min(wanted, max(room // each, MOST_TOKENS)))

    @property
    def pages(self) -> int:
        return -(-self.tokens // PAGE_SIZE)

    @property
    def longest(self) -> int:
        """The most positions that one sequence can store."""
        return min(self.tokens, self.config.context)

    @property
    def table_width(self) -> int:
        return -(-self.longest // PAGE_SIZE)

    def step_sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Returns the sizes of a step that can happen. By default each sequence decodes a token."""
        batch = given.get("batch", 1)
        tokens, most = given.get("tokens", batch), min(MOST_TOKENS, self.tokens)
        if not batch <= tokens <= most or batch > MOST_SEQUENCES:
            raise ArgumentError(
                f"a step has up to {most} tokens in all, of up to {MOST_SEQUENCES} sequences, "
                f"got tokens={tokens} and batch={batch}.\nA longer prompt takes several steps. "
                "Its memory is the cache's, which models.load(cache_tokens=) sets."
            )
        return {"batch": batch, "tokens": tokens}

    def type(self, device: DeviceRef) -> BufferType:
        page = 2, len(self.config.layers), PAGE_SIZE, self.config.key_heads, self.config.head_dim
        return BufferType(self.dtype, [self.pages, *page], device)


class _Paged:
    """The cache of a ragged batch, which a decoder sees as one row."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        # For each device: the pool, the table, the lengths and the offsets.
        self._inputs = {device_of(inputs[i]): inputs[i : i + 4] for i in range(0, len(inputs), 4)}

    def positions(self, tokens: Tensor) -> Tensor:
        *_, lengths, offsets = self._inputs[device_of(tokens)]
        return F.ragged_positions(tokens.shape[1], lengths, offsets)[None]

    def last(self, x: Tensor) -> Tensor:
        *_, offsets = self._inputs[device_of(x)]
        return F.gather(x[0], offsets[1:] - 1, axis=0)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        pool, table, lengths, offsets = self._inputs[device_of(query)]
        batch, keys_at, values_at = (table, lengths, offsets), (0, layer), (1, layer)
        F.paged_store(pool, key[0], *batch, at=keys_at)
        F.paged_store(pool, value[0], *batch, at=values_at)
        return F.paged_attention(
            query[0],
            pool,
            pool,
            *batch,
            keys_at=keys_at,
            values_at=values_at,
            scale=scale,
            window=window,
        )[None]


def step_graph(module: Decoder | SplitDecoder, pool: Pool) -> Graph:
    """Returns the step, whose dims are `tokens` and `batch`. It gives each sequence's logits."""
    types: list[Type] = [TensorType(DType.int32, [1, "tokens"], module.devices[0])]
    batch = Dim("batch")
    for device in module.devices:
        shapes: list[list[Dim | int]] = [[batch, pool.table_width], [batch], [batch + 1]]
        types += [pool.type(device), *(TensorType(DType.int32, x, device) for x in shapes)]
    with Graph(module.config.architecture, input_types=types) as graph:
        tokens, *others = map(Tensor.from_graph_value, graph.inputs)
        graph.output(module(tokens, _Paged(others)))
    return graph


class Stepper:
    """Runs steps. The scheduler vouches for every index, so the program checks none."""

    def __init__(self, module: Decoder | SplitDecoder, pool: Pool) -> None:
        self.pool, self._devices = pool, module.devices
        # A GPU computes the padding anyway, and cropping the logits there would cost a second wait.
        self._fills_batch = self._devices[0].is_gpu()
        session = InferenceSession(self._devices, check_indices=False)
        with collector_paused():
            self.model = session.load(step_graph(module, pool), buckets=BUCKETS)
        self._pools = list(map(self._new_pool, self._devices))

    def _new_pool(self, device: DeviceRef) -> Tensor:
        try:
            pages = jax.block_until_ready(
                blank_pages(spec_of(self.pool.type(device)), jax_device(device))
            )
        except jax.errors.JaxRuntimeError as error:
            raise ArgumentError(
                f"{device} has no room for a cache of {self.pool.tokens:,} tokens.\n"
                "Lower cache_tokens."
            ) from error
        return new_tensor(Storage(pages, Hold.OWNED))

    def forget(self) -> None:
        """Drops the pool, which a failed step may have taken. The next step makes another."""
        self._pools = []

    def run(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Returns the logits after each chunk."""
        count = len(chunks)
        if self._fills_batch and count > 1:
            bucket = min(size for size in BUCKETS["batch"] if size >= count)
            chunks = [*chunks, *[Chunk([], 0, [])] * (bucket - count)]
        tokens = np.fromiter(itertools.chain.from_iterable(x.tokens for x in chunks), np.int32)
        table = np.zeros((len(chunks), self.pool.table_width), np.int32)
        for row, chunk in zip(table, chunks, strict=True):
            row[: len(chunk.pages)] = chunk.pages
        lengths = np.array([chunk.stored for chunk in chunks], np.int32)
        offsets = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)], dtype=np.int32)
        self._pools = self._pools or list(map(self._new_pool, self._devices))
        each = (x for pool in self._pools for x in (pool, table, lengths, offsets))
        return host.as_numpy(self.model.execute(tokens[None], *each)[0])[:count]
