from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from maxjax import DeviceRef, DType, MaxjaxError, Tensor, TensorType, random
from maxjax import functional as F
from maxjax.tensor import default_dtype
from tests.support import compile_graph, counting_compiles, tensor_type

pytestmark = pytest.mark.bulk


@pytest.fixture(autouse=True)
def _seeded():
    random.set_seed(0)


def draw():
    return random.uniform([4])


def all_differ(draws):
    return len({tuple(np.ravel(x)) for x in draws}) == len(draws)


def test_draws_have_their_distributions():
    assert stats.kstest(random.uniform([4000], (-2, 5)), stats.uniform(-2, 7).cdf).pvalue > 0.01
    assert stats.kstest(random.gaussian([4000], 3, 0.5), stats.norm(3, 0.5).cdf).pvalue > 0.01


def test_integer_draws():
    values = random.uniform([4000], (0, 256), dtype=DType.uint8).to_numpy()
    assert (values.dtype, values.min(), values.max()) == (np.uint8, 0, 255)
    assert set(random.uniform([99], (-1.5, 1.5), dtype=DType.int64).tolist()) == {-1, 0, 1}
    assert random.uniform([99], (2**60, 2**60 + 2), dtype=DType.int64).to_numpy().max() == 2**60 + 1
    assert random.gaussian([2], -2.7, 0.01, dtype=DType.int32).tolist() == [-3, -3]


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float8_e4m3fn])
def test_rounding_never_reaches_the_high_end(dtype):
    values = random.uniform([20000], dtype=dtype).to_numpy()
    assert values.dtype == dtype.dtype
    assert 0.9 < values.astype(float).max() < 1


def test_defaults_and_float64():
    assert random.normal().type == tensor_type(DType.float32, [])
    with default_dtype(DType.float64):
        values = draw().to_numpy()
    assert (values != values.astype(np.float32)).all()


def test_parameters_broadcast_and_do_not_recompile():
    assert random.gaussian([2, 2], Tensor([1, 2]), 0).tolist() == [[1, 2], [1, 2]]
    random.uniform([3], (0, 1))
    with counting_compiles() as compiles:
        assert random.uniform([3], (2.5, 2.5)).tolist() == [2.5] * 3
    assert compiles == []


def test_like_follows_its_argument():
    type = TensorType(DType.float16, [2, 0], DeviceRef.CPU(3))
    assert random.uniform_like(type).type == type
    assert random.normal_like(Tensor.zeros_like(type)).type == type
    assert random.gaussian_like(np.zeros(2), 4, 0).to_numpy().tobytes() == np.full(2, 4.0).tobytes()
    assert isinstance(random.uniform_like(jnp.zeros(4)), jax.Array)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [0, 7, -1, 2**63 - 1, np.int32(5)])
def test_a_seed_is_the_first_key_and_reads_back(seed):
    random.set_seed(seed)
    assert (random.seed().item(), random.seed().dtype) == (seed, DType.int64)
    with jax.enable_x64(True):
        key = jax.random.key(int(seed))
    np.testing.assert_array_equal(draw(), jax.random.uniform(key, [4]))


def test_the_state_resumes():
    draw()
    saved, want = random.seed(), draw().tolist()
    random.set_seed(saved)
    assert draw().tolist() == want


def test_nearby_seeds_share_no_draw():
    draws = []
    for seed in range(4):
        random.set_seed(seed)
        draws += [draw() for _ in range(4)]
    assert all_differ(draws)


def test_threads_never_share_a_key():
    with ThreadPoolExecutor(4) as pool:
        assert all_differ(list(pool.map(lambda _: draw(), range(200))))


def test_a_lazy_draw_takes_its_key_when_recorded():
    want = [draw().tolist(), draw().tolist()]
    random.set_seed(0)
    with F.lazy():
        first, second = draw(), draw()
    random.set_seed(1)
    assert not first.real
    assert [second.tolist(), first.tolist()] == want[::-1]


