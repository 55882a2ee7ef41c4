"""A BERT encoder as a program for MAX: `python -m maxjax examples/max_style_bert.py SENTENCE...`.

Nothing here names maxjax. The model is made of `max.nn` layers, and its weights come straight from
a safetensors file. With `--devices 4`, each device holds a quarter of the heads and of the units.
"""

import argparse
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from huggingface_hub import snapshot_download
from max import nn
from max.driver import accelerator_count
from max.dtype import DType
from max.engine import InferenceSession
from max.graph import DeviceRef, Graph, ShardingStrategy, TensorType, ops
from max.graph.weights import load_weights
from max.nn.transformer.distributed_transformer import forward_sharded_layers
from tokenizers import Tokenizer

FLOAT = DType.float32
SENTENCES = ["A dog chases a ball.", "The puppy runs after its toy.", "Interest rates rose again."]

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
}

# The heads of BERT's other tasks, and a table that counts from 0.
IDLE_TENSORS = r"pooler\.|position_ids|^(cls|classifier|qa_outputs)\."


class Sharded:
    """Takes a value on each device, and gives each to that device's part of a layer."""

    def __init__(self, layer, strategy, devices):
        layer.sharding_strategy = strategy
        self.parts = layer.shard(devices)

    def __call__(self, xs):
        return forward_sharded_layers(self.parts, xs)


class Block(nn.Module):
    def __init__(self, config, devices):
        width, units, n = config.hidden_size, config.intermediate_size, len(devices)
        self.head_dim = width // config.num_attention_heads
        self.allreduce = nn.Allreduce(n)
        rows, columns = ShardingStrategy.rowwise(n), ShardingStrategy.columnwise(n)
        self.on = SimpleNamespace()
        for name, inputs, outputs, strategy in [
            ("query", width, width, rows),
            ("key", width, width, rows),
            ("value", width, width, rows),
            ("from_heads", width, width, columns),
            ("to_hidden", width, units, rows),
            ("from_hidden", units, width, columns),
        ]:
            layer = nn.Linear(inputs, outputs, FLOAT, devices[0], has_bias=True)
            self.add(name, layer, strategy, devices)
        for name in ("attention_norm", "mlp_norm"):
            layer = nn.LayerNorm(width, devices, FLOAT, config.layer_norm_eps)
            self.add(name, layer, ShardingStrategy.replicate(n), devices)

    def add(self, name, layer, strategy, devices):
        """The whole layer is the child, which the state dict names. Its parts do the work."""
        setattr(self, name, layer)
        setattr(self.on, name, Sharded(layer, strategy, devices))

    def attend(self, query, key, value, bias):
        batch, length, width = query.shape
        query, key, value = (
            x.reshape([batch, length, width // self.head_dim, self.head_dim]).transpose(1, 2)
            for x in (query, key, value)
        )
        shares = ops.softmax(query @ key.transpose(2, 3) * self.head_dim**-0.5 + bias)
        return (shares @ value).transpose(1, 2).reshape([batch, length, width])

    def __call__(self, xs, biases, signals):
        on = self.on
        mixed = list(map(self.attend, on.query(xs), on.key(xs), on.value(xs), biases))
        changes = self.allreduce(on.from_heads(mixed), signals)
        xs = on.attention_norm(list(map(ops.add, xs, changes)))
        changes = self.allreduce(on.from_hidden(list(map(ops.gelu, on.to_hidden(xs)))), signals)
        return on.mlp_norm(list(map(ops.add, xs, changes)))


class SentenceEncoder(nn.Module):
    """BERT, then the mean over each sentence's tokens, scaled to length 1."""

    def __init__(self, config, devices):
        width, self.devices = config.hidden_size, devices
        self.word_embeddings = nn.VocabParallelEmbedding(config.vocab_size, width, FLOAT, devices)
        self.position_embeddings, self.token_type_embeddings = (
            nn.Embedding(rows, width, FLOAT, devices[0])
            for rows in (config.max_position_embeddings, config.type_vocab_size)
        )
        self.norm = nn.LayerNorm(width, devices, FLOAT, config.layer_norm_eps)
        self.norms = Sharded(self.norm, ShardingStrategy.replicate(len(devices)), devices)
        self.layers = nn.LayerList(
            [Block(config, devices) for _ in range(config.num_hidden_layers)]
        )

    def __call__(self, tokens, mask, *signals):
        positions, types = self.position_embeddings.weight, self.token_type_embeddings.weight
        xs = [
            x + types.to(x.device)[0] + positions.to(x.device)[: tokens.shape[1]]
            for x in self.word_embeddings(tokens, signals)
        ]
        xs = self.norms(xs)
        masks = [mask.to(device).cast(FLOAT) for device in self.devices]
        biases = [(own[:, None, None, :] - 1) * 1e9 for own in masks]
        for layer in self.layers:
            xs = layer(xs, biases, signals)
        # The sum points the same way as the mean.
        total = ops.sum(xs[0] * ops.unsqueeze(masks[0], -1), axis=1)
        return ops.squeeze(total * ops.rsqrt(ops.sum(total * total)), 1)


def renamed(name):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_encoder(folder, config, signals):
    """Returns a model of token ids, a mask that is 0 for padding, and the signals' buffers."""
    encoder = SentenceEncoder(config, signals.devices)
    weights = load_weights([folder / "model.safetensors"])
    state = {renamed(name): weight.data().astype(FLOAT) for name, weight in weights.items()}
    state = {name: x for name, x in state.items() if not re.search(IDLE_TENSORS, name)}
    encoder.load_state_dict(state, weight_alignment=1)
    tokens = TensorType(DType.int64, ["batch", "length"], signals.devices[0])
    graph = Graph("bert", encoder, [tokens, tokens, *signals.input_types()])
    session = InferenceSession(devices=[device.to_device() for device in signals.devices])
    return session.load(graph, weights_registry=encoder.state_dict(auto_initialize=False))


def reference(folder, tokens, mask):
    import torch
    import transformers

    tokens, mask = torch.from_numpy(tokens), torch.from_numpy(mask)
    hidden = transformers.AutoModel.from_pretrained(folder).float()(tokens, mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1)).detach().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--devices", type=int, default=1, help="how many share the model")
    parser.add_argument("--compare", action="store_true", help="with transformers' embeddings")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["model.safetensors", "config.json", "tokenizer.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
    if options.devices < 1 or config.num_attention_heads % options.devices:
        parser.error(f"--devices must divide the {config.num_attention_heads} heads")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(config.max_position_embeddings)
    encodings = tokenizer.encode_batch(options.sentences)
    tokens = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)

    kind = DeviceRef.GPU if accelerator_count() else DeviceRef.CPU
    signals = nn.Signals([kind(i) for i in range(options.devices)])
    (result,) = load_encoder(folder, config, signals).execute(tokens, mask, *signals.buffers())
    embeddings = result.to_numpy()
    for row, sentence in zip(embeddings @ embeddings.T, options.sentences, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)
    if options.compare:
        difference = abs(embeddings - reference(folder, tokens, mask)).max()
        print(f"largest difference from the embeddings of transformers: {difference:.2e}")


if __name__ == "__main__":
    main()
