"""What a load does to the weights once, so that no run has to."""

import jax
import jax.experimental
import numpy as np
import pytest

import maxjax
from maxjax import DeviceRef, DType, Graph, InferenceSession, Tensor, TensorType, custom
from maxjax import functional as F
from maxjax._graph.graph import frozen
from maxjax._kit.target import Target
from maxjax.driver import CPU
from maxjax.engine._plan import Interface, make_plan
from maxjax.engine._schedule import Options
from maxjax.graph import ops
from tests.support import compile_graph, counting_compiles, tensor_type

pytestmark = pytest.mark.bulk

A, B = np.random.default_rng(0).integers(-3, 4, (2, 256, 256)).astype(np.float32)
X = np.random.default_rng(1).integers(-3, 4, (2, 256)).astype(np.float32)


def load(forward):
    a, b = Tensor(A), Tensor(B)
    return compile_graph(lambda x: forward(x, a, b), tensor_type(np.float32, ["rows", 256]))


def steps(model):
    programs = [stage.program for stage in model._plan.schedule.stages if hasattr(stage, "program")]
    return [node for program in programs for node in program.nodes]


def ops_run(model):
    return {step.op.name for step in steps(model)}


def bytes_held(model):
    return sum(x.nbytes for x in model._runner().arrays.values())


def test_work_on_weights_is_done_at_load(tmp_path):
    model = load(lambda x, a, b: x @ F.concat([a * 2, b + 1]).T)
    assert ops_run(model).isdisjoint({"concat", "mul", "add"})
    assert bytes_held(model) == A.nbytes + B.nbytes
    model.save(tmp_path / "model")
    for each in (model, InferenceSession().load(tmp_path / "model")):
        np.testing.assert_array_equal(each(X)[0], X @ np.concatenate([A * 2, B + 1]).T)


def test_a_result_larger_than_its_weights_is_not_kept():
    model = load(lambda x, a, b: x.cast(DType.float64) @ a.cast(DType.int8).cast(DType.float64))
    assert bytes_held(model) == A.size
    np.testing.assert_array_equal(model(X)[0], X @ A)


def test_results_together_take_no_more_than_their_weights():
    model = load(lambda x, a, b: sum(x @ (a * k) for k in range(2, 6)))
    assert bytes_held(model) <= 2 * A.nbytes
    np.testing.assert_array_equal(model(X)[0], X @ A * 14)


def test_a_view_shares_its_weight():
    weight = Tensor(A)
    model = compile_graph(lambda x: x + weight.T.reshape([-1]), tensor_type(np.float32, []))
    assert any(x.shape == A.shape for x in model._runner().arrays.values())
    np.testing.assert_array_equal(model(1.0)[0], A.T.ravel() + 1)


def test_a_constant_output_is_new_in_every_run():
    model = load(lambda x, a, b: a + b)
    F.buffer_store(model(X)[0], Tensor(B))
    np.testing.assert_array_equal(model(X)[0], A + B)


def test_what_needs_a_named_dim_is_left_to_the_run():
    model = load(lambda x, a, b: x + (a - b)[: x.shape[0]] * (a * x.shape[0])[0])
    assert "sub" not in ops_run(model)
    for rows in (1, 2):
        want = X[:rows] + (A - B)[:rows] * (A * rows)[0]
        np.testing.assert_array_equal(model(X[:rows])[0], want)


def test_a_size_may_depend_on_a_weight():
    model = load(lambda x, a, b: F.nonzero(a > 2, out_dim="count"))
    np.testing.assert_array_equal(model(X)[0], np.argwhere(A > 2))


def test_a_failed_check_is_raised_by_the_run():
    model = load(lambda x, a, b: x + F.gather(a, Tensor([256], dtype=DType.int64), axis=0))
    with pytest.raises(IndexError, match="indices holds 256"):
        model(X)


def test_draws_and_prints_are_not_folded(capsys):
    def forward(x, a, b):
        ops.print((a + b).sum(axis=None), "total")
        return x @ (a + F.uniform([256, 256]))

    model = load(forward)
    assert not capsys.readouterr().out
    assert not np.array_equal(model(X)[0], model(X)[0])
    assert capsys.readouterr().out.count("total") == 2


def test_a_kernel_with_an_effect_runs_every_time():
    calls = []

    @custom.register_launcher("counted", platform="cpu")
    def counted(x, **options):
        return jax.experimental.io_callback(lambda x: calls.append(x) or x, jax.typeof(x), x)

    def forward(x, a, b):
        a = a.to(CPU())
        return F.custom("counted", CPU(), [a], [a.type])[0] + 1

    model = load(forward)
    for count in (1, 2):
        np.testing.assert_array_equal(model(X)[0], A + 1)
        assert len(calls) == count


def test_loading_under_a_mesh():
    graph = Graph("test", lambda x: x @ (Tensor(A) * 2), [tensor_type(np.float32, [2, 256])])
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        model = InferenceSession().load(graph)
    np.testing.assert_array_equal(model(X)[0], X @ A * 2)


def test_a_folded_weight_is_moved_at_load():
    model = load(lambda x, a, b: x.to(CPU(1)) @ (a + b).to(CPU(1)))
    assert sum(not hasattr(stage, "program") for stage in model._plan.schedule.stages) == 1
    np.testing.assert_array_equal(model(X)[0], X @ (A + B))


def test_a_plan_needs_no_device_and_no_array():
    cards = [DeviceRef.GPU(6), DeviceRef.GPU(7)]

    def forward(x):
        weight = ops.constant_external("w", TensorType("float32", [256, 256], cards[0])) * 2
        return F.allreduce_sum([x.to(card) @ weight.to(card) for card in cards])

    program = frozen(Graph("g", forward, [TensorType("float32", ["n", 256], cards[0])])).program
    plan = make_plan(Interface.of("g", program), program, Target(), Options())
    assert plan.folds and [stage.devices for stage in plan.schedule.stages] == [tuple(cards)]


def test_lazy_weights_are_made_when_the_model_first_runs():
    with F.lazy():
        huge, small = Tensor.ones([2**40]), Tensor.ones([2]) * 3
    vector = TensorType("float32", [2])
    assert "Not compiled yet" in maxjax.compile(lambda x: x + huge[:2], vector).explain()
    model = maxjax.compile(lambda x: x + small, vector)
    small[...] = 0
    assert model(np.ones(2, "f4")).tolist() == [4, 4]


def test_small_weights_are_joined_to_a_large_one_at_load():
    large, small = np.ones((256, 256), "f4"), np.full((8, 256), 2, "f4")
    parts = Tensor(large), Tensor(small)
    model = maxjax.compile(lambda x: x @ F.concat(parts).T, TensorType("float32", [1, 256]))
    assert model(large[:1]).tolist() == [[256] * 256 + [512] * 8]
    assert "concat" not in [node.op.name for node in model.model._plan.tuned.nodes]


def test_layers_are_cut_into_shards_by_one_program():
    def compiles_for(count):
        weights = [Tensor(np.full((4, 4), i, "f4"), device=CPU(0)) for i in range(count)]

        def forward(x):
            return sum(x @ weight[2:].to(CPU(1)) for weight in weights)

        with counting_compiles() as compiles:
            model = maxjax.compile(forward, TensorType("float32", [1, 2], CPU(1)))
        assert model(np.ones((1, 2), "f4")).tolist() == [[count * (count - 1)] * 4]
        return len(compiles)

    assert compiles_for(6) <= compiles_for(2)
