"""Whisper in float32, from 30 seconds of samples to tokens, against transformers."""

import itertools
from collections.abc import Iterator

import _common
import numpy as np
import transcribe
import transformers

from benchmarks.harness import Comparison, check_agreement, time_calls, torch_device, true_float32
from maxjax import Tensor

TOKENS = 64  # about what 20 seconds of speech take


def run() -> Iterator[Comparison]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with true_float32():
        yield transcription()


def transcription() -> Comparison:
    folder = _common.model_folder(transcribe.DEFAULT_MODEL)
    ours = transcribe.Transcriber(folder)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    theirs.to(torch_device())
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    sound = np.random.default_rng(0).normal(0, 0.1, ours.samples).astype(np.float32)

    # Noise has little to say, so neither may end the text or give a timestamp.
    special = range(ours.rules["eos_token_id"], theirs.config.vocab_size)
    banned = [*ours.rules["suppress_tokens"], *special]
    ours.rules["suppress_tokens"] = theirs.generation_config.suppress_tokens = banned

    def pytorch() -> list[int]:
        inputs = extractor(
            sound, sampling_rate=transcribe.RATE, return_tensors="pt", device=torch_device()
        )
        features = inputs.input_features.to(torch_device())
        return theirs.generate(features, language="en", max_new_tokens=TOKENS)[0].tolist()

    calls = {
        "maxjax": lambda: list(itertools.islice(ours.tokens(Tensor(sound), "en"), TOKENS)),
        "PyTorch": pytorch,
    }
    check_agreement("Whisper", {who: call() for who, call in calls.items()}, tolerance=0)
    name = f"whisper-tiny, 30 s of sound to {TOKENS} tokens"
    return Comparison(name, time_calls(calls), {"PyTorch": 1.2})
