import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxjax import DeviceRef, MaxjaxError, Tensor
from maxjax import functional as F
from maxjax.collectives import _launch
from maxjax.driver import CPU
from maxjax.nn.comm.allreduce import Signals
from tests.collectives.ranks import (
    IDS,
    MODES,
    arrays_on,
    assert_gives,
    assert_on,
    cpus,
    draws,
    tensors_on,
)
from tests.support import counting_compiles, needing_torch, torch_tensor

pytestmark = pytest.mark.bulk


def broadcast_first(inputs):
    return F.distributed_broadcast(inputs[0], cpus())


COLLECTIVES = [F.allreduce_sum, F.allgather, F.reduce_scatter, broadcast_first]


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_allreduce_gives_the_sum_on_each_device(shape):
    values = draws(shape, shape, shape)
    assert_gives(F.allreduce_sum, values, [sum(values)] * 3)


@pytest.mark.parametrize("ids", [(3,), (1, 0), tuple(range(8))])
def test_any_number_of_devices(ids):
    values = draws(*[(3,)] * len(ids))
    assert_gives(F.allreduce_sum, values, [sum(values)] * len(ids), ids)
    assert_gives(F.allgather, values, [np.concatenate(values)] * len(ids), ids)
    assert_gives(F.reduce_scatter, values, np.array_split(sum(values), len(ids)), ids)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float8_e4m3fn", "complex64", "bool"])
def test_dtypes_are_kept(dtype):
    values = [np.array(row).astype(dtype) for row in ([1, 0, 0], [2, 3, 0], [4, 0, 0])]
    total = np.array([7, 3, 0]).astype(dtype)
    inputs = tensors_on(values)
    assert_on(F.allreduce_sum(inputs), [total] * 3)
    assert_on(F.allgather(inputs), [np.concatenate(values)] * 3)
    assert_on(F.reduce_scatter(inputs), np.split(total, 3))
    assert_on(broadcast_first(inputs), [values[0]] * 3)


def test_int64_is_exact():
    values = [np.array([2**61 + i, -(2**53) - 1, 1]) for i in range(3)]
    total = np.array([3 * 2**61 + 3, -3 * 2**53 - 3, 3])
    assert_gives(F.allreduce_sum, values, [total] * 3)
    assert_gives(F.reduce_scatter, values, np.split(total, 3))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 2048)])
def test_half_precision_accumulates_in_float32(dtype, large):
    values = [np.array([value], dtype) for value in (large, 1, 1)]
    assert_on(F.allreduce_sum(tensors_on(values)), [np.array([large + 2], dtype)] * 3)


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(2, 3)] * 3, 0),
        ([(2, 3)] * 3, np.int64(-1)),
        ([(1, 2), (4, 2), (0, 2)], 0),
        ([(2, 3), (2, 1), (2, 2)], 1),
        ([(1, 0), (2, 0), (3, 0)], 0),
    ],
)
def test_allgather_joins_in_list_order(shapes, axis):
    values = draws(*shapes)
    assert_gives(lambda xs: F.allgather(xs, axis=axis), values, [np.concatenate(values, axis)] * 3)


def test_allgather_of_scalars_and_of_fewer_than_two():
    values = draws((), (), ())
    assert_gives(F.allgather, values, [np.stack(values)] * 3)
    assert_gives(F.allgather, values[:1], values[:1], [4])
    assert F.allgather([], []) == []


@pytest.mark.parametrize(("shape", "axis"), [((2, 6), -1), ((7, 2), 0), ((2, 2), 1)])
def test_reduce_scatter_makes_the_first_parts_longer(shape, axis):
    values = draws(shape, shape, shape)
    want = np.array_split(sum(values), 3, axis)
    assert_gives(lambda xs: F.reduce_scatter(xs, None, axis), values, want)


@pytest.mark.parametrize("source", [2, 7])
def test_broadcast_keeps_every_bit_from_any_device(source):
    value = np.array([-0.0, 1e-42, np.nan, -np.inf], np.float32)
    for run in MODES:
        copies = run(broadcast_first, [value], [source])
        assert [x.device.id for x in copies] == list(IDS)
        assert [np.asarray(x).tobytes() for x in copies] == [value.tobytes()] * 3


