"""Decoders written as a model for MAX is: by subclassing its layers and calling its kernels."""

from maxjax import DType, Tensor
from maxjax import functional as F
from maxjax import nn as modules
from maxjax.experimental.nn.common_layers import functional_kernels, mlp, rotary_embedding
from maxjax.graph import ShardingStrategy, Weight, nn, ops
from maxjax.graph.nn import kernels
from maxjax.graph.nn.attention import MHAMaskVariant
from maxjax.graph.nn.kv_cache import unflatten_ragged_attention_inputs
from maxjax.graph.nn.moe import GateUpFormat, StackedMoE
from maxjax.graph.nn.transformer.distributed_transformer import (
    DistributedLogitsPostprocessMixin,
    forward_sharded_layers,
)
from tests.porting.layers import CPU, F32


def replicas(layer, devices):
    layer.sharding_strategy = ShardingStrategy.replicate(len(devices))
    return layer.shard(devices)


class Attention(nn.Module):
    """That of Qwen3, Gemma 3 or GPT-OSS. A call takes the number of its device."""

    def __init__(self, config, params, index, rope, new_norm):
        self.params, self.rope, n = params, rope, params.n_devices
        kinds = getattr(config, "layer_types", None)
        is_local = bool(kinds) and kinds[index] == "sliding_attention"
        self.mask = MHAMaskVariant("4" if is_local else "0")
        self.window, self.heads = config.sliding_window or -1, config.num_attention_heads // n
        width, has_bias, self.parts = config.hidden_size, config.attention_bias, {}
        queries, keys = (x * params.head_dim for x in (self.heads * n, params.n_kv_heads))
        rows, columns = ShardingStrategy.rowwise(n), ShardingStrategy.columnwise(n)
        for name, size in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
            self.add(name, nn.Linear(width, size, F32, CPU, has_bias), rows)
        self.add("o_proj", nn.Linear(queries, width, F32, CPU, has_bias), columns)
        if config.model_type == "gpt_oss":
            self.add("sinks", Weight("sinks", F32, [config.num_attention_heads], CPU), rows)
        else:
            for name in ("q_norm", "k_norm"):
                self.add(name, new_norm(params.head_dim), ShardingStrategy.replicate(n))

    def add(self, name, member, strategy):
        setattr(self, name, member)
        member.sharding_strategy = strategy
        self.parts[name] = member.shard(self.params.devices)

    def __call__(self, device, layer, x, cache, offsets):
        own = {name: parts[device] for name, parts in self.parts.items()}
        params, rows = self.params, x.shape[0]
        projections = [own[f"{letter}_proj"] for letter in "qkv"]
        wqkv = ops.concat([each.weight for each in projections])
        bias = projections[0].bias and ops.concat([each.bias for each in projections])
        query = kernels.fused_qkv_ragged_matmul(
            params, x, offsets, wqkv, cache, layer, self.heads, bias
        ).reshape((-1, self.heads, params.head_dim))
        if norm := own.get("k_norm"):
            gamma, query = norm.weight.cast(params.dtype), own["q_norm"](query)
            kernels.rms_norm_key_cache(
                params, cache, gamma, norm.eps, layer, rows, offsets, norm.weight_offset
            )
        table = ops.cast(self.rope.freqs_cis, query.dtype).to(query.device)
        query = kernels.fused_qk_ragged_rope(params, query, offsets, cache, table, layer, False)
        options = self.mask, params.head_dim**-0.5, self.window, own.get("sinks")
        mixed = kernels.flash_attention_ragged(params, query, offsets, cache, layer, *options)
        return own["o_proj"](mixed.reshape([rows, -1]))


class SoftmaxGate(nn.MoEGate):
    def __call__(self, x):
        chosen, scores = super().__call__(x)
        return chosen, ops.softmax(scores)


