"""Version 2 holds the graph. Run this file to record new ops in tests/saved_ops.txt."""

import collections
import enum
import json
import random
import subprocess
import sys
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

import maxjax
from maxjax import (
    BufferType,
    Graph,
    InferenceSession,
    MaxjaxError,
    Tensor,
    TensorType,
    inspect,
    nn,
)
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._ir.decoding import decode
from maxjax._ir.encoding import encode, fields_of
from maxjax._ir.verifying import verify
from maxjax._kit.op import ops_by_id
from maxjax._kit.records import records
from maxjax._kit.signature import signature_of
from maxjax.driver import CPU
from maxjax.engine._saving import v2  # noqa: F401  (it defines the ops that only files name)
from maxjax.graph import ops
from tests.data.tuned_ops import weight

pytestmark = pytest.mark.bulk

TESTS = Path(__file__).parents[1]
FIXTURES = [TESTS / "data" / f"version-2-jax-{jax}.maxjax" for jax in ("0.10", "0.12")]
VECTOR = TensorType("float32", ["n"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.maxjax"


def contract():
    for id, op in sorted(ops_by_id.items()):
        yield from (f"op {id} {p.name}" for p in signature_of(op.function).parameters)
    for name, cls in sorted(records.items()):
        parts = cls.__members__ if issubclass(cls, enum.Enum) else fields_of(cls)
        yield from (f"class {name} {part}" for part in parts)


def test_ids_and_parameter_names_are_the_recorded_ones():
    recorded = set((TESTS / "saved_ops.txt").read_text().splitlines())
    assert recorded - set(contract()) == set(), "saved models need these for good"
    assert set(contract()) - recorded == set(), "run: python tests/engine/test_format_2.py"


def test_every_op_comes_back_from_json():
    from tests.padding.test_every_op import SAMPLES, with_names

    exported = set()
    for name, (function, *operands) in SAMPLES.items():
        program = frozen(with_names(function, list(map(np.asarray, operands)))).program
        if not all(node.op.id for node in program.walk()):
            exported.add(name)
            continue
        decoded = decode(json.loads(json.dumps(encode(program))), lambda device: device)
        verify(decoded)
        assert encode(decoded) == encode(program), name
        assert decoded == program or name == "from_jax", name  # a file drops the Python function
    assert exported == {"custom", "inplace_custom"}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_files_that_each_jax_wrote_still_load(fixture):
    """tests/data/version_2.py has the module."""
    model, cache = (
        maxjax.load(fixture, devices=[CPU()]),
        Tensor.zeros([4, 2], dtype="bfloat16", device=CPU()),
    )
    result, rows = model({"ids": np.array([2, 0, 1])}, cache), np.float32([[4, 5], [0, 1], [2, 3]])
    hits, noise, shares = result["more"]
    assert result["total"].tolist() == [6, 9] and hits.tolist() == [0, 2] and 0 <= noise.item() < 1
    np.testing.assert_allclose(shares, scipy.special.softmax(rows, 0), rtol=1e-6)
    assert cache.tolist() == [*rows.tolist(), [0, 0]] and "n <= 4" in model.explain()
    with pytest.raises(IndexError, match="gather: indices holds 3"):
        model({"ids": np.array([2, 3])}, cache)


Pair = collections.namedtuple("Pair", ["low", "high"])


class Scaled(nn.Module):
    def __init__(self):
        self.inner = nn.Linear(300, 300)

    def forward(self, x):
        y = x @ (self.inner.weight * 0 + 1) + self.inner.bias * 0
        return Pair(y, [None, -y])


def test_a_module_keeps_its_weights_by_name_and_the_form_of_its_results(path):
    module = Scaled()
    compiled = module.compile(TensorType("float32", ["n", 300]))
    compiled.save(path)
    names = sorted(name.rstrip("01") for name in safetensors.numpy.load_file(path))
    assert names == ["constant.", "inner.bias"]  # what was computed from a weight has no name
    result = maxjax.load(path)(np.ones((1, 300), "f4"))
    assert result.low.tolist() == [[300] * 300] and result.high[0] is None


def test_files_with_the_tuned_ops_of_an_earlier_release_still_load(path):
    """tests/data/tuned_ops.py has the models. Their sums are exact, but for bfloat16's rounding."""
    x = np.arange(3 * 512, dtype=np.float32).reshape(3, 512) % 3 - 1
    for name, outputs in [("q4_0", 256), ("bfloat16", 256), ("small-bfloat16", 2)]:
        rows = x[:, :256].astype("f4" if name == "q4_0" else jnp.bfloat16)
        want = (x[:, :256] @ weight(outputs, 256).T).astype(rows.dtype)
        maxjax.load(TESTS / f"data/tuned-ops/{name}.maxjax", devices=[CPU()]).save(path)
        np.testing.assert_array_equal(maxjax.load(path)(rows), want)
    scores = weight(1, 16, 16)
    product, mixed = maxjax.load(TESTS / "data/tuned-ops/three-rows.maxjax")(x, scores)
    np.testing.assert_array_equal(product, x @ weight(512, 1024) @ weight(1024, 2))
    np.testing.assert_allclose(mixed, scipy.special.softmax(scores, -1) @ scores, atol=1e-6)


def test_a_kernel_may_rely_on_what_another_op_asks_of_a_size(path):
    third = F.from_jax(lambda x: x[2:3])
    maxjax.compile(lambda x: {"top": F.top_k(x, 3)[0], "third": third(x)}, VECTOR).save(path)
    results = maxjax.load(path)(np.arange(5, dtype=np.float32))
    assert {name: x.tolist() for name, x in results.items()} == {"top": [4, 3, 2], "third": [2]}


def test_several_devices_prints_and_counts(path, capsys):
    def forward(x):
        parts = F.allreduce_sum(F.distributed_broadcast(x, [CPU(0), CPU(1)]))
        ops.print(parts[1], "sum")
        return F.nonzero(parts[1], "hits")

    InferenceSession().load(Graph("g", forward, [TensorType("int64", ["n"], CPU())])).save(path)
    for session, device in (
        (InferenceSession(), CPU(1)),
        (InferenceSession([CPU(4), CPU(2)]), CPU(2)),
    ):
        (hits,) = session.load(path)(np.array([0, 2]))
        assert (hits.tolist(), hits.device) == ([[1]], device)
    assert capsys.readouterr().out == "sum = [0 4]\n" * 2


def test_stored_kernels_keep_their_padding_checks_and_stores(path):
    def forward(cache, x, start):
        new = F.custom("maxjax.softmax", None, [F.from_jax(jnp.sin, parallel="n")(x)], [x.type])[0]
        F.inplace_custom("maxjax.kv_cache_write", None, [cache, new.sum(0).unsqueeze(0), start])
        return F.from_jax(lambda n: jnp.arange(n))(cache.shape[1])

    types = (
        BufferType("float32", [1, "m", 2]),
        TensorType("float32", ["n", 2]),
        TensorType("int64", []),
    )
    maxjax.compile(forward, *types).save(path)
    maxjax.load(path).save(path)
    model, cache = maxjax.load(path), Tensor.zeros([1, 3, 2])
    for start, size in enumerate([5, 6, 7]):
        assert model(cache, np.zeros((size, 2), "f4"), start).tolist() == [0, 1, 2]
    assert model.explain().count("Compiled") == 2
    with pytest.raises(IndexError, match="kv_cache_write"):
        model(cache, np.zeros((8, 2), "f4"), 3)
    assert cache.tolist() == [[[2.5, 2.5], [3, 3], [3.5, 3.5]]]


def test_buckets_are_saved_and_can_be_replaced(path):
    for saved, given, compiled in [
        ({"n": [6]}, True, "n <= 6"),
        ({"n": [6]}, {"n": 9}, "n <= 9"),
        (False, True, "n = 5"),
    ]:
        maxjax.compile(F.sum, VECTOR, buckets=saved).save(path)
        model = maxjax.load(path, buckets=given)
        assert [model(np.ones(n, "f4")).item() for n in (4, 5)] == [4, 5]
        assert model.explain().endswith(f"{compiled}.")


def description():
    with safetensors.safe_open(FIXTURES[0], "numpy") as file:
        return json.loads(file.metadata()["model"])


def write(path, data):
    text = data if isinstance(data, str) else json.dumps(data)
    metadata = {"format": "maxjax-model", "version": "2", "model": text}
    metadata["checksum"] = str(zlib.crc32(text.encode()))
    safetensors.numpy.save_file(safetensors.numpy.load_file(FIXTURES[0]), path, metadata)


def with_size(size):
    return lambda data: data["program"]["inputs"][0].update(shape=[size])


def nested(data):
    for _ in range(40):
        node = {"op": "cond", "arguments": {"then_fn": {"program": data["program"]}}}
        data["program"] = {"inputs": [], "nodes": [node]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["program"]["nodes"][0].update(op="eval"), "has the op 'eval'"),
        (lambda data: data["program"]["nodes"].reverse(), "used before it is defined"),
        (
            lambda data: data["program"]["nodes"][0]["outputs"][0].update(dtype="int8"),
            "other types",
        ),
        (with_size("__import__('os')"), "is not a sum of products"),
        (with_size("n ** 999999999"), "is not a sum of products"),
        (with_size("*".join(f"(a{i} + b{i})" for i in range(60))), "is not a sum of products"),
        (nested, "nested more than 32 deep"),
        (lambda data: data["checksums"].update(table=1), "'table' does not match its checksum"),
    ],
)
def test_a_wrong_description_names_the_file_and_the_cause(path, change, message):
    change(data := description())
    write(path, data)
    with pytest.raises(MaxjaxError, match=f"model.maxjax .*{message}"):
        InferenceSession().load(path)


