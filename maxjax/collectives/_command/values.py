"""A trial's inputs and their right results, which any process can work out with NumPy."""

import functools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from maxjax.collectives._command import progress
from maxjax.collectives._command.operations import REDUCTIONS
from maxjax.collectives._command.trials import Trial
from maxjax.collectives._command.variables import Group

_LARGEST_FACTOR = 3


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _exact(dtype: np.dtype) -> int:
    """The dtype holds every whole number up to this."""
    return 2 ** (jnp.finfo(dtype).nmant + 1) if is_float(dtype) else np.iinfo(dtype).max


def _terms(trial: Trial) -> int:
    """How many ranks can give an element something to add or multiply, and leave it exact."""
    if not trial.operation.reduces or trial.op in ("min", "max"):
        return trial.group_size
    exact = _exact(trial.dtype)
    most = int(math.log(exact, _LARGEST_FACTOR)) if trial.op == "prod" else exact // 2
    return min(trial.group_size, most)


def _largest_value(trial: Trial) -> int:
    """The largest input for which every partial result is exact, in any order."""
    if not trial.operation.reduces or trial.op in ("min", "max"):
        return _exact(trial.dtype)
    if trial.op == "prod":
        return _LARGEST_FACTOR
    # The rounding that a mean is allowed has to stay under 1.
    return _exact(trial.dtype) // max(_terms(trial), 8 if trial.op == "avg" else 1)


def input_of(trial: Trial, group: Group, position: int, seed: int) -> np.ndarray:
    """Returns what a rank contributes. Where the dtype cannot hold all terms, ranks take turns."""
    progress.step()  # a check works out every rank's, which is slow in a large job
    length = trial.count * (1 if trial.operation.takes_part else trial.parts)
    top = _largest_value(trial)
    rng = np.random.default_rng([group[position], seed])
    values = rng.integers(1, top, length, np.min_scalar_type(top), endpoint=True)
    if (terms := _terms(trial)) < len(group):
        rests = (np.arange(len(group)) + position) % len(group) >= terms
        values[np.resize(rests, length)] = REDUCTIONS[trial.op].identity
    return values.astype(trial.dtype)


def _part(trial: Trial, position: int) -> slice:
    return slice(position * trial.count, (position + 1) * trial.count)


def _buffer(trial: Trial, group: Group, position: int, seed: int) -> np.ndarray:
    own = input_of(trial, group, position, seed)
    if not (trial.in_place and trial.operation.takes_part):
        return own
    whole = np.zeros(trial.count * trial.parts, trial.dtype)
    whole[_part(trial, position)] = own
    return whole


def buffers(trial: Trial, seed: int) -> list[np.ndarray]:
    """Returns what each of the trial's `local_ranks` starts with."""
    return [
        _buffer(trial, group, group.index(rank), seed)
        for group in trial.groups
        for rank in trial.local(group)
    ]


def _reduced(trial: Trial, inputs: Iterator[np.ndarray]) -> np.ndarray:
    whole, count = functools.reduce(REDUCTIONS[trial.op], inputs), trial.group_size
    if trial.op != "avg":
        return whole
    mean = whole.astype(float) / count if is_float(trial.dtype) else whole // np.uint32(count)
    return mean.astype(trial.dtype)


def _received(trial: Trial, group: Group, positions: list[int], seed: int) -> list[np.ndarray]:
    """Returns what arrives at some positions, if they are among those that receive."""
    sent_by = functools.partial(input_of, trial, group, seed=seed)
    inputs, operation = map(sent_by, range(len(group))), trial.operation
    if operation.swaps_parts:
        return list(np.hstack([x.reshape(len(group), -1)[positions] for x in inputs]))
    if trial.collective == "sendrecv":
        sources = {target: source for source, target in trial.pairs}
        nothing = np.zeros(trial.count, trial.dtype)
        return [sent_by(sources[i]) if i in sources else nothing for i in positions]
    if operation.reduces:
        whole = _reduced(trial, inputs)
    elif operation.takes_part:
        whole = np.concatenate(list(inputs))
    else:
        whole = sent_by(trial.root)
    return [whole[_part(trial, i)] if operation.gives_part else whole for i in positions]


def _results(trial: Trial, group: Group, seed: int) -> Iterator[np.ndarray]:
    positions = [group.index(rank) for rank in trial.local(group)]
    for position, result in zip(positions, _received(trial, group, positions, seed), strict=True):
        if trial.operation.only_root_receives and position != trial.root:
            yield _buffer(trial, group, position, seed) if trial.in_place else np.zeros_like(result)
        elif trial.in_place and trial.operation.gives_part:
            whole = _buffer(trial, group, position, seed)
            whole[_part(trial, position)] = result
            yield whole
        else:
            yield result


def expected(trial: Trial, seed: int) -> Iterator[np.ndarray]:
    """Yields the right result for each of the trial's `local_ranks`.

    In place that is the whole buffer, with what the operation must leave alone.
    """
    for group in filter(trial.local, trial.groups):
        yield from _results(trial, group, seed)


def differs(trial: Trial, got: np.ndarray, want: np.ndarray) -> np.ndarray:
    if trial.op == "avg" and is_float(trial.dtype):  # XLA may multiply by a rounded 1/n
        return ~np.isclose(got.astype(float), want.astype(float), 4 / _exact(trial.dtype), 0)
    return got != want
