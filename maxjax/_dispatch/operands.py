"""Gives the operands that are neither tensors nor JAX arrays their dtype."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.nodes import SizeOperand
from maxjax._dispatch.signature import Parameter
from maxjax._dispatch.storage import Handle
from maxjax._types.defaults import resolve_dtype
from maxjax._types.dim import Dim, names_in
from maxjax._types.shape import Shape
from maxjax.errors import UsageError
from maxjax.ops._shapes import as_size

_SCALARS = (bool, int, float, complex)


@functools.cache
def _kind(dtype: Any) -> int:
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
) -> list[Any]:
    """Returns the operands as handles, JAX arrays, NumPy arrays and size operands.

    Python scalars take the dtype of their peers, and so do host arrays if `arrays_are_weak`.
    """
    converted = [_plain(x, parameter) for x, parameter in zip(operands, parameters, strict=True)]
    peers = [i for i, parameter in enumerate(parameters) if parameter.is_peer]
    firm = [i for i in peers if isinstance(operands[i], Handle | jax.Array)]
    if not (firm and arrays_are_weak):
        firm = [i for i in peers if not isinstance(converted[i], _SCALARS)]
    dtypes = [getattr(converted[i], "_described", converted[i]).dtype for i in firm]
    target = _common_dtype(*dtypes) if dtypes else None
    for i in peers:
        if i in firm or isinstance(operands[i], Dim | Shape):
            continue
        x = converted[i]
        if isinstance(x, _SCALARS) or isinstance(operands[i], np.generic):
            scalar = x.item() if isinstance(x, np.ndarray) else x
            converted[i] = _scalar_beside(scalar, target, parameters[i].name, widens)
        elif isinstance(x, np.ndarray) and target is not None and _kind(x.dtype) <= _kind(target):
            converted[i] = _given_dtype(x, target, parameters[i].name, widens)
    return converted


def _plain(x: Any, parameter: Parameter) -> Any:
    if isinstance(x, Handle | jax.Array) or (type(x) in _SCALARS and parameter.is_peer):
        return x
    if isinstance(x, Dim | Shape):
        sizes, shape = ((x,), ()) if isinstance(x, Dim) else (x, (len(x),))
        operand = SizeOperand(tuple(map(as_size, sizes)), shape)
        return operand if names_in(sizes) else operand.evaluate()
    if hasattr(x, "__tensorvalue__"):
        return x.__tensorvalue__()
    if host.is_host_array(x):
        return np.array(host.as_numpy(x))  # a copy: the call may run after its caller moves on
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
    if target.kind == "f" and abs(x) < 6e4:  # the common case, and it cannot overflow
        return np.array(x, target)
    return _given_dtype(x if _kind(target) < 2 or kind > 1 else float(x), target, name, widens)


def _given_dtype(x: Any, target: np.dtype, name: str, widens: bool) -> np.ndarray:
    if target.kind in "iu":
        try:
            host.check_fits(x, target, name, "\nCast the other operand to a wider dtype.")
        except ValueError:
            if not widens:
                raise
            return host.from_python(x, None, name)
    return host.cast_quietly(x, target)