@pytest.mark.parametrize(
    "make", [lambda x: x.T, needing_torch(lambda x: torch_tensor(x).T), lambda x: np.int64(4)]
)
def test_broadcast_takes_host_data_and_signal_buffers(make):
    value = make(np.arange(6).reshape(2, 3))
    assert_on(F.distributed_broadcast(value, Signals(cpus()).buffers()), [value] * 3)


def test_arrays_give_arrays_and_tensors_give_tensors():
    values = draws(3, 3, 3)
    for call in COLLECTIVES:
        assert all(isinstance(x, jax.Array) for x in call(tuple(arrays_on(values))))
        assert all(isinstance(x, Tensor) for x in call(tensors_on(values)))


def test_signal_buffers_change_nothing():
    values, signals = draws(3, 3, 3), Signals(CPU(i) for i in IDS)
    buffers = signals.buffers()
    assert_on(buffers, [np.zeros(Signals.NUM_BYTES, np.uint8)] * 3)
    assert_on(F.allreduce_sum(iter(tensors_on(values)), buffers), [sum(values)] * 3)
    assert_on(F.allgather(tensors_on(values), buffers, 0), [np.concatenate(values)] * 3)


@pytest.mark.parametrize("ids", [IDS, IDS[:1]])
@pytest.mark.parametrize("call", [F.allreduce_sum, F.allgather, F.reduce_scatter])
def test_a_store_changes_no_other_value(call, ids):
    inputs = tensors_on(draws(*[3] * len(ids)), ids)
    everything = [*inputs, *call(inputs)]
    wants = [np.array(x) for x in everything]
    for x, want in zip(everything, wants, strict=True):
        x[0] = want[0] = 99
        assert [y.tolist() for y in everything] == [w.tolist() for w in wants]


def test_nothing_goes_through_the_host():
    values = draws(4, 4, 4)
    arrays, tensors = arrays_on(values), tensors_on(values)
    uneven, scalars = arrays_on(draws(1, 3, 2)), arrays_on(draws((), (), ()))
    with jax.transfer_guard("disallow"):
        F.allgather(uneven), F.allgather(scalars), F.allreduce_sum(scalars)
        results = [[call(inputs) for call in COLLECTIVES] for inputs in (arrays, tensors)]
    for total, *_ in results:
        assert_on(total, [sum(values)] * 3)


@pytest.mark.parametrize(
    ("call", "instruction"),
    [
        (F.allreduce_sum, "all-reduce"),
        (F.allgather, "all-gather"),
        (F.reduce_scatter, "reduce-scatter"),
        (broadcast_first, "all-reduce"),
    ],
)
def test_the_program_that_runs_is_a_collective_over_the_inputs_memory(
    call, instruction, monkeypatch
):
    launched, program = [], _launch._program

    def spy(*key):
        return lambda whole: launched.append((program(*key), whole)) or program(*key)(whole)

    monkeypatch.setattr(_launch, "_program", spy)
    inputs = arrays_on(draws(3, 3, 3))
    call(inputs)
    ((compiled, whole),) = launched
    assert f" {instruction}(" in compiled.lower(whole).compile().as_text()
    first = _launch.shards(whole, cpus())[0]
    assert first.unsafe_buffer_pointer() == inputs[0].unsafe_buffer_pointer()


def test_a_second_call_compiles_nothing():
    inputs = arrays_on(draws(4, 4, 4))
    for call in COLLECTIVES:
        call(inputs)
        with counting_compiles() as compiles:
            call(inputs)
        assert not compiles


def test_the_users_own_mesh_does_not_interfere():
    values = draws(4, 4, 4)
    inputs, scalars = arrays_on(values), arrays_on([x[0] for x in values])
    with jax.set_mesh(Mesh(np.array(cpus(range(8))), ("other",))):
        parts, whole = F.reduce_scatter(inputs), F.allgather(scalars)
    assert_on(parts, np.array_split(sum(values), 3))
    assert_on(whole, [np.stack(values)[:, 0]] * 3)


