"""Names what images show, with a ResNet."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from _common import (
    Config,
    as_float32,
    fail,
    first_line,
    load_config,
    load_weights,
    model_folder,
    refuse_unread,
    require,
    use_compilation_cache,
)
from PIL import Image, ImageOps

from maxjax import DType, MaxjaxError, Tensor, TensorType, nn
from maxjax import functional as F

DEFAULT_MODEL = "microsoft/resnet-50"
BATCH_NORM_EPSILON = 1e-5

# The one value of each option of preprocessor_config.json that is implemented here.
PREPROCESSING = {"do_resize": True, "do_rescale": True, "do_normalize": True}


def convolution(kernel: int, inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    """Its bias comes from the batch norm that follows it in the checkpoint."""
    return nn.Conv2d(kernel, inputs, outputs, stride=stride, padding=kernel // 2, has_bias=True)


class Block(nn.Module):
    def __init__(self, config: Config, inputs: int, outputs: int, stride: int) -> None:
        if config["layer_type"] == "bottleneck":
            narrow = outputs // 4
            early, late = (stride, 1) if config.get("downsample_in_bottleneck") else (1, stride)
            plan = [(1, inputs, narrow, early), (3, narrow, narrow, late), (1, narrow, outputs)]
        else:
            plan = [(3, inputs, outputs, stride), (3, outputs, outputs)]
        self.layer = nn.ModuleList(convolution(*sizes) for sizes in plan)
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = None if keeps_shape else convolution(1, inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        skipped = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layer[:-1]:
            x = F.relu(layer(x))
        return F.relu(self.layer[-1](x) + skipped)


class ResNet(nn.Module):
    """Maps `[batch, height, width, channels]` images to `[batch, labels]` logits."""

    def __init__(self, config: Config) -> None:
        width = config["embedding_size"]
        self.stem = convolution(7, config["num_channels"], width, stride=2)
        self.stages = nn.Sequential()
        for outputs, depth in zip(config["hidden_sizes"], config["depths"], strict=True):
            stride = 2 if self.stages or config["downsample_in_first_stage"] else 1
            first = Block(config, width, outputs, stride)
            others = (Block(config, outputs, outputs, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *others))
            width = outputs
        self.classifier = nn.Linear(width, len(config["id2label"]))

    def forward(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem(images)), (3, 3), stride=2, padding=1)
        return self.classifier(F.mean(self.stages(x), axis=(1, 2), keepdims=False))

    def compiled(self, size: int) -> nn.CompiledModule:
        shape = ["batch", size, size, self.stem.in_channels]
        return self.compile(TensorType(DType.float32, shape, self.stem.weight.device))


def folded(weights: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the parameters of `ResNet`, with each batch norm merged into its convolution."""
    unread = dict(weights)

    def take(name: str) -> np.ndarray:
        if name not in unread:
            fail(f"the model has no weight {name!r}.")
        return as_float32(name, unread.pop(name))

    for name in weights:
        if name.startswith("classifier.1."):
            yield name.replace(".1.", "."), take(name)
        elif name.endswith(".convolution.weight"):
            unit = name.removesuffix(".convolution.weight")
            gamma, beta, mean, variance = (
                take(f"{unit}.normalization.{part}")
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
            unit = unit.replace("resnet.embedder.embedder", "stem").replace(".layers.", ".")
            unit = unit.removeprefix("resnet.encoder.")
            yield f"{unit}.weight", take(name).transpose(2, 3, 1, 0) * scale
            yield f"{unit}.bias", beta - mean * scale
    refuse_unread(unread, idle=r".*\.num_batches_tracked")


def load_resnet(folder: Path) -> ResNet:
    config = load_config(folder)
    if (config.get("model_type"), config.get("hidden_act")) != ("resnet", "relu"):
        fail(f"{folder} must hold a ResNet with ReLU, got {config.get('model_type')!r}.")
    if (problem := config.get("problem_type")) not in (None, "single_label_classification"):
        fail(f"the model's problem_type is {problem!r}, but this example takes a softmax.")
    with F.lazy():
        resnet = ResNet(config)
    resnet.load_state_dict(dict(folded(load_weights(folder))))
    return resnet


def read_image(path: str | Path, settings: Config) -> np.ndarray:
    """Returns an image's centre, resized and normalized as preprocessor_config.json says."""
    require(settings, PREPROCESSING)
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if kind and not kind.startswith("ConvNext"):
        fail(f"the model's image processor is {kind!r}, but this example has ConvNeXt's.")
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        fail(f"cannot read the image {path}: {first_line(error)}")
    size = settings["size"]
    size = Config(size)["shortest_edge"] if isinstance(size, dict) else size
    short_edge = int(size / settings["crop_pct"])
    # From 384 pixels on, these models are trained on the whole image, squeezed to a square.
    width, height = (short_edge * n // min(image.size) if size < 384 else size for n in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    image = image.resize((width, height), settings["resample"])
    pixels = np.asarray(image)[top : top + size, left : left + size] * settings.get(
        "rescale_factor", 1 / 255
    )
    return ((pixels - settings["image_mean"]) / settings["image_std"]).astype(np.float32)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file that Pillow reads")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--top", type=int, default=5, help="how many labels to show (default: 5)")
    options = parser.parse_args(arguments)
    if options.top < 1:
        parser.error(f"--top must be 1 or more, got {options.top}")
    folder = model_folder(options.model)
    settings = load_config(folder, "preprocessor_config.json")
    images = np.stack([read_image(path, settings) for path in options.images])
    try:
        logits = load_resnet(folder).compiled(size=images.shape[1])(images)
    except MaxjaxError as error:
        fail(first_line(error))
    labels = load_config(folder)["id2label"]
    chances, indices = F.top_k(F.softmax(logits), min(options.top, len(labels)))
    for path, *best in zip(options.images, chances.tolist(), indices.tolist(), strict=True):
        print(path)
        for chance, index in zip(*best, strict=True):
            print(f"{chance:8.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    use_compilation_cache()
    main()
