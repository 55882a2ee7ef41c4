import numpy as np
import pytest

from maxjax import DType, Graph, InferenceSession, Tensor
from maxjax import functional as F
from maxjax.custom._extensions import load_extensions
from maxjax.custom._registry import look_up
from maxjax.driver import CPU
from maxjax.errors import ArgumentError

pytestmark = pytest.mark.bulk

OPS = """
from maxjax import custom

print("loaded")

@custom.register("vector_sum")
def vector_sum(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] + y_ref[...]

@custom.register("my_inplace_op")
def my_inplace_op(data_ref):
    data_ref[...] += 1
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").write_text(OPS)
    return tmp_path


def test_calls_load_a_python_file():
    x = Tensor.full([10], 10, dtype=DType.float32, device=CPU())
    y = Tensor.ones([10], dtype=DType.float32, device=CPU())
    (z,) = F.custom("vector_sum", x.device, [x, y], [x.type], custom_extensions="ops.py")
    F.inplace_custom("my_inplace_op", device=z.device, values=[z], custom_extensions="ops.py")
    assert z.tolist() == [12] * 10


def test_each_file_loads_once_however_it_is_named(folder, capsys):
    (folder / "link.py").symlink_to("ops.py")
    (folder / "a.py").write_text("from . import ops")
    load_extensions([folder, "ops.py", "./link.py"])
    load_extensions(folder / "ops.py")
    assert capsys.readouterr().out == "loaded\n"


def test_a_graph_loads_extensions():
    x = Tensor([1, 2], device=CPU())

    def doubled(v):
        return F.custom("vector_sum", v.device, [v, v], [v.type])[0]

    graph = Graph("g", doubled, [x.type], custom_extensions=["ops.py"])
    assert np.asarray(InferenceSession().load(graph)(x)[0]).tolist() == [2, 4]


@pytest.mark.parametrize("on_load", [False, True])
def test_a_session_loads_extensions(on_load):
    session = InferenceSession(custom_extensions=None if on_load else "ops.py")
    if on_load:
        session.load(Graph("g", lambda x: x, [Tensor([1]).type]), custom_extensions="ops.py")
    assert look_up("vector_sum").kernel.__name__ == "vector_sum"


@pytest.mark.parametrize(
    ("path", "match"),
    [
        ("ops.mojopkg", r"is Mojo[\s\S]*@custom.register"),
        ("mojo", r"is Mojo[\s\S]*@custom.register"),
        ("absent.py", "does not exist"),
        ("empty", "neither a .py file nor a folder"),
    ],
)
def test_bad_paths(folder, path, match):
    (folder / "empty").mkdir()
    (folder / "mojo").mkdir()
    (folder / "mojo" / "__init__.mojo").touch()
    with pytest.raises(ArgumentError, match=match):
        load_extensions(path)


def test_a_broken_file_can_be_mended(folder, capsys):
    (folder / "ops.py").write_text("1 / 0")
    with pytest.raises(ArgumentError, match=r"ops\.py', which raised ZeroDivisionError"):
        load_extensions("ops.py")
    (folder / "ops.py").write_text(OPS)
    load_extensions("ops.py")
    assert capsys.readouterr().out == "loaded\n"
