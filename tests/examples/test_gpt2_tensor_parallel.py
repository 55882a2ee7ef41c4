import jax
import pytest

from maxjax.driver import CPU
from tests.models.decoding import compiled, largest_difference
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


def test_four_devices_share_one_program(tiny):
    model = example.TensorParallelGPT2(tiny[0], [CPU(i) for i in range(4)])
    assert "is 1 XLA program" in compiled(model).explain()


def test_a_vocabulary_too_large_for_one_device_to_add_is_split(tmp_path):
    reference = save_tiny_gpt2(tmp_path, vocab_size=20001, n_layer=1, tie_word_embeddings=False)
    model = example.TensorParallelGPT2(tmp_path, [CPU(i) for i in range(4)])
    assert "is 1 XLA program" in compiled(model).explain()
    assert largest_difference(model, reference, [0, 5000, 5001, 20000], 2) < 1e-4


def test_each_device_caches_only_its_own_heads(tiny):
    model = example.TensorParallelGPT2(tiny[0], [CPU(i) for i in range(3)])
    buffers = [x for x in jax.tree.leaves(model.new_cache(16)) if x.ndim == 3]
    places = [(x.device.id, x.shape[0]) for x in buffers]
    assert places == [(0, 2)] * 4 + [(1, 1)] * 4 + [(2, 1)] * 4
    assert largest_difference(model, tiny[1], [3, 1, 4], 1) < 1e-4


@pytest.mark.parametrize(("devices", "message"), [(0, "1 or more"), (5, "at most 4")])
def test_a_number_of_devices_that_cannot_work_is_refused(tiny, devices, message):
    with pytest.raises(SystemExit, match=message):
        run(tiny[0], devices)
