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
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.dtypes import is_complex, is_integer
from maxjax._kit.records import record
from maxjax._kit.shapes import check_axis
from maxjax._kit.sizes import with_size
from maxjax._types.dim import Dim
from maxjax.collectives import _bodies
from maxjax.collectives._ranks import Rank, check_types
from maxjax.custom._tiling import resized
from maxjax.errors import DTypeError, OutOfRangeError, ShapeError
from maxjax.ops._shared.reducing import integer_mean

Shape = tuple[Any, ...]

REDUCTIONS = ("sum", "mean", "min", "max", "prod")


class Collective(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def __call__(self, x: Array, axis_name: Hashable) -> Array: ...

    def among(self, ranks: Sequence[Rank]) -> Collective:
        """Checks the ranks' types, and fills in what depends on them."""
        check_types(ranks)
        return self

    @property
    def mixed_axes(self) -> tuple[int, ...]:
        """The axes that the collective cuts or joins, which cannot be padded."""
        return ()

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


@record
@dataclass(frozen=True)
class AllReduce(Collective):
    op: str = "sum"

    @property
    def name(self) -> str:
        return f"allreduce_{self.op}"

    @property
    def is_linear(self) -> bool:
        return self.op in ("sum", "mean")

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        if self.op in ("min", "max"):
            return _bodies.extreme(x, axis_name, self.op == "max")
        if self.op == "prod":  # JAX has no such reduction, nor knows that all ranks get the same
            return _bodies.from_root(self.of_stack(_bodies.stacked(x, axis_name)), axis_name, 0)
        if self.op == "mean" and is_integer(x.dtype):
            count = lax.axis_size(axis_name)
            terms = jnp.broadcast_to(x, (count, *x.shape))  # their number decides what can overflow
            return integer_mean(terms, lambda digits: _bodies.total(digits[0], axis_name), count)
        return _bodies.summed(x, axis_name, is_mean=self.op == "mean")

    def of_stack(self, stack: Array) -> Array:
        """Reduces the ranks' arrays where they are all at hand, along the first axis."""
        return getattr(jnp, self.op)(_bodies.summable(stack), 0).astype(stack.dtype)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        dtype = ranks[0].dtype
        if self.op in ("min", "max") and is_complex(dtype):
            raise DTypeError(f"inputs must be real for op {self.op!r}, got {dtype}.")
        return self

    def transposed(self) -> Collective:
        return self


@dataclass(frozen=True)
class _InParts(Collective):
    """A collective in which each rank has a part of an axis, of its own length."""

    axis: int
    lengths: tuple[Any, ...] = field(default=(), repr=False)

    def batched(self) -> Collective:
        return replace(self, axis=self.axis + 1)

    @property
    def mixed_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def is_even(self) -> bool:
        return all(length == self.lengths[0] for length in self.lengths)

    @property
    def longest(self) -> Any:
        return functools.reduce(jax.core.max_dim, self.lengths)


@record
class AllGather(_InParts):
    name = "allgather"

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        x = jnp.atleast_1d(x)
        if self.is_even and not _bodies.is_vmapped(axis_name):
            return lax.all_gather(x, axis_name, axis=self.axis, tiled=True)
        parts = zip(_bodies.stacked(x, axis_name), self.lengths, strict=True)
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


@record
class ReduceScatter(_InParts):
    name = "reduce_scatter"

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        if not self.is_even:
            shape = with_size(x.shape, self.axis, self.longest)
            bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
            parts = [lax.slice_in_dim(x, start, stop, axis=self.axis) for start, stop in bounds]
            x = lax.concatenate([resized(part, shape) for part in parts], self.axis)
        return _bodies.scattered_sum(x, axis_name, self.axis)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        axis, count = check_axis(self.axis, len(ranks[0].shape)), len(ranks)
        size = ranks[0].shape[axis]
        return ReduceScatter(axis, tuple((size + count - 1 - i) // count for i in range(count)))

    def transposed(self) -> Collective:
        return AllGather(self.axis, self.lengths)

    def result_shape(self, shape: Shape, rank: int) -> Shape:
        return with_size(shape, self.axis, self.lengths[rank])


@record
@dataclass(frozen=True)
class Broadcast(Collective):
    """`root` is a process at first, and `among` makes it the first rank of that process."""

    name = "distributed_broadcast"
    root: int

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        return _bodies.from_root(x, axis_name, self.root)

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


@record
@dataclass(frozen=True)
class AllToAll(Collective):
    name = "all_to_all"
    split_axis: int
    concat_axis: int
    count: int = field(default=1, repr=False)

    @property
    def mixed_axes(self) -> tuple[int, ...]:
        return self.split_axis, self.concat_axis

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        if 0 in x.shape:
            return x.reshape(self.result_shape(x.shape, 0))
        if not _bodies.is_vmapped(axis_name):
            return lax.all_to_all(x, axis_name, self.split_axis, self.concat_axis, tiled=True)
        # JAX's own rule for vmap fails on a mesh with explicit axes.
        parts = jnp.stack(jnp.split(_bodies.stacked(x, axis_name), self.count, self.split_axis + 1))
        own = _bodies.own_row(parts, axis_name, range(self.count))
        return lax.concatenate(list(own), self.concat_axis)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        shape, count = ranks[0].shape, len(ranks)
        split_axis = check_axis(self.split_axis, len(shape), "split_axis")
        size = shape[split_axis]
        if not isinstance(size, Dim) and size % count != 0:  # a Dim is checked when it has a size
            raise ShapeError(
                f"split_axis {split_axis} has size {size}, which does not divide among {count} "
                "ranks.\nPad the axis first."
            )
        return AllToAll(split_axis, check_axis(self.concat_axis, len(shape), "concat_axis"), count)

    def transposed(self) -> Collective:
        return AllToAll(self.concat_axis, self.split_axis, self.count)

    def batched(self) -> Collective:
        return AllToAll(self.split_axis + 1, self.concat_axis + 1, self.count)

    def result_shape(self, shape: Shape, rank: int) -> Shape:
        if self.split_axis == self.concat_axis:
            return shape
        shape = with_size(shape, self.split_axis, shape[self.split_axis] // self.count)
        return with_size(shape, self.concat_axis, shape[self.concat_axis] * self.count)


@record
@dataclass(frozen=True)
class Permute(Collective):
    """Each pair is a source rank and a target rank."""

    name = "collective_permute"
    pairs: tuple[tuple[int, int], ...]

    def __call__(self, x: Array, axis_name: Hashable) -> Array:
        return _bodies.permuted(x, axis_name, self.pairs)

    def among(self, ranks: Sequence[Rank]) -> Collective:
        check_types(ranks)
        for rank in itertools.chain(*self.pairs):
            if not 0 <= rank < len(ranks):
                raise OutOfRangeError(
                    f"rank {rank} in pairs is out of range, which is [0, {len(ranks) - 1}].\n"
                    "A rank is a position among the inputs, or on the mapped axis."
                )
        return self

    def transposed(self) -> Collective:
        return Permute(tuple((target, source) for source, target in self.pairs))
