"""How the kernels are chosen, shared between threads, and kept from bad arguments."""

import concurrent.futures
import ctypes
import functools
import re

import jax
import numpy as np
import pytest

from maxjax import MaxjaxError, Tensor
from maxjax import functional as F
from maxjax.ops._tuned.native import library
from maxjax.ops._tuned.native.calling import call_handler
from maxjax.ops._tuned.native.codes import INSTRUCTION_SETS
from tests.native.support import assert_near, compile_for, normal, wide

pytestmark = pytest.mark.bulk

X, W = normal(np.random.default_rng(0), 2, 300, 300)


def product():
    return compile_for(lambda x: x @ Tensor(W), X)


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("portable", "It runs CPU kernels for portable: product (1)."),
        ("OFF", "It runs no CPU kernel: MAXJAX_KERNELS is off."),
    ],
)
def test_the_choice_can_be_lowered(monkeypatch, choice, text):
    monkeypatch.setenv("MAXJAX_KERNELS", choice)
    compiled = product()
    assert text in compiled.explain()
    assert_near(np.asarray(compiled(X)), wide(X) @ W)


def test_each_instruction_set_of_this_machine_was_built(kernels):
    assert f"It runs CPU kernels for {kernels}:" in product().explain()
    assert library._path(INSTRUCTION_SETS[library._handlers().maxjax_widest_set()]).exists()
    assert library._handlers()._name == str(library._path("handlers").resolve())


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("MAXJAX_KERNELS", "fast")
    with pytest.raises(MaxjaxError, match=r"MAXJAX_KERNELS must be .* got 'fast'"):
        product()


