"""The steps of attention on a paged cache, which the kernels and the layers are made of."""

from collections.abc import Callable
from typing import TypeAlias

from maxjax._graph.value import TensorValue, on_values
from maxjax._types.arrays import TensorLike
from maxjax._types.dim import Dim, DimLike
from maxjax.dtype import DType
from maxjax.errors import DTypeError, ShapeError, UnsupportedError, UsageError
from maxjax.graph import ops
from maxjax.graph.nn._parts import as_input, value_on
from maxjax.graph.nn._recorded import index_on, once
from maxjax.graph.nn.kv_cache import PagedCacheValues
from maxjax.nn._functions import times_transpose
from maxjax.ops.rotary import rotate
from maxjax.tensor import Tensor

AnyValue: TypeAlias = TensorValue | Tensor
_KEYS, _VALUES = 0, 1


def checked(argument: str, x: object, rank: int, dtype: DType | None = None) -> TensorValue:
    """Returns an argument as a value, if it has this rank and dtype."""
    if not isinstance(x, AnyValue) and not hasattr(x, "__tensorvalue__"):
        raise UsageError(f"{argument} must be a tensor, got {type(x).__name__}.")
    value = as_input(x)
    if value.rank != rank:
        raise ShapeError(f"{argument} must have rank {rank}, got shape {value.shape}.")
    if dtype is not None and value.dtype != dtype:
        raise DTypeError(f"{argument} must be {dtype.name}, got {value.dtype.name}.")
    return value


class LayerCache:
    """One layer's part of a device's cache, and the ragged batch of this run."""

    def __init__(
        self, kv_collection: PagedCacheValues, layer_idx: AnyValue, input_row_offsets: AnyValue
    ) -> None:
        if not isinstance(kv_collection, PagedCacheValues):
            raise UsageError(
                f"kv_collection must be a PagedCacheValues, got {type(kv_collection).__name__}.\n"
                "unflatten_ragged_attention_inputs gives a list, with one for each device."
            )
        if kv_collection.kv_scales is not None:
            raise UnsupportedError("kv_scales must be None: a float8 cache is not supported.")
        self._blocks = blocks = kv_collection.kv_blocks
        if blocks.rank != 6 or blocks.shape[1] != 2:
            raise ShapeError(
                f"kv_blocks must be [pages, 2, layers, page size, heads, dim], got {blocks.shape}."
            )
        self.dtype, self.device = blocks.dtype, blocks.type.device
        self.heads, self.head_dim = map(int, blocks.shape[-2:])
        self._layer = index_on(self.device, checked("layer_idx", layer_idx, 0, DType.uint32))
        self._table = as_input(kv_collection.lookup_table)
        self._lengths = as_input(kv_collection.cache_lengths)
        self._offsets = checked("input_row_offsets", input_row_offsets, 1, DType.uint32)
        self._batch = self._table, self._lengths, self._offsets

    def store(self, keys: TensorValue, values: TensorValue | None = None) -> None:
        if values is not None:
            ops.paged_store(self._blocks, values, *self._batch, at=(_VALUES, self._layer))
        ops.paged_store(self._blocks, keys, *self._batch, at=(_KEYS, self._layer))
        self._keys_as_of_now(keys.shape[0], lambda: keys.cast(self.dtype))

    def new_keys(self, rows: DimLike) -> TensorValue:
        """Returns the new tokens' keys. If they are the last thing stored, it reads no page."""
        at = _KEYS, self._layer
        return self._keys_as_of_now(
            Dim(rows), lambda: ops.paged_read(self._blocks, rows, *self._batch, at=at)
        )

    def _keys_as_of_now(self, rows: Dim, make: Callable[[], TensorValue]) -> TensorValue:
        if isinstance(self._layer, int):
            return once(make, self._blocks, *self._batch, key=(rows, self._layer))
        return once(make, self._blocks, *self._batch, self._layer, key=rows)

    def attend(self, query: TensorValue, **options: TensorLike | None) -> TensorValue:
        """`options` are those of `F.paged_attention`."""
        parts = {"keys_at": (_KEYS, self._layer), "values_at": (_VALUES, self._layer)}
        return ops.paged_attention(
            query, self._blocks, self._blocks, *self._batch, **parts, **options
        )

    def at_positions(self, table: TensorValue, rows: DimLike) -> TensorValue:
        """Returns a table's row for each token. Layers share the lookup, and so its check."""

        def look_up() -> TensorValue:
            positions = ops.ragged_positions(rows, self._lengths, self._offsets)
            return ops.gather(table.to(self.device), positions, 0)

        return once(look_up, table, self._lengths, self._offsets, key=(rows, self.device))

    def project(
        self, x: TensorValue, wqkv: AnyValue, bias: AnyValue | None, query_width: int
    ) -> list[TensorValue]:
        """Returns the queries `[rows, query_width]`, and keys and values `[rows, heads, dim]`."""
        widths = [query_width, *[self.heads * self.head_dim] * 2]
        if wqkv.shape != [sum(widths), x.shape[1]]:
            raise ShapeError(
                f"wqkv must be [{' + '.join(map(str, widths))}, {x.shape[1]}], with the rows of "
                f"the queries, the keys and the values, got {wqkv.shape}."
            )
        if bias is not None and bias.shape != [sum(widths)]:
            raise ShapeError(f"bias must be [{sum(widths)}], got {bias.shape}.")
        joined = on_values(times_transpose)(x, value_on(x.device, wqkv), None)
        if bias is not None:
            joined = joined + value_on(x.device, bias)
        query, keys, values = ops.split(joined, widths, 1)
        return [query, self.by_head(keys), self.by_head(values)]

    def by_head(self, x: TensorValue) -> TensorValue:
        rows, width = x.shape
        return x.reshape([rows, width // self.head_dim, self.head_dim])


def rotated(x: TensorValue, angles: TensorValue, interleaved: bool) -> TensorValue:
    """Turns `[rows, heads, dim]` by each row's cosines and sines, which alternate in `angles`."""
    dim, width = int(x.shape[2]), int(angles.shape[1])
    if width % 2 or width > dim or (width < dim and not interleaved):
        raise ShapeError(
            f"freqs_cis must have {dim} columns, as a head has, got {width}.\n"
            "An even number below that turns the last channels, and needs interleaved=True."
        )
    if width < dim:
        kept, turned = ops.split(x, [dim - width, width], 2)
        return ops.concat([kept, rotated(turned, angles, interleaved)], 2)
    cos, sin = angles[:, 0::2], angles[:, 1::2]
    return on_values(rotate)(x.unsqueeze(0), cos, sin, adjacent=interleaved).squeeze(0)
