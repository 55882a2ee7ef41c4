import pytest

from maxjax import Dim
from maxjax.driver import CPU
from tests.models.tiny_gpt2 import greedy_text, save_tiny_gpt2

pytest.importorskip("huggingface_hub")
example = pytest.importorskip("gpt2_tensor_parallel")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, save_tiny_gpt2(folder)


def run(folder, devices):
    flags = ["--prompt", "Hello", "--max-new-tokens", "10", "--devices", str(devices)]
    example.main(["--model", str(folder), *flags])


@pytest.mark.parametrize("devices", [2, 4])
def test_the_text_is_that_of_one_device(tiny, capsys, devices):
    folder, reference = tiny
    want = greedy_text(reference, folder, "Hello", 10)
    capsys.readouterr()
    run(folder, devices)
    assert capsys.readouterr().out == want + "\n"


def test_each_device_caches_only_its_own_heads(tiny):
    model = example.TensorParallelGPT2(tiny[0], [CPU(i) for i in range(3)])
    types, per_head = model.cache_types(Dim(16)), 16 * 6
    places = [(type.device.id, type.num_elements() / per_head) for type in types]
    assert places == [(0, 2), (0, 2), (1, 1), (1, 1), (2, 1), (2, 1)] * 2


@pytest.mark.parametrize(("devices", "message"), [(0, "1 or more"), (5, "at most 4")])
def test_a_number_of_devices_that_cannot_work_is_refused(tiny, devices, message):
    with pytest.raises(SystemExit, match=message):
        run(tiny[0], devices)
