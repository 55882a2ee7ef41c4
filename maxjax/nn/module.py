"""`Module`: the base of layers and models."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    dataclass_transform,
    overload,
)

from maxjax._dispatch.define import named_in_errors
from maxjax._dispatch.mode import current as current_mode
from maxjax._ir import origins
from maxjax._tensor.contexts import call_on_tensors
from maxjax._types.arrays import ArrayLike
from maxjax._types.device import CPU, DeviceLike
from maxjax._types.habits import MODULE_HABITS, missing_attribute
from maxjax.dtype import DTypeLike
from maxjax.engine._buckets import BucketsLike
from maxjax.errors import UnsupportedError, UsageError
from maxjax.nn import _marks, _subclasses, _tree
from maxjax.nn._compiled import CompiledModule, Types
from maxjax.nn._converting import converted, device_and_dtype
from maxjax.nn._loading import as_parameter, load_into
from maxjax.nn._printing import describe, module_panel
from maxjax.nn._quantizable import Quantizable, given_out, set_float_dtype
from maxjax.nn._sharding import Shardings
from maxjax.tensor import Tensor

__all__ = ["CompiledModule", "Module", "module_dataclass"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_M = TypeVar("_M", bound=_tree.Branch)
_Class = TypeVar("_Class", bound=type)


class _Named(itertools.chain[_R]):
    """An iterator that explains itself if it is called, as PyTorch's `parameters()` is."""

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise UsageError(
            "parameters and children are properties, not methods.\n"
            "Leave out the call: `for name, tensor in module.parameters`."
        )


class _UnsetDevice:
    """The device of a module that was not moved, and did not set one."""

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None and owner is not Module:
            raise AttributeError("device")  # or a dataclass would take this for a field's default
        return self if instance is None else CPU()


class _Training:
    """Reads the mode. Unlike a property, it gives way to an attribute of the same name."""

    def __get__(self, instance: object, owner: type) -> bool:
        return instance is None or _marks.EVALUATING not in vars(instance)


