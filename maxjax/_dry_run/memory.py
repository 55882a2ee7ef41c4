"""Counts the bytes that a plan holds on each card, apart from XLA's scratch."""

import collections
import math
from collections.abc import Collection, Iterable, Mapping

import jax

from maxjax._ir.program import Value
from maxjax._types.device import DeviceRef
from maxjax._types.dim import evaluate
from maxjax.engine._schedule import Schedule


def bytes_of(x: Value, sizes: Mapping[str, int], sharding: object = None) -> int:
    shape = tuple(evaluate(size, sizes) for size in x.shape)
    own = sharding.shard_shape(shape) if isinstance(sharding, jax.sharding.Sharding) else shape
    return math.prod(own) * x.dtype.itemsize


def on_fullest(held: Iterable[tuple[Value, int]], cards: Collection[DeviceRef]) -> int:
    totals = collections.Counter[DeviceRef]()
    for value, size in held:
        totals[value.device] += size
    return max((totals[device] for device in cards), default=0)


class Data:
    """Follows the arrays that are no weights through a run. The caller keeps its arguments."""

    def __init__(
        self,
        schedule: Schedule,
        arguments: int,
        cards: Collection[DeviceRef],
        sizes: Mapping[str, int],
    ) -> None:
        self._schedule, self._arguments, self._cards = schedule, arguments, cards
        self._held = {slot: bytes_of(schedule.values[slot], sizes) for slot in range(arguments)}
        self.peak = self._now({})

    def pass_stage(
        self, number: int, sizes: Mapping[str, int], shardings: Mapping[int, object]
    ) -> None:
        """Notes a stage that runs at these sizes, and gives each slot of `shardings` split so."""
        stage, values = self._schedule.stages[number], self._schedule.values
        made = [x for x in stage.outputs if x not in self._schedule.states]  # a store takes none
        padded = [x for x in getattr(stage, "inputs", ()) if x in self._held]
        self._held |= {x: bytes_of(values[x], sizes, shardings.get(x)) for x in made}
        larger = {x: size for x in padded if (size := bytes_of(values[x], sizes)) > self._held[x]}
        self.peak = max(self.peak, self._now(larger))
        for slot in self._schedule.released[number]:
            if slot >= self._arguments:
                self._held.pop(slot, None)

    def _now(self, changes: Mapping[int, int]) -> int:
        held = {**self._held, **changes}
        return on_fullest(((self._schedule.values[x], n) for x, n in held.items()), self._cards)
