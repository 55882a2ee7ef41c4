"""Lends a cache's pages to requests, and makes a model's inputs for a batch of them."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from maxjax._dispatch.define import named_in_errors
from maxjax.driver import Buffer
from maxjax.engine import InferenceSession
from maxjax.errors import ArgumentError, MaxjaxError, OutOfRangeError, UsageError
from maxjax.graph.nn.kv_cache import KVCacheInputs, KVCacheInputsPerDevice, KVCacheParams
from maxjax.nn._checks import count
from maxjax.nn._pages import Page, PageAllocator

_PAGE_MULTIPLE = 128


class _Tokens(Protocol):
    @property
    def processed_length(self) -> int: ...
    @property
    def active_length(self) -> int: ...
    def __len__(self) -> int: ...


class _Request(Protocol):
    @property
    def request_id(self) -> Hashable: ...
    @property
    def tokens(self) -> _Tokens: ...


_Batches: TypeAlias = Sequence[Sequence[_Request]]


class InsufficientBlocksError(MaxjaxError, RuntimeError):
    """The cache has too few pages."""


class PagedKVCacheManager:
    """Owns a cache's pages, zeros at first, and knows which of them each request has.

    A request is any object with a `request_id` and `tokens`. Those have a `len`, a
    `processed_length`, which is cached already, and an `active_length`, which the next run adds.
    The caller advances them. There is one replica: `replica_idx` is 0, and `batches` is a list of
    one list of requests.

    Args:
        total_num_host_pages: Ignored, as `session` and `enable_runtime_checks` are. Pages are not
            swapped out, and a model checks its table in every run.
    """

    def __init__(
        self,
        params: KVCacheParams,
        session: InferenceSession,
        total_num_pages: int,
        total_num_host_pages: int = 0,
        enable_runtime_checks: bool = False,
        *,
        max_batch_size: int,
    ) -> None:
        _check_params(params)
        pages = count(self, "total_num_pages", total_num_pages, least=1)
        self.params = params
        self._max_batch_size = count(self, "max_batch_size", max_batch_size, least=1)
        self._allocator = PageAllocator(pages, params.page_size)
        self._claims: dict[Hashable, list[Page]] = {}
        shape = pages, *params.shape_per_block
        self._blocks = [Buffer.zeros(shape, params.dtype, device) for device in params.devices]

    @named_in_errors
    def claim(self, request_id: Hashable, replica_idx: int) -> None:
        """Starts a request, which has no pages yet."""
        if self.contains(request_id, replica_idx):
            raise ArgumentError(f"the request {request_id!r} is claimed already.")
        self._claims[request_id] = []

    @named_in_errors
    def release(self, request_id: Hashable, replica_idx: int) -> None:
        """Ends a request, and frees its pages without clearing them."""
        self._allocator.release(self._pages_of(request_id, replica_idx))
        del self._claims[request_id]

    def contains(self, request_id: Hashable, replica_idx: int) -> bool:
        """Returns whether a request is claimed."""
        _check_replica(replica_idx)
        return request_id in self._claims

    @named_in_errors
    def get_req_blocks(self, request_id: Hashable, replica_idx: int) -> list[int]:
        """Returns the numbers of a request's pages, in order."""
        return [page.number for page in self._pages_of(request_id, replica_idx)]

    def get_num_pages(self, replica_idx: int) -> int:
        """Returns how many pages the cache has."""
        _check_replica(replica_idx)
        return self._allocator.count

    def get_num_used_pages(self, replica_idx: int) -> int:
        """Returns how many of them the requests have."""
        return self.get_num_pages(replica_idx) - self._allocator.free

    @named_in_errors
    def alloc(self, data: _Request, replica_idx: int, num_steps: int = 1) -> None:
        """Gives a request the pages for its tokens, and for one more in each step after the first.

        Raises:
            InsufficientBlocksError: If too few are free. The request then gets none.
        """
        pages, length = self._pages_of(data.request_id, replica_idx), _length(data, num_steps)
        if not self._allocator.grow(pages, length):
            raise InsufficientBlocksError(
                f"the request {data.request_id!r} needs "
                f"{self._allocator.pages_for(length) - len(pages)} more pages for {length} tokens, "
                f"but {self._allocator.free} of {self._allocator.count} are free."
            )

    @named_in_errors
    def runtime_inputs(
        self, batches: _Batches, num_steps: int = 1, *, max_cache_length: int | None = None
    ) -> KVCacheInputs:
        """Returns the cache's inputs for a run on some requests.

        Args:
            max_cache_length: The tokens that the table has room for, in each row. By default
                those of the longest request.
        """
        batch = _only_batch(batches)
        if len(batch) > self._max_batch_size:
            raise ArgumentError(f"max_batch_size is {self._max_batch_size}, got {len(batch)}.")
        if len({request.request_id for request in batch}) < len(batch):
            raise ArgumentError("a request is in the batch twice.")
        table = self._table(batch, num_steps, max_cache_length)
        cached = np.array([x.tokens.processed_length for x in batch], np.uint32)
        new = np.array([x.tokens.active_length for x in batch], np.uint32)
        most_new, longest = new.max(initial=0), (cached + new).max(initial=0)
        steps = [(1 if step else most_new, longest + step) for step in range(num_steps)]
        max_lengths = Buffer.from_numpy(np.array(steps, np.uint32))
        metadata = Buffer.from_numpy(np.array([len(batch), most_new, 1, longest], np.int64))
        lengths, pages = Buffer.from_numpy(cached), Buffer.from_numpy(table)
        return KVCacheInputs(
            [
                KVCacheInputsPerDevice(
                    blocks, lengths.to(device), pages.to(device), max_lengths, None, metadata
                )
                for blocks, device in zip(self._blocks, self.params.devices, strict=True)
            ]
        )

    @named_in_errors
    def step(self, batches: _Batches) -> None:
        """Ends a run. Requests share no prefixes, so there is nothing to record."""
        _only_batch(batches)

    @contextlib.contextmanager
    def reserve(self, replica_batches: _Batches, *, num_steps: int = 1) -> Iterator[None]:
        """Claims some requests and gives them pages, for the length of a `with` block."""
        with contextlib.ExitStack() as claims:
            for request in _only_batch(replica_batches):
                self.claim(request.request_id, 0)
                claims.callback(self.release, request.request_id, 0)
                self.alloc(request, 0, num_steps)
            yield

    def _pages_of(self, request_id: Hashable, replica_idx: int) -> list[Page]:
        if not self.contains(request_id, replica_idx):
            raise ArgumentError(f"the request {request_id!r} is not claimed.")
        return self._claims[request_id]

    def _table(self, batch: Sequence[_Request], num_steps: int, room: int | None) -> np.ndarray:
        """Entries that are not in use are out of range, so that a store there is an error."""
        lengths = [_length(request, num_steps) for request in batch]
        longest = max(lengths, default=0)
        if room is not None and room < longest:
            raise ArgumentError(f"max_cache_length is {room}, but a request needs {longest}.")
        width = self._allocator.pages_for(longest if room is None else room)
        table = np.full((len(batch), width), self._allocator.count, np.uint32)
        for row, request, length in zip(table, batch, lengths, strict=True):
            pages = self.get_req_blocks(request.request_id, 0)[:width]
            if len(pages) < (needed := self._allocator.pages_for(length)):
                raise ArgumentError(
                    f"the request {request.request_id!r} needs {needed} pages, and has "
                    f"{len(pages)}.\nCall alloc first, with the same num_steps."
                )
            row[: len(pages)] = pages
        return table


