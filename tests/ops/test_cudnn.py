"""16-bit attention under each transform: run through cuDNN on a GPU, and else lowered for it.

Without a GPU the values still pass through the same rules, with XLA in cuDNN's place.
`make test-gpu-compile` lowers through JAX's binding of cuDNN, and `make test` through a stand-in.
"""

import functools
import itertools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from maxjax import functional as F
from maxjax.ops._tuned import cudnn
from tests.attention import by_numpy, wide
from tests.support import assert_same

ON_GPU = jax.default_backend() == "gpu"
HAS_CUDNN = ON_GPU or "MAXJAX_TEST_CUDNN" in os.environ
FORWARD, BOTH, NEITHER = ["forward"], ["backward", "forward"], []
rng = np.random.default_rng(0)
_ORIGINAL = jax.nn.dot_product_attention


def _stand_in(*arrays, implementation, **options):
    """JAX's other implementation, under a name that a lowered program keeps."""
    with jax.named_scope("__cudnn$fmha"):
        return _ORIGINAL(*arrays, **options)


@pytest.fixture(autouse=True, scope="module")
def _an_h100():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_CUDNN:
            patch.setattr(jax.nn, "dot_product_attention", _stand_in)
        if not ON_GPU:
            patch.setattr(cudnn, "accelerator_count", lambda: 1)
            patch.setattr(cudnn, "accelerator_architecture_name", lambda: "sm_90")
        yield
    jax.clear_caches()


def normal(*shape, dtype=jnp.bfloat16):
    return (rng.normal(size=shape) / 2).astype(dtype)


def operands(*stack, length=6, key_length=10, dim=16, dtype=jnp.bfloat16):
    shapes = [(length, 4), (key_length, 2), (key_length, 2)]
    return [normal(*stack, 2, *shape, dim, dtype=dtype) for shape in shapes]


def attend(query, key, value, mask=None, **options):
    return F.scaled_dot_product_attention(query, key, value, mask=mask, **options)


def total(*arrays, **options):
    return jnp.square(attend(*arrays, **options).astype("float32")).sum() / 2


gradients = jax.grad(total, (0, 1, 2))


def slopes(arrays, directions):
    """Returns the derivative of each result of `by_numpy` in a direction."""
    pairs = list(zip(wide(arrays), wide(directions), strict=True))
    above, below = (by_numpy(*(x + step * d for x, d in pairs)) for step in (1e-5, -1e-5))
    return [(a - b) / 2e-5 for a, b in zip(above, below, strict=True)]


def mapped(arrays, axes):
    """Returns the results of `by_numpy`, each stacked as `vmap` would."""
    items = [
        [x if axis is None else x.take(i, axis) for x, axis in zip(arrays, axes, strict=True)]
        for i in range(3)
    ]
    return list(map(np.stack, zip(*itertools.starmap(by_numpy, items), strict=True)))


def cudnn_calls(function, arrays):
    lowered = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))
    names = re.findall(r"[\w(]*__cudnn\$fmha\w*", lowered.as_text(debug_info=not HAS_CUDNN))
    return sorted({"backward" if re.search("Backward|transpose", x) else "forward" for x in names})


def check(function, arrays, want, calls, run=True):
    assert cudnn_calls(function, arrays) == calls
    if run or ON_GPU:
        results = jax.tree.leaves(jax.jit(function)(*arrays))
        for got, wanted in zip(results, want, strict=True):
            # Gradients are small, so the tolerance follows their size.
            size = np.clip(np.abs(wanted).max(), 1e-3, 1)
            assert_same(got, wanted.astype(got.dtype), rtol=2e-2, atol=2e-2 * size)


def result_and_gradients(*arrays, **options):
    return attend(*arrays, **options), gradients(*arrays, **options)


_KEEP = rng.random((2, 1, 6, 10)) < 0.6
_KEEP[0, 0, 2] = False
_MASKS = {
    "none": [],
    "padding": [np.arange(10) < np.array([7, 10]).reshape(2, 1, 1, 1)],
    "with_an_empty_row": [_KEEP],
    "finer_than_16_bits": [np.where(_KEEP, 1000 + normal(4, 6, 10, dtype="f4"), -np.inf)],
}


