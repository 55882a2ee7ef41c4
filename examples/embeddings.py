"""Embeds sentences with a BERT encoder, and prints how similar each pair is."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from _common import (
    Config,
    fail,
    first_line,
    load_config,
    load_into,
    load_tokenizer,
    model_folder,
    open_weights,
    optional_config,
    read_file,
    require,
    use_compilation_cache,
)
from tokenizers import Tokenizer, normalizers

from maxjax import DType, MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SENTENCES = [
    "A dog is chasing a ball across the park.",
    "The puppy runs after its toy on the grass.",
    "Interest rates rose again this quarter.",
]

# From the names in a checkpoint to those of the modules below.
RENAMES = {
    r"^(bert\.)?(embeddings|encoder)\.": "",
    r"^layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "from_heads",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "to_hidden",
    r"output\.dense": "from_hidden",
    r"output\.LayerNorm": "mlp_norm",
    r"^LayerNorm": "norm",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}

# The one value of each option that is implemented here.
IMPLEMENTED = {
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "quantization_config": None,
}

# The heads of BERT's other tasks, and a table that counts from 0.
IDLE_TENSORS = r"(bert\.)?(pooler\..*|embeddings\.position_ids)|(cls|classifier|qa_outputs)\..*"


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.heads = config["num_attention_heads"]
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.from_heads = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.to_hidden = nn.Linear(width, config["intermediate_size"])
        self.from_hidden = nn.Linear(config["intermediate_size"], width)
        self.mlp_norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            projection(x).reshape([batch, length, self.heads, width // self.heads])
            for projection in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, mask=visible)
        x = self.attention_norm(x + self.from_heads(mixed.reshape(x.shape)))
        return self.mlp_norm(x + self.from_hidden(F.gelu(self.to_hidden(x))))


class SentenceEncoder(nn.Module):
    """BERT, then the mean over each sentence's tokens, scaled to length 1."""

    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], dim=width)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], dim=width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], dim=width)
        self.norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Takes `[batch, length]` token ids, and a mask that is 0 for padding and 1 elsewhere."""
        x = self.word_embeddings(tokens) + self.token_type_embeddings.weight[0]
        x = self.norm(x + self.position_embeddings.weight[: tokens.shape[1]])
        visible = (mask != 0)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, visible)
        # The sum points the same way as the mean.
        total = F.sum(x * mask.cast(x.dtype)[..., None], axis=1, keepdims=False)
        return total / F.sqrt(F.sum(total * total)).clip(min=1e-12)

    def compiled(self) -> nn.CompiledModule:
        tokens = TensorType(DType.int64, ["batch", "length"], self.norm.weight.device)
        return self.compile(tokens, tokens)


def renamed(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def check_pooling(folder: Path) -> None:
    """Refuses a sentence-transformers model that does more than take the mean of the tokens."""
    steps = [{"type": "Pooling", "path": "1_Pooling"}]
    if (listing := folder / "modules.json").exists():
        steps = read_file(listing, lambda path: list(map(Config, json.loads(path.read_bytes()))))
    for step in steps:
        if (kind := step["type"].rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            fail(f"this example does not apply the {kind} step in the model's modules.json.")
        if kind == "Pooling":
            pooling = optional_config(folder / step["path"], "config.json")
            modes = {x: x == "pooling_mode_mean_tokens" for x in pooling if "pooling_mode_" in x}
            require(pooling, modes | {"pooling_mode": "mean"})


def load_encoder(folder: Path) -> SentenceEncoder:
    config = load_config(folder)
    if (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
        fail(f"{folder} must hold a BERT model with GELU, got {config.get('model_type')!r}.")
    require(config, IMPLEMENTED)
    check_pooling(folder)
    with F.lazy():
        encoder = SentenceEncoder(config)
    load_into(encoder, open_weights(folder), renamed, IDLE_TENSORS)
    return encoder


def load_batch_tokenizer(folder: Path) -> Tokenizer:
    """Returns a tokenizer that truncates as the model was trained to, and evens out a batch."""
    limit = load_config(folder)["max_position_embeddings"]
    own = optional_config(folder, "sentence_bert_config.json")
    tokenizer = load_tokenizer(folder)
    if own.get("do_lower_case"):
        steps = (x for x in (normalizers.Lowercase(), tokenizer.normalizer) if x is not None)
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    tokenizer.enable_truncation(min(limit, own.get("max_seq_length") or limit))
    tokenizer.enable_padding()
    return tokenizer


def tokenize(tokenizer: Tokenizer, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    encodings = tokenizer.encode_batch(sentences)
    tokens = np.array([encoding.ids for encoding in encodings], np.int64)
    return tokens, np.array([encoding.attention_mask for encoding in encodings], np.int64)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=DEFAULT_SENTENCES)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--save", metavar="FILE", help="also write the compiled model to a file")
    options = parser.parse_args(arguments)
    folder = model_folder(options.model)
    try:
        model = load_encoder(folder).compiled()
        embeddings = model(*tokenize(load_batch_tokenizer(folder), options.sentences))
        if options.save:
            model.save(options.save)
    except (MaxjaxError, OSError) as error:
        fail(first_line(error))
    for row, sentence in zip((embeddings @ embeddings.T).tolist(), options.sentences, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


if __name__ == "__main__":
    use_compilation_cache()
    main()
