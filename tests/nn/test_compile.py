import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DType, InferenceSession, Tensor, nn, random
from maxjax import functional as F
from tests.support import tensor_type

pytestmark = pytest.mark.bulk

ROWS = tensor_type(DType.float32, ["n", 2])
WEIGHTS = {"weight": np.array([[1, 10]], np.float32), "bias": np.array([100], np.float32)}


def loaded():
    with F.lazy():
        linear = nn.Linear(2, 1)
    linear.load_state_dict(WEIGHTS)
    return linear


class Function(nn.Module):
    def __init__(self, function):
        self.forward = function


def test_forward_is_recorded_once_for_every_size_and_kind_of_input():
    calls = []
    compiled = nn.Sequential(loaded(), lambda x: calls.append(type(x)) or x).compile(ROWS)
    for convert, kind in [(Tensor, Tensor), (np.asarray, Tensor), (jnp.asarray, jax.Array)]:
        for rows in (1, 3):
            result = compiled(convert(np.ones((rows, 2), np.float32)))
            assert isinstance(result, kind)
            assert result.tolist() == [[111]] * rows
    assert calls == [Tensor]


def test_jax_integers_follow_jaxs_width():
    compiled = Function(lambda x: x + 1).compile(tensor_type(DType.int64, [1]))
    assert compiled(jnp.array([1])).dtype == jnp.int32
    assert compiled(np.array([2**40])).tolist() == [2**40 + 1]


def test_the_parameters_are_those_at_compile_time():
    linear = loaded()
    compiled = linear.compile(ROWS)
    linear.bias[0] = 0
    linear.weight = -linear.weight
    assert compiled(Tensor.ones([1, 2])).item() == 111


def test_weights_stand_in_and_lazy_parameters_stay_lazy():
    with F.lazy():
        linear = nn.Linear(2, 1)
    x = Tensor.ones([1, 2])
    assert linear.compile(ROWS, weights={**WEIGHTS, "unused": x})(x).item() == 111
    result = linear.compile(ROWS)(x).item()
    assert not (linear.weight.real or linear.bias.real)
    assert result == pytest.approx(linear.weight.to_numpy().sum() + linear.bias.item(), abs=1e-5)


def test_weights_are_checked():
    with pytest.raises(KeyError, match="'bias' is missing"):
        loaded().compile(ROWS, weights={"weight": WEIGHTS["weight"]})
    with pytest.raises(ValueError, match="not assignable"):
        loaded().compile(ROWS, weights={**WEIGHTS, "bias": np.zeros(2, np.float32)})


def test_results_keep_their_form():
    x = Tensor.ones([1, 2])
    result = Function(lambda x: (x, {"negated": -x, "none": None})).compile(ROWS)(x)
    assert jax.tree.map(lambda y: y.sum().item(), result, is_leaf=lambda y: type(y) is Tensor) == [
        2,
        {"negated": -2, "none": None},
    ]


def test_a_buffer_input_is_updated_in_place():
    def accumulate(total, x):
        total[...] = total + x

    compiled = Function(accumulate).compile(ROWS.as_buffer(), ROWS)
    total = Tensor.ones([1, 2])
    assert [compiled(total, Tensor([[1, 2]])) for _ in range(2)] == [None, None]
    assert total.tolist() == [[3, 5]]


def test_each_call_draws_anew():
    compiled, x = Function(random.uniform_like).compile(ROWS), Tensor.ones([1, 2])
    assert compiled(x).tolist() != compiled(x).tolist()


def test_bad_inputs():
    with pytest.raises(TypeError, match=r"input_types\[0\] must be a TensorType"):
        loaded().compile(Tensor.ones([1, 2]))
    with pytest.raises(ValueError, match=r"Linear: input 0 must have shape \[n, 2\]"):
        loaded().compile(ROWS)(Tensor.ones([2]))


def test_save(tmp_path):
    loaded().compile(ROWS).save(tmp_path / "linear")
    (result,) = InferenceSession().load(tmp_path / "linear")(np.ones((2, 2), np.float32))
    assert result.tolist() == [[111], [111]]
