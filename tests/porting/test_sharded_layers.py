import numpy as np
import pytest

from maxjax.graph import ShardingStrategy as S
from maxjax.graph import Weight, nn
from tests.porting.layers import CPU, DEVICES, F32, assert_close, filled, load, normal, run

pytestmark = pytest.mark.bulk

W = normal(18, 6)


@pytest.mark.parametrize(
    ("strategy", "parts"),
    [
        (S.replicate(2), [W, W]),
        (S.rowwise(4), np.array_split(W, 4)),
        (S.columnwise(4), np.array_split(W, 4, 1)),
        (S.axiswise(1, 2), np.split(W, 2, 1)),
        (S.head_aware_columnwise(2, 3, 2), [W[:, :4], W[:, 4:]]),
        (S.head_aware_columnwise(2, 3, 4), [W[:, :4], W[:, 4:]]),
        (S.stacked_qkv(2, 3, 2), [W[np.r_[0:4, 6:10, 12:16]], W[np.r_[4:6, 10:12, 16:18]]]),
        (S.gate_up(2, axis=1), [W[:, [0, 1, 3, 4]], W[:, [2, 5]]]),
    ],
)
def test_strategies(strategy, parts):
    weight = Weight("w", F32, W.shape, DEVICES[1])
    weight.sharding_strategy = strategy
    shards = weight.shard(DEVICES[: len(parts)])
    assert (weight.device, shards[1].device, shards[1].name) == (CPU, DEVICES[1], "w[1]")
    weight.name = "renamed"
    for got, part in zip(run(lambda: shards, {"renamed": W}), parts, strict=True):
        np.testing.assert_array_equal(got, part)


def test_what_cannot_be_sharded():
    weight = Weight("w", F32, [4], CPU)
    with pytest.raises(ValueError, match="no sharding strategy"):
        weight.shard(DEVICES)
    weight.sharding_strategy = S.tensor_parallel(4)
    shard = weight.shard(DEVICES)[0]
    with pytest.raises(ValueError, match="a shard already"):
        shard.shard(DEVICES)
    with pytest.raises(ValueError, match="needs a current graph"):
        _ = shard.shape
    with pytest.raises(NotImplementedError, match="for a layer"):
        run(lambda: shard, {})
    with pytest.raises(ValueError, match="replicate"):
        nn.RMSNorm(2, F32).sharding_strategy = S.rowwise(2)


def test_a_stacked_bias_is_divided_as_its_weight():
    layer, x = nn.Linear(3, 12, F32, CPU, has_bias=True), normal(3)
    layer.sharding_strategy = S.stacked_qkv(2, 2, 2)
    second, state = layer.shard(DEVICES[:2])[1], filled(layer)
    (got,) = run(lambda x: second(x.to(DEVICES[1])), state, x)
    assert_close(got, (state["weight"] @ x + state["bias"])[[2, 3, 6, 7, 10, 11]])


def shards_of_a_linear(strategy, inputs_of):
    """Returns the results of two shards, and that of the whole layer."""
    layer, x = nn.Linear(4, 4, F32, CPU, has_bias=True), normal(4)
    layer.sharding_strategy = strategy
    shards, state = layer.shard([CPU, CPU]), filled(layer)
    parts = run(lambda a, b: [shards[0](a), shards[1](b)], state, *inputs_of(x))
    return parts, state["weight"] @ x + state["bias"]


@pytest.mark.parametrize(
    ("strategy", "columns"),
    [
        (S.axiswise(1, 2), [[0, 1], [2, 3]]),
        (S.axiswise(-1, 2), [[0, 1], [2, 3]]),
        (S.gate_up(2, axis=1), [[0, 2], [1, 3]]),
        (S(2, lambda w, i, n: w[:, i::n]), [[0, 2], [1, 3]]),
    ],
)
def test_a_bias_counts_once_where_columns_are_divided(strategy, columns):
    parts, whole = shards_of_a_linear(strategy, lambda x: x[np.array(columns)])
    assert_close(sum(parts), whole)


@pytest.mark.parametrize(
    ("strategy", "rows"),
    [
        (S.axiswise(-2, 2), [0, 1, 2, 3]),
        (S.gate_up(2, axis=-2), [0, 2, 1, 3]),
        (S(2, lambda w, i, n: w[i::n, :]), [0, 2, 1, 3]),
        (S(2, lambda w, i, n: w), [0, 1, 2, 3] * 2),
    ],
)
def test_a_bias_follows_its_rows(strategy, rows):
    parts, whole = shards_of_a_linear(strategy, lambda x: [x, x])
    assert_close(np.concatenate(parts), whole[rows])


