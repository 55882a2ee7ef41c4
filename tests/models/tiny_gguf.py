"""Writes a model of `transformers` as a GGUF file, by llama.cpp's conventions."""

import json

import gguf
import numpy as np


def _weights(model):
    """Yields views of the parameters. The experts' gate and up projections are apart in a file."""
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(weight, 2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("_proj"), weight


def save_gguf(path, model, tokenizer, encoding, divisors=None, keys=None, edit=None):
    """Also rounds the model's weights to those that the file stands for.

    `keys` are added under the architecture's name, and `edit` may change the dict of tensors.
    """
    config, kind = model.config, model.config.model_type.removesuffix("_text").replace("_", "")
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if kind == "gemma3":
        writer.add_sliding_window(config.sliding_window)
    if kind == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    special = tokenizer.get_added_tokens_decoder()
    writer.add_token_types([3 if number in special else 1 for number in range(len(tokens))])
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(config.eos_token_id)
    for key, value in (keys or {}).items():
        name = key if key.startswith("tokenizer.") else f"{kind}.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {} if divisors is None else {"rope_freqs.weight": divisors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, weight in _weights(model):
        if kind == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            blocks = gguf.quantize(np.ascontiguousarray(weight), encoding)
            weight[:] = gguf.dequantize(blocks, encoding)
            weight = blocks
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = weight.reshape(-1, 2, config.head_dim // 2, *weight.shape[1:])
            weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
        tensors[names.get_name(name, [".weight", ".bias"])] = weight
    if edit:
        edit(tensors)
    for name, x in tensors.items():
        writer.add_tensor(name, x, raw_dtype=encoding if x.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
