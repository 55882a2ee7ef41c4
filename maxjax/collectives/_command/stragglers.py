"""Finds the ranks, groups, links and copies that are far behind the others."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxjax.collectives._command.rows import Iterations, Row
from maxjax.collectives._command.variables import Group

FEWEST_ITERATIONS = 3  # that can show a rank to be always behind
_FAR = 2  # times as long as the others
_JITTER_US = 500  # a smaller gap may be the host's scheduler


class Straggler(NamedTuple):
    """Some ranks, their median time, and that of their peers."""

    ranks: Group
    time_us: float
    others_us: float


class Stragglers(NamedTuple):
    ranks: Sequence[Straggler] = ()
    groups: Sequence[Straggler] = ()


def _behind(timings: Sequence[Iterations], peers: Sequence[Group]) -> list[Straggler]:
    """Returns the peers whose every iteration is far slower than the median of the others."""
    if len(peers) < 2:
        return []
    medians = np.array([[timing.tails(peer)["p50"] for timing in timings] for peer in peers])
    found = []
    for index, peer in enumerate(peers):
        others = np.median(np.delete(medians, index, 0), 0)
        best = np.array([timing.least[list(peer)].max() for timing in timings])
        if (best > np.maximum(_FAR * others, others + _JITTER_US)).all():
            found.append(Straggler(peer, float(medians[index].mean()), float(others.mean())))
    return found


def by_process(row: Row, ranks: Sequence[int]) -> Mapping[int, Group]:
    members: dict[int, Group] = {}
    for rank in ranks:
        process = row.trial.devices[rank].process_index
        members[process] = (*members.get(process, ()), rank)
    return members


def slow_ranks(alone: Iterations) -> list[Straggler]:
    return _behind([alone], [(rank,) for rank in range(len(alone.least))])


def find(rows: Sequence[Row], alone: Iterations) -> Stragglers:
    """Judges a sweep by its largest size, since latency hides a lack of bandwidth.

    A rank that is late for a collective makes its whole group wait, and shows only when it is
    timed `alone`. One that is late to finish shows in the time of its process.
    """
    last = rows[-1]
    timings = [row.iterations for row in rows if row.trial.requested == last.trial.requested]
    slow = slow_ranks(alone)
    slow_alone = {found.ranks[0] for found in slow}
    for group in filter(slow_alone.isdisjoint, last.trial.groups):  # in the rest, some only wait
        slow += _behind(timings, list(by_process(last, group).values()))
    ranks = [found._replace(ranks=(rank,)) for found in slow for rank in found.ranks]
    return Stragglers(sorted(ranks), _behind(timings, last.trial.groups))


def median_busbw(rows: Sequence[Row], collective: str) -> float:
    return statistics.median(row.busbw for row in rows if row.trial.collective == collective)


def slow_transfers(rows: Sequence[Row]) -> list[Row]:
    """Returns the links far below the median, or the copies far below that of their direction."""
    kinds = {row.trial.collective for row in rows if row.trial.is_transfer}
    least = {kind: median_busbw(rows, kind) / _FAR for kind in kinds}
    return [row for row in rows if row.busbw < least.get(row.trial.collective, 0)]
