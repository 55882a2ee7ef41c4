"""The short-time Fourier transform, and its inverse."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.checks import require
from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import as_float, at_least_float32, check_real, is_complex
from maxjax._kit.fences import apart
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_shape, true_size, with_tail
from maxjax._kit.roles import Exact, Operand, Size
from maxjax._kit.shapes import at_most, check_min_rank, check_rank, show
from maxjax._kit.sizes import check_at_least, may_equal
from maxjax._kit.traits import Sized
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.errors import ArgumentError, DTypeError, ShapeError
from maxjax.ops._shared.fourier import spectrum_dtype, transform
from maxjax.ops._shared.sliding import SlidingWindow, add_windows

_LEAST_COVER = 1e-11  # PyTorch's bound, below which a sample counts as lost


def _framing(
    n_fft: int, hop_length: int | None, win_length: int | None, window: Shaped | None, center: bool
) -> SlidingWindow:
    """Checks the arguments that both directions take."""
    hop_length = max(n_fft // 4, 1) if hop_length is None else hop_length
    check_at_least(1, n_fft=n_fft, hop_length=hop_length)
    width: Length = n_fft if win_length is None else win_length
    if window is not None:
        check_rank(1, window=window)
        check_real(window=window)
        (width,) = window.shape
        if win_length is not None and not may_equal(width, win_length):
            raise ShapeError(f"win_length is {win_length}, but window has {width} elements.")
    if not (at_most(1, width) and at_most(width, n_fft)):
        raise ShapeError(f"the window's length must be from 1 to n_fft, {n_fft}, got {width}.")
    margin = n_fft // 2 if center else 0
    return SlidingWindow(n_fft, hop_length, 1, margin, margin)


def _taper(frames: Array, window: Array | None, win_length: int | None) -> Array:
    """Returns the window in the middle of a frame, in the real dtype of `frames`."""
    dtype, n_fft = jnp.finfo(frames.dtype).dtype, frames.shape[-1]
    window = jnp.ones(win_length or n_fft, dtype) if window is None else window.astype(dtype)
    spare = n_fft - window.shape[0]
    return lax.pad(window, jnp.zeros((), dtype), [(spare // 2, spare - spare // 2, 0)])


def _stft_rule(
    x: Shaped,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Shaped | None,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
) -> Spec:
    check_min_rank(1, x=x)
    check_choice("pad_mode", pad_mode, ("reflect", "constant", "edge"))
    frame = _framing(n_fft, hop_length, win_length, window, center)
    if onesided and is_complex(x.dtype):
        raise DTypeError(f"with onesided, x must be real, got {x.dtype}.")
    *batch, length = x.shape
    least = n_fft if not center else frame.before + 1 if pad_mode == "reflect" else 1
    if not at_most(least, length):
        purpose = f"pad_mode={pad_mode!r}" if center else "center=False"
        raise ShapeError(
            f"with n_fft={n_fft} and {purpose}, the last axis of x needs {least} or more "
            f"samples, got {length}."
        )
    is_half = not is_complex(x.dtype) if onesided is None else onesided
    bins = n_fft // 2 + 1 if is_half else n_fft
    return Spec((*batch, frame.count(length), bins), spectrum_dtype(x))


@op_with(rule=_stft_rule, axes=Sized(exact="window"))
def stft(
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Exact | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Array:
    """Returns the spectra of a signal's frames: `[..., samples]` gives `[..., frames, bins]`.

    This is `torch.stft` with the bins last, where `conv1d` wants them. The dtype is that of `fft`.

    Args:
        n_fft: The samples in a frame.
        hop_length: The step from one frame to the next. The default is `n_fft // 4`.
        win_length: The window's length, if it is less than `n_fft`. Zeros go on both its sides.
        window: Real weights for a frame's samples, such as `hann_window`. The default is ones.
        center: Pad both ends by `n_fft // 2`, so that frame `i` is centred on `i * hop_length`.
        pad_mode: How to pad: "reflect", "constant" (zeros) or "edge".
        normalized: Divide by √n_fft.
        onesided: Keep only the `n_fft // 2 + 1` bins of `rfft`. That is the default for real `x`.

    Example:
        >>> abs(F.stft(jnp.array([1.0, 2.0, 4.0]), 2, hop_length=1, center=False)).tolist()
        [[3.0, 1.0], [6.0, 2.0]]
    """
    framing = n_fft, hop_length, win_length, window, center
    *_, count, bins = _stft_rule(x, *framing, pad_mode, normalized, onesided).shape
    frames = _frames(x, _framing(*framing), cast(int, count), pad_mode)
    # Or XLA would compute a window such as Hann's again for every frame.
    taper = apart(lambda taper: taper, _taper(frames, window, win_length))
    frames *= jnp.broadcast_to(taper, frames.shape)
    function = jnp.fft.fft if bins == n_fft else jnp.fft.rfft
    return transform(function, frames, None, -1, "ortho" if normalized else "backward")


def _frames(x: Array, frame: SlidingWindow, count: int, pad_mode: str) -> Array:
    """Pads and cuts in one gather, which reads nothing beyond the signal's true end."""
    last = true_size(true_shape(x)[-1]) - 1
    positions = frame.positions(count) - frame.before
    if pad_mode == "reflect":
        positions = last - abs(last - abs(positions))
    inside = jnp.clip(positions, 0, last)
    frames = jnp.take(at_least_float32(as_float(x)), inside, -1, mode="clip")
    if pad_mode == "constant":
        return jnp.where(jnp.broadcast_to(positions == inside, frames.shape), frames, 0)
    return frames


