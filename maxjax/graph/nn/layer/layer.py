"""`Module`: a layer that builds part of a graph, from `Weight`s that have no data."""

from __future__ import annotations

import abc
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

from maxjax._dispatch.define import named_in_errors
from maxjax._graph.graph import Graph
from maxjax._graph.weight import ShardingStrategy, Weight
from maxjax._ir import origins
from maxjax._types.device import DeviceLike
from maxjax._types.tensor_type import Type
from maxjax.driver import Buffer
from maxjax.errors import ArgumentError, MissingWeightError, UnsupportedError, UsageError
from maxjax.graph.nn.layer._loading import check_names, fit, with_its_encoding
from maxjax.ops._shared.bodies import as_values

__all__ = [
    "Layer",
    "Module",
    "Shardable",
    "add_layer_hook",
    "clear_hooks",
    "recursive_named_layers",
]

_Hook: TypeAlias = Callable[["Layer", tuple[Any, ...], dict[str, Any], Any], Any]
_hooks: list[_Hook] = []


def add_layer_hook(fn: _Hook) -> None:
    """Ends each layer's call with `fn(layer, args, kwargs, outputs)`.

    Its result, unless None, replaces the outputs.
    """
    _hooks.append(fn)


def clear_hooks() -> None:
    """Removes all that `add_layer_hook` added."""
    _hooks.clear()


