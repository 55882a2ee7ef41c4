import numpy as np
import pytest

from maxjax import DType, Graph, Tensor, TensorType
from maxjax import functional as F
from maxjax.experimental.nn.common_layers import mlp, rotary_embedding
from maxjax.graph import TensorValue, Weight, nn
from maxjax.graph.nn import rotary_embedding as rotary
from maxjax.graph.weights import WeightData
from tests.porting.layers import CPU, DEVICES, F32, assert_close, filled, normal, run

pytestmark = pytest.mark.bulk


def gated(T, x, w, activation):
    gate, up = (T.linear(x, w[f"{p}_proj.weight"], w[f"{p}_proj.bias"]) for p in ("gate", "up"))
    return T.linear(activation(gate) * up, w["down_proj.weight"], w["down_proj.bias"])


def last(function, x, weight, *args):
    """Applies a convolution of PyTorch to channels-last data."""
    spatial = range(weight.ndim - 2)
    return function(x.movedim(-1, 1), weight.permute(-1, -2, *spatial), *args).movedim(1, -1)


def normed(g, v):
    return g * v / v.norm(dim=(1, 2), keepdim=True)


BIAS, TORCH = {"has_bias": True}, {"has_bias": True, "permute": True}
# A layer, its input's shape, and the same from PyTorch's functions, an input and the weights.
LAYERS = {
    "linear": (
        lambda: nn.Linear(4, 3, F32, CPU, **BIAS, name="p", clip_weight=0.5),
        (2, 5, 4),
        lambda T, x, w: T.linear(x, w["p.weight"].clamp(-0.5, 0.5), w["p.bias"]),
    ),
    "mlp": (
        lambda: nn.MLP(F32, None, 4, 6, [CPU], **BIAS),
        (2, 5, 4),
        lambda T, x, w: gated(T, x, w, T.silu),
    ),
    "mlp with gelu_tanh": (
        lambda: nn.MLP(F32, None, 4, 6, [CPU], **BIAS, activation_function="gelu_tanh"),
        (5, 4),
        lambda T, x, w: gated(T, x, w, lambda y: T.gelu(y, approximate="tanh")),
    ),
    "layer norm": (
        lambda: nn.LayerNorm(4, [CPU], F32, 0.1),
        (3, 4),
        lambda T, x, w: T.layer_norm(x, [4], w["weight"], w["bias"], 0.1),
    ),
    "constant layer norm": (
        lambda: nn.ConstantLayerNorm(4, CPU, F32),
        (3, 4),
        lambda T, x, w: T.layer_norm(x, [4]),
    ),
    "rms norm": (
        lambda: nn.RMSNorm(4, F32, 0.1, weight_offset=1.0),
        (3, 4),
        lambda T, x, w: T.rms_norm(x, [4], 1 + w["weight"], 0.1),
    ),
    "group norm": (
        lambda: nn.GroupNorm(2, 4),
        (3, 4, 5),
        lambda T, x, w: T.group_norm(x, 2, w["weight"], w["bias"]),
    ),
    "conv1d": (
        lambda: nn.Conv1D(3, 4, 6, F32, 2, (2, 0), 1, 2, **BIAS),
        (2, 9, 4),
        lambda T, x, w: last(T.conv1d, T.pad(x, (0, 0, 2, 0)), w["weight"], w["bias"], 2, 0, 1, 2),
    ),
    "conv1d, permuted": (
        lambda: nn.Conv1D(3, 4, 6, F32, 1, 1, 2, **TORCH),
        (2, 4, 9),
        lambda T, x, w: T.conv1d(x, w["weight"], w["bias"], 1, 1, 2),
    ),
    "conv2d": (
        lambda: nn.Conv2d((3, 2), 4, 6, F32, (1, 2), (2, 1)),
        (2, 5, 6, 4),
        lambda T, x, w: last(T.conv2d, x, w["weight"], None, (1, 2), (2, 1)),
    ),
    "conv3d, permuted": (
        lambda: nn.Conv3D(1, 2, 3, 2, 3, F32, (1, 1, 2), (0, 1, 2), **TORCH),
        (1, 2, 3, 4, 5),
        lambda T, x, w: T.conv3d(x, w["weight"], w["bias"], (1, 1, 2), (0, 1, 2)),
    ),
    "transposed": (
        lambda: nn.ConvTranspose1d(3, 4, 2, F32, 2, 1, 1, 1, **BIAS),
        (2, 5, 4),
        lambda T, x, w: last(T.conv_transpose1d, x, w["weight"], w["bias"], 2, 1, 1),
    ),
    "weight norm": (
        lambda: nn.WeightNormConvTranspose1d(3, 4, 2, F32, 2),
        (2, 5, 4),
        lambda T, x, w: (
            T.conv_transpose1d(
                x.mT, normed(w["weight_g"], w["weight_v"].permute(2, 1, 0)), None, 2
            ).mT
        ),
    ),
    "weight norm, permuted": (
        lambda: nn.WeightNormConvTranspose1d(3, 4, 2, F32, 2, **TORCH),
        (2, 4, 5),
        lambda T, x, w: T.conv_transpose1d(x, normed(w["weight_g"], w["weight_v"]), w["bias"], 2),
    ),
    "sequential": (
        lambda: nn.Sequential([nn.Identity(), lambda x: nn.clamp(x, 0), nn.Linear(4, 2, F32, CPU)]),
        (3, 4),
        lambda T, x, w: T.linear(x.relu(), w["2.weight"]),
    ),
}


