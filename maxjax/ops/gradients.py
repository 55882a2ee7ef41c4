"""Ops that change what JAX's derivatives see, and leave the values alone."""

from jax import Array, lax

from maxjax._dispatch.define import elementwise
from maxjax._kit.roles import Operand


@elementwise
def stop_gradient(x: Operand) -> Array:
    """Returns `x`, which `jax.grad` and `jax.jvp` then take for a constant.

    Example:
        >>> jax.grad(lambda x: x * F.stop_gradient(x))(3.0).tolist()
        3.0
    """
    return lax.stop_gradient(x)
