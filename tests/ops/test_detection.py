import itertools
import math

import numpy as np
import pytest

from maxjax import functional as F
from tests.support import Case, assert_all_match, assert_matches, assert_refuses

pytestmark = pytest.mark.bulk

rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(2, 6, 7, 2))
# Ordinary, partly outside, tiny, inside out, and far larger than the image.
ROIS = np.array(
    [
        [1, 0.6, 1.2, 11.4, 9.8],
        [0, -5.2, 6.2, 7, 17.4],
        [0, 3.1, 3.3, 3.5, 3.6],
        [1, 8.2, 7.4, 2.2, 1],
        [1, -150.2, -90.6, 131, 80.2],
    ]
)
BOXES, SCORES = rng.uniform(0, 4, (2, 12, 4)), rng.integers(0, 9, (2, 3, 12)) / 8


def taps(position, size):
    if not -1 <= position <= size:
        return [(0, 0)]
    before, share = divmod(np.clip(position, 0, size - 1), 1)
    return [(int(before), 1 - share), (min(int(before) + 1, size - 1), share)]


def bins(low, high, count, size, ratio, aligned):
    """Yields the number of samples in each bin, and their taps."""
    length = (high - low if aligned else max(high - low, 1)) / count
    n = max(ratio or math.ceil(length), 0)
    for i in range(count):
        yield n, [t for s in range(n) for t in taps(low + (i + (s + 0.5) / n) * length, size)]


def pooled(ratio, aligned, mode):
    result = np.zeros((len(ROIS), 2, 3, 2))
    for region, (image, *corners) in zip(result, ROIS, strict=True):
        x1, y1, x2, y2 = np.array(corners) / 2 - aligned / 2
        rows, columns = bins(y1, y2, 2, 6, ratio, aligned), bins(x1, x2, 3, 7, ratio, aligned)
        for (i, (m, ys)), (j, (n, xs)) in itertools.product(enumerate(rows), enumerate(columns)):
            if terms := [IMAGES[int(image), y, x] * a * b for y, a in ys for x, b in xs]:
                region[i, j] = np.max(terms, 0) if mode == "MAX" else np.sum(terms, 0) / (m * n)
    return result


@pytest.mark.exhaustive
def test_roi_align():
    def case(options, dtype):
        arrays, want = [IMAGES.astype(dtype), ROIS.astype(dtype)], pooled(*options).astype(dtype)
        return Case(lambda *xs: F.roi_align(*xs, 2, 3, 0.5, *options), arrays, want, name=options)

    cases = [case(o, "f8") for o in itertools.product((0, 2), (False, True), ("AVG", "MAX"))]
    none = Case(lambda *xs: F.roi_align(*xs, 2, 3), [IMAGES, ROIS[:0]], np.zeros((0, 2, 3, 2)))
    assert_all_match([*cases, case((0, True, "AVG"), "f4"), case((2, False, "MAX"), "f2"), none])


def overlap(a, b):
    (low, high), (other_low, other_high) = (np.sort(box.reshape(2, 2), 0) for box in (a, b))
    shared = (np.minimum(high, other_high) - np.maximum(low, other_low)).clip(0).prod()
    return shared / ((high - low).prod() + (other_high - other_low).prod() - shared)


def selected(most, iou, least):
    rows = []
    for image, kind in np.ndindex(SCORES.shape[:2]):
        boxes, scores, kept = BOXES[image], SCORES[image, kind], []
        for i in np.argsort(-scores, kind="stable"):
            if scores[i] > least and all(overlap(boxes[i], boxes[j]) <= iou for j in kept):
                kept.append(i)
        rows += [(image, kind, i) for i in kept[:most]]
    return np.array(rows, np.int64).reshape(-1, 3)


@pytest.mark.parametrize("limits", [(99, 0.2, 0.25), (2, 0.0, -1.0), (0, 0.5, 0.0)])
def test_non_maximum_suppression(limits):
    want, arrays = selected(*limits), [np.float32(BOXES), np.float32(SCORES)]
    suppress = F.non_maximum_suppression
    assert_matches(suppress, [*arrays, *limits], want, ["tensor", "lazy", "graph"])
    assert_matches(lambda *xs: suppress(*xs, *limits, len(want)), arrays, want, ["jit32", "jit64"])


def test_no_boxes():
    arrays, want = [BOXES[:, :0], SCORES[..., :0], 5, 0.5, 0.0], np.zeros((0, 3), np.int64)
    assert_matches(F.non_maximum_suppression, arrays, want, ["tensor", "graph"])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda x: F.roi_align(x, ROIS[:, 1:], 2, 2), ValueError, r"\[regions, 5\]"),
        (lambda x: F.roi_align(x[:1], ROIS, 2, 2), IndexError, "names image 1, but input has 1"),
        (lambda x: F.roi_align(x, ROIS * np.nan, 2, 2), ValueError, "must be finite"),
        (lambda x: F.roi_align(x, ROIS, 0, 2), ValueError, "output_height must be at least 1"),
        (lambda x: F.roi_align(x, ROIS, 2, 2, mode="SUM"), ValueError, "'AVG' or 'MAX'"),
        (lambda x: F.non_maximum_suppression(BOXES, x[0], 1, 0.5, 0), ValueError, "boxes must"),
        (lambda x: F.non_maximum_suppression(BOXES, SCORES, 1, 50, 0), ValueError, r"in \[0, 1\]"),
        (lambda x: F.non_maximum_suppression(BOXES, SCORES, 1, 0, 0, 5), ValueError, "6 boxes"),
    ],
)
def test_bad_arguments(call, error, match):
    assert_refuses(call, [IMAGES], error, match, ["tensor", "graph"])
