"""Prints the speech in a recording with Whisper, built from `nn` layers, with an in-place cache."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from _common import (
    Config,
    as_float32,
    fail,
    first_line,
    load_config,
    load_into,
    load_tokenizer,
    load_weights,
    model_folder,
    note_unused_decoding,
    optional_config,
    require,
    use_compilation_cache,
)

from maxjax import BufferType, DType, Tensor, TensorType, nn
from maxjax import functional as F
from maxjax.tensor import defaults

DEFAULT_MODEL = "openai/whisper-tiny"

# Every Whisper hears 16 kHz, in frames of 25 ms that are 10 ms apart.
RATE, FRAME, HOP = 16_000, 400, 160

# The one value of each option that is implemented here.
IMPLEMENTED = {
    "model_type": "whisper",
    "activation_function": "gelu",
    "scale_embedding": False,
    "tie_word_embeddings": True,
    "quantization_config": None,
}
FEATURES = {
    "sampling_rate": RATE,
    "n_fft": FRAME,
    "hop_length": HOP,
    "dither": 0,
    "padding_value": 0,
}

# A layer's keys and values, each `[heads, width, positions]`.
Memory = tuple[Tensor, Tensor]


def read_clips(path: Path, samples: int) -> Iterator[Tensor]:
    """Yields a sound file as mono clips of `samples` at `RATE`. Silence fills up the last."""
    try:
        with soundfile.SoundFile(path) as file:
            if not (length := round(samples * file.samplerate / RATE)):
                fail(f"cannot read {path}: its rate is {file.samplerate} Hz.")
            while len(block := file.read(length, "float32", always_2d=True)):
                clip = Tensor(np.pad(block.mean(1), (0, length - len(block))))
                yield clip if length == samples else resample(clip, samples)
    except soundfile.SoundFileError as error:
        fail(f"cannot read {path} as sound: {first_line(error)}")


def resample(clip: Tensor, samples: int) -> Tensor:
    """Keeps the frequencies that both rates can hold."""
    return F.irfft(F.rfft(clip, normalization="forward"), samples, normalization="forward")


def log_mel(clip: Tensor, mels: int) -> Tensor:
    """Returns Whisper's features, `[frames, mels]`: 80 dB of loudness, scaled to about ±1."""
    spectra = F.stft(clip, FRAME, HOP, window=F.hann_window(FRAME))[:-1]
    power = F.square(abs(spectra)) @ F.mel_filters(RATE, FRAME, mels)
    decades = F.log10(F.max(power, 1e-10))
    return (F.max(decades, F.max(decades, axis=None) - 8) + 4) / 4


class Attention(nn.MultiheadAttention):
    """Keeps keys and values in the layout that one query reads without a copy."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, key_bias=False)

    def memorize(self, x: Tensor) -> Memory:
        keys, values = (F.permute(part[0], [1, 2, 0]) for part in self.keys_and_values(x))
        return keys, values

    def recall(self, x: Tensor, memory: Memory, mask: Tensor | None = None) -> Tensor:
        keys, values = (F.permute(part, [2, 0, 1]).unsqueeze(0) for part in memory)
        return self.attend(x, keys, values, mask=mask)

    def extend(self, x: Tensor, position: Tensor, cache: Memory) -> Tensor:
        """Stores one token's key and value, and attends to it and to those before it."""
        for buffer, new in zip(cache, self.memorize(x), strict=True):
            buffer[..., position : position + 1] = new
        positions = F.arange(0, cache[0].shape[-1], dtype=DType.int64, device=x.device)
        return self.recall(x, cache, positions <= position)


class Layer(nn.Module):
    """What the layers of the encoder and of the decoder share."""

    def __init__(self, width: int, heads: int, units: int) -> None:
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = Attention(width, heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, units), nn.Linear(units, width)

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))))


class EncoderLayer(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(x + self.self_attn(self.self_attn_layer_norm(x)))


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, units: int) -> None:
        super().__init__(width, heads, units)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = Attention(width, heads)

    def forward(self, x: Tensor, position: Tensor, cache: Memory, heard: Memory) -> Tensor:
        x = x + self.self_attn.extend(self.self_attn_layer_norm(x), position, cache)
        x = x + self.encoder_attn.recall(self.encoder_attn_layer_norm(x), heard)
        return self.feed_forward(x)


def _layers(kind: type[Layer], side: str, config: Config) -> list[Layer]:
    sizes = config["d_model"], config[f"{side}_attention_heads"], config[f"{side}_ffn_dim"]
    return [kind(*sizes) for _ in range(config[f"{side}_layers"])]


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["d_model"]
        self.conv1 = nn.Conv1d(3, config["num_mel_bins"], width, padding=1, has_bias=True)
        self.conv2 = nn.Conv1d(3, width, width, stride=2, padding=1, has_bias=True)
        self.embed_positions = nn.Embedding(config["max_source_positions"], dim=width)
        self.layers = nn.Sequential(*_layers(EncoderLayer, "encoder", config))
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        x = F.gelu(self.conv2(F.gelu(self.conv1(features)))) + self.embed_positions.weight
        return self.layer_norm(self.layers(x))


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["d_model"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], dim=width)
        self.embed_positions = nn.Embedding(config["max_target_positions"], dim=width)
        self.layers = nn.ModuleList(_layers(DecoderLayer, "decoder", config))
        self.layer_norm = nn.LayerNorm(width)

    def forward(
        self, token: Tensor, position: Tensor, caches: list[Memory], heard: list[Memory]
    ) -> Tensor:
        """Caches one token, and returns the scores of the next."""
        x = (self.embed_tokens(token) + self.embed_positions(position)).reshape([1, 1, -1])
        for layer, *memories in zip(self.layers, caches, heard, strict=True):
            x = layer(x, position, *memories)
        return F.tensordot(self.layer_norm(x[0, 0]), self.embed_tokens.weight, (0, 1))


