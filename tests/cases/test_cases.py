"""Runs every case of this folder eagerly, on JAX arrays, under jit, lazily and in a graph."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DeviceRef, DType, MaxjaxError
from maxjax import functional as F
from maxjax.graph import type as graph_types
from tests.support import MODES, as_list, assert_same, run_jax32

CASES = [
    json.loads(line)
    for file in sorted(Path(__file__).parent.rglob("*.jsonl"))
    for line in file.read_text().splitlines()
]
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
ERRORS = {error.__name__: error for error in (IndexError, TypeError, ValueError)}


def decode(value):
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tensor": data, "dtype": dtype, "shape": shape}:
            data = [complex(*pair) for pair in data] if dtype.startswith("complex") else data
            return np.array(data, jnp.dtype(dtype)).reshape(shape)
        case {"dtype": dtype}:
            return DType[dtype]
        case {"device": _}:
            return DeviceRef.CPU()
        case {"tuple": items}:
            return tuple(decode(items))
        case {"slice": bounds}:
            return slice(*bounds)
        case {"ellipsis": _}:
            return ...
        case {"enum": name}:
            owner, member = name.split(".")
            return getattr(graph_types, owner)[member]
    return value


def as_call(case):
    """Returns a function of the case's tensors that makes its call, and those tensors."""
    kwargs = {name: decode(value) for name, value in case.get("kwargs", {}).items()}
    leaves, tree = jax.tree.flatten((decode(case.get("args", [])), kwargs))
    slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]

    def call(*operands):
        filled = dict(zip(slots, operands, strict=True))
        args, kwargs = tree.unflatten([filled.get(i, leaf) for i, leaf in enumerate(leaves)])
        return getattr(F, case["op"])(*args, **kwargs)

    return call, [leaves[i] for i in slots]


def survives_narrowing(case, arrays):
    text = json.dumps([case.get("args"), case.get("kwargs")])
    wide = [array for array in arrays if array.dtype.name in NARROWED]
    are_small_indices = all(a.dtype == np.int64 and np.all((a > -1024) & (a < 1024)) for a in wide)
    return not any(name in text for name in NARROWED) or (
        case["op"] != "cast" and are_small_indices
    )


def modes_of(case, arrays):
    modes = {"tensor": MODES["tensor"]} if case.get("eager_only") else dict(MODES)
    if not arrays:
        modes.pop("jit64", None)
    elif survives_narrowing(case, arrays):
        modes["jax32"] = run_jax32
    return modes


def refused(call, error_class):
    """The call itself must fail, not something after it."""

    def attempt(*operands):
        with pytest.raises(error_class) as caught:
            call(*operands)
        assert isinstance(caught.value, MaxjaxError) or "positional argument" in str(caught.value)
        return []

    return attempt


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    call, arrays = as_call(case)
    for mode, run in modes_of(case, arrays).items():
        with jax.default_device(jax.devices("cpu")[0]):  # the cases name the CPU
            results = run(
                refused(call, ERRORS[case["raises"]]) if "raises" in case else call, arrays
            )
        for got, want in zip(results, as_list(decode(case.get("want", []))), strict=True):
            tolerances = {key: case[key] for key in ("rtol", "atol") if key in case}
            if mode == "jax32" and want.dtype.name in NARROWED:
                with np.errstate(over="ignore"):
                    want, tolerances = want.astype(NARROWED[want.dtype.name]), {}
            assert_same(got, want, **tolerances, where=f"in mode {mode}")
