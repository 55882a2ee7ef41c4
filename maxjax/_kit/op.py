"""`Op`, the definition of an op, and `Spec`, the type of an operand."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from maxjax._kit.shapes import as_size
from maxjax._kit.traits import EXACT, Trait
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Length
from maxjax._types.tensor_type import Type

# A call's arguments in the order of the op's parameters. An operand's place holds how many arrays
# it has, and the arrays themselves travel in a list beside it.
Statics: TypeAlias = tuple[object, ...]


class Spec(NamedTuple):
    """An array without data, for shape rules."""

    shape: tuple[Length, ...]
    dtype: np.dtype
    device: DeviceRef | None = None  # a rule gives it only where it is not that of the operands

    @property
    def ndim(self) -> int:
        return len(self.shape)


def spec_of(type: Type) -> Spec:
    return Spec(tuple(map(as_size, type.shape)), type.dtype.dtype, type.device)


@dataclass(frozen=True, eq=False)
class Op:
    """A function of arrays, and what the dispatcher and the passes need to know about it.

    Attributes:
        function: The body. Its annotations give each parameter's role. It returns an array or
            a list of them.
        id: The op's name in saved models. Neither it nor a parameter's name may ever change. An op
            without an id is saved as JAX's export of its body.
        name: The op's name in errors, printed graphs and profiles. No code depends on it.
        rule: The shape rule. It takes the op's arguments, with `Spec`s for operands, and returns
            the results' `Spec`s. It is used when named dims are involved, and is needed only where
            JAX cannot infer them.
        axes: How the op treats the padding of its operands' axes.
        rowwise: Whether the op may run on parts of a batch, given that the batch is the first axis
            of every result and no other axis of anything. Either a flag, or a function of the
            arguments by name.
        takes_panels: Its weight was packed at load, so it is efficient on a few rows too.
        skips_padding: It works on true elements alone, so a wider bucket costs it nothing.
        is_shared: Equal calls in a program are made once. XLA would not merge their checks.
        index_bound: For an op whose last result holds indices, such as `argmax`: takes the
            arguments by name, and returns a size for which they are all valid, or None.
        indexed_size: For an op whose only run-time check is that of the indices in its last
            operand: takes the arguments by name, and returns the size that they index.
        widens: Whether a Python int that the other operands' dtype cannot hold becomes an int64.
            Otherwise such an int is refused.
        updates: How many of the leading operands are stored into. Their memory is donated, and
            as many leading results are their new values.
        takes_packed: Whether the body gets a buffer that is stored as `Packed` bits in that form.
        has_effect: Whether the op runs even if nothing uses its results. It needs at least one.
        spans_devices: Whether the operands and results may be on several devices. The body of such
            an op is not compiled: it runs between programs, and `rule` always gives its types.
        on_axis: For an op that spans devices: takes a mesh's devices and then the op's arguments.
            It returns the op and the statics that do the same work on one rank's operand inside
            `shard_map`, or None if no op can.
        unchanged: For an op with branches or a loop body: takes the arguments by name, and returns
            the positions of the operands that reach those programs as they are, or row by row.
        otherwise: Takes the arguments by name, and returns the op and the arguments to call at
            sizes that the rule refuses, or None if there are none.
        remark: Takes the arguments by name, and returns a line for `explain`, or "".
    """

    function: Callable[..., Any]
    name: str
    rule: Callable[..., Spec | list[Spec]] | None = None
    axes: Trait = EXACT
    rowwise: bool | Callable[..., bool] = False
    takes_panels: bool = False
    skips_padding: bool = False
    is_shared: bool = False
    index_bound: Callable[..., Length | None] | None = None
    indexed_size: Callable[..., Length] | None = None
    widens: bool = False
    updates: int = 0
    takes_packed: bool = False
    has_effect: bool = False
    spans_devices: bool = False
    on_axis: "Callable[..., tuple[Op, Statics] | None] | None" = None
    unchanged: Callable[..., Iterable[int]] = lambda **_: ()
    otherwise: "Callable[..., tuple[Op, Sequence[object]] | None] | None" = None
    remark: Callable[..., str] | None = None
    id: str = ""

    def __post_init__(self) -> None:
        first = ops_by_id.setdefault(self.id, self).function if self.id else self.function
        if first.__code__ != self.function.__code__:  # a module may be imported again
            raise AssertionError(f"two ops have the id {self.id!r}")


ops_by_id: dict[str, Op] = {}


@functools.cache
def variant(op: Op, updates: int, has_effect: bool, name: str) -> Op:
    """Returns the form of an op that one call needs, as that of a branch which stores or prints."""
    if (updates, has_effect, name) == (op.updates, op.has_effect, op.name):
        return op
    return dataclasses.replace(op, updates=updates, has_effect=has_effect, name=name)