class Whisper(nn.Module):
    """All that a checkpoint holds, under the checkpoint's names."""

    def __init__(self, config: Config) -> None:
        self.mels = config["num_mel_bins"]
        self.encoder, self.decoder = Encoder(config), Decoder(config)

    def listen(self, clip: Tensor) -> list[Memory]:
        """Returns what each layer of the decoder reads of a clip, which is the same all along."""
        hidden = self.encoder(log_mel(clip, self.mels).unsqueeze(0))
        return [layer.encoder_attn.memorize(hidden) for layer in self.decoder.layers]


def load_whisper(folder: Path, config: Config) -> Whisper:
    require(config, IMPLEMENTED)
    features = FEATURES | {"feature_size": config["num_mel_bins"]}
    require(optional_config(folder, "preprocessor_config.json"), features)
    with F.lazy():
        model = Whisper(config)
    # Filters are stored as [out, in, kernel].
    state = {k: as_float32(k, x.T if x.ndim == 3 else x) for k, x in load_weights(folder).items()}
    if np.array_equal(state.get("proj_out.weight"), state.get("model.decoder.embed_tokens.weight")):
        state.pop("proj_out.weight", None)  # some files repeat the tied output matrix
    load_into(model, state, lambda name: name.removeprefix("model."))
    return model


class Transcriber:
    """Two programs: one listens to a clip, and the other takes one token and scores the next."""

    def __init__(self, folder: Path) -> None:
        config, (_, device) = load_config(folder), defaults()
        model = load_whisper(folder, config)
        self.rules = load_config(folder, "generation_config.json")
        self.languages = {k.strip("<|>"): v for k, v in self.rules.get("lang_to_id", {}).items()}
        note_unused_decoding(self.rules)
        # A fine-tuned model may name its language and task, or as of old give their tokens.
        self.language = (self.rules.get("language") or "").strip("<|>") or None
        is_named = self.language or self.rules.get("task")
        forced = self.rules.get("forced_decoder_ids") or config.get("forced_decoder_ids")
        self.forced = {} if is_named else dict(forced or ())
        self.samples = 2 * HOP * config["max_source_positions"]
        self.max_positions = config["max_target_positions"]

        heads, layers = config["decoder_attention_heads"], config["decoder_layers"]
        width = config["d_model"] // heads
        cache = BufferType(DType.float32, [heads, width, self.max_positions], device)
        heard = TensorType(DType.float32, [heads, width, config["max_source_positions"]], device)
        index = TensorType(DType.int64, [], device)
        clip = TensorType(DType.float32, [self.samples], device)
        self.listen = model.compile(clip, method="listen")
        self.step = model.decoder.compile(
            index, index, [(cache, cache)] * layers, [(heard, heard)] * layers
        )
        # A clip overwrites each position before it reads it, so all clips share these.
        self.caches = [tuple(Tensor.zeros(cache.shape) for _ in range(2)) for _ in range(layers)]

    def tokens(self, clip: Tensor, language: str | None = None) -> Iterator[int]:
        """Yields the likeliest token of a clip's text, one after another, until the text ends."""
        forced = {} if language else self.forced
        language = language or self.language
        if language not in (None, *(known := self.languages or ["en"])):
            codes = ", ".join(known)
            fail(f"the language {language!r} is none of the model's: {codes}. Use --language.")
        rules, heard, position = self.rules, self.listen(clip), 0

        def feed(token: int) -> np.ndarray:
            nonlocal position
            position += 1
            return np.array(self.step(token, position - 1, self.caches, heard))

        scores = feed(rules["decoder_start_token_id"])
        if self.languages:  # else the model knows only English, and only one task
            likeliest = max(self.languages.values(), key=scores.item)
            feed(self.languages.get(language) or forced.get(1) or likeliest)
            feed(forced.get(2) or Config(rules["task_to_id"])[rules.get("task") or "transcribe"])
        scores = feed(rules["no_timestamps_token_id"])
        scores[rules.get("begin_suppress_tokens") or []] = -np.inf
        while True:
            scores[rules.get("suppress_tokens") or []] = -np.inf
            if (token := int(scores.argmax())) in np.ravel(rules["eos_token_id"]):
                return
            yield token
            if position + 1 >= self.max_positions:
                return
            scores = feed(token)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sound", type=Path, help="WAV, FLAC, Ogg or MP3. Each 30 seconds give a line")
    add("--language", metavar="CODE", help="such as en or de. default: detected for each line")
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder: %(default)s")
    options = parser.parse_args(arguments)
    if not options.sound.is_file():
        fail(f"{options.sound} is not a file.")

    folder = model_folder(options.model)
    transcriber, tokenizer = Transcriber(folder), load_tokenizer(folder)
    sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks a character
    for clip in read_clips(options.sound, transcriber.samples):
        text = tokenizer.decode(list(transcriber.tokens(clip, options.language)))
        print(text.strip(), flush=True)


if __name__ == "__main__":
    use_compilation_cache()
    main()
