"""The samples in float32, joined into a few functions that each compile as one program."""

import itertools

import numpy as np

from tests.ops.samples import DIFFERENTIABLE, NOT_DIFFERENTIABLE
from tests.support import as_list

SAMPLES = DIFFERENTIABLE | NOT_DIFFERENTIABLE


def in_batches(names, count):
    return [names[first::count] for first in range(count)]


def joined(names):
    """Returns a function that gives the results of each sample by its name, and its operands."""
    arrays = [np.asarray(x) for name in names for x in SAMPLES[name][1:]]

    def call(*operands):
        rest = iter(operands)
        return {
            name: as_list(SAMPLES[name][0](*itertools.islice(rest, len(SAMPLES[name]) - 1)))
            for name in names
        }

    return call, [x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays]
