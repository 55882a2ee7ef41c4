"""The ops that have a form of their own on a GPU, against plain JAX. It needs no other library.

Run: python -m benchmarks.gpu
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import collectives, report
from benchmarks.harness import Comparison, check_agreement, time_calls
from maxjax import functional as F


def _normal(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), "bfloat16")


def _compare(
    name: str, ours: Callable[..., Array], plain: Callable[..., Array], *arrays: Array
) -> Comparison:
    contenders = {"maxjax": ours, "plain JAX": plain}
    calls = {who: functools.partial(jax.jit(call), *arrays) for who, call in contenders.items()}
    check_agreement(name, {who: call() for who, call in calls.items()}, tolerance=2e-2)
    return Comparison(name, time_calls(calls))


def _quantized_products(shrink: int) -> Iterator[Comparison]:
    outputs, inputs = 14336 // shrink, 4096 // shrink
    blocks = F.quantize("q4_0", _normal(outputs, inputs))
    expanded = F.dequantize("q4_0", blocks).astype("bfloat16")
    for rows in 1, 8, 512:
        yield _compare(
            f"qmatmul, {rows}×{inputs} by {outputs} rows of Q4_0, against a bfloat16 weight",
            lambda x, blocks, _: F.qmatmul("q4_0", None, x, blocks),
            lambda x, _, expanded: x @ expanded.T,
            *(_normal(rows, inputs), blocks, expanded),
        )


def _attention(shrink: int) -> Iterator[Comparison]:
    for length, dim in (512 // shrink - 1, 128), (4096 // shrink, 128), (4096 // shrink, 124):
        yield _compare(
            f"causal attention, 2×{length} tokens, 16 heads of {dim}",  # cuDNN declines 124
            functools.partial(F.scaled_dot_product_attention, is_causal=True),
            functools.partial(jax.nn.dot_product_attention, is_causal=True),
            *_normal(3, 2, length, 16, dim),
        )


def _convolution(shrink: int) -> Comparison:
    return _compare(
        f"conv2d, {32 // shrink}×56×56×64 by 3×3",
        F.conv2d,
        lambda x, filter: lax.conv_general_dilated(
            x, filter, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        ),
        *(_normal(32 // shrink, 56, 56, 64), _normal(3, 3, 64, 64)),
    )


def _kernels(shrink: int) -> Iterator[Comparison]:
    for width in 1024, 16384:
        yield _compare(
            f"the built-in softmax, {4096 // shrink}×{width}",
            lambda x: F.custom(
                "maxjax.softmax", None, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)]
            )[0],
            lambda x: jax.nn.softmax(x.astype("float32")).astype(x.dtype),
            _normal(4096 // shrink, width),
        )


def _sums(shrink: int) -> Iterator[Comparison]:
    """The sizes lie on both sides of that at which a sum changes its form."""
    mesh, split = jax.sharding.Mesh(jax.local_devices(), ["d"]), jax.P("d")
    spread = jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    for size in 2**18, 2**19, 2**23 // shrink:
        yield _compare(
            f"allreduce_sum of {size} bfloat16 on each of {mesh.size} devices, against float32",
            spread(lambda x: F.allreduce_sum([x], axis_name="d")[0]),
            spread(lambda x: lax.psum(x.astype("float32"), "d").astype(x.dtype)),
            jax.device_put(_normal(mesh.size * size), jax.NamedSharding(mesh, split)),
        )


def run() -> Iterator[Comparison]:
    shrink = 1 if jax.default_backend() == "gpu" else 8
    yield from _quantized_products(shrink)
    yield from _attention(shrink)
    yield _convolution(shrink)
    yield from _kernels(shrink)
    if jax.local_device_count() > 1:
        yield from _sums(shrink)
        yield from collectives.run()


if __name__ == "__main__":
    rows = []
    try:
        rows.extend(run())
    finally:  # so that a failure loses no figure
        print(report.table(rows) if rows else "")
