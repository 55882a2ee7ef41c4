"""How a kernel wants a weight laid out in memory, and the ops that convert to that and back."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array

from maxjax._kit.op import Op
from maxjax._kit.roles import Exact
from maxjax._kit.traits import PARALLEL


@dataclass(frozen=True)
class Layout(abc.ABC):
    """A reordering of a weight that loses nothing, so that the packed copy can be the only one.

    Attributes:
        shape: That of the weight.
    """

    shape: tuple[int, ...]

    @abc.abstractmethod
    def pack(self, weight: Array) -> Array: ...

    @abc.abstractmethod
    def unpack(self, packed: Array) -> Array: ...


def _each(convert: Callable[[Array], Array], stacked_axes: int) -> Callable[[Array], Array]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(stacked_axes), convert)


def _pack(weight: Exact, layout: Layout, stacked_axes: int) -> Array:
    """Packs a weight, or each of those that a `scan` stacks along its `stacked_axes`."""
    return _each(layout.pack, stacked_axes)(weight)


def _unpack(packed: Exact, layout: Layout, stacked_axes: int) -> Array:
    return _each(layout.unpack, stacked_axes)(packed)


PACK, UNPACK = Op(_pack, "pack", axes=PARALLEL), Op(_unpack, "unpack", axes=PARALLEL)
