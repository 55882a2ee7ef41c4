"""Activation functions. All but `relu` and `heaviside` give float32 for integers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxjax._dispatch.define import elementwise
from maxjax._kit.choices import check_choice
from maxjax._kit.dtypes import check_real
from maxjax._kit.roles import Operand
from maxjax.ops._shared.elementwise import aligned, float_valued, in_common_dtype, real_valued
from maxjax.ops._tuned.elementwise import normal_by_polynomial


@elementwise
def relu(x: Operand) -> Array:
    """Returns `max(x, 0)` in the dtype of `x`. NaN stays NaN, and the slope at 0 is 0.

    Example:
        >>> F.relu(jnp.array([-1, 0, 2])).tolist()
        [0, 0, 2]
    """
    check_real(x=x)
    return in_common_dtype(lambda x: jnp.where(x <= 0, 0, x), x=x)


@elementwise
def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Array:
    """Returns `x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        negative_slope: A number, or a tensor that broadcasts with `x`.

    Example:
        >>> F.leaky_relu(jnp.array([-2.0, 3.0]), 0.25).tolist()
        [-0.5, 3.0]
    """
    return real_valued(lambda x, a: jnp.where(x > 0, x, a * x), x=x, negative_slope=negative_slope)


@elementwise
def elu(x: Operand, alpha: Operand = 1.0) -> Array:
    """Returns `x` where it is positive, and `alpha * expm1(x)` elsewhere.

    Args:
        alpha: A number, or a tensor that broadcasts with `x`.

    Example:
        >>> F.elu(jnp.array([-jnp.inf, 3.0]), 2.0).tolist()
        [-2.0, 3.0]
    """
    return real_valued(_elu, x=x, alpha=alpha)


@elementwise
def heaviside(x: Operand, at_zero: Operand = 0) -> Array:
    """Returns 1 where `x` is positive, `at_zero` where it is 0, and 0 elsewhere, NaN included.

    Example:
        >>> F.heaviside(jnp.array([-2.0, 0.0, 3.0]), 0.5).tolist()
        [0.0, 0.5, 1.0]
    """
    check_real(x=x, at_zero=at_zero)
    x, at_zero = aligned(x=x, at_zero=at_zero)
    return jnp.where(x == 0, at_zero, (x > 0).astype(x.dtype))


@elementwise
def sigmoid(x: Operand) -> Array:
    """Returns `1 / (1 + exp(-x))`.

    Example:
        >>> F.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])).tolist()
        [0.0, 0.5, 1.0]
    """
    return float_valued(lax.logistic, x=x)


@elementwise
def log_sigmoid(x: Operand) -> Array:
    """Returns `log(sigmoid(x))`, accurately in both tails.

    Example:
        >>> F.log_sigmoid(jnp.array([-1000.0, 0.0])).tolist()
        [-1000.0, -0.6931...]
    """
    return real_valued(jax.nn.log_sigmoid, x=x)


@elementwise
def softplus(x: Operand) -> Array:
    """Returns `log(1 + exp(x))`, accurately in both tails.

    Example:
        >>> F.softplus(jnp.array([0.0, 1000.0])).tolist()
        [0.6931..., 1000.0]
    """
    return real_valued(jax.nn.softplus, x=x)


@elementwise
def silu(x: Operand, *, beta: Operand = 1.0) -> Array:
    """Returns `x * sigmoid(beta * x)`, also known as swish.

    Args:
        beta: A number, or a tensor that broadcasts with `x`.

    Example:
        >>> F.silu(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.7310...]
    """
    return real_valued(lambda x, beta: x * lax.logistic(beta * x), x=x, beta=beta)


@elementwise
def gelu(x: Operand, approximate: str = "none") -> Array:
    """Returns `x * Φ(x)`, where Φ is the standard normal distribution function.

    Args:
        approximate: "none" for Φ itself, "tanh" for `(1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`,
            or "quick" for `sigmoid(1.702 x)`.

    Example:
        >>> F.gelu(jnp.array([0.0, 1.0, -10.0])).tolist()
        [0.0, 0.8413..., -7.619...e-23]
    """
    check_choice("approximate", approximate, _GELU_GATES)
    return real_valued(lambda x: x * _GELU_GATES[approximate](x), x=x)


@elementwise
def mish(x: Operand) -> Array:
    """Returns `x * tanh(softplus(x))`.

    Example:
        >>> F.mish(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.8650...]
    """
    return real_valued(jax.nn.mish, x=x)


@elementwise
def lisht(x: Operand) -> Array:
    """Returns `x * tanh(x)`.

    Example:
        >>> F.lisht(jnp.array([-1.0, 0.0, 1.0])).tolist()
        [0.7615..., 0.0, 0.7615...]
    """
    # tanh is flat beyond ±20, where a large x would cancel the rest of the gradient.
    return real_valued(lambda x: x * jnp.tanh(jnp.clip(x, -20, 20)), x=x)


def _elu(x: Array, alpha: Array) -> Array:
    # An overflow in the branch that is not taken would still make the gradient NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x)))


@normal_by_polynomial
def _normal_gate(x: Array) -> Array:
    # 1 + erf(x / √2) cancels to nothing in the negative tail.
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))


def _tanh_gate(x: Array) -> Array:
    # The gate is flat long before ±100, where a cube that overflowed would spoil the gradient.
    x = jnp.clip(x, -100, 100)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
    return lax.logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


_GELU_GATES: dict[str, Callable[[Array], Array]] = {
    "none": _normal_gate,
    "tanh": _tanh_gate,
    "quick": lambda x: lax.logistic(1.702 * x),
}
