"""`python -m maxjax` is compared with Python itself, on the same program."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.bulk

PROGRAM = """
import pickle, sys
import neighbour

class Local: ...

def fail():
    raise KeyError("lost")

print(sys.argv, sys.path[0], __name__, __file__, __package__, len(pickle.dumps(Local)))
sys.exit(3) if "exit" in sys.argv else fail()
"""


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("app/program.py", "program.py"):
        (tmp_path / name).write_text(PROGRAM)
        (tmp_path / name).with_name("neighbour.py").touch()
    (tmp_path / "broken.py").write_text("def (")
    return tmp_path


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "arguments", [["app/program.py", "-m", "--help"], ["-m", "program", "exit"]]
)
def test_runs_as_python_does(folder, arguments):
    assert python(folder, "-m", "maxjax", *arguments) == python(folder, *arguments)


def test_max_stands_for_maxjax(tmp_path):
    (tmp_path / "program.py").write_text(
        "from max.experimental.tensor import Tensor, defaults\n"
        "from max.graph import DeviceRef\n"
        "import maxjax._types.defaults as own\n"
        "print(Tensor.__module__, defaults(device=DeviceRef.CPU())[0],"
        " own.resolve_dtype(device=DeviceRef.GPU()))"
    )
    status, output, _ = python(tmp_path, "-m", "maxjax", "program.py")
    assert (status, output) == (0, "maxjax.tensor DType.float32 DType.bfloat16\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [(["none.py"], 2, "can't open file"), (["-m", "none"], 1, "No module named"), ([], 2, "usage")],
)
def test_nothing_to_run(launch, capsys, arguments, status, message):
    with pytest.raises(SystemExit) as caught:
        launch(*arguments)
    assert caught.value.code == status
    assert message in capsys.readouterr().err


def test_a_syntax_error_has_no_traceback(launch, capsys, folder):
    with pytest.raises(SystemExit, match="1"):
        launch(folder / "broken.py")
    assert capsys.readouterr().err.startswith(f'  File "{folder / "broken.py"}", line 1')
