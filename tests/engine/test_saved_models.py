import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from maxjax import (
    Dim,
    DType,
    Graph,
    InferenceSession,
    errors,
    random,
)
from maxjax import functional as F
from maxjax.driver import CPU, Buffer
from maxjax.tensor import defaults
from tests.support import assert_same, compile_graph, counting_compiles, tensor_type

pytestmark = pytest.mark.bulk

DATA = Path(__file__).parents[1] / "data"
VERSION_1 = DATA / "version-1.maxjax"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.maxjax"


@pytest.fixture(params=[1, 2], ids="version {}".format)
def version(request):
    return request.param


@pytest.fixture
def saved(path, version, request):
    """Saves a model. No release writes version 1 any more, so those files are stored ones."""
    numbers = itertools.count()

    def save(model):
        if version == 2:
            model.save(path)
            return path
        name = re.sub(r"\W+", "-", request.node.name[5:].replace("version 1", "")).strip("-")
        return DATA / "version-1" / f"{name}-{next(numbers)}.maxjax"

    return save


@pytest.fixture
def reloaded(saved):
    def build(call, *types, **options):
        return InferenceSession().load(saved(compile_graph(call, *types, **options)))

    return build


def floats(*shape):
    return tensor_type(np.float32, shape)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def zeros(shape, dtype):
    return Buffer.zeros(shape, dtype, defaults()[1])


def rewrite(source, target, metadata=(), tensors=()):
    with safetensors.safe_open(source, "numpy") as file:
        metadata = file.metadata() | dict(metadata)
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(source) | dict(tensors), target, metadata
    )


def test_named_and_algebraic_dims(reloaded):
    weight = counting(3, 40)

    def forward(x, flat, unused):
        return F.concat([x @ weight, F.tile(x[:, :1], [1, 40])]), flat + F.flatten(x)

    model = reloaded(forward, floats("max", 3), floats(Dim("max") * 3), floats("in"))
    assert [spec.shape for spec in model.output_metadata] == [[None, 40], [None]]
    for rows in (1, 4):
        x = counting(rows, 3)
        joined, doubled = model(x, x.ravel(), counting(2))
        assert_same(joined, np.concatenate([x @ weight, np.tile(x[:, :1], [1, 40])]))
        assert_same(doubled, 2 * x.ravel())
    with counting_compiles() as compiles:
        model(x, x.ravel(), counting(2))
    assert compiles == []
    with pytest.raises(errors.ShapeError, match="input 1 must have shape"):
        model(x, counting(5), counting(2))


@pytest.mark.parametrize(
    ("call", "reference", "good", "bad", "message"),
    [
        (lambda x, y: x + 1, lambda x, y: x + 1, (1, 1), (0, 1), "n >= 1, but .* n = 0"),
        (lambda x, y: F.top_k(x, 3)[0], lambda x, y: x[:-4:-1], (3, 1), (2, 1), "n >= 3"),
        (lambda x, y: x[2:] * x[:-2], lambda x, y: x[2:] * x[:-2], (5, 1), (1, 1), "n = 1"),
        (lambda x, y: x[: y.shape[0]] + y, lambda x, y: 2 * y, (5, 3), (3, 5), "n >= m"),
        (lambda x, y: F.rebind(x, ["m"]) + y, np.add, (3, 3), (3, 4), "needs [mn] == [mn]"),
        (lambda x, y: F.rebind(x, [4]) + counting(4), lambda x, y: 2 * x, (4, 1), (5, 1), "n = 5"),
        (lambda x, y: x.reshape([-1, 2]), lambda x, y: x.reshape(-1, 2), (6, 1), (5, 1), "n = 5"),
        (
            lambda x, y: x.reshape([-1, "m"]) + y,
            lambda x, y: x.reshape(-1, len(y)) + y,
            (6, 3),
            (7, 3),
            "n = 7",
        ),
    ],
    ids=["add", "top_k", "slices", "bound", "rebind", "static", "pairs", "rows"],
)
def test_sizes_that_ops_need_are_checked(reloaded, version, call, reference, good, bad, message):
    model = reloaded(call, floats("n"), floats("m"))
    assert_same(model(*map(counting, good))[0], reference(*map(counting, good)))
    if version == 1:
        with pytest.raises(errors.ShapeError, match=message):
            model(*map(counting, bad))
    elif 0 in bad or bad == (1, 1):  # slices are clamped
        assert model(*map(counting, bad))[0].shape == (0,)
    else:
        with pytest.raises(errors.MaxjaxError) as original:
            compile_graph(call, floats("n"), floats("m"))(*map(counting, bad))
        with pytest.raises(original.type, match=re.escape(str(original.value).partition("\n")[0])):
            model(*map(counting, bad))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_buffers_are_updated_in_place(reloaded, dtype):
    def forward(cache, rows, start):
        F.buffer_store_slice(cache, rows, [slice(start, start + rows.shape[0])])
        return cache[0]

    types = tensor_type(dtype, ["size", 2]).as_buffer(), tensor_type(dtype, ["n", 2])
    model = reloaded(forward, *types, tensor_type(np.int64, []))
    cache, rows = zeros([4, 2], dtype), counting(2, 2).astype(dtype)
    assert_same(model(cache, rows, 0)[0], rows[0])
    donated = cache._storage.value
    model(cache, rows, 2)
    assert getattr(donated, "bits", donated).is_deleted()
    with pytest.raises(IndexError, match="bound 5 is out of range for axis 0 of size 4"):
        model(cache, rows, 3)
    assert_same(cache, np.concatenate([rows, rows]))

    stored_rows = zeros([2, 2], dtype)
    stored_rows[1] = rows[1]
    model(cache, stored_rows, 0)
    assert cache.tolist() == [[0, 0], [2, 3], [0, 1], [2, 3]]


