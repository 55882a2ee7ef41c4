"""Printing from compiled code."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from maxjax.ops._define import Op, call_op
from maxjax.ops._roles import Exact


def _write(label: str, values: Any = None) -> None:
    print(label if values is None else f"{label} = {np.asarray(values)}", flush=True)


def _print(value: Exact | None, label: str) -> Array:
    # A callback, not jax.debug.print: the label is text, and never a format string.
    operands = () if value is None else (value,)
    jax.debug.callback(functools.partial(_write, label), *operands, ordered=True)
    return jax.numpy.zeros(0, bool)


_PRINT = Op(_print, "print", has_effect=True)


def print_tensor(value: Any, label: str = "debug_tensor") -> None:
    """Prints a tensor under a label, or a string, each time that the model runs."""
    if isinstance(value, str):
        call_op(_PRINT, None, value if label == "debug_tensor" else f"{label} = {value}")
    else:
        call_op(_PRINT, value, label)
