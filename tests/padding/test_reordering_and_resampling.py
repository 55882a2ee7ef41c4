"""Ops that move or mix elements along a padded axis, with poison in the padding."""

import numpy as np
import pytest

from maxjax import functional as F
from tests.padding.test_every_op import INPUTS, check_all_padded, image

pytestmark = pytest.mark.bulk

ROIS = np.float32([[2, 0.3, 1.2, 5.9, 6.4], [0, -2.1, 3.3, 8.2, 7.7]])
OPERANDS = INPUTS | {"rois": (ROIS, ["r", 5])}

CASES = {
    "einsum": lambda x, y: [
        F.einsum("bnd,bmd->nm", x, y),
        F.einsum("...nd,...md,...me", x, y, y),
        F.einsum("bnn->b", x @ x.T),
        F.einsum("bnd,bnd->d", x, y[:, :1]),
    ],
    "ordered": lambda ties, limits: [
        y
        for x in (ties, ties.cast("bfloat16"), limits, limits > 0)
        for y in (F.sort(x), F.sort(x, ascending=False), F.cummax(x), F.cummax(x, reverse=True))
    ],
    "moved": lambda x: [
        F.flip(x),
        F.roll(x, 7),
        F.roll(x, [-1, 8], [0, 1]),
        F.roll(x, [x.shape[1] // 2, -x.shape[0]], [1, 2]),
    ],
    "triangles": lambda x, y: [
        F.tril(x @ y.T, y.shape[1] - x.shape[1]),
        F.triu(x @ y.T, 1),
        F.eye(x.shape[1], y.shape[1], x.shape[0]),
    ],
    "one_hot": lambda ids: [F.one_hot(abs(ids), ids.shape[1]), F.one_hot(abs(ids), "classes")],
    "normalized": lambda x: [F.normalize(x, 1), F.normalize(x, None, ord=np.inf)],
    "resized": lambda x, y: [
        F.resize(image(x), [x.shape[0], x.shape[1], 4, 3], "bicubic"),
        F.resize_nearest(x, y.shape),
        F.resize_nearest(y, [2, 2 * x.shape[1], 4], 1, 3),
        F.resize_linear(x, [x.shape[0], 9, y.shape[1]], 2),
        F.resize_linear(x, [x.shape[0], y.shape[1] // 2, 3], antialias=True),
        F.resize_linear(y, x.shape, antialias=True),
    ],
    "regions": lambda x, rois: [
        F.roi_align(image(x), rois, 2, x.shape[0]),
        F.roi_align(image(x), rois, 2, 2, sampling_ratio=2, mode="MAX"),
    ],
    "suppressed": lambda x: F.non_maximum_suppression(x, x @ x.T, 4, 0.1, -1.0),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_every_named_dim_is_padded(name):
    check_all_padded(CASES[name], OPERANDS)
