import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxjax.errors import DTypeError, ShapeError
from maxjax.ops import attention
from maxjax.ops._tuned import cudnn
from tests.support import assert_matches, assert_named_dims, assert_refuses, assert_same

pytestmark = pytest.mark.bulk

attend = attention.scaled_dot_product_attention
rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def operands(length=3, key_length=5, key_heads=2, value_dim=8, dtype=np.float32):
    shapes = [(length, 4, 8), (key_length, key_heads, 8), (key_length, key_heads, value_dim)]
    return [normal(2, *shape, dtype=dtype) for shape in shapes]


def with_torch(query, key, value, mask=None, **options):
    import torch

    heads_first = [x.transpose(1, 2) for x in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, attn_mask=mask, enable_gqa=True, **options
    ).transpose(1, 2)


def as_torch(x):
    import torch

    return torch.tensor(x if x.dtype == bool else x.astype(np.float64))


def expected(*arrays, **options):
    return with_torch(*map(as_torch, arrays), **options).numpy().astype(arrays[0].dtype)


def masked(query, key, value, mask, **options):
    return attend(query, key, value, mask=mask, **options)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"key_heads": 4}, {"is_causal": True}),
        ({"length": 6, "key_heads": 1}, {"is_causal": True, "scale": 0.7}),
        ({"value_dim": 3}, {"is_causal": True}),
        ({"dtype": jnp.bfloat16}, {}),
        ({"dtype": np.float16}, {"is_causal": True}),
    ],
)
def test_matches_pytorch(sizes, options):
    arrays = operands(**sizes)
    call = functools.partial(attend, **options)
    assert_matches(call, arrays, expected(*arrays, **options), modes=["tensor"])


@pytest.mark.torch
@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 1, 5), (4, 3, 5)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_broadcast(shape, additive):
    mask = normal(*shape) if additive else rng.random(shape) < 0.6
    arrays = [*operands(), mask]
    modes = {"modes": ["tensor"]} if len(shape) > 2 or additive else {}
    assert_matches(masked, arrays, expected(*arrays), **modes)


@pytest.mark.torch
def test_float64_keeps_its_precision():
    arrays = [*operands(dtype=np.float64), normal(3, 5, dtype=np.float64)]
    assert_matches(masked, arrays, expected(*arrays), modes=["tensor"], rtol=1e-12, atol=1e-13)


def test_bfloat16_sums_in_float32():
    zeros, ones = np.zeros((1, 3000, 1, 8), jnp.bfloat16), np.ones((1, 3000, 1, 8), jnp.bfloat16)
    assert_matches(attend, [zeros[:, :1], zeros, ones], ones[:, :1], ["tensor"], rtol=0, atol=0)


def test_the_lowest_bias_does_not_reveal_later_keys():
    zeros, value = np.zeros((1, 2, 1, 1), "f4"), np.array([2, 4], "f4").reshape(1, 2, 1, 1)
    mask = np.full(2, np.finfo(np.float32).min)
    got = masked(zeros, zeros, value, mask, is_causal=True)
    assert np.ravel(got).tolist() == [2, 3]


@pytest.mark.torch
@pytest.mark.parametrize(("additive", "value_dim"), [(False, 8), (True, 8), (True, 3)])
def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients(additive, value_dim):
    import torch

    arrays = operands(value_dim=value_dim)
    keep = np.array([[0, 1, 1, 0, 1], [1, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
    mask = np.where(keep, 0, -np.inf).astype(np.float32) if additive else keep
    leaves = [as_torch(x).requires_grad_() for x in arrays]
    want = with_torch(*leaves, torch.tensor(keep & np.tri(3, 5, dtype=bool)))
    want.square().sum().backward()

    def loss(arrays):
        result = masked(*arrays, mask, is_causal=True)
        return jnp.square(result).sum(), result

    gradients, got = jax.jit(jax.grad(loss, has_aux=True))(arrays)
    assert not np.any(got[:, [0, 2]])
    for x, y in zip([got, *gradients], [want, *(leaf.grad for leaf in leaves)], strict=True):
        assert_same(x, y.detach().float().numpy(), atol=1e-5)


@pytest.mark.parametrize(("length", "key_length"), [(0, 5), (3, 0)])
def test_empty_lengths(length, key_length):
    want = np.zeros((2, length, 4, 8), np.float32)
    assert_matches(attend, operands(length, key_length), want, modes=["tensor"])


@pytest.mark.torch
def test_named_dims():
    assert_named_dims(
        masked,
        [["b", "t", "h", "d"], ["b", "s", "g", "d"], ["b", "s", "g", "d"], ["t", "s"]],
        [["b", "t", "h", "d"]],
        expected,
        sizes=[
            {"b": 2, "t": 3, "s": 5, "h": 4, "g": 2, "d": 8},
            {"b": 1, "t": 1, "s": 2, "h": 1, "g": 1, "d": 3},
        ],
    )


@pytest.mark.torch
def test_exports_with_symbolic_sizes():
    query, key = (
        jax.ShapeDtypeStruct(shape, np.float32)
        for sizes in [jax.export.symbolic_shape("b, t, s, d")]
        for shape in [(sizes[0], sizes[1], 4, sizes[3]), (sizes[0], sizes[2], 2, sizes[3])]
    )
    call = jax.jit(functools.partial(attend, is_causal=True))
    exported = jax.export.export(call, platforms=("cpu", "cuda"))(query, key, key)
    arrays = operands()
    assert_same(exported.call(*arrays), expected(*arrays, is_causal=True))
    assert "HIGHEST" in exported.mlir_module()


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({0: normal(3, 4, 8)}, ShapeError, r"query must be \[batch, length, heads, dim\]"),
        ({1: normal(2, 5, 2, 7)}, ShapeError, "key must have the batch and dim"),
        ({2: normal(2, 4, 2, 8)}, ShapeError, "value must have the batch, length and heads"),
        ({0: normal(2, 3, 5, 8)}, ShapeError, "5 heads, not a multiple of key's 2"),
        ({3: np.ones((2, 5), bool)}, ShapeError, r"mask must broadcast to .*\[2, 4, 3, 5\]"),
        ({3: np.ones((3, 5), np.int32)}, DTypeError, "mask must be bool"),
    ],
)
def test_refusals(changes, error, match):
    arrays = dict(enumerate([*operands(), np.ones((3, 5), bool)])) | changes
    assert_refuses(masked, arrays.values(), error, match)


@pytest.mark.torch
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without cuDNN")
def test_a_gpu_without_cudnn_falls_back(monkeypatch):
    monkeypatch.setattr(cudnn, "accelerator_count", lambda: 1)
    monkeypatch.setattr(cudnn, "accelerator_architecture_name", lambda: "sm_90")
    arrays = [*operands(4, 6, dtype=jnp.bfloat16), rng.random(6) < 2]
    assert_same(masked(*arrays), expected(*arrays[:3]))
