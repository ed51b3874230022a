"""Linear heads that are trained on Waterbirds, with their bundles and audits, for `figures`."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from sklearn.linear_model import LogisticRegression

import conceptserve
from audits import audit_directory
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.execution.features import normalize_pixels
from planted import load_class_crops

PREPROCESSING = {"size": 224, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# Each architecture's pretrained weights, and the inverse regularization strength of its head.
BACKBONES = {"resnet18": ("tv_in1k", 0.02), "resnet50": ("a1_in1k", 0.5)}


def train_head(architecture, directory, path):
    """Fit a logistic head to the two classes in `directory`, and save the model to `path`."""
    (tag, strength), preprocessing = BACKBONES[architecture], Preprocessing(**PREPROCESSING)
    model = timm.create_model(f"{architecture}.{tag}", pretrained=True, num_classes=2).eval()
    classes = load_class_crops(directory, preprocessing)
    with torch.no_grad():
        features = [
            model.global_pool(model.forward_features(normalize_pixels(batch, preprocessing)))
            for batch in torch.tensor(np.concatenate(classes)).split(16)
        ]
        labels = np.repeat([0, 1], list(map(len, classes)))
        head = LogisticRegression(C=strength, max_iter=2000).fit(torch.cat(features), labels)
        model.fc.weight[:] = torch.tensor(np.vstack([-head.coef_, head.coef_]) / 2)
        model.fc.bias[:] = torch.tensor(np.hstack([-head.intercept_, head.intercept_]) / 2)
    safetensors.torch.save_file(model.state_dict(), path)
    return path


@cache
def bake_waterbirds(architecture, real_data, temp_directory):
    """Return the default bake of a head that is trained on `waterbirds/train`."""
    root, classes = temp_directory / architecture, real_data / "waterbirds/train"
    root.mkdir()
    weights = train_head(architecture, classes, root / "weights.safetensors")
    settings = {"weights": weights, "preprocessing": PREPROCESSING, "classes": classes}
    return conceptserve.bake(architecture, out=root / "bundle", **settings)


@cache
def audit_waterbirds(architecture, real_data, temp_directory):
    """Return the audit of `waterbirds/val` with the bundle from `bake_waterbirds`."""
    bundle = bake_waterbirds(architecture, real_data, temp_directory)
    return audit_directory(bundle, real_data / "waterbirds/val", precision="float32")


def read_groups(real_data, split):
    """Return the label, background and species of each image of `split`, by its file's name."""
    with (real_data / f"waterbirds/{split}-groups.csv").open() as stream:
        return {Path(row["file"]).name: row for row in csv.DictReader(stream)}
