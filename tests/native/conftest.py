import os

import pytest

from maxjax.driver import CPU
from maxjax.ops._tuned.native.codes import INSTRUCTION_SETS
from maxjax.ops._tuned.native.library import choose_kernels
from maxjax.tensor import default_device

WIDEST, WHY_NONE = choose_kernels()
AVAILABLE = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(WIDEST) + 1] if WIDEST else ()


@pytest.fixture(autouse=True)
def _needs_kernels():
    if WIDEST is None:
        is_required = os.getenv("MAXJAX_BUILD") == "required"
        (pytest.fail if is_required else pytest.skip)(WHY_NONE)
    with default_device(CPU()):
        yield


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name == WIDEST else pytest.mark.exhaustive)
        for name in AVAILABLE
    ]
)
def kernels(request, monkeypatch):
    """Runs a test on each instruction set that this machine has."""
    monkeypatch.setenv("MAXJAX_KERNELS", request.param)
    return request.param
