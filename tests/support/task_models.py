"""A multi-label and a regression model with known outputs, and labelled images for them."""

from itertools import combinations

import torch
from PIL import Image

import synthetic
import toy

LABEL_SETS = [labels for size in range(4) for labels in combinations(synthetic.PATCH_COLORS, size)]


class Tagger(toy.Planted):
    """Predicts the labels red, green and blue, each if the image has a patch of that colour."""

    def __init__(self):
        super().__init__()
        with torch.no_grad():
            self.head.weight[:, :3], self.head.bias[:] = 60 * torch.eye(3), -2


class Estimator(toy.Planted):
    """Predicts an age of 40, which red raises and blue lowers, and a price that green raises."""

    def __init__(self):
        super().__init__(2)
        with torch.no_grad():
            self.head.weight[:, :3] = torch.tensor([[100.0, 0, -100], [0, 4e6, 0]])
            self.head.bias[:] = torch.tensor([40.0, 3e5])


def write_images(directory, count):
    """Write images that cycle through LABEL_SETS. Return each file's name with its labels."""
    directory.mkdir(parents=True, exist_ok=True)
    labels_by_name = {f"image-{n}.png": LABEL_SETS[n % len(LABEL_SETS)] for n in range(count)}
    for seed, (name, labels) in enumerate(labels_by_name.items(), 2000):
        Image.fromarray(synthetic.make_patched_image(seed, labels)[0]).save(directory / name)
    return labels_by_name


def write_table(path, labels_by_name):
    rows = [f"{name},{' '.join(labels)}" for name, labels in labels_by_name.items()]
    path.write_text("\n".join(["image,labels", *rows]))
    return path


def add_label_errors(labels_by_name):
    """Return labels that make green a false negative in 4 images and blue a false positive in 3."""
    only_red = [name for name, labels in labels_by_name.items() if labels == ("red",)]
    only_blue = [name for name, labels in labels_by_name.items() if labels == ("blue",)]
    errors = dict.fromkeys(only_red[:4], ("red", "green")) | dict.fromkeys(only_blue[:3], ())
    return labels_by_name | errors


def bake_tagger(bake_toy, classes, model=None, **changes):
    settings = {"labels": synthetic.PATCH_COLORS, "output": "sigmoid", "allow_low_accuracy": False}
    return bake_toy(model or Tagger(), classes=classes, **settings | changes)


def bake_estimator(bake_toy, classes, **changes):
    settings = {"labels": ["age", "price"], "output": "regression", "allow_low_accuracy": False}
    return bake_toy(Estimator(), classes=classes, **settings | changes)
