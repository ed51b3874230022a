"""Multi-label models: label tables, results, audit and evaluation."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import synthetic
from conceptserve import Explainer, Result
from conceptserve.analysis.audit.report import run_audit
from conceptserve.analysis.evaluate.evaluation import evaluate_dataset
from conceptserve.analysis.flat_tables import write_results
from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.validation import input_checks
from conceptserve.baking.validation.accuracy import check_multi_label_accuracy
from conceptserve.bundle.gallery import GalleryImage
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Options
from conceptserve.core.progress import QuietProgress
from conceptserve.explorer.queries.concepts import get_outcome
from conceptserve.methods.metrics import LabelMatrix
from conceptserve.sources.class_labels.reader import read_classes
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Example
from conceptserve.sources.formats.registry import read_dataset
from task_models import Tagger, add_label_errors, bake_tagger, write_images, write_table

IMAGE_COUNT = 40


@pytest.fixture(scope="module")
def tagged_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagged")
    labels = write_images(directory, IMAGE_COUNT)
    table = write_table(directory / "labels.csv", labels)
    return SimpleNamespace(directory=directory, labels=labels, table=table)


@pytest.fixture(scope="module")
def tagger(bake_toy, tagged_data):
    return Explainer.load(bake_tagger(bake_toy, tagged_data.table), model=Tagger(), engine="torch")


def draw_image(*colors):
    return synthetic.make_patched_image(7, colors)[0]


def test_bake_accuracy_counts_each_image_once(tagger):
    accuracy = tagger.bundle.manifest.accuracy
    assert (accuracy.photos, accuracy.correct, accuracy.balanced) == (IMAGE_COUNT, IMAGE_COUNT, 1)


def test_bake_rejects_swapped_labels(bake_toy, tagged_data):
    with pytest.raises(ModelError, match=r"(?s)'green' as 'red', 'red' as 'green'.*label order"):
        bake_tagger(bake_toy, tagged_data.table, labels=["green", "red", "blue"])


def test_sampled_checks_measure_each_label(tagger, tagged_data):
    classes = read_classes(tagged_data.table, tagger.spec)
    inputs = BakeInputs(
        classes={label: list(map(Example, files)) for label, files in classes.items()}
    )
    accuracy = input_checks.check_sample_accuracy(inputs, tagger.spec, tagger.inference, 30, False)
    assert accuracy.correct == accuracy.photos > 10
    input_checks.confirm_label_order(inputs, tagger.spec, tagger.inference, QuietProgress())
    inputs.classes |= {0: inputs.classes[1], 1: inputs.classes[0]}
    with pytest.raises(ModelError, match=r"'red' as output 1 \(AUC 1\.00\)"):
        input_checks.confirm_label_order(inputs, tagger.spec, tagger.inference, QuietProgress())


def test_accuracy_check_rejects_chance_level_but_not_shifted_threshold(tagger):
    truth = np.random.default_rng(0).random((200, 3)) < 0.05
    # Predicting no label at all is correct for most images, but ranks them at chance.
    constant = LabelMatrix([0, 1, 2], truth, np.full(truth.shape, -1.0))
    with pytest.raises(ModelError, match=r"mean ROC AUC of the labels is 0\.50"):
        check_multi_label_accuracy(constant, tagger.spec, allow_low=False)
    shifted = LabelMatrix([0, 1, 2], truth, truth - 2.0)
    assert check_multi_label_accuracy(shifted, tagger.spec, allow_low=False).balanced == 0.5


def test_result_lists_every_predicted_label_regardless_of_top_k(tagger):
    image = draw_image("red", "green", "blue")
    (body,) = tagger.run_json([(image, Options(top_k=1))])
    result = Result.model_validate_json(body, strict=True)
    assert result.model_dump_json().encode() == body
    assert result.predicted_labels == tagger.explain(image).predictions
    first, second, third = (f"{p.label} ({p.format_output()})" for p in result.predicted_labels)
    assert result.summary.split(": ")[-2].endswith(
        f"{first}, mainly because of the {result.target.label} itself. Also predicted"
    )
    assert result.summary.endswith(f"Also predicted: {second} and {third}.")


def test_summary_distinguishes_unpredicted_target(tagger):
    empty, red = tagger.explain([draw_image(), draw_image("red")], target="blue")
    assert (empty.task, empty.predicted_labels) == ("multi_label", [])
    assert "No label is predicted. Below the 50% threshold: blue (12%)" in empty.summary
    assert f"Predicted: {red.describe_prediction()}. Below the 50% threshold: blue" in red.summary
    assert [prediction.label for prediction in red.predicted_labels] == ["red"]


def test_flat_table_includes_predicted_labels(tagger, tmp_path):
    results = tagger.explain([draw_image(), draw_image("red", "blue")], concepts=0)
    write_results(zip(["a", "b"], results, strict=True), tmp_path / "results.csv")
    empty, both = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (empty["label"], empty["predicted_labels"]) == ("", "[]")
    assert sorted(json.loads(both["predicted_labels"])) == ["blue", "red"]


def test_audit_of_correct_model_has_no_findings(tagger, tagged_data):
    report = run_audit(tagger, tagged_data.table, QuietProgress().stage)
    assert (report.photos, report.accuracy, report.findings) == (IMAGE_COUNT, 1, [])
    assert [(row["positives"], row["accuracy"]) for row in report.per_label] == [(20, 1)] * 3


def test_audit_merges_copies_in_class_directories(tagger, tagged_data, tmp_path):
    for name, labels in tagged_data.labels.items():
        for label in labels:
            (tmp_path / label).mkdir(exist_ok=True)
            shutil.copy(tagged_data.directory / name, tmp_path / label)
    report = run_audit(tagger, tmp_path, QuietProgress().stage)
    assert (report.photos, report.accuracy, report.findings) == (35, 1, [])


def test_audit_reports_errors_per_label(tagger, tagged_data, tmp_path):
    labels = add_label_errors(tagged_data.labels)
    table = write_table(tmp_path / "labels.csv", labels)
    report = run_audit(tagger, table, QuietProgress().stage, tagged_data.directory)
    assert report.accuracy == (IMAGE_COUNT - 7) / IMAGE_COUNT
    errors = [(row["false_negatives"], row["false_positives"]) for row in report.per_label]
    assert errors == [(0, 0), (4, 0), (0, 3)]
    confusions = {finding.label: finding for finding in report.get_findings("confusion")}
    assert confusions["green"].summary.startswith("4 of 24 images with the label green are missed")
    assert (confusions["blue"].error, confusions["blue"].concept) == ("false_positive", "blue")
    assert {*confusions["green"].files, *confusions["blue"].files} == {
        str(tagged_data.directory / name)
        for name in labels
        if labels[name] != tagged_data.labels[name]
    }


def test_audit_finds_shortcut_of_one_label(tagger, tmp_path):
    # The red patch is a shortcut: half of the green images are falsely predicted `red`.
    for seed in range(60):
        image, _ = synthetic.make_patched_image(seed, ["green", "red"][: 1 + seed % 2])
        Image.fromarray(image).save(tmp_path / f"{seed}.png")
    rows = [f"{seed}.png,0,1" for seed in range(60)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,red,green", *rows]))
    (finding,) = run_audit(tagger, table, QuietProgress().stage).get_findings("shortcut")
    assert (finding.kind, finding.error) == ("shortcut", "false_positive")
    assert finding.summary.startswith("red is pulled by red. Photos without that label are 100%")


def test_evaluate_measures_each_predicted_label(tagger, toy_data):
    dataset = read_dataset(path := toy_data / "patches", Source(path=str(path)))
    results = tagger.explain([example.read() for example in dataset.examples])
    predicted = [prediction.label for result in results for prediction in result.predicted_labels]
    assert len(predicted) > len(results)
    counts = {
        row["label"]: row["images"] for row in evaluate_dataset(tagger, dataset).data["per_label"]
    }
    assert counts == {label: predicted.count(label) for label in synthetic.PATCH_COLORS}


def test_bake_sorts_unlabelled_images_by_every_predicted_label(bake_toy, tmp_path):
    write_images(tmp_path, 16)
    discovery = {"concepts": 2, "names": False, "method": "crops", "scales": [5]}
    bundle = bake_tagger(bake_toy, tmp_path, concepts=(), discover=True, discovery=discovery)
    assert bundle.arrays.tcav.photos.tolist() == [8, 8, 8]
    assert {concept.found_in for concept in bundle.manifest.concepts} == {0, 1, 2}


@pytest.mark.parametrize(("probability", "outcome"), [(0.9, "correct"), (0.2, "false_negative")])
def test_get_outcome_uses_label_probability_of_format_2_entry(probability, outcome):
    entry = GalleryImage(
        file="a", label=0, predicted=1, probability=probability, predicted_probability=1
    )
    assert get_outcome(entry, "multi_label") == outcome
