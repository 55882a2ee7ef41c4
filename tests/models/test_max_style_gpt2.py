import subprocess
import sys
from pathlib import Path

from tests.models.tiny_gpt2 import greedy_text, save_tiny_gpt2

SCRIPT = Path(__file__).parents[2] / "examples" / "max_style_gpt2.py"


def test_gives_the_logits_of_transformers(tmp_path):
    reference = save_tiny_gpt2(tmp_path)
    flags = ["--model", tmp_path, "--prompt", "Hello", "--max-new-tokens", "2", "--compare"]
    command = [sys.executable, "-X", "utf8", "-m", "maxjax", SCRIPT, *flags]
    text, _, difference = subprocess.check_output(command).decode().rpartition("\nlargest ")
    assert text == greedy_text(reference, tmp_path, "Hello", 2)
    assert 0 < float(difference.split()[-1]) < 1e-3
