"""Writes a model of `transformers` as a GGUF file, by llama.cpp's conventions."""

import gguf
import numpy as np


def save_gguf(path, model, tokenizer, encoding, divisors=None, keys=None, edit=None):
    """Also rounds the model's weights to those that the file stands for.

    `keys` are added under the architecture's name, and `edit` may change the dict of tensors.
    """
    config, kind = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokens = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    writer.add_eos_token_id(config.eos_token_id)
    for key, value in (keys or {}).items():
        writer.add_key_value(f"{kind}.{key}", value, gguf.GGUFValueType.get_type(value))
    tensors = {} if divisors is None else {"rope_freqs.weight": divisors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if weight.ndim == 2:
            blocks = gguf.quantize(weight, encoding)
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
