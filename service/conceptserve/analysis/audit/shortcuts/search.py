"""The search for shortcuts: each class's candidate cues, and which of them hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit.findings import AuditFinding
from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.audit.shortcuts import backgrounds, mark_candidates
from conceptserve.analysis.audit.shortcuts.cue import Cue, correlate_with_column
from conceptserve.analysis.audit.shortcuts.description import describe_trial
from conceptserve.analysis.audit.shortcuts.mark_words import MarkFinder
from conceptserve.analysis.audit.shortcuts.training import TrainingImages
from conceptserve.analysis.audit.shortcuts.trial import run_trial, select_trial
from conceptserve.core.errors import DataError
from conceptserve.core.progress import StageCallback

MIN_IMAGES = 30
"""With fewer, finding no shortcut says nothing."""
_MIN_CLASS_LIMIT, _IMAGES_PER_CLASS = 16, 25
_CANDIDATES_PER_CLASS = 5
_MIN_GROUP_CORRELATION = 0.2


class Shortcut(NamedTuple):
    """A finding of the kind `shortcut` or `suspect`, with its cue."""

    finding: AuditFinding
    cue: Cue


@dataclass(frozen=True)
class ShortcutSearch:
    confirmed: list[Shortcut]
    suspects: list[Shortcut]
    """Each list is ordered by effect, the largest first."""
    untested: str | None
    """Why finding no shortcut would say nothing, or None."""

    def get_dragged_images(self, sample: AuditSample) -> set[int]:
        """Return the indices of the errors in `sample` that a confirmed shortcut accounts for."""
        cues = [cue for _, cue in self.confirmed if cue.sample is sample]
        masks = [cue.is_present & (sample.predicted == cue.label) for cue in cues]
        is_error = sample.predicted != sample.labels
        return {image for mask in masks for image in np.flatnonzero(mask & is_error).tolist()}


def find_shortcuts(
    samples: Sequence[AuditSample], stage: StageCallback, use_labeller: bool = True
) -> ShortcutSearch:
    """Search each class for a mark and for a background that the model relies on.

    `use_labeller` adds the vocabulary's marks, if the bundle was baked with the labeller.
    """
    explainer, classes = samples[0].explainer, _select_classes(samples)
    training = TrainingImages(explainer, [label for _, label in classes])
    finder = MarkFinder(samples[0]) if use_labeller and explainer.bundle.manifest.labeller else None
    subjects = backgrounds.Subjects(samples[0])
    is_excluded = subjects.is_subject | (subjects.categories == "scene")
    advance, shortcuts = stage("Testing for shortcuts", len(classes)), []

    def iter_marks(sample: AuditSample, label: int) -> Iterator[list[Cue]]:
        if overlay := mark_candidates.find_overlay_cue(sample, label, training, finder):
            yield [overlay]
        yield from mark_candidates.find_concept_cues(sample, label, training, is_excluded)
        if finder and (word := mark_candidates.find_word_cue(sample, label, training, finder)):
            yield [word]

    def test_candidates(candidates: Iterator[list[Cue]]) -> list[Shortcut]:
        """Return the first candidate that is confirmed, or else the first suspect."""
        suspects = []
        for trial in filter(None, map(run_trial, candidates)):
            finding = describe_trial(trial, _CANDIDATES_PER_CLASS * len(classes))
            if finding.kind == "shortcut":
                return [Shortcut(finding, trial.cue)]
            if not trial.is_harmless_as_observed:
                suspects.append(Shortcut(finding, trial.cue))
        return suspects[:1]

    for sample, label in classes:
        shortcuts += (marks := test_candidates(iter_marks(sample, label)))
        background = backgrounds.find_background_cue(sample, label, subjects, training)
        if background and not any(_is_same_cue(background, mark) for mark in marks):
            shortcuts += test_candidates(iter([[background]]))
        advance(1)
    shortcuts.sort(key=lambda shortcut: -shortcut.finding.effect)
    confirmed, suspects = (
        [s for s in shortcuts if s.finding.kind == k] for k in ("shortcut", "suspect")
    )
    return ShortcutSearch(confirmed, suspects, None if confirmed else _get_untested_cause(samples))


def _select_classes(samples: Sequence[AuditSample]) -> list[tuple[AuditSample, int]]:
    """Return the classes to test. Among very many, those with the most errors are selected."""
    errors = {}
    for index, sample in enumerate(samples):
        is_wrong = sample.predicted != sample.labels
        labels = np.union1d(sample.labels, sample.predicted).tolist()
        # The absence of a label has no training images, so only its errors can point to a cue.
        if (
            sample.binary_label is not None
            and not (is_wrong & (sample.labels == sample.binary_label)).any()
        ):
            labels = [sample.binary_label]
        for label in labels:
            false_positives = (is_wrong & (sample.predicted == label)).sum()
            errors[index, label] = 2 * false_positives + (is_wrong & (sample.labels == label)).sum()
    limit = max(_MIN_CLASS_LIMIT, len(samples[0].files) // _IMAGES_PER_CLASS)
    selected = sorted(sorted(errors, key=lambda key: -errors[key])[:limit])
    return [(samples[index], label) for index, label in selected]


def _is_same_cue(background: Cue, mark: Shortcut) -> bool:
    """Return whether `background` is a mark at the border, or a tint, that is already confirmed."""
    shared = background.is_present & mark.cue.is_present
    return mark.finding.kind == "shortcut" and 2 * shared.sum() > background.is_present.sum()


def _get_untested_cause(samples: Sequence[AuditSample]) -> str | None:
    if (count := len(samples[0].files)) < MIN_IMAGES:
        return f"A test for shortcuts needs {MIN_IMAGES} photos, and there are {count}."
    if all(len(np.unique(sample.labels)) < 2 for sample in samples):
        return "A test for shortcuts needs photos of two classes or more."
    return None


def create_cues(samples: Sequence[AuditSample], concepts: Sequence[int]) -> list[Cue]:
    """Group the visible `concepts`, given by index, into cues, whether or not they are shortcuts.

    Each cue gets the class that it is most typical of. A concept that stands for the absence of a
    background becomes one of its `opposite_concepts`.
    """
    first = samples[0]
    classes = [
        (s, label) for s, label in _select_classes(samples) if s.binary_label in (None, label)
    ]
    known = first.explainer.bundle.manifest.concepts
    training = TrainingImages(first.explainer, [label for _, label in classes])
    cues: list[Cue] = []
    for sample, label in classes:
        overlay = mark_candidates.find_overlay_cue(sample, label, training, None)
        if overlay and any(known[index] in overlay.concepts for index in concepts):
            cues.append(overlay)
    pending = [i for i in concepts if not any(known[i] in cue.concepts for cue in cues)]
    subjects = backgrounds.Subjects(first)
    while pending:
        lead = pending[0]
        sample, label = max(
            classes, key=lambda pair: np.subtract(*training.compute_frequencies(*pair))[lead]
        )
        correlations = correlate_with_column(np.sqrt(sample.confidence), lead)
        similar = [i for i in pending if subjects.is_background[i] == subjects.is_background[lead]]
        members = [i for i in similar if i == lead or correlations[i] >= _MIN_GROUP_CORRELATION]
        opposites: list[int] = []
        cue: Cue | None
        if subjects.is_background[lead]:
            opposites = [i for i in similar if correlations[i] <= -_MIN_GROUP_CORRELATION]
            groups = np.array(members), np.array(opposites, int)
            cue = backgrounds.create_background_cue(sample, label, subjects, *groups)
        else:
            cue = _create_mark_cue(sample, label, members, training)
        if cue is None:
            raise DataError(
                f"Too few of the images have the concept {known[lead].name}, or too few lack it. "
                "Give images of both kinds."
            )
        cues.append(cue)
        pending = [index for index in pending if index not in (*members, *opposites)]
    return cues


def _create_mark_cue(
    sample: AuditSample, label: int, members: list[int], training: TrainingImages
) -> Cue | None:
    """Return the concepts `members` as a mark or as a tint, whichever moves the margin more."""
    peaks = sample.maps.peak
    thresholds = np.quantile(peaks, [0.1, 0.95], axis=0).mean(axis=0).clip(min=1e-6)
    if (outliers := mark_candidates.compute_peak_thresholds(sample, label, training)) is not None:
        thresholds = np.where(outliers <= peaks.max(axis=0), outliers, thresholds)
    cues = mark_candidates.create_concept_cues(sample, label, members, thresholds)
    return trial.cue if (trial := select_trial(cues)) else None
