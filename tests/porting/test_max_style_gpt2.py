from pathlib import Path

from tests.models.tiny_gpt2 import greedy_text, save_tiny_gpt2

SCRIPT = Path(__file__).parents[2] / "examples" / "max_style_gpt2.py"


def test_gives_the_logits_of_transformers(launch, tmp_path, capsys):
    reference = save_tiny_gpt2(tmp_path)
    launch(SCRIPT, "--model", tmp_path, "--prompt", "Hello", "--max-new-tokens", 2, "--compare")
    text, _, difference = capsys.readouterr().out.rpartition("\nlargest ")
    assert text == greedy_text(reference, tmp_path, "Hello", 2)
    assert float(difference.split()[-1]) < 1e-3