def test_index_checks_keep_their_errors(reloaded):
    types = floats("n"), tensor_type(np.int64, [1])

    def pick(x, index):
        return F.gather(x, index, axis=0)

    caught = []
    for model in compile_graph(pick, *types), reloaded(pick, *types):
        with pytest.raises(errors.OutOfRangeError, match=r"holds 7, .* of size 3") as error:
            model(counting(3), np.array([7]))
        caught.append(str(error.value))
    assert caught[0] == caught[1]
    unchecked = reloaded(pick, *types, check_indices=False)
    assert np.isnan(unchecked(counting(3), np.array([7]))[0].item())


def test_64_bit_values_and_weights_of_every_dtype(saved):
    weights = {d.name: np.array([[1, 2, 4]]).astype(d.dtype) for d in DType}
    weights |= {"scalar": np.array(1 + 2j), "empty": np.zeros((0, 2)), "turned": counting(2, 3).T}

    def forward(x):
        declared = (
            F.constant_external(n, tensor_type(w.dtype, w.shape)) for n, w in weights.items()
        )
        return x + 1, *declared

    graph = Graph("weights", forward, [tensor_type(np.int64, [])])
    path = saved(InferenceSession().load(graph, weights_registry=weights))
    total, *loaded = InferenceSession().load(path)(2**60)
    assert total.item() == 2**60 + 1
    for got, want in zip(loaded, weights.values(), strict=True):
        assert_same(got, want, rtol=0, atol=0)


def test_control_flow_with_stores_and_checks(reloaded):
    def forward(buffer, count):
        def body(i):
            row = F.cast(i, DType.bfloat16)
            F.cond(i % 2 == 1, None, lambda: F.buffer_store_slice(buffer, row, [i]), lambda: None)
            return i + 1

        return F.while_loop([count * 0], lambda i: i < count, body)

    model = reloaded(forward, tensor_type("bfloat16", ["n"]).as_buffer(), tensor_type("int64", []))
    buffer = zeros([5], DType.bfloat16)
    assert model(buffer, 4)[0].item() == 4
    assert buffer.tolist() == [0, 1, 0, 3, 0]
    with pytest.raises(IndexError, match="index 5 is out of range for axis 0 of size 5"):
        model(buffer, 9)


