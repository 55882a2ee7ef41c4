import classify
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

LABELS = {0: "ant", 1: "bee", 2: "cow"}


def saved_resnet(folder, **options):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], id2label=LABELS, **options
    )
    model = transformers.ResNetForImageClassification(config).eval()
    for name, tensor in model.state_dict().items():
        if "normalization" in name and tensor.ndim:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    model.save_pretrained(folder)
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    "options",
    [
        {"layer_type": "bottleneck", "downsample_in_bottleneck": True},
        {"layer_type": "basic", "downsample_in_first_stage": True},
    ],
)
def test_logits_match_transformers(tmp_path, options):
    reference = saved_resnet(tmp_path, **options)
    images = np.random.default_rng(0).normal(size=(2, 33, 33, 3)).astype(np.float32)
    want = reference(torch.tensor(images).permute(0, 3, 1, 2)).logits
    np.testing.assert_allclose(classify.load_resnet(tmp_path).compiled(33)(images), want, atol=1e-4)


def saved_image(path, height, width):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )
    image.save(path)
    return image


@pytest.mark.parametrize(("size", "shape"), [(32, (50, 83)), (32, (61, 20)), (384, (30, 40))])
def test_images_are_prepared_as_transformers_does(tmp_path, size, shape):
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": size})
    processor.save_pretrained(tmp_path)
    want = processor(saved_image(tmp_path / "a.png", *shape)).pixel_values[0]
    settings = classify.load_config(tmp_path, "preprocessor_config.json")
    got = classify.read_image(tmp_path / "a.png", settings)
    np.testing.assert_allclose(got.transpose(2, 0, 1), want, atol=1e-5)


def test_the_command_lists_the_likeliest_labels(tmp_path, capsys):
    reference, path = saved_resnet(tmp_path), tmp_path / "a.png"
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    processor.save_pretrained(tmp_path)
    logits = reference(**processor(saved_image(path, 40, 50), return_tensors="pt")).logits
    chances, indices = logits[0].softmax(0).sort(descending=True)
    classify.main([str(path), "--model", str(tmp_path)])
    heading, *rows = capsys.readouterr().out.splitlines()
    assert heading == str(path)
    assert [row.split()[1] for row in rows] == [LABELS[i] for i in indices.tolist()]
    np.testing.assert_allclose([float(row.split("%")[0]) for row in rows], 100 * chances, atol=0.06)
    with pytest.raises(SystemExit, match="cannot read the image"):
        classify.main([str(tmp_path / "config.json"), "--model", str(tmp_path)])
