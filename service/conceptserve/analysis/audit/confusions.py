"""Pairs of classes that the model confuses, and the concepts that cause the errors."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.findings import (
    AuditFinding,
    ConceptMention,
    Evidence,
    FindingConcept,
    Sentence,
    format_sentence,
)
from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.analysis.intervals import Estimate, estimate_mean, estimate_proportion
from conceptserve.core.arrays import Array
from conceptserve.core.progress import StageCallback
from conceptserve.explain.explainer import ExplanationTrace
from conceptserve.explain.summary import is_confident_detection, select_reasons

_MIN_ERRORS = 3
_MIN_ERROR_RATE = 0.05
_MAX_PAIRS = 50
# All confusions together trace this fraction of the images, within the limits for each confusion.
_TRACED_FRACTION = 0.2
_MIN_TRACE_COUNT, _MAX_TRACE_COUNT = 6, 24
# A cause is seen in at least this fraction of a confusion's images, and in two or more.
_MIN_SEEN_FRACTION = 0.25
_MAX_EVIDENCE_IMAGES = 4


class _Confusion(NamedTuple):
    """The images of the class `label` that are predicted as `predicted`."""

    sample: AuditSample
    label: int
    predicted: int
    images: list[int]
    class_size: int
    rate: Estimate


class _TracedError(NamedTuple):
    image: int
    trace: ExplanationTrace
    contributions: Array
    """(concepts,): each one's contribution to `margin` if it is seen in the image, or else zero."""
    margin: float
    """The logit of the predicted class minus that of the label."""


def find_confusions(
    samples: Sequence[AuditSample], excluded: Sequence[set[int]], stage: StageCallback
) -> list[AuditFinding]:
    """List the pairs of classes that are often confused.

    For a multi-label model, these are each label's false negatives and false positives. `excluded`
    has each sample's images whose error a shortcut or a wrong label explains.
    """
    candidates: list[_Confusion] = []
    for sample, images in zip(samples, excluded, strict=True):
        candidates += _iter_confusions(sample, images, len(samples))
    confusions = sorted(candidates, key=lambda confusion: -confusion.rate.low)[:_MAX_PAIRS]
    advance, findings = stage("Explaining confusions", len(confusions)), []
    for confusion in confusions:
        count = int(_TRACED_FRACTION * len(samples[0].files) / len(confusions))
        traced = _trace_errors(confusion, min(max(count, _MIN_TRACE_COUNT), _MAX_TRACE_COUNT))
        findings.append(_explain_confusion(confusion, traced, len(confusions)))
        advance(1)
    return findings


def _iter_confusions(
    sample: AuditSample, excluded: set[int], sample_count: int
) -> Iterator[_Confusion]:
    misclassified = np.setdiff1d(np.flatnonzero(sample.predicted != sample.labels), list(excluded))
    errors: dict[tuple[int, int], list[int]] = defaultdict(list)
    for image in misclassified.astype(int).tolist():
        errors[int(sample.labels[image]), int(sample.predicted[image])].append(image)
    sizes = Counter(sample.labels.tolist())
    contrast_count = len(sample.explainer.spec.labels) - 1 if sample.binary_label is None else 1
    test_count = sample_count * len(sizes) * contrast_count
    for (label, predicted), images in errors.items():
        if len(images) >= max(_MIN_ERRORS, _MIN_ERROR_RATE * sizes[label]):
            rate = estimate_proportion(len(images), sizes[label], test_count)
            yield _Confusion(sample, label, predicted, images, sizes[label], rate)


def _trace_errors(confusion: _Confusion, count: int) -> list[_TracedError]:
    """Attribute the wrong prediction in `count` random images of `confusion`."""
    sample, label, predicted, *_ = confusion
    options, sign = {"target": predicted, "versus": label}, 1
    if sample.binary_label is not None:
        options, sign = (
            {"target": sample.binary_label},
            1 if predicted == sample.binary_label else -1,
        )

    def attribute_image(image: int, trace: ExplanationTrace) -> _TracedError:
        _, (contributions,) = trace.scorer.attribute(trace.detections, trace.gradients[None])
        (logits,) = sample.to_class_logits(trace.logits[None])
        margin = float(logits[predicted] - logits[label])
        return _TracedError(image, trace, sign * contributions * sample.is_seen[image], margin)

    images = sample_indices(confusion.images, count)
    return list(sample.map_traces(images, attribute_image, concepts=1, **options))


