"""A tested cue as a finding: its verdict, what it costs, and its evidence."""

import math
from collections.abc import Sequence

import numpy as np

from conceptserve.analysis import intervals
from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.findings import (
    AuditFinding,
    ConceptMention,
    Evidence,
    FindingConcept,
    GroupAccuracy,
    Sentence,
    format_sentence,
)
from conceptserve.analysis.audit.shortcuts.cue import Cue
from conceptserve.analysis.audit.shortcuts.mark_candidates import MIN_CARRIERS
from conceptserve.analysis.audit.shortcuts.trial import Trial
from conceptserve.core.arrays import Array
from conceptserve.methods.concept import Concept
from conceptserve.sources.labeller.vocabulary import is_mark

_MAX_EVIDENCE_IMAGES = 4
_MAX_LISTED_CONCEPTS = 3
_MIN_GROUP_SIZE = 3
_MIN_ACCURACY_GAP = 0.02
_REMOVALS = {"background": "replace", "mark": "cover", "tint": "neutralise"}
_INSERTIONS = {
    "background": "Putting that background behind",
    "mark": "Pasting it into",
    "tint": "Giving that cast to",
}


def describe_trial(trial: Trial, test_count: int) -> AuditFinding:
    """Describe `trial`, which is one of `test_count`, as a shortcut or as a suspect."""
    cue, (dragged, leaning, _) = trial.cue, trial.populations
    sample, is_own = cue.sample, cue.sample.labels == cue.label
    is_dragging = (cue.is_present & ~is_own).sum() >= _MIN_GROUP_SIZE or not len(leaning)
    # The absence of a label cannot lean on anything.
    is_dragging |= sample.binary_label not in (None, cue.label)
    # The affected images are other classes' with the cue, or the class's own without it.
    population = ~is_own if is_dragging else is_own
    is_affected = population & (cue.is_present == is_dragging)
    inside, outside = (
        _measure_accuracy(cue, mask, test_count)
        for mask in (is_affected, population & ~is_affected)
    )
    listed = np.flatnonzero(population & cue.is_present)
    effect, low, high = _estimate_effect(trial, dragged if is_dragging else leaning, test_count)

    name, sample_ratio = sample.get_finding_label(cue.label), trial.compute_sample_ratio(test_count)
    is_confirmed = not trial.may_be_object and sample_ratio <= 1
    error = sample.get_error_type(cue.label) if is_dragging else None
    verb = "suppressed by" if error == "false_negative" else "pulled by"
    verbs = (f"is {verb}", f"may be {verb}") if is_dragging else ("leans on", "may lean on")
    sentence: Sentence = f"{name} {verbs[not is_confirmed]} ", *_describe_cause(cue), "."
    if inside and outside and min(inside.images, outside.images) >= _MIN_GROUP_SIZE:
        sentence += (_describe_cost(cue, is_dragging, inside, outside),)
    sentence += (_describe_intervention(trial, is_dragging),)
    images_needed = advice = None
    if not is_confirmed:
        images_needed, advice = _describe_doubt(trial, sample_ratio)
        sentence += (f" About {images_needed} photos would settle it.",)

    known = sample.explainer.bundle.concept_indices
    groups = (cue.concepts, True), (cue.opposite_concepts, False)
    concepts = [
        FindingConcept(
            id=concept.id if concept.id in known else None, name=concept.name, present=present
        )
        for group, present in groups
        for concept in group
    ] or [FindingConcept(id=None, name=f"mark {cue.position}")]
    return AuditFinding.model_validate(
        {
            "kind": "shortcut" if is_confirmed else "suspect",
            "label": name,
            "summary": format_sentence(sentence),
            "sentence": sentence,
            "effect": effect,
            "interval": (low, high),
            "measure": "share of all audited photos whose prediction it decides",
            "concept": concepts[0].name,
            "concept_id": concepts[0].id,
            "joined_by": [c.id for c in concepts[1:] if c.id and c.present],
            "concepts": concepts,
            "files": [str(sample.files[i]) for i in listed[np.argsort(-cue.scores[listed])]],
            "mechanism": "drags" if is_dragging else "leans",
            "removal": _REMOVALS[cue.kind],
            "error": error,
            "inside": inside,
            "outside": outside,
            "shift": round(float(trial.shifts.mean()), 4),
            "images_needed": images_needed,
            "advice": advice,
            "evidence": _collect_evidence(trial, is_dragging),
        }
    )


def _measure_accuracy(cue: Cue, mask: Array, test_count: int) -> GroupAccuracy | None:
    if not (count := int(mask.sum())):
        return None
    correct = int((cue.sample.predicted == cue.sample.labels)[mask].sum())
    accuracy, low, high = intervals.estimate_proportion(correct, count, test_count).round_values()
    return GroupAccuracy(images=count, accuracy=accuracy, interval=(low, high))


def _estimate_effect(trial: Trial, images: Array, test_count: int) -> list[float]:
    """Return the fraction of all predictions that the cue decides among `images`, with bounds."""
    flips = trial.count_flips(images)
    counts = int((flips > 0).sum()), int((flips < 0).sum())
    rates = (intervals.estimate_proportion(count, len(flips), test_count) for count in counts)
    exposed = intervals.estimate_proportion(len(images), len(trial.cue.scores), test_count)
    flip_rate = intervals.estimate_difference(*rates)
    return [round(a * max(b, 0), 4) for a, b in zip(exposed, flip_rate, strict=True)]


