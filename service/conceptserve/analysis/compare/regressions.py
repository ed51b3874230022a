"""Comparing two models image by image, in every class and slice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from conceptserve.analysis.audit.findings import format_sentence
from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.analysis.audit.slice_concepts import SliceConcepts, describe_conditions
from conceptserve.analysis.compare.decision import (
    Group,
    GroupDecision,
    GroupKind,
    GroupStatus,
    decide_groups,
)
from conceptserve.analysis.compare.evidence import ChangedImages, ChangeExplainer
from conceptserve.analysis.compare.matching import ConceptMatches
from conceptserve.analysis.compare.paired import MIN_BROKEN_COUNT, AccuracyChange, compare_accuracy
from conceptserve.analysis.compare.pairing import PairedPredictions, pair_predictions
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.arrays import Array
from conceptserve.core.progress import StageCallback
from conceptserve.core.records import Record
from conceptserve.core.threads import map_ordered
from conceptserve.explain.summary import is_seen
from conceptserve.methods.slices import Condition, enumerate_slices

_STATUS_RANKS = {"worse": 0, "possibly_worse": 1, "better": 2, "unchanged": 3, "too_few_images": 4}
_MAX_SLICES = 20
_MAX_UNCHANGED_SLICES = 3
_MAX_SHARED_FRACTION = 0.5
_SLICE_DISCOUNT = 0.9
_MIN_EXPLAINED_GROUPS, _MAX_EXPLAINED_GROUPS = 4, 20
_MAX_EXPLAINED_IMAGES = 12


class SliceCondition(Record):
    id: str
    """The concept's id in the new bundle."""
    name: str
    present: bool


class GroupChange(AccuracyChange):
    """How the two models differ on all images, a class or a slice."""

    kind: GroupKind
    name: str
    label: str | None = Field(serialization_alias="class")
    """None if the group spans the classes."""
    concepts: tuple[SliceCondition, ...]
    status: GroupStatus
    p_value: float
    min_drop: float
    """See `GroupDecision`."""
    broken_images: ChangedImages
    fixed_images: ChangedImages


@dataclass(frozen=True)
class RegressionReport:
    groups: list[GroupChange]
    """The most serious first. Of the slices, only those that changed most are included."""
    audited_classes: list[str]
    """Without the absence of a multi-label model's labels, which `groups` has as classes too."""
    missing_classes: list[str]
    """The new model's classes that have no images."""
    matches: ConceptMatches
    """Only concepts that both bundles have can define slices."""

    def get_groups(self, kind: GroupKind) -> list[GroupChange]:
        return [group for group in self.groups if group.kind == kind]

    @cached_property
    def untestable_classes(self) -> list[GroupChange]:
        """The audited classes that would not fail even if the new model got every image wrong."""
        audited = set(self.audited_classes)
        classes = (group for group in self.get_groups("class") if group.name in audited)
        return [group for group in classes if group.before < group.min_drop]

    @property
    def outcome(self) -> Literal["passed", "failed", "undecided"]:
        if any(group.status == "worse" for group in self.groups):
            return "failed"
        untestable_count, count = len(self.untestable_classes), len(self.audited_classes)
        return "undecided" if 2 * untestable_count > count or not count else "passed"


class _NamedGroup(NamedTuple):
    group: Group
    label: str | None = None
    conditions: tuple[Condition, ...] = ()
    """They index the new bundle's concepts."""


_DecidedGroup = tuple[_NamedGroup, GroupDecision]


def find_regressions(
    old: Sequence[AuditSample],
    new: Sequence[AuditSample],
    class_indices: Mapping[int, int],
    matches: ConceptMatches,
    stage: StageCallback,
    min_drop: float | None = None,
) -> RegressionReport:
    """Compare the `AuditReport.samples` of two models on the same images.

    `class_indices` is from `match_classes`, and `min_drop` is that of `decide_groups`.
    """
    predictions = pair_predictions(old, new, class_indices)
    groups = [_NamedGroup(Group("overall", predictions.get_overall_rows()))]
    groups += _iter_classes(predictions)
    groups += list(_iter_slices(predictions, groups, matches.list_index_pairs()))
    before, after = predictions.before, predictions.after
    decisions = decide_groups(before, after, [entry.group for entry in groups], min_drop)
    decided = sorted(zip(groups, decisions, strict=True), key=_compute_sort_key)
    selected = sorted(_drop_redundant_slices(decided, predictions), key=_compute_sort_key)
    spec, group_labels = matches.new.manifest.model, {entry.label for entry in groups}
    labels = list(map(spec.classes.get_unique_label, range(len(spec.labels))))
    return RegressionReport(
        groups=_explain_groups(selected, predictions, matches, stage),
        audited_classes=[label for label in labels if label in group_labels],
        missing_classes=[label for label in labels if label not in group_labels],
        matches=matches,
    )


