"""A small random Llama in a folder, and the same model in NumPy."""

import json

import numpy as np
import scipy.special
import tokenizers
from safetensors.numpy import save_file

END, POISON, WIDTH, HEAD = 256, 255, 32, 16
CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 600,
    "eos_token_id": END,
}
SHAPES = {
    "embed_tokens": (257, WIDTH),
    "lm_head": (257, WIDTH),
    "norm": (WIDTH,),
    **{f"layers.0.{x}_layernorm": (WIDTH,) for x in ("input", "post_attention")},
    **{f"layers.0.self_attn.{x}_proj": (HEAD if x in "kv" else WIDTH, WIDTH) for x in "qkvo"},
    **{f"layers.0.mlp.{x}_proj": (48, WIDTH) for x in ("gate", "up")},
    "layers.0.mlp.down_proj": (WIDTH, 48),
}
_rng = np.random.default_rng(0)
WEIGHTS = {name: _rng.normal(0, 0.5, shape).astype("f4") for name, shape in SHAPES.items()}
# A text that has this token gives NaN, and the model itself never chooses it.
WEIGHTS["embed_tokens"][POISON], WEIGHTS["lm_head"][POISON] = np.nan, 0
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def byte_tokenizer():
    """One token for each byte, so that any character beyond ASCII takes several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def save(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_file({f"{name}.weight": x for name, x in WEIGHTS.items()}, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def logprobs(tokens):
    """Returns those after each token, in float64."""
    own = {name.split(".")[-1]: x.astype("f8") for name, x in WEIGHTS.items()}

    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * own[name]

    def turned(x):
        first, second = np.split(x.reshape(len(x), -1, HEAD), 2, -1)
        angles = np.arange(len(x))[:, None, None] * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD)
        pairs = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = own["embed_tokens"][tokens]
    query, key, value = (normed(x, "input_layernorm") @ own[f"{n}_proj"].T for n in "qkv")
    scores = turned(query).swapaxes(0, 1) @ turned(key)[:, 0].T / HEAD**0.5
    weights = scipy.special.softmax(np.where(np.tri(len(x)), scores, -np.inf), -1)
    x = x + (weights @ value).swapaxes(0, 1).reshape(x.shape) @ own["o_proj"].T
    gate, up = (normed(x, "post_attention_layernorm") @ own[f"{n}_proj"].T for n in ("gate", "up"))
    x = x + gate * scipy.special.expit(gate) * up @ own["down_proj"].T
    return scipy.special.log_softmax(normed(x, "norm") @ own["lm_head"].T, -1)


def assert_right(prompt, result, is_greedy=True):
    rows = logprobs([*prompt, *result.tokens[:-1]])[len(prompt) - 1 :]
    chosen = rows[np.arange(len(rows)), result.tokens]
    np.testing.assert_allclose(result.logprobs, chosen, atol=1e-3)
    assert not is_greedy or (chosen > rows.max(-1) - 1e-3).all()
    assert END not in result.tokens[:-1]


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, 255, length).tolist()
