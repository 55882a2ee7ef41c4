import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxjax
from maxjax import MaxjaxError
from tests.jaxpr.support import assert_as_jax, compiled

pytestmark = pytest.mark.bulk

VECTOR, X = ("float32", ["n"]), jnp.array([-1.3, 0.0, 0.4, 2.5])

straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvps(lambda tangent, *_: tangent)
reversing = jax.custom_vjp(lambda x: jax.pure_callback(np.sin, x, x))
reversing.defvjp(lambda x: (jnp.sin(x), None), lambda _, cotangent: (-cotangent,))
leaking = jax.custom_jvp(jax.nn.relu)  # it is named relu too
leaking.defjvps(lambda tangent, *_: tangent)


def slopes(function, *others):
    return jax.grad(lambda x: jnp.sum(jnp.asarray(function(x, *others)) ** 2 + x))(X)


@pytest.mark.parametrize("rule", [straight_through, reversing, leaking, jax.nn.softplus])
def test_a_custom_derivative_applies(rule):
    def function(x):
        return jax.lax.scan(lambda y, _: (rule(y * 2) + 1, None), x, length=2)[0]

    model = compiled(function, VECTOR)
    assert_as_jax(model(X), function(X))
    assert_as_jax(slopes(model), slopes(function))


def test_a_file_refuses_grad_only_through_a_custom_derivative(tmp_path):
    def function(x, y):
        return jax.nn.relu(x) + straight_through(y)

    compiled(function, VECTOR, VECTOR).save(tmp_path / "model")
    loaded = maxjax.load(tmp_path / "model")
    assert_as_jax(slopes(loaded, X), slopes(function, X))
    with pytest.raises(MaxjaxError, match="custom derivative"):
        slopes(lambda x: loaded(X, x))


def test_slopes_at_kinks_are_jaxs():
    def function(x):
        held = jax.lax.stop_gradient(x) * x + x[jnp.array([0, 9, -1, 1])].sum()
        return jnp.abs(x) + jnp.maximum(x, 0) + jax.nn.relu(x) + jnp.clip(x, 0, 1) + held + 1

    assert_as_jax(slopes(compiled(function, VECTOR)), slopes(function))
