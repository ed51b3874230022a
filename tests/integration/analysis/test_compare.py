import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import task_models
import toy
from audits import audit_directory, audit_toy
from conceptserve import Explainer
from conceptserve.analysis.compare.comparison import compare_bundles
from conceptserve.analysis.compare.matching import match_concepts
from conceptserve.analysis.compare.pairing import match_classes
from conceptserve.analysis.compare.regressions import find_regressions
from conceptserve.core.errors import DataError, OptionError
from conceptserve.core.progress import QuietProgress
from helpers import run_cli

LOAD_FLAGS = "--model", "toy:Planted", "--engine", "torch"


@pytest.fixture(scope="module")
def regressed_bundle(bake_toy):
    """Another architecture, input size and class order. It takes green for cold, not for warm."""
    model = toy.Staged().requires_grad_(False)
    model.head.weight[:2, 1] = torch.tensor([0, 20])
    model.head.weight[:], model.head.bias[:] = model.head.weight.flip(0), model.head.bias.flip(0)
    return bake_toy(model, labels=toy.LABELS[::-1], preprocessing=toy.PREPROCESSING | {"size": 80})


@pytest.fixture(scope="module")
def audited(toy_bundle, tmp_path_factory):
    """A directory whose first 8 of 25 warm images are green, and the audit of `toy_bundle`."""
    directory = tmp_path_factory.mktemp("images")
    warm = [["green"]] * 8 + [["red"]] * 17
    return directory, audit_toy(toy_bundle, directory, warm=warm, cold=[["blue"]] * 8)


def compare_samples(old, new, class_indices):
    matches = match_concepts(old[0].explainer.bundle, new[0].explainer.bundle)
    return find_regressions(old, new, class_indices, matches, QuietProgress().stage)


def test_compare_command_fails_and_explains_regressed_class(
    toy_bundle, regressed_bundle, audited, tmp_path
):
    directory, page = audited[0], tmp_path / "report.html"
    paths = toy_bundle.path, regressed_bundle.path
    flags = "--audit", directory, "--fail-on", "regression", "--json", "--html", page
    process = run_cli("compare", *paths, *flags, *LOAD_FLAGS, status=1)
    data = json.loads(process.stdout)
    assert "worse on warm" in data["verdict"]["summary"]
    assert data["verdict"]["summary"] in process.stderr
    assert "not requested" in data["bundles"][1]["audit"]["untested"]["label"]
    warm, cold = data["regression"]["classes"]
    assert (warm["class"], warm["status"], warm["before"], warm["after"]) == (
        "warm",
        "worse",
        1,
        0.68,
    )
    assert warm["interval"][0] < -0.32 < warm["interval"][1] < 0
    assert (cold["class"], cold["broken"], cold["status"]) == ("cold", 0, "unchanged")
    files = sorted(warm["broken_images"]["files"])
    assert files == [str(directory / f"warm/{index}.png") for index in range(8)]
    assert [entry["name"] for entry in data["regression"]["slices"]] == ["warm with green"]

    concept = warm["broken_images"]["concepts"][0]
    assert concept["name"] == "green"
    for bundle, model, key in (
        (toy_bundle, toy.Planted(), "before"),
        (regressed_bundle, None, "after"),
    ):
        explainer = Explainer.load(bundle, model=model, engine="torch", precision="float32")
        results = explainer.explain(files, target="warm", versus="cold", concepts="all")
        values = [
            c.contribution for result in results for c in result.concepts if c.name == "green"
        ]
        assert concept[key] == pytest.approx(np.mean(values), abs=0.01)

    html = page.read_text()
    assert (
        html.index("Do not ship") < html.index("Accuracy by class") < html.index("data:image/jpeg")
    )
    assert "now taken for cold. Outlined: green" in html
    assert "Adjusted p" not in html


def test_compare_command_passes_improved_model(toy_bundle, regressed_bundle, audited):
    command = "compare", regressed_bundle.path, toy_bundle.path, "--audit", audited[0], *LOAD_FLAGS
    output = run_cli(*command, "--fail-on", "regression", "--full").stdout
    assert output.startswith("The new model passes")
    for text in ("better on warm", "There are no photos of neither", "Adjusted p"):
        assert text in output


