"""Fourier transforms, and the window function and filter bank that go with them."""

import enum
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.choices import check_choice, check_member
from maxjax._kit.dtypes import (
    allowed_dtype,
    as_float,
    at_least_float32,
    check_real,
    is_complex,
    is_inexact,
)
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_size
from maxjax._kit.records import record
from maxjax._kit.roles import DeviceLike, DTypeLike, Operand, Size
from maxjax._kit.shapes import at_most, check_axis, check_min_rank, show
from maxjax._kit.sizes import check_at_least, check_not_negative, with_size
from maxjax._kit.traits import PARALLEL, SIZED, Parallel
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from maxjax.ops._shared.fourier import spectrum_dtype, transform


@record
class Normalization(enum.Enum):
    """Which direction of a Fourier transform of `n` points carries the factor 1/n.

    The inverse transform is scaled by 1/n for BACKWARD, 1/√n for ORTHO and 1 for FORWARD.
    """

    BACKWARD = "backward"
    ORTHO = "ortho"
    FORWARD = "forward"


def _fft_rule(x: Shaped, n: Length | None, axis: int, normalization: object) -> Spec:
    check_member("normalization", normalization, Normalization)
    axis = check_axis(axis, len(x.shape))
    if n is None:
        n = x.shape[axis]
        if not at_most(1, n):
            raise ShapeError(f"without n, axis {axis} must not be empty, got {show(x.shape)}.")
    check_at_least(1, n=n)
    return Spec(with_size(x.shape, axis, n), spectrum_dtype(x))


def _rfft_rule(x: Shaped, n: Length | None, axis: int, normalization: object) -> Spec:
    check_real(x=x)
    whole = _fft_rule(x, n, axis, normalization)
    bins = whole.shape[axis] // 2 + 1
    return Spec(with_size(whole.shape, axis % whole.ndim, bins), whole.dtype)


_EXACT_AXIS = Parallel(exact=lambda x, n, axis, **_: (x.shape[axis], n))


@op_with(rule=_fft_rule, axes=_EXACT_AXIS)
def fft(
    x: Operand,
    n: Size | None = None,
    axis: int = -1,
    normalization: Normalization | str = Normalization.BACKWARD,
) -> Array:
    """Returns the discrete Fourier transform along an axis, as `numpy.fft.fft` does.

    The result is complex128 for float64 and complex128, and complex64 for every other dtype.

    Args:
        n: The length to which the axis is first cut or zero-padded.
        normalization: A `Normalization`, or "backward", "ortho" or "forward".

    Example:
        >>> F.fft(jnp.array([1.0, 2.0])).tolist()
        [(3+0j), (-1+0j)]
    """
    _fft_rule(x, n, axis, normalization)
    return transform(jnp.fft.fft, x, n, axis, Normalization(normalization).value)


@op_with(rule=_fft_rule, axes=_EXACT_AXIS)
def ifft(
    x: Operand,
    n: Size | None = None,
    axis: int = -1,
    normalization: Normalization | str = Normalization.BACKWARD,
) -> Array:
    """Returns the complex signal that has the given spectrum: the inverse of `fft`.

    Example:
        >>> F.ifft(jnp.array([3.0, -1.0])).tolist()
        [(1+0j), (2+0j)]
    """
    _fft_rule(x, n, axis, normalization)
    return transform(jnp.fft.ifft, x, n, axis, Normalization(normalization).value)


@op_with(rule=_rfft_rule, axes=_EXACT_AXIS)
def rfft(
    x: Operand,
    n: Size | None = None,
    axis: int = -1,
    normalization: Normalization | str = Normalization.BACKWARD,
) -> Array:
    """Returns the first `n // 2 + 1` bins of a real signal's `fft`, which the others mirror.

    Example:
        >>> abs(F.rfft(jnp.array([2.0, 1.0, 0.0, 1.0]))).tolist()
        [4.0, 2.0, 0.0]
    """
    _rfft_rule(x, n, axis, normalization)
    return transform(jnp.fft.rfft, x, n, axis, Normalization(normalization).value)


def _irfft_rule(
    input_tensor: Shaped, n: Length | None, axis: int, normalization: object, *options: object
) -> Spec:
    input_is_complex, _buffer_size_mb = options
    check_member("normalization", normalization, Normalization)
    check_min_rank(1, input_tensor=input_tensor)
    shape, dtype = list(input_tensor.shape), input_tensor.dtype
    if input_is_complex and not is_complex(dtype) and (shape.pop() != 2 or not shape):
        raise ShapeError(
            "with input_is_complex, input_tensor must have shape [..., bins, 2], "
            f"got {show(input_tensor.shape)}.\n"
            "If real and imaginary parts alternate, pass F.as_interleaved_complex(input_tensor)."
        )
    axis %= len(shape)
    if n is None or n == 0:
        if not at_most(2, shape[axis]):
            raise ShapeError(f"without n, axis {axis} needs 2 bins or more, got {shape[axis]}.")
        n = 2 * (shape[axis] - 1)
    check_at_least(1, n=n)
    shape[axis] = n
    return Spec(tuple(shape), jnp.finfo(dtype).dtype if is_inexact(dtype) else np.dtype(np.float32))


def _transformed(
    input_tensor: Shaped, n: Length | None, axis: int, input_is_complex: bool, **_: object
) -> object:
    are_pairs = input_is_complex and not is_complex(input_tensor.dtype)
    shape = input_tensor.shape[:-1] if are_pairs else input_tensor.shape
    return shape[axis % len(shape)], n


