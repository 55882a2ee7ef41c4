"""The real MiniLM, against transformers."""

import subprocess
import sys

import embeddings
import numpy as np
import pytest
import torch
import transformers

pytestmark = pytest.mark.download

BATCHES = [["Hello."], [*embeddings.DEFAULT_SENTENCES, "This one is a good deal longer. " * 5]]

RUN_SAVED = """
import numpy as np
from maxjax import InferenceSession

model = InferenceSession().load("minilm.maxjax")
for name in "01":
    np.save(f"embeddings{name}.npy", model(*np.load(f"batch{name}.npy"))[0].to_numpy())
"""


@pytest.fixture(scope="module")
def folder():
    return embeddings.model_folder(embeddings.DEFAULT_MODEL)


@pytest.fixture(scope="module")
def model(folder):
    return embeddings.load_encoder(folder).compiled()


def test_embeddings_match_transformers(folder, model):
    bert = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for sentences in BATCHES:
        batch = tokenizer(sentences, padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        mean = (bert(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        got = model(*embeddings.tokenize(embeddings.load_batch_tokenizer(folder), sentences))
        error = np.abs(got.to_numpy() - torch.nn.functional.normalize(mean).numpy()).max()
        print(f"largest difference: {error:.1e}")
        assert error < 1e-4


def test_a_saved_model_gives_the_same_embeddings_in_a_fresh_process(folder, model, tmp_path):
    tokenizer = embeddings.load_batch_tokenizer(folder)
    batches = [embeddings.tokenize(tokenizer, sentences) for sentences in BATCHES]
    assert [len(tokens) for tokens, _ in batches] == [1, 4]
    model.save(tmp_path / "minilm.maxjax")
    for number, batch in enumerate(batches):
        np.save(tmp_path / f"batch{number}.npy", batch)
    subprocess.run([sys.executable, "-c", RUN_SAVED], cwd=tmp_path, check=True)
    for number, batch in enumerate(batches):
        error = np.abs(np.load(tmp_path / f"embeddings{number}.npy") - model(*batch).to_numpy())
        print(f"largest difference: {error.max():.1e}")
        assert error.max() < 1e-6
