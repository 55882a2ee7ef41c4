"""Chooses between an op's plain definition and a tuned lowering."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax import Array, lax

from maxjax._kit.ranks import RANKS
from maxjax._kit.shapes import is_static
from maxjax.ops._shared.closures import on_arrays

_Function = Callable[..., Array]
_Plain = TypeVar("_Plain", bound=_Function)


def lowering(
    suits: Callable[..., bool],
    *,
    platform: str | None = "cpu",
    any_arrays: bool = False,
    plain_derivative: bool = False,
    plain_batch: bool = False,
) -> Callable[[_Function], Callable[[_Plain], _Plain]]:
    """Turns a tuned function into a decorator for the plain one that it stands in for.

    The two take the same positional arguments, and so does `suits`, which says whether to use it.

    Args:
        platform: Where the tuned one runs. That is settled only when the program is lowered, so a
            saved model holds both. None is for a primitive, whose own rules settle it.
        any_arrays: Offer it arrays that are empty, sharded or of symbolic size too.
        plain_derivative: Under differentiation, use the plain function instead.
        plain_batch: Likewise under `vmap`. It needs `plain_derivative`.
    """

    def stand_in(tuned: _Function, plain: _Plain) -> _Plain:
        @functools.wraps(plain)
        def choose(*arguments: object) -> Array:
            default, arrays = on_arrays(plain, *arguments)
            if not ((any_arrays or _are_ordinary(arrays, arguments)) and suits(*arguments)):
                return plain(*arguments)
            fast, _ = on_arrays(tuned, *arguments)
            if plain_batch:
                fast = jax.custom_batching.custom_vmap(fast)
                fast.def_vmap(functools.partial(map_batched, default))
            if platform is not None:
                fast = functools.partial(_on_platform, platform, fast, default)
            if plain_derivative:  # around the choice, so that a derivative lies in no branch
                fast = jax.custom_jvp(fast)
                fast.defjvp(functools.partial(jax.jvp, default))
            return fast(*arrays)

        return cast(_Plain, choose)

    return lambda tuned: lambda plain: stand_in(tuned, plain)


def _on_platform(platform: str, tuned: _Function, plain: _Function, *arrays: Array) -> Array:
    return lax.platform_dependent(*arrays, default=plain, **{platform: tuned})


def map_batched(
    function: _Function, size: int, is_batched: list[bool], *arrays: Array
) -> tuple[Array, bool]:
    return jax.vmap(function, [0 if b else None for b in is_batched])(*arrays), True


def _are_ordinary(arrays: list[Array], arguments: tuple[object, ...]) -> bool:
    return (
        all(is_static(x.size) and x.size > 0 for x in arrays)
        and all(jax.typeof(x).sharding.mesh.axis_names in ((), (RANKS,)) for x in arrays)
        and not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(arguments)))
    )


def batching_itself(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Has `vmap` call a function that treats a new leading axis as a batch anyway.

    Left to `vmap`, the slices in a loop become gathers, and XLA no longer makes one kernel of it.
    The result cannot be differentiated in reverse.
    """
    batched = jax.custom_batching.custom_vmap(function)
    batched.def_vmap(lambda size, is_batched, x: (batched(x), True))
    return batched
