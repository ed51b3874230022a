"""The release gate on linear heads that are trained on real images."""

from itertools import permutations

import numpy as np
import pytest
import timm
import torch

from conceptserve.analysis.compare.decision import Group, decide_groups
from conceptserve.images.files import group_images_by_subdirectory
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.models.execution.features import normalize_pixels

pytestmark = pytest.mark.figures

EPOCH_COUNT = 30


@pytest.fixture(scope="module", params=["grocery", "imagenette"])
def splits(request, real_data):
    """The pooled ResNet18 features and the labels, of the training and the test images."""
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    preprocessing = Preprocessing(size=224)

    @torch.no_grad()
    def read_split(name):
        features = []
        for files in group_images_by_subdirectory(real_data / request.param / name).values():
            pixels = np.stack([preprocess_exact(file, preprocessing)[0] for file in files])
            features.append(model(normalize_pixels(torch.tensor(pixels), preprocessing)))
        sizes = torch.tensor([len(rows) for rows in features])
        return torch.cat(features), torch.repeat_interleave(sizes)

    return read_split("train"), read_split("test")


def compute_test_logits(splits, seed):
    """Train a head by SGD with a cosine schedule, and return its logits for the test images."""
    (features, labels), (test_features, _) = splits
    torch.manual_seed(seed)
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT)
    for _ in range(EPOCH_COUNT):
        for batch in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(features[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return head(test_features).detach().numpy()


def list_worse_groups(old_logits, new_logits, labels):
    groups = [Group("class", np.flatnonzero(labels == label)) for label in np.unique(labels)]
    groups.append(Group("overall", np.arange(len(labels))))
    before, after = (logits.argmax(axis=1) == labels for logits in (old_logits, new_logits))
    return [i for i, d in enumerate(decide_groups(before, after, groups)) if d.status == "worse"]


def test_gate_passes_19_of_20_seeds(splits):
    labels, logits = splits[1][1].numpy(), [compute_test_logits(splits, seed) for seed in range(10)]
    passes = [not list_worse_groups(old, new, labels) for old, new in permutations(logits, 2)]
    assert np.mean(passes) >= 0.95


def test_gate_fails_each_class_that_loses_eight_images(splits):
    labels, (old, new) = splits[1][1].numpy(), (compute_test_logits(splits, s) for s in (0, 1))
    correct_counts = np.bincount(labels, old.argmax(axis=1) == labels).astype(int)
    assert (correct_counts >= 8).sum() >= 10
    for label in np.flatnonzero(correct_counts >= 8):
        is_label, rows = np.arange(new.shape[1]) == label, new[labels == label]
        margins = np.sort(rows[:, label] - rows[:, ~is_label].max(axis=1))[::-1]
        bias = is_label * (margins[correct_counts[label] - 8] + 1e-4)
        assert label in list_worse_groups(old, new - bias, labels)
