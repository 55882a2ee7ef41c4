"""Opens a saved model of any version."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxjax._ir.program import Program, Value
from maxjax._types.device import DeviceRef
from maxjax.engine._buckets import BucketsLike
from maxjax.engine._plan import Interface
from maxjax.engine._saving import container, v1, v2
from maxjax.engine._schedule import Options
from maxjax.errors import ArgumentError


class Opened(NamedTuple):
    interface: Interface
    program: Program
    options: Options
    read_arrays: Callable[[], Mapping[Value, np.ndarray]]


def opened(path: Path, devices: Sequence[DeviceRef], buckets: BucketsLike) -> Opened:
    """With `buckets=True` the model has those that it was saved with."""
    contents = container.read(path)
    if contents.version == 1:
        if not isinstance(buckets, bool):
            raise ArgumentError("a file of version 1 cannot be padded.\nLeave out buckets.")
        name, program, arrays = v1.read(contents, devices[0])
        return Opened(
            Interface.of(name, program), program, Options.of(program, buckets, True), lambda: arrays
        )
    saved = v2.describe(contents, devices)
    options = Options.of(
        saved.program, saved.buckets if buckets is True else buckets, saved.check_indices
    )
    return Opened(
        saved.interface, saved.program, options, functools.partial(v2.read_arrays, contents, saved)
    )
