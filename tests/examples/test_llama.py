import io
import json
import re

import llama
import pytest

from tests.models.tiny_gpt2 import greedy_text
from tests.models.tiny_llama import save_tiny_llama

pytestmark = pytest.mark.bulk


def test_prints_the_text_of_transformers_and_a_report(tmp_path, capsys):
    reference = save_tiny_llama(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    capsys.readouterr()
    llama.main(["--model", str(tmp_path), "--prompt", "Héllo", "--max-new-tokens", "8"])
    output = capsys.readouterr()
    assert output.out == greedy_text(reference, tmp_path, "Héllo", 8) + "\n"
    assert re.fullmatch(r"compile and prefill: [\d.]+ s; \d tokens, [\d.]+ tokens/s\n", output.err)


def test_a_chat_follows_the_template(tmp_path, capsys, monkeypatch):
    reference = save_tiny_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    text, replies = "", []
    for turn in ("Hi", "More"):
        text += f"u:{turn};a:"
        replies.append(greedy_text(reference, tmp_path, text, 4).removeprefix(text))
        text += replies[-1] + ";"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n"))
    llama.main(["--model", str(tmp_path), "--chat", "--max-new-tokens", "4", "--dtype", "float32"])
    assert capsys.readouterr().out == "".join(reply + "\n" for reply in replies)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-new-tokens", "9"], "max_new_tokens can be at most 3, got 9"),
        (["--chat", "--prompt", "Hi"], "no chat template"),
        (["--model", "absent.gguf"], "absent.gguf does not exist"),
    ],
)
def test_an_error_is_one_line(tmp_path, flags, message):
    save_tiny_llama(tmp_path, num_hidden_layers=1)
    with pytest.raises(SystemExit, match=message) as caught:
        llama.main(["--model", str(tmp_path), *flags])
    assert "\n" not in str(caught.value)
