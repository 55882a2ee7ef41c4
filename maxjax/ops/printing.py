"""Printing from compiled code."""

import functools

import jax
import numpy as np
from jax import Array

from maxjax._dispatch.define import call_op
from maxjax._kit.op import Op
from maxjax._kit.padding import true_shape, true_size
from maxjax._kit.roles import Exact
from maxjax._kit.traits import SIZED


def _write(label: str, dtype: np.dtype | None, sizes: Array, *parts: Array) -> None:
    if dtype is not None:
        values = np.stack(parts, -1)[tuple(map(slice, np.asarray(sizes)))]
        label = f"{label} = {values.reshape(-1).view(dtype).reshape(values.shape[:-1])}"
    print(label, flush=True)


def _in_words(x: Array) -> list[Array]:
    """Splits wide elements: a callback may run on a thread where 64-bit types are off."""
    if x.dtype.kind == "c":
        return _in_words(x.real) + _in_words(x.imag)
    if x.dtype.itemsize < 8:
        return [x]
    return list(jax.numpy.unstack(jax.lax.bitcast_convert_type(x, np.uint32), axis=-1))


def _print(value: Exact | None, label: str) -> Array:
    # A callback, not jax.debug.print: the label is text, and never a format string.
    dtype, parts = (None, []) if value is None else (value.dtype, _in_words(value))
    shape = () if value is None else true_shape(value)
    sizes = jax.numpy.array(list(map(true_size, shape)), np.int32)
    jax.debug.callback(functools.partial(_write, label, dtype), sizes, *parts, ordered=True)
    return jax.numpy.zeros(0, bool)


_PRINT = Op(_print, "print", axes=SIZED, has_effect=True, id="print")


def print_tensor(value: object, label: str = "debug_tensor") -> None:
    """Prints a tensor under a label, or a string, each time that the model runs."""
    if isinstance(value, str):
        call_op(_PRINT, None, value if label == "debug_tensor" else f"{label} = {value}")
    else:
        call_op(_PRINT, value, label)
