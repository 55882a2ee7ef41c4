"""Runs a program written for MAX, with `max` standing for maxjax.

usage: python -m maxjax SCRIPT [ARGS...]
       python -m maxjax -m MODULE [ARGS...]
"""

import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import NoReturn

from maxjax._types import defaults
from maxjax.dtype import DType
from maxjax.experimental import _alias

__all__: list[str] = []


class _ScriptLoader(SourceFileLoader):
    """Python keeps no bytecode for a script."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _refuse(message: str, status: int) -> NoReturn:
    print(f"python -m maxjax: {message}", file=sys.stderr)
    sys.exit(status)


def _run_script(script: str) -> None:
    path = os.path.abspath(script)
    if not os.path.exists(path):
        _refuse(f"can't open file {path!r}: No such file or directory", 2)
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, which -m put there
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file
        runpy.run_path(script, run_name="__main__")
        return
    # Not runpy.run_path: Python gives a script an absolute __file__, but argv[0] as it was typed.
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader, module = _ScriptLoader("__main__", path), ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    sys.modules["__main__"] = module
    loader.exec_module(module)


def _programs_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Skips the frames that only started the program."""
    launchers = ("runpy", "importlib", "_frozen_importlib")
    while traceback is not None:
        names = traceback.tb_frame.f_globals
        if names is not globals() and not names.get("__name__", "").startswith(launchers):
            break
        traceback = traceback.tb_next
    return traceback


def _main(arguments: list[str]) -> None:
    _alias.install()
    defaults.accelerator_dtype = DType.bfloat16
    try:
        match arguments:
            case ["-h" | "--help", *_]:
                print(__doc__, end="")
            case ["-m", module, *rest]:
                sys.argv[:] = ["-m", *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case [script, *_] if not script.startswith("-"):
                sys.argv[:] = arguments
                _run_script(script)
            case _:
                _refuse(f"give a script, or -m and a module.\n{__doc__}".rstrip(), 2)
    except Exception as error:
        traceback = _programs_frames(error.__traceback__)
        if traceback is None and isinstance(error, ImportError):
            _refuse(str(error), 1)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1:])
