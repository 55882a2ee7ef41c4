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
from tests.support import (
    COMPILED_MODES,
    MODES,
    NARROWED,
    Case,
    assert_all_match,
    run_jax32,
    survives_narrowing,
)

pytestmark = pytest.mark.bulk

FOLDER = Path(__file__).parent
FILES = {
    f"{file.parent.name}/{file.stem}": list(map(json.loads, file.read_text().splitlines()))
    for file in sorted(FOLDER.rglob("*.jsonl"))
}
BATCH_SIZE = 48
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


def can_narrow(case, arrays):
    text = json.dumps([case.get("args"), case.get("kwargs")])
    return not any(name in text for name in NARROWED) or (
        case["op"] != "cast" and all(map(survives_narrowing, arrays))
    )


def modes_of(case, arrays):
    modes = ["tensor", "jax32"] if case.get("eager_only") else [*MODES, "jax32"]
    if not arrays:
        return [mode for mode in modes if mode in ("tensor", "lazy", "graph")]
    return [mode for mode in modes if can_narrow(case, arrays) or mode not in ("jit32", "jax32")]


def as_case(case, is_wanted):
    call, arrays = as_call(case)
    modes = filter(is_wanted, modes_of(case, arrays))
    tolerances = {key: case[key] for key in ("rtol", "atol") if key in case}
    return Case(call, arrays, decode(case["want"]), list(modes), case["id"], **tolerances)


def samples_and_others(batch):
    """An eager call is a program of its own, so the cases that run eagerly are split in two."""
    samples, others, ops = [], [], set()
    for case in batch:
        (others if case["op"] in ops and not case.get("eager_only") else samples).append(case)
        ops.add(case["op"])
    return samples, others


def batches_of(name):
    chosen = [case for case in FILES[name] if "raises" not in case]
    return [chosen[start : start + BATCH_SIZE] for start in range(0, len(chosen), BATCH_SIZE)]


def batches():
    for name in FILES:
        for i, batch in enumerate(batches_of(name)):
            yield pytest.param(batch, id=f"{name}-{i * BATCH_SIZE}")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):  # the cases name the CPU
        yield


@pytest.mark.parametrize("name", FILES)
def test_one_case_of_each_op(name):
    firsts = {case["op"]: case for case in reversed(FILES[name]) if "raises" not in case}
    assert_all_match([as_case(case, {"tensor", "graph"}.__contains__) for case in firsts.values()])


@pytest.mark.exhaustive
@pytest.mark.parametrize("batch", list(batches()))
def test_results(batch):
    samples, others = samples_and_others(batch)
    assert_all_match(
        [as_case(case, lambda mode: True) for case in samples]
        + [as_case(case, lambda mode: mode in COMPILED_MODES) for case in others]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FILES)
def test_the_other_results_eagerly(name):
    others = [case for batch in batches_of(name) for case in samples_and_others(batch)[1]]
    assert_all_match([as_case(case, lambda mode: mode not in COMPILED_MODES) for case in others])


class Refused(Exception):
    """Ends a run once the call has failed as it should, before anything is compiled."""


def refused(call, error_class):
    """The call itself must fail, not something after it."""

    def attempt(*operands):
        with pytest.raises(error_class) as caught:
            call(*operands)
        assert isinstance(caught.value, MaxjaxError) or "positional argument" in str(caught.value)
        raise Refused

    return attempt


@pytest.mark.parametrize(
    "case",
    [case for cases in FILES.values() for case in cases if "raises" in case],
    ids=lambda case: case["id"],
)
def test_refusal(case):
    call, arrays = as_call(case)
    for mode in modes_of(case, arrays):
        with pytest.raises(Refused):
            {**MODES, "jax32": run_jax32}[mode](refused(call, ERRORS[case["raises"]]), arrays)
