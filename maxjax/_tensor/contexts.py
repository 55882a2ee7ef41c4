"""Blocks and functions whose calls are deferred, or give Tensors whatever they are given."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.dispatcher import gives_arrays
from maxjax._dispatch.handles import (
    Handle,
    is_mutable,
    is_result_type,
    new_tensor,
    storage_of,
    unwrapped,
)
from maxjax._dispatch.lazy import LazyRecorder
from maxjax._dispatch.storage import DTYPES
from maxjax._kit.shapes import is_tensor
from maxjax._types.defaults import setting
from maxjax.errors import UsageError
from maxjax.ops.placement import constant


@contextmanager
def lazy() -> Iterator[None]:
    """Checks and records the ops of a block, and runs them only when their values are needed.

    A tensor is computed, with just what it depends on, when it is awaited, read, or used after
    the block. One that is dropped first is never computed. The ops run one by one, so for speed
    use `maxjax.compile`.

    Example:
        >>> with F.lazy():
        ...     x = Tensor.ones([2]) * 3
        >>> x.real, x.tolist(), x.real
        (False, [3.0, 3.0], True)
    """
    if mode.current_trace() is not None:
        raise UsageError("F.lazy() cannot be used under jax.jit and the like, which defer already.")
    if mode.current_recorder() is not None:
        yield
        return
    with LazyRecorder().recording():
        yield


def functional(op: Callable[..., object]) -> Callable[..., Any]:
    """Makes a function of tensors callable as the ops of `F` are.

    In the body every call gives a Tensor, whose values cannot be read: the body is recorded,
    and run when it returns. Several results come back as a list.

    Example:
        >>> @F.functional
        ... def centered(x):
        ...     return x - x.mean()
        >>> centered(jnp.array([1.0, 3.0]))
        Array([-1.,  1.], dtype=float32)
    """

    def body(*args: object, **kwargs: object) -> object:
        current = mode.active() or mode.tensors()
        if current.in_graph or not current.x64 or mode.current_trace() is not None:
            with setting(mode.current, current._replace(in_graph=True)):
                return _as_tensors(op(*args, **kwargs))
        recorder = LazyRecorder()
        with recorder.recording():
            result = _as_tensors(op(*args, **kwargs))
        stored = filter(None, (reference() for reference in recorder.stored))
        for storage in (*stored, *(storage_of(x) for x in _leaves(result) if _is_handle(x))):
            storage.read()
        return result

    @functools.wraps(op)
    def wrapped(*args: object, **kwargs: object) -> object:
        return call_on_tensors(body, args, kwargs)

    return wrapped


def _is_handle(value: object) -> bool:
    return isinstance(value, Handle)


def _leaves(tree: object) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_handle)


def _as_tensor(value: object) -> Handle:
    return mode.giving_tensors(constant, value)


def _as_tensors(result: object) -> object:
    if isinstance(result, Handle) and is_mutable(result):
        return result if is_result_type(result) else new_tensor(storage_of(result))
    if is_tensor(result):
        return _as_tensor(result)
    if isinstance(result, Mapping):
        return {key: _as_tensors(value) for key, value in result.items()}
    if isinstance(result, Iterable) and not isinstance(result, str):
        return list(map(_as_tensors, result))
    return result


def call_on_tensors(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    """Calls code that is written for Tensors, and returns what an op would for these arguments."""
    args, kwargs = unwrapped(args), {name: unwrapped(x) for name, x in kwargs.items()}
    leaves = _leaves((args, kwargs))
    if any(map(_needs_wrapping, leaves)):
        args = tuple(map(_with_tensors, args))
        kwargs = {name: _with_tensors(x) for name, x in kwargs.items()}
    if not gives_arrays(leaves):
        return mode.giving_tensors(function, *args, **kwargs)
    with setting(mode.current, mode.Mode(mode.current_trace(), x64=False)):
        result = function(*args, **kwargs)
    return _map(Handle, lambda x: new_tensor(storage_of(x)).__jax_array__(), result)


def _needs_wrapping(leaf: object) -> bool:
    """Whether a leaf is a JAX array or a graph's value. No tensor can hold a random key."""
    if isinstance(leaf, Handle):
        return not is_mutable(leaf)
    return isinstance(leaf, jax.Array) and leaf.dtype in DTYPES


def _with_tensors(argument: object) -> object:
    if not any(map(_needs_wrapping, _leaves(argument))):
        return argument  # itself and no copy, since the function may change it
    return _map(object, lambda x: _as_tensor(x) if _needs_wrapping(x) else x, argument)


def _map(kind: type, convert: Callable[..., object], tree: object) -> Any:
    return jax.tree.map(
        lambda x: convert(x) if isinstance(x, kind) else x, tree, is_leaf=_is_handle
    )