@pytest.mark.torch
@pytest.mark.parametrize("name", LAYERS)
def test_layer_agrees_with_pytorch(name):
    import torch

    make, shape, expected = LAYERS[name]
    layer, x = make(), normal(*shape)
    state = filled(layer)
    weights = {name: torch.from_numpy(array) for name, array in state.items()}
    (got,) = run(layer, layer.state_dict(), x)
    assert_close(got, expected(torch.nn.functional, torch.from_numpy(x), weights).numpy())


def test_embedding():
    layer, indices = nn.Embedding(5, 3, F32, CPU, name="table"), np.array([[4, 0], [1, 4]])
    state = filled(layer)
    assert_close(run(layer, state, indices)[0], state["table"][indices])


def test_norms_keep_a_16_bit_dtype():
    layers = nn.Sequential([nn.LayerNorm(2, [CPU], F32, 3.0), nn.RMSNorm(2, F32, 0.75)])
    ones = np.ones(2, np.float32)
    layers.load_state_dict({"0.weight": ones, "0.bias": 0 * ones, "1.weight": 3 * ones})
    (got,) = run(layers, layers.state_dict(), np.array([0, 2], DType.bfloat16.dtype))
    assert (got.dtype, got.tolist()) == (DType.bfloat16.dtype, [-1.5, 1.5])


@pytest.mark.parametrize("named", [True, False])
def test_quantized_weights(named):
    values = np.random.default_rng(0).integers(-9, 9, (3, 32), np.int8)
    half = np.full((3, 1), 0.5, np.float16).view(np.uint8)
    blocks = np.concatenate([half, values.view(np.uint8)], axis=1)
    data = WeightData.from_numpy(blocks, "w") if named else blocks
    table = nn.Embedding(3, 32, DType.uint8, CPU, "q8_0")
    layers = nn.Sequential([table, nn.Linear(32, 3, DType.uint8, CPU, True, "q8_0")])
    layers.load_state_dict({"0.weight": data, "1.weight": data, "1.bias": normal(3)})
    (got,) = run(layers, layers.state_dict(), np.array([2, 0]))
    assert_close(got, (values[[2, 0]] / 2) @ (values / 2).T + normal(3))


W = 100.0 ** (-np.arange(8) / 8)
POSITIONS = np.arange(3, 9)[:, None]


def turned(x, angles, gain=1.0, interleaved=True):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    z = (a + 1j * b) * gain * np.exp(1j * angles)[:, None]
    return np.stack([z.real, z.imag], -1 if interleaved else -2).reshape(x.shape)


def llama3(s):
    return W * (s + (1 - s) / 4)


def yarn(slack=0.0):
    fast, slow = (16 * np.log(64 / (2 * np.pi * beta)) / (2 * np.log(100)) for beta in (4, 1))
    low, high = np.floor(fast), np.trunc(slow) + 1 + slack
    r = np.clip((np.arange(8) - low) / (high - low), 0, 1)
    return W * (1 - r + r / 4)


def m(k):
    return 1 + 0.1 * k * np.log(4)


class Halved(nn.RotaryEmbedding):
    def __init__(self, *args, scaling_params, **kwargs):
        super().__init__(*args, **kwargs)

    def _compute_inv_freqs(self):
        return super()._compute_inv_freqs() / 2


