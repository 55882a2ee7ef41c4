"""Runs an op that stores into its leading operands."""

from collections.abc import Callable, Sequence

from maxjax._dispatch import eager, traced
from maxjax._dispatch.donation import exclusively
from maxjax._dispatch.handles import Handle
from maxjax._kit.body import Data, Result, as_list
from maxjax._kit.checks import Report
from maxjax._kit.op import Op, Statics
from maxjax._kit.packed import Stored


def in_place(
    op: Op,
    operands: Sequence[object],
    values: list[Data],
    run: Callable[[list[Data]], tuple[Result, Report | None]],
) -> list[Stored]:
    held = {i: x._storage for i, x in enumerate(operands) if isinstance(x, Handle)}
    storages = [held[position] for position in range(op.updates)]

    def store() -> tuple[list[Stored], Report | None]:
        for position, storage in held.items():  # again, now that no other thread stores
            values[position] = storage.snapshot() if storage.is_borrowed else storage.value
        for position, storage in enumerate(storages):
            values[position] = storage.claim(beside=values)
        results, report = run(values)
        for storage, result in zip(storages, as_list(results), strict=False):
            storage.replace(result)
        return as_list(results), report

    results, report = exclusively(storages, store)
    if report is not None:
        report.raise_if_failed()
    return results


def under_trace(
    op: Op, statics: Statics, operands: Sequence[object], values: list[Data]
) -> list[Stored]:
    storages = [x._storage for x in operands[: op.updates] if isinstance(x, Handle)]
    results, report = eager.run(op, statics, values, None, False)
    for storage, result in zip(storages, as_list(results), strict=False):
        traced.store(storage, result)
    traced.heed(report)
    return as_list(results)