@pytest.mark.parametrize(
    ("is_there", "text"), [(False, "without a C.. compiler"), (True, "not be loaded")]
)
def test_a_missing_or_broken_library_leaves_the_work_to_xla(monkeypatch, tmp_path, is_there, text):
    if is_there:
        (tmp_path / "_handlers.abi3.so").write_text("no library")
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    for name in ("_handlers", "_widest_up_to"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    compiled = product()
    assert re.search(f"It runs no CPU kernel: .*{text}", compiled.explain())
    assert_near(np.asarray(compiled(X)), wide(X) @ W)


def test_any_number_of_threads_gives_the_same_bits(kernels):
    def forward(x):
        heads = (x @ Tensor(W)).reshape([1, 300, 1, 300]) / 99
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    compiled, table = compile_for(forward, X), library._open(kernels).maxjax_kernels
    table.restype = ctypes.c_void_p
    use = functools.partial(
        library._handlers().maxjax_use, INSTRUCTION_SETS.index(kernels), ctypes.c_void_p(table())
    )
    results = []
    for cores in (1, 7, library._cores()):
        use(cores)
        results.append(np.asarray(compiled(X)))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results += pool.map(lambda _: np.asarray(compiled(X)), range(24))
    for result in results:
        np.testing.assert_array_equal(result, results[0])


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


IMAGE, PANELS, HEADS = zeros(2, 1, 1, 4), zeros(1, 4, 16), zeros(1, 3, 2, 4)
PIXEL = {"geometry": [1, 1, 1, 0] * 2, "actions": [], "by_squares": False}
AXES = {
    "key_view": [1, 3, 2, 4, 0, 1, 2, 3],
    "value_view": [1, 3, 2, 4, 0, 1, 2, 3],
    "parts": 1,
    "window": 0,
    "chunk": 9,
    "scale": np.float32(1),
    "leaks": True,
}
PAGES = zeros(1, 4, dtype="i4"), zeros(1, 1, dtype="i4"), np.int32(0), np.int32(0)
ALL, NONE = np.int32([2**31 - 1] * 2), zeros(0)
WHOLE = np.int32([2**31 - 1] * 5)


@pytest.mark.parametrize(
    ("name", "shape", "operands", "attributes"),
    [
        ("convolve", (2, 1, 1, 17), [IMAGE, WHOLE, PANELS], PIXEL),
        ("convolve", (3, 1, 1, 16), [IMAGE, WHOLE, PANELS], PIXEL),
        ("convolve", (2, 1, 1, 16), [IMAGE, WHOLE, PANELS], PIXEL | {"by_squares": True}),
        ("convolve", (2, 16), [IMAGE, WHOLE, PANELS], PIXEL),
        ("convolve", (2, 1, 1, 16), [IMAGE.astype("f2"), WHOLE, PANELS], PIXEL),
        ("convolve", (2, 1, 1, 16), [IMAGE, WHOLE, PANELS], PIXEL | {"geometry": [2, 1, 1, 0] * 2}),
        ("convolve", (2, 1, 1, 16), [IMAGE, WHOLE, PANELS], PIXEL | {"actions": [0]}),
        ("convolve", (2, 1, 1, 16), [IMAGE, WHOLE, PANELS], PIXEL | {"actions": [99]}),
        ("convolve", (2, 1, 1, 16), [IMAGE, WHOLE, PANELS, zeros(1, 15)], PIXEL | {"actions": [0]}),
        (
            "multiply_quantized",
            (1, 1, 16),
            [zeros(1, 1, 64), ALL, zeros(1, 1, 72, dtype="u4")],
            {"encoding": 0, "actions": []},
        ),
        (
            "multiply_quantized",
            (1, 1, 16),
            [zeros(1, 1, 32), ALL, zeros(1, 1, 72, dtype="u4")],
            {"encoding": 8, "actions": []},
        ),
        ("attend", HEADS.shape, [HEADS, HEADS, HEADS[:, :2], *PAGES, NONE, NONE], AXES),
        ("attend", HEADS.shape, [HEADS, HEADS, HEADS, *PAGES, zeros(1, 1, 2, 3), NONE], AXES),
        ("attend", HEADS.shape, [HEADS, HEADS, HEADS, *PAGES, NONE, zeros(1)], AXES),
        ("attend", HEADS.shape, [HEADS, HEADS, HEADS, *PAGES, NONE, NONE], AXES | {"parts": 2}),
        ("multiply_groups", (2, 16), [zeros(2, 4), ALL, PANELS[None]], {"encoding": -1}),
        (
            "attend",
            HEADS.shape,
            [HEADS, HEADS, HEADS, *PAGES, NONE, NONE],
            AXES | {"value_view": [1, 3, 2, 4, 0, 1, 2, 7]},
        ),
        (
            "normalize",
            (1, 2, 4),
            [zeros(1, 2, 4), ALL, zeros(3), zeros(0)],
            {"epsilon": np.float32(1)},
        ),
        ("max_pool", (2, 1, 1, 5), [IMAGE, WHOLE], {"geometry": PIXEL["geometry"]}),
    ],
)
def test_a_handler_refuses_what_would_take_it_out_of_bounds(name, shape, operands, attributes):
    call = functools.partial(call_handler, name, library.choose_kernels()[0], shape, **attributes)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="maxjax's kernel: "):
        jax.jit(call)(*jax.device_put(operands, jax.devices("cpu")[0])).block_until_ready()


@pytest.mark.parametrize(
    ("page", "part", "want"), [(0, 0, 5), (1, 0, np.nan), (-1, 0, np.nan), (0, 1, np.nan)]
)
def test_lengths_and_pages_out_of_range_read_nothing_outside(page, part, want):
    spans, table, part = np.int32([[7, 99, *ALL]]), np.int32([[page]]), np.int32(part)
    call = functools.partial(
        call_handler, "attend", library.choose_kernels()[0], HEADS.shape, **AXES
    )
    operands = [HEADS, HEADS, HEADS + 5, spans, table, part, -part, NONE, NONE]
    got = jax.jit(call)(*jax.device_put(operands, jax.devices("cpu")[0]))
    np.testing.assert_array_equal(got, HEADS + want)
