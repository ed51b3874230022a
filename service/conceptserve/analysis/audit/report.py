"""Running an audit and building its report."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from conceptserve.analysis.audit import slices
from conceptserve.analysis.audit.confusions import find_confusions
from conceptserve.analysis.audit.findings import AuditFinding, FindingKind
from conceptserve.analysis.audit.label_errors import check_labels
from conceptserve.analysis.audit.sample import AuditSample, collect_samples
from conceptserve.analysis.audit.shortcuts.search import find_shortcuts
from conceptserve.core.errors import OptionError
from conceptserve.core.progress import StageCallback
from conceptserve.explain.explainer import Explainer
from conceptserve.sources.class_labels.reader import read_classes

LABEL_COLUMNS = {
    "positives": "Images",
    "false_negatives": "Missed",
    "false_positives": "False positives",
    "precision": "Precision",
    "recall": "Recall",
    "accuracy": "Accuracy",
}


@dataclass(frozen=True)
class AuditReport:
    model: str
    bundle: str
    photos: int
    accuracy: float
    """For a multi-label model, the fraction of images with every annotated label correct."""
    findings: list[AuditFinding]
    """Most serious first: shortcuts, suspects, slices, confusions, then labels."""
    skipped: list[dict[str, str]]
    per_label: list[dict[str, Any]] = field(default_factory=list)
    """For a multi-label model, each annotated label's error counts and rates."""
    untested: dict[FindingKind, str] = field(default_factory=dict)
    """The kinds of finding that could not be tested, each with the cause as a sentence."""
    samples: Sequence[AuditSample] = field(default=(), repr=False)
    """The model's outputs for each image."""

    def get_findings(self, kind: str) -> list[AuditFinding]:
        return [finding for finding in self.findings if finding.kind == kind]


def run_audit(
    explainer: Explainer,
    labels_path: Path,
    stage: StageCallback,
    image_directory: Path | None = None,
    search_marks: bool = True,
    kinds: Collection[FindingKind] = get_args(FindingKind),
) -> AuditReport:
    """Search for the findings of `kinds`. Regression models are rejected.

    `labels_path` has one subdirectory per class, or is a table of labels for the files in
    `image_directory`. `search_marks` allows the labeller to run, if the bundle was baked with it.
    """
    spec = explainer.spec
    if spec.output == "regression":
        raise OptionError(
            f"An audit needs classes, but {spec.name} is a regression model. `explain`, `inspect`, "
            "`evaluate` and `drift` work without classes."
        )
    classes = read_classes(labels_path, spec, image_directory)
    samples, label_counts, skipped = collect_samples(explainer, classes, stage)
    causes: dict[FindingKind, str | None] = {
        kind: "It was not requested." for kind in get_args(FindingKind) if kind not in kinds
    }
    findings: list[AuditFinding] = []
    dragged = doubted = [set[int]() for _ in samples]
    if "shortcut" in kinds:
        search = find_shortcuts(samples, stage, search_marks)
        advice = _format_repair_advice(explainer, labels_path, image_directory)
        findings += [f.model_copy(update={"advice": advice}) for f, _ in search.confirmed]
        findings += [finding for finding, _ in search.suspects]
        dragged, causes["shortcut"] = list(map(search.get_dragged_images, samples)), search.untested
    label_findings: Sequence[AuditFinding] = []
    if "label" in kinds:
        label_findings, doubted, causes["label"] = check_labels(samples, stage, search_marks)
    if "slice" in kinds:
        findings += slices.find_slices(samples, stage, doubted)
        causes["slice"] = slices.get_untested_cause(samples)
    if "confusion" in kinds:
        findings += find_confusions(samples, list(map(set.union, dragged, doubted)), stage)
    is_correct = np.all([sample.predicted == sample.labels for sample in samples], axis=0)
    return AuditReport(
        model=spec.name,
        bundle=explainer.bundle.digest,
        photos=len(is_correct),
        accuracy=round(float(is_correct.mean()), 4),
        findings=[*findings, *label_findings],
        untested={kind: cause for kind, cause in causes.items() if cause},
        skipped=skipped,
        samples=samples,
        per_label=[
            {"label": spec.classes.get_unique_label(label)}
            | {key: getattr(counts, key) for key in LABEL_COLUMNS}
            for label, counts in label_counts.items()
        ],
    )


def add_label_findings(report: AuditReport, stage: StageCallback) -> AuditReport:
    """Check the labels of `report`, an audit that left out the kind `label`."""
    check = check_labels(report.samples, stage, use_labeller=True)
    untested = dict(report.untested)
    del untested["label"]
    if check.untested:
        untested["label"] = check.untested
    return replace(report, findings=[*report.findings, *check.findings], untested=untested)


def _format_repair_advice(
    explainer: Explainer, labels_path: Path, image_directory: Path | None
) -> str:
    bundle = explainer.bundle.path
    arguments = ["conceptserve", "repair", bundle, labels_path, "--out", f"{bundle.name}-repaired"]
    arguments += ["--images", image_directory] if image_directory else []
    return f"Remove the shortcut with: {shlex.join(map(str, arguments))}"
