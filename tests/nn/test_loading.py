import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DeviceRef, DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.tensor import default_dtype
from tests.support import counting_compiles, needing_torch, tensor_type, torch_tensor

pytestmark = pytest.mark.bulk

WEIGHT, BIAS = np.arange(6, dtype=np.float32).reshape(3, 2), np.ones(3, np.float32)


def unloaded(layer, *sizes):
    with F.lazy():
        return layer(*sizes)


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, needing_torch(torch_tensor), jnp.asarray, Tensor]
)
def test_any_array_loads_onto_the_parameters_device(convert):
    linear = unloaded(nn.Linear, 2, 3).to(DeviceRef.CPU(1))
    linear.load_state_dict({"weight": convert(WEIGHT), "bias": convert(BIAS)})
    assert linear.weight.type.device == DeviceRef.CPU(1)
    assert (linear.weight.tolist(), linear.bias.tolist()) == (WEIGHT.tolist(), BIAS.tolist())


@pytest.mark.torch
def test_a_torch_models_bfloat16_parameters_are_copied():
    import torch

    source = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    with default_dtype(DType.bfloat16), F.lazy():
        linear = nn.Linear(64, 64)
    linear.load_state_dict(dict(source.named_parameters()))
    want = source.weight.tolist()
    torch.nn.init.zeros_(source.weight)
    assert (linear.weight.dtype, linear.weight.tolist()) == (DType.bfloat16, want)


def test_a_store_does_not_reach_the_module_that_was_loaded_from():
    source, target = nn.RMSNorm(2), nn.RMSNorm(2)
    target.load_state_dict(dict(source.parameters))
    target.weight[0] = 7
    assert (source.weight.tolist(), target.weight.tolist()) == ([1, 1], [7, 1])


@pytest.mark.parametrize(
    ("state", "strict", "error", "message"),
    [
        ({"weight": WEIGHT}, False, KeyError, "'bias' is missing"),
        ({"weight": WEIGHT, "m.bias": BIAS}, True, KeyError, "match no parameter: 'm.bias'"),
        ({"weight": WEIGHT.T, "bias": BIAS}, True, ValueError, "not assignable.*\nTranspose"),
        ({"weight": WEIGHT, "bias": np.ones(3)}, True, ValueError, "float64.*not assignable"),
        ({"weight": WEIGHT, "bias": BIAS, "x": 1}, True, ValueError, "unused weights: 'x'"),
        ({"weight": WEIGHT, "bias": [1, 2, 3]}, True, TypeError, "must be an array"),
        ([WEIGHT, BIAS], True, TypeError, "must map names to arrays"),
    ],
)
def test_a_failed_load_changes_nothing(state, strict, error, message):
    linear = unloaded(nn.Linear, 2, 3)
    weight, bias = linear.weight, linear.bias
    with pytest.raises(error, match=message) as caught:
        linear.load_state_dict(state, strict)
    assert isinstance(caught.value, MaxjaxError)
    assert linear.weight is weight and linear.bias is bias


def test_a_lenient_load_ignores_other_names():
    norm = nn.RMSNorm(3)
    norm.load_state_dict({"weight": 2 * BIAS, "step": 10}, strict=False)
    assert norm.weight.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("state", "want"),
    [
        needing_torch(lambda: {"0.weight": WEIGHT, "1.weight": torch_tensor(WEIGHT)}, WEIGHT),
        (lambda: {"0.weight": WEIGHT, "1.weight": WEIGHT.copy()}, WEIGHT),
        (lambda: {"1.weight": WEIGHT}, WEIGHT),
        (lambda: {"0.weight": WEIGHT, "1.weight": -WEIGHT}, -WEIGHT),
    ],
)
def test_ties_hold_unless_the_values_differ(state, want):
    with F.lazy():
        model = nn.Sequential(nn.Embedding(3, dim=2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model.load_state_dict(state())
    assert (model[0].weight.tolist(), model[1].weight.tolist()) == (WEIGHT.tolist(), want.tolist())
    assert (model[0].weight is model[1].weight) == (want is WEIGHT)


@pytest.mark.parametrize("lookup", [{"weight": WEIGHT}.__getitem__, lambda name, old: WEIGHT])
def test_load_state_checks_nothing(lookup):
    norm = nn.RMSNorm(7)
    norm.load_state(lookup)
    assert norm.weight.tolist() == WEIGHT.tolist()


def test_a_lazy_model_that_is_loaded_never_draws():
    state = {"weight": np.ones((11, 13), np.float32), "bias": np.ones(11, np.float32)}
    with counting_compiles() as compiles:
        with F.lazy():
            loaded, compiled, drawn = (nn.Linear(13, 11) for _ in range(3))
        loaded.to(DeviceRef.CPU(1)).load_state_dict(state)
        model = compiled.compile(tensor_type(DType.float32, [13]), weights=state)
        assert model(np.ones(13, np.float32)).tolist() == [14] * 11
        assert loaded.bias.tolist() == [1] * 11
        assert not any("gaussian" in line for line in compiles)
        drawn.weight.tolist()
        assert any("gaussian" in line for line in compiles)


MEASURE_PEAK = """
from pathlib import Path
import numpy as np
from maxjax import Tensor, nn, functional as F

def peak():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024

state = {f"{i}.weight": np.ones((4096, 4096), np.float32) for i in range(16)}
(Tensor([1]) + 1).item()
before = peak()
with F.lazy():
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in state))
model.load_state_dict(state)
print((peak() - before) / 2**30)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_a_lazy_gigabyte_takes_one_copy():
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK])
    print(f"peak: {float(output):.3f} GiB")
    assert float(output) < 1.2
