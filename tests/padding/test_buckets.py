"""Which sizes a model compiles for, and how a user steers and sees that."""

import inspect
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import BufferType, Graph, MaxjaxError, Tensor, TensorType, custom, nn
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._ir.printing import listing
from maxjax._ir.verifying import verify
from maxjax._passes.padding import exact_dims, pad
from maxjax.engine import RecompileWarning
from maxjax.graph import ops
from tests.support import assert_same, counting_compiles

pytestmark = pytest.mark.bulk

VECTOR, ROWS = TensorType("float32", ["n"]), TensorType("float32", ["batch", "seq"])
INDEX = TensorType("int64", [])


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def compiled_for(model):
    lines = model.explain().splitlines()
    return [line.partition("for ")[2][:-1] for line in lines if "Compiled" in line]


def centred(x):
    return x - x.mean()


def test_the_pass_tells_only_the_ops_that_mind_a_tail():
    program = frozen(Graph("g", lambda x: F.softmax(F.relu(x)) * x.shape[0], [ROWS])).program
    padded = pad(program, ["seq"])
    verify(padded)
    assert exact_dims(program) == {}
    assert [line.partition(" = ")[2] for line in listing(padded, "g").splitlines()[1:4]] == [
        "relu(%0)",
        "softmax(%1, padded={'axis': -1})",
        "mul(%2, batch)",
    ]


def test_the_default_ladder():
    model = maxjax.compile(centred, VECTOR)
    for size in (7, 1, 2, 3, 5, 8, 7, 9, 16, 17, 128, 129, 193, 257, 0):
        assert_same(model(ramp(size)), ramp(size) - np.float32(size - 1) / 2)
    buckets = [f"n <= {size}" for size in (4, 8, 16, 32, 128, 192, 256, 384)]
    assert compiled_for(model) == ["n = 7", "n = 1", "n = 2", *buckets, "n = 0"]


@pytest.mark.parametrize("wrap", [np.asarray, Tensor, jax.device_put])
def test_a_call_in_a_known_bucket_compiles_nothing(wrap):
    model = maxjax.compile(lambda x, ids: F.gather(x, ids, 1), ROWS, TensorType("int64", ["seq"]))
    for batch, seq in [(5, 9), (6, 10)]:
        model(wrap(ramp(batch, seq)), wrap(np.arange(seq)))
    with counting_compiles() as compiles:
        for batch, seq in [(7, 11), (8, 16), (5, 12)]:
            result = model(wrap(ramp(batch, seq)), wrap(np.arange(seq)[::-1].copy()))
            assert_same(result, ramp(batch, seq)[:, ::-1])
    assert compiles == []


def test_a_cropped_result_can_be_stored_into_and_outlives_the_next_call():
    model = maxjax.compile(lambda x: x + 1, VECTOR, buckets={"n": [64]})
    first, second = model(ramp(40)), model(ramp(40) * 2)
    seen = first.to_numpy()
    first[0], second[1] = 9, 9
    assert first.tolist()[:2] == [9, 2] and second.tolist()[:2] == [1, 9] and seen[0] == 1


def test_chosen_buckets_and_none():
    model = maxjax.compile(centred, ROWS, buckets={"seq": np.array([100, 10]), "batch": (2, 3)})
    for shape in [(3, 4), (3, 10), (2, 11), (1, 101), (5, 1)]:
        model(ramp(*shape))
    assert compiled_for(model) == [
        "batch = 3, seq <= 10",
        "batch = 2, seq <= 100",
        "batch = 1, seq <= 128",
        "batch <= 8, seq = 1",
    ]
    model = maxjax.compile(centred, VECTOR, buckets=False)
    assert [model(ramp(size)).shape for size in (5, 6, 7)] == [[5], [6], [7]]
    assert compiled_for(model) == ["n = 5", "n = 6", "n = 7"]


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"sequ": [8]}, "names 'sequ', but the model's dims are batch, seq.\nUse 'seq'"),
        ({"seq": [8, 0]}, "gives seq the size 0"),
        ({"seq": [8.5]}, "gives seq the size 8.5"),
        ({"seq": "32"}, "gives seq the size '3"),
        ({"seq": []}, "gives seq no sizes"),
        ([32, 64], "must be True, False or a dict, got list"),
    ],
)
def test_bad_buckets(buckets, message):
    with pytest.raises(MaxjaxError, match=message):
        maxjax.compile(centred, ROWS, buckets=buckets)


