"""The results of audits and comparisons, as the page shows them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from conceptserve.analysis.audit.findings import AuditFinding, Evidence
from conceptserve.analysis.audit.report import AuditReport
from conceptserve.analysis.audit.verdict import KINDS
from conceptserve.analysis.compare.decision import Group, decide_groups
from conceptserve.analysis.compare.paired import compare_accuracy
from conceptserve.analysis.html_report import to_data_url
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.explorer.held_out import HeldOutGallery
from conceptserve.explorer.queries import Json
from conceptserve.explorer.queries.concepts import is_image_correct
from conceptserve.methods.tasks import NO_LABEL, get_task


@dataclass(frozen=True)
class FinishedAudit:
    """An audit of the images of `gallery`, with the edited `bundle` that produced it."""

    result: AuditReport
    gallery: HeldOutGallery
    bundle: Bundle
    has_label_check: bool = False

    def to_json(self, current: Bundle) -> Json:
        """Serialize the report with the concept names of `current`.

        A later merge or hide changes the numbers, so the report is then marked as `outdated`.
        """
        concepts = {concept.id: concept for concept in current.table.concepts}
        findings = [finding.rename_concepts(concepts) for finding in self.result.findings]
        indices = index_files(self.gallery)
        return {
            "kinds": {kind: description._asdict() for kind, description in KINDS.items()},
            "per_label": self.result.per_label,
            "untested": self.result.untested,
            "has_label_check": self.has_label_check,
            "outdated": current.table.member_ids != self.bundle.table.member_ids,
            "findings": [_serialize_finding(finding, indices) for finding in findings],
        }


def index_files(gallery: HeldOutGallery) -> dict[str, int]:
    """Map each file of `gallery` to the index of its first entry."""
    return {str(path): index for index, path in reversed(list(enumerate(gallery.paths)))}


def _serialize_finding(finding: AuditFinding, indices: dict[str, int]) -> Json:
    files = finding.files or (finding.file,)
    return finding.model_dump(mode="json", by_alias=True, exclude={"files"}) | {
        "evidence": list(map(_serialize_evidence, finding.evidence)),
        "images": [indices[file] for file in files if file in indices],
    }


def _serialize_evidence(evidence: Evidence) -> Json:
    return evidence.model_dump() | {"picture": to_data_url("jpeg", evidence.jpeg)}


def compare_galleries(
    old: HeldOutGallery, new: HeldOutGallery, audit: FinishedAudit | None
) -> Json:
    """Pair two models' results by file: overall, by class, and on the old `audit`'s findings.

    `fixed` and `broken` are indices in `new`. `is_worse` follows the rule of `compare`.
    """
    old_indices, new_indices = index_files(old), index_files(new)
    files = [file for file in new_indices if file in old_indices]
    indices = np.array([new_indices[file] for file in files], int)
    before = _find_correct(old, [old_indices[file] for file in files])
    after = _find_correct(new, indices.tolist())
    class_rows = defaultdict(list)
    for row, entry in enumerate(new.index.photos[index] for index in indices):
        for label in set(entry.labels or [entry.label]) - {NO_LABEL}:
            class_rows[label].append(row)
    get_name = new.bundle.manifest.model.classes.get_unique_label
    groups = [("All photos", Group("overall", np.arange(len(files))))]
    for label, rows in sorted(class_rows.items()):
        groups.append((get_name(label), Group("class", np.array(rows))))
    decisions = decide_groups(before, after, [group for _, group in groups])
    changes = [
        {"name": name, "is_worse": decision.status == "worse"} | decision.accuracy.model_dump()
        for (name, _), decision in zip(groups, decisions, strict=True)
    ]
    # The findings were selected for the old model's errors, so they are measured but not tested.
    changes[1:1] = [
        {"name": _format_group_name(finding)}
        | compare_accuracy(before[mask], after[mask]).model_dump()
        for finding in (audit.result.findings if audit else ())
        if finding.kind in ("shortcut", "suspect", "slice")
        and (mask := np.isin(files, finding.files)).any()
    ]
    return {
        "parent": old.bundle.path.name,
        "groups": changes,
        "fixed": indices[~before & after].tolist(),
        "broken": indices[before & ~after].tolist(),
    }


def _find_correct(gallery: HeldOutGallery, indices: list[int]) -> Array:
    task = get_task(gallery.bundle.manifest.model)
    return np.array([is_image_correct(gallery.index.photos[i], task) for i in indices], bool)


def _format_group_name(finding: AuditFinding) -> str:
    """Name the images of `finding`, as in "Weak slice: waterbird, with forest"."""
    noun, concepts = KINDS[finding.kind].noun.capitalize(), finding.concepts
    if finding.kind != "slice":
        subject = finding.label if finding.mechanism == "leans" else f"not {finding.label}"
        return f"{noun}: {subject}, with {finding.concept}"
    conditions = (f"{'with' if c.present else 'without'} {c.name}" for c in concepts)
    return f"{noun}: {', '.join(filter(None, [finding.label, *conditions]))}"