class Module(_tree.Branch, Generic[_P, _R]):
    """A function with parameters. Subclass it and write `forward`.

    Every `Tensor` attribute is a parameter, and every `Module` attribute a child. Plain lists
    and dicts are not searched: use a `ModuleList` or a `ModuleDict`.

    A module is a pytree whose leaves are its parameters and buffers, so `jax.jit`, `jax.grad` and
    optax take it as it is. Its other attributes are static. `forward` always sees Tensors; a call
    with a `jax.Array` returns JAX arrays.

    Attributes:
        device: Where `to` last moved the module, and the CPU until then.
        training: True at first, and false after `eval()`.

    Example:
        >>> from maxjax import nn
        >>> class Scale(nn.Module):
        ...     def __init__(self):
        ...         self.factor = Tensor([2, 3])
        ...     def forward(self, x):
        ...         return x * self.factor
        >>> Scale()(Tensor([1, 10])).tolist()
        [2.0, 30.0]
        >>> jax.grad(lambda scale, x: scale(x).sum())(Scale(), jnp.array([1.0, 10.0])).factor
        Tensor([ 1 10], ...)
    """

    device: Any = _UnsetDevice()
    training: Any = _Training()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        _tree.register(cls)
        _subclasses.yield_free_names(cls, Module)
        _subclasses.build_with_tensors(cls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the module's result. Call the module itself to run it."""
        raise UnsupportedError(f"{type(self).__name__} cannot be called: it defines no forward.")

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (current := current_mode.get()) is None or not current.in_graph:
            return call_on_tensors(self.forward, args, kwargs)
        with origins.inside(self, lambda: ((p.path, p.value) for p in _tree.places(self))):
            return call_on_tensors(self.forward, args, kwargs)

    @property
    def local_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The module's own parameters with their names, in assignment order."""
        tensors = (
            (n, given_out(self, n, x)) for n, x in _tree.members(self) if isinstance(x, Tensor)
        )
        return ((name, x) for name, x in tensors if not _marks.has(self, name, _marks.BUFFERS))

    @property
    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Its own parameters and then its children's, with dotted names."""
        return _Named(_marks.tensors(self))

    @property
    def children(self) -> Iterator[tuple[str, Module[..., Any]]]:
        """The modules that it holds directly, with their names."""
        return _Named((name, x) for name, x in _tree.members(self) if isinstance(x, Module))

    @property
    def descendants(self) -> Iterator[tuple[str, Module[..., Any]]]:
        """Each child followed by its own descendants, with dotted names."""
        return ((p.path, p.value) for p in _tree.places(self) if isinstance(p.value, Module))

    def register_buffer(self, name: str, value: ArrayLike) -> None:
        """Sets an attribute to a tensor that is saved, loaded and moved, but is no parameter."""
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"a buffer's name must be that of an attribute, got {name!r}.")
        _tree.set_attribute(self, name, as_parameter(name, value))
        _marks.put(self, name, _marks.BUFFERS)

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and in every descendant, and returns this module."""
        _marks.set_mode(self, bool(mode))
        for _, module in self.descendants:
            _marks.set_mode(module, bool(mode))
        return self

    def eval(self) -> Self:
        """As `train(False)`: dropout stops, and batch norm uses its running statistics."""
        return Module.train(self, False)

    def freeze(self, where: _marks.Where = "*") -> Self:
        """Makes parameters false in `nn.trainable`, the mask for optax. Returns this module.

        Args:
            where: A glob pattern for dotted names, several of them, or a function of a name.
        """
        _marks.set_frozen(self, where, True)
        return self

    def unfreeze(self, where: _marks.Where = "*") -> Self:
        """Undoes `freeze` for the parameters that match, and returns this module."""
        _marks.set_frozen(self, where, False)
        return self

    def state_dict(self, *, frozen: bool = True) -> dict[str, Tensor]:
        """Returns the parameters and buffers by dotted name. Later stores do not reach them.

        Args:
            frozen: If false, frozen parameters are left out.
        """
        left_out = set() if frozen else _marks.marked(self, _marks.FROZEN)
        kept = {name: x for name, x in _state(self).items() if id(x) not in left_out}
        copies = {x: copy.copy(x) for x in set(kept.values())}
        return {name: copies[x] for name, x in kept.items()}

    def apply_to_local_parameters(self, f: Callable[[str, Tensor], object]) -> None:
        """As `apply_to_parameters`, but leaves those of the children."""
        _replace(self, {name: as_parameter(name, f(name, x)) for name, x in self.local_parameters})

    def apply_to_parameters(self, f: Callable[[str, Tensor], object]) -> None:
        """Replaces each parameter by `f(name, tensor)`. If `f` raises, nothing changes."""
        _replace(self, {name: as_parameter(name, f(name, x)) for name, x in self.parameters})

    def map_parameters(self, f: Callable[[str, Tensor], object]) -> Self:
        """Returns a copy of the module in which each parameter is `f(name, tensor)`."""
        mapped = _copy(self)
        mapped.apply_to_parameters(f)
        return mapped

    def load_state(self, lookup: Callable[..., object]) -> None:
        """Replaces each parameter and buffer by `lookup(name, tensor)`, or `lookup(name)`.

        Shapes and dtypes are not checked.
        """
        count = 2 if _takes_two(lookup) else 1
        loaded = {
            name: as_parameter(name, lookup(*(name, x)[:count]), x)
            for name, x in _state(self).items()
        }
        _replace(self, loaded)

    @named_in_errors
    def load_state_dict(
        self,
        state: Mapping[str, object],
        strict: bool = True,
        *,
        shardings: Shardings | None = None,
    ) -> None:
        """Replaces parameters and buffers by copies of named arrays, or fails and changes nothing.

        The old values are not read, so a module built under `F.lazy()` never computes them.
        Tied parameters need only one of their names, and stay tied unless given unequal values.

        Args:
            state: NumPy, JAX or torch arrays, or tensors. Each goes to its parameter's device.
                What `load_weights` returns is read a tensor at a time: its floats are cast, and a
                `Linear` or an `Embedding` keeps a quantized tensor as it is.
            strict: Refuse names that match no parameter.
            shardings: A `jax.sharding.Sharding` for each of some names, or patterns such as
                `"*.up.weight"`, of which the first that matches counts. Each device then gets only
                its part. A parameter that is sharded already stays so.

        Raises:
            KeyError: If a parameter is missing, strict or not.
            ValueError: If a shape, a dtype or a quantized state's encoding differs, or a cast
                would make a finite weight infinite.
        """
        load_into(self, state, strict, shardings)

    @named_in_errors
    def to(
        self,
        device: DeviceLike | DTypeLike | None = None,
        dtype: DTypeLike | DeviceLike | None = None,
    ) -> Self:
        """Moves or casts parameters and buffers, and returns this module.

        Lazy ones stay unrealized. If it raises, nothing changes.

        Args:
            device: Where they go. The dtype may also come first, as in `to(DType.bfloat16)`.
            dtype: A float dtype for those that hold floats. Quantized weights keep their bytes.

        Raises:
            ValueError: If the cast would make a finite weight infinite.
        """
        ref, floats = device_and_dtype(device, dtype)
        state = _state(self)
        names = {id(x): name for name, x in reversed(state.items())}  # tied ones stay tied
        new = {key: converted(name, state[name], ref, floats) for key, name in names.items()}
        _replace(self, {name: new[id(x)] for name, x in state.items()})
        modules: list[_tree.Branch] = [self, *(module for _, module in self.descendants)]
        for module in modules:
            if ref is not None:
                _tree.set_attribute(module, "device", ref.to_device())
            if floats is not None and isinstance(module, Quantizable):
                set_float_dtype(module, floats)
        return self

    def compile(
        self,
        *input_types: Types,
        weights: Mapping[str, object] | None = None,
        buckets: BucketsLike = True,
        method: str = "forward",
    ) -> CompiledModule:
        """Records `forward` once, and returns a callable that runs it as one program.

        Later changes to the module do not reach the result.

        Args:
            *input_types: For each argument a `TensorType`, a `BufferType` if `forward` stores into
                it, or a pytree of them. A named dim takes any size.
            weights: Arrays to use in place of the parameters, which stay as they are. They are
                checked as by `load_state_dict(weights, strict=False)`.
            buckets: The sizes that named dims are padded to, as for `InferenceSession.load`.
            method: The name of a method to record in place of `forward`.

        Example:
            >>> from maxjax import TensorType, nn
            >>> rows = TensorType(DType.float32, ["n", 2])
            >>> weights = {"weight": np.array([[1, 10]], "float32")}
            >>> compiled = nn.Linear(2, 1, bias=False).compile(rows, weights=weights)
            >>> compiled(Tensor([[1, 2], [3, 4]])).tolist()
            [[21.0], [43.0]]
        """
        module = self
        if weights is not None:
            module = _copy(self)
            load_into(module, weights, strict=False)
        if method == "forward":
            return CompiledModule(type(self).__name__, module, input_types, buckets)
        if not (isinstance(method, str) and callable(function := getattr(module, method, None))):
            raise UsageError(f"method must name a method of {type(self).__name__}, got {method!r}.")
        return CompiledModule(f"{type(self).__name__}.{method}", function, input_types, buckets)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # A tensor's deep copy is itself, so a store into one module would change both.
        for x in (x for _, x in _tree.members(self) if isinstance(x, Tensor)):
            memo[id(x)] = memo[id(x)] if id(x) in memo else Tensor(x)
        twin = memo[id(self)] = copy.copy(self)
        for name, member in _tree.members(self):
            _tree.assign(twin, name, copy.deepcopy(member, memo))
        return twin

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> object:
            return missing_attribute(self, name, MODULE_HABITS)

        def __setattr__(self, name: str, value: object) -> None:
            _subclasses.warn_if_hidden(self, name, value)
            super().__setattr__(name, value)

    def __rich_repr__(self) -> Iterable[object]:
        """Yields what the repr shows: `value`, `(name, value)` or `(name, value, default)`."""
        yield from self.children

    def __repr__(self) -> str:
        return describe(self)

    def _repr_html_(self) -> str | None:
        return module_panel(self, list(self.parameters))


_tree.register(Module)


def _state(module: Module[..., Any]) -> dict[str, Tensor]:
    return dict(module.parameters) | dict(_marks.tensors(module, buffers=True))


def _replace(module: _tree.Branch, parameters: Mapping[str, Tensor]) -> None:
    for place in list(_tree.places(module)):
        if place.path in parameters:
            _tree.assign(place.owner, place.name, parameters[place.path])


def _copy(module: _M) -> _M:
    parameters, skeleton = _tree.take_apart(module)
    return _tree.rebuild(skeleton, map(Tensor, parameters.values()))


def _takes_two(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):  # some built-in methods, such as a dict's, have no signature
        return False
    return True


def _fields_shown(self: Any) -> Iterator[tuple[object, ...]]:
    for field in dataclasses.fields(self):
        value = getattr(self, field.name)
        has_default = field.default is not dataclasses.MISSING and not hasattr(value, "dtype")
        if field.repr:
            yield (field.name, value, field.default) if has_default else (field.name, value)


@overload
def module_dataclass(cls: _Class, /, **options: bool) -> _Class: ...
@overload
def module_dataclass(cls: None = None, /, **options: bool) -> Callable[[_Class], _Class]: ...
@dataclass_transform()
def module_dataclass(cls: Any = None, /, **options: bool) -> Any:
    """Makes a module a dataclass, whose repr leaves out the fields that have their defaults.

    Args:
        **options: Those of `dataclasses.dataclass`.

    Example:
        >>> from maxjax import nn
        >>> @nn.module_dataclass
        ... class Residual(nn.Module):
        ...     inner: nn.Module
        ...     scale: float = 1.0
        ...     def forward(self, x):
        ...         return x + self.scale * self.inner(x)
        >>> Residual(nn.RMSNorm(4))
        Residual(inner=RMSNorm(dim=Dim(4)))
    """
    if cls is None:
        return functools.partial(module_dataclass, **options)
    has_own_hash = vars(cls).get("__hash__") is not None
    cls = dataclasses.dataclass(cls, **{"repr": False, **options})
    if "__rich_repr__" not in vars(cls):
        cls.__rich_repr__ = _fields_shown
    if not has_own_hash:  # jax.jit hashes the module that it is given, whatever its fields hold
        cls.__hash__ = object.__hash__
    return cls
