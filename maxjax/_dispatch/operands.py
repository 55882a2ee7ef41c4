"""Gives the operands that are neither tensors nor JAX arrays their dtype."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.handles import Handle, described, unwrapped
from maxjax._dispatch.storage import DTYPES
from maxjax._ir.program import SizeOperand
from maxjax._kit.shapes import as_size
from maxjax._kit.signature import Parameter
from maxjax._types.defaults import resolve_dtype
from maxjax._types.dim import Dim, names_in
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import UsageError

Converted: TypeAlias = Handle | jax.Array | np.ndarray | SizeOperand

_SCALARS = (bool, int, float, complex)
_NARROW_FLOATS = {d.dtype for d in DType if d.is_float8() or d is DType.float16}

# The scalars that each dtype surely holds, which nearly all are.
SAFE_SCALARS: dict[np.dtype, tuple[float, float]] = {
    **{d.dtype: (np.iinfo(d.dtype).min, np.iinfo(d.dtype).max) for d in DType if d.is_integral()},
    **{DType[name].dtype: (-6e4, 6e4) for name in ("bfloat16", "float32", "float64")},
    DType.float16.dtype: (2**-14, 6e4),  # one range cannot leave out the tiny ones around 0
}


@functools.cache
def _kind(dtype: np.dtype) -> int:
    """Ranks bool, integer, float and complex."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


@functools.cache
def _common_dtype(*dtypes: np.dtype) -> np.dtype | None:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        try:
            return np.dtype(jnp.result_type(*dtypes))
        except ValueError:  # the op reports it
            return None


def convert_operands(
    operands: Sequence[Any], parameters: Sequence[Parameter], *, arrays_are_weak: bool, widens: bool
) -> list[Converted]:
    """Gives Python scalars their peers' dtype, and host arrays too if `arrays_are_weak`."""
    converted = list(operands)
    scalars, arrays, dtypes = [], [], []
    for i, x in enumerate(operands):
        if type(x) in _SCALARS and parameters[i].is_peer:
            scalars.append(i)
        elif isinstance(x, Handle) or (type(x) is not np.ndarray and isinstance(x, jax.Array)):
            if parameters[i].is_peer:
                dtypes.append(described(x).dtype)
        else:
            converted[i] = _plain(x, parameters[i])
            if parameters[i].is_peer:
                arrays.append(i)
    if not (arrays or scalars):
        return converted
    if not (dtypes and arrays_are_weak):
        dtypes += [described(converted[i]).dtype for i in arrays]
        arrays = []
    target = _common_dtype(*dtypes) if dtypes else None
    for i in scalars:
        converted[i] = _scalar_beside(operands[i], target, parameters[i].name, widens)
    for i in arrays:
        x, name = converted[i], parameters[i].name
        if isinstance(operands[i], np.generic):
            converted[i] = _scalar_beside(x.item(), target, name, widens)
        elif isinstance(operands[i], Dim | Shape) or target is None:
            continue
        elif isinstance(x, np.ndarray) and _kind(x.dtype) <= _kind(target):
            converted[i] = _given_dtype(x, target, name, widens)
        elif isinstance(x, np.ndarray) and _kind(x.dtype) == 2:  # floats beside integers
            converted[i] = host.cast_quietly(x, np.dtype(np.float32))
    return converted


def narrow_float_exceeded(
    operands: Sequence[object], parameters: Sequence[Parameter], compares: bool
) -> np.dtype | None:
    """Returns the peers' dtype, if a scalar among them is out of its range but not float32's.

    A comparison rounds a tiny scalar as a store would have, unless that gives 0.
    """
    peers = [x for x, parameter in zip(operands, parameters, strict=True) if parameter.is_peer]
    # A NumPy array may be big-endian, which JAX does not know.
    dtypes = [DType(x.dtype).dtype for x in peers if isinstance(x, np.ndarray)]
    dtypes += [described(x).dtype for x in peers if isinstance(x, Handle | jax.Array)]
    dtype = _common_dtype(*dtypes) if dtypes else None
    if dtype is None or dtype not in _NARROW_FLOATS:
        return None
    limits = jnp.finfo(dtype)
    low = float(limits.smallest_subnormal) / 2 if compares else float(limits.tiny)
    sizes = [abs(float(x)) for x in peers if isinstance(x, int | float | np.integer | np.floating)]
    is_exceeded = any(0 < size < low or float(limits.max) < size < math.inf for size in sizes)
    return dtype if is_exceeded else None


def as_weight(name: str, value: object) -> Handle | jax.Array | np.ndarray:
    if isinstance(value := unwrapped(value), Handle | jax.Array):
        return value
    if not host.is_host_array(value):
        raise UsageError(f"the weight {name!r} must be an array, got {type(value).__name__}.")
    return host.as_numpy(value)


def _plain(x: Any, parameter: Parameter) -> Converted:
    if type(x) is np.ndarray and x.dtype in DTYPES:
        return x.copy()  # the call may still be running when its caller refills the array
    if isinstance(x, Dim | Shape):
        sizes, shape = ((x,), ()) if isinstance(x, Dim) else (x, (len(x),))
        operand = SizeOperand(tuple(map(as_size, sizes)), shape)
        return operand if names_in(sizes) else operand.evaluate()
    if hasattr(x, "__tensorvalue__"):
        return x.__tensorvalue__()
    if host.is_host_array(x):
        return np.array(host.as_numpy(x))
    if jax.export.is_symbolic_dim(x):
        return jnp.asarray(x)
    if isinstance(x, _SCALARS) or (isinstance(x, list | tuple | range) and not parameter.is_peer):
        return host.from_python(x, None, parameter.name)
    advice = "\nWrap it: Tensor(values)." if isinstance(x, list | tuple | range) else ""
    raise UsageError(
        f"{parameter.name} must be a tensor, an array or a number, got {type(x).__name__}.{advice}"
    )


def _scalar_beside(x: Any, target: np.dtype | None, name: str, widens: bool) -> np.ndarray:
    kind = _SCALARS.index(type(x))
    if target is None or kind > _kind(target):
        if kind < 2:
            return host.from_python(x, None, name)
        real = resolve_dtype().dtype if target is None else target
        real = real if _kind(real) == 2 else np.dtype(np.float32)
        target = real if kind == 2 else np.dtype("c16" if real == np.float64 else "c8")
    low, high = SAFE_SCALARS.get(target, (1, 0))
    if kind < 3 and low <= x <= high:
        return np.array(x, target)
    return _given_dtype(x if _kind(target) < 2 or kind > 1 else float(x), target, name, widens)


def _given_dtype(x: object, target: np.dtype, name: str, widens: bool) -> np.ndarray:
    if target.kind in "iu":
        try:
            host.check_fits(x, target, name, "\nCast the other operand to a wider dtype.")
        except ValueError:
            if not widens:
                raise
            return host.from_python(x, None, name)
    return host.cast_quietly(x, target)