class BiasedGate(SoftmaxGate):
    def __init__(self, devices, hidden_dim, num_experts, num_experts_per_token, dtype):
        super().__init__(devices, hidden_dim, num_experts, num_experts_per_token, dtype)
        self.gate_score = nn.Linear(hidden_dim, num_experts, dtype, devices[0], has_bias=True)


class ClampedExperts(StackedMoE):
    """GPT-OSS's experts."""

    def __init__(self, config, devices, moe_dim, is_sharding=False):
        def activation(gate, up):
            gate = nn.clamp(gate, max=config.swiglu_limit)
            up = nn.clamp(up, -config.swiglu_limit, config.swiglu_limit)
            return (up + 1) * gate * ops.sigmoid(gate * 1.702)

        self.config = config
        sizes = config.hidden_size, config.num_local_experts, config.num_experts_per_tok, moe_dim
        options = BiasedGate, F32, GateUpFormat.INTERLEAVED, activation, True
        super().__init__(devices, *sizes, *options, is_sharding=is_sharding)

    def _create_sharded_instance(self, device, sharded_moe_dim, sharded_shared_dim):
        return ClampedExperts(self.config, [device], sharded_moe_dim, is_sharding=True)


def feed_forward(config, devices):
    width, units = config.hidden_size, config.intermediate_size
    if config.model_type == "gpt_oss":
        return ClampedExperts(config, devices, units)
    if config.model_type == "qwen3_moe":
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return nn.MoE(devices, width, *sizes, SoftmaxGate, dtype=F32)
    activation = "gelu_tanh" if config.model_type == "gemma3_text" else "silu"
    return nn.MLP(F32, None, width, units, devices, activation_function=activation)


class Block(nn.Module):
    def __init__(self, config, params, index, rope, new_norm):
        devices, names = params.devices, ["input_layernorm", "post_attention_layernorm"]
        self.self_attn = Attention(config, params, index, rope, new_norm)
        self.mlp, self.allreduce = feed_forward(config, devices), nn.Allreduce(len(devices))
        self.mlp.sharding_strategy = ShardingStrategy.tensor_parallel(len(devices))
        self.mlps, self.is_gemma = self.mlp.shard(devices), config.model_type == "gemma3_text"
        names += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * self.is_gemma
        for name in names:
            setattr(self, name, new_norm(config.hidden_size))
        self.norms = [replicas(getattr(self, name), devices) for name in names]

    def __call__(self, layer, xs, caches, offsets):
        def attend(xs):
            return [self.self_attn(i, layer, x, caches[i], offsets[i]) for i, x in enumerate(xs)]

        norms = iter(self.norms)
        for branch in (attend, lambda xs: forward_sharded_layers(self.mlps, xs)):
            changes = self.allreduce(branch(forward_sharded_layers(next(norms), xs)))
            changes = forward_sharded_layers(next(norms), changes) if self.is_gemma else changes
            xs = list(map(ops.add, xs, changes))
        return xs


def rotary(config, settings):
    sizes = config.hidden_size, config.num_attention_heads, settings["rope_theta"], 64
    scaling = None
    if settings["rope_type"] == "yarn":
        keys = "factor", "beta_fast", "beta_slow", "original_max_position_embeddings", "truncate"
        scaling = nn.YarnScalingParams(*(settings[key] for key in keys))
    return nn.YarnRotaryEmbedding(*sizes, config.head_dim, None, False, scaling)


