"""JAX's export: StableHLO over named dims, for a CPU and for CUDA."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import jax

from maxjax import errors
from maxjax._kit.constraints import Assumptions
from maxjax._kit.portable import exporting
from maxjax._kit.shapes import UndecidedSize
from maxjax._types.defaults import setting
from maxjax._types.dim import Dim, Length
from maxjax.errors import CompileError, MaxjaxError

_T = TypeVar("_T")

_PLATFORMS = ("cpu", "cuda")
_LOCATIONS = "jax_traceback_in_locations_limit"
_READS_EXPIRED = "jax_export_deserialize_expired_versions"
_settings_lock = threading.RLock()


def with_assumptions(
    names: Iterable[str], sizes: Iterable[Length], attempt: Callable[[Assumptions], _T]
) -> _T:
    """Tries an export again for as long as it finds something new to assume of the sizes."""
    assumptions = Assumptions(names)
    try:
        for size in dict.fromkeys(sizes):
            assumptions.assume(Dim(0), Dim(size))
        while True:
            try:
                return attempt(assumptions)
            except UndecidedSize as undecided:
                sides = map(assumptions.stand_ins.to_dim, (undecided.small, undecided.large))
                if not assumptions.assume(*sides):
                    raise
    except Exception as error:  # JAX refuses with many classes of error
        cause = str(error) if isinstance(error, MaxjaxError) else str(error).partition("\n")[0]
        advice = "\nStatic sizes in place of the named dims may help." if assumptions.dims else ""
        problem = f"the graph cannot be saved: {assumptions.stand_ins.reworded(cause)}{advice}"
        raise CompileError(problem) from error


def export_under(function: Callable[..., object], types: Sequence[object]) -> jax.export.Exported:
    # No locations, which would put the author's file paths into the program.
    with jax.enable_x64(True), _configured(_LOCATIONS, 0), setting(exporting, True):
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*types)


class UnreadableExport(CompileError):
    """This JAX cannot read an export. The message is to follow the file's name."""


def deserialize(data: bytes, written_by: str) -> jax.export.Exported:
    try:
        with jax.enable_x64(True), _configured(_READS_EXPIRED, True):
            program = jax.export.deserialize(bytearray(data))
            program.mlir_module()  # JAX would not parse it until the first call
    except Exception as error:  # each layer of the encoding fails in its own way
        raise UnreadableExport(_why_unreadable(written_by, error)) from error
    return program


def _why_unreadable(written_by: str, error: Exception) -> str:
    problem = f"holds a program from JAX {written_by}, which JAX {jax.__version__} cannot read"
    theirs = tuple(map(int, written_by.split(".")[:2]))
    if theirs > jax.__version_info__[:2]:
        return f"{problem}.\nUpgrade JAX."
    if theirs < jax.__version_info__[:2] or "compatibility window" in str(error):
        return (
            f"{problem}: it is too old.\nSave the model again from its source, in the newest "
            f"format, or run this file under JAX {written_by}."
        )
    return f"{problem}: the file is damaged.\nCopy it or save it again."


@contextmanager
def _configured(name: str, value: object) -> Iterator[None]:
    """Changes a JAX setting for a block. JAX has no scoped form of it, and may lack it."""
    if name not in jax.config.values:
        yield
        return
    with _settings_lock:
        before = jax.config.values[name]
        jax.config.update(name, value)
        try:
            yield
        finally:
            jax.config.update(name, before)


def check_name(error: type[MaxjaxError]) -> str:
    return next(c.__name__ for c in error.__mro__ if c.__name__ in errors.__all__)


def check_class(name: str) -> type[MaxjaxError]:
    return getattr(errors, name) if name in errors.__all__ else MaxjaxError
