"""Lets `max` stand for maxjax in this process. Only `python -m maxjax` installs it."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

import maxjax

# `max.nn` is MAX's library of graph layers, whereas `maxjax.nn` is `max.experimental.nn`.
_OWN_NAMES = {"max.nn": "maxjax.graph.nn", "max": "maxjax"}
_MAX_NAMES = {
    "maxjax.graph.nn": "max.nn",
    "maxjax.experimental": "max.experimental",
    "maxjax.kv_cache": "max.kv_cache",
}
# In MAX these are packages, and some models import the module inside.
_INNER_NAMES = {"max.driver": "max.driver.driver", "max.dtype": "max.dtype.dtype"}

# By the start of a name. The first that matches is used.
_NEAREST = {
    "max.nn.kv_cache": "max.nn.kv_cache.KVCacheParams, as in examples/max_style_llama.py",
    "max.kv_cache": "max.kv_cache.PagedKVCacheManager",
    "max.nn.attention": "max.nn.attention.AttentionWithRope, or the functions of max.nn.kernels",
    "max.nn.transformer": "max.nn.transformer.Transformer",
    "max.nn.moe": "max.nn.moe.MoE, or max.nn.moe.StackedMoE",
    "max.nn.sampling": "maxjax.functional.sample",
    "max.nn.hooks": "max.nn.layer.add_layer_hook",
    "max.nn.comm.ep": "max.nn.moe.MoE, sharded by tensor_parallel",
    "max.pipelines": "maxjax.models.load, or a loop as in examples/max_style_llama.py",
    "max.serve": "a saved model, which InferenceSession.load reads into a server of your own",
}


def _left_out(name: str) -> ModuleNotFoundError:
    """Returns the error for a module of MAX that maxjax lacks.

    The error has no `name=`, or `from package import module` would swallow it.
    """
    nearest = [f"The nearest thing is {x}." for key, x in _NEAREST.items() if name.startswith(key)]
    lines = [*nearest[:1], "docs/porting.md lists what is there."]
    return ModuleNotFoundError(
        "\n".join([f"{name} is left out of maxjax, which stands for max here.", *lines])
    )


def _renamed(name: str, packages: dict[str, str]) -> str | None:
    for old, new in packages.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def _exists(name: str) -> bool:
    parent = importlib.import_module(name.rpartition(".")[0])
    return hasattr(parent, "__path__") and importlib.util.find_spec(name) is not None


class _MaxImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name == "max":
            return ModuleSpec(name, self, is_package=True)
        if own_name := _renamed(name, _OWN_NAMES):
            if not _exists(own_name):
                raise _left_out(name)
            return ModuleSpec(name, self)
        # `from max.nn import sampling` asks for it under the package's own name.
        if (max_name := _renamed(name, _MAX_NAMES)) and not PathFinder.find_spec(name, path):
            raise _left_out(max_name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "max":
            vars(module).update(__getattr__=_root_attribute, __version__=maxjax.__version__)
            return
        own_name = str(_renamed(name, _OWN_NAMES))
        # The import gives whatever it finds here afterwards.
        sys.modules[name] = importlib.import_module(own_name)
        if inner := _INNER_NAMES.get(name):
            sys.modules[inner] = sys.modules[name]
        # Importing a submodule anew would put it in place of a function of the same name.
        for below, submodule in list(sys.modules.items()):
            if alias := _renamed(below, {own_name: name}):
                sys.modules.setdefault(alias, submodule)


def _root_attribute(name: str) -> object:
    if name not in maxjax.__all__:
        raise AttributeError(f"module 'max' has no attribute {name!r}")
    value = getattr(maxjax, name)
    return importlib.import_module(f"max.{name}") if isinstance(value, ModuleType) else value


def install() -> None:
    """Makes `import max.x` give the module `maxjax.x`, ahead of any installed `max`."""
    sys.meta_path.insert(0, _MaxImporter())
