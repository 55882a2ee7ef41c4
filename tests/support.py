"""Runs one call in every mode, and compares the results with expected values."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Graph, InferenceSession, MaxjaxError, Tensor, TensorType
from maxjax import functional as F
from maxjax.tensor import defaults


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def tensor_type(dtype, shape):
    """Returns a type on the default device."""
    return TensorType(dtype, shape, defaults()[1])


def compile_graph(call, *types, **session_options):
    return InferenceSession(**session_options).load(Graph("test", call, types))


def _all_of(kind, result):
    results = as_list(result)
    assert all(isinstance(r, kind) for r in results), f"not all {kind.__name__}: {results}"
    return [np.asarray(r) for r in results]


def run_tensor(call, arrays):
    return _all_of(Tensor, call(*map(Tensor, arrays)))


def run_jax32(call, arrays):
    return _all_of(jax.Array, call(*map(jnp.asarray, arrays)))


def run_jit64(call, arrays):
    with jax.enable_x64(True):
        return _all_of(jax.Array, jax.jit(call)(*map(jnp.asarray, arrays)))


def run_lazy(call, arrays):
    with F.lazy():
        result = call(*map(Tensor, arrays))
    return _all_of(Tensor, result)


def run_graph(call, arrays):
    model = compile_graph(call, *(tensor_type(a.dtype, a.shape) for a in arrays))
    return [buffer.to_numpy() for buffer in model(*arrays)]


MODES = {"tensor": run_tensor, "jit64": run_jit64, "lazy": run_lazy, "graph": run_graph}


def assert_same(got, want, rtol=None, atol=None, where=""):
    """Compares shape, dtype and values: integers exactly, and floats to their precision."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), where
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        np.testing.assert_array_equal(got, want, err_msg=where)
        return
    relative, absolute = (2e-2, 2e-2) if want.dtype.itemsize <= 2 else (1e-5, 1e-6)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        got.astype(wide),
        want.astype(wide),
        rtol=relative if rtol is None else rtol,
        atol=absolute if atol is None else atol,
        err_msg=where,
    )


def assert_matches(call, arrays, want, modes=tuple(MODES), **tolerances):
    """Checks `call(*operands)` against the NumPy `want`, or a list of them, in each mode."""
    arrays = [np.asarray(array) for array in arrays]
    for mode in modes:
        for got, wanted in zip(MODES[mode](call, arrays), as_list(want), strict=True):
            assert_same(got, wanted, **tolerances, where=f"in mode {mode}")


def assert_refuses(call, arrays, error_class, match, modes=tuple(MODES)):
    """Checks for the same error in each mode. Leave out "jit64" if it depends on values."""
    arrays = [np.asarray(array) for array in arrays]
    for mode in modes:
        with pytest.raises(error_class, match=match) as caught:
            MODES[mode](call, arrays)
        assert isinstance(caught.value, MaxjaxError), f"in mode {mode}"


def assert_named_dims(call, shapes, want_shapes, reference, sizes, dtypes=None, **tolerances):
    """Builds one graph over named dims, and checks its shapes and its results at each size.

    `shapes` and `want_shapes` hold one shape for each input and output. Inputs are float32
    unless `dtypes` says otherwise: normal floats, or integers from 0 to 2.
    """
    dtypes = dtypes if isinstance(dtypes, list | tuple) else [dtypes or np.float32] * len(shapes)
    graph = Graph("test", call, list(map(tensor_type, dtypes, shapes)))
    assert [list(t.shape) for t in graph.output_types] == [list(s) for s in want_shapes]
    model = InferenceSession().load(graph)
    rng = np.random.default_rng(0)
    for named in sizes:
        arrays = []
        for dtype, shape in zip(dtypes, shapes, strict=True):
            size = [named.get(dim, dim) for dim in shape]
            is_float = jnp.issubdtype(dtype, jnp.inexact)
            values = rng.normal(size=size) if is_float else rng.integers(0, 3, size)
            arrays.append(np.asarray(values).astype(dtype))
        for got, want in zip(model(*arrays), as_list(reference(*arrays)), strict=True):
            assert_same(got, want, **tolerances, where=f"at {named}")


@contextlib.contextmanager
def counting_compiles():
    """Yields a list that gains an entry for each program that JAX lowers."""
    compiles = []
    handler = logging.Handler()
    handler.emit = lambda record: compiles.extend(
        [record.getMessage()] * record.getMessage().startswith("Compiling ")
    )
    logger = logging.getLogger("jax")
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield compiles
    finally:
        logger.removeHandler(handler)
