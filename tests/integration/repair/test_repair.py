"""`repair` on toy models whose shortcut is a green patch."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import conceptserve
import synthetic
import task_models
import toy
from conceptserve import Client, Explainer
from conceptserve.analysis import verification
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.errors import BundleError, ModelError, OptionError
from conceptserve.core.progress import QuietProgress
from helpers import FIXTURES, assert_same, require_program, run_cli
from processes import Gateway

PATCHES = {
    "warm": [["red", "green"], ["red", "green"], ["red"]],
    "cold": [["blue"], ["blue"], ["blue", "green"]],
}


class NoteRecorder(QuietProgress):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


def write_images(root, first_seed, count=30, patches=PATCHES):
    for offset, (label, patterns) in enumerate(patches.items()):
        for index in range(count):
            seed = first_seed + offset * count + index
            image, _ = synthetic.make_patched_image(seed, patterns[index % 3])
            synthetic.save_image(image, root / label / f"{index}.png")
    return root


def hash_files(directory):
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


def measure_accuracy(bundle, directory, **load_options):
    files = sorted(directory.glob("*/*.png"))
    results = Explainer.load(bundle, engine="torch", **load_options).explain(files, explain=False)
    return np.mean(
        [r.predictions[0].label == f.parent.name for r, f in zip(results, files, strict=True)]
    )


def run_repair(bundle, images, out, **options):
    return conceptserve.repair(bundle, images, out=out, engine="torch", **options)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("repair")
    write_images(root / "fit", 3000)
    write_images(root / "test", 4000)
    torch.save({"model": toy.Biased().state_dict(), "epoch": 7}, root / "biased.pt")
    return root


@pytest.fixture(scope="module")
def biased_bundle(bake_toy, workspace):
    return bake_toy("toy:Biased", weights=workspace / "biased.pt", familiar=workspace / "test")


@pytest.fixture(scope="module")
def repaired(biased_bundle, workspace):
    original_files = hash_files(biased_bundle.path)
    options = {"test": workspace / "test", "save_weights": workspace / "fixed.pt"}
    out = workspace / "repaired"
    result = run_repair(biased_bundle, workspace / "fit", out, ignore="green", **options)
    assert hash_files(biased_bundle.path) == original_files
    return result


def test_repair_reports_accuracy_that_served_bundles_have(biased_bundle, repaired, workspace):
    overall, worst = repaired.proof.overall, repaired.proof.worst_group
    for bundle, reported in ((biased_bundle, overall.before), (repaired.bundle, overall.after)):
        assert measure_accuracy(bundle, workspace / "test") == pytest.approx(
            reported.accuracy, 1e-3
        )
    assert (worst.name, worst.images) == ("cold, with green", 10)
    assert worst.before.accuracy < 0.3
    assert worst.after.accuracy == 1
    (intervention,) = repaired.proof.interventions
    assert abs(intervention.after.shift) < intervention.before.shift / 5


def test_repaired_bundle_identifies_itself(biased_bundle, repaired, workspace):
    manifest = repaired.bundle.manifest
    (record,) = manifest.repairs
    assert (record.concept_names, record.previous_bundle) == (["green"], biased_bundle.digest)
    assert manifest.model.weights_digest != manifest.backbone_digest
    assert manifest.backbone_digest == biased_bundle.manifest.model.weights_digest
    assert manifest.concepts == biased_bundle.manifest.concepts
    # The default engine converts the new weights, and must reproduce the new probe logits.
    result = Explainer.load(repaired.bundle).explain(workspace / "test/cold/2.png")
    assert (result.model.repaired, result.model.engine) == (True, "openvino")
    assert result.predictions[0].label == "cold"


def test_repaired_statistics_equal_those_of_new_bake(biased_bundle, repaired, workspace):
    progress = NoteRecorder()
    rebaked = conceptserve.bake(
        workspace / "fixed.pt",
        previous=repaired.bundle.path,
        out=workspace / "rebaked",
        allow_low_accuracy=True,
        engine="torch",
        progress=progress,
    )
    assert rebaked.manifest.model == repaired.bundle.manifest.model
    assert rebaked.manifest.repairs == repaired.bundle.manifest.repairs
    assert any("include the repair that ignores green" in note for note in progress.notes)
    actual, expected = repaired.bundle.arrays, rebaked.arrays
    assert actual.tcav.influence != pytest.approx(biased_bundle.arrays.tcav.influence, abs=0.1)
    assert actual.tcav.influence == pytest.approx(expected.tcav.influence, abs=1e-3)
    # The null distribution draws other random regions, which can decide an influence near zero.
    is_large = np.abs(expected.tcav.influence) > 1
    assert is_large.sum() == 3
    assert actual.tcav.p_value[is_large] == pytest.approx(expected.tcav.p_value[is_large], abs=0.01)
    assert actual.cavs.baseline == pytest.approx(expected.cavs.baseline, abs=1e-3)
    traffic, expected_traffic = repaired.bundle.manifest.traffic, rebaked.manifest.traffic
    assert traffic.seen == expected_traffic.seen
    assert traffic.unexplained == pytest.approx(expected_traffic.unexplained, abs=1e-3)
    gallery, expected_gallery = map(Gallery.from_bundle, (repaired.bundle, rebaked))
    assert gallery.index == expected_gallery.index
    np.testing.assert_array_equal(
        gallery.read_contributions(), expected_gallery.read_contributions()
    )


def test_bake_from_repaired_bundle_with_new_weights_says_how_to_repeat(repaired, workspace):
    progress = NoteRecorder()
    settings = {"previous": repaired.bundle.path, "allow_low_accuracy": True, "engine": "torch"}
    out = workspace / "retrained"
    bundle = conceptserve.bake(workspace / "biased.pt", out=out, progress=progress, **settings)
    assert bundle.manifest.repairs == ()
    assert "the repair that ignores green: the weights are new" in bundle.origin.not_carried_over
    assert any("repair BUNDLE IMAGES --ignore green --out NEW" in note for note in progress.notes)


@pytest.mark.parametrize(("name", "expected"), [("fixed.pt", True), ("biased.pt", False)])
def test_verify_agrees_with_saved_weights_only(repaired, workspace, name, expected):
    bundle, files = repaired.bundle, sorted(workspace.glob("test/cold/?.png"))
    pipeline = verification.load_reference_pipeline(
        bundle, "toy:Biased", workspace / name, "toy:transform"
    )
    explainer = Explainer.load(bundle, engine="torch")
    report = verification.verify_bundle(explainer, pipeline, files, 0.001, lambda count: None)
    assert report.data["passed"] == expected
    assert torch.load(workspace / name)["epoch"] == 7


def test_command_repairs_what_audit_confirms_and_then_finds_nothing(biased_bundle, workspace):
    arguments = biased_bundle.path, workspace / "fit", "--out", workspace / "automatic"
    report = json.loads(run_cli("repair", *arguments, "--engine", "torch", "--json").stdout)
    assert (report["status"], report["measured_on"]) == ("repaired", "folds")
    assert report["concepts"][0]["name"] == "green"
    assert report["worst_group"]["after"]["accuracy"] > 0.9
    second = run_repair(workspace / "automatic", workspace / "fit", workspace / "second")
    assert second.status == "no_shortcut"
    assert not (workspace / "second").exists()


def test_repair_writes_nothing_if_model_does_not_rely_on_concept(repaired, workspace, tmp_path):
    options = {"ignore": "green", "save_weights": tmp_path / "new.pt"}
    result = run_repair(repaired.bundle, workspace / "test", tmp_path / "out", **options)
    assert (result.status, result.bundle) == ("refused", None)
    assert "The worst group would not improve" in result.summary
    assert not any(tmp_path.iterdir())


def test_repair_writes_nothing_if_test_accuracy_falls(biased_bundle, workspace, tmp_path):
    for label, colors in (("warm", ["blue", "green"]), ("cold", ["blue"])):
        for index in range(8):
            image, _ = synthetic.make_patched_image(index, colors)
            synthetic.save_image(image, tmp_path / f"test/{label}/{index}.png")
    options = {"ignore": "green", "test": tmp_path / "test"}
    result = run_repair(biased_bundle, workspace / "fit", tmp_path / "out", **options)
    assert "more than the allowance of 10 points" in result.summary
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_repair_uses_thumbnails_for_model_with_hidden_layer(
    bake_toy, toy_data, workspace, tmp_path
):
    model = toy.Biased()
    model.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3))
    with torch.no_grad():
        model.head[1].weight[:], model.head[1].bias[:] = toy.Biased().head.weight / 10, 0
    classes = shutil.copytree(toy_data / "classes", tmp_path / "classes")
    bundle = bake_toy(model, classes=classes)
    shutil.rmtree(classes)
    result = run_repair(bundle, workspace / "fit", tmp_path / "out", ignore="green")
    assert measure_accuracy(bundle, workspace / "test") < 0.9
    assert measure_accuracy(result.bundle, workspace / "test") > 0.9
    old, new = (Gallery.from_bundle(b).index.photos for b in (bundle, result.bundle))
    assert [entry.file for entry in new] == [entry.file for entry in old]
    assert new[0].logits != old[0].logits


@pytest.mark.parametrize("source", ["format-1", "format-2", "no gallery"])
def test_repair_accepts_earlier_formats_and_missing_gallery(bake_toy, tmp_path, source):
    if source == "no gallery":
        bundle = bake_toy(toy.Staged(), gallery=False).path
    else:
        bundle = FIXTURES / source / "taught"
    patches = {"warm": PATCHES["warm"], "cold": [["blue"], ["blue"], ["green"]]}
    images = write_images(tmp_path / "images", 0, patches=patches)
    result = run_repair(bundle, images, tmp_path / "out", ignore="green", model=toy.Staged())
    assert result.proof.overall.before.accuracy < 0.9
    assert measure_accuracy(result.bundle, images, model="toy:Staged") > 0.9


@pytest.mark.slow
def test_torchserve_serves_repaired_bundle_with_examples(repaired, workspace, redis_server):
    require_program("java")
    image, path = (workspace / "test/cold/2.png").read_bytes(), repaired.bundle.path
    expected = Explainer.load(path, engine="torch").explain(image, examples=1)
    flags = "--backend", "torchserve", "--engine", "torch", "--examples", "--threads", 1
    with Gateway(path, *flags, "--redis", redis_server.url) as server:
        for _ in range(2):  # The second response is from the cache.
            actual = Client(server.url).explain(image, examples=1)
            assert_same(*(result.model_dump(exclude={"examples"}) for result in (actual, expected)))
            assert actual.examples.similar[0].image == expected.examples.similar[0].image
    assert (actual.model.repaired, actual.predictions[0].label) == (True, "cold")


@pytest.mark.slow
def test_repair_changes_only_affected_label_of_multi_label_model(bake_toy, tmp_path):
    model = task_models.Tagger()
    with torch.no_grad():
        model.head.weight[0, 1] = 50  # Green also predicts red.
    labels = task_models.write_images(tmp_path / "images", 64)
    table = task_models.write_table(tmp_path / "images/labels.csv", labels)
    bundle = task_models.bake_tagger(bake_toy, table, model, allow_low_accuracy=True)
    result = run_repair(bundle, table, tmp_path / "out", ignore="green")
    assert result.proof.overall.before.accuracy < 0.8
    assert result.proof.overall.after.accuracy > 0.95
    image = tmp_path / "images/image-2.png"
    results = [Explainer.load(b, engine="torch").explain(image) for b in (bundle, result.bundle)]
    before, after = ({p.label: p.logit for p in r.predictions} for r in results)
    assert before["red"] > 0 > after["red"]
    assert (after["green"], after["blue"]) == (before["green"], before["blue"])
    old, new = (Gallery.from_bundle(b).index.photos for b in (bundle, result.bundle))
    assert sum(entry.label < 0 for entry in new) < sum(entry.label < 0 for entry in old)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ignore": "gren"}, OptionError, "Did you mean 'green'"),
        ({"max_accuracy_drop": 5}, OptionError, "expected 0 to 1"),
        ({"save_weights": "fixed.onnx"}, OptionError, "ends in .safetensors or .pt"),
        ({"save_weights": "biased.pt"}, OptionError, "never overwritten"),
        ({"save_weights": "new/fixed.pt"}, OptionError, "overlaps the bundle"),
        ({"model": "toy:Deep"}, ModelError, "do not fit the architecture"),
        ({"out": "fit"}, BundleError, "already exists"),
    ],
)
def test_repair_rejects_invalid_arguments_before_running_model(
    biased_bundle, workspace, monkeypatch, options, error, message
):
    monkeypatch.chdir(workspace)
    progress = NoteRecorder()
    progress.stage = lambda title, total: pytest.fail(title)
    with pytest.raises(error, match=message):
        conceptserve.repair(biased_bundle, "fit", progress=progress, **{"out": "new"} | options)
