"""The annotations that tell the dispatcher what each parameter of an op is.

An operand reaches the op's body as a `jax.Array`. Every other parameter is static: it reaches
the body as a hashable Python value, and a new value compiles again. Sequences become tuples, and
NumPy integers and static dims become ints. A parameter annotated with nothing but `int`, `None`
and sequences of them refuses anything else; `bool` and `float` convert.
"""

import enum
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias


class Role(enum.IntEnum):
    OPERAND = enum.auto()
    OPERANDS = enum.auto()
    EXACT = enum.auto()
    EXACTS = enum.auto()
    SIZE = enum.auto()
    SIZES = enum.auto()
    DTYPE = enum.auto()
    DEVICE = enum.auto()
    INTEGER = enum.auto()
    INTEGERS = enum.auto()
    FLAG = enum.auto()
    REAL = enum.auto()
    OTHER = enum.auto()


# A tensor, array or scalar. A scalar has been given the dtype of the other `Operand`s.
Operand: TypeAlias = Annotated[Any, Role.OPERAND]
Operands: TypeAlias = Annotated[Any, Role.OPERANDS]

# An operand that neither takes the others' dtype nor lends its own. It may be a list.
Exact: TypeAlias = Annotated[Any, Role.EXACT]
Exacts: TypeAlias = Annotated[Any, Role.EXACTS]
Indices: TypeAlias = Exact
Mask: TypeAlias = Exact

# An int, a name or a Dim. The body sees an int, or one of JAX's symbolic dims.
Size: TypeAlias = Annotated[Any, Role.SIZE]
Sizes: TypeAlias = Annotated[Any, Role.SIZES]

# The body sees a NumPy dtype, already narrowed if 64-bit types are off.
DTypeLike: TypeAlias = Annotated[Any, Role.DTYPE]

# Where the result goes. The dispatcher sees to that, and the body ignores it.
DeviceLike: TypeAlias = Annotated[Any, Role.DEVICE]

Ints: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
