"""What an op does to the axes of its operands. `Op` has the other facts that passes use.

Each trait is a way to keep one rule: nothing in the *tail* of a padded axis, the part after its
data, may reach a true result. `_kit/padding.py` has the helpers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from maxjax._kit.dtypes import as_float, at_least_float32
from maxjax._kit.padding import known_as, true_shape, with_tail

Arguments: TypeAlias = Mapping[str, Any]  # of a call, by name


class Trait:
    """The default, of an op about which nothing is known: none of its dims is padded."""

    is_view = False  # XLA reads through it, so keeping its result would only take memory

    def exact_parts(self, arguments: Arguments) -> object:
        """Returns the operands and sizes whose dims must not be padded."""
        return tuple(arguments.values())


@dataclass(frozen=True)
class Parallel(Trait):
    """True results are made of true elements alone, so the body need not know of any tail.

    Attributes:
        exact: The parameter whose dims it cannot take padded, or a function of the arguments
            that returns such sizes.
    """

    _: KW_ONLY
    exact: str | Callable[..., object] = lambda **_: ()
    is_view: bool = False

    def exact_parts(self, arguments: Arguments) -> object:
        return arguments[self.exact] if isinstance(self.exact, str) else self.exact(**arguments)


class View(Parallel):
    """Reorders axes, or adds or drops those of size 1."""


class Sized(Parallel):
    """The body masks the tails itself, through `true_shape` and `true_size`."""

    def prepared(self, x: Array, arguments: Arguments) -> Array:
        """Returns the first operand as the body is to get it."""
        return x


@dataclass(frozen=True)
class Mixes(Sized):
    """Combines the first operand's elements along axes, to which `fill` adds nothing.

    Attributes:
        axes: The axes, the parameter that holds them, or None for all.
        fill: A number, or a function of the dtype.
    """

    axes: str | Sequence[int] | None
    fill: float | Callable[[np.dtype], ArrayLike]

    def prepared(self, x: Array, arguments: Arguments) -> Array:
        axes = arguments[self.axes] if isinstance(self.axes, str) else self.axes
        shape = true_shape(x)
        if self.fill not in (0, 1):  # integers and some 8-bit floats have no infinity
            x = known_as(at_least_float32(x if callable(self.fill) else as_float(x)), shape)
        fill = self.fill(x.dtype) if callable(self.fill) else self.fill
        return with_tail(x, fill, [axes] if isinstance(axes, int) else axes)


EXACT, PARALLEL, SIZED = Trait(), Parallel(), Sized()
VIEW, RESHAPES = View(is_view=True), Sized(is_view=True)
