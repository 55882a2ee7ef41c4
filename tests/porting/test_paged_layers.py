"""Attention, transformers and mixtures of experts of `max.nn`, against NumPy."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from maxjax import DType, Graph, InferenceSession
from maxjax import functional as F
from maxjax.experimental.nn.common_layers import attention, rotary_embedding
from maxjax.graph import ShardingStrategy, nn, ops
from maxjax.graph.nn.kv_cache import unflatten_ragged_attention_inputs
from maxjax.graph.nn.moe import GateUpFormat, StackedMoE
from maxjax.nn import Module
from maxjax.ops._tuned.native.library import choose_kernels
from tests.porting import paged_models
from tests.porting.layers import CPU, DEVICES, F32, assert_close, load, normal

pytestmark = pytest.mark.bulk

WORDS, WIDTH, HEADS, UNITS = SIZES = 11, 12, 4, 10  # two devices do not divide the words
DIM, STEPS = 4, [(7, 3, 5), (1, 2, 4)]
TEXTS = paged_models.draw_texts(WORDS)
ROPE = nn.RotaryEmbedding(WIDTH, HEADS, 50.0, 16, DIM)


def cache_params(devices=1, layers=2, dtype=F32):
    return nn.KVCacheParams(dtype, 2, DIM, layers, DEVICES[:devices], page_size=paged_models.PAGE)


def draw_state(layer):
    return {
        name: (normal(*weight.shape.static_dims, seed=seed) / 2).astype(weight.dtype.dtype)
        for seed, (name, weight) in enumerate(layer.raw_state_dict().items())
    }


def under(state, prefix):
    return {x.removeprefix(prefix): state[x].astype("f8") for x in state if x.startswith(prefix)}


def norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def gated(x, w):
    gate = x @ w["gate_proj.weight"].T
    return (gate * scipy.special.expit(gate) * (x @ w["up_proj.weight"].T)) @ w[
        "down_proj.weight"
    ].T


def attended(x, w, scale=DIM**-0.5, clip_qkv=np.inf, use_qk_norm=False, **_):
    if "qkv_proj.weight" in w:
        joined = x @ w["qkv_proj.weight"].T
    else:
        joined = np.hstack(
            [x @ w[f"{p}_proj.weight"].T + w.get(f"{p}_proj.bias", 0) for p in "qkv"]
        )
    heads = joined.clip(-clip_qkv, clip_qkv).reshape(len(x), -1, DIM)
    q, k, v = np.split(heads, [HEADS, HEADS + 2], 1)
    if use_qk_norm:
        q, k = norm(q, w["q_norm.weight"]), norm(k, w["k_norm.weight"])
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * 50.0 ** (-np.arange(0, DIM, 2) / DIM))
    q, k = ((y[..., 0::2] + 1j * y[..., 1::2]) * turns for y in (q, k))
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real * scale
    shares = scipy.special.softmax(np.where(np.tri(len(x)), scores, -np.inf), -1)
    mixed = np.einsum("hqk,khd->qhd", shares, v.repeat(2, 1))
    return mixed.reshape(len(x), -1) @ w["o_proj.weight"].T


def hidden_states(text, state, options, residual_multiplier=1, embedding_multiplier=1):
    x = state["embed_tokens.weight"][text].astype("f8") * embedding_multiplier
    for w in (under(state, f"layers.{i}.") for i in range(2)):
        normed = norm(x, w["input_layernorm.weight"])
        x = x + residual_multiplier * attended(normed, under(w, "self_attn."), **options)
        normed = norm(x, w["post_attention_layernorm.weight"])
        x = x + residual_multiplier * gated(normed, under(w, "mlp."))
    return x


def logits(x, state):
    return norm(x, state["norm.weight"]) @ state["lm_head.weight"].T


OPTIONS = {
    "biases": {"has_bias": True, "clip_qkv": 0.7, "scale": 0.9},
    "stacked": {"stacked_qkv": True, "use_qk_norm": True},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))
def test_a_decoder_is_one_program_that_can_be_saved(options, devices, tmp_path):
    params = cache_params(devices)
    decoder = paged_models.llama(SIZES, params, ROPE, devices > 1, options)
    model = paged_models.load_decoder(decoder, state := draw_state(decoder))
    model.save(tmp_path / "decoder.maxjax")
    model = InferenceSession().load(tmp_path / "decoder.maxjax")
    expected = [logits(hidden_states(text, state, options), state) for text in TEXTS]
    paged_models.assert_logits(model, params, TEXTS, expected, STEPS)
    assert "is 1 XLA program" in model.explain() and "total_seq_len is padded" in model.explain()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("devices", "hidden"), [(1, "last"), (2, "all_normalized")])
def test_some_logits_of_each_sequence_and_hidden_states(devices, hidden):
    params = cache_params(devices)
    gains = {"residual_multiplier": 0.5, "embedding_multiplier": 3} if devices == 1 else {}
    options = {"return_logits": nn.ReturnLogits.VARIABLE, "logits_scaling": 4, **gains}
    decoder = paged_models.llama(SIZES, params, ROPE, devices > 1, **options)
    decoder.return_hidden_states = nn.ReturnHiddenStates(hidden)
    model = paged_models.load_decoder(decoder, state := draw_state(decoder))
    ((results, parts),) = paged_models.run_steps(model, params, TEXTS, STEPS[:1], n_logits=2)
    rows = [hidden_states(TEXTS[i][new], state, {}, **gains) for i, new in parts]
    last, ends = (np.concatenate([x[-n:] for x in rows]) for n in (1, 2))
    states = last if hidden == "last" else norm(np.concatenate(rows), state["norm.weight"])
    expected = logits(last, state) / 4, logits(ends, state) / 4, [0, 2, 4, 6], states
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)
    assert results[2].dtype == np.int64
    assert "is 2 XLA programs" in model.explain()  # the first only reads the count


@pytest.mark.exhaustive
def test_a_bfloat16_decoder_gives_float32_logits():
    params = cache_params(dtype=DType.bfloat16)
    decoder = paged_models.llama(SIZES, params, ROPE, is_parallel=True)
    model = paged_models.load_decoder(decoder, state := draw_state(decoder))
    for (_, every, _), parts in paged_models.run_steps(model, params, TEXTS, STEPS):
        rows = np.concatenate([hidden_states(TEXTS[i], state, {})[new] for i, new in parts])
        expected = logits(rows, under(state, ""))
        assert every.dtype == np.float32
        assert np.linalg.norm(every - expected) < 4 * 2**-8 * np.linalg.norm(expected)


@pytest.mark.exhaustive
@pytest.mark.skipif(not choose_kernels()[0], reason="needs the CPU kernels")
@pytest.mark.parametrize("devices", [1, 2])
def test_all_of_a_layer_but_its_rotations_runs_in_kernels(devices):
    params = nn.KVCacheParams(F32, 4, 64, 2, DEVICES[:devices])
    rope = nn.RotaryEmbedding(512, 4, 50.0, 16, 64)
    decoder = paged_models.llama(
        (64, 512, 4, 64), params, rope, devices > 1, return_logits="last_token"
    )
    model = paged_models.load_decoder(decoder, draw_state(decoder))
    ops_run = collections.Counter(node.op.name for node in model._plan.tuned.nodes)
    each = {"product": 2 * 5 + 1, "norm": 2 * 2 + 1, "attention": 2, "positions": 1, "concat": 0}
    assert {name: ops_run[name] / devices for name in each} == each
    assert f"KVCache ({4 * devices})" in model.explain()
    assert ops_run["transfer_to"] == devices - 1  # of the tokens


class OneAttention(Module):
    def __init__(self, params, table, **options):
        rope = rotary_embedding.RotaryEmbedding(WIDTH, HEADS, 50.0, 16, CPU, DIM, True)
        sizes = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "hidden_size": WIDTH}
        self.layer = attention.AttentionWithRope(
            rope=rope, kv_params=params, layer_idx=1, **sizes, **options
        )
        self.table = F.constant(table)

    def forward(self, tokens, offsets, n_logits, *flat):
        (cache,) = unflatten_ragged_attention_inputs(flat, n_devices=1)
        return self.layer(F.gather(self.table, tokens, 0), cache, input_row_offsets=offsets)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))
def test_the_attention_of_common_layers(options):
    params, table = cache_params(), normal(WORDS, WIDTH) / 4
    module = OneAttention(params, table, **options)
    assert all(x.tolist() == [1] * DIM for name, x in module.parameters if "norm" in name)
    module.layer.apply_to_parameters(lambda name, x: normal(*map(int, x.shape), seed=len(name)) / 2)
    state = {x.replace("norm_", "norm."): y.to_numpy() for x, y in module.layer.parameters}
    model = module.compile(*paged_models.input_types(params)).model
    for (result,), parts in paged_models.run_steps(model, params, TEXTS, STEPS):
        rows = [attended(table[TEXTS[i]], state, **options)[new] for i, new in parts]
        assert_close(result, np.concatenate(rows))


def test_a_rotary_subclass_may_keep_its_table():
    class Halved(rotary_embedding.YarnRotaryEmbedding):
        def freqs_cis_base(self):
            if self._freqs_cis is None:
                self._freqs_cis = super().freqs_cis_base() / 2
            return self._freqs_cis

    rope = Halved(8, 2, 50.0, 3, CPU, None, False, None)
    angles = np.outer(np.arange(6), [1, 50**-0.5])
    assert_close(rope.freqs_cis.to_numpy()[:, 1::2], np.sin(angles) / 2)
    assert (rope.interleaved, list(rope.parameters)) == (False, [])


def new_attention(**options):
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "hidden_size": WIDTH}
    return nn.AttentionWithRope(rope=ROPE, kv_params=cache_params(), **sizes | options)


def test_the_weights_of_attention():
    layer = new_attention(has_bias=True, use_qk_norm=True)
    shapes = {name: weight.shape for name, weight in layer.raw_state_dict().items()}
    assert shapes == {
        **{f"{p}_proj.weight": [n, 12] for p, n in zip("qkv", (16, 8, 8), strict=True)},
        **{f"{p}_proj.bias": [n] for p, n in zip("qkv", (16, 8, 8), strict=True)},
        **{"o_proj.weight": [12, 16], "q_norm.weight": [4], "k_norm.weight": [4]},
    }
    layer.state_dict()
    for strategy, heads in [(ShardingStrategy.replicate, 4), (ShardingStrategy.tensor_parallel, 2)]:
        layer.sharding_strategy = strategy(2)
        shard = layer.shard(DEVICES[:2])[1]
        with Graph("shard"):
            assert (shard.n_heads, shard.wqkv.shape) == (heads, [heads * 8, 12])
            assert shard.wqkv_bias.device == DEVICES[1]
    assert (layer.scale, shard.kv_params) == (0.5, layer.kv_params)


class FirstChoice(nn.MoEGate):
    """Its ids are a vector, as those of Llama 4 are."""

    def __call__(self, x):
        chosen, scores = super().__call__(x)
        return chosen.squeeze(1), ops.sigmoid(scores)


def expert(x, state, number, layout):
    if layout is None:
        return gated(x, under(state, f"experts.{number}."))
    w = {name: stack[number] for name, stack in under(state, "experts.").items()}
    both = x @ w["gate_up_proj"] + w["gate_up_proj_bias"]
    gate, up = np.split(both, 2) if layout == "concatenated" else (both[0::2], both[1::2])
    return (gate * scipy.special.expit(gate) * up) @ w["down_proj"] + w["down_proj_bias"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("devices", "is_first"), [(1, False), (1, True), (2, False)])
@pytest.mark.parametrize("layout", [None, *GateUpFormat])
def test_mixtures_of_experts(layout, devices, is_first):
    k, gate = (1, FirstChoice) if is_first else (2, nn.MoEGate)
    options = {"has_shared_experts": True, "shared_experts_dim": 6, "dtype": F32}
    options |= {"gate_up_format": layout, "has_bias": True} if layout else {}
    layer = (StackedMoE if layout else nn.MoE)(
        DEVICES[:devices], 8, 5, k, 5, gate, apply_router_weight_first=is_first, **options
    )
    layer.load_state_dict(state := draw_state(layer))
    assert state["gate.gate_score.weight"].dtype == jnp.bfloat16

    def in_parts(x):
        layer.sharding_strategy = ShardingStrategy.tensor_parallel(devices)
        shards = layer.shard(layer.devices)
        assert [(own.moe_dim, own.shared_experts_dim) for own in shards] == [(3, 3), (2, 3)]
        return nn.Allreduce(devices)([own(x.to(own.devices[0])) for own in shards])[0]

    x = normal(7, 8)
    expected = gated(x, under(state, "shared_experts."))
    for row, total in zip(x, expected, strict=True):
        scores = state["gate.gate_score.weight"].astype("f8") @ row
        for i in np.argsort(-scores)[:k]:
            before, after = (scipy.special.expit(scores[i]), 1) if is_first else (1, scores[i])
            total += after * expert(before * row, state, i, layout)
    model = load(in_parts if devices > 1 else layer, state, x)
    assert_close(model(x)[0].to_numpy(), expected)
    assert "is 1 XLA program" in model.explain()


UNEVEN = {
    "mlp": lambda: nn.MLP(F32, None, 256, 1025, DEVICES[:2]),
    "experts": lambda: nn.MoE(DEVICES[:2], 256, 2, 1, 513, dtype=F32),
    "stacked": lambda: StackedMoE(DEVICES[:2], 256, 2, 1, 513, nn.MoEGate, F32, has_bias=True),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", UNEVEN)
def test_large_layers_are_one_program_though_their_units_do_not_divide(name):
    layer = UNEVEN[name]()
    layer.sharding_strategy = ShardingStrategy.tensor_parallel(2)
    shards, total = layer.shard(layer.devices), nn.Allreduce(2)

    def forward(x):
        xs = total([x.to(device) for device in layer.devices])
        return total([shard(x) for shard, x in zip(shards, xs, strict=True)])

    assert "is 1 XLA program" in load(forward, layer.state_dict(), normal(1, 256)).explain()


def divided(layer, strategy):
    layer.sharding_strategy = strategy


TWO, ROWS = ShardingStrategy.tensor_parallel(2), ShardingStrategy.rowwise(2)
MISTAKES = {
    "neither has_bias nor clip_qkv": lambda: new_attention(stacked_qkv=True, has_bias=True),
    "must divide the 4 heads": lambda: new_attention(num_key_value_heads=3),
    "replicate or tensor_parallel": lambda: new_attention(sharding_strategy=ROWS),
    "do not divide 1 key heads": lambda: new_attention(
        num_key_value_heads=1, sharding_strategy=TWO
    ),
    "no sharding strategy": lambda: new_attention().shard(DEVICES),
    "quant_config is not": lambda: new_attention(quant_config=object()),
    "from 1 to 4, got 5": lambda: nn.MoE([CPU], 8, 4, 5, 8),
    "ep_size must be 1": lambda: nn.MoE([CPU], 8, 4, 2, 8, ep_size=2),
    "only be sharded by tensor_parallel": lambda: divided(nn.MoE([CPU], 8, 4, 2, 8), ROWS),
    "only be sharded by replicate": lambda: divided(nn.MoEGate([CPU], 8, 4, 2, F32), TWO),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
