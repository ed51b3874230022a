"""Novelty detection, from the bake to the drift report."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.baking.revisions.publish import publish_bundle
from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.storage import NOVELTY_FILENAME, open_bundle, write_bundle
from conceptserve.cli import app
from conceptserve.core.errors import BundleError, DataError
from conceptserve.core.options import Options
from conceptserve.explain.result_structs import ResultHeader
from conceptserve.explain.summary import UNFAMILIAR_PREFIX
from conceptserve.images.files import find_files
from conceptserve.methods.novelty import NoveltyDetector, NoveltyFeatures, is_unfamiliar
from conceptserve.serving.observability import metrics
from conceptserve.serving.observability.metrics import DriftMeter
from helpers import FIXTURES, REPOSITORY, RecordingProgress

TOY_OPTIONS = {"model": toy.Planted(), "engine": "torch"}
GUIDE = (REPOSITORY / "docs/drift.md").read_text()


def create_image_factory(color):
    return lambda seed: synthetic.make_patched_image(seed, [color])[0]


def make_unseen_images(color, count=40):
    return [create_image_factory(color)(seed) for seed in range(5000, 5000 + count)]


def compute_flagged_rate(results):
    return np.mean([result.novelty.unfamiliar for result in results])


def run_command(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("novelty")
    for color in ("red", "blue"):
        synthetic.write_image_directory(root / color, 100, create_image_factory(color))
    return root


@pytest.fixture(scope="module")
def red_explainer(bake_toy, image_root):
    """Return an explainer with concept examples of every color, but only red traffic."""
    return Explainer.load(bake_toy(classes=None, traffic=image_root / "red"), **TOY_OPTIONS)


def sample_features(rng, count, classes=range(4), noise=1.0):
    """Sample activations around per-class centers, with near-one-hot 50-class probabilities."""
    labels = rng.choice(classes, count)
    centers = np.random.default_rng(0).uniform(0, 4, (50, 32))
    activations = centers[labels] + noise * rng.normal(size=(count, 32))
    return NoveltyFeatures(
        activations.astype("float32"), np.eye(50, dtype="float32")[labels] + 1e-3
    )


def score_novelty(groups, features):
    blanks = NoveltyFeatures(np.tile(np.float32([9, -9]), (64, 16)), np.ones((64, 50), "float32"))
    detector = NoveltyDetector.fit(groups, blanks)
    return detector.score_distances(detector.compute_distances(features))


@pytest.mark.parametrize("count", [20, 60, 400])
def test_novelty_score_is_calibrated_for_any_reference_size(count):
    rng = np.random.default_rng(count)
    scores = np.array(
        [
            score_novelty([sample_features(rng, count)], sample_features(rng, 200))
            for _ in range(1600 // count + 8)
        ]
    )
    assert 0.005 < is_unfamiliar(scores).mean() < 0.035
    assert (scores > 0.5).mean() == pytest.approx(0.5, abs=0.06)


def test_low_variance_group_does_not_make_traffic_unfamiliar():
    rng = np.random.default_rng(0)
    groups = [sample_features(rng, 1500, noise=0.5), sample_features(rng, 300)]
    assert is_unfamiliar(score_novelty(groups, sample_features(rng, 2000))).mean() < 0.04


def test_unseen_class_is_unfamiliar_unless_reference_has_many_classes():
    rng = np.random.default_rng(0)
    few, many = sample_features(rng, 200), sample_features(rng, 60, range(45))
    for familiar, expected in ((few, 1), (many, 0)):
        probabilities = sample_features(rng, 20, [49]).probabilities
        features = NoveltyFeatures(familiar.activations[:20], probabilities)
        flagged_rate = is_unfamiliar(score_novelty([familiar], features)).mean()
        assert flagged_rate == pytest.approx(expected, abs=0.1)


def test_novelty_reference_excludes_concept_examples_and_prefixes_summary(red_explainer):
    red, blue = (red_explainer.explain(make_unseen_images(color)) for color in ("red", "blue"))
    assert compute_flagged_rate(red) <= 0.1
    assert compute_flagged_rate(blue) == 1
    assert blue[0].summary.startswith(f"{UNFAMILIAR_PREFIX}cold (")
    assert all(result.summary.startswith("warm") != result.novelty.unfamiliar for result in red)
    prediction_only = red_explainer.explain(make_unseen_images("red"), explain=False)
    assert [result.novelty for result in prediction_only] == [result.novelty for result in red]


def test_novelty_reference_counts_each_source_image_once(bake_toy, image_root, tmp_path):
    synthetic.write_image_directory(tmp_path / "warm", 60, create_image_factory("green"))
    bundle = bake_toy(
        classes=tmp_path, traffic=image_root / "red", familiar=[*image_root.iterdir()]
    )
    assert bundle.manifest.photos["familiar"] == 260
    assert str(image_root) not in (bundle.path / "manifest.json").read_text()
    for color in synthetic.PATCH_COLORS:
        assert (
            compute_flagged_rate(
                Explainer.load(bundle, **TOY_OPTIONS).explain(make_unseen_images(color))
            )
            <= 0.15
        )


def test_novelty_is_null_with_too_few_reference_images(bake_toy):
    bundle = bake_toy(progress=(progress := RecordingProgress()))
    assert any("needs 20 photos" in note and "there are 16" in note for note in progress.all)
    assert (
        Explainer.load(bundle, **TOY_OPTIONS).explain(make_unseen_images("red", 1)[0]).novelty
        is None
    )


def test_teach_and_publish_preserve_novelty_scores(red_explainer, tmp_path):
    green_images = [synthetic.make_patched_image(seed, ["green"] * 4)[0] for seed in range(12)]
    taught = conceptserve.teach(
        red_explainer.bundle.path, "lawn", green_images, out=tmp_path / "a", **TOY_OPTIONS
    )
    edits = {taught.concept.id: ConceptEdit(was="lawn", name="grass")}
    published = Explainer.load(publish_bundle(taught.bundle, edits, tmp_path / "b"), **TOY_OPTIONS)
    assert published.bundle.path / NOVELTY_FILENAME in published.bundle.served_files
    for image in (*make_unseen_images("red", 3), *make_unseen_images("blue", 1)):
        assert published.explain(image).novelty.score == red_explainer.explain(image).novelty.score


def test_novelty_file_keys_are_pinned_and_validated(red_explainer, tmp_path):
    bundle = red_explainer.bundle
    stored = safetensors.numpy.load_file(bundle.path / NOVELTY_FILENAME)
    pinned = "blank.bias blank.weights distances kept scores surprise_weight usual_classes"
    assert sorted(stored) == pinned.split()
    for activations in (stored["kept"][:2], stored["kept"][:, :4].copy()):
        files = {NOVELTY_FILENAME: safetensors.numpy.save(stored | {"kept": activations})}
        with pytest.raises(BundleError, match=r"too few images|kept is missing or has an invalid"):
            write_bundle(tmp_path / "wrong", bundle.manifest, bundle.arrays, files)
    (shutil.copytree(bundle.path, tmp_path / "copy") / NOVELTY_FILENAME).write_bytes(b"")
    with pytest.raises(BundleError, match=f"{NOVELTY_FILENAME} was changed or damaged"):
        open_bundle(tmp_path / "copy")


def test_drift_meter_counts_novelty_of_every_result(red_explainer):
    meter = DriftMeter("novel", red_explainer.bundle.manifest, None)
    for options in (Options(), Options(explain=False)):
        images = [create_image_factory("red")(1000), *make_unseen_images("blue", 2)]
        for result in red_explainer.run([(image, options) for image in images]):
            meter.record_result(ResultHeader.from_json(result.model_dump_json().encode()), options)
    counts = [
        metrics.REGISTRY.get_sample_value(
            "conceptserve_novelty_total", {"model": "novel", "result": result}
        )
        for result in ("familiar", "unfamiliar", "unchecked")
    ]
    assert counts == [2, 4, 0]


@pytest.mark.slow
def test_drift_guide_adds_novelty_to_format_1_bundle(image_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "format-1/taught", "my-bundle")
    shutil.copytree(image_root / "red", "last-month")
    synthetic.write_image_directory(tmp_path / "today", 30, create_image_factory("blue"))
    synthetic.save_image(create_image_factory("blue")(1), tmp_path / "photo.jpg")
    lines = re.findall(r"^conceptserve (drift .*)", GUIDE, re.M)
    check_arguments, update_arguments = (
        [*shlex.split(e), "--model", "toy:Staged", "--engine", "torch"] for e in lines
    )

    assert json.loads(run_command(*update_arguments, "--json").stdout)["novelty"] is None
    result = run_command(*check_arguments, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert report["summary"].startswith("100% of the photos are unfamiliar; ")
    assert len(report["novelty"]["unfamiliar"]) == 30
    assert run_command(*check_arguments).stdout.lstrip().startswith("Novelty: 100% of the photos")
    shutil.rmtree("today")
    for index, image in enumerate(make_unseen_images("red")):
        synthetic.save_image(image, tmp_path / f"today/{index}.png")
    assert run_command(*check_arguments).exit_code == 0

    watched = Explainer.load("watched-bundle", model=toy.Staged(), engine="torch")
    monkeypatch.setattr(Explainer, "load", lambda name: watched)
    exec(re.search(r"```python\n(.*?)```", GUIDE, re.S)[1], {})
    assert capsys.readouterr().out.startswith(UNFAMILIAR_PREFIX)


def test_drift_reference_rejects_duplicate_images(red_explainer, image_root, tmp_path):
    for index in range(100):
        shutil.copy(image_root / "red/1000.png", tmp_path / f"{index}.png")
    toy_model = "--model", "toy:Planted", "--engine", "torch"
    with pytest.raises(DataError, match="20 distinct images; there are 1"):
        run_command(
            "drift", red_explainer.bundle.path, tmp_path, *toy_model, "--out", tmp_path / "new"
        )


def measure_separation(bundle, familiar, others):
    """Return the flagged rates of `familiar` and `others`, and the novelty score's ROC AUC."""
    explainer = Explainer.load(bundle, many=True)
    known, unknown = (explainer.explain(images, explain=False) for images in (familiar, others))
    scores = [result.novelty.score for result in (*known, *unknown)]
    auc = roc_auc_score([0] * len(known) + [1] * len(unknown), scores)
    familiar_rate, other_rate = compute_flagged_rate(known), compute_flagged_rate(unknown)
    print(f"familiar {familiar_rate:.1%}, others {other_rate:.1%}, AUC {auc:.3f}")
    return familiar_rate, other_rate, auc


