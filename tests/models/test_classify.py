"""The real ResNet-50, against transformers."""

from importlib.resources import files

import classify
import numpy as np
import pytest
import transformers
from PIL import Image

pytestmark = pytest.mark.download


def test_logits_match_transformers_on_photographs():
    folder = classify.model_folder(classify.DEFAULT_MODEL)
    paths = [files("sklearn.datasets.images") / name for name in ("china.jpg", "flower.jpg")]
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    reference = transformers.ResNetForImageClassification.from_pretrained(folder)
    batch = processor([Image.open(path) for path in paths], return_tensors="pt")
    want = reference(**batch).logits.detach().numpy()

    settings = classify.load_config(folder, "preprocessor_config.json")
    images = np.stack([classify.read_image(path, settings) for path in paths])
    error = np.abs(classify.load_resnet(folder).compiled(224)(images).to_numpy() - want).max()
    print(f"largest difference: {error:.1e}")
    assert error < 1e-3