def test_warm_up_leaves_nothing_to_compile(monkeypatch):
    def step(cache, x):
        cache[: x.shape[0], : x.shape[1]] = x.cast("bfloat16")
        return F.top_k(x, 3)[0]

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    model = maxjax.compile(step, BufferType("bfloat16", [8, 12]), ROWS)
    cache = Tensor.zeros([8, 12], dtype="bfloat16")
    cache[0, 0] = 0
    model.warm_up(batch=[1, 8], seq=range(1, 14))  # 1, 2 and 13 are refused
    assert "compiling step" in terminal.getvalue()
    assert compiled_for(model) == [
        f"batch {batch}, seq <= {seq}" for batch in ("= 1", "<= 8") for seq in (4, 8, 16)
    ]
    with counting_compiles() as compiles:
        for shape in [(1, 3), (7, 12), (1, 5)]:
            assert_same(model(cache, ramp(*shape)), ramp(*shape)[:, :-4:-1])
    assert compiles == []
    for sizes, message in [
        ({"seq": 4}, "needs the sizes of batch"),
        ({"seq": 1, "batch": 1}, "k must be between 0 and 1"),
        ({"seq": 4, "batch": 1, "n": 2}, "names 'n'"),
    ]:
        with pytest.raises(MaxjaxError, match=message):
            model.warm_up(**sizes)


@pytest.mark.parametrize(
    ("call", "size", "index", "message"),
    [
        (lambda x, i: F.gather(x, i, 0), 5, 5, "indices holds 5, out of range .* of size 5\\."),
        (lambda x, i: x[1:][i], 5, -5, "index -5 is out of range for axis 0 of size 4\\."),
        (lambda x, i: F.scatter(x, x[:1], i[None]), 6, 7, "holds 7, out of range .* size 6"),
        (lambda x, i: F.nonzero(x, x.shape[0]), 6, 0, "out_dim is 6, but x has 5 nonzero"),
        (lambda x, i: F.top_k(x, 7), 6, 0, "k must be between 0 and 6"),
        (
            lambda x, i: x[: x.shape[0] + 2],
            5,
            0,
            "positions 0 to 6 are out of range for axis 0 of size 5",
        ),
        (lambda x, i: x.reshape([-1, 2]), 7, 0, "x has 7 elements"),
        (lambda x, i: x.rebind([8]), 7, 0, r"x has shape \[7\], not \[8\]"),
        (lambda x, i: x[5:].max(), 5, 0, "no elements"),
    ],
)
def test_errors_are_those_of_the_true_sizes(call, size, index, message):
    model = maxjax.compile(call, VECTOR, INDEX, buckets={"n": [8]})
    with pytest.raises(MaxjaxError, match=message):
        model(ramp(size), index)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_store_near_the_end_touches_only_its_window(dtype):
    def append(cache, new, start):
        cache[start : start + new.shape[0]] = new.cast(dtype)

    model = maxjax.compile(append, BufferType(dtype, [12]), VECTOR, INDEX, buckets={"n": [8, 16]})
    cache, want = Tensor.full([12], -1, dtype=dtype), np.full(12, -1)
    for size, start in [(3, 9), (10, 1), (2, 0), (5, 6)]:
        model(cache, ramp(size), start)
        want[start : start + size] = range(size)
        assert cache.tolist() == want.tolist()
    with pytest.raises(IndexError, match="bound 13 is out of range"):
        model(cache, ramp(3), 10)
    assert cache.tolist() == want.tolist()


def test_a_count_is_padded_like_any_dim():
    model = maxjax.compile(lambda x: F.gather(x, F.nonzero(x, "hits")[:, 0], 0).mean(), VECTOR)
    for hits in (5, 6, 7, 8):
        assert model(np.float32(np.arange(9) < hits) * 3).tolist() == [3]
    assert compiled_for(model) == ["n = 9", "n = 9, hits = 5", "n = 9, hits <= 8"]


def test_draws_and_prints_do_not_depend_on_the_bucket(capsys):
    def noisy(x):
        ops.print(x, "x")
        return F.gaussian_like(x)

    drawn = []
    for buckets in (False, {"batch": [4], "seq": [5]}):
        maxjax.random.set_seed(3)
        drawn.append(maxjax.compile(noisy, ROWS, buckets=buckets)(ramp(2, 2)).tolist())
    jax.effects_barrier()
    assert drawn[0] == drawn[1] and capsys.readouterr().out == f"x = {ramp(2, 2)}\n" * 2


def test_an_exact_dim_is_explained_and_warns_once():
    spectrum, line = (lambda x: F.irfft(x)), inspect.currentframe().f_lineno
    model = maxjax.compile(spectrum, ROWS)
    reason = f"seq is exact: irfft at {__file__}:{line} needs its true size."
    assert reason in model.explain() and "batch is padded" in model.explain()
    with pytest.warns(RecompileWarning) as caught:
        for size in range(2, 20):
            model(ramp(1, size))
    assert [(w.filename, reason in str(w.message)) for w in caught] == [(__file__, True)]
    assert "the size 9 - n, of slice" in maxjax.compile(
        lambda x: Tensor.ones([9])[x.shape[0] :], VECTOR
    ).explain().replace("-n + 9", "9 - n")


def test_a_kernel_is_padded_along_the_axes_that_it_declares():
    def only_odd(x):
        if x.shape[0] % 2 == 0:
            raise maxjax.errors.ShapeError("the rows must be odd in number")

    def total(x_ref, out_ref):
        out_ref[...] = x_ref[...].sum(1)

    def model_of(**options):
        custom.register("padding_test_total", **options)(total)
        out_type = TensorType("float32", ["batch"])
        return maxjax.compile(lambda x: F.custom("padding_test_total", None, [x], [out_type]), ROWS)

    for options, last in [
        ({}, "batch = 7, seq = 4"),
        ({"parallel": 0}, "batch <= 8, seq = 4"),
        ({"parallel": slice(-1), "validate": only_odd}, "batch = 7, seq = 4"),
    ]:
        model = model_of(**options)
        for shape in [(5, 3), (7, 4)]:
            assert_same(model(ramp(*shape))[0], ramp(*shape).sum(1))
        assert compiled_for(model)[-1] == last


