"""The outcome of `repair`, and its report."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from conceptserve.analysis.document import (
    Document,
    DocumentPart,
    ProportionChange,
    Severity,
    Table,
    Verdict,
    format_proportion,
    split_table,
)
from conceptserve.baking.repair.proof import (
    Accuracy,
    GroupChange,
    MarginShift,
    RepairProof,
    format_change,
)
from conceptserve.bundle.repairs import RepairedConcept
from conceptserve.bundle.storage import Bundle

RepairStatus = Literal["repaired", "no_shortcut", "refused"]

_SEVERITIES: dict[RepairStatus, Severity] = {
    "repaired": "pass",
    "no_shortcut": "pass",
    "refused": "fail",
}
_MAX_ROWS = 12
_GROUP_NOTE = (
    "The bundle's detectors assign the groups. An edited photo gains the concept, or loses it if "
    "its class usually has it."
)
_CHANGE_COLUMNS = ("Photos", "Before", "After", "Change, points")


@dataclass(frozen=True)
class RepairResult:
    """The outcome of `repair`. Unless `status` is "repaired", nothing was written."""

    status: RepairStatus
    summary: str
    bundle: Bundle | None = None
    concepts: Sequence[RepairedConcept] = ()
    proof: RepairProof | None = None
    """The measurements before and after. None if there was nothing to repair."""
    measured_on: Literal["test", "folds"] | None = None
    strength: float | None = None
    """The fraction of the fitted change that the allowance permitted."""
    weights_file: Path | None = None
    limits: Sequence[str] = ()
    """What the measurements do not cover, as sentences."""
    skipped: Sequence[dict[str, str]] = ()
    """The `file` and the `error` of each image that could not be read."""

    def to_document(self) -> Document:
        """Return the report that the command prints. Its `data` is the output of `--json`."""
        data = {
            "status": self.status,
            "summary": self.summary,
            "bundle": self.bundle and self.bundle.digest,
            "concepts": [concept.model_dump() for concept in self.concepts],
            "measured_on": self.measured_on,
            "strength": self.strength,
            "weights_file": self.weights_file and str(self.weights_file),
            "limits": list(self.limits),
            "skipped": list(self.skipped),
        }
        data |= self.proof.model_dump(mode="json") if self.proof else {}
        severity, reasons = _SEVERITIES[self.status], self._list_reasons()
        verdict = Verdict(severity, self.summary, reasons, self.limits, self._list_next_steps())
        return Document("Repair", data, [verdict, *(_tabulate(self.proof) if self.proof else ())])

    def _list_reasons(self) -> list[str]:
        if self.proof is None or (worst := self.proof.worst_group) is None:
            return []
        verb = "went" if self.status == "repaired" else "would go"
        source = "test photos" if self.measured_on == "test" else "photos, in held-out folds"
        names = f'"{worst.name}"'
        if worst.name_after != worst.name:
            names += f' before, and "{worst.name_after}" after'
        return [
            f"The worst group {verb} {format_change(worst)} right. It is {names}.",
            f"Overall accuracy {verb} {format_change(self.proof.overall)}, on "
            f"{self.proof.overall.images:,} {source}.",
        ]

    def _list_next_steps(self) -> list[str]:
        if self.status == "refused":
            return [
                "Add photos that break the pattern: each class both with and without the concept.",
                "Check with `conceptserve audit` that the model relies on these concepts.",
            ]
        if self.bundle is None:
            return []
        steps = [f"Serve it: conceptserve serve {shlex.quote(str(self.bundle.path))}"]
        if self.weights_file:
            steps.append(f"To serve it elsewhere, use the weights in {self.weights_file}.")
        return steps


def _tabulate(proof: RepairProof) -> list[DocumentPart]:
    shifts = [
        (item.name, item.images, _format_shift(item.before), _format_shift(item.after))
        for item in proof.interventions
    ]
    shift_note = "How far the concept raises the class's logit margin, against a control edit."
    groups = sorted(proof.groups, key=lambda group: group.before.accuracy)
    return [
        *_tabulate_changes("Accuracy", [proof.overall, *proof.classes], "95% intervals."),
        *_tabulate_changes("With and without the concept", groups, _GROUP_NOTE),
        Table("The audit's intervention", ("", "Photos", "Before", "After"), shifts, shift_note),
    ]


def _tabulate_changes(title: str, groups: Sequence[GroupChange], note: str) -> list[Table]:
    rows = [
        (
            group.name,
            group.images,
            _format_accuracy(group.before),
            _format_accuracy(group.after),
            ProportionChange(group.after.accuracy - group.before.accuracy, group.change_interval),
        )
        for group in groups
    ]
    table = Table(title, ("", *_CHANGE_COLUMNS), rows, note)
    return split_table(table, _MAX_ROWS, f"{title}, continued")


def _format_accuracy(estimate: Accuracy) -> str:
    low, high = (round(100 * bound) for bound in estimate.interval)
    return f"{format_proportion(estimate.accuracy)} ({low}–{high})"


def _format_shift(estimate: MarginShift) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(estimate.shift, *estimate.interval)
