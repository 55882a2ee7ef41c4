"""Matches a state dict to a module's parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from maxjax._checkpoints.stored import StoredTensor
from maxjax._dispatch import host, mode
from maxjax._dispatch.calls import Symbol
from maxjax._dispatch.handles import Handle, described, device_of, storage_of
from maxjax._dispatch.operands import as_weight
from maxjax._dispatch.storage import is_sharded
from maxjax._graph.cursor import as_stored, encoding_of
from maxjax._kit.dtypes import is_float
from maxjax._kit.op import Spec
from maxjax._kit.weights import cast_weight, check_encoding, check_present, check_weight, listed
from maxjax._tensor.encodings import noted_encoding
from maxjax._types.arrays import ArrayLike
from maxjax._types.defaults import chosen_device, jax_default_device, setting
from maxjax._types.device import DeviceRef
from maxjax._types.quantization import QuantizationEncoding, expanded_shape
from maxjax.dtype import DType
from maxjax.errors import ArgumentError, UsageError
from maxjax.nn import _tree
from maxjax.nn._quantizable import Quantizable, float_type, quantizable_layers, set_weight
from maxjax.nn._sharding import Shardings, sharded, shardings_of
from maxjax.ops.placement import is_on
from maxjax.ops.quantized import dequantize, quantize, writable
from maxjax.tensor import Tensor

_QUANTIZE_ALIKE = "Load it into a model that is quantized alike, or not at all."


def as_parameter(name: str, value: object, like: Tensor | None = None) -> Tensor:
    """Returns an array as a tensor, on the device of `like` unless it is spread over several."""
    array: Any = as_weight(name, value)
    if like is None:
        return array if isinstance(array, Tensor) else Tensor(array)
    check_encoding(name, encoding_of(value), noted_encoding(like), _QUANTIZE_ALIKE)
    return Tensor(array) if is_sharded(described(array)) else placed(array, device_of(like))


def placed(value: ArrayLike, device: DeviceRef) -> Tensor:
    """Returns an array as a tensor on a device.

    On JAX's default device it is not committed there, so that it can meet sharded arrays.
    """
    held = storage_of(value).value if isinstance(value, Handle) else value
    is_moved = isinstance(held, np.ndarray) or not (
        isinstance(held, Symbol | jax.core.Tracer) or is_on(value, device)
    )
    if is_moved and device == jax_default_device() and mode.current_recorder() is None:
        with setting(chosen_device, None):
            return Tensor(host.as_numpy(value))
    return Tensor(value, device=device)


def load_into(
    module: _tree.Branch,
    state: Mapping[str, object],
    strict: bool,
    shardings: Shardings | None = None,
) -> None:
    """Replaces a module's parameters. A layer that can takes a quantized tensor as it is."""
    places = [place for place in _tree.places(module) if isinstance(place.value, Tensor)]
    parameters = {place.path: cast(Tensor, place.value) for place in places}
    layers = dict(quantizable_layers(module))
    loaded = _read(parameters, state, strict, layers, shardings_of(parameters, shardings or {}))
    for path, owner, name, _ in places:
        if path in layers:
            set_weight(layers[path], *loaded[path])
        else:
            _tree.assign(owner, name, loaded[path].tensor)


class _Loaded(NamedTuple):
    tensor: Tensor
    quantization_encoding: QuantizationEncoding | None = None


def _read(
    parameters: Mapping[str, Tensor],
    state: Mapping[str, object],
    strict: bool,
    layers: Mapping[str, Quantizable],
    shardings: Mapping[Tensor, jax.sharding.Sharding],
) -> dict[str, _Loaded]:
    """Checks a whole state before it copies anything, and then reads its tensors one by one."""
    if not hasattr(state, "keys"):
        raise UsageError(f"the weights must map names to arrays, got {type(state).__name__}.")
    given = {
        name: as_stored(value := state[name]) or as_weight(name, value)
        for name in parameters
        if name in state
    }
    # Checkpoints often hold a tied parameter under only one of its names.
    sources: dict[Tensor, str] = {parameters[name]: name for name in reversed(given)}
    unused = [str(name) for name in state if name not in parameters]
    check_present([name for name, tensor in parameters.items() if tensor not in sources], unused)
    readers = {
        name: _reader(name, x, parameters[name], layers.get(name), shardings.get(parameters[name]))
        for name, x in given.items()
    }
    if strict and unused:
        is_listed = any(part.isdigit() for name in unused for part in name.split("."))
        raise ArgumentError(
            f"the module has no parameter for these unused weights: {listed(unused)}.\n"
            "Pass strict=False to ignore them."
            + (" Layers count only in a ModuleList, not in a plain list." if is_listed else "")
        )
    loaded: dict[str, _Loaded] = {}
    for name, tensor in parameters.items():
        source = sources[tensor]
        if name in given and not _are_equal(given[name], given[source]):
            source = name
        if source not in loaded:
            loaded[source] = readers[source]()
        loaded[name] = loaded[source]
    return loaded


