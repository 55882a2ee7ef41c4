"""Runs many calls as one model, and makes sure that kernels compute them."""

import collections

import jax.numpy as jnp
import numpy as np

import maxjax
from maxjax import TensorType
from maxjax.driver import CPU


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def op_counts(compiled):
    return collections.Counter(node.op.name for node in compiled.model._plan.tuned.walk())


def compile_for(function, *arrays):
    return maxjax.compile(function, *(TensorType(x.dtype, x.shape, CPU()) for x in arrays))


def run_all(calls, kernel):
    """Takes pairs of a function and its arrays. Each must become one call of the kernel."""
    functions, arrays = zip(*calls, strict=True)
    types = [[TensorType(x.dtype, x.shape, CPU()) for x in own] for own in arrays]
    compiled = maxjax.compile(
        lambda *xs: [f(*x) for f, x in zip(functions, xs, strict=True)], *types
    )
    assert op_counts(compiled)[kernel] == len(calls)
    return [np.asarray(y) for y in compiled(*map(list, arrays))]


def assert_near(got, want, tolerance=1e-5):
    """Compares to a share of each row's largest result. NaN and infinity must be where they are."""
    assert got.shape == want.shape
    tolerance = (
        tolerance if got.dtype == np.float32 else tolerance + float(jnp.finfo(got.dtype).eps)
    )
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(wide(got)[~is_finite], want[~is_finite])
    largest = np.abs(np.where(is_finite, want, 0)).max(-1, keepdims=True, initial=0)
    errors = np.abs(np.where(is_finite, wide(got), 0) - np.where(is_finite, want, 0))
    assert (errors <= tolerance * largest).all(), (errors / np.maximum(largest, 1e-300)).max()
