"""How a `Tensor` or a `Buffer` trades its values with Python, NumPy, JAX and DLPack."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import numpy.typing as npt

from maxjax._dispatch import host
from maxjax._dispatch.handles import Handle, storage_of, unwrapped
from maxjax._dispatch.storage import Hold, Storage, explain_loss
from maxjax._kit.packed import unpack
from maxjax._kit.shapes import show
from maxjax._types.device import Device
from maxjax._types.habits import ARRAY_HABITS, missing_attribute
from maxjax.errors import LostValueError, UsageError

_DLPACK_HOSTS = (1, 3, 11)  # plain memory, and that pinned for CUDA and ROCm

# NumPy hands these to an object's method of the same name, whose defaults here are MAX's.
_DELEGATED = {
    *(np.amax, np.amin, np.max, np.mean, np.min, np.prod, np.sum, np.var),
    *(np.reshape, np.squeeze),
}


class Readable(Handle):
    __slots__ = ()

    @property
    def device(self) -> Device:
        """Where the values are."""
        return self._device.to_device()

    def _peek(self) -> np.ndarray:
        """Returns the values for a use that ends at once, so a later store need not copy."""
        with self._storage.lock:
            return _fetched(unpack(self._storage.read()))

    def to_numpy(self) -> np.ndarray:
        """Returns the present values as a read-only NumPy array, from any device."""
        return _fetched(self._storage.share())

    def tolist(self) -> Any:
        """Returns the values as nested lists of Python numbers."""
        return self._peek().tolist()

    def item(self) -> Any:
        """Returns the only element, at any rank, as a Python number."""
        value = self._storage.read()
        if math.prod(value.shape) != 1:
            raise UsageError(
                f"only a tensor of one element is a number or a truth value; this one has shape "
                f"{show(value.shape)}.\nReduce it first, as with F.all(x, axis=None)."
            )
        return self._peek().item()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_numpy(), dtype, copy=copy)

    @property
    def __numpy_dtype__(self) -> np.dtype:
        """For `jnp.zeros_like` and others that ask NumPy for an object's dtype."""
        return self.dtype.dtype

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> object:
        if function in _DELEGATED:
            args = [x.to_numpy() if isinstance(x, Readable) else x for x in args]
        return inspect.unwrap(function)(*args, **kwargs)

    def __jax_array__(self) -> jax.Array:
        return host.narrowed(self._storage.share(), "the tensor")

    def __dlpack__(self, **options: object) -> Any:
        return _known(self._storage.share()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _known(unpack(self._storage.read())).__dlpack_device__()

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> object:
            return missing_attribute(self, name, ARRAY_HABITS)


def _known(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()
    if array is None:
        raise UsageError(
            "a tensor's values cannot be read under jax.jit and the like.\n"
            "Return the tensor, or branch with F.where or F.cond."
        )
    return array


def _fetched(array: jax.Array) -> np.ndarray:
    try:
        return np.asarray(_known(array))
    except RuntimeError as error:
        explain_loss(error)
        raise LostValueError(
            f"the call that was to give this tensor its values failed: {error}\n"
            "x[...] = values gives it a value again."
        ) from error


def import_array(array: Any) -> Storage:
    """Returns storage for any DLPack array, in the array's own memory where JAX can use that."""
    if isinstance(array, Handle):
        return storage_of(array)
    if isinstance(array := unwrapped(array), jax.Array):
        return Storage(array)
    if not hasattr(array, "__dlpack__"):
        raise UsageError(f"from_dlpack needs an array, got {type(array).__name__}.")
    with jax.core.eval_context(), jax.enable_x64(True):
        if array.__dlpack_device__()[0] in _DLPACK_HOSTS:
            return Storage(host.borrow(host.as_numpy(array)), Hold.BORROWED)
        array = host.plain_torch(array).contiguous() if host.is_torch(array) else array
        return Storage(jax.dlpack.from_dlpack(array), Hold.BORROWED)
