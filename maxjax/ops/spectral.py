"""The inverse real Fourier transform, and the window function that goes with it."""

import enum
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxjax._dispatch.define import op_with
from maxjax._kit.choices import check_member
from maxjax._kit.dtypes import allowed_dtype, as_float, at_least_float32, is_complex, is_inexact
from maxjax._kit.op import Spec
from maxjax._kit.padding import true_size
from maxjax._kit.roles import DeviceLike, DTypeLike, Operand, Size
from maxjax._kit.shapes import at_most, check_min_rank, show
from maxjax._kit.sizes import check_at_least, check_not_negative
from maxjax._kit.traits import SIZED, Parallel
from maxjax._types.arrays import Shaped
from maxjax._types.dim import Length
from maxjax.dtype import DType
from maxjax.errors import DTypeError, ShapeError


class Normalization(enum.Enum):
    """Which direction of a Fourier transform of `n` points carries the factor 1/n.

    The inverse transform is scaled by 1/n for BACKWARD, 1/√n for ORTHO and 1 for FORWARD.
    """

    BACKWARD = "backward"
    ORTHO = "ortho"
    FORWARD = "forward"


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
