"""Finding the groups of images, described by concepts, on which the model fails."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from conceptserve.analysis import intervals
from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.findings import (
    AuditFinding,
    Evidence,
    FindingConcept,
    GroupAccuracy,
    Sentence,
    format_sentence,
)
from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.audit.slice_concepts import (
    ClassExamples,
    SliceConcepts,
    describe_conditions,
)
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.arrays import Array
from conceptserve.core.progress import StageCallback
from conceptserve.methods import slices as method
from conceptserve.methods.slices import MIN_SLICE_SIZE, Condition, Slices

ALL_CLASSES = "(all classes)"
"""The `label` of a slice that spans classes."""
_MAX_SLICES_PER_GROUP = 3
_MAX_ILLUSTRATED_SLICES = 20
_MAX_EVIDENCE_IMAGES = 6
# A class's concepts cannot describe a slice if this fraction of the errors goes to that class.
_MIN_CONFUSION_FRACTION = 0.1
# Among significant slices, the factor for each condition, absence and unnamed concept.
_COMPLEXITY_DISCOUNT = 0.7
# The training set lacks a slice if its share is under this, or this ratio to the audited share.
_MIN_TRAINING_SHARE, _MIN_SHARE_RATIO = 0.2, 0.75


class _Group(NamedTuple):
    """The images that are searched together: the class `label`, or all classes if it is None."""

    sample: AuditSample
    label: int | None
    images: Array
    is_usable: Array
    """(concepts,): whether each may describe a slice."""

    @property
    def is_error(self) -> Array:
        return np.asarray(self.sample.predicted != self.sample.labels)[self.images]

    @property
    def strata(self) -> Array:
        return np.asarray(self.sample.labels[self.images])

    def enumerate_slices(self, concepts: SliceConcepts) -> Slices:
        is_seen = self.sample.is_seen[self.images] & self.is_usable
        return method.enumerate_slices(is_seen, concepts.is_context)


class _Slice(NamedTuple):
    group: _Group
    conditions: tuple[Condition, ...]
    is_member: Array
    score: float


def find_slices(
    samples: Sequence[AuditSample], stage: StageCallback, excluded: Sequence[set[int]] = ()
) -> list[AuditFinding]:
    """List the slices with significantly more errors than their class, contexts first.

    If errors are independent of the concepts within each class, the probability of any finding is
    at most ALPHA. `excluded` has each sample's images with a likely wrong label.
    """
    bundle = samples[0].explainer.bundle
    concepts, rng = SliceConcepts(bundle, Gallery.from_bundle(bundle)), np.random.default_rng(0)
    groups: list[_Group] = []
    for sample, indices in zip(samples, excluded or [set()] * len(samples), strict=True):
        groups += _iter_groups(sample, indices, concepts)
    advance = stage("Searching for slices", len(groups))

    def score_permutations(group: _Group) -> Array:
        permuted = method.permute_errors(group.is_error, group.strata, rng)
        advance(1)
        return method.score_slices(group.enumerate_slices(concepts), permuted, group.strata)

    threshold = method.compute_threshold(map(score_permutations, groups), intervals.ALPHA)
    selected: list[_Slice] = []
    for group in groups:
        selected += _select_slices(group, concepts, threshold, selected)

    def has_context(item: _Slice) -> bool:
        return any(present and concepts.is_context[index] for index, present in item.conditions)

    # A background or a mark is seen whatever the model predicts, and a team can collect more of it.
    selected.sort(key=lambda item: (not has_context(item), -item.score))
    return [
        _build_finding(item, concepts, len(selected), rank < _MAX_ILLUSTRATED_SLICES)
        for rank, item in enumerate(selected)
    ]


def get_untested_cause(samples: Sequence[AuditSample]) -> str | None:
    """Return why no slice can be tested, or None if one can."""
    for sample in samples:
        counts = sample.is_seen.sum(axis=0)
        if (np.minimum(counts, len(sample.files) - counts) >= MIN_SLICE_SIZE).any():
            return None
    return (
        f"No concept is seen in {MIN_SLICE_SIZE} of the photos and absent from {MIN_SLICE_SIZE}. "
        "Audit more photos, or bake with more concepts."
    )


def _iter_groups(
    sample: AuditSample, excluded: set[int], concepts: SliceConcepts
) -> Iterator[_Group]:
    """Yield each class that has errors, and then all classes of a single-label model together."""
    images = np.setdiff1d(np.arange(len(sample.files)), np.fromiter(excluded, int))
    labels, predicted = sample.labels[images], sample.predicted[images]
    is_usable_by_all = np.ones_like(concepts.is_context)

    def get_examples(label: int) -> ClassExamples:
        if not len(is_seen := concepts.read_training_detections(label)):
            is_seen = sample.is_seen[images[(labels == label) & (predicted == label)]]
        return ClassExamples(label, is_seen)

    for label in np.unique(labels[predicted != labels]).tolist():
        errors = Counter(predicted[(labels == label) & (predicted != label)].tolist())
        members, examples = images[labels == label], get_examples(label)
        is_usable, is_seen = np.ones_like(is_usable_by_all), sample.is_seen[members]
        is_correct = sample.predicted[members] == label
        for other, count in errors.items():
            if count >= _MIN_CONFUSION_FRACTION * errors.total():
                is_usable &= ~concepts.find_restating(
                    is_seen, is_correct, examples, get_examples(other)
                )
        is_usable_by_all &= is_usable
        if len(members) >= 2 * MIN_SLICE_SIZE:
            yield _Group(sample, label, members, is_usable)
    if sample.binary_label is None and (predicted != labels).any() and len(set(labels)) > 1:
        yield _Group(sample, None, images, is_usable_by_all)


def _select_slices(
    group: _Group, concepts: SliceConcepts, threshold: float, previous: Sequence[_Slice]
) -> list[_Slice]:
    """Select slices greedily. Each exceeds `threshold`, also outside the earlier ones."""
    slices, is_error, strata = group.enumerate_slices(concepts), group.is_error, group.strata
    is_significant = method.score_slices(slices, is_error, strata) > threshold
    slices = Slices(
        list(compress(slices.conditions, is_significant)), slices.members[is_significant]
    )
    listed, errors = concepts.bundle.manifest.concepts, slices.members & is_error
    complexities = np.array(
        [sum(1 + listed[i].unnamed + (not present) for i, present in c) for c in slices.conditions]
    )
    is_remaining = np.ones(len(group.images), bool)
    for item in previous if group.label is None else ():
        is_remaining &= ~np.isin(group.images, item.group.images[item.is_member])
    selected: list[_Slice] = []
    while len(selected) < _MAX_SLICES_PER_GROUP and slices.conditions and is_remaining.any():
        remaining = Slices(slices.conditions, slices.members[:, is_remaining])
        gains = method.score_slices(remaining, is_error[is_remaining], strata[is_remaining])
        is_new = (gains > threshold) & (2 * errors[:, is_remaining].sum(1) >= errors.sum(1))
        if not is_new.any():
            break
        best = int((is_new * gains * _COMPLEXITY_DISCOUNT**complexities).argmax())
        is_member = slices.members[best].copy()
        selected.append(_Slice(group, slices.conditions[best], is_member, float(gains[best])))
        is_remaining &= ~is_member
    return selected


def _build_finding(
    item: _Slice, concepts: SliceConcepts, slice_count: int, has_evidence: bool
) -> AuditFinding:
    group, conditions, is_member, _ = item
    sample, label, listed = group.sample, group.label, concepts.bundle.manifest.concepts
    inside, outside = (
        intervals.estimate_proportion(int((~errors).sum()), len(errors), slice_count)
        for errors in (group.is_error[is_member], group.is_error[~is_member])
    )
    images = _sort_by_confidence(sample, group.images[is_member], conditions)
    training_share = _compute_training_share(group, conditions, concepts)
    description = describe_conditions(conditions, listed)
    subject = "all classes" if label is None else sample.get_class_name(label)
    figures = f": {inside.value:.0%} right on {len(images)} photos, against {outside.value:.0%}"
    if training_share is not None:
        owner = "the" if label is None else "its"
        figures += f"; {training_share:.0%} of {owner} training photos"
    sentence = f"{subject}, ", *description, f"{figures}."
    effect, low, high = intervals.estimate_difference(outside, inside).round_values()
    mentioned = tuple(
        FindingConcept(id=listed[index].id, name=listed[index].name, present=present)
        for index, present in conditions
    )
    errors = images[sample.predicted[images] != sample.labels[images]]
    ((other, _),) = Counter(sample.predicted[errors].tolist()).most_common(1)
    error = sample.get_error_type(other)
    advice = _write_advice(group, description, training_share, float(is_member.mean()))
    return AuditFinding(
        kind="slice",
        label=ALL_CLASSES if label is None else sample.get_finding_label(label),
        other=None if error or label is None else sample.get_class_name(other),
        error=error,
        summary=format_sentence(sentence),
        sentence=sentence,
        effect=effect,
        interval=(low, high),
        measure="the accuracy outside the slice minus the accuracy inside it",
        concept=mentioned[0].name,
        concept_id=mentioned[0].id,
        concepts=mentioned,
        files=tuple(str(sample.files[image]) for image in images),
        inside=_to_group_accuracy(inside, len(images)),
        outside=_to_group_accuracy(outside, len(group.images) - len(images)),
        training_share=training_share,
        advice=format_sentence(advice),
        advice_sentence=advice,
        evidence=_collect_evidence(sample, errors[:_MAX_EVIDENCE_IMAGES]) if has_evidence else (),
    )


def _to_group_accuracy(estimate: intervals.Estimate, image_count: int) -> GroupAccuracy:
    accuracy, low, high = estimate.round_values()
    return GroupAccuracy(images=image_count, accuracy=accuracy, interval=(low, high))


def _sort_by_confidence(
    sample: AuditSample, images: Array, conditions: Sequence[Condition]
) -> Array:
    """Sort `images` by the probability that they satisfy all `conditions`, highest first."""
    confidence = sample.confidence[images].astype(float)
    factors = [confidence[:, i] if present else 1 - confidence[:, i] for i, present in conditions]
    return np.asarray(images[np.argsort(-np.prod(factors, axis=0), kind="stable")])


def _compute_training_share(
    group: _Group, conditions: Sequence[Condition], concepts: SliceConcepts
) -> float | None:
    """Return the fraction of the gallery's images of the group's classes that are in the slice."""
    indices, present = map(list, zip(*conditions, strict=True))
    detections = map(concepts.read_training_detections, np.unique(group.strata).tolist())
    is_member = np.concatenate([(rows[:, indices] == present).all(axis=1) for rows in detections])
    return round(float(is_member.mean()), 4) if len(is_member) else None


def _write_advice(
    group: _Group, description: Sentence, training_share: float | None, audited_share: float
) -> Sentence:
    owner = "" if group.label is None else f" of {group.sample.get_class_name(group.label)}"
    subject = f"photos{owner} ", *description
    if (training_share or 0) >= max(_MIN_TRAINING_SHARE, _MIN_SHARE_RATIO * audited_share):
        action = "check their labels and whether the class can be seen in them"
        return (
            "The training set is not short of ",
            *subject,
            f", so {action} before you collect more.",
        )
    return "Add ", *subject, " to the training set, and retrain."


def _collect_evidence(sample: AuditSample, images: Array) -> tuple[Evidence, ...]:
    return tuple(
        Evidence(
            file=str(sample.files[image]),
            caption=f"{sample.get_class_name(sample.labels[image])}, "
            f"taken for {sample.get_class_name(sample.predicted[image])}",
            jpeg=removal.render_evidence([sample.load_window(image)]),
        )
        for image in images.tolist()
    )
