"""Writing into a tensor or a buffer."""

from typing import Any

import jax

from maxjax._dispatch import mode
from maxjax._dispatch.define import call_op, named_in_errors
from maxjax._dispatch.handles import Handle, is_mutable, new_tensor, shape_of, storage_of, unwrapped
from maxjax._dispatch.storage import Hold, Storage
from maxjax.errors import UsageError
from maxjax.ops._shared.window import plan_window
from maxjax.ops.slicing import write_window


@named_in_errors
def buffer_store(destination: Any, source: object) -> None:
    """Overwrites all of `destination` in place. Values read from it earlier do not change.

    Args:
        destination: A `Tensor`, a `Buffer`, or in a graph a `BufferValue`.
        source: The new values, of the same shape and dtype.

    Example:
        >>> x = Tensor.zeros([2])
        >>> F.buffer_store(x, Tensor([1, 2]))
        >>> x.tolist()
        [1.0, 2.0]
    """
    store(destination, source, ...)


@named_in_errors
def buffer_store_slice(destination: Any, source: object, indices: object) -> None:
    """Overwrites a part of `destination` in place, at a cost that depends only on that part.

    Args:
        destination: A `Tensor`, a `Buffer`, or in a graph a `BufferValue`.
        source: The new values, in the exact shape of the part.
        indices: As in `slice_tensor`, without `None`. A slice whose bounds are tensors takes
            its size from `source`.

    Raises:
        IndexError: If an index or a bound is out of range. Nothing is written.

    Example:
        >>> x = Tensor.zeros([2, 2])
        >>> F.buffer_store_slice(x, Tensor([1, 2]), [-1])
        >>> x.tolist()
        [[0.0, 0.0], [1.0, 2.0]]
    """
    store(destination, source, indices)


def check_destination(destination: object, argument: str = "destination") -> None:
    if is_mutable(destination):
        return
    if isinstance(destination, Handle):
        advice = "Declare the input with a BufferType, or make one with ops.buffer_create."
    else:
        advice = "Wrap it in a Tensor, store into that, and read the result from it."
    kind = "jax.Array" if isinstance(destination, jax.Array) else type(destination).__name__
    raise UsageError(f"{argument} is a {kind}, which cannot be stored into.\n{advice}")


def store(destination: Any, source: object, indices: object, *, broadcast: bool = False) -> None:
    check_destination(destination)
    source, indices = unwrapped(source), unwrapped(indices)
    planned = plan_window(shape_of(destination), indices, stored=shape_of(source))
    storage, is_whole = storage_of(destination), planned[0].shape == shape_of(destination)
    if is_whole and mode.current_recorder() is None and storage.is_lost:
        lost = storage.value
        with jax.enable_x64(True):
            blank = jax.numpy.zeros(lost.shape, lost.dtype, device=lost.sharding)
        destination = new_tensor(Storage(blank, Hold.OWNED))
    mode.giving_tensors(call_op, write_window, destination, source, *planned, broadcast)
    if storage_of(destination) is not storage:
        storage.replace(storage_of(destination).value)