def test_random_draws_follow_the_seed(reloaded):
    def forward(x):
        return x + random.uniform(x.shape)

    runs = []
    for model in compile_graph(forward, floats("n")), reloaded(forward, floats("n")):
        random.set_seed(3)
        runs.append([model(counting(4))[0].tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_runs_on_the_first_device_of_the_session_and_saves_again(path, reloaded):
    reloaded(lambda x: x * counting(100), floats(100)).save(str(path))
    model = InferenceSession([CPU(3)]).load(str(path))
    (result,) = model(counting(100))
    assert model.devices == [result.device] == [CPU(3)]
    assert_same(result, counting(100) ** 2)


@pytest.mark.exhaustive
def test_runs_in_a_process_without_the_source(saved):
    path = saved(compile_graph(lambda x: x @ counting(40, 2), floats("n", 40)))
    assert b".py" not in path.read_bytes()
    script = f"""if True:
        import maxjax, numpy
        model = maxjax.InferenceSession().load({str(path)!r})
        print(model(numpy.ones((1, 40), "float32"))[0].tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=path.parent)
    assert json.loads(output) == [[1560, 1600]]


def test_a_version_1_file_still_loads():
    """tests/data/README.md has the graph that the file was written from."""
    model = InferenceSession().load(VERSION_1)
    cache = zeros([4, 2], DType.bfloat16)
    total, noise, phase = model(np.array([2, 0]), cache)
    assert cache.tolist() == [[4, 5], [0, 1], [0, 0], [0, 0]]
    assert_same(total, np.array([[4.0, 6.0]]))
    assert_same(phase, np.array([1j]))
    assert 0 <= noise.item() < 1
    assert noise.item() != model(np.array([2, 0]), cache)[1].item()
    with pytest.raises(IndexError, match="gather: indices holds 3"):
        model(np.array([2, 3]), cache)
    with pytest.raises(errors.ShapeError, match="needs capacity >= n"):
        model(np.zeros(5, np.int64), cache)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: p.write_bytes(VERSION_1.read_bytes()[:-1]), "is truncated"),
        (lambda p: p.write_bytes(VERSION_1.read_bytes()[:100]), "is truncated"),
        (lambda p: p.write_bytes(b""), "is not a saved model"),
        (lambda p: p.write_text("some other kind of file"), "is not a saved model"),
        (lambda p: safetensors.numpy.save_file({"w": counting(2)}, p), "it has no program"),
        (lambda p: rewrite(VERSION_1, p, {"version": "3"}), "version 3.*\nUpgrade maxjax"),
        (lambda p: rewrite(VERSION_1, p, {"model": "{}"}), "is damaged"),
        (lambda p: rewrite(VERSION_1, p, (), {"program": np.ones(9, "u1")}), "from JAX 0.10.2"),
    ],
)
def test_refuses_a_bad_file(path, write, message):
    write(path)
    with pytest.raises(errors.ArgumentError, match=message):
        InferenceSession().load(path)


def test_a_program_that_jax_cannot_read_any_more_is_called_old(path):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        model = file.metadata()["model"].replace("0.10.2", "0.4.1")
    rewrite(VERSION_1, path, {"model": model}, {"program": np.ones(9, "u1")})
    with pytest.raises(errors.ArgumentError, match=r"it is too old\.\nSave the model again"):
        InferenceSession().load(path)


def test_version_1_is_read_even_if_jax_calls_it_expired(monkeypatch):
    setting, deserialize = "jax_export_deserialize_expired_versions", jax.export.deserialize

    def expired(data):
        assert jax.config.values.get(setting, True), "expired"
        return deserialize(data)

    monkeypatch.setattr(jax.export, "deserialize", expired)
    model = InferenceSession().load(VERSION_1)
    assert not jax.config.values.get(setting)
    model.warm_up(n=2, capacity=4)
    assert "n is exact: the export of version 1" in model.explain()


def test_refuses_other_weights():
    with pytest.raises(errors.ArgumentError, match="holds its weights"):
        InferenceSession().load(VERSION_1, weights_registry={"w": counting(2)})


def test_a_custom_op_is_saved_in_the_program(path, saved):
    extension = path.with_name("kernels.py")
    extension.write_text(
        "from maxjax import custom\n"
        "@custom.register('saved_triple')\n"
        "def triple(x_ref, out_ref):\n"
        "    out_ref[...] = 3 * x_ref[...]\n"
    )
    session = InferenceSession(custom_extensions=[extension])
    graph = Graph(
        "triple", lambda x: F.custom("saved_triple", x.device, [x], [x.type]), [floats(4)]
    )
    assert_same(
        InferenceSession().load(saved(session.load(graph)))(counting(4))[0], 3 * counting(4)
    )
