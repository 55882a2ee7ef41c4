"""JAX's symbolic dims, as stand-ins for ours, whose names may not parse as JAX's."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

import jax

from maxjax._types.dim import Dim, Length, parse_dim


def symbolic(names: Sequence[str], constraints: Sequence[str]) -> Sequence[Length]:
    """Returns JAX's dims of these names, in a new scope that has these constraints."""
    dims = jax.export.symbolic_shape(",".join(names), constraints=constraints) if names else ()
    return cast(Sequence[Length], dims)


class StandIns(dict[str, Dim]):
    """Some dims, each under the name that JAX is to know it by."""

    def __init__(self, dims: Iterable[Dim]) -> None:
        super().__init__((f"dim__{number}", dim) for number, dim in enumerate(dims))

    def to_dim(self, size: object) -> Dim:
        """Returns one of JAX's sizes in the user's names."""
        return parse_dim(str(size), self.__getitem__)

    def reworded(self, text: str, form: str = "%s") -> str:
        """Returns one of JAX's messages in the user's names, each written as `form`."""
        return re.sub(r"dim__\d+", lambda match: form % str(self[match[0]]), text)