def test_a_compiled_function_under_transforms():
    table = ramp(4, 2)
    model = maxjax.compile(
        lambda x, ids: (F.gather(table, ids, 0).sum() * x[:, None] ** 2).sum(None, keepdims=False),
        VECTOR,
        TensorType("int64", ["n"]),
    )
    x, ids, weights = jnp.array([1.0, 2.0, 3.0]), jnp.array([3, 0, 1]), np.float32([13, 1, 5])
    assert jax.jit(model)(x, ids) == 13 + 4 + 45
    assert_same(jax.grad(model)(x, ids), 2 * np.float32(x) * weights)
    assert jax.vmap(model, (0, None))(jnp.stack([x, 0 * x]), ids).tolist() == [62, 0]
    assert isinstance(jax.jit(model)(Tensor(x), Tensor(np.int64(ids))), Tensor)
    with pytest.raises(MaxjaxError, match=r"input 1 must have shape \[n\] with n = 3"):
        jax.jit(model)(x, ids[:2])


def test_stores_draws_and_counts_under_a_transform():
    def fill(buffer, x):
        buffer[...] = x

    model = maxjax.compile(fill, VECTOR.as_buffer(), VECTOR)
    filled = jax.jit(lambda buffer: (model(buffer, jnp.ones(2)), buffer)[1])(Tensor.zeros([2]))
    assert filled.tolist() == [1, 1]
    for call, message in [(F.uniform_like, "Make a key"), (lambda x: F.nonzero(x, "m"), "size m")]:
        with pytest.raises(MaxjaxError, match=message):
            jax.jit(maxjax.compile(call, VECTOR))(jnp.ones(2))


def test_types_and_inputs_may_be_pytrees_and_any_method_compiles():
    class Scaled(nn.Module):
        def __init__(self):
            self.scale = Tensor([2])

        def step(self, batch, caches):
            caches[1][...] = caches[0] + 1
            return {"y": batch["x"] * self.scale}

    cell = BufferType("float32", [1])
    x_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    model = Scaled().compile({"x": x_type}, [cell, cell], method="step")
    caches = [Tensor([4]), Tensor([0])]
    assert model({"x": ramp(3)}, caches)["y"].tolist() == [0, 2, 4] and caches[1].item() == 5
    with pytest.raises(MaxjaxError, match="nested as their types were"):
        model({"z": ramp(3)}, caches)
    with pytest.raises(MaxjaxError, match="method must name a method of Scaled, got 'stop'"):
        Scaled().compile(VECTOR, method="stop")


def test_a_slice_with_the_bucket_size_of_its_source_keeps_its_own_size():
    def both(x, y):
        part = x[: y.shape[0]]
        return F.concat([x, part]), F.einsum("i,j->", part, x)

    compiled = maxjax.compile(both, VECTOR, TensorType("float32", ["m"]), buckets={"n": 8, "m": 8})
    x = np.arange(1, 8, dtype="f4")
    joined, product = compiled(x, x[:5])
    assert (joined.tolist(), product.item()) == ([*x, *x[:5]], 28 * 15)


def test_a_short_batch_leaves_the_warm_buckets_in_use():
    compiled = maxjax.compile(F.relu, ROWS)
    compiled.warm_up(batch=8, seq=range(5, 17))
    compiled(np.ones((5, 6), "f4"))
    with counting_compiles() as compiles:
        result = compiled(np.ones((8, 12), "f4"))
    assert not compiles
    assert_same(result, np.ones((8, 12), "f4"))


def test_borrowed_memory_may_be_refilled_once_a_call_has_returned():
    def slow(x, w):
        return F.sum(w @ w @ w @ w, None, keepdims=False) + x

    model = maxjax.compile(slow, VECTOR, TensorType("float32", [500, 500])).model
    memory, zeros = np.zeros(1040, "f4"), jnp.zeros((500, 500))
    staging = memory[-memory.ctypes.data % 64 // 4 :][:1024]
    borrowed = Tensor.from_dlpack(staging)
    for _ in range(3):
        staging[:] = 1
        (result,) = model.execute(borrowed, zeros)
        staging[:] = 2
        assert_same(result, np.ones(1024, "f4"))


def test_host_arrays_are_padded_and_cropped_without_a_compile_on_any_platform():
    model = maxjax.compile(F.relu, TensorType("float32", ["n"]), buckets={"n": 16})
    model(np.ones(9, "f4"))
    model.model._programs[0]._on_host = False  # as on a GPU
    with counting_compiles() as compiles:
        assert model(-np.ones(11, "f4")).tolist() == [0] * 11
    assert compiles == []