def test_a_model_draws_anew_on_each_call_and_a_seed_repeats_the_run():
    def forward(x):
        return random.uniform(x.shape), random.uniform_like(x)

    model = compile_graph(forward, tensor_type(DType.float32, ["n"]))

    def run():
        random.set_seed(3)
        return [out.tolist() for size in (4, 4, 2) for out in model(np.zeros(size, "f4"))]

    draws = run()
    assert list(map(len, draws)) == [4, 4, 4, 4, 2, 2]
    assert all_differ([values[:2] for values in draws])
    assert run() == draws


def test_a_graph_sets_its_own_seed():
    def forward(seed):
        random.set_seed(-5)
        fixed = draw()
        random.set_seed(seed)
        return fixed, random.seed(), draw()

    model = compile_graph(forward, tensor_type(DType.int64, []))
    fixed, seed, same = (out.tolist() for out in model(-5))
    again, _, other = (out.tolist() for out in model(6))
    assert fixed == same == again != other
    assert (seed, random.seed().item() != -5) == (-5, True)


def test_a_graph_draws_on_several_devices():
    model = compile_graph(lambda: [random.uniform([4], device=DeviceRef.CPU(i)) for i in (1, 2)])
    assert all_differ(model())


def draws_in_a_loop():
    def body(count, latest, earlier):
        return count + 1, draw(), latest

    start = [Tensor(0), Tensor.zeros([4]), Tensor.zeros([4])]
    return [*F.while_loop(start, lambda count, *_: count < 2, body)[1:], draw()]


def test_each_pass_of_a_loop_draws_anew():
    model = compile_graph(draws_in_a_loop)
    with F.lazy():
        deferred = draws_in_a_loop()
    assert all_differ([*draws_in_a_loop(), *deferred, *model(), *model()])


def test_a_key_gives_jaxs_numbers_and_leaves_the_state_alone():
    keys = jax.random.split(jax.random.key(2, impl="rbg"))
    got = jax.jit(lambda key: random.normal(key=key))(jax.random.PRNGKey(1))
    assert isinstance(got, jax.Array)
    np.testing.assert_allclose(got, jax.random.normal(jax.random.key(1)), rtol=1e-6)
    np.testing.assert_array_equal(
        jax.vmap(lambda key: random.uniform([3], key=key))(keys),
        jax.vmap(lambda key: jax.random.uniform(key, [3]))(keys),
    )
    assert random.seed().item() == 0


def test_gradients_reach_the_parameters():
    key = jax.random.key(1)
    by_std = jax.grad(lambda std: random.normal((), 0, std, key=key))(2.0)
    by_high = jax.grad(lambda high: random.uniform((), (0, high), key=key))(2.0)
    np.testing.assert_allclose([by_std, by_high], [jax.random.normal(key), jax.random.uniform(key)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jax.jit(draw)(), TypeError, "uniform: key is required"),
        (lambda: random.uniform([2], key=3), TypeError, "key must be a JAX key"),
        (lambda: random.uniform(key=jax.random.split(jax.random.key(0))), ValueError, "one key"),
        (lambda: random.uniform([-1]), ValueError, "shape must not be negative"),
        (lambda: random.uniform([2], (1, 0)), ValueError, "low <= high"),
        (lambda: random.uniform([2], 5), ValueError, "must be a pair"),
        (lambda: random.uniform([2], (0, 257), dtype=DType.uint8), ValueError, "fit uint8"),
        (lambda: random.uniform([2], dtype=DType.bool), TypeError, "float or an integer"),
        (lambda: random.normal([2], std=-1), ValueError, "std must be 0 or more"),
        (lambda: random.normal([2], Tensor([1, 2, 3])), ValueError, "does not broadcast"),
        (lambda: random.normal_like([2]), TypeError, "takes a shape"),
        (lambda: random.set_seed(1.5), TypeError, "one integer"),
        (lambda: random.set_seed(2**64), ValueError, "64 bits"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, MaxjaxError)
