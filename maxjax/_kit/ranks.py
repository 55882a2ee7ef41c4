"""The ops of a program that runs once on each of several devices, as the ranks of a mesh."""

import threading

import jax.numpy as jnp
from jax import Array, lax

from maxjax._kit.checks import consult
from maxjax._kit.op import Op
from maxjax._kit.roles import DTypeLike, Exact, Exacts, Sizes
from maxjax._kit.traits import PARALLEL

RANKS = "maxjax_ranks"  # the mesh's one axis

# Two programs whose collectives start in a different order on two devices wait for ever.
one_at_a_time = threading.Lock()


def _is_rank(rank: int) -> Array:
    return lax.axis_index(RANKS) == rank


def _by_rank(choices: Exacts, picks: tuple[int, ...]) -> Array:
    return lax.select_n(jnp.asarray(picks, jnp.int32)[lax.axis_index(RANKS)], *choices)


def _blank(shape: Sizes, dtype: DTypeLike) -> Array:
    return jnp.zeros(shape, dtype)


def _send(x: Exact, source: int, target: int) -> Array:
    return lax.ppermute(x, RANKS, [(source, target)])


def _share_checks() -> Array:
    """Tells every rank of a failed check, so that none makes a later store."""
    found = consult()
    if found is not None and len(found.checks) > found.shared:
        every, found.shared = lax.all_gather(found.status(), RANKS), len(found.checks)
        found.resume(every[jnp.argmax(every[:, 0] != 0)])
    return jnp.zeros(0, bool)


IS_RANK, BY_RANK, BLANK, SEND, SHARE_CHECKS = (
    Op(function, function.__name__[1:], axes=PARALLEL)
    for function in (_is_rank, _by_rank, _blank, _send, _share_checks)
)
