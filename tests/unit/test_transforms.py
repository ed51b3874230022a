"""Inference of a `Preprocessing` from each library's transforms."""

import os
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import timm.data
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import toy
from conceptserve.core.errors import ModelError
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models import loading
from conceptserve.models.execution.features import normalize_pixels
from conceptserve.models.introspection import resolve_preprocessing
from conceptserve.models.transforms import infer_preprocessing
from synthetic import make_crop

# Disable the PyPI version check that albumentations runs on import.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
import albumentations as albu

MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
NORMALIZE_STEPS = [v1.ToTensor(), v1.Normalize(*MEAN_STD)]
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
IMAGES = [make_crop(1, size) for size in ((301, 200), (157, 260), (90, 83), (40, 31), (263, 100))]


def make_pil_case(transform):
    return transform, lambda image: transform(Image.fromarray(image))


def make_tensor_case(transform):
    return transform, lambda image: transform(torch.tensor(image).permute(2, 0, 1))


def make_array_case(*steps):
    transform = albu.Compose([*steps, albu.Normalize()])
    return transform, lambda image: transform(image=image)["image"].transpose(2, 0, 1)


def make_processor_case(processor):
    return processor, lambda image: processor(
        Image.fromarray(image), return_tensors="pt"
    ).pixel_values[0]


CASES = {
    "squash": lambda: make_pil_case(v1.Compose([v1.Resize((160, 160)), *NORMALIZE_STEPS])),
    "crop": lambda: make_pil_case(
        v1.Compose([v1.Resize(73, 3), v1.CenterCrop((48, 64)), *NORMALIZE_STEPS])
    ),
    "crop alone": lambda: make_pil_case(v1.Compose([v1.CenterCrop(64), *NORMALIZE_STEPS])),
    "grey": lambda: make_pil_case(v1.Compose([v1.Grayscale(), v1.Resize((32, 48)), v1.ToTensor()])),
    "grey last": lambda: make_pil_case(
        v1.Compose([v1.Resize((32, 48)), v1.Grayscale(3), *NORMALIZE_STEPS])
    ),
    "preset": lambda: make_pil_case(torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms()),
    "function": lambda: make_pil_case(toy.transform),
    "v2": lambda: make_pil_case(
        v2.Compose([v2.ToImage(), v2.Resize(72), v2.CenterCrop(64), TO_FLOAT])
    ),
    "v2 for tensors": lambda: make_tensor_case(
        v2.Compose([v2.Resize((64, 64), antialias=False), TO_FLOAT, v2.Normalize(*MEAN_STD)])
    ),
    "timm": lambda: make_pil_case(
        timm.data.create_transform(96, crop_pct=0.95, interpolation="bicubic")
    ),
    "timm border": lambda: make_pil_case(
        timm.data.create_transform((3, 48, 64), crop_mode="border")
    ),
    "vit": lambda: make_processor_case(
        transformers.ViTImageProcessor(size={"height": 64, "width": 64})
    ),
    "convnext": lambda: make_processor_case(
        transformers.ConvNextImageProcessor(size={"shortest_edge": 64})
    ),
    "mobilevit": lambda: make_processor_case(
        transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64)
    ),
    "albumentations": lambda: make_array_case(albu.Resize(48, 64)),
    "albumentations crop": lambda: make_array_case(
        albu.SmallestMaxSize(72), albu.CenterCrop(64, 64)
    ),
    "albumentations pad": lambda: make_array_case(
        albu.LongestMaxSize(64), albu.PadIfNeeded(64, 64)
    ),
}


@pytest.mark.filterwarnings("ignore:Anti-alias")
@pytest.mark.parametrize("case", CASES)
def test_infer_preprocessing_reproduces_transform_output(case):
    transform, apply_transform = CASES[case]()
    preprocessing = infer_preprocessing(transform)
    preprocessing = Preprocessing.model_validate_json(preprocessing.model_dump_json())
    for image in IMAGES:
        actual = normalize_pixels(
            torch.tensor(preprocessing.apply(Image.fromarray(image))[0])[None], preprocessing
        )[0]
        np.testing.assert_allclose(actual, apply_transform(image), atol=1e-4)


