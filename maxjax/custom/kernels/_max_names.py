"""The ops that MAX's own models call by name. They are plain JAX on every platform."""

import jax.numpy as jnp
from jax import Array

from maxjax._kit.dtypes import at_least_float32
from maxjax._kit.shapes import show
from maxjax.custom._registry import register_launcher
from maxjax.custom.kernels._rows import check_rows, rms_norm_reference
from maxjax.errors import ShapeError


def _check_rms_norm(x: Array, weight: Array, epsilon: Array, offset: Array, **_: object) -> None:
    check_rows(x, weight=weight)
    for name, scalar in {"epsilon": epsilon, "offset": offset}.items():
        if scalar.shape:
            raise ShapeError(f"{name} must be a scalar, got shape {show(scalar.shape)}.")


def rms_norm(
    x: Array, weight: Array, epsilon: Array, offset: Array, *, multiply_before_cast: bool = False
) -> Array:
    """As `F.rms_norm`, but `epsilon` and `offset` are operands."""
    scale = at_least_float32(weight) + offset
    if multiply_before_cast:
        return rms_norm_reference(x, scale, epsilon=epsilon)
    return rms_norm_reference(x, jnp.ones_like(scale), epsilon=epsilon) * scale.astype(x.dtype)


register_launcher(
    "rms_norm", platform="cpu", reference=rms_norm, validate=_check_rms_norm, parallel=slice(-1)
)(rms_norm)
