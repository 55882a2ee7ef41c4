"""The examples' models under ONNX Runtime."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator

import huggingface_hub
import numpy as np
import onnxruntime
import torch

NAME = "ONNX Runtime (CPU)"


def published(repository: str, name: str) -> onnxruntime.InferenceSession:
    path = huggingface_hub.hf_hub_download(repository, f"onnx/{name}.onnx")
    return onnxruntime.InferenceSession(path)


def exported(model: torch.nn.Module, x: np.ndarray, **options: object) -> Callable[[], np.ndarray]:
    """Returns a call for the logits of a model of transformers, traced at this one input."""
    return functools.partial(for_any_size(model, x, [], **options), x)


def for_any_size(
    model: torch.nn.Module, x: np.ndarray, axes: list[int], **options: object
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function for those logits, of inputs that may differ from `x` along some axes."""

    class Logits(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self[0](x, **options).logits

    file, named = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": axes}}
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        torch.onnx.export(Logits(model), (torch.tensor(x),), file, dynamo=False, **named)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: session.run(None, {"x": x})[0]


def whisper(repository: str) -> Callable[[np.ndarray, list[int], list[int]], Iterator[int]]:
    """Returns what yields greedy tokens, given the features, a prompt and the banned tokens."""
    encoder, decoder = (published(repository, x) for x in ("encoder_model", "decoder_model_merged"))
    names = [x.name.replace("present", "past_key_values") for x in decoder.get_outputs()]
    past = {x.name: x.shape for x in decoder.get_inputs() if x.name in names}
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in past)]

    def tokens(features: np.ndarray, prompt: list[int], banned: list[int]) -> Iterator[int]:
        (heard,) = encoder.run(["last_hidden_state"], {"input_features": features})
        feed = {name: np.zeros((1, x[1], 0, x[3]), np.float32) for name, x in past.items()}
        feed["encoder_hidden_states"], is_first = heard, True
        while True:
            feed |= {"input_ids": np.array([prompt]), "use_cache_branch": np.array([not is_first])}
            logits, *present = decoder.run(wanted, feed)
            # The keys and values of the sound come with the first step alone.
            pairs = zip(past, present, strict=True)
            feed |= {name: x for name, x in pairs if is_first or ".decoder." in name}
            logits[0, -1, banned] = -np.inf
            prompt, is_first = [int(logits[0, -1].argmax())], False
            yield prompt[0]

    return tokens
