"""Single ops: `F` called eagerly on `jax.Array`s, against PyTorch and plain JAX under `jit`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn import functional as T

from benchmarks import harness
from benchmarks.harness import Comparison
from maxjax import functional as F

Shape = tuple[int, ...]
_NHWC = ("NHWC", "HWIO", "NHWC")


def _unchanged(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensors


def _channels_last(image: torch.Tensor, *filters: torch.Tensor) -> Sequence[torch.Tensor]:
    """Gives PyTorch its axis orders, in the memory format in which it is fastest."""
    permuted = [image.permute(0, 3, 1, 2), *(filter.permute(3, 2, 0, 1) for filter in filters)]
    return [tensor.contiguous(memory_format=torch.channels_last) for tensor in permuted]


@dataclass
class Workload:
    """One op in three libraries.

    Attributes:
        sizes: The shape of the first operand, small and large.
        others: Makes the remaining operands, from that shape.
        to_torch: Rearranges the operands for PyTorch, outside the timing.
        speedup: How many times faster than plain JAX the large size is meant to be.
    """

    name: str
    sizes: tuple[Shape, Shape]
    maxjax: Callable[..., Any]
    pytorch: Callable[..., Any]
    plain: Callable[..., Any]
    others: Callable[[Shape], list[np.ndarray]] = lambda shape: []
    dtype: Any = np.float32
    to_torch: Callable[..., Sequence[torch.Tensor]] = _unchanged
    speedup: float = 1 / 1.1


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _nhwc(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *tensors: function(*tensors).permute(0, 2, 3, 1)


def _plain_layer_norm(x: jax.Array, gamma: jax.Array, beta: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * gamma + beta


_SQUARES = (256, 256), (2048, 2048)
_IMAGES = (1, 28, 28, 32), (8, 56, 56, 64)

WORKLOADS = [
    *(
        Workload(
            f"top_k 50, {np.dtype(dtype).name}",
            ((1, 32000), (32, 50257)),
            lambda x: F.top_k(x, 50)[0],
            lambda x: torch.topk(x, 50)[0],
            lambda x: lax.top_k(x, 50)[0],
            dtype=dtype,
            speedup=speedup,
        )
        for dtype, speedup in [(jnp.bfloat16, 10), (np.float32, 1 / 1.1)]
    ),
    Workload(
        "argsort",
        ((2**12,), (2**20,)),
        F.argsort,
        lambda x: torch.argsort(x, stable=True),
        jnp.argsort,
        speedup=3,
    ),
    Workload(
        "depthwise conv 3×3",
        _IMAGES,
        lambda x, w: F.conv2d(x, w, padding=1, groups=x.shape[3]),
        _nhwc(lambda x, w: T.conv2d(x, w, padding=1, groups=x.shape[1])),
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, _NHWC, x.shape[3]),
        lambda shape: [_normal(3, 3, 1, shape[3])],
        to_torch=_channels_last,
        speedup=10,
    ),
    Workload(
        "transposed conv 4×4, stride 2",
        _IMAGES,
        lambda x, w: F.conv2d_transpose(x, w, stride=2, padding=1),
        _nhwc(lambda x, w: T.conv_transpose2d(x, w, stride=2, padding=1)),
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME", None, _NHWC, transpose_kernel=True),
        lambda shape: [_normal(4, 4, shape[3], shape[3])],
        to_torch=_channels_last,
        speedup=3,
    ),
    Workload(
        "conv 3×3",
        _IMAGES,
        lambda x, w: F.conv2d(x, w, padding=1),
        _nhwc(lambda x, w: T.conv2d(x, w, padding=1)),
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, _NHWC),
        lambda shape: [_normal(3, 3, shape[3], shape[3])],
        to_torch=_channels_last,
    ),
    Workload(
        "max pool 3×3, stride 2",
        _IMAGES,
        lambda x: F.max_pool2d(x, (3, 3), stride=2),
        _nhwc(lambda x: T.max_pool2d(x, 3, stride=2)),
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID"),
        to_torch=_channels_last,
    ),
    *(
        Workload(
            f"{name}, {place} axis",
            _SQUARES,
            functools.partial(getattr(F, name), axis=axis, **options),
            functools.partial(getattr(torch, name), dim=axis),
            functools.partial(getattr(jnp, name), axis=axis),
        )
        for name, options in [("cumsum", {}), ("sum", {"keepdims": False})]
        for place, axis in [("last", 1), ("first", 0)]
    ),
    Workload(
        "argmax",
        _SQUARES,
        functools.partial(F.argmax, keepdims=False),
        lambda x: x.argmax(-1),
        lambda x: x.argmax(-1),
    ),
    Workload("softmax", _SQUARES, F.softmax, lambda x: x.softmax(-1), jax.nn.softmax),
    Workload("gelu", _SQUARES, F.gelu, T.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
    Workload(
        "layer_norm",
        _SQUARES,
        lambda x, gamma, beta: F.layer_norm(x, gamma, beta, 1e-5),
        lambda x, gamma, beta: T.layer_norm(x, gamma.shape, gamma, beta),
        _plain_layer_norm,
        lambda shape: list(_normal(2, shape[1])),
    ),
    Workload(
        "irfft",
        ((32, 257), (512, 1025)),
        F.irfft,
        torch.fft.irfft,
        jnp.fft.irfft,
        dtype=np.complex64,
    ),
    Workload(
        "matmul",
        ((128, 128), (1024, 1024)),
        F.matmul,
        torch.matmul,
        jnp.matmul,
        lambda shape: [_normal(*shape)],
    ),
    Workload(
        "vector times matrix",
        ((768, 768), (768, 50257)),
        lambda matrix, vector: F.matmul(vector, matrix),
        lambda matrix, vector: vector @ matrix,
        lambda matrix, vector: vector @ matrix,
        lambda shape: [_normal(shape[0])],
    ),
    Workload(
        "gather a tenth of the rows",
        ((5000, 256), (50257, 768)),
        lambda table, rows: F.gather(table, rows, axis=0),
        lambda table, rows: table.index_select(0, rows),
        lambda table, rows: table[rows],
        lambda shape: [np.random.default_rng(0).integers(0, shape[0], shape[0] // 10, np.int32)],
    ),
    Workload(
        "transpose",
        _SQUARES,
        lambda x: F.transpose(x, 0, 1),
        lambda x: x.T.contiguous(),
        jnp.transpose,
    ),
]

# These are left out of the means. A small `add` shows what any call costs.
OTHER_WORKLOADS = [
    Workload("add", ((2048,), (2048, 2048)), F.add, torch.add, jnp.add, lambda s: [_normal(*s)]),
    Workload("exp2", _SQUARES, F.exp2, torch.exp2, jnp.exp2),
    *(
        Workload(
            f"linear layer, batch {rows}",
            ((768, 768), (4096, 4096)),
            lambda weight, x: F.tensordot(x, weight, (1, 1)),
            lambda weight, x: T.linear(x, weight),
            lambda weight, x: x @ weight.T,
            lambda shape, rows=rows: [_normal(rows, shape[1])],
        )
        for rows in (1, 8)
    ),
]


def calls(workload: Workload, shape: Shape) -> dict[str, Callable[[], Any]]:
    """Returns each contender's call, on operands of its own that are already on the device."""
    operands = [_normal(*shape).astype(workload.dtype), *workload.others(shape)]
    arrays = [jnp.array(operand) for operand in operands]
    tensors = workload.to_torch(*(torch.from_dlpack(array).clone() for array in arrays))
    return {
        "maxjax": functools.partial(workload.maxjax, *arrays),
        "PyTorch": functools.partial(workload.pytorch, *tensors),
        "plain JAX": functools.partial(jax.jit(workload.plain), *arrays),
    }


def compare(workload: Workload, shape: Shape) -> Comparison:
    name = f"{workload.name}, {'×'.join(map(str, shape))}"
    contenders = calls(workload, shape)
    with harness.true_float32():
        harness.check_agreement(name, {who: call() for who, call in contenders.items()})
        samples = harness.time_calls(contenders)
    if shape == workload.sizes[0]:
        return Comparison(name, samples, {"plain JAX": 1 / Workload.speedup})
    return Comparison(name, samples, {"PyTorch": 1.5, "plain JAX": 1 / workload.speedup})


def run() -> Iterator[Comparison]:
    rows = []
    for workload in WORKLOADS:
        for shape in workload.sizes:
            rows.append(compare(workload, shape))
            yield rows[-1]
    yield harness.geometric_mean("geometric mean, small sizes", rows[::2], {"PyTorch": 1.6})
    yield harness.geometric_mean("geometric mean, large sizes", rows[1::2], {"PyTorch": 0.7})
    yield harness.geometric_mean("geometric mean", rows, {"PyTorch": 0.9})
    for workload in OTHER_WORKLOADS:
        yield from (compare(workload, shape) for shape in workload.sizes)
