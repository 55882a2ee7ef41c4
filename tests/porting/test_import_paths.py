import importlib
import pkgutil
import sys

import pytest

import maxjax
import maxjax.nn
from maxjax.experimental import _alias

pytestmark = pytest.mark.bulk

NN_MODULES = [
    found.name.removeprefix("maxjax.")
    for found in pkgutil.walk_packages(maxjax.nn.__path__, "maxjax.nn.")
    if "._" not in found.name and ".comm" not in found.name
]

IMPORTED = {
    "driver": "CPU Accelerator Buffer Device DLPackArray accelerator_architecture_name",
    "dtype": "DType finfo",
    "engine": "InferenceSession Model TensorSpec",
    "engine.api": "InferenceSession Model TensorSpec",
    "experimental": "Tensor functional nn random tensor",
    "experimental.functional": "cond functional lazy max range",
    "experimental.nn": "Conv2d Embedding LayerNorm Linear Module ModuleList module_dataclass",
    "experimental.nn.rope": "RotaryEmbedding rope yarn",
    "experimental.nn.rope.yarn": "positional_embedding",
    "experimental.random": "normal seed set_seed uniform",
    "experimental.tensor": "NestedArray Number Tensor TensorType default_dtype defaults",
    "graph": "BufferType DeviceRef DimLike Graph ShapeLike TensorValue TensorValueLike Weight ops",
    "graph.ops": "allreduce buffer_load call complex random range reducescatter while_loop",
    "graph.type": "ConvInputLayout DeviceKind FilterLayout TensorType",
}


@pytest.mark.parametrize("name", ["functional", "random", "tensor", "nn", *NN_MODULES])
def test_experimental_re_exports_every_name(name):
    own = importlib.import_module(f"maxjax.{name}")
    twin = importlib.import_module(f"maxjax.experimental.{name}")
    assert twin.__all__ == own.__all__
    for member in own.__all__:
        value = getattr(own, member)
        assert getattr(twin, member) is value or isinstance(value, type(sys))


@pytest.mark.parametrize("path", IMPORTED)
def test_both_names_give_one_module(alias, path):
    module = importlib.import_module(f"max.{path}")
    assert module is importlib.import_module(f"maxjax.{path}")
    assert module.__spec__.name == f"maxjax.{path}"
    assert [name for name in IMPORTED[path].split() if not hasattr(module, name)] == []


def test_forms_of_import(alias):
    import max.experimental.nn.linear as linear
    import max.graph
    from max import engine
    from max.experimental import Tensor

    assert (max.graph.Graph, engine, Tensor) == (maxjax.Graph, maxjax.engine, maxjax.Tensor)
    assert linear.Linear is maxjax.nn.Linear


def test_max_nn_has_only_signals(alias):
    import max.experimental.nn
    import max.nn
    from max.nn.comm.allreduce import Signals

    assert Signals is max.nn.Signals is max.nn.comm.Signals is maxjax.collectives.Signals
    assert max.experimental.nn.Linear is maxjax.nn.Linear
    with pytest.raises(AttributeError, match=r"max\.nn\.Linear is left out"):
        max.nn.Linear(2, 3)


@pytest.mark.parametrize(
    "name",
    [
        "max.nn.Linear",
        "max.nn.linear",
        "max.pipelines",
        "max.serve",
        "max.experimental.nn.common_layers",
    ],
)
def test_what_is_left_out_says_so(alias, name):
    package, _, member = name.rpartition(".")
    with pytest.raises(ImportError, match=f"{name} is left out of maxjax"):
        importlib.import_module(name)
    with pytest.raises(ImportError, match=f"{name} is left out of maxjax"):
        __import__(package, fromlist=[member])


def test_importing_maxjax_does_not_provide_max():
    assert "max" not in sys.modules
    assert not any(isinstance(finder, _alias._MaxImporter) for finder in sys.meta_path)
