"""What a call of a language model returns, and what it refuses."""

import collections
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
import scipy.special

from maxjax import MaxjaxError, TensorType, models
from maxjax.driver import CPU
from tests.language import tiny
from tests.language.tiny import assert_right, prompt_of

pytestmark = pytest.mark.bulk


def test_strings_ids_and_chats_in_one_call(model):
    chat, tokenizer = [{"role": "user", "content": "é"}], tiny.byte_tokenizer()
    prompts = ["naïve", prompt_of(300), chat, np.array([7])]
    ids = [tokenizer.encode("naïve").ids, prompts[1], tokenizer.encode("u:é;a:").ids, [7]]
    results = model.generate(prompts, [9, 4, 20, 1], logprobs=True)
    for prompt, result, count in zip(ids, results, [9, 4, 20, 1], strict=True):
        assert_right(prompt, result)
        assert (len(result.tokens), result.finish_reason) == (count, "length")
        assert (result.text, result.prompt_tokens) == (tokenizer.decode(result.tokens), len(prompt))
    assert model.generate([]) == [] and model.generate(["a"], 0)[0].tokens == []


def test_an_end_token_is_counted_and_not_shown(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    first = int(tiny.logprobs([7])[-1].argmax())
    second = int(tiny.logprobs([7, first])[-1].argmax())
    rules = {"eos_token_id": [second, 300], "do_sample": True, "temperature": 9, "max_length": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(rules))
    (result,) = models.load(tmp_path).generate([[7]])
    assert (result.tokens, result.finish_reason, result.logprobs) == ([first, second], "stop", None)
    assert result.text == tiny.byte_tokenizer().decode([first])


def test_a_stream_joins_to_the_text_and_ends_before_a_stop_string(model):
    options = {"max_new_tokens": 60, "temperature": 3.0, "top_k": 90, "seed": 1}
    (whole,) = model.generate(["Hi"], **options)
    assert "".join(stream := model.stream("Hi", **options)) == whole.text
    assert stream.result == whole
    stops = [whole.text[30:33], whole.text[20:22] + "never"]
    (cut,) = model.generate(["Hi"], stop=stops, **options)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stops[0])[0], "stop")
    assert "".join(model.stream("Hi", stop=stops, **options)) == cut.text
    assert cut.tokens == whole.tokens[: len(cut.tokens)] != whole.tokens


def test_a_penalty_changes_the_choice_and_not_the_logprobs(model):
    prompt = prompt_of(200)
    (result,) = model.generate([prompt], 5, repetition_penalty=1e9, logprobs=True)
    assert_right(prompt, result, is_greedy=False)
    assert len({*prompt, *result.tokens}) == len({*prompt}) + 5


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-320}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}]
)
def test_the_narrowest_draws_are_greedy(model, options):
    (result,) = model.generate([[7]], 5, logprobs=True, **{"temperature": 5} | options)
    assert_right([7], result)


@pytest.mark.torch
def test_prompts_and_counts_from_torch(model):
    import torch

    results = model.generate(torch.tensor([[7], [8]]), torch.tensor([2, 1]), logprobs=True)
    assert [len(x.tokens) for x in results] == [2, 1]
    assert_right([7], results[0])


