"""Norms and max pools, each of which XLA makes several passes of."""

import functools
import inspect
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxjax._ir.program import Use
from maxjax._ir.rules import Rule, Site
from maxjax._kit.op import Op, Spec
from maxjax._kit.padding import true_shape
from maxjax._kit.roles import DTypeLike, Exact, Ints, Sizes
from maxjax._kit.shapes import is_static
from maxjax._kit.traits import SIZED, Arguments
from maxjax._types.arrays import Shaped
from maxjax.ops._tuned.native.calling import (
    FLOATS,
    call_handler,
    kernels_for,
    run_kernel,
    true_images,
    true_rows,
    with_tails,
)
from maxjax.ops.normalization import layer_norm, rms_norm
from maxjax.ops.pooling import max_pool2d, pool_windows, pooled_type

_NARROWEST = 16  # XLA does better across rows that fill no vector


def _norm(
    x: Exact,
    scale: Exact,
    shift: Exact | None,
    epsilon: float,
    offset: float,
    rounds_first: bool,
    dtype: DTypeLike,
    kernels: str,
) -> Array:
    """With a shift it is a layer norm, and without one an RMS norm.

    If it `rounds_first`, the normalized row and the scale are each cast before they are multiplied.
    """
    leading, counts = true_rows(true_shape(x)[:-1])

    def kernel(x: Array, counts: Array, scale: Array, *shift: Array) -> Array:
        rows = x.reshape(*leading, x.shape[-1])
        rows, scale, last = (
            y.astype(jnp.float32) for y in (rows, scale, *(shift or [jnp.zeros(0)]))
        )
        scale = scale + offset if offset else scale
        operands = rows, counts, jnp.ones_like(scale) if rounds_first else scale, last
        y = call_handler("normalize", kernels, rows.shape, *operands, epsilon=np.float32(epsilon))
        y = y.reshape(x.shape).astype(dtype)
        return y * jnp.broadcast_to(scale.astype(dtype), y.shape) if rounds_first else y

    def body(x: Array, counts: Array, scale: Array, *shift: Array) -> Array:
        if shift:
            return inspect.unwrap(layer_norm)(x, scale, *shift, epsilon)
        return inspect.unwrap(rms_norm)(x, scale, epsilon, offset, not rounds_first)

    shifts = [] if shift is None else [shift]
    return run_kernel(kernel, body, Spec(x.shape, dtype), x, counts, scale, *shifts)


def _norm_call(
    site: Site, x: Use, scale: Use, shift: Use | None, **options: float
) -> Arguments | None:
    (result,), kernels = site.node.outputs, kernels_for(site)
    is_wide = is_static(x.shape[-1]) and x.shape[-1] >= _NARROWEST
    if not (kernels and is_wide and x.dtype in FLOATS and result.dtype in FLOATS):
        return None
    operands = {"x": x, "scale": scale, "shift": shift}
    return {**operands, **options, "dtype": result.dtype, "kernels": kernels}


def _layer_norm(site: Site, input: Use, gamma: Use, beta: Use, epsilon: float) -> Arguments | None:
    return _norm_call(site, input, gamma, beta, epsilon=epsilon, offset=0.0, rounds_first=False)


def _rms_norm(
    site: Site,
    input: Use,
    weight: Use,
    epsilon: float,
    weight_offset: float,
    multiply_before_cast: bool,
) -> Arguments | None:
    rounds_first = input.dtype.itemsize == 2 and not multiply_before_cast
    return _norm_call(
        site, input, weight, None, epsilon=epsilon, offset=weight_offset, rounds_first=rounds_first
    )


def _pooled_type(input: Shaped, *arguments: Ints) -> Spec:
    return pooled_type(input, pool_windows(2, input, *arguments[:-1]), input.dtype)  # type: ignore[arg-type]


def _max_pool(
    input: Exact,
    kernel_size: Sizes,
    stride: Ints,
    dilation: Ints,
    padding: Ints,
    ceil_mode: bool,
    kernels: str,
) -> Array:
    options = kernel_size, stride, dilation, padding, ceil_mode
    windows = pool_windows(2, input, *options)
    result, geometry = pooled_type(input, windows, input.dtype), [n for x in windows for n in x[:4]]
    shape = tuple(int(size) if is_static(size) else size for size in result.shape)
    kernel = functools.partial(call_handler, "max_pool", kernels, shape, geometry=geometry)

    def body(x: Array, counts: Array) -> Array:
        return inspect.unwrap(max_pool2d)(with_tails(x, -math.inf, (1, 2), counts), *options)

    return run_kernel(kernel, body, result, input, true_images(true_shape(input)[:3], windows))


def _pool(site: Site, input: Use, **options: Ints) -> Arguments | None:
    sizes, kernels = (input.shape[3], *np.ravel(options["kernel_size"])), kernels_for(site)
    suits = kernels and input.dtype == jnp.float32 and all(map(is_static, sizes))
    return {"input": input, **options, "kernels": kernels} if suits and sizes[0] >= 8 else None


NORM = Op(
    _norm,
    "norm",
    lambda x, scale, shift, epsilon, offset, rounds_first, dtype, kernels: Spec(x.shape, dtype),
    SIZED,
    rowwise=lambda x, **_: len(x.shape) > 1,
    skips_padding=True,
)
_MAX_POOL = Op(_max_pool, "max_pool", _pooled_type, SIZED, rowwise=True, skips_padding=True)

RULES = [
    Rule([layer_norm], _layer_norm, NORM),
    Rule([rms_norm], _rms_norm, NORM),
    Rule([max_pool2d], _pool, _MAX_POOL),
]