def _reader(
    name: str,
    value: object,
    like: Tensor,
    layer: Quantizable | None,
    sharding: jax.sharding.Sharding | None,
) -> Callable[[], _Loaded]:
    """Checks a weight, and returns what converts it and puts it where `like` is."""
    stored = value if isinstance(value, StoredTensor) else None
    given, needed = described(value), described(like)
    held = layer.quantization_encoding if layer else None

    def place(array: object) -> Tensor:
        if sharding is None or is_sharded(described(array)):
            return as_parameter(name, array, like)
        return Tensor(sharded(name, array, sharding))

    def read() -> ArrayLike:
        return stored.read() if stored else cast(ArrayLike, value)

    def cast_to_needed(array: ArrayLike) -> ArrayLike:
        if described(array).dtype == needed.dtype:
            return array
        return cast_weight(name, host.as_numpy(array), needed.dtype)

    # A file decides a layer's encoding. A module's state must agree with one that is set.
    check_encoding(name, noted_encoding(value), held, _QUANTIZE_ALIKE)
    encoding = stored.encoding if stored else noted_encoding(value)
    if encoding and (layer or is_float(needed.dtype)):
        needed = float_type(layer) if layer else needed
        shape = expanded_shape(tuple(map(int, given.shape)), encoding)
        check_weight(name, Spec(shape, needed.dtype), needed)
        if layer:
            return lambda: _Loaded(place(read()), encoding)
        return lambda: _Loaded(place(cast_to_needed(dequantize(encoding, Tensor(read())))))
    if layer and held and is_float(given.dtype):
        check_weight(name, given, float_type(layer)._replace(dtype=given.dtype))
        return lambda: _Loaded(_quantized(name, held, place(read())), held)
    if stored and given.dtype != needed.dtype and stored.converts_to(needed.dtype):
        check_weight(name, Spec(given.shape, needed.dtype), needed)
        return lambda: _Loaded(place(cast_to_needed(read())))
    advice = f"Cast it, or build the module under default_dtype({DType(given.dtype)})."
    check_weight(name, given, needed, advice)
    return lambda: _Loaded(place(read()), held)


def _quantized(name: str, encoding: QuantizationEncoding, floats: Tensor) -> Tensor:
    """Each block starts with its scale in float16, which a large enough weight overflows."""
    blocks = quantize(writable(encoding), floats)
    held = storage_of(blocks).value
    is_known = not isinstance(held, Symbol | jax.core.Tracer) and mode.current_trace() is None
    if is_known and _has_infinite_scale(held, encoding) and np.isfinite(floats.to_numpy()).all():
        raise ArgumentError(
            f"the weight {name!r} is too large for {encoding.value}, whose scales are float16.\n"
            "Leave it out with nn.quantize(where=)."
        )
    return blocks


@functools.partial(jax.jit, static_argnums=1)
def _has_infinite_scale(blocks: jax.Array, encoding: QuantizationEncoding) -> jax.Array:
    scales = blocks.reshape(-1, encoding.block_size)[:, :2].view(np.float16)
    return jax.numpy.isinf(scales).any()


def _are_equal(lhs: object, rhs: object) -> bool:
    if lhs is rhs:
        return True
    if any(isinstance(x, Tensor) and not x.real for x in (lhs, rhs)):
        return False  # comparing would compute them
    if (
        len({x.encoding if isinstance(x, StoredTensor) else noted_encoding(x) for x in (lhs, rhs)})
        > 1
    ):
        return False
    left, right = (
        x.read() if isinstance(x, StoredTensor) else host.as_numpy(x) for x in (lhs, rhs)
    )
    return np.array_equal(left, right)
