"""Each collective as one rank sees it: a function of its array and the name of a mapped axis.

XLA needs one shape on every rank. Where lengths differ, an input is padded to `padded_shape`
before the call, and the result is cut to `result_shape` after it.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import at_least_float32, is_complex
from maxjax._kit.shapes import check_axis
from maxjax._kit.sizes import with_size
from maxjax.collectives._ranks import Rank, check_types
from maxjax.custom._tiling import resized
from maxjax.errors import OutOfRangeError

Shape = tuple[Any, ...]


class Collective(abc.ABC):
    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, x: Array, axis_name: Hashable) -> Array: ...

    def among(self, ranks: Sequence[Rank]) -> Collective:
        """Checks the ranks' types, and fills in what depends on them."""
        check_types(ranks)
        return self

    def transposed(self) -> Collective:
        """Returns the collective that carries gradients back."""
        return AllReduce()

    def batched(self) -> Collective:
        """Returns the collective for inputs with another axis in front."""
        return self

    def reads(self, rank: int) -> bool:
        """Whether the values of a rank's input matter."""
        return True

    def padded_shape(self, shape: Shape) -> Shape:
        return shape

    def result_shape(self, shape: Shape, rank: int) -> Shape:
        return shape


@dataclass(frozen=True)
class AllReduce(Collective):
    name = "allreduce_sum"

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        return lax.psum(_summable(x), axis_name).astype(x.dtype)


@dataclass(frozen=True)
class _InParts(Collective):
    """A collective in which each rank has a part of an axis, of its own length."""

    axis: int
    lengths: tuple[Any, ...] = field(default=(), repr=False)

    def batched(self) -> Collective:
        return replace(self, axis=self.axis + 1)

    @property
    def is_even(self) -> bool:
        return all(length == self.lengths[0] for length in self.lengths)

    @property
    def longest(self) -> Any:
        return functools.reduce(jax.core.max_dim, self.lengths)


class AllGather(_InParts):
    name = "allgather"

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        x = jnp.atleast_1d(x)
        if self.is_even:
            return lax.all_gather(x, axis_name, axis=self.axis, tiled=True)
        parts = zip(lax.all_gather(x, axis_name), self.lengths, strict=True)
        cut = [lax.slice_in_dim(part, 0, length, axis=self.axis) for part, length in parts]
        return lax.concatenate(cut, self.axis)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        axis = check_axis(self.axis, max(len(ranks[0].shape), 1))
        check_types(ranks, free_axis=axis)
        return AllGather(axis, tuple(rank.shape[axis] if rank.shape else 1 for rank in ranks))

    def transposed(self) -> Collective:
        return ReduceScatter(self.axis, self.lengths)

    def padded_shape(self, shape: Shape) -> Shape:
        return with_size(shape, self.axis, self.longest)

    def result_shape(self, shape: Shape, rank: int) -> Shape:
        return with_size(shape, self.axis, sum(self.lengths))


class ReduceScatter(_InParts):
    name = "reduce_scatter"

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        if not self.is_even:
            shape = with_size(x.shape, self.axis, self.longest)
            bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
            parts = [lax.slice_in_dim(x, start, stop, axis=self.axis) for start, stop in bounds]
            x = lax.concatenate([resized(part, shape) for part in parts], self.axis)
        part = lax.psum_scatter(_summable(x), axis_name, scatter_dimension=self.axis, tiled=True)
        return part.astype(x.dtype)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        axis, count = check_axis(self.axis, len(ranks[0].shape)), len(ranks)
        size = ranks[0].shape[axis]
        return ReduceScatter(axis, tuple((size + count - 1 - i) // count for i in range(count)))

    def transposed(self) -> Collective:
        return AllGather(self.axis, self.lengths)

    def result_shape(self, shape: Shape, rank: int) -> Shape:
        return with_size(shape, self.axis, self.lengths[rank])


@dataclass(frozen=True)
class Broadcast(Collective):
    """`root` is a process at first, and `among` makes it the first rank of that process."""

    name = "distributed_broadcast"
    root: int

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        return _from_root(x, axis_name, self.root)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        processes = [rank.process for rank in ranks]
        if self.root not in processes:
            raise OutOfRangeError(
                f"root {self.root} is out of range, which is [0, {processes[-1]}].\n"
                "It is a process, or with axis_name a position on that axis."
            )
        return Broadcast(processes.index(self.root))

    def reads(self, rank: int) -> bool:
        return rank == self.root


def _summable(x: Array) -> Array:
    return x.astype(jnp.int32) if x.dtype == jnp.bool_ else at_least_float32(x)


def _sum_of_root(x: Array, axis_name: Hashable, root: int) -> Array:
    is_root = lax.axis_index(axis_name) == root
    return AllReduce()(jnp.where(is_root, x, jnp.zeros_like(x)), axis_name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _from_root(x: Array, axis_name: Hashable, root: int) -> Array:
    """XLA has no broadcast on CPUs, so this sums. Summing bits keeps -0.0 and subnormals."""
    if is_complex(x.dtype):
        return lax.complex(*_from_root(jnp.stack([x.real, x.imag]), axis_name, root))
    if not jnp.issubdtype(x.dtype, jnp.floating) or jnp.finfo(x.dtype).bits < 8:
        return _sum_of_root(x, axis_name, root)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_sum_of_root(bits, axis_name, root), x.dtype)


@_from_root.defjvp
def _from_root_jvp(axis_name: Hashable, root: int, primals: Any, tangents: Any) -> Any:
    result, (tangent,) = _from_root(*primals, axis_name, root), tangents
    if tangent.dtype == jax.dtypes.float0:
        return result, tangent
    return result, _sum_of_root(tangent, axis_name, root)
