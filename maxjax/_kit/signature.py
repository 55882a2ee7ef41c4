"""Splits a call's arguments into operands and hashable statics, and joins them again."""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
import numpy as np

from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.op import Statics
from maxjax._kit.roles import Role
from maxjax._kit.shapes import as_size, holds_tracer, is_tensor
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim
from maxjax._types.habits import check_call
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import MaxjaxError, UsageError

_T = TypeVar("_T")

_SINGLE = (Role.OPERAND, Role.EXACT)
_SEVERAL = (Role.OPERANDS, Role.EXACTS)


def _integers(value: Any, convert: Callable[..., object] = operator.index) -> object:
    if type(value) is int:
        return value
    if isinstance(value, Dim) or jax.export.is_symbolic_dim(value):
        return as_size(value)
    if hasattr(value, "to_numpy"):  # a tensor, whose items would each be a call
        value = value.to_numpy()
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not is_scalar:
        return tuple([_integers(item, convert) for item in value])
    return convert(value)


def _sizes(value: object) -> Statics:
    sizes = _integers(value, as_size)
    return sizes if isinstance(sizes, tuple) else (sizes,)


def _integer(value: object, convert: Callable[..., object] = operator.index) -> object:
    integer = _integers(value, convert)
    if isinstance(integer, tuple):
        raise TypeError
    return integer


def _frozen(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value)) if type(value) in (tuple, list, Shape) else value
    if isinstance(value, Dim):
        return as_size(value)
    if isinstance(value, np.generic):
        return value.item()
    if is_tensor(value):
        raise TypeError
    hash(value)
    return value


_CONVERSIONS: dict[Role, tuple[Callable[..., object], str]] = {
    Role.SIZE: (lambda size: _integer(size, as_size), "an int, a name or a Dim"),
    Role.SIZES: (_sizes, "a sequence of ints, names or Dims"),
    Role.DTYPE: (lambda dtype: DType(dtype).dtype, "a DType"),
    Role.DEVICE: (DeviceRef.from_device, "a device, such as CPU()"),
    Role.INTEGER: (_integer, "one int"),
    Role.INTEGERS: (_integers, "an int or a sequence of ints"),
    Role.FLAG: (bool, "True or False"),
    Role.REAL: (float, "a number"),
    Role.OTHER: (_frozen, "a plain Python value"),
}


# The type of argument that each conversion would leave as it is.
_READY = {
    Role.SIZE: int,
    Role.INTEGER: int,
    Role.INTEGERS: int,
    Role.FLAG: bool,
    Role.REAL: float,
    Role.OTHER: str,
    Role.DEVICE: DeviceRef,
}


class Parameter(NamedTuple):
    name: str
    role: Role
    optional: bool
    is_peer: bool  # it lends its dtype to scalars, or takes the others'


def _leaves(annotation: object) -> set[object]:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Annotated:
        return set(parts[1:])
    return set().union(*map(_leaves, parts)) if parts else {annotation}


def _read_parameter(parameter: inspect.Parameter, annotation: object) -> Parameter:
    leaves = _leaves(annotation)
    optional = type(None) in leaves or parameter.default is None
    leaves -= {type(None), ...}
    roles = [leaf for leaf in leaves if isinstance(leaf, Role)]
    is_single = annotation in (int, int | None)
    plain: dict[object, Role] = {bool: Role.FLAG, float: Role.REAL}
    plain[int] = Role.INTEGER if is_single else Role.INTEGERS
    fallback = plain.get(leaves.pop(), Role.OTHER) if len(leaves) == 1 else Role.OTHER
    role = roles[0] if roles else fallback
    return Parameter(parameter.name, role, optional, role in (Role.OPERAND, Role.OPERANDS))


class _Form(NamedTuple):
    """How to split the calls that have so many positional arguments and the same keywords.

    Attributes:
        statics: Those of the arguments that are left out.
        defaults: The operands that are left out, which count as arguments after the keywords.
        moves: For each argument, its place in the call and in the signature, and its ready type.
    """

    statics: list[object]
    defaults: list[object]
    moves: list[tuple[int, int, type | None, Parameter]]


