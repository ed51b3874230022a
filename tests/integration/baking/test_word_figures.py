"""The figures in docs/accuracy.md for words and discovered concepts, on public datasets."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import conceptserve
import discovered
import planted
from conceptserve import Explainer
from conceptserve.analysis.evaluate.coverage import (
    evaluate_unlabelled,
    measure_coverage,
    summarize_coverage,
)
from conceptserve.analysis.evaluate.evaluation import evaluate_dataset, measure_logit_drops
from conceptserve.core.progress import QuietProgress
from conceptserve.explain.reasons import list_result_reasons
from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.methods.contributions import MAX_BASIS
from conceptserve.methods.locations import LOCATION_SCALE, locate_concepts, normalize_heatmaps
from conceptserve.sources.config import Source
from conceptserve.sources.formats.registry import read_dataset
from conceptserve.sources.labeller.vocabulary import normalize_phrase

pytestmark = [pytest.mark.figures, pytest.mark.timeout(1800)]

IMAGENET_NORMALIZATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DEFECTS = """fine cracks\ndark patches\nsmall pits\na bright scratch\na dark streak
rolled-in scale\nan inclusion\na rust spot\nan oil stain\na dent"""


@pytest.fixture(scope="module")
def flickr_metrics(real_data, explainer):
    return evaluate_unlabelled(
        explainer, find_files(real_data / "flickr/dev"), None, QuietProgress()
    ).data


def test_default_bundle_meets_coverage_on_flickr(flickr_metrics):
    print(flickr_metrics)
    assert flickr_metrics["coverage"]["median"] >= 0.52  # 0.53 is documented.
    assert flickr_metrics["coverage"]["under_a_fifth"] <= 0.08


def test_labeller_confirms_top_concept_of_default_bundle(flickr_metrics):
    assert flickr_metrics["truth"]["top_concept"] >= 0.77


def test_default_bundle_object_claims_match_coco_masks(real_data, explainer):
    dev = read_dataset(real_data / "coco/dev", Source(path=""))
    metrics = evaluate_dataset(explainer, dev, covering=True).data
    print(metrics["truth"], metrics["covering"], metrics["concepts"])
    assert metrics["truth"]["true"] >= 0.85
    assert metrics["truth"]["claims"] >= 698  # The count for the 0.1.0 default bundle.
    assert metrics["covering"]["top_contributor"] >= 2 * metrics["covering"]["random"]


def test_word_concepts_meet_detection_metrics_on_coco(real_data, tmp_path):
    names = (real_data / "coco/train/classes.txt").read_text().splitlines()[1:]
    (words := tmp_path / "words.txt").write_text("\n".join(names))
    bundle = conceptserve.bake(
        words=words, reference=real_data / "coco/train/images", out=tmp_path / "b"
    )
    dev = read_dataset(real_data / "coco/dev", Source(path=""))
    metrics = evaluate_dataset(Explainer.load(bundle, precision="float32"), dev).data
    print(len(metrics["per_concept"]), metrics["concepts"], metrics["truth"])
    assert metrics["concepts"]["map"] >= 0.55
    assert metrics["concepts"]["pointing"] >= 0.5


def test_discovered_concepts_explain_held_out_images(real_data, tmp_path):
    train = real_data / "imagenette/train"
    bundle = conceptserve.bake(classes=train, discovery={"names": False}, out=tmp_path)
    metrics = discovered.measure(bundle, find_files(real_data / "imagenette/test"))
    print(metrics)
    assert "it matters to no class" in [dropped.reason for dropped in bundle.manifest.dropped]
    assert metrics["carried"] >= 0.85
    assert metrics["agreement"] >= 0.98
    assert metrics["largest_concept"] <= 0.7
    assert metrics["fewest_concepts"] >= 3
    assert metrics["top_contributor"] >= 2 * metrics["random"]
    assert metrics["top_contributor"] > metrics["filter_report"]


@pytest.fixture(scope="module")
def imagenette_metrics(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("named")
    bundle = conceptserve.bake(classes=real_data / "imagenette/train", out=out)
    return discovered.measure_distinctness(bundle, find_files(real_data / "imagenette/test"))


def test_outline_importance_correlates_with_contribution(imagenette_metrics):
    assert imagenette_metrics["rank_correlation"] >= 0.44  # 0.47 is documented.


def test_named_concepts_are_distinct_and_localized(imagenette_metrics):
    print(metrics := imagenette_metrics)
    assert metrics["explained"] >= 0.85
    assert metrics["twins"] <= 0.1
    assert metrics["same_heat_maps"] <= 0.25
    assert metrics["outline"] >= 2 * metrics["random_outline"]


def split_classes(classes, root, train_count):
    """Copy the first `train_count` images of each class to train/, and the rest to test/."""
    for directory in list_subdirectories(classes):
        for index, file in enumerate(find_files(directory)):
            split_directory = root / ("train" if index < train_count else "test") / directory.name
            split_directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, split_directory)
    return root


@pytest.fixture(scope="module")
def scene_setup(real_data, tmp_path_factory):
    root = split_classes(real_data / "scenes", tmp_path_factory.mktemp("scenes"), 40)
    preprocessing = {"size": 160, "mode": "squash", **IMAGENET_NORMALIZATION}
    return root, preprocessing, bake_trained(root / "train", preprocessing, root / "first")


def bake_trained(classes, preprocessing, out, **settings):
    weights = planted.train_resnet(
        classes, preprocessing, out.with_suffix(".safetensors"), last_stage=False
    )
    labels = [class_directory.name for class_directory in list_subdirectories(classes)]
    model = {
        "architecture": "resnet18",
        "weights": weights,
        "labels": labels,
        "preprocessing": preprocessing,
    }
    return conceptserve.bake(classes=classes, **model, **settings, out=out)


@pytest.mark.parametrize("name", ["grocery", "scenes", "imagewoof"])
def test_largest_reason_has_name_other_than_class(real_data, tmp_path, name):
    root = real_data / name if name == "grocery" else split_classes(real_data / name, tmp_path, 35)
    preprocessing = {"size": 224, "resize": 256 if name == "imagewoof" else 224}
    bundle = bake_trained(root / "train", preprocessing | IMAGENET_NORMALIZATION, tmp_path / "b")
    explainer, files = Explainer.load(bundle), find_files(root / "test")
    has_name, coverages, drops = [], [], []
    for index, file in enumerate(files):
        (trace,) = explainer.trace_images([file], concepts=MAX_BASIS)
        coverages += measure_coverage(explainer, file, trace.result)
        reasons = list_result_reasons(trace.result, bundle)
        has_name.append(bool(reasons) and reasons[0].is_named and not reasons[0].is_target)
        if reasons and index % 4 == 0:
            first = next(c for c in trace.result.concepts if c.id == reasons[0].concept.id)
            rng, column = np.random.default_rng(index), bundle.concept_indices[first.id]
            drops.append(measure_logit_drops(explainer, trace, column, first.box, rng)[:2])
    coverage, (drop, random_drop) = summarize_coverage(coverages)["median"], np.mean(drops, axis=0)
    print(np.mean(has_name), coverage, drop, random_drop)
    assert np.mean(has_name) >= 0.75
    assert coverage >= 0.7


def test_concept_names_survive_retraining(scene_setup):
    root, preprocessing, first = scene_setup
    weights = planted.train_resnet(
        root / "train", preprocessing, root / "second.safetensors", last_stage=True, seed=1
    )
    second = conceptserve.bake(previous=first.path, weights=weights, out=root / "second")
    named = {
        c.id: c.name for c in first.manifest.concepts if c.found_in is not None and not c.unnamed
    }
    retained = [
        concept.name
        for concept in second.manifest.concepts
        if named.get(concept.id) == concept.name
    ]
    print(len(retained), "of", len(named), second.origin.not_carried_over)
    assert len(retained) >= 0.8 * len(named)


@pytest.fixture(scope="module")
def steel_bundle(real_data, tmp_path_factory):
    preprocessing = {"size": 224, "resize": 256, **IMAGENET_NORMALIZATION}
    return bake_trained(
        real_data / "steel/train", preprocessing, tmp_path_factory.mktemp("steel") / "plain"
    )


def test_steel_bundle_has_few_names_and_no_builtin_words(steel_bundle):
    named = [concept for concept in steel_bundle.manifest.concepts if not concept.unnamed]
    print([concept.name for concept in named], "of", len(steel_bundle.manifest.concepts))
    assert len(named) <= len(steel_bundle.manifest.concepts) / 4
    assert all(concept.found_in is not None for concept in named)


def test_steel_bundle_uses_defect_phrases(steel_bundle, tmp_path):
    (words := tmp_path / "defects.txt").write_text(DEFECTS)
    bundle = conceptserve.bake(
        previous=steel_bundle.path, words=words, discover=True, out=tmp_path / "told"
    )
    used = {normalize_phrase(c.name) for c in bundle.manifest.concepts} & set(
        map(normalize_phrase, DEFECTS.splitlines())
    )
    print(used)
    assert len(used) >= 3


def test_top_concept_peak_locates_steel_defects(real_data, steel_bundle):
    explainer, hits = Explainer.load(steel_bundle, precision="float32"), []
    for file in find_files(real_data / "steel/test"):
        (trace,) = explainer.trace_images([file])
        cam = normalize_heatmaps((trace.features @ trace.gradients[0, 0])[None, None])
        peak = trace.view.to_image_coordinates(
            locate_concepts(cam, np.array([[0, 0, 1.0, 1]]))[0, 0, :2] / LOCATION_SCALE
        )
        top_concept = max(trace.result.concepts, key=lambda concept: concept.contribution)
        boxes = [
            [float(box.findtext(side)) for side in ("xmin", "ymin", "xmax", "ymax")]
            for box in ElementTree.parse(file.with_suffix(".xml")).iter("bndbox")
        ]
        hits.append(
            [
                any(b[0] <= x <= b[2] and b[1] <= y <= b[3] for b in boxes)
                for x, y in (top_concept.peak, peak)
            ]
        )
    hit_rate, grad_cam_hit_rate = np.mean(hits, axis=0)
    print(hit_rate, grad_cam_hit_rate)
    # 56% and 69% are documented.
    assert hit_rate >= 0.52
    assert hit_rate >= grad_cam_hit_rate - 0.17
