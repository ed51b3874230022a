"""The estimate of wrong labels, on synthetic embeddings."""

import numpy as np
import pytest

from conceptserve.methods import label_noise
from conceptserve.methods.label_noise import center_embeddings, compute_smoother


def estimate(true_labels, labels, separation, model_accuracy=1, has_names=False):
    """Estimate the noise in `labels`, given a model that is confident even where it is wrong."""
    rng, count, class_count = np.random.default_rng(0), len(labels), true_labels.max() + 1
    centers = rng.normal(size=(class_count, 64))
    embeddings = center_embeddings(separation * centers[true_labels] + rng.normal(size=(count, 64)))
    predicted = (true_labels + (rng.random(count) > model_accuracy)) % class_count
    margins = np.where(predicted == labels, -1, 1) * rng.uniform(4, 8, count)
    name_scores = embeddings @ centers.T * has_names
    return label_noise.estimate_label_noise(
        compute_smoother(embeddings), labels, name_scores, margins, np.ones(count)
    )


def flip_labels(labels):
    return np.where(np.arange(len(labels)) % 20 == 0, (labels + 2) % (labels.max() + 1), labels)


def test_smoother_matches_refitting_without_each_image():
    rng = np.random.default_rng(0)
    embeddings, targets = center_embeddings(rng.normal(size=(12, 5))), rng.normal(size=12)
    kernel, expected = np.exp(embeddings @ embeddings.T - 1), []
    for others in ~np.eye(12, dtype=bool):
        regularized = kernel[others][:, others] + label_noise._RIDGE_PENALTY * np.eye(11)
        expected += [*kernel[~others][:, others] @ np.linalg.solve(regularized, targets[others])]
    assert compute_smoother(embeddings) @ targets == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model_accuracy", [1, 0.6])
@pytest.mark.parametrize(("class_count", "has_names"), [(5, False), (200, True)])
def test_estimate_finds_flipped_labels_and_not_model_errors(model_accuracy, class_count, has_names):
    true_labels = np.arange(200) * class_count // 200
    labels = flip_labels(true_labels)
    estimates = estimate(true_labels, labels, 1.5, model_accuracy, has_names)
    is_flipped = labels != true_labels
    assert ((estimates.probabilities > 0.5) == is_flipped).all()
    assert (estimates.alternatives == true_labels)[is_flipped].all()


@pytest.mark.parametrize("class_count", [2, 5, 200])
def test_estimate_declines_uninformative_embeddings(class_count):
    true_labels = np.arange(200) * class_count // 200
    assert estimate(true_labels, flip_labels(true_labels), 0, 0.8) is None