def _iter_classes(predictions: PairedPredictions) -> Iterator[_NamedGroup]:
    for index, sample in enumerate(predictions.new):
        labels, rows = sample.labels[predictions.images[:, 1]], predictions.get_sample_rows(index)
        for label in np.unique(labels).tolist():
            yield _NamedGroup(Group("class", rows[labels == label]), sample.get_class_name(label))


def _iter_slices(
    predictions: PairedPredictions,
    parents: Sequence[_NamedGroup],
    concept_pairs: Sequence[tuple[int, int]],
) -> Iterator[_NamedGroup]:
    """Yield the slices of `parents` in which enough results changed for a test.

    Both models' detectors have equal weight. One model's detections correlate with its own errors,
    so slices that they define alone would differ between two equally good models.
    """
    if not concept_pairs:
        return
    old, new = predictions.old[0], predictions.new[0]
    old_cells, new_cells = map(np.ix_, predictions.images.T, np.transpose(concept_pairs))
    confidence = (old.confidence[old_cells] + new.confidence[new_cells]) / 2
    seen = is_seen(old.is_seen[old_cells] | new.is_seen[new_cells], confidence)
    bundle, columns = new.explainer.bundle, [new_index for _, new_index in concept_pairs]
    can_be_absent = SliceConcepts(bundle, Gallery.from_bundle(bundle)).is_context[columns]
    is_changed = predictions.before != predictions.after
    for (_, rows), label, _ in parents:
        if is_changed[rows].sum() < MIN_BROKEN_COUNT:
            continue
        slices = enumerate_slices(seen[rows % len(seen)], can_be_absent, MIN_BROKEN_COUNT)
        for conditions, members in zip(*slices, strict=True):
            if is_changed[rows[members]].sum() >= MIN_BROKEN_COUNT:
                terms = tuple(Condition(columns[index], present) for index, present in conditions)
                yield _NamedGroup(Group("slice", rows[members]), label, terms)


def _compute_sort_key(entry: _DecidedGroup) -> tuple[int, bool, float]:
    """Order by status, then slices last, and then by the size of the change."""
    (group, label, conditions), (accuracy, status, *_) = entry
    statistic = accuracy.change * accuracy.images**0.5
    # Of two slices with nearly the same images, prefer one condition within one class.
    statistic *= _SLICE_DISCOUNT ** ((len(conditions) > 1) + (len(conditions) > 0 and not label))
    statistic *= -1 if status == "better" else 1
    return _STATUS_RANKS[status], group.kind == "slice", statistic


def _drop_redundant_slices(
    decided: Sequence[_DecidedGroup], predictions: PairedPredictions
) -> Iterator[_DecidedGroup]:
    """Yield the sorted groups, except slices whose changed images an earlier group accounts for."""
    classes = {entry.label: entry.group for entry, _ in decided if entry.group.kind == "class"}
    is_changed, image_count = predictions.before != predictions.after, len(predictions.images)
    # By the direction of the change: the images in a listed slice, and in a class that changed.
    in_slice, in_class = np.zeros((2, 2, image_count), bool)
    slice_count = unchanged_count = 0
    for entry, decision in decided:
        (kind, rows), change = entry.group, decision.accuracy.change
        is_gain = int(change > 0)
        images = rows[is_changed[rows] & (predictions.after[rows] == is_gain)] % image_count
        if kind != "slice":
            in_class[is_gain, images] |= kind == "class" and decision.status in ("worse", "better")
            yield entry, decision
            continue
        is_unchanged = decision.status in ("unchanged", "too_few_images")
        if is_unchanged and (change >= 0 or unchanged_count == _MAX_UNCHANGED_SLICES):
            continue
        parent = classes.get(entry.label)
        is_covered = in_slice[is_gain, images]
        if is_unchanged or not (parent and _differs_from_rest(rows, parent.rows, predictions)):
            is_covered |= in_class[is_gain, images]
        if is_covered.mean() < _MAX_SHARED_FRACTION and slice_count < _MAX_SLICES:
            in_slice[is_gain, images] = True
            slice_count, unchanged_count = slice_count + 1, unchanged_count + is_unchanged
            yield entry, decision


