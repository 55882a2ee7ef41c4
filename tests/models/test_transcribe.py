"""The real whisper-tiny, against transformers."""

import itertools

import _common
import numpy as np
import pytest
import transcribe

from maxjax import Tensor
from tests.examples.test_transcribe import chirp, largest_difference, tokens_of, transformers


@pytest.mark.download
def test_scores_and_tokens_match_transformers():
    folder = _common.model_folder(transcribe.DEFAULT_MODEL)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    transcriber = transcribe.Transcriber(folder)
    sound = np.pad(chirp(80_000) / np.float32(2**15), (0, transcriber.samples - 80_000))
    for language in (None, "de"):
        want = tokens_of(reference, sound, language=language, task="transcribe", max_new_tokens=20)
        assert want
        assert list(itertools.islice(transcriber.tokens(Tensor(sound), language), 20)) == want
    error = largest_difference(transcriber, reference, sound, [50258, 50259, 50359, 50363, *want])
    print(f"largest difference: {error:.1e}")
    assert error < 5e-3
