"""Where a draw gets its key: its caller, a `using_key` block, a graph or the global state."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._dispatch import generator, host, mode, traced
from maxjax._dispatch.define import call_op, op_with
from maxjax._dispatch.handles import described, new_tensor, storage_of
from maxjax._dispatch.lazy import LazyRecorder
from maxjax._dispatch.storage import Hold, Storage
from maxjax._graph.recorder import GraphRecorder
from maxjax._kit.op import Op
from maxjax._kit.roles import DeviceLike, Exact
from maxjax._kit.shapes import is_tensor, show
from maxjax._kit.traits import PARALLEL
from maxjax._types.arrays import ArrayLike, TensorLike
from maxjax._types.defaults import resolve_device, setting
from maxjax._types.device import DeviceRef
from maxjax.dtype import DType
from maxjax.errors import ShapeError, UsageError
from maxjax.ops._shared.drawing import THREEFRY
from maxjax.tensor import Tensor


@dataclass
class _KeySource:
    """The key of a `using_key` block, and the trace and the recorder that it was opened in."""

    data: TensorLike
    generator: str | None
    place: tuple[object, object]
    draws: int = 0


_key_source: ContextVar[_KeySource | None] = ContextVar("key_source", default=None)


@contextmanager
def using_key(key: ArrayLike) -> Iterator[None]:
    """Gives the draws of a block their keys: the nth gets `jax.random.fold_in(key, n)`.

    So a model with dropout runs under `jax.jit` without passing a key to each layer. Open the
    block inside the innermost transform or loop body, which is traced only once.

    Example:
        >>> from maxjax import random
        >>> @jax.jit
        ... def differ(key):
        ...     with random.using_key(key):
        ...         return random.uniform() != random.uniform()
        >>> differ(jax.random.key(0)).item()
        True
    """
    with setting(_key_source, _KeySource(*_given_key(key), _place())):
        yield


def graph_state(device: DeviceLike | None = None) -> Tensor | None:
    recorder = mode.current_recorder()
    if recorder is None or not isinstance(recorder.root, GraphRecorder):
        return None
    return new_tensor(recorder.root.random_state(resolve_device(device)))


def key_for(key: object, device: DeviceLike | None) -> tuple[Any, str | None]:
    """Returns the data of a draw's key, and the name of its generator."""
    if key is not None:
        return _given_key(key)
    if source := _key_source.get():
        return _next_from(source), source.generator
    if (effects := traced.current_effects()) and effects.is_eager:
        if not effects.random_state:
            with jax.core.eval_context():
                effects.random_state.append(_new_state(None))
        drawn = mode.giving_tensors(call_op, _advance, new_tensor(effects.random_state[0]))[0]
        return drawn if mode.active() else storage_of(drawn).read(), THREEFRY
    if mode.current_trace() is not None:
        raise UsageError(
            "key is required under jax.jit and the like, where the global state would be read "
            "only once.\nPass key=jax.random.key(seed), or use `with random.using_key(key)`."
        )
    recorder = mode.current_recorder()
    if recorder is None or isinstance(recorder, LazyRecorder):
        return generator.next_state(), THREEFRY
    state = graph_state(device)
    state = new_tensor(_new_state(resolve_device(device))) if state is None else state
    return call_op(_advance, state)[0], THREEFRY


def _place() -> tuple[object, object]:
    recorder = mode.current_recorder()
    return mode.current_trace(), None if isinstance(recorder, LazyRecorder) else recorder


def _next_from(source: _KeySource) -> object:
    if source.place != _place():
        raise UsageError(
            "using_key was opened outside this transform, graph or loop body, where every pass "
            "would draw the same.\nPass a key in, and open the block inside."
        )
    key = mode.giving_tensors(_fold_in, source.data, source.generator, np.uint32(source.draws))
    source.draws += 1
    return key if mode.active() or mode.current_trace() is None else storage_of(key).read()


@op_with(axes=PARALLEL)
def _fold_in(key: Exact, generator: str | None, number: Exact) -> Array:
    folded = jax.random.fold_in(jax.random.wrap_key_data(key, impl=generator), number)
    return jax.random.key_data(folded)


def _new_state(device: DeviceRef | None) -> Storage:
    """Returns a state for a loop's body, which is traced once but needs a new key on each pass."""
    return Storage(host.upload(generator.next_state(), device), Hold.OWNED)


def _given_key(key: Any) -> tuple[Any, str | None]:
    value = described(key)
    if isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        if value.shape:
            raise ShapeError(f"key must be one key, got shape {show(value.shape)}.\nUse jax.vmap.")
        return jax.random.key_data(value), str(jax.random.key_impl(value))
    if not (is_tensor(key) and DType(key.dtype) is DType.uint32 and len(key.shape) == 1):
        raise UsageError(f"key must be a JAX key, got {key!r}.\nUse jax.random.key(seed).")
    return key, None


def _split_state(state: Exact) -> list[Array]:
    keys = jax.random.split(jax.random.wrap_key_data(state, impl=THREEFRY))
    return list(jax.random.key_data(keys))


_advance = Op(_split_state, "next_key", axes=PARALLEL, updates=1, id="next_key")
