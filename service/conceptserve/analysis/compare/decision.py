"""The release gate's rule: which groups of images count as worse. It works on arrays alone."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from conceptserve.analysis.compare.paired import (
    MIN_BROKEN_COUNT,
    AccuracyChange,
    compare_accuracy,
    compute_adjusted_p_values,
)
from conceptserve.analysis.intervals import ALPHA
from conceptserve.core.arrays import Array

GroupKind = Literal["overall", "class", "slice"]
GroupStatus = Literal["worse", "possibly_worse", "better", "unchanged", "too_few_images"]

# Slices are tested apart from classes, so that their number costs the classes no power.
_SLICE_ALPHA = ALPHA / 5
_CLASS_ALPHA = ALPHA - _SLICE_ALPHA
# Retraining with another seed often causes smaller drops, even significant ones.
_MIN_OVERALL_DROP, _MIN_OVERALL_LOST_IMAGES = 0.02, 12
_MIN_GROUP_DROP, _MIN_GROUP_LOST_IMAGES = 0.05, 7
_MAX_REQUIRED_DROP = 1 / 3


class Group(NamedTuple):
    kind: GroupKind
    rows: Array
    """The indices of its images."""


class GroupDecision(NamedTuple):
    accuracy: AccuracyChange
    status: GroupStatus
    p_value: float
    """Of the drop, corrected for the other slices, or else for the other classes."""
    min_drop: float
    """The smallest drop of accuracy that can have the status "worse"."""


def decide_groups(
    before: Array, after: Array, groups: Sequence[Group], min_drop: float | None = None
) -> list[GroupDecision]:
    """Decide for each of `groups` whether the new model is worse.

    That takes a significant drop of at least `min_drop`, whose default depends on the group. If
    the models are equally good in every group, the probability that any is worse is at most ALPHA.
    `before` and `after` are those of `compare_accuracy`.
    """
    decisions = {}
    for is_slice, alpha in ((False, _CLASS_ALPHA), (True, _SLICE_ALPHA)):
        family = {i: group for i, group in enumerate(groups) if (group.kind == "slice") == is_slice}
        members = [group.rows for group in family.values()]
        drop_p_values = compute_adjusted_p_values(before, after, members).tolist()
        gain_p_values = compute_adjusted_p_values(after, before, members).tolist()
        for (index, (kind, rows)), drop_p_value, gain_p_value in zip(
            family.items(), drop_p_values, gain_p_values, strict=True
        ):
            accuracy = compare_accuracy(before[rows], after[rows])
            threshold = _get_default_min_drop(kind, len(rows)) if min_drop is None else min_drop
            threshold = max(threshold, MIN_BROKEN_COUNT / len(rows))
            is_large = (accuracy.broken - accuracy.fixed) / len(rows) >= threshold
            status: GroupStatus = "unchanged"
            if drop_p_value <= alpha:
                status = "worse" if is_large else "possibly_worse"
            elif gain_p_value <= alpha:
                status = "better"
            elif accuracy.interval[1] < 0 and not is_slice:
                status = "possibly_worse"
            elif before[rows].mean() < threshold:
                status = "too_few_images"
            decisions[index] = GroupDecision(accuracy, status, drop_p_value, threshold)
    return [decisions[index] for index in range(len(groups))]


def _get_default_min_drop(kind: GroupKind, image_count: int) -> float:
    min_drop, lost_count = _MIN_GROUP_DROP, _MIN_GROUP_LOST_IMAGES
    if kind == "overall":
        min_drop, lost_count = _MIN_OVERALL_DROP, _MIN_OVERALL_LOST_IMAGES
    return max(min_drop, min(lost_count / image_count, _MAX_REQUIRED_DROP))
