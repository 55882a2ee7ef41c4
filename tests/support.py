"""Runs one call in every mode, and compares the results with expected values."""

import contextlib
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import Graph, InferenceSession, MaxjaxError, Tensor, TensorType
from maxjax import functional as F
from maxjax.tensor import defaults

NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def torch_tensor(values):
    import torch

    return torch.tensor(values)


def needing_torch(*values):
    """Returns a row for `parametrize` that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.torch)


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


# These use `device_put`, since `jnp.asarray` compiles a program for each shape and dtype.
def run_jax32(call, arrays):
    return _all_of(jax.Array, call(*map(jax.device_put, arrays)))


def run_jit32(call, arrays):
    with jax.enable_x64(False):
        return _all_of(jax.Array, jax.jit(call)(*map(jax.device_put, arrays)))


def run_jit64(call, arrays):
    with jax.enable_x64(True):
        return _all_of(jax.Array, jax.jit(call)(*map(jax.device_put, arrays)))


def run_lazy(call, arrays):
    with F.lazy():
        result = call(*map(Tensor, arrays))
    return _all_of(Tensor, result)


def run_graph(call, arrays):
    model = compile_graph(call, *(tensor_type(a.dtype, a.shape) for a in arrays))
    return [buffer.to_numpy() for buffer in model(*arrays)]


MODES = {
    "tensor": run_tensor,
    "jit32": run_jit32,
    "jit64": run_jit64,
    "lazy": run_lazy,
    "graph": run_graph,
}
COMPILED_MODES = ("jit32", "jit64", "graph")
_NARROW_MODES = ("jit32", "jax32")
_RUNNERS = {**MODES, "jax32": run_jax32}


def survives_narrowing(array):
    """Whether an operand means the same with 64-bit types off, as small indices do."""
    if array.dtype == np.int64:
        return bool(np.all((array > -1024) & (array < 1024)))
    return array.dtype.name not in NARROWED


def _modes_for(arrays, modes):
    can_narrow = all(map(survives_narrowing, arrays))
    return [mode for mode in modes if can_narrow or mode not in _NARROW_MODES]


def _default_tolerances(dtype):
    if dtype in (np.float64, np.complex128):
        return 1e-12, 1e-14  # far below float32's rounding
    return (2e-2, 2e-2) if dtype.itemsize <= 2 else (1e-5, 1e-6)


def assert_same(got, want, rtol=None, atol=None, where=""):
    """Compares shape, dtype and values: integers exactly, and floats to their precision."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), where
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        np.testing.assert_array_equal(got, want, err_msg=where)
        return
    relative, absolute = _default_tolerances(want.dtype)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        got.astype(wide),
        want.astype(wide),
        rtol=relative if rtol is None else rtol,
        atol=absolute if atol is None else atol,
        err_msg=where,
    )


class Case:
    """A call, its operands, and the NumPy array or list of arrays that it must give."""

    def __init__(self, call, arrays, want, modes=tuple(MODES), name=None, **tolerances):
        self.call, self.want, self.tolerances = call, as_list(want), tolerances
        self.arrays = [np.asarray(array) for array in arrays]
        self.modes = _modes_for(self.arrays, modes)
        self.name = name or ", ".join(f"{a.dtype}{list(a.shape)}" for a in self.arrays)

    def __call__(self, *operands):
        try:
            results = as_list(self.call(*operands))
        except BaseException as error:
            error.add_note(f"in the case {self.name}")
            raise
        assert len(results) == len(self.want), self.name
        return results

    def check(self, results, mode):
        for got, want in zip(results, map(np.asarray, self.want), strict=True):
            tolerances = self.tolerances
            if mode in _NARROW_MODES and want.dtype.name in NARROWED:
                with np.errstate(over="ignore"):
                    want, tolerances = want.astype(NARROWED[want.dtype.name]), {}
            assert_same(got, want, **tolerances, where=f"{self.name} in mode {mode}")


def _check_as_one_call(cases, mode):
    def call(*operands):
        rest = iter(operands)
        return [y for case in cases for y in case(*itertools.islice(rest, len(case.arrays)))]

    results = iter(_RUNNERS[mode](call, [array for case in cases for array in case.arrays]))
    for case in cases:
        case.check(itertools.islice(results, len(case.want)), mode)


def assert_all_match(cases):
    """Checks cases in each of their modes. A mode that compiles makes one program of them all."""
    assert cases
    for mode in _RUNNERS:
        chosen = [case for case in cases if mode in case.modes]
        if chosen and mode in COMPILED_MODES:
            _check_as_one_call(chosen, mode)
        else:
            for case in chosen:
                _check_as_one_call([case], mode)


def assert_matches(call, arrays, want, modes=tuple(MODES), **tolerances):
    """Checks `call(*operands)` against the NumPy `want`, or a list of them, in each mode."""
    case = Case(call, arrays, want, modes, **tolerances)
    assert case.modes and set(case.modes) <= set(_RUNNERS)
    assert_all_match([case])


def assert_refuses(call, arrays, error_class, match, modes=tuple(MODES)):
    """Checks for the same error in each mode. Leave out the jit ones if it depends on values."""
    arrays = [np.asarray(array) for array in arrays]
    for mode in _modes_for(arrays, modes):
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