@op_with(rule=_irfft_rule, axes=Parallel(exact=_transformed))
def irfft(
    input_tensor: Operand,
    n: Size | None = None,
    axis: int = -1,
    normalization: Normalization | str = Normalization.BACKWARD,
    input_is_complex: bool = False,
    buffer_size_mb: int = 512,
) -> Array:
    """Returns the real signal that has the given half spectrum, as `numpy.fft.irfft` does.

    The result has the input's float dtype, or that of its parts. Integers give float32.

    Args:
        input_tensor: The bins: real numbers, complex ones, or pairs.
        n: The signal's length. The bins are cut or zero-padded to `n // 2 + 1`. None or 0 means
            `2 * (bins - 1)`.
        axis: The axis of the bins, modulo the rank. An axis of pairs is not counted.
        normalization: A `Normalization`, or "backward", "ortho" or "forward".
        input_is_complex: The last axis of a real input holds (real, imaginary) pairs.
        buffer_size_mb: Has no effect.

    Example:
        >>> F.irfft(jnp.array([4.0, 2.0, 0.0])).tolist()
        [2.0, 1.0, 0.0, 1.0]
    """
    signal = _irfft_rule(input_tensor, n, axis, normalization, input_is_complex, buffer_size_mb)
    bins = at_least_float32(as_float(input_tensor))
    if not is_complex(bins.dtype):
        parts = jnp.unstack(bins, axis=-1) if input_is_complex else (bins, jnp.zeros_like(bins))
        bins = lax.complex(*parts)
    axis %= bins.ndim
    norm = Normalization(normalization).value
    return jnp.fft.irfft(bins, cast(int, signal.shape[axis]), axis, norm).astype(signal.dtype)


@op_with(axes=SIZED)
def hann_window(
    window_length: Size,
    device: DeviceLike = None,
    periodic: bool = True,
    dtype: DTypeLike = DType.float32,
) -> Array:
    """Returns the Hann window, (1 - cos(2πi / N)) / 2. A length of 1 gives `[1]`.

    Args:
        periodic: N is the length, as spectral analysis wants. If false, N is one less and the
            window is symmetric, like `numpy.hanning`.

    Example:
        >>> F.hann_window(3, periodic=False).tolist()
        [0.0, 1.0, 0.0]
    """
    check_not_negative(window_length=window_length)
    if not is_inexact(dtype):
        raise DTypeError(f"dtype must be a float type, got {dtype}.")
    index, length = jnp.arange(window_length), true_size(window_length)
    period = jnp.maximum(length if periodic else length - 1, 1)
    # As sin² of the distance to the nearer end, it is exactly symmetric and accurate near zero.
    phase = jnp.minimum(index, period - index).astype(allowed_dtype(np.float64)) / period
    window = jnp.sin(np.pi * phase) ** 2
    return jnp.where(jnp.asarray(length) == 1, 1, window).astype(dtype)


@op_with(axes=PARALLEL)
def mel_filters(
    sample_rate: float,
    n_fft: int,
    n_mels: int,
    f_min: float = 0.0,
    f_max: float | None = None,
    *,
    mel_scale: str = "slaney",
    norm: str | None = "slaney",
    dtype: DTypeLike = DType.float32,
    device: DeviceLike = None,
) -> Array:
    """Returns triangular filters at even steps of pitch, `[n_fft // 2 + 1, n_mels]`.

    `power @ filters` turns the power of an `stft` into a mel spectrogram. The defaults are those
    of Whisper. A filter that falls between two bins is all zeros.

    Args:
        sample_rate: Samples per second.
        f_min: Where the first filter begins, in hertz.
        f_max: Where the last one ends. The default is half the sample rate.
        mel_scale: "slaney" is linear up to 1 kHz and logarithmic above. "htk" is
            `2595 * log10(1 + f / 700)`.
        norm: "slaney" gives each triangle an area of 1, and None a height of 1.

    Example:
        >>> F.mel_filters(8, n_fft=8, n_mels=1, norm=None).tolist()
        [[0.0], [0.5], [1.0], [0.5], [0.0]]
    """
    check_at_least(1, n_fft=n_fft, n_mels=n_mels)
    check_choice("mel_scale", mel_scale, ("slaney", "htk"))
    if norm not in ("slaney", None):
        raise ArgumentError(f"norm must be 'slaney' or None, got {norm!r}.")
    if not is_inexact(dtype):
        raise DTypeError(f"dtype must be a float type, got {dtype}.")
    if not 0 < sample_rate < np.inf:
        raise ArgumentError(f"sample_rate must be positive and finite, got {sample_rate}.")
    f_max = sample_rate / 2 if f_max is None else f_max
    if not 0 <= f_min < f_max < np.inf:
        raise ArgumentError(f"0 <= f_min < f_max < inf must hold, got {f_min} and {f_max}.")

    # In NumPy, so that the table is computed in float64 whatever JAX allows.
    corners = _even_pitches(np.array([f_min, f_max], np.float64), n_mels + 2, mel_scale)
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(n_fft, 1 / sample_rate)[:, None]
    filters = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return jnp.asarray((filters * 2 / (high - low) if norm else filters).astype(dtype))


def _even_pitches(ends: np.ndarray, count: int, mel_scale: str) -> np.ndarray:
    """Returns frequencies from one end to the other. Even steps do not depend on the mel's unit."""
    if mel_scale == "htk":
        first, last = np.log1p(ends / 700)
        return 700 * np.expm1(np.linspace(first, last, count))
    # Slaney's scale takes 15 steps up to 1 kHz, and 27 from there to 6.4 kHz.
    growth = np.log(6.4) * 15 / 27
    first, last = np.minimum(ends / 1000, 1) + np.log(np.maximum(ends / 1000, 1)) / growth
    pitches = np.linspace(first, last, count)
    return 1000 * np.where(pitches < 1, pitches, np.exp((pitches - 1) * growth))