SHORT, LONG = np.linspace(1, 2, 8), np.linspace(3, 5, 8)
# A class and its parameters; the frequencies, the table's gain and rows, and attention's scale.
ROTARY = {
    "unscaled": (nn.YarnRotaryEmbedding, None, W, 1, 20, 0.25),
    "subclass": (Halved, None, W / 2, 1, 20, 0.25),
    "llama3": (
        nn.Llama3RotaryEmbedding,
        nn.Llama3RopeScalingParams(4, 1, 4, 64),
        *(llama3(np.clip((64 * W / (2 * np.pi) - 1) / 3, 0, 1)), 1, 20, 0.25),
    ),
    "llama3 step": (
        nn.Llama3RotaryEmbedding,
        nn.Llama3RopeScalingParams(4, 2, 2, 64),
        *(llama3(64 * W / (2 * np.pi) > 2), 1, 20, 0.25),
    ),
    "yarn": (
        nn.YarnRotaryEmbedding,
        nn.YarnScalingParams(4, 4, 1, 64, False),
        *(yarn(), m(1), 10, 0.25),
    ),
    "deepseek": (
        rotary.DeepseekYarnRotaryEmbedding,
        rotary.DeepseekYarnRopeScalingParams(4, 64, 4, 1, 2, 0.5),
        *(yarn(0.001), m(2) / m(0.5), 10, 0.25 * m(2) ** 2),
    ),
    "longrope": (
        nn.LongRoPERotaryEmbedding,
        nn.LongRoPEScalingParams(list(SHORT), list(LONG), 5, 25),
        *(W / np.where(POSITIONS < 5, SHORT, LONG), 1, 20, 0.25 * np.sqrt(2)),
    ),
}


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("name", ROTARY)
def test_rotary_embedding_follows_its_formula(name, interleaved):
    kind, parameters, frequencies, gain, rows, scale = ROTARY[name]
    layer = kind(16, 1, 100.0, 10, interleaved=interleaved, scaling_params=parameters)
    x = normal(2, 6, 3, 16)

    def forward(x):
        assert layer.freqs_cis is layer.freqs_cis and isinstance(layer.freqs_cis, TensorValue)
        assert layer.freqs_cis.shape == [rows, 16]
        return layer(x, 3, x.shape[1])

    assert_close(run(forward, {}, x)[0], turned(x, POSITIONS * frequencies, gain, interleaved))
    assert layer.compute_scale() == pytest.approx(scale)


def test_one_rotary_embedding_serves_two_graphs():
    table = np.stack([np.cos(POSITIONS * W), np.sin(POSITIONS * W)], -1).astype(np.float32)
    layer, x = nn.RotaryEmbedding(32, 2, 1.0, 3, _freqs_cis=table), normal(1, 6, 2, 16)
    for _ in range(2):
        assert_close(run(layer, {}, x)[0], turned(x, POSITIONS * W))


def test_a_subclass_computes_its_table_once_unless_it_reads_a_weight():
    class Divided(nn.RotaryEmbedding):
        def _compute_inv_freqs(self):
            return super()._compute_inv_freqs() / self.factor

    layer, x = Divided(16, 1, 100.0, 10), normal(1, 6, 2, 16)
    for layer.factor, is_recorded in [(2, False), (Weight("factor", F32, [], CPU), True)]:
        graph = Graph("rope", layer, [TensorType(F32, x.shape, CPU)])
        assert ("embed" in str(graph)) == is_recorded
        (got,) = run(lambda x: layer(x, 3), {"factor": np.array(2, "f4")}, x)
        assert_close(got, turned(x, POSITIONS * W / 2))


def test_a_subclass_of_common_layers_keeps_a_table_on_its_own_device():
    class Kept(rotary_embedding.RotaryEmbedding):
        def freqs_cis_base(self):
            if self._freqs_cis is None:
                angles = F.outer(F.arange(0, 20, device=self.device), self._compute_inv_freqs())
                self._freqs_cis = F.stack([F.cos(angles), F.sin(angles)], -1)
            return self._freqs_cis

    rope, x = Kept(16, 1, 100.0, 10, DEVICES[1], None, False), normal(1, 6, 2, 16)
    compiled = rope.compile(TensorType(F32, x.shape, DEVICES[1]))
    for layer in (compiled, rope):
        got = layer(Tensor(x).to(DEVICES[1])).to_numpy()
        assert_close(got, turned(x, (POSITIONS - 3) * W, 1, False))
    assert list(rope.parameters) == [] and "is 1 XLA program" in compiled.model.explain()


def test_common_layers():
    x, parameters = normal(1, 6, 2, 16), rotary_embedding.YarnScalingParams(4, 4, 1, 64, False)
    rope = rotary_embedding.YarnRotaryEmbedding(16, 1, 100.0, 10, CPU, scaling_params=parameters)
    assert_close(rope(Tensor(x), 3).to_numpy(), turned(x, POSITIONS * yarn(), m(1)))
    assert list(rope.parameters) == []
    layer = mlp.MLP(16, 3, activation_function="relu")
    gate, down, up = (weight.to_numpy() / 4 for _, weight in layer.parameters)
    layer.apply_to_parameters(lambda _, weight: weight / 4)
    assert_close(layer(Tensor(x)).to_numpy(), (np.maximum(x @ gate.T, 0) * (x @ up.T)) @ down.T)
