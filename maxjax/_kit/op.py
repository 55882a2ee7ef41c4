"""`Op`, the definition of an op, and `Spec`, the type of an operand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Spec(NamedTuple):
    """An array without data, for shape rules. Sizes are ints, or `Dim`s if not static."""

    shape: tuple[Any, ...]
    dtype: Any
    device: Any = None  # a rule gives it only where it is not that of the operands

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Op:
    """A function of arrays, and what the dispatcher needs to know about it.

    Attributes:
        function: The body. Its annotations give each parameter's role. It returns an array or
            a list of them.
        name: The name in errors, printed graphs and profiles.
        rule: Gives the results' `Spec`s from the same arguments, with `Spec`s for operands.
            It is used when named dims are involved, and needed only where JAX cannot infer them.
        widens: A Python int that the other operands' dtype cannot hold stays an int64,
            where otherwise it is refused.
        updates: How many of the leading operands are stored into. Their memory is donated, and
            as many leading results are their new values.
        takes_packed: The body gets an operand that is stored as `Packed` bits in that form.
        has_effect: The op runs even if nothing uses its results. It has at least one.
        spans_devices: The operands and results may be on several devices. The body is not
            compiled, but runs between programs, and `rule` always gives the results' types.
    """

    function: Callable[..., Any]
    name: str
    rule: Callable[..., Any] | None = None
    widens: bool = False
    updates: int = 0
    takes_packed: bool = False
    has_effect: bool = False
    spans_devices: bool = False
