"""Confusions, wrong labels and the table of audited images."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pytest

import toy
from audit_samples import STAGE, read_samples, read_toy_samples
from audits import audit_toy
from color_labeller import ColorLabeller, add_color_labeller
from conceptserve import Explainer
from conceptserve.analysis.audit import rows
from conceptserve.analysis.audit.confusions import find_confusions
from conceptserve.analysis.audit.document import build_audit_document
from conceptserve.analysis.audit.label_errors import check_labels
from conceptserve.analysis.audit.label_references import select_images
from conceptserve.analysis.audit.report import run_audit
from conceptserve.analysis.html_report import render_html
from conceptserve.core.errors import ConceptServeError, ModelError
from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.sources.labeller.model import Labeller
from task_models import Tagger, bake_tagger, write_images, write_table

WARM, COLD = [["red", "green"]] * 15, [["blue"]] * 15


@pytest.fixture
def labelled_bundle(toy_bundle, tmp_path, monkeypatch):
    return add_color_labeller(toy_bundle, tmp_path / "store", monkeypatch)


@pytest.fixture(scope="module")
def confused_audit(toy_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("confused")
    (root / "cold").mkdir()
    (root / "cold/<b>.jpg").write_bytes(b"junk")
    cold = [["blue"]] * 6 + [["green"]] * 3 + [["red", "red", "red"]]
    return root, audit_toy(toy_bundle, root, warm=[["red"]] * 6, cold=cold)


def test_audit_reports_confusion_and_skipped_file(confused_audit):
    root, audit = confused_audit
    (confusion,) = audit.get_findings("confusion")
    assert (confusion.label, confusion.other, confusion.effect) == ("cold", "warm", 0.4)
    # Red contributes more, but only in one image.
    assert [concept.name for concept in confusion.concepts] == ["green"]
    assert confusion.summary.endswith("seen in 3).")
    assert sorted(confusion.files) == [str(root / f"cold/{index}.png") for index in range(6, 10)]
    assert confusion.files[0].endswith("9.png")
    assert [entry["file"] for entry in audit.skipped] == [str(root / "cold/<b>.jpg")]
    assert "<b>" not in (html := render_html(build_audit_document(audit)))
    assert "&lt;b&gt;.jpg" in html


def test_confusion_names_no_concept_that_is_not_seen(confused_audit):
    (sample,) = confused_audit[1].samples
    unseen = replace(sample, is_seen=np.zeros_like(sample.is_seen))
    (confusion,) = find_confusions([unseen], [set()], STAGE)
    assert confusion.summary.endswith("no known concept accounts for it.")
    assert {evidence.caption for evidence in confusion.evidence} == {"no known concept"}


def test_confusion_traces_each_image_once_and_matches_its_result(confused_audit, monkeypatch):
    (sample,), traced = confused_audit[1].samples, []
    trace_images = sample.explainer.trace_images

    def record_trace(files, **options):
        traced.extend(map(str, files))
        return trace_images(files, **options)

    monkeypatch.setattr(sample.explainer, "trace_images", record_trace)
    (confusion,) = find_confusions([sample], [set()], STAGE)
    assert sorted(traced) == sorted(confusion.files)
    evidence = confusion.evidence[0]
    result = sample.explainer.explain(evidence.file, target="warm", versus="cold")
    assert evidence.caption == f"green {result.concepts[0].contribution:+.1f}"


def test_confusion_names_no_concept_when_residual_dominates(bake_toy, tmp_path):
    biased = toy.Planted().requires_grad_(False)
    biased.head.bias[2] = 40
    audit = audit_toy(bake_toy(biased), tmp_path, biased, warm=[["blue"]] * 3)
    (confusion,) = audit.get_findings("confusion")
    assert confusion.summary.endswith("taken for neither; no known concept accounts for it.")


def test_check_labels_doubts_wrong_label_and_not_model_errors(labelled_bundle, tmp_path):
    # The model takes green alone for warm, but all such images are labelled cold.
    cold = [["red", "green"], *COLD, *[["green"]] * 8]
    samples = read_toy_samples(labelled_bundle, tmp_path / "images", warm=WARM, cold=cold)
    (finding,), doubted, untested = check_labels(samples, STAGE)
    assert finding.files == (finding.file,) == (str(tmp_path / "images/cold/0.png"),)
    assert finding.summary == (
        "0.png is labelled cold, but looks like warm: 5 of the 5 most similar photos are warm."
    )
    assert (untested, len(finding.evidence)) == (None, 1)
    (confusion,) = find_confusions(samples, doubted, STAGE)
    assert confusion.summary.startswith("8 of 24 photos of cold")


def test_check_labels_compares_with_gallery_when_class_is_not_audited(labelled_bundle, tmp_path):
    cold = [["red", "green"], *COLD, *COLD]
    samples = read_toy_samples(labelled_bundle, tmp_path / "images", cold=cold)
    (finding,) = check_labels(samples, STAGE).findings
    assert (Path(finding.file).name, finding.other) == ("0.png", "warm")


def test_check_labels_says_why_it_cannot_test(toy_bundle, labelled_bundle, tmp_path, monkeypatch):
    def get_cause(bundle, name, use_labeller=True, **classes):
        samples = read_toy_samples(bundle, tmp_path / name, **classes)
        check = check_labels(samples, STAGE, use_labeller)
        assert (check.findings, check.doubted) == ([], [set()])
        return check.untested

    def raise_error(*args):
        raise ModelError("Cannot get the labeller")

    assert "baked without it" in get_cause(toy_bundle, "small", cold=WARM[:2])
    assert "--no-marks" in get_cause(labelled_bundle, "small", False)
    assert "at least 10 photos, but there are 2" in get_cause(labelled_bundle, "small")
    monkeypatch.setattr(ColorLabeller, "encode", lambda _, pixels: np.ones((len(pixels), 1, 3)))
    cause = get_cause(labelled_bundle, "large", warm=WARM, cold=[*COLD, ["red"]])
    assert "The labeller cannot judge" in cause
    monkeypatch.setattr(Labeller, "open", raise_error)
    assert get_cause(labelled_bundle, "large") == "Cannot get the labeller"


def test_select_images_is_bounded_and_counts_omitted_errors(confused_audit):
    margins = np.random.default_rng(0).normal(size=20_000)
    sample = replace(confused_audit[1].samples[0], margins=margins, labels=np.arange(20_000) % 7)
    images, weights, omitted_error_count = select_images([sample])
    assert len(set(images)) == len(images) == 1300
    assert set(np.argsort(-margins)[:1000]) < set(images)
    assert weights.sum() == pytest.approx(20_000)
    assert omitted_error_count == (margins > 0).sum() - (margins[images] > 0).sum()


@pytest.mark.slow
def test_multi_label_audit_doubts_and_lists_each_label(bake_toy, tmp_path, monkeypatch):
    labels = write_images(tmp_path, 80)
    bundle = bake_tagger(bake_toy, write_table(tmp_path / "clean.csv", labels))
    assert (labels["image-1.png"], labels["image-3.png"]) == (("red",), ("blue",))
    errors = {"image-1.png": ("red", "green"), "image-3.png": ()}
    table = write_table(tmp_path / "noisy.csv", labels | errors)
    bundle = add_color_labeller(bundle, tmp_path / "store", monkeypatch)
    report = run_audit(Explainer.load(bundle, model=Tagger(), engine="torch"), table, STAGE)
    assert {(Path(f.file).name, f.label, f.error) for f in report.findings} == {
        ("image-1.png", "green", "false_negative"),
        ("image-3.png", "blue", "false_positive"),
    }
    rows.write_rows(report, path := tmp_path / "rows.parquet")
    query = "SELECT label, prediction, margin < 0 FROM read_parquet(?) WHERE NOT correct ORDER BY 1"
    expected = [('["red", "green"]', '["red"]', True), ("[]", '["blue"]', True)]
    assert duckdb.execute(query, [str(path)]).fetchall() == expected


def test_write_rows_has_one_row_per_image(confused_audit, tmp_path):
    root, audit = confused_audit
    (sample,) = audit.samples
    renamed = replace(sample, files=[Path("=1+1.png"), *sample.files[1:]])
    rows.write_rows(replace(audit, samples=[renamed]), path := tmp_path / "new/rows.csv")
    with path.open(encoding="utf-8-sig") as stream:
        table = {row["file"]: row for row in csv.DictReader(stream)}
    assert len(table) == 17
    assert "'=1+1.png" in table
    assert table[str(root / "cold/<b>.jpg")]["error"] == audit.skipped[0]["error"]
    row = table[file := str(root / "cold/6.png")]
    assert (row["label"], row["prediction"], row["correct"]) == ("cold", "warm", "false")
    result = sample.explainer.explain(file, target="cold", versus="warm")
    assert float(row["margin"]) == pytest.approx(result.target.logit, abs=1e-3)
    assert float(row["probability"]) == pytest.approx(result.predictions[0].probability, abs=1e-3)
    assert json.loads(row["seen"]) == ["green"]
    index = audit.findings.index(*audit.get_findings("confusion"))
    assert f"confusion {index}" in json.loads(row["findings"])
    assert "confusion" not in table[str(root / "cold/1.png")]["findings"]


@pytest.mark.parametrize("name", ["rows.txt", "directory.csv", "file/rows.csv"])
def test_check_destination_rejects_unwritable_path(tmp_path, name):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(ConceptServeError, match=Path(name).name):
        rows.check_destination(tmp_path / name)


@pytest.mark.figures
@pytest.mark.parametrize("flipped_fraction", [0, 0.05])
def test_check_labels_on_imagenette_with_1000_class_model(real_data, tmp_path, flipped_fraction):
    root, rng = real_data / "imagenette/train", np.random.default_rng(0)
    files, names = find_files(root)[::2], [path.name for path in list_subdirectories(root)]
    flipped = set(rng.permutation(len(files))[: round(flipped_fraction * len(files))].tolist())
    for index, file in enumerate(files):
        others = [name for name in names if name != file.parent.name]
        directory = tmp_path / (rng.choice(others) if index in flipped else file.parent.name)
        directory.mkdir(exist_ok=True)
        shutil.copyfile(file, directory / f"{index}.jpg")
    check = check_labels(read_samples(Explainer.load(many=True), tmp_path), STAGE)
    listed = {int(Path(finding.file).stem) for finding in check.findings}
    print(f"{len(listed & flipped)} of {len(flipped)} flipped labels, in a list of {len(listed)}")
    assert check.untested is None
    if flipped:
        assert len(listed & flipped) >= max(0.8 * len(flipped), 0.7 * len(listed))
    else:
        assert len(listed) <= 0.03 * len(files)
