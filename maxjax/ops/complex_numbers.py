"""Complex numbers: as a dtype, and in MAX's form, a last axis of (real, imaginary) pairs."""

import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import elementwise, op_with
from maxjax._kit.dtypes import as_float, at_least_float32, check_real
from maxjax._kit.op import Spec
from maxjax._kit.roles import Operand
from maxjax._kit.shapes import check_min_rank, is_static, show
from maxjax._kit.traits import Parallel
from maxjax._types.arrays import Shaped
from maxjax.errors import DTypeError, ShapeError
from maxjax.ops._shared.elementwise import aligned, real_valued
from maxjax.ops.trigonometry import arctangent


@elementwise
def complex(real: Operand, imag: Operand) -> Array:
    """Joins real and imaginary parts, which broadcast, into complex numbers.

    float64 parts give complex128, and any others complex64.

    Example:
        >>> F.complex(jnp.array([1.0, 2.0]), 3.0).tolist()
        [(1+3j), (2+3j)]
    """
    check_real(real=real, imag=imag)
    real, imag = (at_least_float32(as_float(part)) for part in aligned(real=real, imag=imag))
    return lax.complex(real, imag)


@elementwise
def conj(x: Operand) -> Array:
    """Returns the complex conjugate. Real numbers are unchanged.

    Example:
        >>> F.conj(jnp.array([1 + 2j])).tolist()
        [(1-2j)]
    """
    return jnp.conj(x)


@elementwise
def real(x: Operand) -> Array:
    """Returns the real part. Real numbers are unchanged.

    Example:
        >>> F.real(jnp.array([1 + 2j])).tolist()
        [1.0]
    """
    return jnp.real(x)


@elementwise
def imag(x: Operand) -> Array:
    """Returns the imaginary part. That of a real number is 0, in its own dtype.

    Example:
        >>> F.imag(jnp.array([1 + 2j])).tolist()
        [2.0]
    """
    return jnp.imag(x)


@elementwise
def angle(x: Operand) -> Array:
    """Returns the angle from the positive real axis, in [-π, π]. Integers give float32.

    Example:
        >>> F.angle(jnp.array([1j, -1])).tolist()
        [1.5707..., 3.1415...]
    """
    return real_valued(arctangent, y=jnp.imag(x), x=jnp.real(x))


def _paired(x: Shaped) -> Spec:
    check_real(x=x)
    check_min_rank(1, x=x)
    *leading, last = x.shape
    if is_static(last) and last % 2:
        raise ShapeError(f"the last axis of x must have an even size, got {last}.")
    return Spec((*leading, last // 2, 2), x.dtype)


@op_with(rule=_paired, axes=Parallel(exact=lambda x: x.shape[-1]))
def as_interleaved_complex(x: Operand) -> Array:
    """Pairs up alternating real and imaginary parts: `[..., 2 * n]` becomes `[..., n, 2]`.

    Example:
        >>> F.as_interleaved_complex(jnp.array([1, 2, 3, 4])).tolist()
        [[1, 2], [3, 4]]
    """
    return x.reshape(_paired(x).shape)


@elementwise
def complex_mul(lhs: Operand, rhs: Operand) -> Array:
    """Multiplies complex numbers held as `[..., 2]` pairs. The other axes broadcast.

    Example:
        >>> F.complex_mul(jnp.array([1, 2]), jnp.array([3, 4])).tolist()
        [-5, 10]
    """
    check_real(lhs=lhs, rhs=rhs)
    for name, x in (("lhs", lhs), ("rhs", rhs)):
        if x.shape[-1:] != (2,):
            raise ShapeError(
                f"{name} must have shape [..., 2], got {show(x.shape)}.\n"
                f"If real and imaginary parts alternate, pass F.as_interleaved_complex({name})."
            )
    lhs, rhs = aligned(lhs=lhs, rhs=rhs)
    if lhs.dtype == jnp.bool_:
        raise DTypeError("lhs and rhs must be numbers, got bool.\nCast them with F.cast.")
    (a, b), (c, d) = (jnp.unstack(at_least_float32(x), axis=-1) for x in (lhs, rhs))
    return jnp.stack([a * c - b * d, a * d + b * c], axis=-1).astype(lhs.dtype)