def test_compare_command_does_not_pass_without_enough_images(toy_bundle, tmp_path):
    command = "compare", toy_bundle.path, toy_bundle.path, *LOAD_FLAGS, "--fail-on", "regression"
    assert "--audit" in run_cli(*command, status=2).stderr
    audit_toy(toy_bundle, tmp_path, warm=[["red"]] * 5, cold=[["blue"]] * 5)
    assert "too few photos" in run_cli(*command, "--audit", tmp_path, status=1).stderr


def test_find_regressions_fails_slice_of_unchanged_class(toy_bundle, tmp_path):
    warm = [["green"]] * 10 + [["red"]] * 20
    (sample,) = audit_toy(toy_bundle, tmp_path, warm=warm).samples
    numbers = np.array([int(file.stem) for file in sample.files])
    old, new = ([replace(sample, predicted=1 * errors)] for errors in (numbers >= 20, numbers < 10))
    report = compare_samples(old, new, {0: 0})
    assert report.outcome == "failed"
    assert [(g.change, g.status) for g in report.get_groups("class")] == [(0, "unchanged")]
    assert (report.groups[0].name, report.groups[0].change) == ("warm with green", -1)


@pytest.mark.slow
def test_find_regressions_pairs_multi_label_models_by_name(bake_toy, tmp_path):
    labels = task_models.write_images(tmp_path / "images", 32)
    table = task_models.write_table(tmp_path / "labels.csv", labels)
    reordered = task_models.Tagger().requires_grad_(False)
    reordered.head.weight[:] = reordered.head.weight[[1, 2, 0]]
    reordered.head.weight[2] = 0  # It never predicts red.
    old = task_models.bake_tagger(bake_toy, table)
    settings = {"labels": ["green", "blue", "red"], "allow_low_accuracy": True}
    new = task_models.bake_tagger(bake_toy, table, reordered, **settings)
    samples = [audit_directory(bundle, table, engine="torch").samples for bundle in (old, new)]
    report = compare_samples(*samples, match_classes(old.manifest.model, new.manifest.model, table))
    changed = {group.name: group for group in report.get_groups("class") if group.change}
    assert list(changed) == ["red"]
    assert (changed["red"].status, changed["red"].broken) == ("worse", 16)
    assert changed["red"].broken_images.concepts[0].name == "red"
    assert report.get_groups("overall")[0].after == 0.5


def test_match_classes_rejects_ambiguous_and_missing_classes(toy_bundle, audited, tmp_path):
    spec, directory = toy_bundle.manifest.model, audited[0]

    def replace_spec(**changes):
        return type(spec).model_validate(spec.model_dump() | changes)

    reordered = replace_spec(labels=("Cold", "neither", "warm"))
    assert match_classes(spec, reordered, directory) == {0: 2, 1: 0}
    shutil.copytree(directory / "cold", tmp_path / "1")
    assert match_classes(spec, spec, tmp_path) == {1: 1}
    with pytest.raises(DataError, match="'cold' for the old model and 'neither' for the new"):
        match_classes(spec, reordered, tmp_path)
    with pytest.raises(DataError, match=r"(?s)not the new one.*'warm'"):
        match_classes(spec, replace_spec(labels=("hot", "cold", "neither")), directory)
    with pytest.raises(OptionError, match="the new model's is multi-label"):
        match_classes(spec, replace_spec(output="sigmoid"), directory)


def test_compare_bundles_reports_changed_reliance(toy_bundle, regressed_bundle):
    data = compare_bundles({"old": toy_bundle, "new": regressed_bundle}, {}, {}).data
    assert data["verdict"]["summary"].startswith("No verdict")
    changes = data["reliances"]
    green = next(e for e in changes if (e["class"], e["concept"][-5:]) == ("warm", "green"))
    assert green["after"] < green["before"] - 0.1
    assert compare_bundles({"old": toy_bundle, "same": toy_bundle}, {}, {}).data["reliances"] == []


def test_compare_bundles_separates_classes_with_duplicate_labels(bake_toy, toy_data, tmp_path):
    for index, name in enumerate(("warm", "cold")):
        shutil.copytree(toy_data / "classes" / name, tmp_path / str(index))
    retrained = toy.Planted().requires_grad_(False)
    retrained.head.weight[0, 1] = 0
    settings = {"labels": ["crane", "crane", "neither"], "classes": tmp_path}
    bundles = {"old": bake_toy(**settings), "new": bake_toy(retrained, **settings)}
    assert {change["class"] for change in compare_bundles(bundles, {}, {}).data["reliances"]} == {
        "crane (0)"
    }
