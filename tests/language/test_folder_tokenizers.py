"""What a folder says about its tokenizer gives the ids that it gives in transformers."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from maxjax import MaxjaxError
from maxjax.models._vocabulary import Vocabulary

pytestmark = [pytest.mark.bulk, pytest.mark.torch]

TEXTS = [
    "ab b",
    " a  12\n\n1",
    "<s>a</s> b <s> ab",
    "e\N{COMBINING ACUTE ACCENT}'S aB",
    "a<x> b<y>ab <z> a<|endoftext|><pad>",
]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}b{{ own_token }}"
CHAT = [{"role": "user", "content": "a b"}]


def with_merges(alphabet, merges, **options):
    tokens = [*alphabet, *map("".join, merges)]
    return Tokenizer(BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def of_bytes(more=0):
    """As SmolLM2's, which splits off the digits first."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{i}>" for i in range(more))]
    merges = [("Ġ", "a"), ("Ġ", "Ġ"), ("Ċ", "Ċ"), ("1", "2"), ("a", "b"), ("'", "S"), ("Ġa", "B")]
    tokenizer = with_merges([*alphabet, "Ġb"], merges, ignore_merges=True)
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def of_pieces():
    """As Llama 2's, whose normalizer puts a space after each special token."""
    alphabet = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "b"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    tokenizer = with_merges(alphabet, merges, byte_fallback=True, unk_token="<unk>")
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", normalized=True)])
    return tokenizer


def save(folder, tokenizer, architecture, config, **others):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE} | config
    files = {"config": {"model_type": architecture}, "tokenizer_config": config} | others
    for name, given in files.items():
        (folder / f"{name}.json").write_text(json.dumps(given))


def assert_read_as_in_transformers(folder):
    import transformers

    reference, words = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Vocabulary.of_folder(folder),
    )
    for text in TEXTS:
        assert words.encode(text) == (ids := reference.encode(text)), text
        assert words.tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert words.encode(CHAT) == reference.apply_chat_template(CHAT)["input_ids"]


@pytest.mark.parametrize(
    ("make", "architecture", "kind", "options"),
    [
        (of_bytes, "llama", "GPT2Tokenizer", {}),
        (of_bytes, "llama", "GPT2TokenizerFast", {"add_prefix_space": True, "bos_token": None}),
        (of_bytes, "llama", "GPTNeoXTokenizer", {"add_prefix_space": True}),
        (of_bytes, "llama", "PreTrainedTokenizerFast", {"add_prefix_space": True}),
        (of_bytes, "llama", "LlamaTokenizerFast", {"legacy": True}),
        (of_bytes, "llama", None, {"split_special_tokens": True}),
        (of_bytes, "qwen2", "LlamaTokenizerFast", {}),
        (of_bytes, "qwen3", "Qwen2Tokenizer", {"add_prefix_space": True}),
        (of_bytes, "qwen3", "PreTrainedTokenizerFast", {}),
        (of_bytes, "qwen3_moe", None, {}),
        (of_pieces, "llama", "LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True}),
        (of_pieces, "llama", "LlamaTokenizer", {"legacy": True, "add_prefix_space": None}),
        (of_pieces, "llama", "LlamaTokenizerFast", {"add_prefix_space": False}),
        (of_pieces, "llama", "CodeLlamaTokenizer", {"legacy": True}),
        (of_pieces, "llama", None, {"add_prefix_space": False}),
        (of_pieces, "mistral", "LlamaTokenizer", {"add_prefix_space": False}),
        (of_pieces, "gemma3_text", None, {}),
    ],
)
def test_a_class_and_its_options(tmp_path, make, architecture, kind, options):
    save(tmp_path, make(), architecture, {"tokenizer_class": kind} | options)
    assert_read_as_in_transformers(tmp_path)


def test_mistrals_mended_pattern(tmp_path):
    tokenizer = of_bytes(100_000)
    tokenizer.pre_tokenizer[1] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    save(tmp_path, tokenizer, "mistral", {"fix_mistral_regex": True})
    assert_read_as_in_transformers(tmp_path)


LISTED = {
    "265": {"content": "</s>", "special": True, "rstrip": True},
    "261": {"content": "ab"},
    "1000": {"content": "<y>"},
    "266": {"content": "<x>", "special": True},
}
STRIPPING = {"content": "<z>", "lstrip": True}


@pytest.mark.parametrize(
    ("config", "others"),
    [
        ({"added_tokens_decoder": LISTED}, {"special_tokens_map": {"pad_token": "<pad>"}}),
        ({"own_token": "<y>", "pad_token": "<pad>", "additional_special_tokens": ["<x>"]}, {}),
        ({"extra_special_tokens": ["<x>", "<s>"], "eos_token": "<y>"}, {}),
        ({"extra_special_tokens": {"own_token": "<x>"}}, {}),
        ({"bos_token": STRIPPING | {"__type": "AddedToken"}}, {}),
        ({"eos_token": "<x>"}, {"special_tokens_map": {"eos_token": STRIPPING}}),
        ({"pad_token": "<y>"}, {"added_tokens": {"<y>": 267, "<x>": 266, "<s>": 264}}),
    ],
)
def test_tokens_that_other_files_add(tmp_path, config, others):
    save(tmp_path, of_bytes(), "llama", config, **others)
    assert_read_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"tokenizer_class": "BloomTokenizer", "add_prefix_space": True},
            "add_prefix_space is not",
        ),
        ({"added_tokens_decoder": {"1": 2}}, "token's content is 2"),
        ({"added_tokens_decoder": []}, "added_tokens_decoder is"),
        ({"eos_token": {}}, "token lacks content"),
        ({"split_special_tokens": "false"}, "split_special_tokens is 'false'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, config, message):
    save(tmp_path, of_bytes(), "llama", config)
    with pytest.raises(MaxjaxError, match=f"tokenizer_config.json's {message}"):
        Vocabulary.of_folder(tmp_path)
