"""A signal's length and an image's size are padded, with poison in the padding."""

import numpy as np
import pytest

from maxjax import Graph, InferenceSession, Tensor, TensorType
from maxjax import functional as F
from maxjax.errors import ShapeError
from tests.padding.test_every_op import check_padded

pytestmark = pytest.mark.bulk

_rng = np.random.default_rng(0)
X = _rng.normal(size=(3, 13, 4))
FILTER = _rng.normal(size=(3, 4, 4))
WINDOW = np.hamming(6)


def spectra(x):
    return F.complex(x, x * x)


CASES = {
    "convolutions": lambda x: [
        F.conv1d(x, FILTER, stride=2, padding=1),
        F.conv1d(x, FILTER[:, :1], dilation=2, padding=(0, 4), groups=4),
        F.conv1d_transpose(x, FILTER, stride=2, padding=1, output_paddings=1),
    ],
    "pools": lambda x: [
        F.max_pool1d(-abs(x), 3, stride=2, padding=1, ceil_mode=True),
        F.avg_pool1d(x, 4, stride=2, padding=2, count_boundary=False),
    ],
    "adaptive pools": lambda x: [
        F.adaptive_avg_pool2d(image.unsqueeze(0), size)
        for image in (x, (x * 9).cast("int32"))
        for size in (1, (2, 5), (4, 17))
    ],
    "transforms": lambda x: [F.fft(x), F.ifft(x, 6), F.rfft(x, 3)],
    "stft": lambda x: [
        F.stft(x.T, 6, 2, window=WINDOW, center=False),
        *(F.stft(x.T, 7, 3, pad_mode=mode) for mode in ("reflect", "constant", "edge")),
    ],
    "istft": lambda x: [
        F.istft(spectra(x), 6, 2, window=WINDOW, length=length)
        for length in (None, 5, 26, 60, x.shape[1], 3 * x.shape[1])
    ],
    "there and back": lambda x: F.istft(F.stft(x.T, 6, 4), 6, 4, length=x.shape[1]) - x.T * 2,
}


def graph_of(function):
    return Graph("case", lambda x: function(Tensor(x)), [TensorType(X.dtype, ["b", "n", 4])])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_batch_and_length_are_padded(name):
    assert check_padded(graph_of(CASES[name]), CASES[name], [X]) == {"b", "n"}


def test_a_transformed_axis_is_exact():
    def along_length(x):
        return F.rfft(x, axis=1)

    assert check_padded(graph_of(along_length), along_length, [X]) == {"b"}


def test_a_signal_too_short_to_reflect_is_refused_inside_its_bucket():
    model = InferenceSession().load(graph_of(lambda x: F.stft(x.T, 8)), buckets={"n": [16]})
    model(X)
    with pytest.raises(ShapeError, match="needs 5 or more samples, got 4"):
        model(X[:, :4])
