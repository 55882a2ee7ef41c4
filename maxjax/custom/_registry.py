"""The kernels that are known, by name."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from maxjax._kit.shapes import is_static
from maxjax.errors import ArgumentError, UsageError

Function = Callable[..., Any]
Keywords = Mapping[str, object]  # the parameters of a call
_F = TypeVar("_F", bound=Function)


@dataclass(frozen=True, eq=False)
class Registration:
    """What a name stands for. Registering again makes a new one, so no cache can go stale.

    It has either a `kernel`, on refs, or `launchers`, on arrays. `writes` is None where it is
    to be read off the kernel.
    """

    name: str
    kernel: Function | None = None
    block: tuple[int | None, ...] = ()
    launchers: Mapping[str, Function] = field(default_factory=dict)
    reference: Function | None = None
    gradient: Function | None = None
    validate: Function | None = None
    writes: tuple[int, ...] | None = None
    moves_only: bool = False
    parallel: tuple[int, ...] | slice = ()


class UnknownOpError(ArgumentError, LookupError):
    """No kernel has the name."""


_registrations: dict[str, Registration] = {}


def register(
    name: str,
    *,
    block: int | Sequence[int | None] | None = None,
    reference: Function | None = None,
    gradient: Function | None = None,
    validate: Function | None = None,
    parallel: int | Sequence[int] | slice = (),
) -> Callable[[_F], _F]:
    """Registers a Pallas kernel for `F.custom` and `F.inplace_custom`, replacing any of that name.

    The kernel takes a ref for each operand, then one for each output, then the call's
    parameters as keywords.

    Args:
        block: The size of a tile on each leading axis, or None for all of an axis. The last
            tile is padded with zeros. Without `block` the kernel sees whole arrays.
        reference: `reference(*operands, **parameters)` in plain JAX. It runs where the kernel
            cannot be compiled, and gives the derivatives if there is no `gradient`.
        gradient: `gradient(*operands, *cotangents, **parameters)` gives one array, or None,
            for each operand.
        validate: `validate(*operands, **parameters)` raises if shapes or dtypes do not fit.
        parallel: The axes of the first operand, such as `0` or `slice(-1)`, whose positions do
            not affect each other. A compiled model may pad their dims, with any values.

    Example:
        >>> from maxjax import custom
        >>> @custom.register("scale", block=(1024,))
        ... def scale(x_ref, out_ref, *, factor):
        ...     out_ref[...] = x_ref[...] * factor
        >>> x = Tensor([1, 2])
        >>> F.custom("scale", x.device, [x], [x.type], parameters={"factor": 2})[0].tolist()
        [2.0, 4.0]
    """
    _check_name(name)
    tile = _as_tuple(block)
    if not all(size is None or (is_static(size) and size > 0) for size in tile):
        raise ArgumentError(f"{name}: block must hold positive ints or None, got {block!r}.")
    tile, axes = tuple(size and int(size) for size in tile), _parallel_axes(name, parallel)

    def decorate(kernel: _F) -> _F:
        _check_functions(name, "kernel", kernel, reference, gradient, validate)
        _registrations[name] = Registration(
            name, kernel, tile, {}, reference, gradient, validate, parallel=axes
        )
        return kernel

    return decorate


def _parallel_axes(name: str, given: int | Sequence[int] | slice) -> tuple[int, ...] | slice:
    if isinstance(given, slice):
        return given
    if not all(map(is_static, _as_tuple(given))):
        raise ArgumentError(f"{name}: parallel must be an axis, several or a slice, got {given!r}.")
    return tuple(map(int, _as_tuple(given)))


def register_launcher(
    name: str,
    *,
    platform: str = "cuda",
    reference: Function | None = None,
    gradient: Function | None = None,
    validate: Function | None = None,
    writes: int | Sequence[int] = (),
    moves_only: bool = False,
    parallel: int | Sequence[int] | slice = (),
) -> Callable[[_F], _F]:
    """Registers a function on arrays that makes its own `pallas_call` or `plgpu.kernel`.

    It is called as `launcher(*operands, **parameters)` and returns the outputs. If it has the
    keyword `out_types` it gets a list of `jax.ShapeDtypeStruct`s, and if it has `interpret` it
    can also run on other platforms. It declines a call by raising `NotImplementedError`.

    The name's launcher for the other platform stays, and so do the options that are not given
    again. `reference`, `gradient`, `validate` and `parallel` are as in `register`.

    Args:
        platform: "cuda" or "cpu".
        writes: The positions of the operands that it updates, for `F.inplace_custom`. It and
            the reference return their new values, in the operands' order, before the outputs.
        moves_only: It copies elements and does no arithmetic on them, so it may be handed
            bfloat16 and float8 data as unsigned integers, which a CPU can update in place.
    """
    _check_name(name)
    if platform not in ("cpu", "cuda"):
        raise ArgumentError(f"{name}: platform must be 'cuda' or 'cpu', got {platform!r}.")
    if not all(is_static(position) and position >= 0 for position in _as_tuple(writes)):
        raise ArgumentError(f"{name}: writes must hold positions of operands, got {writes!r}.")
    written = tuple(sorted(set(map(int, _as_tuple(writes)))))

    def decorate(launcher: _F) -> _F:
        _check_functions(name, "launcher", launcher, reference, gradient, validate)
        earlier = _registrations.get(name)
        if not (earlier and earlier.launchers.keys() - {platform}):
            earlier = Registration(name, writes=())
        _registrations[name] = Registration(
            name,
            launchers={**earlier.launchers, platform: launcher},
            reference=reference or earlier.reference,
            gradient=gradient or earlier.gradient,
            validate=validate or earlier.validate,
            writes=written or earlier.writes,
            moves_only=moves_only or earlier.moves_only,
            parallel=_parallel_axes(name, parallel) or earlier.parallel,
        )
        return launcher

    return decorate


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if hasattr(value, "__iter__") else (value,)


def _check_functions(name: str, kind: str, *given: object) -> None:
    for argument, function in zip((kind, "reference", "gradient", "validate"), given, strict=True):
        if not (function is None or callable(function)):
            raise UsageError(f"{name}: {argument} must be a function, got {function!r}.")


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise UsageError(
            f"a custom op's name must be a string, got {name!r}.\n"
            'Register with @custom.register("name"), and call by that name.'
        )


def look_up(name: str) -> Registration:
    try:
        return _registrations[name]
    except (KeyError, TypeError):
        _check_name(name)
    near = difflib.get_close_matches(name, _registrations, n=5)
    listed = ", ".join(map(repr, near or sorted(_registrations)[:10]))
    raise UnknownOpError(
        f"no custom op is named {name!r}. {'Near it' if near else 'Registered'}: {listed}.\n"
        "Use @custom.register, or pass the .py file that does as custom_extensions."
    )


def keywords_for(function: Function, **offered: object) -> dict[str, object]:
    """Returns those of the offered keywords that a function declares."""
    declared = inspect.signature(function).parameters
    return {keyword: value for keyword, value in offered.items() if keyword in declared}


def check_arguments(
    registration: Registration, values: int, outputs: int, parameters: Keywords
) -> None:
    """Refuses a call that the registered functions have no parameters for."""
    given = f"{values} in values"
    if registration.kernel:
        given += f" and {outputs} in out_types"
        _bind(registration.kernel, values + outputs, parameters, given)
    for launcher in registration.launchers.values():
        supplied = keywords_for(launcher, out_types=None, interpret=None)
        _bind(launcher, values, {**supplied, **parameters}, given)
    if any(position >= values for position in registration.writes or ()):
        raise ArgumentError(f"it writes to operands {registration.writes}, but got {given}.")


def _bind(function: Function, count: int, keywords: Keywords, given: str) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*range(count), **keywords)
    except TypeError as error:
        shown = ", ".join(str(p.replace(annotation=p.empty)) for p in signature.parameters.values())
        raise UsageError(
            f"the call does not fit the kernel: {error}.\n"
            f"The kernel takes ({shown}). The call has {given}, and the parameters "
            f"{sorted(keywords.keys() - {'out_types', 'interpret'})}."
        ) from None
