"""The forward Fourier transforms, the short-time ones, and the mel filters."""

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import functional as F
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from tests.support import Case, assert_all_match, assert_refuses

pytestmark = pytest.mark.bulk

_rng = np.random.default_rng(0)
SIGNAL = _rng.normal(size=(2, 23))
COMPLEX = SIGNAL + 1j * SIGNAL[::-1]


def in_both_widths(op, operands, want, **options):
    """Returns a case in 64 bits and one in 32. A second operand is the window."""

    def call(x, *window):
        return op(x, **options, **({"window": window[0]} if window else {}))

    def narrow(x):
        return x.astype(np.complex64 if x.dtype.kind == "c" else np.float32)

    return [
        Case(call, operands, want, name=str(options), atol=1e-12),
        Case(call, map(narrow, operands), narrow(want), name=str(options), atol=1e-5),
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft"])
def test_transforms_agree_with_numpy(name):
    op, reference, cases = getattr(F, name), getattr(np.fft, name), []
    x = SIGNAL if name == "rfft" else COMPLEX
    for n, axis, norm in [(None, -1, "backward"), (5, 0, "ortho"), (8, 1, "forward")]:
        want = reference(x, n, axis, norm)
        cases += in_both_widths(op, [x], want, n=n, axis=axis, normalization=norm)
    bits = SIGNAL > 0
    want = reference(bits).astype(np.complex64)
    for dtype in (bool, np.int64, jnp.bfloat16):
        cases.append(Case(op, [bits.astype(dtype)], want, atol=1e-5))
    cases.append(Case(op, [bits[:0]], want[:0]))
    cases.append(Case(lambda x: op(x, 23), [bits[:, :0]], 0 * want))
    assert_all_match(cases)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_stft_agrees_with_torch():
    import torch

    cases = []
    for operands, options in [
        ([SIGNAL[0]], {"n_fft": 8}),
        ([SIGNAL, np.hanning(7)], {"n_fft": 7, "hop_length": 3, "pad_mode": "constant"}),
        ([SIGNAL, np.hamming(5)], {"n_fft": 8, "win_length": 5, "pad_mode": "edge"}),
        ([SIGNAL], {"n_fft": 6, "win_length": 3, "center": False, "onesided": False}),
        ([COMPLEX], {"n_fft": 4, "hop_length": 5, "normalized": True}),
    ]:
        theirs = {k: "replicate" if v == "edge" else v for k, v in options.items()}
        x, window, *_ = *map(torch.tensor, operands), None
        want = torch.stft(x, window=window, return_complex=True, **theirs).numpy().mT
        cases += in_both_widths(F.stft, operands, want, **options)
    assert_all_match(cases)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")
def test_istft_agrees_with_torch_on_any_spectra():
    import torch

    spectra, cases = _rng.normal(size=(2, 6, 8)) + 1j * _rng.normal(size=(2, 6, 8)), []
    for operands, options in [
        ([spectra[0, :, :5]], {"n_fft": 8}),
        ([spectra[..., :4], np.hanning(7)], {"n_fft": 7, "hop_length": 3, "length": 16}),
        ([spectra[..., :5], np.hamming(5)], {"n_fft": 8, "win_length": 5, "normalized": True}),
        ([spectra], {"n_fft": 8, "center": False, "length": 30}),
        ([spectra], {"n_fft": 8, "hop_length": 3, "return_complex": True}),
    ]:
        x, window, *_ = *map(torch.tensor, operands), None
        want = torch.istft(x.mT, window=window, **options).numpy()
        cases += in_both_widths(F.istft, operands, want, **options)
    assert_all_match(cases)


def test_istft_gives_the_signal_back():
    def there_and_back(x):
        window = F.hann_window(6)
        return F.istft(F.stft(x, 8, 3, window=window), 8, 3, window=window, length=23)

    samples = (SIGNAL * 4).astype(np.int16).reshape(2, 1, 23)
    signals = samples, samples.astype(jnp.bfloat16), samples[:0]
    assert_all_match([Case(there_and_back, [x], x.astype(np.float32), atol=1e-5) for x in signals])


@pytest.mark.torch
def test_mel_filters_agree_with_transformers():
    from transformers.audio_utils import mel_filter_bank

    whisper = mel_filter_bank(201, 80, 0, 8000, 16000, "slaney", "slaney").astype(np.float32)
    cases = [Case(lambda: F.mel_filters(16000, 400, 80), [], whisper, ["tensor", "lazy", "graph"])]
    for scale, norm in [("htk", None), ("htk", "slaney"), ("slaney", None)]:
        want = mel_filter_bank(33, 6, 1200, 9000, 22050, norm, scale)
        options = {"mel_scale": scale, "norm": norm, "dtype": "float64"}

        def call(_, options=options):
            return F.mel_filters(22050, 64, 6, 1200, 9000, **options)

        cases.append(Case(call, [np.float32(0)], want))
    assert_all_match(cases)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.fft(x, 0), ShapeError, "n must be at least 1"),
        (lambda x: F.fft(x[:, :0]), ShapeError, "axis 1 must not be empty"),
        (lambda x: F.ifft(x, axis=2), IndexError, "axis 2 is out of range"),
        (lambda x: F.ifft(x, normalization="none"), ArgumentError, "normalization must be"),
        (lambda x: F.rfft(F.fft(x)), DTypeError, "x must be real"),
        (lambda x: F.stft(x, 46), ShapeError, "needs 24 or more samples, got 23"),
        (lambda x: F.stft(x, 24, center=False), ShapeError, "needs 24 or more samples"),
        (lambda x: F.stft(x, 8, 0), ShapeError, "hop_length must be at least 1"),
        (lambda x: F.stft(x, 8, window=x[0]), ShapeError, "from 1 to n_fft, 8, got 23"),
        (lambda x: F.stft(x, 8, 2, 4, x[0, :5]), ShapeError, "win_length is 4, but window has 5"),
        (lambda x: F.stft(x, 8, pad_mode="wrap"), ArgumentError, "pad_mode must be"),
        (lambda x: F.stft(F.fft(x), 8, onesided=True), DTypeError, "x must be real"),
        (lambda x: F.istft(x, 44), DTypeError, "x must be complex"),
        (lambda x: F.istft(F.stft(x, 8).T, 8), ShapeError, r"\[..., frames, 5\]"),
        (lambda x: F.istft(F.stft(x, 8), 8, return_complex=True), ArgumentError, "one-sided"),
        (lambda x: F.istft(F.stft(x, 4), 4, 5), ArgumentError, "no window covers sample"),
        (lambda x: F.mel_filters(0, 8, 2), ArgumentError, "sample_rate must be positive"),
        (lambda x: F.mel_filters(8, 8, 2, 5), ArgumentError, "f_min < f_max"),
        (lambda x: F.mel_filters(8, 8, 2, norm="l2"), ArgumentError, "norm must be"),
        (lambda x: F.mel_filters(8, 8, 2, dtype="int32"), DTypeError, "must be a float type"),
    ],
)
def test_bad_calls_are_refused(call, error, message):
    assert_refuses(call, [SIGNAL], error, message, ["tensor", "graph"])
