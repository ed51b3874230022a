"""The figures in docs/accuracy.md, on the public data sets."""

from dataclasses import replace

import numpy as np
import pytest

import conceptserve
from conceptserve.analysis.evaluate.evaluation import evaluate_dataset
from conceptserve.images.files import find_files
from conceptserve.sources.config import Source
from conceptserve.sources.formats.registry import read_dataset


@pytest.fixture(scope="module")
def coco_metrics(real_data, tmp_path_factory):
    bundle = conceptserve.bake(
        concepts=real_data / "coco/train", out=tmp_path_factory.mktemp("coco")
    )
    dev = read_dataset(real_data / "coco/dev", Source(path=""))
    explainer = conceptserve.Explainer.load(bundle, precision="float32")
    return evaluate_dataset(explainer, dev, covering=True).data


@pytest.mark.figures
def test_filter_report_and_frequency_baseline_match_documented_recall(coco_metrics):
    assert coco_metrics["filter_report"]["report_recall"] == pytest.approx(0.336, abs=0.02)
    assert coco_metrics["frequency_baseline"]["report_recall"] == pytest.approx(0.472, abs=0.001)


@pytest.mark.figures
def test_detectors_meet_documented_metrics(coco_metrics):
    metrics = coco_metrics["concepts"]
    assert metrics["report_recall"] >= 0.75
    assert metrics["map"] >= 0.56
    assert metrics["pointing"] >= 0.58
    assert metrics["calibration_error"] <= 0.05


@pytest.mark.figures
def test_occluding_top_contributor_outperforms_baselines(coco_metrics):
    drops = coco_metrics["covering"]
    assert drops["top_contributor"] >= 2 * drops["random"]
    assert drops["top_contributor"] > drops["filter_report"]


@pytest.mark.slow
def test_default_bundle_meets_report_recall_on_coco_subset(real_data, explainer):
    """The default bundle's COCO concepts are fitted like those of `coco_metrics`."""
    dev = read_dataset(real_data / "coco/dev", Source(path=""))
    metrics = evaluate_dataset(explainer, replace(dev, examples=dev.examples[::5])).data
    assert metrics["concepts"]["report_recall"] >= 0.7
    assert metrics["truth"]["true"] >= 0.8


def test_default_bundle_attributes_zebras_to_stripes(real_data, explainer):
    assert "zebra" not in [concept.name for concept in explainer.bundle.manifest.concepts]
    results = explainer.explain(find_files(real_data / "textured/zebra"))
    assert (
        np.mean([r.concepts[0].name in ("striped", "banded") for r in results if r.concepts]) >= 0.9
    )
    assert all(result.concepts for result in results)


@pytest.mark.figures
def test_tcav_false_positive_rate_is_nominal_for_random_concepts(real_data, tmp_path):
    files, rng = find_files(real_data / "imagenet-sample"), np.random.default_rng(0)
    for concept_index in range(400):
        (directory := tmp_path / "random" / str(concept_index)).mkdir(parents=True)
        for index in rng.choice(len(files), 20, replace=False):
            (directory / files[index].name).symlink_to(files[index])
    bundle = conceptserve.bake(
        concepts=tmp_path / "random",
        classes=real_data / "textured",
        reference=real_data / "imagenet-sample",
        out=tmp_path / "bundle",
    )
    for p_values in bundle.arrays.tcav.p_value:
        assert 0.02 <= (p_values < 0.05).mean() <= 0.09
