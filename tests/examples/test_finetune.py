import re

import finetune
import numpy as np
import pytest
from safetensors.numpy import load_file

from maxjax import models

pytestmark = pytest.mark.torch


def test_a_resumed_run_is_the_same_run(tmp_path, capsys):
    import torch

    from tests.models.tiny_llama import save_tiny_llama

    reference = save_tiny_llama(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    text = tmp_path / "text.txt"
    text.write_text("abcabcabc")  # one window

    def run(checkpoint, steps, *flags):
        paths = [str(text), "--model", str(tmp_path), "--checkpoint", str(tmp_path / checkpoint)]
        settings = ["--length=8", "--dropout=0.2", "--learning-rate=0.03", f"--steps={steps}"]
        finetune.main([*paths, *settings, *flags])
        return capsys.readouterr().out

    losses = [float(loss) for loss in re.findall(r"loss (.*)", run("whole", 12))]
    tokens = torch.tensor([models.read_tokenizer(tmp_path).encode(text.read_text()).ids])
    assert losses[0] == pytest.approx(reference(tokens, labels=tokens).loss.item(), abs=1e-3)
    assert losses[-1] < 0.8 * losses[0]

    run("parts", 5)
    assert re.match(r"(?s)resumed after step 5\nstep 6:.*\nab", run("parts", 12, "--prompt=ab"))
    whole = load_file(tmp_path / "whole")
    np.testing.assert_equal(load_file(tmp_path / "parts"), whole)
    assert all(re.search(r"^optimizer|^steps|\.(up|down)\.", name) for name in whole)
    with pytest.raises(SystemExit, match="no checkpoint of this model and rank"):
        run("whole", 13, "--rank=2")
    with pytest.raises(SystemExit, match="the text has 9 tokens"):
        run("whole", 13, "--length=9")