def test_infer_preprocessing_detects_keras_caffe_mode():
    bgr_mean = torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)
    actual = infer_preprocessing(lambda image: 255 * toy.transform(image).flip(0) - bgr_mean)
    assert actual.channel_order == "bgr"
    expected = [[123.68, 116.779, 103.939], [1, 1, 1]]
    np.testing.assert_allclose(255 * np.array([actual.mean, actual.std]), expected, atol=1e-3)


def test_to_unit_rgb_returns_rgb_for_bgr_input():
    preprocessing = Preprocessing(size=64, channel_order="bgr")
    pixels = preprocessing.apply(Image.fromarray(IMAGES[0]))[0]
    inputs = normalize_pixels(torch.tensor(pixels)[None], preprocessing)[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(255 * preprocessing.to_unit_rgb(inputs), pixels, atol=1e-3)


def test_infer_preprocessing_matches_float_resize_within_rounding():
    transform = v1.Compose([v1.ToTensor(), v1.Resize((64, 64))])
    preprocessing, image = infer_preprocessing(transform), Image.fromarray(IMAGES[0])
    expected = 255 * transform(image).permute(1, 2, 0)
    np.testing.assert_allclose(preprocessing.apply(image)[0], expected, atol=0.501)


def test_infer_preprocessing_requires_size_without_resize_step():
    with pytest.raises(ModelError, match="add --size"):
        infer_preprocessing(v1.Compose(NORMALIZE_STEPS))
    preprocessing = infer_preprocessing(v1.Compose(NORMALIZE_STEPS), (32, 48))
    assert preprocessing.size == (32, 48)
    np.testing.assert_allclose([preprocessing.mean, preprocessing.std], MEAN_STD, atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v1.Compose([v1.RandomResizedCrop(64), *NORMALIZE_STEPS]), "RandomResizedCrop"),
        (v2.Compose([v2.Resize((64, 64)), v2.RandomHorizontalFlip(0.01)]), "RandomHorizontalFlip"),
        (timm.data.create_transform(64, is_training=True), "ColorJitter"),
        (albu.Compose([albu.Resize(64, 64), albu.HorizontalFlip()]), "HorizontalFlip"),
        (lambda image: toy.transform(image) + torch.rand(1), "different results"),
    ],
)
def test_infer_preprocessing_rejects_random_augmentation_by_name(transform, message):
    with pytest.raises(ModelError, match=f"random training augmentation .*{message}"):
        infer_preprocessing(transform)


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda x: x.roll(1, 0),
        lambda x: x.flip(2),
        lambda x: 1 - x,
        lambda x: x**1.1,
        lambda x: (x - x.mean()) / x.std(),
    ],
    ids=["BRG", "mirrored", "inverted", "gamma", "per image"],
)
def test_infer_preprocessing_rejects_unsupported_transform(postprocess):
    with pytest.raises(ModelError, match="cannot be reproduced"):
        infer_preprocessing(lambda image: postprocess(toy.transform(image)))


TIMM_CONFIG = {
    "input_size": [3, 48, 48],
    "interpolation": "bicubic",
    "mean": [0.5] * 3,
    "std": [0.25] * 3,
    "crop_pct": 0.75,
}


@pytest.mark.parametrize("config_source", ["config.json", "processor", "data_config", "args"])
def test_resolve_preprocessing_reads_checkpoint_config(tmp_path, config_source):
    model = timm.create_model("test_resnet")
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    if config_source == "config.json":
        model.pretrained_cfg |= TIMM_CONFIG
        timm.models._hub.save_config_for_hf(model, tmp_path / config_source)
    elif config_source == "processor":
        transformers.BitImageProcessor(
            size={"shortest_edge": 64}, crop_size=48, image_mean=[0.5] * 3, image_std=[0.25] * 3
        ).save_pretrained(tmp_path)
    else:
        config = Namespace(**TIMM_CONFIG) if config_source == "args" else TIMM_CONFIG
        torch.save(
            {"state_dict": model.state_dict(), config_source: config}, file := tmp_path / "best.pt"
        )
    preprocessing = resolve_preprocessing(
        loading.load_model("test_resnet", file), None, {}
    ).preprocessing
    assert (preprocessing.size, preprocessing.resize, preprocessing.mode) == (
        (48, 48),
        (64, 64),
        "crop",
    )
    assert (preprocessing.interpolation, preprocessing.mean, preprocessing.std) == (
        "bicubic",
        (0.5,) * 3,
        (0.25,) * 3,
    )