class Signature:
    """An op's parameters. In `statics`, an operand's place holds how many arrays it has."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._declared = inspect.signature(function)
        declared = self._declared.parameters.values()
        hints = typing.get_type_hints(function, include_extras=True)
        self.parameters = [_read_parameter(p, hints[p.name]) for p in declared]
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in declared)
        self._forms: dict[tuple[object, ...], _Form] = {}
        roles = [parameter.role for parameter in self.parameters]
        self._device = roles.index(Role.DEVICE) if Role.DEVICE in roles else None
        # Most ops have nothing but operands, and their calls need no splitting.
        is_plain = all(p.role in _SINGLE and not p.optional for p in self.parameters)
        is_plain &= self._positional == len(roles)
        self._plain_statics = (1,) * len(roles) if is_plain else None

    def _bind(self, count: int, keywords: Collection[str]) -> _Form:
        """Works out where each argument goes. That takes longer than a dispatch, so it is kept."""
        sources = self._declared.bind(
            *range(count), **{name: count + i for i, name in enumerate(keywords)}
        ).arguments
        form = _Form([None] * len(self.parameters), [], [])
        for position, parameter in enumerate(self.parameters):
            name, role = parameter.name, parameter.role
            default = self._declared.parameters[name].default
            if name in sources:
                form.moves.append((sources[name], position, _READY.get(role), parameter))
            elif default is not None and role in _SINGLE + _SEVERAL:
                source = count + len(keywords) + len(form.defaults)
                form.moves.append((source, position, None, parameter))
                form.defaults.append(default)
            elif default is not None:
                form.statics[position] = _static(name, role, default)
        return form

    def split(self, args: Statics, kwargs: dict[str, object]) -> tuple[Statics, list[object]]:
        """Returns the statics and the operands."""
        if self._plain_statics and not kwargs and len(args) == len(self._plain_statics):
            return self._plain_statics, list(args)
        spelling = (len(args), *kwargs)
        if (form := self._forms.get(spelling)) is None:
            check_call(self._function, args, kwargs)
            form = self._forms[spelling] = self._bind(len(args), kwargs)
        values = (*args, *kwargs.values(), *form.defaults)
        statics = form.statics.copy()
        operands: list[object] = []
        for source, position, ready, parameter in form.moves:
            value = values[source]
            if type(value) is ready:
                statics[position] = value
            elif value is None and parameter.optional:
                continue
            elif parameter.role in _SINGLE:
                statics[position] = 1
                operands.append(value)
            elif parameter.role in _SEVERAL:
                items = _listed(parameter.name, value)
                statics[position] = len(items)
                operands += items
            else:
                statics[position] = _static(parameter.name, parameter.role, value)
        return tuple(statics), operands

    def arguments(self, statics: Statics, operands: Sequence[object]) -> dict[str, object]:
        """Returns a call's arguments by name. Several operands come as a tuple."""
        joined = self._joined(statics, operands, np.dtype)
        values = (tuple(x) if type(x) is list else x for x in joined)
        return {parameter.name: x for parameter, x in zip(self.parameters, values, strict=True)}

    def call(self, function: Callable[..., _T], statics: Statics, operands: Sequence[object]) -> _T:
        """Calls the op's body, or its shape rule."""
        values = self._joined(statics, operands, allowed_dtype)
        named = zip(self.parameters[self._positional :], values[self._positional :], strict=True)
        return function(*values[: self._positional], **{p.name: value for p, value in named})

    def _joined(
        self, statics: Statics, operands: Sequence[object], as_dtype: Callable[..., np.dtype]
    ) -> list[object]:
        remaining = iter(operands)
        values: list[object] = []
        for (_, role, _, _), static in zip(self.parameters, statics, strict=True):
            if static is None:
                values.append(None)
            elif role in _SINGLE:
                values.append(next(remaining))
            elif role in _SEVERAL:
                values.append([next(remaining) for _ in range(cast(int, static))])
            else:
                values.append(as_dtype(static) if role is Role.DTYPE else static)
        return values

    def operand_parameters(self, statics: Statics) -> list[Parameter]:
        """Returns the parameter of each operand; those of a sequence are named with an index."""
        if self._plain_statics is not None:
            return self.parameters
        found = []
        for parameter, count in zip(self.parameters, statics, strict=True):
            if count is None:
                continue
            if parameter.role in _SINGLE:
                found.append(parameter)
            elif parameter.role in _SEVERAL:
                names = (f"{parameter.name}[{i}]" for i in range(cast(int, count)))
                found += [parameter._replace(name=name) for name in names]
        return found

    def options(self, statics: Statics) -> dict[str, object]:
        """Returns the static arguments by name."""
        pairs = zip(self.parameters, statics, strict=True)
        return {p.name: value for p, value in pairs if p.role not in _SINGLE + _SEVERAL}

    def device(self, statics: Statics) -> DeviceRef | None:
        """Returns where the caller asked for the result."""
        return None if self._device is None else cast(DeviceRef | None, statics[self._device])


signature_of = functools.lru_cache(maxsize=1024)(Signature)


def _listed(name: str, value: object) -> list[object]:
    if type(value) is not list and (is_tensor(value) or not isinstance(value, Iterable)):
        raise UsageError(f"{name} must be a sequence of tensors, got {type(value).__name__}.")
    return list(value)


def _static(name: str, role: Role, value: object) -> object:
    convert, needed = _CONVERSIONS[role]
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        if isinstance(error, MaxjaxError) and not isinstance(error, UsageError):
            raise
    if holds_tracer(value):
        raise UsageError(
            f"{name} must be {needed}, got a traced value.\n"
            "It fixes what is compiled: under jax.jit, mark it with static_argnums."
        )
    if is_tensor(value) and not isinstance(value, np.ndarray):
        raise UsageError(
            f"{name} must be {needed}, got a tensor.\n"
            "It fixes what is compiled, so it cannot be a value that is computed."
        )
    raise UsageError(f"{name} must be {needed}, got {value!r}.")


class MapsSizes(Protocol):
    """What an object's own `map_sizes` method applies to each of its parts that may hold dims."""

    def __call__(self, part: _T, /) -> _T: ...


def map_sizes(static: _T, convert: Callable[[Dim], object]) -> _T:
    """Returns static arguments with each `Dim` in them converted."""

    def mapped(part: Any) -> Any:
        if type(part) is tuple:
            return tuple([item if type(item) is int else mapped(item) for item in part])
        if isinstance(part, Dim):
            return convert(part)
        return part.map_sizes(mapped) if hasattr(part, "map_sizes") else part

    return mapped(static)


def dims_in(static: object) -> list[Dim]:
    """Returns the distinct dims in static arguments."""
    found: dict[Dim, None] = {}
    map_sizes(static, found.setdefault)
    return list(found)