def _istft_rule(
    x: Shaped,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Shaped | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Length | None,
    return_complex: bool,
) -> Spec:
    check_min_rank(2, x=x)
    frame = _framing(n_fft, hop_length, win_length, window, center)
    if not is_complex(x.dtype):
        raise DTypeError(f"x must be complex, got {x.dtype}.\nJoin its parts with F.complex.")
    *batch, count, bins = x.shape
    is_half = bins != n_fft if onesided is None else onesided
    wanted = n_fft // 2 + 1 if is_half else n_fft
    if not (may_equal(bins, wanted) and at_most(1, count)):
        raise ShapeError(
            f"for n_fft={n_fft}, x must be [..., frames, {wanted}] with a frame or more, "
            f"got {show(x.shape)}.\nIf the frames are last, pass F.transpose(x, -1, -2)."
        )
    if is_half and return_complex:
        raise ArgumentError(f"return_complex needs all {n_fft} bins, but x is one-sided.")
    if length is None:
        length = frame.cropped(count)
    else:
        check_at_least(1, length=length)
    return Spec((*batch, length), x.dtype if return_complex else np.finfo(x.dtype).dtype)


@op_with(rule=_istft_rule, axes=Sized(exact=lambda x, window, **_: (x.shape[-1], window)))
def istft(
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Exact | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Array:
    """Inverts `stft`, given its arguments: `[..., frames, bins]` gives `[..., samples]`.

    As in `torch.istft`, the windowed frames are added up, and divided by the sum of the squared
    windows. A sample that no window covers raises an error, or under `jax.jit` is not finite.

    Args:
        onesided: `x` has `n_fft // 2 + 1` bins. The default is to tell from its shape.
        length: Cuts the signal to this length, or extends it with zeros. Pass the original's to
            get back the samples after the last whole hop.
        return_complex: Return a complex signal, which takes all `n_fft` bins.

    Example:
        >>> spectra = F.stft(jnp.array([1.0, 2.0, 4.0]), 2, hop_length=1)
        >>> F.istft(spectra, 2, hop_length=1).tolist()
        [1.0, 2.0, 4.0]
    """
    framing = n_fft, hop_length, win_length, window, center
    result = _istft_rule(x, *framing, normalized, onesided, length, return_complex)
    frame, count, bucket = _framing(*framing), true_shape(x)[-2], cast(int, result.shape[-1])
    function = jnp.fft.ifft if return_complex else jnp.fft.irfft
    frames = transform(function, x, n_fft, -1, "ortho" if normalized else "backward")
    taper = jnp.broadcast_to(_taper(frames, window, win_length), frames.shape[-2:])
    taper = with_tail(taper, 0, [0], (count, n_fft))
    frames = with_tail(frames, 0, [-2], (*frames.shape[:-2], count, n_fft))

    def add_up(frames: Array) -> Array:
        total = add_windows(frames, frames.ndim - 2, frame._replace(after=0), whole)
        widths = [(0, 0, 0)] * (total.ndim - 1) + [(0, bucket - total.shape[-1], 0)]
        return lax.pad(total, jnp.zeros((), total.dtype), widths)

    whole = frame.extent(x.shape[-2]) - frame.before
    signal, cover = add_up(frames * jnp.broadcast_to(taper, frames.shape)), add_up(taper * taper)
    samples = jnp.arange(bucket)
    wanted = frame.cropped(count) if length is None else length
    is_spare = samples >= jnp.minimum(
        true_size(wanted), true_size(frame.extent(count) - frame.before)
    )
    require(
        is_spare | (cover >= _LEAST_COVER),
        "no window covers sample {}, so it cannot be recovered.\n"
        "Use a shorter hop_length, or center=True if the window begins with 0.",
        samples,
        ArgumentError,
    )
    return signal / jnp.broadcast_to(jnp.where(is_spare, 1, cover), signal.shape)
