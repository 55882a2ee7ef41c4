"""A warm eager `F.custom` on a small array, against a cached `jax.jit` call."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.harness import Comparison
from benchmarks.overhead import per_call
from maxjax import Tensor, custom
from maxjax import functional as F


@custom.register("scale", block=(1024,))
def scale(x_ref, out_ref, *, factor):
    out_ref[...] = x_ref[...] * factor


def run() -> Iterator[Comparison]:
    array = jnp.ones(1024)
    x = Tensor(array)
    device, out_types, parameters = x.device, [x.type], {"factor": 2}
    doubled = jax.jit(lambda x: x * 2)
    calls = {
        "on a Tensor": lambda: F.custom("scale", device, [x], out_types, parameters),
        "on a jax.Array": lambda: F.custom("scale", device, [array], out_types, parameters),
        "with x.device and x.type": lambda: F.custom("scale", x.device, [x], [x.type], parameters),
    }
    for label, call in calls.items():
        yield per_call(f"F.custom {label}", {"maxjax": call, "jax.jit": lambda: doubled(array)}, 3)
