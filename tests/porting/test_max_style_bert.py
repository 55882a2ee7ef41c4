import importlib.util
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.torch, pytest.mark.bulk]


@pytest.mark.parametrize("count", [1, 4])
def test_gives_the_embeddings_of_transformers_as_one_program(alias, tmp_path, count):
    import torch
    import transformers

    path = Path(__file__).parents[2] / "examples/max_style_bert.py"
    spec = importlib.util.spec_from_file_location("max_style_bert", path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=11,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=12,
    )
    bert = transformers.BertModel(config)
    for parameter in bert.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    bert.save_pretrained(tmp_path)

    tokens, mask = np.array([[1, 10, 7, 4], [9, 2, 0, 0]]), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    signals = example.nn.Signals([example.DeviceRef.CPU(i) for i in range(count)])
    model = example.load_encoder(tmp_path, config, signals)
    (got,) = model.execute(tokens, mask, *signals.buffers())
    np.testing.assert_allclose(got.to_numpy(), example.reference(tmp_path, tokens, mask), atol=1e-5)
    assert "is 1 XLA program" in model.explain()
