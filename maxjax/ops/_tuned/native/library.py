"""Loads the compiled kernels, and chooses the instruction set to run."""

import ctypes
import functools
import os
from pathlib import Path

import jax

from maxjax._kit.choices import check_choice
from maxjax.ops._tuned.native.codes import INSTRUCTION_SETS

_FOLDER = Path(__file__).parent
_HANDLERS = (
    *("convolve", "multiply_quantized", "multiply_groups", "normalize", "max_pool"),
    *("attend", "append", "reserve"),
)


def choose_kernels() -> tuple[str | None, str]:
    """Returns the instruction set for models that are loaded now, or None and the reason."""
    highest = os.environ.get("MAXJAX_KERNELS", "").strip().lower() or INSTRUCTION_SETS[-1]
    check_choice("MAXJAX_KERNELS", highest, [*INSTRUCTION_SETS, "off"])
    if highest == "off":
        return None, "MAXJAX_KERNELS is off"
    return _widest_up_to(highest)


@functools.cache
def _widest_up_to(highest: str) -> tuple[str | None, str]:
    try:
        handlers = _handlers()
        number = min(handlers.maxjax_widest_set(), INSTRUCTION_SETS.index(highest))
        while number and not _path(INSTRUCTION_SETS[number]).exists():  # an old compiler lacks it
            number -= 1
        table = _open(INSTRUCTION_SETS[number]).maxjax_kernels
    except FileNotFoundError:
        return None, "maxjax was installed without a C++ compiler"
    except (OSError, RuntimeError, ValueError) as error:
        return None, f"their library could not be loaded: {error}"
    table.restype = ctypes.c_void_p
    handlers.maxjax_use(number, ctypes.c_void_p(table()), _cores())
    return INSTRUCTION_SETS[number], ""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _path(name: str) -> Path:
    return _FOLDER / f"_{name}.abi3.so"


def _open(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(name).resolve(strict=True)))


@functools.cache
def _handlers() -> ctypes.CDLL:
    library = _open("handlers")
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"maxjax_{name}"))
        jax.ffi.register_ffi_target(f"maxjax_{name}", handler, platform="cpu")
    return library
