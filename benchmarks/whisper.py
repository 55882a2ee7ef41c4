"""Whisper in float32, from 30 seconds of samples to tokens, against transformers and ONNX."""

import itertools
from collections.abc import Iterator

import _common
import numpy as np
import transcribe
import transformers

from benchmarks import onnx_peers
from benchmarks.harness import Comparison, check_agreement, time_calls, torch_device, true_float32
from benchmarks.models import MODEL_LIMITS
from maxjax import Tensor

ONNX_WHISPER = "Xenova/whisper-tiny"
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

    onnx, rules = onnx_peers.whisper(ONNX_WHISPER), ours.rules
    prompt = [rules["decoder_start_token_id"], ours.languages["en"]]
    prompt += [rules["task_to_id"]["transcribe"], rules["no_timestamps_token_id"]]

    def onnx_runtime() -> list[int]:
        features = extractor(sound, sampling_rate=transcribe.RATE).input_features
        return list(itertools.islice(onnx(np.float32(features), prompt, banned), TOKENS))

    def pytorch() -> list[int]:
        inputs = extractor(
            sound, sampling_rate=transcribe.RATE, return_tensors="pt", device=torch_device()
        )
        features = inputs.input_features.to(torch_device())
        return theirs.generate(features, language="en", max_new_tokens=TOKENS)[0].tolist()

    calls = {
        "maxjax": lambda: list(itertools.islice(ours.tokens(Tensor(sound), "en"), TOKENS)),
        "PyTorch": pytorch,
        onnx_peers.NAME: onnx_runtime,
    }
    check_agreement("Whisper", {who: call() for who, call in calls.items()}, tolerance=0)
    name = f"whisper-tiny, 30 s of sound to {TOKENS} tokens"
    return Comparison(name, time_calls(calls), MODEL_LIMITS)
