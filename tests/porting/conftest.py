import sys

import pytest

from maxjax import __main__
from maxjax._types import defaults
from maxjax.experimental import _alias


@pytest.fixture
def alias(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    _alias.install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "max"]:
        del sys.modules[name]


@pytest.fixture
def launch(alias, monkeypatch):
    """`python -m maxjax`, in this process, which is put back as it was afterwards."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(defaults, "accelerator_dtype", defaults.accelerator_dtype)
    return lambda *arguments: __main__._main(list(map(str, arguments)))