def test_transfer_really_moves():
    moved = F.transfer_to(jnp.arange(3), DeviceRef.CPU(6))
    assert moved.devices() == set(cpus([6]))
    assert jnp.asarray(Tensor([1, 2]).to(CPU(3)) + 1).devices() == set(cpus([3]))


@pytest.mark.parametrize(
    ("call", "values", "ids", "match"),
    [
        (F.allreduce_sum, draws(2, 2), (1, 1), r"allreduce_sum: .*repeat a device.*cpu:1, cpu:1"),
        (F.allgather, draws(2, 2, 2), (1, 0, 1), "repeat a device"),
        (F.allreduce_sum, draws(2, 3), (0, 1), r"inputs\[0\] is \[2\] and inputs\[1\] is \[3\]"),
        (F.reduce_scatter, draws(2, (2, 1)), (0, 1), "same shape"),
        (F.allgather, draws((2, 3), (2, 4)), (0, 1), "same shape apart from axis 0"),
        (F.allgather, draws(2, ()), (0, 1), "same shape"),
        (F.allgather, [np.ones(2, "f4"), np.ones(2, "i4")], (0, 1), "float32 .* is int32"),
        (F.reduce_scatter, draws((), ()), (0, 1), "no axes"),
        (F.allreduce_sum, [], (), "at least one"),
        (lambda xs: F.allgather(xs, axis=1), draws(2, 2), (0, 1), "axis 1 is out of range"),
        (lambda xs: F.allgather(xs, axis=[0]), draws(2, 2), (0, 1), "axis must be one int"),
        (lambda xs: F.allreduce_sum(xs, xs[:1]), draws(2, 2), (0, 1), "got 1 for 2"),
        (lambda xs: F.allgather(xs, []), draws(2), (0,), "got 0 for 1"),
        (lambda xs: F.distributed_broadcast(*xs, cpus([1, 1])), draws(2), (0,), "devices must not"),
        (lambda xs: F.distributed_broadcast(*xs, []), draws(2), (0,), "at least one device"),
        (lambda xs: F.distributed_broadcast(*xs, cpus(), root=1), draws(2), (0,), "root 1"),
        (
            lambda xs: F.distributed_broadcast(*xs, [CPU(0), DeviceRef.CPU(99)]),
            draws(2),
            (0,),
            "no device cpu:99",
        ),
        (
            lambda xs: F.distributed_broadcast(*xs, [CPU(0), DeviceRef.GPU(0)]),
            draws(2),
            (0,),
            "mix CPUs and GPUs",
        ),
    ],
)
def test_bad_values_are_refused(call, values, ids, match):
    for run in MODES:
        with pytest.raises(ValueError, match=match) as caught:
            [np.asarray(x) for x in run(call, values, ids)]
        assert isinstance(caught.value, MaxjaxError)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda x: F.allreduce_sum(x), "inputs must be a list"),
        (lambda x: F.allgather([x], 1), "signal_buffers must be a list"),
        (lambda x: F.allreduce_sum(["x"]), "must be a tensor"),
        (lambda x: F.distributed_broadcast(x), "exactly one of devices and axis_name"),
        (lambda x: F.distributed_broadcast(x, CPU(1)), "devices must be a list"),
        (lambda x: F.distributed_broadcast([x, x], cpus()), "one tensor"),
        (lambda x: Signals(CPU(0)), "must be a list"),
    ],
)
def test_the_wrong_kind_of_argument_is_refused(call, match):
    with pytest.raises(TypeError, match=match) as caught:
        call(Tensor([1, 2]))
    assert isinstance(caught.value, MaxjaxError)


def test_a_sharded_input_is_refused():
    sharding = NamedSharding(Mesh(np.array(cpus()), ("d",)), PartitionSpec("d"))
    with pytest.raises(ValueError, match=r"inputs\[0\] must be on one device, but is on 3"):
        F.allreduce_sum([jax.device_put(np.ones(3, np.float32), sharding)])
