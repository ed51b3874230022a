"""Measuring a repair on images that its fit did not use, and deciding whether to keep it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.audit.shortcuts.cue import compute_margins
from conceptserve.analysis.compare.paired import compare_accuracy
from conceptserve.analysis.document import format_proportion
from conceptserve.analysis.intervals import estimate_mean, estimate_proportion
from conceptserve.baking.repair.observations import CueObservation, Observations
from conceptserve.core.arrays import Array
from conceptserve.core.records import Record

MIN_GROUP_SIZE = 5
"""A smaller group cannot be the worst group."""

type Interval = tuple[float, float]


class Accuracy(Record):
    accuracy: float
    interval: Interval

    @classmethod
    def from_mask(cls, is_correct: Array) -> Self:
        value, *bounds = estimate_proportion(is_correct.sum(), len(is_correct), 1).round_values()
        return cls(accuracy=value, interval=(bounds[0], bounds[1]))


class GroupChange(Record):
    """The accuracy on one group of images, before and after the repair."""

    name: str
    images: int
    before: Accuracy
    after: Accuracy
    change_interval: Interval
    """The 95% interval of the paired change."""

    @classmethod
    def from_masks(cls, name: str, is_correct: Array) -> Self:
        """Summarize `is_correct`, of shape (2, images): before and after."""
        before, after = map(Accuracy.from_mask, is_correct)
        interval = compare_accuracy(*is_correct).interval
        count = is_correct.shape[1]
        return cls(name=name, images=count, before=before, after=after, change_interval=interval)


class WorstGroup(Record):
    """The lowest accuracy of any group. Before and after, it may be that of different groups."""

    name: str
    images: int
    before: Accuracy
    after: Accuracy
    name_after: str
    is_gain_significant: bool
    """Whether the group that was the worst has improved by more than chance."""


class MarginShift(Record):
    shift: float
    interval: Interval

    @classmethod
    def from_shifts(cls, shifts: Array) -> Self:
        value, low, high = estimate_mean(shifts, 1).round_values()
        return cls(shift=value, interval=(low, high))


class InterventionChange(Record):
    """How far a cue raises the logit margin of the class that it stands for, against a control."""

    name: str
    images: int
    before: MarginShift
    after: MarginShift
    is_reduced: bool
    """Whether the shift was significant, and has fallen significantly."""


class RepairProof(Record):
    """The measurements of a repair. All intervals are at 95%, each for its own group."""

    overall: GroupChange
    worst_group: WorstGroup | None
    classes: tuple[GroupChange, ...]
    groups: tuple[GroupChange, ...]
    """Each class with and without each cue, followed by the images that were edited."""
    interventions: tuple[InterventionChange, ...]

    def find_objection(self, max_accuracy_drop: float) -> str | None:
        """Return why the repair must not be written, as a sentence, or None."""
        before, after = self.overall.before.accuracy, self.overall.after.accuracy
        if before - after > max_accuracy_drop + 1e-9:
            return (
                f"Overall accuracy would fall {format_change(self.overall)}, which is more than "
                f"the allowance of {100 * max_accuracy_drop:g} points (--max-accuracy-drop)."
            )
        if (worst := self.worst_group) is None:
            return f"No group has the {MIN_GROUP_SIZE} photos that are needed to measure a repair."
        if worst.after.accuracy <= worst.before.accuracy:
            return f"The worst group would not improve: it would go {format_change(worst)}."
        if not worst.is_gain_significant and not any(i.is_reduced for i in self.interventions):
            return (
                f"The worst group would go {format_change(worst)}, but on {worst.images} photos "
                "that may be chance, and the intervention shows no reliance that was removed."
            )
        return None


def format_change(group: GroupChange | WorstGroup) -> str:
    before, after = (format_proportion(side.accuracy) for side in (group.before, group.after))
    return f"from {before} to {after}"


@dataclass(frozen=True)
class LogitChanges:
    """What a repair adds to the logits of `Observations`."""

    images: Array
    """(images, labels)."""
    pairs: Sequence[Array]
    """For each cue, (pairs, 2, labels)."""


def measure_repair(
    observed: Observations, changes: LogitChanges, is_training_data: bool
) -> RepairProof:
    """Compare the model of `observed` before and after `changes`.

    Edited images can be the worst group only if the real ones cannot show the shortcut: the model
    was trained on them, or no class occurs both with and without a cue.
    """
    logits = observed.outputs.logits, observed.outputs.logits + changes.images
    correct_masks = {
        id(sample): np.array([_predict(sample, side) == sample.labels for side in logits])
        for sample in observed.samples
    }
    classes = [
        GroupChange.from_masks(sample.get_class_name(label), correct_masks[id(sample)][:, rows])
        for sample in observed.samples
        for label in np.unique(sample.labels).tolist()
        for rows in [sample.labels == label]
    ]
    groups, edited_groups, interventions, has_contrast = [], [], [], False
    for cue, pair_changes in zip(observed.cues, changes.pairs, strict=True):
        for label in np.unique(cue.sample.labels).tolist():
            pair = _split_class(cue, label, correct_masks[id(cue.sample)])
            has_contrast |= sum(group.images >= MIN_GROUP_SIZE for group in pair) == 2
            groups += pair
        if len(cue.pair_images) >= MIN_GROUP_SIZE:
            group, intervention = _measure_intervention(cue, pair_changes)
            edited_groups.append(group)
            interventions.append(intervention)
    candidates = groups if has_contrast and not is_training_data else groups + edited_groups
    return RepairProof(
        overall=GroupChange.from_masks("all photos", np.all([*correct_masks.values()], axis=0)),
        worst_group=_find_worst_group(candidates),
        classes=tuple(classes),
        groups=(*groups, *edited_groups),
        interventions=tuple(interventions),
    )


def _predict(sample: AuditSample, logits: Array) -> Array:
    return np.asarray(sample.to_class_logits(logits).argmax(axis=1))


def _split_class(cue: CueObservation, label: int, is_correct: Array) -> list[GroupChange]:
    """Return the groups of the class `label` with and without `cue`, unless they are empty."""
    name, has_cue = cue.sample.get_class_name(label), cue.certainty > 0.5
    return [
        GroupChange.from_masks(f"{name}, {preposition} {cue.name}", is_correct[:, rows])
        for preposition, mask in (("with", has_cue), ("without", ~has_cue))
        if (rows := mask & (cue.sample.labels == label)).any()
    ]


def _measure_intervention(
    cue: CueObservation, changes: Array
) -> tuple[GroupChange, InterventionChange]:
    sample, rows = cue.sample, np.arange(len(cue.pair_images))
    labels, is_correct, shifts = sample.labels[cue.pair_images], [], []
    # The side that breaks the pattern: the cue's own class without it, and any other with it.
    sides = (labels == cue.label).astype(int)
    for logits in (cue.pair_outputs.logits, cue.pair_outputs.logits + changes):
        is_correct.append(_predict(sample, logits[rows, sides]) == labels)
        margins = [compute_margins(sample.to_class_logits(logits[:, i]), cue.label) for i in (0, 1)]
        shifts.append(margins[0] - margins[1])
    before, after = map(MarginShift.from_shifts, shifts)
    reduction = MarginShift.from_shifts(shifts[0] - shifts[1])
    is_reduced = before.interval[0] > 0 and reduction.interval[0] > 0
    name = f"{cue.name} → {sample.get_class_name(cue.label)}"
    return (
        GroupChange.from_masks(f"edited for {cue.name}", np.array(is_correct)),
        InterventionChange(
            name=name, images=len(rows), before=before, after=after, is_reduced=is_reduced
        ),
    )


def _find_worst_group(groups: Sequence[GroupChange]) -> WorstGroup | None:
    if not (groups := [group for group in groups if group.images >= MIN_GROUP_SIZE]):
        return None
    old = min(groups, key=lambda group: group.before.accuracy)
    new = min(groups, key=lambda group: group.after.accuracy)
    return WorstGroup(
        name=old.name,
        images=old.images,
        before=old.before,
        after=new.after,
        name_after=new.name,
        is_gain_significant=old.change_interval[0] > 0,
    )
