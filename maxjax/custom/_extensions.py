"""Loads the Python files that register kernels."""

import hashlib
import importlib.util
import os
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import jax

from maxjax._dispatch import mode
from maxjax._types.defaults import setting
from maxjax.errors import ArgumentError, UsageError

CustomExtensionType: TypeAlias = str | Path
CustomExtensionsType: TypeAlias = CustomExtensionType | Iterable[CustomExtensionType]

_MOJO_SUFFIXES = (".mojopkg", ".mojoc", ".mojo", ".🔥", ".📦")
_PORTING = """\
Port each op to a Pallas kernel in a .py file, under the same name, and pass that file:

    from maxjax import custom

    @custom.register("vector_sum")  # for @compiler.register("vector_sum")
    def vector_sum(x_ref, y_ref, out_ref):  # operands, then outputs, then parameters as keywords
        out_ref[...] = x_ref[...] + y_ref[...]"""

# The working directory and spelling of each path that was loaded: a repeat touches no file.
_seen: set[tuple[str, str]] = set()
_loading = threading.RLock()


class MissingExtensionError(ArgumentError, FileNotFoundError):
    """There is nothing at an extension's path."""


def load_extensions(paths: CustomExtensionsType | None) -> None:
    """Runs each `.py` file, and each in a folder, unless this process has already done so."""
    if paths is None:
        return
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    for path in paths if is_several else (paths,):  # type: ignore[union-attr]
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"custom_extensions must be a path or several, got {path!r}.")
        spelling = os.getcwd(), os.fspath(path)
        if spelling not in _seen:
            with _loading:
                for file in _files_at(Path(path).expanduser()):
                    _load(file.resolve())
                _seen.add(spelling)


def _files_at(path: Path) -> list[Path]:
    found = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in found if file.suffix == ".py" and file.is_file()]
    given = f"custom_extensions has {str(path)!r}"
    if any(file.suffix in _MOJO_SUFFIXES for file in found):
        if all(file.name == "__init__.py" for file in files):
            raise ArgumentError(f"{given}, which is Mojo: maxjax cannot run it.\n{_PORTING}")
    elif not path.exists():
        raise MissingExtensionError(f"{given}, but {path.absolute()} does not exist.")
    if not files:
        raise ArgumentError(f"{given}, which is neither a .py file nor a folder that holds one.")
    return files


def _load(file: Path) -> None:
    """Imports a file into a package for its folder, so that `from . import helpers` works."""
    package = f"_maxjax_extensions_{hashlib.sha256(bytes(file.parent)).hexdigest()[:16]}"
    sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(file.parent)]
    name = f"{package}.{file.stem.replace('.', '-')}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=None)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        # Its top level is no part of the graph or the trace that happens to need it first.
        with setting(mode.current, None), jax.core.eval_context():
            spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise ArgumentError(
            f"custom_extensions has {str(file)!r}, which raised {error!r}."
        ) from error