def test_a_text_goes_on_until_the_pool_is_full(folder):
    (result,) = models.load(folder, cache_tokens=21).generate([prompt_of(18)], logprobs=True)
    assert (len(result.tokens), result.finish_reason) == (4, "length")
    assert_right(prompt_of(18), result)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("Hi", {}, r"pass \[prompt\]"),
        ([1, 2], {}, r"pass \[prompt\]"),
        ([{"role": "user", "content": ""}], {}, r"pass \[prompt\]"),
        (collections.UserDict(input_ids=[[1]]), {}, "must be a list of prompts"),
        (frozenset("ab"), {}, "must be a list of prompts"),
        ([[np.array([1, 2])]], {}, "a prompt is a string"),
        (["a"], {"seed": "42"}, "seed must be an int"),
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        (["\udcff"], {}, "not valid UTF-8"),
        ([[1.5]], {}, "a prompt is a string"),
        ([b"ab"], {}, "a prompt is a string"),
        ([[{"role": "user"}]], {}, "a role and a content"),
        ([[1, 257]], {}, "the token 257"),
        ([[-1]], {}, "the token -1"),
        ([[1] * 513], {}, "513 tokens and the cache holds 512"),
        ([[1] * 500], {"max_new_tokens": 14}, "at most 13, got 14"),
        (["a"], {"max_new_tokens": -1}, "max_new_tokens must be 0 or more"),
        (["a"], {"seed": [1, 2]}, "seed has 2 items"),
        (["a"], {"temperature": float("nan")}, "temperature must be finite"),
        (["a"], {"temperature": None}, "temperature must be a number"),
        (["a"], {"top_p": 2}, "top_p must be from 0 to 1"),
        (["a"], {"repetition_penalty": 0}, "above 0"),
        (["a"], {"seed": jax.random.key(0)}, "seed must be an int"),
        ([[{"role": "user", "content": None}]], {}, "a role and a content"),
        (["a"], {"stop": [""]}, "not empty"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(model, prompts, options, message):
    before = model.usage().steps
    with pytest.raises(ValueError, match=message):
        model.generate(prompts, **options)
    assert model.usage().steps == before


def test_a_folder_without_a_tokenizer_takes_ids(folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    model = models.load(tmp_path)
    (result,) = model.generate([[7]], 2, logprobs=True)
    assert_right([7], result)
    assert result.text is None
    for call in (lambda: model.generate(["a"]), lambda: model.stream([7])):
        with pytest.raises(MaxjaxError, match="needs a tokenizer"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be float32"),
        ({"quantize": "q6_k"}, "only Q4_0 and Q8_0"),
        ({"cache_tokens": 0}, "cache_tokens must be 1 or more"),
        ({"devices": []}, "devices must be distinct"),
        ({"cache_tokens": 10**13}, "Lower cache_tokens"),
        ({"devices": "cpu"}, "got 'cpu'"),
        ({"devices": 99}, "there is no device"),
        ({"name": "./absent"}, "absent does not exist"),
        ({"name": None}, "a model is a name"),
    ],
)
def test_a_bad_load(folder, options, message):
    with pytest.raises(MaxjaxError, match=message):
        models.load(**{"name": folder} | options)


def test_files_that_were_saved_on_windows(tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "shard.safetensors")
    first = int(
        tiny.logprobs(ids := tiny.byte_tokenizer().encode("é\nb<|endoftext|>").ids)[-1].argmax()
    )
    files = {
        "config.json": tiny.CONFIG,
        "generation_config.json": {"eos_token_id": first},
        "model.safetensors.index.json": {
            "weight_map": {f"{name}.weight": "shard.safetensors" for name in tiny.WEIGHTS}
        },
        "tokenizer.json": json.loads(tiny.byte_tokenizer().to_str()),
        "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
    }
    texts = {name: json.dumps(x, indent=1, ensure_ascii=False) for name, x in files.items()}
    texts["chat_template.jinja"] = "é\n{{ messages[0].content }}{{ eos_token }}\n"
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    model, chat = models.load(tmp_path), [{"role": "user", "content": "b"}]
    assert model.encode(chat) == ids and model.generate([chat], 2)[0].tokens == [first]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{a: 1}", "config.json: Expecting property name"),
        ("config.json", '{"model_type": "llama"}', "config.json lacks hidden_size"),
        ("generation_config.json", '{"eos_token_id": "2"}', "generation_config.json's eos_token"),
        (
            "tokenizer_config.json",
            "[]",
            r"tokenizer_config.json: it holds \[\], and no JSON object",
        ),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tiny.save(tmp_path) / name).write_text(text)
    with pytest.raises(MaxjaxError, match=message):
        models.load(tmp_path)


def test_a_split_module_says_why_it_cannot_be_transformed(folder):
    module, tokens = models.load(folder, devices=[CPU(0), CPU(1)]).module, [[7, 8]]
    with pytest.raises(MaxjaxError, match="load it without devices="):
        jax.jit(lambda module: module(tokens))(module)
    module = pickle.loads(pickle.dumps(module))
    with pytest.raises(MaxjaxError, match=r"call to\(device\) on each of its parts"):
        module(tokens)
    for number, part in enumerate(module.parts):
        part.to(CPU(number))
    logits = module.compile(TensorType("int64", [1, 2]))(np.array(tokens))
    got = scipy.special.log_softmax(np.asarray(logits)[0], -1)
    np.testing.assert_allclose(got, tiny.logprobs(tokens[0]), atol=1e-3)


def test_the_module_takes_lists_of_ids(model):
    logits = jax.jit(lambda module: module([[7, 8]]))(model.module)
    got = scipy.special.log_softmax(np.asarray(logits)[0], -1)
    np.testing.assert_allclose(got, tiny.logprobs([7, 8]), atol=1e-3)


def test_a_changed_module_is_used_from_then_on(folder):
    model, prompt = models.load(folder), prompt_of(1)
    before = model.generate([prompt], 1, logprobs=True)
    scheduler, state = model._scheduler, model.module.state_dict()
    np.testing.assert_array_equal(state["lm_head.weight"], tiny.WEIGHTS["lm_head"])
    assert model.generate([prompt], 1, logprobs=True) == before and model._scheduler is scheduler
    model.module.norm.weight[...] = 0
    assert model.generate([prompt], 1, logprobs=True)[0].logprobs == pytest.approx([-np.log(257)])
    model.module = jax.tree.map(lambda x: x, model.module)
    model.module.load_state_dict(state)
    assert model.generate([prompt], 1, logprobs=True) == before
