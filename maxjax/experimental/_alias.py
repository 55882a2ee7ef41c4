"""Lets `max` stand for maxjax in this process. Only `python -m maxjax` installs it."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import maxjax

# `max.nn` is MAX's older layer library, whose layers differ from those of `maxjax.nn`.
_SIGNALS_MODULES = ("max.nn", "max.nn.comm", "max.nn.comm.allreduce")
_NN_ADVICE = "Of max.nn there is only Signals. The layers of max.experimental.nn are all there."

# `from max.experimental.nn import common_layers` asks for it under the package's own name.
_LEFT_OUT_SUBMODULES = ("maxjax.experimental.nn.common_layers",)


def _left_out(name: str) -> str:
    advice = _NN_ADVICE if name.startswith("max.nn.") else "docs/porting.md lists what is there."
    return f"{name} is left out of maxjax, which stands for max here.\n{advice}"


def _own_name(name: str) -> str:
    return "maxjax" + name.removeprefix("max")


def _exists(name: str) -> bool:
    parent = importlib.import_module(name.rpartition(".")[0])
    return hasattr(parent, "__path__") and importlib.util.find_spec(name) is not None


class _MaxImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _LEFT_OUT_SUBMODULES:
            # Without `name=`, or `from package import module` would swallow the error.
            raise ModuleNotFoundError(_left_out("max" + name.removeprefix("maxjax")))
        if name.partition(".")[0] != "max":
            return None
        if name == "max" or name in _SIGNALS_MODULES:
            return ModuleSpec(name, self, is_package=True)
        if name.startswith("max.nn.") or not _exists(_own_name(name)):
            raise ModuleNotFoundError(_left_out(name))
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "max":
            vars(module).update(__getattr__=_root_attribute, __version__=maxjax.__version__)
        elif name in _SIGNALS_MODULES:
            _offer_signals(module)
        else:  # the import gives whatever it finds here afterwards
            sys.modules[name] = importlib.import_module(_own_name(name))


def _root_attribute(name: str) -> object:
    if name not in maxjax.__all__:
        raise AttributeError(f"module 'max' has no attribute {name!r}")
    value = getattr(maxjax, name)
    return importlib.import_module(f"max.{name}") if isinstance(value, ModuleType) else value


def _offer_signals(module: ModuleType) -> None:
    def attribute(name: str) -> object:
        full_name = f"{module.__name__}.{name}"
        if name == "Signals":
            return importlib.import_module("maxjax.collectives").Signals
        if full_name in _SIGNALS_MODULES:
            return importlib.import_module(full_name)
        raise AttributeError(_left_out(full_name))

    vars(module).update(__getattr__=attribute, __all__=["Signals"])


def install() -> None:
    """Makes `import max.x` give the module `maxjax.x`, ahead of any installed `max`."""
    sys.meta_path.insert(0, _MaxImporter())
