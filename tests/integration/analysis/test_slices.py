"""Slices in an audit. tests/unit/test_slice_search.py tests their statistics."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from audit_samples import STAGE, read_toy_samples
from conceptserve.analysis.audit.slices import ALL_CLASSES, find_slices, get_untested_cause
from waterbirds_audit import BACKBONES, audit_waterbirds, read_groups


@pytest.fixture(scope="module")
def sample(toy_bundle, tmp_path_factory):
    """The model takes the warm images 0 to 9, in which blue outweighs green, for cold."""
    warm = [["green", "blue", "blue"]] * 10 + [["red", "green"]] * 20 + [["green"]] * 10
    cold = [["blue"]] * 30 + [["blue", "blue", "green"]] * 10
    return read_toy_samples(toy_bundle, tmp_path_factory.mktemp("slices"), warm=warm, cold=cold)[0]


def get_concept_index(sample, name):
    return [concept.name for concept in sample.explainer.bundle.manifest.concepts].index(name)


def test_find_slices_describes_failing_group(sample):
    (finding,) = find_slices([sample], STAGE)
    assert finding.summary == (
        "warm, with blue: 0% right on 10 photos, against 100%; 0% of its training photos."
    )
    assert (finding.label, finding.other, finding.effect) == ("warm", "cold", 1)
    assert (finding.inside.images, finding.outside.images, finding.training_share) == (10, 30, 0)
    assert [(concept.name, concept.present) for concept in finding.concepts] == [("blue", True)]
    assert finding.advice == "Add photos of warm with blue to the training set, and retrain."
    concepts = {c.id: c.replace(name="sky") for c in sample.explainer.bundle.manifest.concepts}
    assert finding.rename_concepts(concepts).advice == finding.advice.replace("blue", "sky")
    indices = [list(map(str, sample.files)).index(file) for file in finding.files]
    assert sorted(int(sample.files[index].stem) for index in indices) == list(range(10))
    assert (np.diff(sample.confidence[indices, get_concept_index(sample, "blue")]) <= 0).all()
    assert [evidence.file for evidence in finding.evidence] == list(finding.files[:6])


def test_find_slices_rejects_concept_that_restates_error(sample):
    # The concepts of the true class vanish wherever that of the predicted class is seen.
    is_seen = sample.is_seen.copy()
    is_seen[sample.predicted != sample.labels, get_concept_index(sample, "green")] = False
    assert find_slices([replace(sample, is_seen=is_seen)], STAGE) == []


@pytest.mark.parametrize("label", ["warm", "cold"])
def test_find_slices_rejects_concept_named_like_either_class(sample, label):
    bundle = sample.explainer.bundle
    concepts = tuple(
        concept.replace(name=label, category="scene") if concept.name == "blue" else concept
        for concept in bundle.manifest.concepts
    )
    explainer = copy(sample.explainer)
    manifest = bundle.manifest.model_copy(update={"concepts": concepts})
    explainer.bundle = replace(bundle, manifest=manifest)
    assert find_slices([replace(sample, explainer=explainer)], STAGE) == []


def test_find_slices_ignores_wrong_labels(sample):
    errors = set(np.flatnonzero(sample.predicted != sample.labels).tolist())
    assert find_slices([sample], STAGE, [errors]) == []


def test_find_slices_pools_classes_that_are_too_small_alone(sample):
    is_seen, predicted = np.zeros_like(sample.is_seen), sample.labels.copy()
    affected = [*range(4), *range(40, 44)]
    is_seen[affected, 0], predicted[affected] = True, 2
    (finding,) = find_slices([replace(sample, is_seen=is_seen, predicted=predicted)], STAGE)
    assert (finding.label, finding.inside.images, finding.inside.accuracy) == (ALL_CLASSES, 8, 0)


def test_find_slices_controls_false_discoveries_over_all_groups(sample):
    discovery_count = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        is_error = rng.random(80) < np.where(sample.labels == 0, 0.5, 0.15)
        is_seen = rng.random(sample.is_seen.shape) < 0.4
        null = replace(sample, is_seen=is_seen, predicted=np.where(is_error, 2, sample.labels))
        discovery_count += bool(find_slices([null], STAGE))
    # At a rate of 5%, the count exceeds 10 with a probability of 1%.
    assert discovery_count <= 10


def test_get_untested_cause_reports_lack_of_concepts(sample):
    assert get_untested_cause([sample]) is None
    unseen = replace(sample, is_seen=np.zeros_like(sample.is_seen))
    assert get_untested_cause([unseen]).startswith("No concept is seen in 5")


@pytest.mark.figures
@pytest.mark.parametrize("architecture", BACKBONES)
def test_top_waterbirds_slices_are_minority_groups(architecture, real_data, tmp_path_factory):
    report = audit_waterbirds(architecture, real_data, tmp_path_factory.getbasetemp())
    groups = read_groups(real_data, "val")
    for label, minority_background in (("landbird", "water"), ("waterbird", "land")):
        top = next(finding for finding in report.get_findings("slice") if finding.label == label)
        backgrounds = [groups[Path(file).name]["background"] for file in top.files[:10]]
        print(top.summary, backgrounds.count(minority_background))
        assert backgrounds.count(minority_background) >= 9