class Decoder(DistributedLogitsPostprocessMixin, nn.Module):
    """Qwen3, Qwen3-MoE, Gemma 3 or GPT-OSS, on one device or several."""

    return_logits = nn.ReturnLogits.ALL

    def __init__(self, config, params):
        is_gemma, width = config.model_type == "gemma3_text", config.hidden_size

        def new_norm(size):
            dtype = DType.bfloat16 if is_gemma else F32
            return nn.RMSNorm(size, dtype, config.rms_norm_eps, float(is_gemma))

        self.kv_params, self.devices = params, params.devices
        settings, self.gain = config.rope_parameters, width**0.5 if is_gemma else 1
        ropes = [rotary(config, settings)] * params.num_layers if not is_gemma else []
        ropes = ropes or [rotary(config, settings[kind]) for kind in config.layer_types]
        self.layers = nn.LayerList(
            [Block(config, params, i, rope, new_norm) for i, rope in enumerate(ropes)]
        )
        self.embed_tokens = nn.VocabParallelEmbedding(config.vocab_size, width, F32, self.devices)
        self.lm_head = nn.ColumnParallelLinear(width, config.vocab_size, F32, self.devices)
        self.norm = new_norm(width)
        self.norm_shards = replicas(self.norm, self.devices)

    def __call__(self, tokens, signals, caches, n_logits, offsets):
        xs = [x * self.gain for x in self.embed_tokens(tokens, signals)]
        offsets = [offsets.to(device) for device in self.devices]
        for index, block in enumerate(self.layers):
            xs = block(ops.constant(index, DType.uint32, CPU), xs, caches, offsets)
        return self._postprocess_logits(xs, offsets, n_logits, signals)


class Olmo2Attention(modules.Module):
    def __init__(self, config, params):
        self.params, self.heads, width = params, config.num_attention_heads, config.hidden_size
        keys = params.n_kv_heads * params.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            modules.Linear(width, size, bias=False) for size in (width, keys, keys, width)
        )
        self.q_norm, self.k_norm = (modules.RMSNorm(n, config.rms_norm_eps) for n in (width, keys))

    def forward(self, layer, x, cache, table, offsets):
        params, rows, kernels = self.params, x.shape[0], functional_kernels
        wqkv = F.concat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight])
        query = kernels.fused_qkv_ragged_matmul(params, x, offsets, wqkv, cache, layer, self.heads)
        assert isinstance(query, Tensor)
        norm = self.k_norm.weight, self.k_norm.eps
        kernels.rms_norm_key_cache(
            params, cache, *norm, layer, rows, offsets, 0, per_head_norm=False
        )
        query = self.q_norm(query).reshape([rows, self.heads, -1])
        query = kernels.fused_qk_ragged_rope(params, query, offsets, cache, table, layer, False)
        options = MHAMaskVariant.CAUSAL_MASK, params.head_dim**-0.5
        mixed = kernels.flash_attention_ragged(params, query, offsets, cache, layer, *options)
        return self.o_proj(mixed.reshape([rows, -1]))


class Olmo2Block(modules.Module):
    def __init__(self, config, params):
        self.self_attn = Olmo2Attention(config, params)
        self.mlp = mlp.MLP(config.hidden_size, config.intermediate_size)
        self.post_attention_layernorm = modules.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = modules.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, layer, x, *batch):
        x = x + self.post_attention_layernorm(self.self_attn(layer, x, *batch))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Olmo2(modules.Module):
    """It is a module of `max.experimental.nn`, whose `forward` gets the cache as Tensors."""

    def __init__(self, config, params):
        width, theta = config.hidden_size, config.rope_parameters["rope_theta"]
        self.rope = rotary_embedding.RotaryEmbedding(
            width, config.num_attention_heads, theta, 64, CPU, params.head_dim, False
        )
        self.embed_tokens = modules.Embedding(config.vocab_size, dim=width)
        self.layers = modules.ModuleList(
            Olmo2Block(config, params) for _ in range(params.num_layers)
        )
        self.norm = modules.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = modules.Linear(width, config.vocab_size, bias=False)

    def forward(self, tokens, offsets, n_logits, *flat):
        (cache,) = unflatten_ragged_attention_inputs(flat, n_devices=1)
        x = self.embed_tokens(tokens)
        for index, block in enumerate(self.layers):
            x = block(F.constant(index, DType.uint32, CPU), x, cache, self.rope.freqs_cis, offsets)
        logits = self.lm_head(self.norm(x))
        return F.gather(logits, offsets[1:] - 1, 0), logits, offsets
