"""Turns a function of `F` into one that gives `TensorValue`s."""

import functools
from collections.abc import Callable
from typing import Any

from maxjax._dispatch import mode
from maxjax._dispatch.handles import storage_of, view
from maxjax.graph.value import TensorValue
from maxjax.tensor import Tensor


def as_value(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(as_value, result))
    return view(TensorValue, storage_of(result)) if isinstance(result, Tensor) else result


def on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return as_value(mode.giving_tensors(function, *args, **kwargs))

    return wrapped
