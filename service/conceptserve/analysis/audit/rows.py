"""An audit as a table with one row for each image."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from conceptserve.analysis.audit.report import AuditReport
from conceptserve.analysis.flat_tables import check_table_suffix, write_records
from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.storage.staging import create_staging_directory

ROW_COLUMNS = {
    "file": "VARCHAR",
    "label": "VARCHAR",
    "prediction": "VARCHAR",
    "probability": "DOUBLE",
    "correct": "BOOLEAN",
    "margin": "DOUBLE",
    "suggested_label": "VARCHAR",
    "findings": "VARCHAR",
    "seen": "VARCHAR",
    "error": "VARCHAR",
}


def check_destination(path: Path) -> None:
    """Raise an error unless `write_rows` can write to `path`. Missing directories are created."""
    check_table_suffix(path)
    if path.is_dir():
        raise OptionError(f"The output {path} is a directory; expected a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_staging_directory(path.parent):
            pass
    except OSError as error:
        raise ConceptServeError(f"Cannot write {path}: {error.strerror}.") from error


def write_rows(report: AuditReport, path: Path) -> None:
    """Write a row for each audited or skipped image to `path`, a .csv or .parquet file."""
    check_destination(path)
    write_records(_iter_rows(report), ROW_COLUMNS, path)


def _iter_rows(report: AuditReport) -> Iterator[dict[str, object]]:
    findings: dict[str, list[str]] = defaultdict(list)
    for index, finding in enumerate(report.findings):
        for file in finding.files:
            findings[file].append(f"{finding.kind} {index}")
    suggestions = {finding.file: finding.other for finding in report.get_findings("label")}
    sample = report.samples[0]
    concepts = sample.explainer.bundle.manifest.concepts
    describe = _describe_class if sample.binary_label is None else _describe_labels
    for image, file in enumerate(map(str, sample.files)):
        seen = np.flatnonzero(sample.is_seen[image])
        seen = seen[np.argsort(-sample.confidence[image, seen], kind="stable")]
        yield describe(report, image) | {
            "file": file,
            "suggested_label": suggestions.get(file),
            "findings": _encode_list(findings.get(file, ())),
            "seen": _encode_list(concepts[index].name for index in seen),
        }
    yield from map(dict, report.skipped)


def _describe_class(report: AuditReport, image: int) -> dict[str, object]:
    (sample,) = report.samples
    label, predicted = int(sample.labels[image]), int(sample.predicted[image])
    return {
        "label": sample.get_class_name(label),
        "prediction": sample.get_class_name(predicted),
        "probability": round(float(sample.probabilities[image]), 4),
        "correct": label == predicted,
        "margin": round(-float(sample.margins[image]), 4),
    }


def _describe_labels(report: AuditReport, image: int) -> dict[str, object]:
    """Describe a multi-label image. The numbers are those of its label with the worst margin."""

    def list_labels(classes: list[int]) -> str:
        pairs = zip(report.samples, classes, strict=True)
        return _encode_list(
            s.get_class_name(index) for s, index in pairs if index == s.binary_label
        )

    worst = max(report.samples, key=lambda sample: sample.margins[image])
    return {
        "label": list_labels([sample.labels[image] for sample in report.samples]),
        "prediction": list_labels([sample.predicted[image] for sample in report.samples]),
        "probability": round(float(worst.probabilities[image]), 4),
        "correct": all(s.labels[image] == s.predicted[image] for s in report.samples),
        "margin": round(-float(worst.margins[image]), 4),
    }


def _encode_list(items: Iterable[str]) -> str:
    return json.dumps(list(items), ensure_ascii=False)
