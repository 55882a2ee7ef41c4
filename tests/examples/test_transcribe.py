import json
import wave

import numpy as np
import pytest
import soundfile
import transcribe

from maxjax import Tensor
from tests.models.tiny_gpt2 import END, byte_tokenizer, torch, transformers

SAMPLES = 16_000  # in a clip of the tiny model
START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMESTAMPS = range(257, 262)
TOKENS = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END}
MULTILINGUAL = {
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"transcribe": TRANSCRIBE},
}


def save_tiny_whisper(folder, is_multilingual=True):
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        **{"vocab_size": 262, "num_mel_bins": 10, "d_model": 24, "bos_token_id": END, **TOKENS},
        **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 20},
        **{"decoder_layers": 2, "decoder_attention_heads": 3, "decoder_ffn_dim": 28},
        max_source_positions=50,
        max_target_positions=20,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.generation_config = transformers.GenerationConfig(
        **TOKENS | (MULTILINGUAL if is_multilingual else {}),
        is_multilingual=is_multilingual,
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(0, 256, 2), *range(START, 262)],
        begin_suppress_tokens=[*range(128), END],
        max_length=20,
    )
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def features_of(model, sound):
    """Returns what `transformers` makes of one clip."""
    extractor = transformers.WhisperFeatureExtractor(
        model.config.num_mel_bins, chunk_length=model.config.max_source_positions // 50
    )
    return extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features


def tokens_of(model, sound, **options):
    return model.generate(features_of(model, sound), **options)[0].tolist()


def chirp(samples):
    """Returns a rising tone in a little noise, as 16-bit integers."""
    t, rng = np.arange(samples) / 16_000, np.random.default_rng(0)
    return (9000 * np.sin(900 * t * (1 + t)) + rng.normal(0, 300, samples)).astype("<i2")


def write_wav(path, data, channels=1, width=2, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data)
    return path


def largest_difference(transcriber, reference, sound, tokens):
    """Feeds tokens through the cache, and compares the scores with one pass over them all."""
    heard, caches = transcriber.listen(Tensor(sound)), transcriber.caches
    got = [np.array(transcriber.step(t, i, caches, heard)) for i, t in enumerate(tokens)]
    want = reference(features_of(reference, sound), decoder_input_ids=torch.tensor([tokens]))
    return np.abs(np.stack(got) - want.logits[0].detach().numpy()).max()


def test_scores_and_tokens_match_up_to_the_last_position(tmp_path):
    reference, sound = save_tiny_whisper(tmp_path), chirp(SAMPLES) / np.float32(2**15)
    transcriber = transcribe.Transcriber(tmp_path)
    assert largest_difference(transcriber, reference, sound, list(range(20))) < 1e-3
    for language in (None, "en", "de"):
        want = tokens_of(reference, sound, language=language, task="transcribe")
        assert len(want) == 16
        assert list(transcriber.tokens(Tensor(sound), language)) == want
    with pytest.raises(SystemExit, match="'fr' is none of the model's: de, en"):
        next(transcriber.tokens(Tensor(sound), "fr"))
    path = tmp_path / "generation_config.json"
    rules = json.loads(path.read_text())
    for language, own in [
        ("en", {"language": "<|en|>"}),
        ("de", {"forced_decoder_ids": [[1, GERMAN]]}),
    ]:
        path.write_text(json.dumps(rules | own))
        want = tokens_of(reference, sound, language=language, task="transcribe")
        assert list(transcribe.Transcriber(tmp_path).tokens(Tensor(sound))) == want


def test_an_english_model_prints_a_line_for_each_clip(tmp_path, capsys):
    reference, sound = save_tiny_whisper(tmp_path, is_multilingual=False), chirp(SAMPLES + 5000)
    transcribe.main([str(write_wav(tmp_path / "a.wav", sound)), "--model", str(tmp_path)])
    clips = np.split(sound / 2**15, [SAMPLES])
    lines = [byte_tokenizer().decode(tokens_of(reference, clip)).strip() for clip in clips]
    assert capsys.readouterr().out == "\n".join(lines) + "\n"


@pytest.mark.parametrize(("width", "rate"), [(1, 16_000), (2, 8000), (3, 44_100), (4, 48_000)])
def test_any_pcm_becomes_mono_at_16_khz(tmp_path, width, rate):
    def tone(samples):
        return np.sin(2 * np.pi * 440 * np.arange(samples) / samples)

    top = 2 ** (8 * width - 1)
    stereo = np.round(np.outer(tone(rate), [0.25, 0.75]) * top).astype(int) + 128 * (width == 1)
    data = b"".join(int(x).to_bytes(width, "little", signed=width > 1) for x in stereo.flat)
    (clip,) = transcribe.read_clips(write_wav(tmp_path / "a.wav", data, 2, width, rate), SAMPLES)
    np.testing.assert_allclose(clip.to_numpy(), tone(SAMPLES) / 2, atol=1 / top + 1e-6)


@pytest.mark.parametrize(
    ("kind", "samples"), [("WAVEX", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", None)]
)
def test_other_containers_and_six_channels(tmp_path, kind, samples):
    frames = np.outer([1, -1, 0.5], [0.75, 0, 0.25, 0, 0.5, 0])
    soundfile.write(tmp_path / "a", frames, 16_000, samples, format=kind)
    clips = [clip.tolist() for clip in transcribe.read_clips(tmp_path / "a", 2)]
    assert clips == [[0.25, -0.25], [0.125, 0]]


@pytest.mark.parametrize("contents", [b"", b"ID3 and then an MP3"])
def test_another_kind_of_file_is_refused(tmp_path, contents):
    (path := tmp_path / "a.wav").write_bytes(contents)
    with pytest.raises(SystemExit, match=r"cannot read .* as sound: \w"):
        next(transcribe.read_clips(path, SAMPLES))


def test_a_missing_file_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(SystemExit, match="is not a file"):
        transcribe.main([str(tmp_path / "a.wav"), "--model", str(tmp_path)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"decoder_layers": 1}, r"does not apply .*layers\.1\."),
        ({"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ({"encoder_layers": 2}, r"layers\.1\..* missing"),
    ],
)
def test_what_is_not_implemented_is_refused_in_one_line(tmp_path, change, message):
    save_tiny_whisper(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=message) as caught:
        transcribe.Transcriber(tmp_path)
    assert "\n" not in str(caught.value)
