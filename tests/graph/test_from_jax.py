import dataclasses
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import maxjax
from maxjax import Graph, InferenceSession, MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F
from tests.support import MODES, assert_matches, assert_same, counting_compiles

pytestmark = pytest.mark.bulk

A, B = np.float32([[2, 1], [0, 4]]), np.float32([3, 8])
ROWS = TensorType("float32", ["batch", 2])


def test_pytrees_statics_and_dtypes_in_every_mode():
    @F.from_jax
    def work(system, *, scale, how):
        x = getattr(jnp.linalg, how)(system["a"], system["b"])
        return {"x": x * scale + jnp.ones(2), "more": (None, [x.size])}

    def call(a, b):
        result = work({"a": a, "b": b}, scale=2, how="solve")
        assert result["more"][0] is None
        assert jax.enable_x64.value or str(result["x"].dtype).endswith("float32")
        return F.cast(result["x"], "float32"), F.cast(result["more"][1][0], "int8")

    want = [np.linalg.solve(A, B) * 2 + 1, np.int8(2)]
    assert_matches(call, [A, B], want, (*MODES, "jax32"))


def test_an_optax_loss_and_its_gradient():
    loss, labels = F.from_jax(optax.softmax_cross_entropy_with_integer_labels), np.array([1, 0])
    assert_matches(loss, [A, labels], -scipy.special.log_softmax(A, 1)[[0, 1], labels])
    slopes = jax.grad(lambda x: jnp.sum(loss(x, labels)))
    assert_same(slopes(Tensor(A)), scipy.special.softmax(A, 1) - np.eye(2, dtype="f4")[labels])


def test_wrapping_again_compiles_nothing_and_a_pytree_is_read_at_each_call():
    x = Tensor(B)
    for factor in (2, 3):
        layer = jax.tree_util.Partial(jnp.multiply, np.float32([factor]))
        with counting_compiles() as compiles:
            assert_same(F.from_jax(layer)(x), B * factor)
    assert compiles == []
    assert [F.from_jax(jnp.full_like)(x, value).tolist() for value in (1, 2)] == [[1, 1], [2, 2]]


def test_keys_and_dims_are_arguments():
    key = jax.random.key(1)
    draw = F.from_jax(jax.random.normal, parallel="batch")
    model = maxjax.compile(lambda x: x + draw(key, (x.shape[0], 1)), ROWS)
    for rows in (5, 6):
        assert_same(model(np.zeros((rows, 2), "f4"))[:, :1], jax.random.normal(key, (rows, 1)))
    assert "batch is exact: from_jax" in model.explain()


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: jnp.fft.fft(x)[:, :1].real / x.shape[1],
        lambda x: x.sum(1, keepdims=True) / float(np.ones(x.shape[1]).sum()),
    ],
)
def test_a_box_is_padded_only_along_parallel_dims(mean):
    centre = F.from_jax(lambda x: x - mean(x), parallel=["batch"])
    model = maxjax.compile(centre, TensorType("float32", ["batch", "seq"]))
    for shape in [(5, 3), (6, 4)]:
        x = np.arange(np.prod(shape), dtype="f4").reshape(shape)
        assert_same(model(x), x - x.mean(1, keepdims=True), atol=1e-5)
    assert model.explain().endswith("batch <= 8, seq = 4.")


class Mixed(nn.Module):
    def __init__(self, layer):
        self.layer, self.scales = F.from_jax(layer, parallel="batch"), Tensor([2, 3])

    def forward(self, x):
        return F.scan(lambda x, scale: (self.layer(x) * scale, None), x, self.scales)[0]


def test_a_module_that_holds_one_pickles():
    assert_same(pickle.loads(pickle.dumps(Mixed(operator.neg)))(Tensor(A)), A * 6)


@pytest.mark.torch  # which marks the tests that `make test` does not install for
def test_a_module_with_a_flax_layer_and_a_scan_compiles_for_any_batch_and_saves(tmp_path):
    from flax import nnx

    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    kernel, compiled = np.asarray(layer.kernel[...]), Mixed(layer).compile(ROWS)
    batches = [np.arange(2 * size, dtype="f4").reshape(size, 2) for size in range(9, 14)]
    with counting_compiles() as compiles:
        for x in batches:
            assert_same(compiled(x), x @ kernel @ kernel * 6, atol=1e-4)
    assert len(compiles) == 2
    compiled.save(tmp_path / "mixed")
    assert_same(InferenceSession().load(tmp_path / "mixed")(A)[0], A @ kernel @ kernel * 6)