def _observed(call: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(call)
    def observed(self: Layer, /, *args: object, **kwargs: object) -> object:
        if type(self).__call__ is not observed:  # reached by super(), within the layer's own call
            return call(self, *args, **kwargs)
        whole = vars(self).get("_shard_of", self)
        with origins.inside(whole, lambda: recursive_named_layers(whole)):
            outputs = call(self, *args, **kwargs)
        for hook in _hooks:
            if (replacement := hook(self, args, kwargs, outputs)) is not None:
                outputs = replacement
        return outputs

    return observed


class Layer:
    """The base of `Module`. It is called, and keeps track of no weights."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__call__" in vars(cls):
            cls.__call__ = _observed(cls.__call__)  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} cannot be called: it defines no __call__.")


class Module(Layer, abc.ABC):
    """A layer that knows its weights and children. Subclass it and write `__call__`.

    A `Module` attribute is a child, under the attribute's name. A `Weight` attribute is one of its
    weights, under the Weight's own name. Lists and dicts are not searched: use a `LayerList`.

    Example:
        >>> from maxjax import Graph, InferenceSession, TensorType
        >>> from maxjax.graph import nn
        >>> layer = nn.Linear(2, 1, DType.float32, DeviceRef.CPU())
        >>> layer.load_state_dict({"weight": np.array([[1, 10]], "float32")})
        >>> graph = Graph("g", layer, [TensorType(DType.float32, [2], DeviceRef.CPU())])
        >>> model = InferenceSession().load(graph, weights_registry=layer.state_dict())
        >>> model(np.array([2, 3], "float32"))[0].tolist()
        [32.0]
    """

    def __init__(self) -> None:
        """Does nothing, so a subclass may call it late or never."""

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Adds the layer's ops to the current graph, and returns their results."""

    @property
    def sublayers(self) -> dict[str, Module]:
        """The direct children, by name."""
        return vars(self).setdefault("_sublayers", {})

    @property
    def layer_weights(self) -> dict[str, Weight]:
        """The layer's own weights, by the names that they had when they were assigned."""
        return dict(self._held.values())

    @property
    def _held(self) -> dict[str, tuple[str, Weight]]:
        return vars(self).setdefault("_weights_by_attribute", {})

    @property
    def _tied(self) -> set[str]:
        return vars(self).setdefault("_tied_attributes", set())

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Module):
            vars(self).setdefault("_sublayers", {})[name] = value
        elif isinstance(value, Weight):
            self._held[name] = value.name, value
            self._tied.discard(name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self).get("_sublayers", {}).pop(name, None)
        self._held.pop(name, None)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(twin)[name] = value.copy() if name in _REGISTERS else value
        return twin

    def set_shared_weight(self, name: str, weight: Weight) -> None:
        """Sets an attribute to another layer's weight, which state dicts list only there."""
        setattr(self, name, weight)
        self._tied.add(name)

    def raw_state_dict(self) -> dict[str, Weight]:
        """Returns the weights by their full, dotted names, and renames none."""
        weights: dict[str, Weight] = {}
        for path, layer in recursive_named_layers(self):
            for attribute, (name, weight) in layer._held.items():
                if attribute in layer._tied or weight.shard_idx is not None:
                    continue
                if weights.setdefault(full := _joined(path, name), weight) is not weight:
                    raise ArgumentError(f"two weights have the name {full!r}.")
        return weights

    def state_dict(self, auto_initialize: bool = True) -> dict[str, Any]:
        """Gives each weight its full name, and returns the data that this module loaded.

        That of a quantized weight is a `WeightData`, which carries its encoding.

        Args:
            auto_initialize: Give zeros for a weight that was not loaded, in place of an error.
        """
        weights, loaded = self.raw_state_dict(), vars(self).setdefault("_loaded", {})
        for name in [name for name in weights if name not in loaded]:
            if not auto_initialize:
                raise MissingWeightError(f"the weight {name!r} was not loaded.")
            loaded[name] = Buffer.zeros(list(map(int, weights[name].shape)), weights[name].dtype)
        for name, weight in weights.items():
            weight.name = name
        return {
            name: with_its_encoding(name, loaded[name], weight.quantization_encoding)
            for name, weight in weights.items()
        }

    @named_in_errors
    def load_state_dict(
        self,
        state_dict: Mapping[str, object],
        *,
        override_quantization_encoding: bool = False,
        weight_alignment: int | None = None,
        strict: bool = True,
    ) -> None:
        """Keeps the data of each weight, unconverted, and gives the weight its full name.

        A quantized weight takes the shape of its data, which counts bytes. Any other difference
        of shape, dtype or encoding is a `ValueError`, and changes nothing.

        Args:
            state_dict: Arrays or `WeightData` by full name, or a checkpoint from `load_weights`.
            override_quantization_encoding: Give each weight the encoding of its data.
            weight_alignment: Becomes each weight's `align`, which changes nothing.
            strict: Having loaded the names that match, raise if any is missing or unexpected.
        """
        if not isinstance(state_dict, Mapping):
            raise UsageError(f"state_dict must be a mapping, got {type(state_dict).__name__}.")
        weights, loaded = self.raw_state_dict(), vars(self).setdefault("_loaded", {})
        fits = {
            x: fit(x, weights[x], state_dict[x], override_quantization_encoding)
            for x in weights
            if x in state_dict
        }
        for name, found in fits.items():
            found.apply(weights[name], override_quantization_encoding)
            weights[name].name, loaded[name] = name, found.data
            if weight_alignment is not None:
                weights[name].align = weight_alignment
        if strict:
            check_names(weights, state_dict)

    def build_subgraph(
        self, name: str, input_types: Sequence[Type | Sequence[Type]], weight_prefix: str = ""
    ) -> Graph:
        """Records one call as a subgraph of the current graph, for `ops.call` to run many times.

        Args:
            input_types: One for each argument. A list of types arrives as a list of values.
            weight_prefix: The start of this layer's weights' names, as in `"layers.0."`. The
                `prefix` of each call replaces it; weights without it stay as they are.
        """
        groups = [list(x) if isinstance(x, Sequence) else [x] for x in input_types]
        graph = Graph.current.add_subgraph(name, input_types=itertools.chain(*groups))
        graph._weight_prefix = weight_prefix
        inputs = iter(graph.inputs)
        arguments = [
            [next(inputs) for _ in x] if isinstance(x, Sequence) else next(inputs)
            for x in input_types
        ]
        with graph:
            graph.output(*as_values(self(*arguments)))
        return graph

    def __repr__(self) -> str:
        counts = f"{len(self.sublayers)} layers, {len(self.layer_weights)} weights"
        return f"{type(self).__name__}({counts})"


_REGISTERS = {"_sublayers", "_weights_by_attribute", "_tied_attributes", "_loaded"}


@runtime_checkable
class Shardable(Protocol):
    """A layer that can be divided among devices: set its `sharding_strategy`, then `shard` it."""

    @property
    def sharding_strategy(self) -> ShardingStrategy | None:
        """How `shard` divides the layer. None at first."""
        return vars(self).get("_sharding_strategy")

    @sharding_strategy.setter
    def sharding_strategy(self, strategy: ShardingStrategy) -> None:
        vars(self)["_sharding_strategy"] = strategy

    def shard(self, devices: Iterable[DeviceLike]) -> Sequence[Self]:
        """Returns a layer for each device, which computes with that device's part."""
        raise UnsupportedError(f"{type(self).__name__} defines no shard.")


def recursive_named_layers(parent: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yields `parent` and all below it, breadth first and once each, with their dotted paths."""
    waiting, seen = deque([(prefix, parent)]), set()
    while waiting:
        path, layer = waiting.popleft()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            children = layer.sublayers if isinstance(layer, Module) else {}
            waiting.extend((_joined(path, name), child) for name, child in children.items())


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
