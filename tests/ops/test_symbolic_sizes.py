"""Ops and their gradients take the symbolic sizes of `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from maxjax import functional as F
from tests.ops import samples

# Control flow, stores and collectives are tested with their own kind.
SAMPLES = {
    name: sample
    for name, sample in (samples.DIFFERENTIABLE | samples.NOT_DIFFERENTIABLE).items()
    if name not in samples.STATE_AND_CONTROL
}

# The sizes that a sample's other arguments, or the op itself, fix.
FIXED = {
    **dict.fromkeys(["complex_mul", "chunk", "gather_nd", "scatter_nd"], (2,)),
    **{f"scatter_nd_{how}": (2,) for how in ("add", "mul", "max", "min")},
    **dict.fromkeys(["reshape", "broadcast_to", "split", "cross", "uniform", "normal"], (3,)),
    **dict.fromkeys(["rebind", "gaussian"], (2, 3)),
    **dict.fromkeys(["squeeze", "scaled_dot_product_attention"], (1,)),
    "fold": (4, 6),
    "group_norm": (4,),
    **dict.fromkeys(["quantize", "dequantize", "qmatmul"], (18, 32)),
    # JAX must know the length of a Fourier transform, the size of a filter, and the size of the
    # image when it differentiates a convolution with a stride.
    "irfft": (2, 3),
    **dict.fromkeys(["fft", "ifft", "rfft"], (3,)),
    **dict.fromkeys(["stft", "istft"], (3, 4)),
    **dict.fromkeys(["conv1d", "conv1d_transpose"], (1, 2, 3, 4, 5, 6)),
    "conv2d": (1, 2, 4),
    "conv3d": (1, 2, 3),
    "conv2d_transpose": (2, 4, 5),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SAMPLES)
def test_every_op_and_its_gradient_can_be_traced(name):
    function, *operands = SAMPLES[name]
    floats = [i for i, x in enumerate(operands) if x.dtype.kind == "f"]
    scope = export.SymbolicScope()

    def symbolic_type(x):
        fixed = x.shape if x is samples.KEY else FIXED.get(name, ())
        sizes = [str(size) if size in fixed else f"n + {size - 1}" for size in x.shape]
        return jax.ShapeDtypeStruct(export.symbolic_shape(",".join(sizes), scope=scope), x.dtype)

    def total(*operands):
        return sum(jnp.real(r).sum(dtype=float) for r in jax.tree.leaves(function(*operands)))

    traced = jax.grad(total, floats) if name in samples.DIFFERENTIABLE and floats else function
    with jax.enable_x64(True):
        jax.eval_shape(traced, *map(symbolic_type, operands))


def test_a_symbolic_size_is_taken_as_an_argument():
    (n,) = export.symbolic_shape("n")

    def calls(x, ids):
        return [
            (F.zeros(x.shape), (n, 3)),
            (F.reshape(x, [3, n]), (3, n)),
            (F.broadcast_to(x, [2, n, 3]), (2, n, 3)),
            (F.arange(0, n), (n,)),
            (F.linspace(0, 1, n), (n,)),
            (F.segment_sum(x, ids, n + 1), (n + 1, 3)),
            (F.repeat_interleave(x, n, 1), (n, 3 * n)),
            (F.nonzero(x, n), (n, 2)),
            (F.split(x, [1, n - 1])[1], (n - 1, 3)),
        ]

    def check(x, ids):
        results, shapes = zip(*calls(x, ids), strict=True)
        assert tuple(result.shape for result in results) == shapes

    jax.eval_shape(check, jax.ShapeDtypeStruct((n, 3), "float32"), jax.ShapeDtypeStruct((n,), "i4"))


def test_the_gradients_of_products_along_a_symbolic_axis():
    def slopes(x, ids):
        products = {
            "prod": F.prod,
            "prod of all": lambda x: F.prod(x, None),
            "cumprod": F.cumprod,
            "cumprod in reverse": lambda x: F.cumprod(x, reverse=True),
            "segment_prod": lambda x: F.segment_prod(x.T, ids, 2),
        }
        return {name: jax.grad(lambda x, f=f: f(x).sum())(x) for name, f in products.items()}

    x, ids = np.array([[2, 0, 5], [3, 4, 7]], np.float32), np.array([1, 0, 1], np.int32)
    exported = export.export(jax.jit(slopes))(*export.symbolic_args_specs((x, ids), ("m, n", "n")))
    assert {name: slope.tolist() for name, slope in exported.call(x, ids).items()} == {
        "prod": [[0, 10, 0], [28, 21, 12]],
        "prod of all": [[0, 840, 0], [0, 0, 0]],
        "cumprod": [[1, 2 + 10, 0], [1 + 4 + 28, 3 + 21, 12]],
        "cumprod in reverse": [[0, 10 + 5, 1], [28, 21 + 7, 12 + 4 + 1]],
        "segment_prod": [[5, 1, 2], [7, 1, 3]],
    }
