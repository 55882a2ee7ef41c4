"""Random blocks, and GGUF files of them. The `gguf` library is the reference."""

import gguf
import numpy as np

# Where each encoding keeps its float16 factors.
_FACTORS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q2_K": [80, 82],
}
ENCODINGS = [name for name in _FACTORS if name != "Q2_K"]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def blocks(encoding, *shape):
    """Returns random bytes with small factors, some subnormal, and the floats they stand for."""
    kind = gguf.GGMLQuantizationType[encoding]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(shape)
    data = rng.integers(0, 256, (*shape[:-1], shape[-1] // elements, size), np.uint8)
    for start in _FACTORS[encoding]:
        factors = rng.normal(0, 1e-3, (*data.shape[:-1], 1)).astype(np.float16)
        data[..., start : start + 2] = factors.view(np.uint8)
    data = data.reshape(*shape[:-1], -1)
    return data, gguf.dequantize(data, kind)


def rounded(x, encoding):
    kind = gguf.GGMLQuantizationType[encoding]
    return gguf.dequantize(gguf.quantize(x, kind), kind)


def assert_product(got, x, matrix):
    """Checks `x @ matrix.T` to a few roundings of the terms' magnitudes."""
    x, matrix = x.astype(float), matrix.astype(float)
    assert got.shape == (*x.shape[:-1], len(matrix))
    bound = 1e-6 * (np.abs(x) @ np.abs(matrix).T)
    excess = np.abs(np.asarray(got) - x @ matrix.T) - bound  # 0 where every term is
    assert (excess <= 0).all(), excess.max()


def write_gguf(path, tensors):
    """Takes arrays, and pairs of an encoding and bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_token_list(["a", "é"])
    writer.add_token_scores([0.5, 2.0])
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
