"""An audit's report as a document: the verdict, the accuracy by class, then the evidence."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from conceptserve.analysis.audit.findings import AuditFinding, FindingKind
from conceptserve.analysis.audit.report import LABEL_COLUMNS, AuditReport
from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.audit.verdict import KINDS, build_verdict
from conceptserve.analysis.document import (
    Document,
    DocumentPart,
    ImageGrid,
    Paragraph,
    Proportion,
    Section,
    Table,
    format_proportion,
    split_table,
)
from conceptserve.analysis.intervals import estimate_proportion

_MAX_EXPANDED_CLASSES = 20
_MAX_EXPANDED_FINDINGS = 6
_MAX_EXPANDED_LABELS = 15


def build_audit_document(report: AuditReport) -> Document:
    per_class = [entry for sample in report.samples for entry in _list_class_accuracies(sample)]
    verdict = build_verdict(report, per_class)
    parts: list[DocumentPart] = [verdict, *_build_accuracy_tables(report, per_class)]
    statistics: list[DocumentPart] = []
    for kind in KINDS:
        if findings := report.get_findings(kind):
            parts.append(build_findings_section(kind, findings))
            if kind != "label":  # A single image has no interval.
                statistics.append(_build_statistics_table(kind, findings))
    if report.skipped:
        headings = {"file": "File", "error": "Cause"}
        parts.append(Table.from_records("Skipped photos", headings, report.skipped, collapsed=True))
    data = {
        "model": report.model,
        "bundle": report.bundle,
        "verdict": asdict(verdict),
        "photos": report.photos,
        "accuracy": report.accuracy,
        "per_class": per_class,
        "per_label": report.per_label,
        "findings": [f.model_dump(mode="json", by_alias=True) for f in report.findings],
        "untested": report.untested,
        "skipped": report.skipped,
    }
    return Document(f"Audit of {report.model}", data, parts, statistics)


def _list_class_accuracies(sample: AuditSample) -> list[dict[str, Any]]:
    """Return each class's accuracy as JSON. For a multi-label model, that is a label's recall."""
    entries = []
    for label in np.unique(sample.labels).tolist():
        if sample.binary_label not in (None, label):
            continue
        predicted = sample.predicted[sample.labels == label]
        errors = predicted[predicted != label]
        correct = len(predicted) - len(errors)
        accuracy, *interval = estimate_proportion(correct, len(predicted), 1).round_values()
        entry: dict[str, Any] = {"class": sample.get_class_name(label), "images": len(predicted)}
        entry |= {"correct": correct, "accuracy": accuracy, "interval": interval}
        entry["top_error"] = None
        if errors.size and sample.binary_label is None:
            counts = np.bincount(errors)
            other = sample.get_class_name(int(counts.argmax()))
            entry["top_error"] = {"class": other, "images": int(counts.max())}
        entries.append(entry)
    return entries


def _build_accuracy_tables(report: AuditReport, per_class: list[dict[str, Any]]) -> list[Table]:
    if report.per_label:
        rates = "precision", "recall", "accuracy"
        records = [
            entry | {key: Proportion(entry[key]) for key in rates if entry[key] is not None}
            for entry in report.per_label
        ]
        note = "The overall accuracy is the share of images with all of these labels correct."
        headings = {"label": "Label", **LABEL_COLUMNS}
        table = Table.from_records("Accuracy by label", headings, records, note)
        return split_table(table, _MAX_EXPANDED_CLASSES, "The other labels")
    rows = [
        (
            entry["class"],
            Proportion(entry["accuracy"]),
            f"{entry['correct']} of {entry['images']}",
            " to ".join(map(format_proportion, entry["interval"])),
            entry["top_error"] and "{class} ({images})".format_map(entry["top_error"]),
        )
        for entry in sorted(per_class, key=lambda entry: entry["accuracy"])
    ]
    columns = "Class", "Accuracy", "Right", "Likely range", "Most often taken for"
    table = Table("Accuracy by class", columns, rows, "The weakest class is first.")
    return split_table(table, _MAX_EXPANDED_CLASSES, "The other classes")


def build_findings_section(kind: FindingKind, findings: Sequence[AuditFinding]) -> Section:
    """Present the `findings` of one `kind` with their evidence."""
    title, parts = KINDS[kind].title, list[DocumentPart]([Paragraph(KINDS[kind].definition)])
    if kind == "label":
        table = Table("", ("",), [(finding.summary,) for finding in findings])
        tables = split_table(table, _MAX_EXPANDED_LABELS, "More labels to check")
        return Section(title, [*parts, *tables, _build_image_grid(findings)])
    cards = [_build_card(finding, index) for index, finding in enumerate(findings, 1)]
    parts += cards[:_MAX_EXPANDED_FINDINGS]
    if remainder := cards[_MAX_EXPANDED_FINDINGS:]:
        parts.append(Section(f"{len(remainder)} more", remainder, collapsed=True))
    return Section(title, parts)


def _build_card(finding: AuditFinding, number: int) -> Section:
    paragraphs = [Paragraph(text) for text in (finding.summary, finding.advice) if text]
    parts: list[DocumentPart] = [*paragraphs, _build_image_grid([finding])]
    severity = KINDS[finding.kind].severity
    return Section(f"{number}. {finding.label}", parts, severity)


def _build_image_grid(findings: Sequence[AuditFinding]) -> ImageGrid:
    evidence = (item for finding in findings for item in finding.evidence)
    return ImageGrid("", [(e.jpeg, f"{Path(e.file).name}: {e.caption}") for e in evidence])


def _build_statistics_table(kind: FindingKind, findings: Sequence[AuditFinding]) -> Table:
    rows = [
        (
            f"{number}. {finding.label}",
            finding.concept or finding.other,
            finding.effect,
            "{:.3f} to {:.3f}".format(*finding.interval),
        )
        for number, finding in enumerate(findings, 1)
    ]
    measures = "; or ".join(dict.fromkeys(finding.measure for finding in findings))
    note = f"Effect: {measures}. The intervals hold together at 95%."
    columns = "Finding", "Concept or class", "Effect", "Interval"
    return Table(f"Statistics: {KINDS[kind].title.lower()}", columns, rows, note)
