"""Llama as a program for MAX: `python -m maxjax examples/max_style_llama.py PROMPT...`.

Nothing here names maxjax. The model is made of `max.nn` layers, and one graph serves both prompts
and decoding: the new tokens of all requests lie end to end, and their keys and values are in a
paged cache. With `--devices 3`, each has a third of the heads, the units and the vocabulary.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from huggingface_hub import snapshot_download
from max import nn
from max.driver import Buffer, accelerator_count
from max.dtype import DType
from max.engine import InferenceSession
from max.graph import DeviceRef, Graph, TensorType, ops
from max.graph.weights import load_weights
from max.kv_cache import load_kv_manager
from max.nn.kv_cache import unflatten_ragged_attention_inputs
from tokenizers import Tokenizer

FLOAT, HOST = DType.float32, DeviceRef.CPU()
PROMPTS = ["The capital of France is", "Once upon a time, in a town by the sea,", "1, 2, 3,"]
CACHE_BYTES = 2**31
# What the model below takes for granted. A configuration that says otherwise is refused.
ASSUMED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def read_config(folder):
    config = json.loads((folder / "config.json").read_text())
    for key, only in ASSUMED.items():
        if config.get(key, only) != only:
            raise ValueError(f"{key} must be {only!r}, got {config[key]!r}")
    heads = config["num_attention_heads"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config["rope"] = {"rope_theta": config.get("rope_theta", 10000.0), **rope}
    return SimpleNamespace(**{"num_key_value_heads": heads, "tie_word_embeddings": False, **config})


def rotary_embedding(config, longest):
    rope, scaling = config.rope, None
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
        factors = (rope[key] for key in ("factor", "low_freq_factor", "high_freq_factor"))
        scaling = nn.Llama3RopeScalingParams(*factors, rope["original_max_position_embeddings"])
    elif kind != "default":
        raise ValueError(f"rope_type must be 'default' or 'llama3', got {kind!r}")
    sizes = config.hidden_size, config.num_attention_heads, rope["rope_theta"], longest
    return nn.Llama3RotaryEmbedding(
        *sizes, config.head_dim, interleaved=False, scaling_params=scaling
    )


# The matrices keep the checkpoint's dtype. From the embeddings on, all else is float32.
class Embedding(nn.Embedding):
    def __call__(self, tokens):
        return super().__call__(tokens).cast(FLOAT)


class ParallelEmbedding(nn.VocabParallelEmbedding):
    def __call__(self, tokens, signals):
        return [rows.cast(FLOAT) for rows in super().__call__(tokens, signals)]


def norm(config):
    return nn.RMSNorm(config.hidden_size, FLOAT, config.rms_norm_eps)


def parts_of_block(attention_class, config, dtype, cache, rope):
    attention = attention_class(
        rope=rope,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        hidden_size=config.hidden_size,
        kv_params=cache,
        devices=cache.devices,
        dtype=dtype,
    )
    mlp = nn.MLP(dtype, None, config.hidden_size, config.intermediate_size, cache.devices)
    return attention, mlp, norm(config), norm(config)


class Llama(nn.Transformer):
    def __init__(self, config, dtype, cache, rope):
        width, words, (device,) = config.hidden_size, config.vocab_size, cache.devices
        blocks = [
            nn.TransformerBlock(*parts_of_block(nn.AttentionWithRope, config, dtype, cache, rope))
            for _ in range(config.num_hidden_layers)
        ]
        embedding = Embedding(words, width, dtype, device)
        head = nn.Linear(width, words, dtype, device)
        if config.tie_word_embeddings:
            head.set_shared_weight("weight", embedding.weight)
        parts = blocks, norm(config), head, embedding
        super().__init__(width, config.num_attention_heads, *parts, cache, rope)


class ParallelLlama(nn.DistributedTransformer):
    def __init__(self, config, dtype, cache, rope):
        width, words, devices = config.hidden_size, config.vocab_size, cache.devices
        attention = nn.TensorParallelAttentionWithRope
        blocks = [
            nn.DistributedTransformerBlock(
                *parts_of_block(attention, config, dtype, cache, rope), devices
            )
            for _ in range(config.num_hidden_layers)
        ]
        embedding = ParallelEmbedding(words, width, dtype, devices)
        tied = embedding.weight if config.tie_word_embeddings else None
        head = nn.ColumnParallelLinear(width, words, dtype, devices, tied)
        parts = blocks, norm(config), head, embedding
        super().__init__(width, config.num_attention_heads, *parts, cache, devices, rope)


def build_graph(llama, signals):
    """The graph takes tokens, offsets, a count of logits, the signals and the cache."""
    cache, device, count = llama.kv_params, signals.devices[0], len(signals.devices)
    types = [
        TensorType(DType.int64, ["total_seq_len"], device),
        TensorType(DType.uint32, ["input_row_offsets_len"], device),
        TensorType(DType.int64, ["return_n_logits"], HOST),
        *signals.input_types(),
        *cache.get_symbolic_inputs().flatten(),
    ]
    with Graph("llama", input_types=types) as graph:
        tokens, offsets, n_logits, *rest = graph.inputs
        caches = unflatten_ragged_attention_inputs(rest[count:], n_devices=count)
        shared = (caches[0],) if count == 1 else (rest[:count], caches)
        (logits,) = llama(tokens, *shared, n_logits, offsets)
        graph.output(ops.argmax(logits, axis=-1))
    return graph


class Tokens(list):
    """A request's ids. The cache has the first `processed_length` of them."""

    processed_length = 0

    @property
    def active_length(self):
        return len(self) - self.processed_length