@pytest.mark.figures
def test_imagenette_bundle_flags_other_classes(real_data, tmp_path):
    bundle = conceptserve.bake(
        concepts="colours", classes=real_data / "imagenette/train", gallery=False, out=tmp_path
    )
    held_out = (find_files(real_data / name) for name in ("imagenette/test", "flickr/dev"))
    familiar_rate, other_rate, auc = measure_separation(bundle, *held_out)
    assert familiar_rate <= 0.04
    assert other_rate >= 0.6
    assert auc >= 0.95


@pytest.mark.figures
def test_scene_model_flags_dogs(real_data, explainer, tmp_path):
    """The model is ResNet-18 with a new head, trained on 50 of each scene's 60 images."""
    scenes = sorted(scene for scene in (real_data / "scenes").iterdir() if scene.is_dir())
    for scene in scenes:
        (directory := tmp_path / "train" / scene.name).mkdir(parents=True)
        for file in find_files(scene)[:50]:
            shutil.copy(file, directory)
    traces = (explainer.trace_images([file])[0] for file in find_files(tmp_path / "train"))
    pooled = [trace.features.mean(axis=(0, 1)) for trace in traces]
    head = LogisticRegression(max_iter=500).fit(pooled, np.repeat(range(6), 50))
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=6)
    weights = {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    model.fc.load_state_dict(weights)
    torch.save(model.state_dict(), tmp_path / "scenes.pt")
    bundle = conceptserve.bake(
        tmp_path / "scenes.pt",
        architecture="resnet18.tv_in1k",
        transform="pretrained",
        labels=[scene.name for scene in scenes],
        concepts="colours",
        classes=tmp_path / "train",
        gallery=False,
        out=tmp_path / "bundle",
    )
    held_out = [file for scene in scenes for file in find_files(scene)[50:]]
    familiar_rate, dog_rate, _ = measure_separation(
        bundle, held_out, find_files(real_data / "imagewoof")
    )
    assert familiar_rate <= 0.07
    assert dog_rate >= 0.85


def generate_blank_images():
    """Yield uniform and noise images that differ from those generated by a bake."""
    rng = np.random.default_rng(2027)
    for size in ((32, 32), (224, 224), (300, 500), (1200, 1600)):
        for color in (
            (0, 0, 0),
            (255, 255, 255),
            (128, 128, 128),
            *rng.integers(0, 256, (5, 3)),
        ):
            yield np.full((*size, 3), color, np.uint8)
        noise = rng.integers(0, 256, (*size, 3), np.uint8)
        yield from (noise, noise[..., [0, 0, 0]], noise // 128 * 255, noise // 16)
        yield rng.normal(128, 40, (*size, 3)).clip(0, 255).astype(np.uint8)
        yield synthetic.encode_image(noise, "JPEG", quality=60)
        yield Image.fromarray(noise).filter(ImageFilter.GaussianBlur(1))


def test_default_bundle_flags_noise_and_blank_images(explainer):
    assert (
        compute_flagged_rate(explainer.explain(list(generate_blank_images())[::3], explain=False))
        == 1
    )
    assert (explainer.bundle.path / NOVELTY_FILENAME).stat().st_size < 1.5e6


@pytest.mark.figures
def test_default_bundle_accepts_in_distribution_images(real_data):
    familiar_rate, blank_rate, _ = measure_separation(
        None, find_files(real_data / "flickr/dev"), [*generate_blank_images()]
    )
    assert familiar_rate <= 0.05
    assert blank_rate == 1