def test_errors():
    for forward in (jnp.sinc, lambda x: jnp.sinc(Tensor(x)), lambda x: jnp.asarray(Tensor(x))):
        with pytest.raises(MaxjaxError, match=r"F\.from_jax"):
            Graph("sinc", forward, [ROWS])
    for call, message in [
        (lambda: F.from_jax(jnp.sinc, parallel=0), "names of dims"),
        (lambda: F.from_jax("sinc"), "fn must be a function"),
        (
            lambda: F.from_jax(lambda x: "text")(Tensor(A)),
            "must return arrays and numbers, got str",
        ),
        (lambda: F.from_jax(jnp.matmul)(Tensor(A), Tensor([1])), "from_jax: dot_general"),
    ]:
        with pytest.raises(MaxjaxError, match=message):
            call()


SCALE = 2.0


class Settings:
    shared = 2.0

    def __init__(self):
        self.scale, self.inner = 2.0, {"scales": [np.float32([2])]}

    def apply(self, x):
        return x * self.scale


def number_in_a_closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 5.0

    return F.from_jax(lambda x: x * scale), change


def global_of_a_helper():
    def helper(x):
        return x * SCALE

    globals().update(SCALE=2.0)
    return F.from_jax(jax.vmap(lambda x: helper(x))), lambda: globals().update(SCALE=5.0)


def array_that_is_refilled():
    settings = Settings()
    op = F.from_jax(lambda x: x * settings.inner["scales"][0])
    return op, lambda: settings.inner["scales"][0].fill(5)


def tensor_that_is_stored_into():
    scale = Tensor([2])
    return F.from_jax(lambda x: x * jnp.asarray(scale)), lambda: scale.__setitem__(..., 5)


def parameter_that_is_loaded():
    layer = nn.Linear(1, 1, bias=False)
    layer.load_state_dict({"weight": np.float32([[2]])})
    op = F.from_jax(lambda x: layer(x[:, None])[:, 0])
    return op, lambda: layer.load_state_dict({"weight": np.float32([[5]])})


def owner_of_a_method():
    settings = Settings()
    return F.from_jax(settings.apply), lambda: setattr(settings, "scale", 5.0)


def static_argument():
    settings, op = Settings(), F.from_jax(lambda x, settings: x * settings.scale)
    return lambda x: op(x, settings), lambda: setattr(settings, "scale", 5.0)


@pytest.mark.parametrize(
    "make",
    [
        number_in_a_closure,
        global_of_a_helper,
        array_that_is_refilled,
        tensor_that_is_stored_into,
        parameter_that_is_loaded,
        owner_of_a_method,
        static_argument,
    ],
)
def test_a_call_keeps_the_values_that_it_was_made_with(make, tmp_path):
    op, change = make()
    with F.lazy():
        pending = op(Tensor([1]))
    compiled = maxjax.compile(op, TensorType("float32", ["n"]))
    assert op(Tensor([1, 1])).tolist() == [2, 2]
    change()
    compiled.save(tmp_path / "model")
    for model in (compiled, maxjax.load(tmp_path / "model")):
        assert model(np.ones(3, "f4")).tolist() == [2, 2, 2]
    assert pending.tolist() == [2]
    assert op(Tensor([1, 1])).tolist() == [5, 5]


def test_each_turn_of_a_loop_keeps_its_weights():
    def layers(x):
        for weight in np.float32([[2], [3]]):
            x = F.from_jax(lambda x: x * weight)(x)  # noqa: B023
        return x

    assert_matches(layers, [B], B * 6)


def test_a_callback_appends_to_the_users_own_list():
    seen = []
    logged = F.from_jax(lambda x: (jax.debug.callback(seen.append, x.sum()), x)[1])
    compiled = maxjax.compile(logged, TensorType("float32", ["n"]))
    for size in (2, 3):
        compiled(np.ones(size, "f4")).tolist()
        jax.effects_barrier()
    assert seen == [2, 3]


def test_a_change_to_what_cannot_be_copied_is_refused(monkeypatch):
    op = F.from_jax(lambda x: x * (1 if len(x) == 2 else 2) * Settings.shared / 2)
    compiled = maxjax.compile(op, TensorType("float32", ["n"]))
    monkeypatch.setattr(Settings, "shared", 5.0)
    with pytest.raises(MaxjaxError, match="changed since the call, through shared"):
        compiled(B)
    assert op(Tensor([1])).tolist() == [5]


def test_a_static_argument_that_has_changed_compiles_again():
    @dataclasses.dataclass
    class Settings:
        scale: float

    scaled, settings = F.from_jax(lambda x, settings: x * settings.scale), Settings(2.0)
    assert scaled(Tensor([1.0]), settings).item() == 2
    settings.scale = 3.0
    assert scaled(Tensor([1.0]), settings).item() == 3