@dataclass
class Request:
    request_id: int
    tokens: Tokens


class Generator:
    """A loaded model, and a cache for `batch` requests of up to `longest` tokens."""

    def __init__(self, folder, devices, batch, longest):
        config, self.device = read_config(folder), devices[0]
        ends = getattr(config, "eos_token_id", None)
        self.ends = ends if isinstance(ends, list) else [ends]
        state = {}
        for name, weight in load_weights(sorted(folder.glob("model*.safetensors"))).items():
            data = weight.data()
            state[name.removeprefix("model.")] = data.astype(FLOAT) if "norm" in name else data
        sizes = config.num_key_value_heads, config.head_dim, config.num_hidden_layers
        cache, rope = nn.KVCacheParams(FLOAT, *sizes, devices), rotary_embedding(config, longest)
        kind = Llama if len(devices) == 1 else ParallelLlama
        llama = kind(config, state["embed_tokens.weight"].dtype, cache, rope)
        llama.load_state_dict(state, weight_alignment=1)

        signals = nn.Signals(devices)
        session = InferenceSession(devices=[device.to_device() for device in devices])
        self.model = session.load(build_graph(llama, signals), weights_registry=llama.state_dict())
        self.manager = load_kv_manager(cache, batch, longest, session, CACHE_BYTES)
        self.fixed_inputs = Buffer.from_numpy(np.array([1], np.int64)), *signals.buffers()

    def step(self, requests):
        """Reads the tokens that the cache lacks, and gives each request its likeliest next one."""
        for request in requests:
            self.manager.alloc(request, 0)
        new = [request.tokens[request.tokens.processed_length :] for request in requests]
        ragged = np.concatenate(new, dtype=np.int64), np.cumsum([0, *map(len, new)], dtype="uint32")
        (best,) = self.model.execute(
            *(Buffer.from_numpy(array).to(self.device.to_device()) for array in ragged),
            *self.fixed_inputs,
            *self.manager.runtime_inputs([requests]),
        )
        for request, (token,) in zip(requests, best.to_numpy().tolist(), strict=True):
            request.tokens.processed_length = len(request.tokens)
            request.tokens.append(token)
        self.manager.step([requests])

    def generate(self, prompts, count):
        """Returns up to `count` new ids for each list of ids. A text that ends leaves the batch."""
        running = requests = [Request(i, Tokens(ids)) for i, ids in enumerate(prompts)]
        with self.manager.reserve([requests]):
            for _ in range(count):
                self.step(running)
                if not (running := [x for x in running if x.tokens[-1] not in self.ends]):
                    break
        return [x.tokens[len(ids) :] for x, ids in zip(requests, prompts, strict=True)]


def reference(folder, prompts, count):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    options = {"max_new_tokens": count, "do_sample": False}
    return [model.generate(torch.tensor([x]), **options)[0, len(x) :].tolist() for x in prompts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--devices", type=int, default=1, help="they must divide the key heads")
    parser.add_argument("--compare", action="store_true", help="with the tokens of transformers")
    options = parser.parse_args()

    folder, count = Path(options.model), options.max_new_tokens
    if not folder.is_dir():
        files = ["model*.safetensors", "config.json", "tokenizer.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
    if not all(prompts) or count < 1:
        parser.error("each prompt needs a token, and --max-new-tokens must be 1 or more")
    kind = DeviceRef.GPU if accelerator_count() else DeviceRef.CPU
    devices = [kind(i) for i in range(options.devices)]
    try:
        generator = Generator(folder, devices, len(prompts), max(map(len, prompts)) + count)
    except ValueError as error:
        parser.error(str(error))
    results = generator.generate(prompts, count)
    for prompt, ids in zip(options.prompts, results, strict=True):
        print(f"{prompt}{tokenizer.decode(ids)}\n")
    if options.compare:
        if results != reference(folder, prompts, count):
            raise SystemExit("the tokens differ from those of transformers")
        print("the tokens are those of transformers")


if __name__ == "__main__":
    main()
