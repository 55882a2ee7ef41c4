"""Writes a model of `transformers` as a GGUF file, by llama.cpp's conventions."""

import gguf
import numpy as np


def save_gguf(path, model, tokenizer, encoding, divisors=None):
    """Also rounds the model's weights to those that the file stands for."""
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
    if divisors is not None:
        writer.add_tensor("rope_freqs.weight", divisors)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight, stored = parameter.detach().numpy(), None
        if weight.ndim == 2:
            blocks, stored = gguf.quantize(weight, encoding), encoding
            weight[:] = gguf.dequantize(blocks, encoding)
            weight = blocks
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[-1])
            weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
