"""Tokenizers, chat templates, and text as it comes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxjax import MaxjaxError, models
from maxjax.models._vocabulary import Vocabulary
from tests.language.tiny import END, byte_tokenizer

pytestmark = pytest.mark.bulk

BYTES = byte_tokenizer()
MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "no"}]


def pieces(tokenizer, tokens, **options):
    stream = models.TextStream(tokenizer, **options)
    return [*map(stream.add, tokens), stream.finish()]


def of_gguf(**keys):
    return Vocabulary.of_gguf({f"tokenizer.ggml.{key}": x for key, x in keys.items()})


def test_a_character_is_shown_when_it_is_complete():
    got = pieces(BYTES, BYTES.encode("a猫é").ids[:-1], after=BYTES.encode("ü").ids)
    assert got == ["a", "", "", "猫", "", "\N{REPLACEMENT CHARACTER}"]


@settings(max_examples=200)
@given(st.lists(st.integers(0, END), max_size=4), st.lists(st.integers(0, END), max_size=12))
def test_any_bytes_join_to_their_own_text(prompt, tokens):
    assert "".join(pieces(BYTES, tokens, after=prompt)) == BYTES.decode(tokens)


@settings(max_examples=200)
@given(st.text("abé", max_size=9), st.text("abé", min_size=1, max_size=3))
def test_text_ends_before_a_stop_string(text, stop):
    assert "".join(pieces(BYTES, BYTES.encode(text).ids, stop=[stop])) == text.partition(stop)[0]


def test_sentence_pieces_merge_by_score_fall_back_to_bytes_and_keep_their_space():
    tokens, scores = (
        ["<s>", "<0x21>", "▁", "a", "b", "ab", "▁a", "▁b"],
        [0, 0, -9, -9, -9, -1, -2, -3],
    )
    keys = {"scores": scores, "token_type": [3, 6, *[1] * 6], "bos_token_id": 0}
    tokenizer = of_gguf(model="llama", tokens=tokens, **keys).tokenizer
    assert tokenizer.encode("ab b!").ids == [0, 2, 5, 7, 1]
    assert pieces(tokenizer, [7, 1], after=[0, 2, 5]) == [" b", "!", ""]
    assert pieces(tokenizer, [7]) == ["b", ""]


@pytest.mark.parametrize(
    ("prompt", "tokens", "text"),
    [
        ([1], [2], " a"),
        ([2], [3], " \ufffd"),
        ([2], [1, 1, 4], "  \ufffd"),
        ([], [1, 3], " \ufffd"),
    ],
)
def test_no_space_is_lost_after_a_lone_space_or_at_the_end(prompt, tokens, text):
    known = ["<s>", "▁", "▁a", "▁\ufffd", "<0xE7>"]
    tokenizer = of_gguf(model="llama", tokens=known, token_type=[3, 1, 1, 1, 6]).tokenizer
    assert "".join(pieces(tokenizer, tokens, after=[0, *prompt])) == text


@pytest.mark.parametrize("cut", [0, 1])
def test_a_space_follows_a_prompt_that_ends_in_bytes(cut):
    tokens = ["▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = of_gguf(model="llama", tokens=tokens).tokenizer
    prompt = [0, *(1 + byte for byte in "日本語".encode())]
    assert "".join(pieces(tokenizer, [0, 0], after=prompt[: len(prompt) - cut])) == " a a"


@pytest.mark.parametrize(
    ("own", "ids"),
    [
        ({"pre": "llama-v3"}, [4, 2, 0]),
        ({"pre": "deepseek-r1-qwen"}, [0, 0, 0, 0]),
        ({"pre": "phi-2", "add_eos_token": True}, [3, 5]),
        ({"pre": "tekken"}, [4, 0, 0, 0, 0]),
        ({}, [2, 0]),
    ],
)
def test_pre_tokenizers_by_any_name(own, ids):
    tokens, merges = ["1", "11", "111", "1111", "<b>", "<e>"], ["1 1", "11 11", "11 1"]
    words = of_gguf(
        model="gpt2", tokens=tokens, merges=merges, bos_token_id=4, eos_token_id=5, **own
    )
    assert words.encode("1111") == ids


@pytest.fixture
def words(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    BYTES.save(str(tmp_path / "tokenizer.json"))
    return lambda: Vocabulary.of_folder(tmp_path)


@pytest.mark.torch
@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ bos_token is defined }} {{ pad_token }}",
        "{% for m in messages %}{% generation %}\n{{ m.content }}\n{% endgeneration %}{% endfor %}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=1, sort_keys=true) }}",
    ],
)
def test_templates_render_as_in_transformers(tmp_path, words, template):
    import transformers

    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), pad_token="<p>", chat_template=template
    )
    reference.save_pretrained(tmp_path)
    want = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert words().encode(MESSAGES) == want


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 'a' + messages }}", "the chat template failed: can only concatenate"),
        ("{{ raise_exception('no') }}", "the chat template says: no"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_named(tmp_path, words, template, message):
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(MaxjaxError, match=message):
        words().encode(MESSAGES)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_turn_ends_at_the_tokenizers_end(tmp_path, words, name):
    text = json.dumps({"eos_token": {"content": "<|endoftext|>"}}, indent=1)
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert (words().ends, words().turn_ends) == (set(), {END})


def test_a_token_that_only_the_configuration_lists(tmp_path, words):
    listed = {"added_tokens_decoder": {"257": {"content": "<x>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed))
    assert words().encode("<x>") == [257] and words().special_ids(["a", "<x>"]) == {257}


def test_tekken_splits_before_a_capital_and_takes_a_word_whole():
    keys = {"tokens": ["a", "B", "aB", "Baa"], "merges": ["a B"], "add_bos_token": False}
    assert of_gguf(model="gpt2", pre="tekken", **keys).encode("aBaa") == [0, 3]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_download_shows_progress_on_a_terminal_only(tmp_path, monkeypatch, capsys, is_terminal):
    def download(name, allow_patterns, tqdm_class):
        list(tqdm_class(range(3), desc="Fetching"))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (tmp_path / "config.json").touch()
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert models.locate("some/model") == tmp_path
    assert ("Fetching" in capsys.readouterr().err) == is_terminal


def test_a_repository_with_nothing_to_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "absent")
    with pytest.raises(MaxjaxError, match=r"'some/model' has none of .*\nIf it has GGUF files"):
        models.load("some/model")


def test_any_failure_of_a_download_is_one_line(monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("403 Forbidden\nand more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(MaxjaxError, match=r"could not be downloaded: 403 Forbidden$"):
        models.load("some/model")
