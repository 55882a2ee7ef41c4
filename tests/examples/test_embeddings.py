import json

import embeddings
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from maxjax import InferenceSession

WORDS = ["[PAD]", "[UNK]", "a", "dog", "cat", "runs", "sleeps"]


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=12,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=20,
        max_position_embeddings=32,
    )
    model = transformers.BertModel(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


@pytest.fixture(scope="module")
def folder(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    bert.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 16}))
    return folder


def reference(bert, tokens, mask):
    tokens, mask = torch.tensor(tokens), torch.tensor(mask)
    with torch.no_grad():
        hidden = bert(input_ids=tokens, attention_mask=mask).last_hidden_state
    mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return torch.nn.functional.normalize(mean).numpy()


def padded_batch(lengths):
    tokens = np.random.default_rng(0).integers(len(WORDS), size=(len(lengths), max(lengths)))
    return tokens, (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)


def test_one_compiled_model_matches_transformers_at_each_size(bert, folder):
    model = embeddings.load_encoder(folder).compiled()
    for batch in map(padded_batch, [[32], [5, 2, 1]]):
        np.testing.assert_allclose(model(*batch), reference(bert, *batch), atol=1e-5)


def test_the_command_prints_similarities_and_saves_the_model(bert, folder, tmp_path, capsys):
    sentences, path = ["a dog runs", "cat " * 40], tmp_path / "bert.maxjax"
    embeddings.main([*sentences, "--model", str(folder), "--save", str(path)])
    first, second = (reference(bert, [ids], [[1] * len(ids)])[0] for ids in ([2, 3, 5], [4] * 16))
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    want = [[1, first @ second], [first @ second, 1]]
    np.testing.assert_allclose(np.array(rows, float), want, atol=0.0051)
    batch = padded_batch([3, 7, 4])
    (got,) = InferenceSession().load(path)(*batch)
    np.testing.assert_allclose(got, reference(bert, *batch), atol=1e-5)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(SystemExit, match=r"must hold a BERT model.*'gpt2'"):
        embeddings.main(["--model", str(tmp_path)])
