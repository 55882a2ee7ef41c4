"""Runs lazy calls as one program, once the same calls have been seen before.

The program gives the very bits that the calls give one by one.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from maxjax._dispatch import eager, mode
from maxjax._dispatch.lazy.symbols import LazySymbol, Step
from maxjax._dispatch.storage import is_sharded
from maxjax._kit.body import Data, as_list
from maxjax._kit.checks import Report, absorb, collecting, none_failed
from maxjax._kit.fences import apart
from maxjax._kit.packed import Stored
from maxjax._types.defaults import jax_default_device
from maxjax._types.device import DeviceRef

_FEWEST_CALLS = 4  # fewer would not repay a compile
_MOST_CALLS = 128  # XLA's time to compile grows faster than a program's length

# Each step, followed by its operands: a result's number, the complement of an array's, or the
# dtype of the next host scalar. Those travel as one array for each dtype, which saves transfers.
_Wiring: TypeAlias = tuple[Step | int | np.dtype, ...]
_Fused: TypeAlias = Callable[..., tuple[list[Stored], Report | None]]


@dataclass(slots=True)
class _Sighting:
    program: _Fused | None = None


def placement(step: Step) -> DeviceRef | None:
    return None if step.device == jax_default_device() else step.device


def count_fusable(pending: Iterable[LazySymbol]) -> int:
    """Returns how many of the first calls could be one program."""
    count, device = 0, None
    for symbol in itertools.islice(pending, _MOST_CALLS):
        if symbol.call is None or not (step := symbol.call.step).is_fusable:
            break
        if step.device is not device and count and step.device != device:
            break
        count, device = count + 1, step.device
    return count


def run_as_one(pending: Iterable[LazySymbol], count: int, reveal: bool) -> bool:
    """Computes those results of the first calls that anything else can read.

    Returns False, with nothing changed, if the calls are to run one by one. So they are after a
    failed check, to leave what an eager run would.
    """
    if count < _FEWEST_CALLS or not mode.no_mesh() or jax.debug_nans.value or jax.debug_infs.value:
        return False
    wiring: list[Step | int | np.dtype] = []
    numbers: dict[LazySymbol, int] = {}
    other_uses: list[int] = []
    arrays: list[Data] = []
    places: dict[int, int] = {}
    scalars: dict[np.dtype, list[object]] = {}
    x: Any
    for symbol in itertools.islice(pending, count):
        call = symbol.call
        assert call is not None
        wiring.append(call.step)
        for x in call.inputs:
            if type(x) is LazySymbol:
                if (number := numbers.get(x)) is not None:
                    wiring.append(number)
                    other_uses[number] -= 1
                    continue
                x = x.array
            if type(x) is np.ndarray and not x.shape:
                wiring.append(x.dtype)
                scalars.setdefault(x.dtype, []).append(x)
                continue
            if (place := places.get(id(x))) is None:
                place = places[id(x)] = ~len(arrays)
                arrays.append(x)
            wiring.append(place)
        for output in call.siblings or (symbol,):
            numbers[output] = len(other_uses)
            is_held = output.holder is None or output.holder() is not None
            other_uses.append(output.uses + (is_held or call.siblings is not None))
    other_uses[-1] += 1
    kept = tuple(itertools.compress(numbers.values(), other_uses))
    sighting = _sighting(tuple(wiring), kept, jax_default_device())
    if sighting.program is None:
        sighting.program = _fuse(tuple(wiring), kept, tuple(scalars))
        return False
    if any(map(is_sharded, arrays)):
        return False
    with jax.enable_x64(True):
        results, report = sighting.program(*map(np.array, scalars.values(), scalars), *arrays)
    if report is not None and report.failure():
        return False
    for symbol, array in zip(itertools.compress(numbers, other_uses), results, strict=True):
        symbol.array, symbol.real, symbol.call = array, reveal, None
    return True


@functools.lru_cache(maxsize=256)
def _sighting(wiring: _Wiring, kept: tuple[int, ...], default: DeviceRef) -> _Sighting:
    return _Sighting()


def _fuse(wiring: _Wiring, kept: tuple[int, ...], dtypes: tuple[np.dtype, ...]) -> _Fused:
    """Returns the program. It is traced and compiled only when it is called."""
    calls: list[tuple[Step, list[int | np.dtype]]] = []
    for entry in wiring:
        if isinstance(entry, Step):
            calls.append((entry, []))
        else:
            calls[-1][1].append(entry)

    def lazy_block(*arguments: Array) -> tuple[list[Stored], Report | None]:
        scalars = {dtype: iter(packed) for dtype, packed in zip(dtypes, arguments, strict=False)}
        arrays = arguments[len(dtypes) :]
        results: list[Stored] = []

        def operand(source: int | np.dtype) -> Stored:
            if isinstance(source, np.dtype):
                return next(scalars[source])
            return arrays[~source] if source < 0 else results[source]

        with collecting() as found:
            for step, sources in calls:
                outputs, report = _run_alone(step, list(map(operand, sources)))
                results += as_list(outputs)
                if report is not None:
                    absorb(report)
        return [results[number] for number in kept], found.report()

    return jax.jit(lazy_block, **eager.jit_options(placement(calls[0][0])))


def _run_alone(step: Step, operands: list[Stored]) -> eager.Outcome:
    """XLA would otherwise round `a * b + c` once, or add up a row in another order."""
    run = eager.executable_for(step.op, step.statics, operands, None, True, False).run
    return apart(run, *operands, only_if=none_failed())  # a loop on garbage might never end
