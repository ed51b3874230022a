import csv
import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from audits import audit_toy
from conceptserve.analysis import intervals
from conceptserve.analysis.audit.document import build_audit_document
from conceptserve.analysis.audit.findings import AuditFinding, FindingKind
from conceptserve.analysis.audit.verdict import KINDS, list_gate_failures
from conceptserve.analysis.html_report import render_html
from conceptserve.analysis.inspection import inspect_bundle
from conceptserve.bundle.gallery import Gallery
from helpers import run_cli


@given(st.integers(0, 30), st.integers(1, 30), st.integers(1, 1000))
def test_intervals_match_scipy_at_corrected_confidence_level(
    success_count, failure_count, test_count
):
    level = 1 - 0.05 / test_count
    expected = stats.binomtest(success_count, success_count + failure_count).proportion_ci(level)
    assert intervals.estimate_proportion(success_count, success_count + failure_count, test_count)[
        1:
    ] == pytest.approx(expected, abs=1e-6)
    values = np.random.default_rng(success_count).normal(size=failure_count + 1)
    expected = stats.ttest_1samp(values, 0).confidence_interval(level)
    assert intervals.estimate_mean(values, test_count)[1:] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def audited(toy_bundle, tmp_path_factory):
    """A directory in which half of the cold images are red, and its audit."""
    directory = tmp_path_factory.mktemp("images")
    cold = [["blue"]] * 3 + [["red"]] * 3
    return directory, audit_toy(toy_bundle, directory, warm=[["red"]] * 3, cold=cold)


def make_finding(kind, **fields):
    fields = {"label": "cold", "effect": 0.1, "interval": (0, 0.2), "measure": "share"} | fields
    return AuditFinding(kind=kind, summary=f"A <b>{kind}</b>.", **fields)


@pytest.mark.slow
def test_audit_command_applies_fail_on_and_writes_rows(toy_bundle, audited, tmp_path):
    command = "audit", toy_bundle.path, audited[0], "--model", "toy:Planted", "--engine", "torch"
    output = tmp_path / "new/rows.csv"
    process = run_cli(*command, "--json", "--fail-on", "confusion:0.6", "--output", output)
    per_class = {entry["class"]: entry for entry in json.loads(process.stdout)["per_class"]}
    assert (per_class["warm"]["accuracy"], per_class["cold"]["accuracy"]) == (1, 0.5)
    assert per_class["cold"]["top_error"] == {"class": "warm", "images": 3}
    assert len(list(csv.DictReader(output.read_text().splitlines()))) == 9
    process = run_cli(*command, "--fail-on", "confusion:0.6, confusion:0.5", status=1)
    assert "fails on 1 confusion" in process.stderr
    assert process.stdout.index("What to do next") < process.stdout.index("Accuracy by class")


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (("--fail-on", "shortcuts"), 2, "--fail-on"),
        (("--output", "rows.txt"), 2, ".parquet"),
        (("--html", "toy.py/report.html"), 1, "Cannot write"),
    ],
)
def test_audit_command_checks_options_before_opening_bundle(flags, status, cause):
    assert cause in run_cli("audit", "no-bundle", "no-images", *flags, status=status).stderr


def test_audit_gate_fails_on_untested_kind_but_not_on_suspect(audited):
    report = replace(audited[1], findings=[make_finding("suspect")], untested={"slice": "Add 20."})
    assert list_gate_failures(report, {"shortcut": 0, "suspect": 0.2}) == []
    suspect, untested = list_gate_failures(report, {"suspect": 0, "slice": 0})
    assert "<b>suspect</b>" in suspect
    assert untested.endswith("could not test for a weak slice. Add 20.")


@pytest.mark.parametrize(
    ("kinds", "untested", "status", "summary"),
    [
        ((), {}, "pass", "found no shortcut or weak slice in"),
        ((), {"slice": "Add 20."}, "warning", "found no shortcut in"),
        ((), {"shortcut": "Add 20."}, "warning", "No verdict"),
        (("suspect", "label", "label"), {}, "warning", "1 suspected shortcut and 2 likely wrong"),
        (("slice", "shortcut"), {}, "fail", "Do not ship"),
    ],
)
def test_audit_verdict_claims_only_what_was_tested(audited, kinds, untested, status, summary):
    report = replace(audited[1], findings=list(map(make_finding, kinds)), untested=untested)
    verdict = build_audit_document(report).data["verdict"]
    assert verdict["status"] == status
    assert summary in verdict["summary"]
    assert verdict["next_steps"]
    assert ("Add 20." in " ".join(verdict["limits"])) == bool(untested)
    assert "There are no photos of neither." in verdict["limits"]


def test_audit_html_escapes_every_kind_and_hides_statistics(audited):
    assert tuple(KINDS) == get_args(FindingKind)
    advice = "Use `<b>`: conceptserve repair '<b>'"
    findings = [make_finding(kind, label="<b>", advice=advice) for kind in KINDS]
    document = build_audit_document(replace(audited[1], findings=findings))
    html, full_html = render_html(document), render_html(document, full=True)
    assert "<b>" not in full_html
    assert all(f"A &lt;b&gt;{kind}" in html for kind in KINDS)
    assert html.index("What to do next") < html.index("Accuracy by class") < html.index("Shortcuts")
    assert ("Interval" in html, "Interval" in full_html) == (False, True)


def test_inspect_ranks_by_mean_contribution_and_hides_statistics(toy_bundle):
    document, gallery = inspect_bundle(toy_bundle), Gallery.from_bundle(toy_bundle)
    rows = [image.label == 0 for image in gallery.index.photos]
    expected = np.sort(gallery.read_contributions()[rows].mean(axis=0))[::-1]
    red, green, *_ = document.data["top_concepts"]["warm"]
    assert (red["name"], green["name"]) == ("red", "green")
    assert [red["value"], green["value"]] == pytest.approx(expected[:2], abs=0.01)
    for text in ("Dis-CAE", "(FAC)", "AUC"):
        assert text not in str(document.get_parts(full=False))
        assert text in str(document.get_parts(full=True))
