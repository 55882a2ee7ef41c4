import jax.numpy as jnp
import numpy as np
import pytest

from maxjax import DeviceRef, DType, MaxjaxError, Tensor, nn
from maxjax import functional as F
from maxjax.tensor import default_dtype
from tests.support import assert_matches, assert_same, tensor_type

pytestmark = pytest.mark.bulk

BFLOAT16 = np.dtype(jnp.bfloat16)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_like_torch(make, reference, shape):
    """Loads the torch layer's weights, and compares eagerly and with a named batch."""
    import torch

    with F.lazy():
        layer = make()
    state = {name: normal(*x.shape) + len(name) for name, x in reference.state_dict().items()}
    reference.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    layer.load_state_dict(state)
    x = normal(*shape)
    want = reference(torch.tensor(x)).detach().numpy()
    assert_same(layer(jnp.asarray(x)), want, atol=1e-4)
    assert_same(layer(x), want, atol=1e-4)
    assert_same(layer.compile(tensor_type(x.dtype, ["n", *shape[1:]]))(x), want, atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda: nn.Linear(6, 2), lambda theirs: theirs.Linear(6, 2)),
        (lambda: nn.Linear(6, 2, bias=False), lambda theirs: theirs.Linear(6, 2, bias=False)),
        (lambda: nn.LayerNorm(6, 0.1), lambda theirs: theirs.LayerNorm(6, 0.1)),
        (lambda: nn.LayerNorm(6, use_bias=False), lambda theirs: theirs.LayerNorm(6, bias=False)),
        (
            lambda: nn.LayerNorm(6, keep_dtype=False, elementwise_affine=False),
            lambda theirs: theirs.LayerNorm(6, elementwise_affine=False),
        ),
        (lambda: nn.RMSNorm(6, 0.1), lambda theirs: theirs.RMSNorm(6, 0.1)),
        (lambda: nn.GroupNorm(2, 4, 0.1), lambda theirs: theirs.GroupNorm(2, 4, 0.1)),
        (
            lambda: nn.GroupNorm(4, 4, affine=False),
            lambda theirs: theirs.GroupNorm(4, 4, affine=False),
        ),
        (
            lambda: nn.Conv2d((3, 2), 4, 6, None, 2, (2, 1), (1, 2), 2, None, True, True),
            lambda theirs: theirs.Conv2d(4, 6, (3, 2), 2, (2, 1), (1, 2), 2),
        ),
    ],
)
def test_layers_match_torch(make, reference):
    import torch

    assert_like_torch(make, reference(torch.nn), (2, 4, 5, 6))


@pytest.mark.torch
def test_conv2d_is_channels_last_and_pads_each_side():
    import torch

    with F.lazy():
        conv, x = nn.Conv2d(2, 3, 4, padding=(0, 1, 2, 3)), normal(1, 4, 5, 3)
    conv.load_state_dict({"weight": normal(2, 2, 3, 4)})
    padded = torch.nn.functional.pad(torch.tensor(x).permute(0, 3, 1, 2), (2, 3, 0, 1))
    want = torch.conv2d(padded, torch.tensor(conv.weight.to_numpy()).permute(3, 2, 0, 1))
    assert conv.bias == 0
    assert_same(conv(x), want.permute(0, 2, 3, 1), atol=1e-5)


def test_conv2d_takes_a_dtype_and_a_device():
    with F.lazy():
        conv = nn.Conv2d(1, 1, 1, DType.float16, device=DeviceRef.CPU(1), has_bias=True)
    kinds = {(x.dtype, x.device) for _, x in conv.parameters}
    assert (
        kinds == {(DType.float16, conv.device)} == {(DType.float16, DeviceRef.CPU(1).to_device())}
    )


def test_embedding():
    with F.lazy():
        embedding, indices = nn.Embedding(4, dims=[2, 3]), np.array([[3, 0]], np.uint64)
    embedding.load_state_dict({"weight": normal(4, 2, 3)})
    assert_matches(embedding, [indices], embedding.weight.to_numpy()[indices])
    with pytest.raises(IndexError, match="holds 4"):
        embedding(indices + 1)


def test_gemma_scales_by_one_plus_the_weight():
    x = normal(2, 6)
    assert_same(nn.GemmaRMSNorm(6)(x), 2 * x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6))


def test_norms_return_the_inputs_dtype():
    x = Tensor(normal(2, 4).astype(BFLOAT16))
    norms = nn.LayerNorm(4), nn.LayerNorm(4, keep_dtype=False), nn.RMSNorm(4), nn.GroupNorm(2, 4)
    assert [norm(x).dtype for norm in norms] == [DType.bfloat16] * 4


def test_parameters_start_standard_normal_in_the_default_dtype():
    with default_dtype(DType.float64):
        weight = nn.Linear(100, 100).weight.to_numpy()
    assert weight.dtype == np.float64
    np.testing.assert_allclose([weight.mean(), weight.std()], [0, 1], atol=0.06)


def test_sequential_is_a_list_that_chains():
    model = nn.Sequential(lambda x: x + 1, nn.Sequential())
    model.append(lambda x: x * 10)
    assert isinstance(model, list)
    assert (len(model), model(Tensor(1)).item()) == (3, 20)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(2.0, 3), TypeError, "Linear: in_dim must be an int"),
        (lambda: nn.Linear(2, -3), ValueError, "out_dim must be 0 or more"),
        (lambda: nn.Linear(2, 3)(normal(4, 3)), ValueError, r"in_dim, 2, got shape \[4, 3\]"),
        (lambda: nn.Linear(2, 3)([1, 2]), TypeError, "must be a tensor or an array, got list"),
        (lambda: nn.Embedding(3), TypeError, "exactly one"),
        (lambda: nn.Embedding(3, dim=2, dims=[2]), TypeError, "exactly one"),
        (lambda: nn.RMSNorm(4)(normal(3)), ValueError, "must match dim, 4"),
        (lambda: nn.GroupNorm(3, 4), ValueError, "must divide num_channels, 4, got 3"),
        (lambda: nn.GroupNorm(2, 4)(normal(4)), ValueError, "axis 1"),
        (lambda: nn.GroupNorm(2, 4)(normal(4, 2)), ValueError, "num_channels, 4"),
        (lambda: nn.Conv2d(3, 4, 3, num_groups=2), ValueError, "num_groups must divide"),
        (lambda: nn.Conv2d(3, 1, 1, padding=(1, 2, 3)), ValueError, "1, 2 or 4 ints"),
        (lambda: nn.Sequential([F.relu]), TypeError, r"Sequential\(\*modules\)"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message) as caught, F.lazy():
        call()
    assert isinstance(caught.value, MaxjaxError)
