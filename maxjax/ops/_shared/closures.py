"""Makes a call into a function of its arrays alone, which JAX can transform."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

_R = TypeVar("_R")


def on_arrays(
    function: Callable[..., _R], *args: object, **kwargs: object
) -> tuple[Callable[..., _R], list[Array]]:
    """Returns the function with everything but the arrays fixed, and those arrays."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    statics = [None if isinstance(leaf, Array) else leaf for leaf in leaves]

    def call(*arrays: Array) -> _R:
        given = iter(arrays)
        filled = [next(given) if static is None else static for static in statics]
        args, kwargs = jax.tree.unflatten(structure, filled)
        return function(*args, **kwargs)

    return call, [leaf for leaf in leaves if isinstance(leaf, Array)]