def _explain_confusion(
    confusion: _Confusion, traced: Sequence[_TracedError], confusion_count: int
) -> AuditFinding:
    sample, label, predicted, images, class_size, rate = confusion
    causes = _find_causes(confusion, traced, confusion_count)
    first = next(iter(causes.values()), None)
    name, error = sample.get_finding_label(label), sample.get_error_type(predicted)
    description = {
        None: f"photos of {name} are taken for {sample.get_class_name(predicted)}",
        "false_negative": f"images with the label {name} are missed",
        "false_positive": f"images without the label {name} are given it",
    }[error]
    opening = f"{len(images)} of {class_size} {description}; "
    sentence = opening, *_describe_causes(confusion, causes)
    by_margin = sorted(images, key=lambda image: -sample.margins[image])
    effect, low, high = rate.round_values()
    population = "the images with, or without, the label" if error else "the class's photos"
    return AuditFinding(
        kind="confusion",
        label=name,
        other=None if error else sample.get_class_name(predicted),
        error=error,
        summary=format_sentence(sentence),
        sentence=sentence,
        effect=effect,
        interval=(low, high),
        measure=f"share of {population}",
        concept=first.name if first else None,
        concept_id=first.id if first else None,
        concepts=tuple(causes.values()),
        files=tuple(str(sample.files[image]) for image in by_margin),
        evidence=_collect_evidence(sample, traced, list(causes)),
    )


def _find_causes(
    confusion: _Confusion, traced: Sequence[_TracedError], confusion_count: int
) -> dict[int, FindingConcept]:
    """Return the seen concepts that explain the wrong class's margin, by index, largest first."""
    concepts = confusion.sample.explainer.bundle.manifest.concepts
    counts = confusion.sample.is_seen[confusion.images].sum(axis=0)
    is_frequent = counts >= max(2, _MIN_SEEN_FRACTION * len(confusion.images))
    contributions = np.array([error.contributions for error in traced]) * is_frequent
    margins = np.array([error.margin for error in traced]).clip(min=1e-6)
    # Capping the margins keeps one extreme image from deciding the causes.
    scales = np.minimum(1, np.median(margins) / margins) / len(traced)
    test_count, causes = confusion_count * len(concepts), {}
    for index in select_reasons((scales @ contributions).tolist(), float(scales @ margins)):
        mean, low, high = estimate_mean(contributions[:, index], test_count).round_values()
        id_, name = concepts[index].id, concepts[index].name
        causes[index] = FindingConcept(id=id_, name=name, effect=mean, interval=(low, high))
    return causes


def _describe_causes(confusion: _Confusion, causes: dict[int, FindingConcept]) -> Sentence:
    if not causes:
        return ("no known concept accounts for it.",)
    sample, images = confusion.sample, np.array(confusion.images)
    parts: Sentence = ()
    for index, cause in causes.items():
        concept = sample.explainer.bundle.manifest.concepts[index]
        confidence = sample.confidence[images[sample.is_seen[images, index]], index]
        is_confident = is_confident_detection(float(np.median(confidence)), concept.model_labelled)
        mention = ConceptMention(concept, "phrase" if is_confident else "cause")
        figures = f" ({cause.effect:+.1f}, seen in {len(confidence)})"
        parts += ", " if parts else "the mistake comes from ", mention, figures
    return *parts, "."


def _collect_evidence(
    sample: AuditSample, traced: Sequence[_TracedError], causes: list[int]
) -> tuple[Evidence, ...]:
    """Render the images in which the concepts `causes` contribute most, and outline the largest."""

    def build_evidence(error: _TracedError) -> Evidence:
        caption: Sentence = ("no known concept",)
        mask = None
        if (contributions := error.contributions[causes]).max(initial=0) > 0:
            index = causes[contributions.argmax()]
            mention = ConceptMention(sample.explainer.bundle.manifest.concepts[index])
            caption = mention, f" {contributions.max():+.1f}"
            mask = removal.compute_removal_mask(error.trace, index)
        file, jpeg = sample.files[error.image], removal.render_evidence([error.trace.pixels], mask)
        text = format_sentence(caption)
        return Evidence(file=str(file), caption=text, sentence=caption, jpeg=jpeg)

    ranked = sorted(traced, key=lambda error: -error.contributions[causes].max(initial=0))
    return tuple(map(build_evidence, ranked[:_MAX_EVIDENCE_IMAGES]))
