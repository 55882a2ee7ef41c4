"""Splits a call's arguments into operands and hashable statics, and joins them again."""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from maxjax._dispatch import host
from maxjax._dispatch.storage import Handle
from maxjax._kit.dtypes import allowed_dtype
from maxjax._kit.roles import Role
from maxjax._kit.shapes import as_size, is_tensor
from maxjax._types.device import DeviceRef
from maxjax._types.dim import Dim
from maxjax._types.habits import check_call
from maxjax._types.shape import Shape
from maxjax.dtype import DType
from maxjax.errors import MaxjaxError, UsageError

_SINGLE = (Role.OPERAND, Role.EXACT)
_SEVERAL = (Role.OPERANDS, Role.EXACTS)


def _integers(value: Any, convert: Callable[[Any], Any] = operator.index) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, Dim) or jax.export.is_symbolic_dim(value):
        return as_size(value)
    if isinstance(value, Handle):
        value = np.asarray(value._storage.read())
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not is_scalar:
        return tuple([_integers(item, convert) for item in value])
    return convert(value)


def _sizes(value: Any) -> tuple[Any, ...]:
    sizes = _integers(value, as_size)
    return sizes if isinstance(sizes, tuple) else (sizes,)


def _integer(value: Any, convert: Callable[[Any], Any] = operator.index) -> Any:
    integer = _integers(value, convert)
    if isinstance(integer, tuple):
        raise TypeError
    return integer


def _frozen(value: Any) -> Any:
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


_CONVERSIONS: dict[Role, tuple[Callable[[Any], Any], str]] = {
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
}


class Parameter(NamedTuple):
    name: str
    role: Role
    optional: bool
    is_peer: bool  # it lends its dtype to scalars, or takes the others'


def _leaves(annotation: Any) -> set[Any]:
    if typing.get_origin(annotation) is typing.Annotated:
        return set(annotation.__metadata__)
    parts = typing.get_args(annotation)
    return set().union(*map(_leaves, parts)) if parts else {annotation}


def _read_parameter(parameter: inspect.Parameter, annotation: Any) -> Parameter:
    leaves = _leaves(annotation)
    optional = type(None) in leaves or parameter.default is None
    leaves -= {type(None), ...}
    roles = [leaf for leaf in leaves if isinstance(leaf, Role)]
    is_single = annotation in (int, int | None)
    plain = {int: Role.INTEGER if is_single else Role.INTEGERS, bool: Role.FLAG, float: Role.REAL}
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

    statics: list[Any]
    defaults: list[Any]
    moves: list[tuple[int, int, type | None, Parameter]]


class Signature:
    """An op's parameters. In `statics`, an operand's place holds how many arrays it has."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._declared = inspect.signature(function)
        declared = self._declared.parameters.values()
        hints = typing.get_type_hints(function, include_extras=True)
        self.parameters = [_read_parameter(p, hints[p.name]) for p in declared]
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in declared)
        self._forms: dict[Any, _Form] = {}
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

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[Any]]:
        """Returns the statics and the operands."""
        if self._plain_statics and not kwargs and len(args) == len(self._plain_statics):
            return self._plain_statics, list(args)
        spelling = (len(args), *kwargs)
        if (form := self._forms.get(spelling)) is None:
            check_call(self._function, args, kwargs)
            form = self._forms[spelling] = self._bind(len(args), kwargs)
        values = (*args, *kwargs.values(), *form.defaults)
        statics = form.statics.copy()
        operands: list[Any] = []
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

    def call(
        self, function: Callable[..., Any], statics: tuple[Any, ...], operands: Sequence[Any]
    ) -> Any:
        """Calls the op's body, or its shape rule."""
        remaining = iter(operands)
        values: list[Any] = []
        for (_, role, _, _), static in zip(self.parameters, statics, strict=True):
            if static is None:
                values.append(None)
            elif role in _SINGLE:
                values.append(next(remaining))
            elif role in _SEVERAL:
                values.append([next(remaining) for _ in range(static)])
            else:
                values.append(allowed_dtype(static) if role is Role.DTYPE else static)
        named = zip(self.parameters[self._positional :], values[self._positional :], strict=True)
        return function(*values[: self._positional], **{p.name: value for p, value in named})

    def operand_parameters(self, statics: tuple[Any, ...]) -> list[Parameter]:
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
                found += [parameter._replace(name=f"{parameter.name}[{i}]") for i in range(count)]
        return found

    def options(self, statics: tuple[Any, ...]) -> dict[str, Any]:
        """Returns the static arguments by name."""
        pairs = zip(self.parameters, statics, strict=True)
        return {p.name: value for p, value in pairs if p.role not in _SINGLE + _SEVERAL}

    def device(self, statics: tuple[Any, ...]) -> DeviceRef | None:
        """Returns where the caller asked for the result."""
        return None if self._device is None else statics[self._device]


signature_of = functools.lru_cache(maxsize=1024)(Signature)


def _listed(name: str, value: Any) -> list[Any]:
    if type(value) is not list and (is_tensor(value) or not isinstance(value, Iterable)):
        raise UsageError(f"{name} must be a sequence of tensors, got {type(value).__name__}.")
    return list(value)


def _static(name: str, role: Role, value: Any) -> Any:
    convert, needed = _CONVERSIONS[role]
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        if isinstance(error, MaxjaxError) and not isinstance(error, UsageError):
            raise
    if host.holds_tracer(value):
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


def map_sizes(static: Any, convert: Callable[[Dim], Any]) -> Any:
    """Returns static arguments with each `Dim` in them converted."""
    if isinstance(static, Dim):
        return convert(static)
    if hasattr(static, "map_sizes"):
        return static.map_sizes(lambda part: map_sizes(part, convert))
    if type(static) is tuple:
        return tuple([map_sizes(item, convert) for item in static])
    return static


def dims_in(static: Any) -> list[Dim]:
    """Returns the distinct dims in static arguments."""
    found: dict[Dim, None] = {}
    map_sizes(static, found.setdefault)
    return list(found)