def test_any_flipped_bit_is_found_or_harmless(path):
    original, rng = FIXTURES[0].read_bytes(), random.Random(0)
    for position in [*rng.sample(range(len(original)), 300), *range(-24, 0)]:
        changed = bytearray(original)
        changed[position] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        try:
            model = InferenceSession().load(path)
        except MaxjaxError as error:
            assert str(path) in str(error)
        else:  # the type that safetensors gives a tensor is not used
            assert (
                b'"dtype":' in original[position - 16 : position]
                and len(model.output_metadata) == 4
            )


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


@pytest.mark.exhaustive
def test_altered_fields_give_an_error_of_ours_or_a_model_that_runs(path):
    rng, outcomes = random.Random(0), collections.Counter()
    values = [None, True, -1, 0, 1, 2, 7, 2**70, 0.5, "", "n", "hits", "add", "int64", [], {}, [[]]]
    for _ in range(250):
        spots = list(places(data := description()))
        (parent, key), (other, other_key) = rng.sample(spots, 2)
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(rng.choice([*values, *[other[other_key]] * 5])))
        write(path, data)
        try:
            model = InferenceSession([CPU()]).load(path)
            model(np.array([2, 0, 1]), Tensor.zeros([4, 2], dtype="bfloat16", device=CPU()))
            outcomes["ran"] += 1
        except MaxjaxError:
            outcomes["refused"] += 1
    assert outcomes["ran"] and outcomes["refused"] > 200


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_weight_is_held_once_while_it_loads(path):
    size = 2**27
    maxjax.compile(
        lambda i: F.gather(np.ones(size, "u1"), i, 0), TensorType("int64", [], CPU())
    ).save(path)
    script = f"""if True:
        import re, threading, time, maxjax
        def private():
            return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
        def watch():
            while True:
                seen.append(private())
                time.sleep(0.001)
        maxjax.Tensor([1]).tolist()
        seen = [private()]
        threading.Thread(target=watch, daemon=True).start()
        model = maxjax.InferenceSession([maxjax.driver.CPU()]).load({str(path)!r})
        print(max(private(), *seen) - seen[0])
    """
    assert size * 0.9 < int(subprocess.check_output([sys.executable, "-c", script])) < size * 1.3