@pytest.mark.parametrize(
    ("mask", "dtype", "is_causal"),
    list(itertools.product(_MASKS, ["bfloat16", "float16"], [False, True]))
    if ON_GPU
    else [("with_an_empty_row", "bfloat16", False), ("finer_than_16_bits", "float16", True)],
)
def test_cudnn_gives_the_result_and_the_gradients(mask, dtype, is_causal):
    arrays = [*operands(dtype=dtype), *_MASKS[mask]]
    call = functools.partial(result_and_gradients, is_causal=is_causal)
    check(call, arrays, by_numpy(*arrays, is_causal=is_causal)[:4], BOTH)


@pytest.mark.parametrize(
    ("mask", "length", "key_length", "is_causal"),
    [
        *((mask, 6, 10, True) for mask in _MASKS),
        ("finer_than_16_bits", 5, 9, False),
        *(pytest.param("none", n, 5, True, marks=pytest.mark.exhaustive) for n in (5, 8)),
    ],
)
def test_what_cudnn_is_handed_means_the_same(mask, length, key_length, is_causal, monkeypatch):
    """JAX's other implementation takes the same arguments. A key that no query sees is NaN."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", _stand_in)
    masks = [x[..., :length, :key_length] for x in _MASKS[mask]]
    arrays = [*operands(length=length, key_length=key_length), *masks]
    want = by_numpy(*arrays, is_causal=is_causal)[0]
    if is_causal:
        arrays[1][:, length:] = np.nan
    got = jax.jit(cudnn.Attention(None, is_causal, 0.25).with_even_lengths)(*arrays)
    assert np.isfinite(got).all()
    assert_same(np.where(want == 0, 0, got).astype(got.dtype), want.astype(got.dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "axes",
    [axes for axes in itertools.product([0, None], repeat=4) if 0 in axes and ON_GPU]
    or [(0, None, None, None), (None, None, None, 0)],
    ids=str,
)
def test_vmap_of_any_operands(axes):
    stacks = [*operands(3), rng.random((3, 2, 1, 1, 10)) < 0.7]
    arrays = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
    check(jax.vmap(result_and_gradients, axes), arrays, mapped(arrays, axes)[:4], BOTH)


def test_grad_of_vmap_along_an_inner_axis():
    query, key, value = operands(3)
    arrays, axes = [query[0], np.moveaxis(key, 0, 2), value, _KEEP[1, 0]], (None, 2, 0, None)
    _, d_query, d_key, d_value, _ = mapped(arrays, axes)
    call = jax.grad(lambda *xs: jax.vmap(total, axes)(*xs).sum(), (0, 1, 2))
    check(call, arrays, [d_query.sum(0), np.moveaxis(d_key, 0, 2), d_value], BOTH)


def test_vmap_of_nothing():
    arrays = operands(0)
    assert cudnn_calls(jax.vmap(attend), arrays) == NEITHER
    assert jax.eval_shape(jax.vmap(attend), *arrays).shape == (0, 2, 6, 4, 16)


def test_forward_mode():
    arrays, directions = operands(), operands()
    want = [by_numpy(*arrays)[0], slopes(arrays, directions)[0]]
    check(lambda *xs: jax.jvp(attend, xs, tuple(directions)), arrays, want, FORWARD)


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["jvp_of_grad", "grad_of_grad", "grad_of_jvp"])
def test_second_derivatives(order):
    arrays, directions = operands(), tuple(operands())

    def along(*xs):
        pairs = zip(gradients(*xs), directions, strict=True)
        return sum((g.astype("float32") * d).sum() for g, d in pairs)

    call = {
        "jvp_of_grad": lambda *xs: jax.jvp(gradients, xs, directions)[1],
        "grad_of_grad": jax.grad(along, (0, 1, 2)),
        "grad_of_jvp": jax.grad(lambda *xs: jax.jvp(total, xs, directions)[1], (0, 1, 2)),
    }[order]
    calls = FORWARD if order == "jvp_of_grad" else BOTH
    check(call, arrays, slopes(arrays, directions)[1:4], calls)


def test_the_gradient_of_a_float_mask():
    arrays = [*operands(), normal(4, 6, 10, dtype="f4")]
    _, d_query, _, _, d_scores = by_numpy(*arrays)
    check(jax.grad(total, (0, 3)), arrays, [d_query, d_scores.sum(0)], NEITHER)


def test_the_gradient_of_one_operand_through_checkpoint_and_scan():
    arrays = operands(3)

    def summed(*stacks):
        return jax.lax.map(lambda xs: jax.checkpoint(total)(*xs), stacks).sum()

    check(jax.grad(summed, 1), arrays, [mapped(arrays, [0, 0, 0])[2]], BOTH)


def mesh_of(axis_type):
    size = min(jax.device_count(), 2)
    return jax.make_mesh((size,), ("d",), axis_types=(axis_type,))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_operands_that_vary_differently(check_vma):
    arrays = [*operands(length=12), _MASKS["padding"][0]]
    specs = {"in_specs": (P(None, "d"), P(), P(), P()), "out_specs": P(None, "d")}
    spread = jax.shard_map(attend, mesh=mesh_of(AxisType.Auto), check_vma=check_vma, **specs)
    call = jax.grad(lambda *xs: jnp.square(spread(*xs).astype("float32")).sum() / 2, (0, 1, 2))
    check(call, arrays, by_numpy(*arrays)[1:4], BOTH, run=check_vma)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_operands_that_jit_partitions_go_to_xla(axis_type):
    arrays, mesh = operands(), mesh_of(axis_type)
    calls = FORWARD if mesh.size == 1 and axis_type == AxisType.Auto else NEITHER
    with jax.set_mesh(mesh):
        split_up = jax.device_put(arrays, NamedSharding(mesh, P("d")))
        check(attend, split_up, by_numpy(*arrays)[:1], calls, run=False)


@pytest.mark.parametrize(
    ("sizes", "calls"),
    [
        *[({"dim": 12}, NEITHER)] * HAS_CUDNN,  # it is the binding that refuses this size
        ({"dim": 136}, NEITHER if HAS_CUDNN and not ON_GPU else FORWARD),  # and this, with no H100
        ({"length": 1}, BOTH),
        ({"length": 8, "key_length": 3}, BOTH),
        ({"key_length": 1}, NEITHER),
        ({"dtype": np.float32}, NEITHER),
    ],
    ids=str,
)
def test_cudnn_gets_only_the_sizes_that_it_takes(sizes, calls):
    arrays = operands(**sizes)
    check(result_and_gradients, arrays, by_numpy(*arrays)[:4], calls, run=False)


def test_odd_lengths_with_a_mask():
    arrays = [*operands(length=5, key_length=9), _KEEP[..., :5, :9]]
    check(result_and_gradients, arrays, by_numpy(*arrays)[:4], BOTH, run=False)


@pytest.mark.parametrize(("heads", "calls"), [(1, FORWARD), (4, NEITHER)])
def test_a_mask_that_would_make_a_large_bias_goes_to_xla(heads, calls):
    x = jax.ShapeDtypeStruct((2, 4096, 4, 8), jnp.bfloat16)
    assert cudnn_calls(attend, [x, x, x, np.ones((2, heads, 1, 4096), bool)]) == calls


@pytest.mark.parametrize(("error", "length"), [(RuntimeError, 2), (SystemError, 4)])
def test_a_missing_cudnn_leaves_the_work_to_xla(error, length, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", mock.Mock(side_effect=error))
    arrays = operands(length=length)
    check(attend, arrays, by_numpy(*arrays)[:1], NEITHER)


def test_a_batch_that_is_too_long_for_a_grid_goes_to_xla():
    x = jax.ShapeDtypeStruct((2**8, 2**8, 2, 1, 8), jnp.bfloat16)
    assert cudnn_calls(jax.vmap(attend), [x, x, x]) == NEITHER


def test_an_export_holds_no_cudnn():
    exported = jax.export.export(jax.jit(attend), platforms=("cpu", "cuda"))(*operands())
    assert "__cudnn" not in exported.mlir_module()
