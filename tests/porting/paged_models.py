"""Runs a decoder of `max.nn` layers on scattered pages that start full of stale values."""

import numpy as np

from maxjax import DType, Graph, InferenceSession, TensorType
from maxjax.driver import Buffer
from maxjax.graph import nn
from maxjax.graph.nn.kv_cache import unflatten_ragged_attention_inputs
from tests.porting.layers import CPU

PAGE = 4
# How many tokens each of three sequences adds in each run: prompts, single tokens, several at once,
# and a mix that one of them sits out. Each crosses a page while it adds single tokens.
STEPS = [(7, 3, 10), (1, 1, 1), (1, 1, 1), (1, 1, 1), (3, 5, 2), (1, 0, 4)]
LENGTHS = np.sum(STEPS, 0)


def input_types(params):
    return [
        TensorType(DType.int64, ["total_seq_len"], CPU),
        TensorType(DType.uint32, ["input_row_offsets_len"], CPU),
        TensorType(DType.int64, ["return_n_logits"], CPU),
        *params.get_symbolic_inputs().flatten(),
    ]


def load_decoder(decoder, state):
    """A decoder that has `devices` is called as a `DistributedTransformer`."""
    decoder.load_state_dict(state)
    params = decoder.kv_params
    with Graph("decoder", input_types=input_types(params)) as graph:
        tokens, offsets, n_logits, *flat = graph.inputs
        caches = unflatten_ragged_attention_inputs(flat, n_devices=params.n_devices)
        shared = (None, caches) if hasattr(decoder, "devices") else caches
        graph.output(*decoder(tokens, *shared, n_logits, offsets))
    return InferenceSession().load(graph, weights_registry=decoder.state_dict())


def draw_texts(vocabulary):
    return [np.random.default_rng(n).integers(vocabulary, size=n) for n in LENGTHS]


def run_steps(model, params, texts, steps=STEPS, n_logits=1):
    """Yields for each run its results, and each sequence's number with its slice of new tokens."""
    rng, each = np.random.default_rng(0), -(-max(map(len, texts)) // PAGE)
    pages = rng.permutation(len(texts) * each).reshape(len(texts), each)
    stale = rng.choice([np.nan, np.inf, 1e4], (pages.size, *params.shape_per_block))
    pools = [Buffer.from_numpy(stale.astype(params.dtype.dtype)).to(x) for x in params.devices]
    held = np.zeros(len(texts), int)
    for counts in steps:
        (batch,), ends = np.nonzero(counts), held + counts
        parts = [(i, slice(held[i], ends[i])) for i in batch]
        table = np.where(np.arange(each) * PAGE < ends[:, None], pages, pages.size)
        table = table[batch, : -(-ends.max() // PAGE)].astype(np.uint32)
        hints = np.array([[max(counts), ends.max()]], np.uint32), np.zeros(4, np.int64)
        cache = [x for pool in pools for x in (pool, held[batch].astype(np.uint32), table, *hints)]
        tokens = np.concatenate([texts[i][new] for i, new in parts])
        offsets = np.cumsum([0, *(ends - held)[batch]]).astype(np.uint32)
        results = model(tokens, offsets, np.array([n_logits]), *cache)
        yield [result.to_numpy() for result in results], parts
        held = ends


def assert_logits(model, params, texts, expected, steps=STEPS):
    """The model returns all its logits. `expected` has those of each whole text."""
    for (last, every, _), parts in run_steps(model, params, texts, steps):
        rows = [expected[i][new] for i, new in parts]
        np.testing.assert_allclose(every, np.concatenate(rows), rtol=0, atol=1e-4)
        np.testing.assert_allclose(last, [own[-1] for own in rows], rtol=0, atol=1e-4)


def llama(sizes, params, rope, is_parallel, attention_options=None, **options):
    """`sizes` are the vocabulary, the width, the heads and the units."""
    (words, width, heads, units), dtype, devices = sizes, params.dtype, params.devices

    def parts(attention_class):
        attention = attention_class(
            rope=rope,
            num_attention_heads=heads,
            num_key_value_heads=params.n_kv_heads,
            hidden_size=width,
            kv_params=params,
            devices=devices,
            dtype=dtype,
            **attention_options or {},
        )
        norms = nn.RMSNorm(width, dtype), nn.RMSNorm(width, dtype)
        return attention, nn.MLP(dtype, None, width, units, devices), *norms

    layers, norm = range(params.num_layers), nn.RMSNorm(width, dtype)
    options.setdefault("return_logits", nn.ReturnLogits.ALL)
    if is_parallel:
        attention = nn.TensorParallelAttentionWithRope
        blocks = [nn.DistributedTransformerBlock(*parts(attention), devices) for _ in layers]
        head = nn.ColumnParallelLinear(width, words, dtype, devices)
        embedding = nn.VocabParallelEmbedding(words, width, dtype, devices)
        return nn.DistributedTransformer(
            width, heads, blocks, norm, head, embedding, params, devices, rope, **options
        )
    multiplier = options.pop("residual_multiplier", 1.0)
    blocks = [nn.TransformerBlock(*parts(nn.AttentionWithRope), multiplier) for _ in layers]
    head, embedding = nn.Linear(width, words, dtype, CPU), nn.Embedding(words, width, dtype, CPU)
    return nn.Transformer(width, heads, blocks, norm, head, embedding, params, rope, **options)