def _length(request: _Request, num_steps: int) -> int:
    return len(request.tokens) + count(PagedKVCacheManager.__name__, "num_steps", num_steps, 1) - 1


def _check_params(params: object) -> None:
    if not isinstance(params, KVCacheParams):
        raise UsageError(f"params must be a KVCacheParams, got {type(params).__name__}.")


def _check_replica(replica_idx: int) -> None:
    if replica_idx != 0:
        raise OutOfRangeError(f"there is one replica, so replica_idx is 0, got {replica_idx!r}.")


def _only_batch(batches: _Batches) -> Sequence[_Request]:
    if len(batches) != 1 or not isinstance(batches[0], Sequence):
        raise UsageError("there is one replica, so pass a list of one list: [requests].")
    return batches[0]


@named_in_errors
def load_kv_manager(
    params: KVCacheParams,
    max_batch_size: int,
    max_seq_len: int,
    session: InferenceSession,
    available_cache_memory: int,
) -> PagedKVCacheManager:
    """Returns a manager with pages for a full batch of the longest sequences, or those that fit.

    Args:
        params: Its `page_size` must be a multiple of 128.
        available_cache_memory: In bytes, on all devices together.

    Raises:
        InsufficientBlocksError: If no page fits. It is a `RuntimeError`.
    """
    _check_params(params)
    if params.page_size % _PAGE_MULTIPLE:
        raise ArgumentError(
            f"page_size must be a multiple of {_PAGE_MULTIPLE}, got {params.page_size}.\n"
            "PagedKVCacheManager itself takes any."
        )
    owner = load_kv_manager.__name__
    each = -(-count(owner, "max_seq_len", max_seq_len, least=1) // params.page_size)
    wanted = count(owner, "max_batch_size", max_batch_size, least=1) * each
    fitting = int(available_cache_memory // params.bytes_per_block)
    if fitting < 1:
        raise InsufficientBlocksError(
            f"a page takes {params.bytes_per_block} bytes, but available_cache_memory is "
            f"{available_cache_memory}."
        )
    return PagedKVCacheManager(params, session, min(fitting, wanted), max_batch_size=max_batch_size)