def _differs_from_rest(rows: Array, parent_rows: Array, predictions: PairedPredictions) -> bool:
    """Return whether the intervals of the change in `rows` and in other `parent_rows` are apart."""
    inside, outside = (
        compare_accuracy(predictions.before[subset], predictions.after[subset]).interval
        for subset in (rows, np.setdiff1d(parent_rows, rows))
    )
    return inside[1] < outside[0] or outside[1] < inside[0]


def _explain_groups(
    decided: Sequence[_DecidedGroup],
    predictions: PairedPredictions,
    matches: ConceptMatches,
    stage: StageCallback,
) -> list[GroupChange]:
    """List every group's changed images, and explain a sample of those of the first groups."""
    before, after, explainer = (
        predictions.before,
        predictions.after,
        ChangeExplainer(predictions, matches),
    )
    changed_rows = [
        [_sort_rows(rows[mask[rows]], predictions) for mask in (before & ~after, after & ~before)]
        for ((_, rows), *_), _ in decided
    ]
    sampled_rows: list[set[int]] = [set() for _ in decided]
    for index in _select_explained_groups(decided):
        for rows in changed_rows[index]:
            sampled_rows[index].update(sample_indices(rows, _MAX_EXPLAINED_IMAGES).tolist())
    pending, changes = sorted(set[int]().union(*sampled_rows)), {}
    advance = stage("Explaining changed predictions", len(pending))
    results = map_ordered(
        explainer.explain_row, pending, predictions.new[0].explainer.batcher.concurrency
    )
    for row, change in zip(pending, results, strict=True):
        changes[row] = change
        advance(1)

    def summarize_rows(rows: list[int], sampled: set[int]) -> ChangedImages:
        return explainer.summarize_changes(rows, [changes[row] for row in rows if row in sampled])

    concepts, groups = matches.new.manifest.concepts, []
    for ((group, label, conditions), decision), (broken, fixed), sampled in zip(
        decided, changed_rows, sampled_rows, strict=True
    ):
        description = format_sentence(describe_conditions(conditions, concepts))
        groups.append(
            GroupChange(
                **decision.accuracy.model_dump(),
                kind=group.kind,
                name=f"{label or 'all photos'} {description}".rstrip(),
                label=label,
                concepts=tuple(
                    SliceCondition(id=concepts[i].id, name=concepts[i].name, present=present)
                    for i, present in conditions
                ),
                status=decision.status,
                p_value=round(decision.p_value, 4),
                min_drop=round(decision.min_drop, 4),
                broken_images=summarize_rows(broken, sampled),
                fixed_images=summarize_rows(fixed, sampled),
            )
        )
    return groups


def _select_explained_groups(decided: Sequence[_DecidedGroup]) -> list[int]:
    """Return the indices of the groups that changed clearly, padded with other classes."""
    has_worse_part = any(e.group.kind != "overall" and d.status == "worse" for e, d in decided)
    clear, others = [], []
    for index, (entry, (accuracy, status, *_)) in enumerate(decided):
        if status in ("unchanged", "too_few_images"):
            if entry.group.kind == "class" and accuracy.broken + accuracy.fixed:
                others.append(index)
        elif entry.group.kind != "overall" or not has_worse_part:
            clear.append(index)
    return clear[:_MAX_EXPLAINED_GROUPS] + others[: max(_MIN_EXPLAINED_GROUPS - len(clear), 0)]


def _sort_rows(rows: Array, predictions: PairedPredictions) -> list[int]:
    """Sort `rows` by the descending size of the change of their margin."""

    def compute_change(row: int) -> float:
        (old, old_image), (new, new_image) = predictions.resolve_row(row)
        return abs(float(new.margins[new_image] - old.margins[old_image]))

    return sorted(rows.tolist(), key=compute_change, reverse=True)
