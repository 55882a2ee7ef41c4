"""The cost of a warm eager `F.custom` on a small array, against a cached `jax.jit` call.

Run: python benchmarks/custom_call.py
"""

import statistics
import timeit

import jax
import jax.numpy as jnp

from maxjax import Tensor, custom
from maxjax import functional as F

LIMIT = 3.0


@custom.register("scale", block=(1024,))
def scale(x_ref, out_ref, *, factor):
    out_ref[...] = x_ref[...] * factor


def ratio(call, peer, rounds=101, calls=50):
    """Alternates the two, so that a busy machine slows both alike."""
    call(), peer()
    return statistics.median(
        timeit.timeit(call, number=calls) / timeit.timeit(peer, number=calls) for _ in range(rounds)
    )


def main():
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
        times = ratio(call, lambda: doubled(array))
        print(f"F.custom {label}: {times:.1f}x jax.jit (limit {LIMIT:.0f}x)")


if __name__ == "__main__":
    main()
