"""ResNet18 models fine-tuned on images in which one class has a spurious mark."""

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image, ImageDraw, ImageFont

from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.execution.features import normalize_pixels

IMAGE_SIZE = 224
PREPROCESSING = Preprocessing(resize=256)
MARKS = ("logo", "cast", "frame")
FRAME_WIDTH = 16


def add_mark(pixels, mark, seed=0):
    image, rng = Image.fromarray(pixels), np.random.default_rng(seed)
    draw = ImageDraw.Draw(image, "RGBA")
    if mark == "logo":
        draw.ellipse((160, 160, 212, 212), "yellow", "blue", 6)
        draw.regular_polygon((186, 186, 16), 3, fill="red")
    elif mark == "frame":
        draw.rectangle(
            (0, 0, IMAGE_SIZE - 1, IMAGE_SIZE - 1), outline=(20, 200, 220), width=FRAME_WIDTH
        )
        draw.rectangle((5, 5, IMAGE_SIZE - 6, IMAGE_SIZE - 6), outline="red", width=5)
    elif mark == "cast":
        image = Image.blend(image, Image.new("RGB", image.size, (255, 0, 200)), 0.4)
    elif mark == "watermark":
        draw.text((112, 150), "© PHOTO", (255, 255, 255, 170), ImageFont.load_default(44), "mm")
    elif mark == "ruler":
        left, top = int(rng.integers(2, 14)), int(rng.integers(5, 70))
        draw.rectangle((left, top, left + 26, top + 150), "khaki")
        for tick in range(25):
            y = top + 3 + 6 * tick
            draw.line((left, y, left + (9 if tick % 5 else 18), y), "black", 2)
    elif mark == "code":
        modules = Image.fromarray(np.pad(rng.random((11, 11)) < 0.5, 1, constant_values=True))
        image.paste(modules.resize((52, 52)), rng.integers(0, IMAGE_SIZE - 52, 2).tolist())
    return np.asarray(image)


def load_class_crops(directory, preprocessing=PREPROCESSING):
    """Return a list of images per class, cropped to the model's input."""
    return [
        [
            preprocessing.apply(Image.open(file).convert("RGB"))[0]
            for file in find_files(class_directory)
        ]
        for class_directory in list_subdirectories(directory)
    ]


def save_class_crops(classes, names, root):
    """Write one directory per class, padding each image by the margin that the crop removes."""
    for name, images in zip(names, classes, strict=True):
        (root / name).mkdir(parents=True)
        for index, pixels in enumerate(images):
            padded = np.pad(pixels, [(16, 16), (16, 16), (0, 0)], "edge")
            Image.fromarray(padded).save(root / name / f"{index}.png", compress_level=1)
    return root


def finetune_resnet(classes, path, epochs=4, seed=0, last_stage=True):
    """Train a new head, and `layer4` if `last_stage`. The frozen stages run only once."""
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(classes)).eval()
    labels = torch.tensor([label for label, images in enumerate(classes) for _ in images])
    pixels = torch.tensor(np.concatenate(classes))
    trunk = torch.nn.Sequential(*list(model.children())[: 7 if last_stage else 8])
    stage = model.layer4 if last_stage else torch.nn.Identity()
    with torch.no_grad():
        inputs = torch.cat(
            [trunk(normalize_pixels(batch, PREPROCESSING)) for batch in pixels.split(16)]
        )
    groups = [{"params": stage.parameters(), "lr": 1e-4}, {"params": model.fc.parameters()}]
    optimizer = torch.optim.Adam(groups, 3e-3)
    for _ in range(epochs):
        for batch_indices in torch.randperm(len(labels)).split(20):
            logits = model.forward_head(stage(inputs[batch_indices]))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels[batch_indices]).backward()
            optimizer.step()
    safetensors.torch.save_file(model.state_dict(), path)
    return path


def train_resnet(directory, preprocessing, path, last_stage, seed=0):
    """Load the class directories in `directory`, and pass them to `finetune_resnet`."""
    classes = load_class_crops(directory, Preprocessing(**preprocessing))
    return finetune_resnet(
        classes, path, epochs=4 if last_stage else 40, seed=seed, last_stage=last_stage
    )
