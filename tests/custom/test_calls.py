import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec

from maxjax import BufferType, DeviceRef, DType, Graph, Tensor, TensorType, custom
from maxjax import functional as F
from maxjax.driver import CPU
from maxjax.errors import ArgumentError, DeviceError, ShapeError, UsageError
from tests.support import (
    assert_matches,
    assert_named_dims,
    assert_refuses,
    assert_same,
    counting_compiles,
    tensor_type,
)

# These kernels are not written to suit a GPU, which interprets some of them.
pytestmark = [
    pytest.mark.bulk,
    pytest.mark.filterwarnings("ignore:.*running in the Pallas interpreter"),
]


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def like(x, shape=None, dtype=None):
    return tensor_type(dtype or x.dtype, x.shape if shape is None else shape)


def call(name, *values, out_types=None, **parameters):
    out_types = out_types or [like(values[0])]
    return F.custom(name, like(values[0]).device, values, out_types, parameters)


def scale(x, **parameters):
    return call("scale", x, **parameters)[0]


def test_runs_in_every_mode():
    assert_matches(lambda x: scale(x, factor=3), [ramp(19)], ramp(19) * 3)


@pytest.mark.parametrize(
    "x",
    [
        ramp(0),
        ramp(3),
        ramp(),
        ramp(11, 3),
        ramp(9, 0),
        ramp(9, dtype=jnp.bfloat16),
        ramp(9, dtype="i8"),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_a_block_suits_any_array(x):
    assert_matches(scale, [x], x * 2, modes=["tensor"])


def test_blocks_broadcast_and_know_their_place():
    @custom.register("affine", block=(2, 4))
    def affine(x_ref, row_ref, column_ref, scalar_ref, out_ref):
        assert x_ref.shape == (2, 4)
        step = 10 * pl.program_id(0) + pl.program_id(1)
        out_ref[...] = x_ref[...] * row_ref[...] + column_ref[...] * scalar_ref[...] + step

    x, row, column = ramp(3, 9), ramp(9), ramp(3, 1)
    steps = (10 * (np.arange(3)[:, None] // 2) + np.arange(9) // 4).astype("f4")
    got = call("affine", Tensor(x), row, column, 0.5)[0]
    assert_same(got, x * row + column / 2 + steps)


def test_none_in_a_block_is_a_whole_axis():
    def row_max(x_ref, out_ref):
        out_ref[...] = x_ref[...].max(1, keepdims=True)

    x, out_types = -ramp(5, 7), [tensor_type("float32", [5, 1])]
    custom.register("row_max", block=(2, None))(row_max)
    assert_same(call("row_max", Tensor(x), out_types=out_types)[0], x[:, :1])
    custom.register("row_max", block=(2, 4))(row_max)
    with pytest.raises(ShapeError, match=r"row_max: every block along axis 1"):
        call("row_max", Tensor(x), out_types=out_types)


def test_a_whole_array_may_be_empty():
    @custom.register("count")
    def count(x_ref, out_ref):
        out_ref[...] = (x_ref[...] + 1).sum()

    x = Tensor(ramp(0, 3))
    assert call("count", x, out_types=[like(x, [])])[0].item() == 0


def test_several_outputs():
    def both(x, y):
        return call("sum_and_max", x, y, out_types=[like(x), jax.ShapeDtypeStruct((), "f4")])

    assert_matches(both, [ramp(4), ramp(4)], [2 * ramp(4), np.float32(3)])


def test_named_dims():
    @custom.register("twice")
    def twice(x_ref, out_ref):
        for row in range(out_ref.shape[0]):
            out_ref[row] = x_ref[row // 2]

    assert_named_dims(
        lambda x: call("twice", scale(x), out_types=[like(x, [2 * x.shape[0], 3])]),
        [["n", 3]],
        [[2 * like(ramp(), ["n"]).shape[0], 3]],
        lambda x: 2 * x.repeat(2, 0),
        sizes=[{"n": 9}, {"n": 0}],
    )


def test_exports_with_symbolic_sizes():
    def function(x):
        return F.custom("scale", None, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])[0]

    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(argument)
    assert_same(exported.call(ramp(11)), 2 * ramp(11))


def test_arrays_give_arrays():
    x = jnp.asarray(ramp(3, 10))
    for got in (F.custom("scale", x.device, [x], [like(x)])[0], jax.vmap(scale)(x)):
        assert isinstance(got, jax.Array)
        assert_same(got, 2 * ramp(3, 10))


def test_runs_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ["d"])
    split = PartitionSpec("d")
    options = {"mesh": mesh, "in_specs": split, "out_specs": split}
    assert_same(jax.jit(jax.shard_map(scale, **options, check_vma=False))(ramp(20)), 2 * ramp(20))
    with pytest.raises(UsageError, match="Pass check_vma=False"):
        jax.jit(jax.shard_map(scale, **options))(ramp(20))


def test_runs_on_the_device_that_is_named():
    x = Tensor(ramp(3), device=CPU(1))
    for device in (CPU(1), CPU(2)):
        (got,) = F.custom("scale", device, [x], [TensorType(x.dtype, x.shape, device)])
        assert (got.device, got.tolist()) == (device, [0, 2, 4])
    with pytest.raises(DeviceError, match=r"scale: out_types\[0\] is on cpu:1"):
        F.custom("scale", CPU(2), [x], [x.type])


def test_a_kernel_sees_the_users_64_bit_setting_in_every_mode():
    @custom.register("rank")
    def rank(x_ref, out_ref):
        out_ref[...] = jnp.zeros(4) + jnp.argmax(x_ref[...])

    modes = ["tensor", "lazy", "graph"]
    assert_matches(lambda x: call("rank", x), [ramp(4)], np.full(4, 3, "f4"), modes=modes)


def test_a_repeated_call_compiles_once_and_a_new_registration_takes_effect():
    x = Tensor(ramp(3))
    scale(x, factor=1.5)
    with counting_compiles() as compiles:
        assert scale(x, factor=np.float32(1.5)).tolist() == [0, 1.5, 3]
    assert not compiles

    @custom.register("scale")
    def shifted(x_ref, out_ref, *, factor):
        out_ref[...] = x_ref[...] + factor

    assert scale(x, factor=1.5).tolist() == [1.5, 2.5, 3.5]


def test_equal_parameters_of_different_types_stay_apart():
    seen = []

    @custom.register("note")
    def note(x_ref, out_ref, *, value):
        seen.append(repr(value))
        out_ref[...] = x_ref[...]

    values = [1, 1.0, True, 0.0, -0.0, "1", DType.int8]
    for value in values * 2:
        jax.eval_shape(lambda x, value=value: call("note", x, value=value), ramp(2))
    assert seen == list(map(repr, values))


@pytest.mark.parametrize(
    ("attempt", "error", "match"),
    [
        (lambda x: call("scael", x), ArgumentError, "Near it: 'scale'"),
        (lambda x: call("scale", x, x), UsageError, r"scale: .*too many[\s\S]*2 in values"),
        (lambda x: call("scale", x, factr=1), UsageError, "scale: .*'factr'"),
        (lambda x: call("scale", x, factor=[1]), UsageError, "scale: the parameter 'factor'"),
        (lambda x: call("scale", x, out_types=[x]), UsageError, r"scale: out_types\[0\] must"),
        (lambda x: call("scale", x, out_types=like(x)), UsageError, "out_types must be a list"),
        (lambda x: F.custom("scale", CPU(), x, [like(x)]), UsageError, "values must be a list"),
        (lambda x: call("scale", x, out_types=[like(x, [5])]), ShapeError, "scale: block"),
        (
            lambda x: call("scale", x, out_types=[like(x, dtype="int8")]),
            ValueError,
            "scale: .*int8",
        ),
        (
            lambda x: call("sum_and_max", x, out_types=[like(x), like(x), like(x, [])]),
            ValueError,
            "never writes",
        ),
        (lambda x: F.custom("accumulate", None, [x, x], []), UsageError, r"writes to values\[1\]"),
        (lambda x: F.custom("maxjax.kv_cache_write", None, [x] * 3, []), UsageError, "inplace"),
    ],
)
def test_refusals(attempt, error, match):
    assert_refuses(attempt, [ramp(4)], error, match)


def test_a_buffer_is_refused():
    with pytest.raises(TypeError, match=r"scale: values\[0\] is a buffer"):
        Graph("g", scale, [BufferType(DType.float32, [4], DeviceRef.CPU())])


@pytest.mark.parametrize(
    ("attempt", "match"),
    [
        (lambda: custom.register(print), "name must be a string"),
        (lambda: custom.register("k", block=(0,)), "block must hold positive ints"),
        (lambda: custom.register("k", reference=3)(print), "reference must be a function"),
        (lambda: custom.register_launcher("k", platform="tpu"), "platform must be"),
        (lambda: custom.register_launcher("k", writes=-1), "writes must hold positions"),
    ],
)
def test_bad_registrations(attempt, match):
    with pytest.raises(ValueError, match=match):
        attempt()


def test_a_ref_that_is_not_read_says_how_to_read_it():
    @custom.register("forgets_to_read")
    def forgets_to_read(x_ref, out_ref):
        out_ref[...] = x_ref * 2

    x = Tensor([1, 2])
    with pytest.raises(TypeError, match=r"x_ref\[\.\.\.\]"):
        F.custom("forgets_to_read", x.device, [x], [x.type])