def test_a_bias_cannot_follow_blocks():
    with pytest.raises(NotImplementedError, match="both rows and columns"):
        shards_of_a_linear(S(2, lambda w, i, n: w[i::n, i::n]), lambda x: [x[:2], x[2:]])


def test_a_replicated_convolution():
    layer, x = nn.Conv2d(1, 3, 2, F32, has_bias=True), normal(1, 2, 2, 3)
    layer.sharding_strategy = S.replicate(2)
    second, state = layer.shard(DEVICES[:2])[1], filled(layer)
    (got,) = run(lambda x: second(x.to(second.device)), state, x)
    assert_close(got, x @ state["weight"][0, 0] + state["bias"])


def test_a_bias_on_one_shard_leaves_a_large_layer_one_program():
    layer, x = nn.Linear(1024, 640, F32, CPU, has_bias=True), normal(1, 1024) / 32
    layer.sharding_strategy, w = S.columnwise(2), filled(layer)

    def forward(x):
        halves = (x[:, :512].to(DEVICES[0]), x[:, 512:].to(DEVICES[1]))
        shards = layer.shard(DEVICES[:2])
        assert shards[1].bias is None
        return nn.Allreduce(2)([shard(half) for shard, half in zip(shards, halves, strict=True)])

    model = load(forward, w, x)
    assert_close(model(x)[1].to_numpy(), x @ w["weight"].T + w["bias"])
    assert "is 1 XLA program" in model.explain()


def test_each_shard_of_an_uneven_mlp_has_its_own_units():
    layer = nn.MLP(F32, None, 4, 5, DEVICES[:3], has_bias=True, activation_function="tanh")
    layer.sharding_strategy = S.tensor_parallel(3)
    shards, w, x = layer.shard(layer.devices), filled(layer), normal(4)

    def forward(x):
        assert [own.up_proj.weight.shape for own in shards] == [[2, 4], [2, 4], [1, 4]]
        return [own(x.to(own.devices[0])) for own in shards]

    gate, up = (w[f"{p}_proj.weight"] @ x + w[f"{p}_proj.bias"] for p in ("gate", "up"))
    terms = np.array_split(w["down_proj.weight"] * np.tanh(gate) * up, 3, 1)
    expected = np.array([own.sum(1) for own in terms])
    expected[0] += w["down_proj.bias"]
    assert_close(run(forward, w, x), expected)


class Parallel(nn.Module):
    def __init__(self, devices, vocabulary):
        self.embed = nn.VocabParallelEmbedding(vocabulary, 4, F32, devices)
        self.norm = nn.RMSNorm(4, F32, eps=1.0)
        self.norm.sharding_strategy = S.replicate(len(devices))
        self.mlp = nn.MLP(F32, None, 4, 8, devices, has_bias=True, activation_function="tanh")
        self.mlp.sharding_strategy = S.tensor_parallel(len(devices))
        self.parts = list(zip(self.norm.shard(devices), self.mlp.shard(devices), strict=True))
        self.head = nn.ColumnParallelLinear(4, vocabulary, F32, devices, self.embed.weight)

    def __call__(self, tokens):
        xs = self.embed(tokens, None)
        xs = [mlp(norm(x)) for (norm, mlp), x in zip(self.parts, xs, strict=True)]
        return self.head(nn.Allreduce(len(xs))(xs, None), None)


@pytest.mark.parametrize(("count", "vocabulary"), [(1, 8), (4, 8), (4, 5)])
def test_parallel_layers(count, vocabulary):
    layers, tokens = Parallel(DEVICES[:count], vocabulary), np.arange(-1, vocabulary + 1)
    w = filled(layers)

    def linear(name, x):
        return x @ w[f"mlp.{name}_proj.weight"].T + w[f"mlp.{name}_proj.bias"]

    x = np.pad(w["embed.weight"], [(1, 1), (0, 0)])
    x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1) * w["norm.weight"]
    expected = linear("down", np.tanh(linear("gate", x)) * linear("up", x)) @ w["embed.weight"].T
    model = load(layers, w, tokens)
    results = model(tokens)
    assert "head.weight" not in w and len(results) == count
    for result in results:
        assert_close(result.to_numpy(), expected)
    assert "is 1 XLA program" in model.explain()