def _describe_cause(cue: Cue) -> Sentence:
    named = [concept for concept in cue.concepts if not concept.unnamed]
    if cue.kind == "background":
        return "the background (", *_list_concepts(named or cue.concepts), ")"
    if cue.kind == "tint":
        return (ConceptMention(cue.concepts[0], "tint"),)
    if cue.position is None:
        return (ConceptMention((named or cue.concepts)[0], "cause"),)
    position = " at the border" if cue.position == "across the image" else f" {cue.position}"
    if words := [concept for concept in named if is_mark(concept) or not concept.model_labelled]:
        return ConceptMention(words[0], "phrase"), position
    if not cue.concepts:
        return (f"a mark{position}",)
    return f"a mark{position} (", ConceptMention((named or cue.concepts)[0]), ")"


def _list_concepts(concepts: Sequence[Concept]) -> Sentence:
    distinct = list({concept.name: concept for concept in concepts}.values())
    mentions = map(ConceptMention, distinct[:_MAX_LISTED_CONCEPTS])
    return tuple(part for mention in mentions for part in (", ", mention))[1:]


def _describe_population(cue: Cue, is_own: bool) -> str:
    sample = cue.sample
    if is_own:
        return "its photos"
    if sample.binary_label is not None:
        return f"photos {'without' if cue.label == sample.binary_label else 'with'} that label"
    others = np.setdiff1d(sample.labels, [cue.label]).tolist()
    return f"photos of {sample.get_class_name(others[0]) if len(others) == 1 else 'other classes'}"


def _describe_cost(
    cue: Cue, is_dragging: bool, inside: GroupAccuracy, outside: GroupAccuracy
) -> str:
    if inside.accuracy > outside.accuracy - _MIN_ACCURACY_GAP:
        return ""
    population = _describe_population(cue, not is_dragging)
    usual, affected = ("without", "with") if is_dragging else ("with", "without")
    return (
        f" {population[0].upper()}{population[1:]} are {outside.accuracy:.0%} right {usual} it, "
        f"but {inside.accuracy:.0%} right {affected} it ({inside.images} photos)."
    )


def _describe_intervention(trial: Trial, is_dragging: bool) -> str:
    cue, (dragged, leaning, _) = trial.cue, trial.populations
    flips, clauses = trial.count_flips(dragged if is_dragging else leaning), []
    if flips.sum() > 0:
        outcome = "corrects {} of the {} errors" if is_dragging else "loses {} of the {} photos"
        clauses.append(f"Removing it {outcome.format(flips.sum(), len(flips))} tested.")
    if trial.moved >= 0.005:
        action = f"{_INSERTIONS[cue.kind]} {_describe_population(cue, False)}"
        name = cue.sample.get_class_name(cue.label)
        clauses.append(f"{action} turns about {trial.moved:.0%} of them into {name}.")
    return "".join(f" {clause}" for clause in clauses)


def _describe_doubt(trial: Trial, sample_ratio: float) -> tuple[int, str]:
    """Return the number of audited images that would decide a suspect, and what to do."""
    cue, ratio = trial.cue, max(2, sample_ratio)
    advice = "Audit about {} photos, to confirm or rule out the suspected shortcut."
    if trial.may_be_object:
        ratio = max(ratio, 2 * MIN_CARRIERS / max(len(trial.populations.dragged), 2))
        advice = (
            "Look at the evidence: the suspected shortcut may be a part of the object. "
            "To settle it, audit about {} photos, including other classes that have it."
        )
    count = 10 * math.ceil(ratio * len(cue.scores) / 10)
    return count, advice.format(count)


def _collect_evidence(trial: Trial, is_dragging: bool) -> tuple[Evidence, ...]:
    """Render images whose prediction the cue decides: removals first, then insertions."""
    cue, sample, (dragged, leaning, others) = trial.cue, trial.cue.sample, trial.populations
    removed, inserted = (
        images[: len(flips := trial.count_flips(images))][flips > 0]
        for images in (dragged if is_dragging else leaning, others)
    )
    inserted = inserted[~cue.is_present[inserted]]
    removal_count = _MAX_EVIDENCE_IMAGES - min(len(inserted), _MAX_EVIDENCE_IMAGES // 2)
    images = [*removed[:removal_count], *inserted][:_MAX_EVIDENCE_IMAGES]
    evidence = []
    for image in map(int, images or list(trial.margins)[:_MAX_EVIDENCE_IMAGES]):
        pair, is_removal = cue.intervene(image), cue.is_present[image]
        edited = pair.control if is_removal else pair.with_cue
        before = sample.get_class_name(sample.predicted[image])
        after = sample.get_class_name(int(sample.run_model(edited[None]).argmax()))
        mask = pair.mask if is_removal else None
        jpeg = removal.render_evidence([sample.load_window(image), edited], mask)
        caption = f"{before}; {'without' if is_removal else 'with'} it, {after}"
        evidence.append(Evidence(file=str(sample.files[image]), caption=caption, jpeg=jpeg))
    return tuple(evidence)