def test_inspect_compiles_nothing(path, capsys):
    from tests.support import counting_compiles

    safetensors.numpy.save_file(
        {"a\x1b[0m": np.ones((2, 3), "f2")}, path.with_suffix(".safetensors")
    )
    for file, lines in [
        (FIXTURES[0], ["  input0  int64[n] on cpu:0", "  table  float32[3, 2]", "Program:"]),
        (TESTS / "data/version-1.maxjax", ["  input0  int64[n]"]),
        (path.with_suffix(".safetensors"), ["  'a\\x1b[0m'  float16[2, 3]"]),
    ]:
        with counting_compiles() as compiles:
            inspect._main([str(file)])
        assert compiles == [] and set(lines) <= set(capsys.readouterr().out.splitlines())
    with pytest.raises(SystemExit, match="does not exist"):
        inspect._main([str(path)])


def test_the_keys_of_a_dict_are_kept_or_refused(path):
    vector = TensorType("float32", ["n"])
    maxjax.compile(lambda x: {0.5: x * 5, 0.9: {None: x * 9}}, vector).save(path)
    assert maxjax.load(path)(np.ones(1, "f4"))[0.9][None].tolist() == [9]
    with pytest.raises(RuntimeError, match=r"the key \(1, 2\)"):
        maxjax.compile(lambda x: {(1, 2): x}, vector).save(path)


if __name__ == "__main__":
    (TESTS / "saved_ops.txt").write_text("".join(f"{line}\n" for line in contract()))
