"""Backgrounds as cues. The intervention keeps an image's subject, and replaces what is around it.

A background is many concepts, such as the sea, waves and clouds. They are told from the subject by
where their maps lie, so unnamed concepts count too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from PIL import Image

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.map_statistics import compute_cell_offsets
from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.analysis.audit.shortcuts.cue import (
    Cue,
    EditedPair,
    correlate_with_column,
    find_restatements,
    is_scattered,
)
from conceptserve.analysis.audit.shortcuts.training import TrainingImages
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.threads import map_ordered
from conceptserve.methods.grids import normalize_rows, resize_planes
from conceptserve.sources.labeller.vocabulary import MARK_CATEGORY, get_word_category

_MAX_BACKGROUND_CENTRALITY, _MIN_SUBJECT_CENTRALITY = -0.15, 0.4
_BACKGROUND_CATEGORIES = ("scene", "plant", "material")
_NON_SUBJECT_CATEGORIES = ("scene", "material", "texture", MARK_CATEGORY)
_SUBJECT_AREA = 0.4
_CENTER_PRIOR_WEIGHT = 0.5
_MIN_CONFIDENCE = 0.3
_MIN_SUBJECT_FREQUENCY = 0.5
_MAX_SUBJECT_SIMILARITY, _SIMILARITY_SAMPLE_SIZE = 0.35, 5
_MIN_FREQUENCY_GAP, _MIN_FREQUENCY_RATIO = 0.1, 2
_MIN_CORRELATION = 0.2
_MIN_DONORS, _MAX_DONORS = 3, 8
# A background is not the object if the audit's other classes have it this often, relative to its
# own class, although they rarely had it in training.
_MIN_RELATIVE_FREQUENCY, _MIN_SPREAD, _MIN_SPREAD_IMAGES = 0.5, 0.2, 8


class Subjects:
    """Separates the subject of each audited image from its background."""

    def __init__(self, sample: AuditSample) -> None:
        self._sample, self._concepts = sample, sample.explainer.bundle.manifest.concepts
        weights = sample.confidence**2 + 1e-9
        centrality = (weights * sample.maps.centrality).sum(axis=0) / weights.sum(axis=0)
        self.categories = np.array(list(map(get_word_category, self._concepts)))
        self.is_named = np.array([not concept.unnamed for concept in self._concepts])
        is_detectable = [concept.detectable for concept in self._concepts]
        self.is_subject = (centrality >= _MIN_SUBJECT_CENTRALITY) & is_detectable
        self.is_background = (centrality <= _MAX_BACKGROUND_CENTRALITY) & is_detectable
        self.is_background |= (self.categories == "scene") & ~self.is_subject
        is_scenery_word = self.is_named & np.isin(self.categories, _BACKGROUND_CATEGORIES)
        self.is_scenery = self.is_background & is_scenery_word
        self._get_grid = cache(self._compute_grid)

    def has_named_subject(self, images: Array) -> bool:
        """Return whether most of the `images` show a thing. A landscape has no background."""
        is_thing = self.is_subject & self.is_named
        is_thing &= ~np.isin(self.categories, _NON_SUBJECT_CATEGORIES)
        confidence = self._sample.confidence[images][:, is_thing].max(axis=1, initial=0)
        return bool((confidence >= _MIN_CONFIDENCE).mean() >= _MIN_SUBJECT_FREQUENCY)

    def compute_mask(self, image: int, window: Pixels) -> Array:
        """Return the (height, width) mask of the subject of `image`, whose pixels are `window`."""
        scores = resize_planes(self._get_grid(image), window.shape[:2], Image.Resampling.BICUBIC)
        return np.asarray(scores >= np.quantile(scores[::4, ::4], 1 - _SUBJECT_AREA))

    def erase_subject(self, image: int) -> Pixels:
        window = self._sample.load_window(image)
        return removal.fill_region(window, self.compute_mask(image, window))

    def is_separable(self, images: Array) -> bool:
        """Return whether the subjects of `images` differ from what is around them.

        In a pile of fruit or in a landscape, the surroundings are more of the object.
        """
        explainer = self._sample.explainer

        def compute_similarity(image: int) -> float:
            window = self._sample.load_window(image)
            mask = self.compute_mask(image, window)
            halves = np.stack([removal.fill_region(window, region) for region in (mask, ~mask)])
            pooled = explainer.engine.run(halves).features.mean(axis=(1, 2))
            background, subject = normalize_rows(pooled - explainer.bundle.arrays.cavs.reference)
            return float(background @ subject)

        cosines = map_ordered(compute_similarity, images.tolist(), explainer.batcher.concurrency)
        return bool(np.median(list(cosines)) <= _MAX_SUBJECT_SIMILARITY)

    def _compute_grid(self, image: int) -> Array:
        maps = self._sample.compute_maps(self._sample.load_window(image))
        weights = self._sample.confidence[image] + 0.1
        grid = np.zeros(maps.shape[:2], np.float32)
        for sign, members in ((1, self.is_subject), (-1, self.is_background)):
            grid += sign * maps[..., members] @ (weights[members] / weights[members].sum())
        distances = np.linalg.norm(compute_cell_offsets(grid.shape), axis=-1)
        prior = _CENTER_PRIOR_WEIGHT * distances / (distances.std() + 1e-6)
        return np.asarray(grid / (grid.std() + 1e-6) - prior)


@dataclass(frozen=True, eq=False)
class BackgroundCue(Cue):
    kind = "background"

    subjects: Subjects
    donor_subjects: Subjects
    donors: tuple[Array, Array]
    """The images of `donor_subjects` that supply backgrounds with the cue, and the controls."""

    def apply_to(self, sample: AuditSample) -> Self:
        return replace(self, sample=sample, subjects=Subjects(sample))

    def intervene(self, image: int) -> EditedPair:
        window = self.sample.load_window(image)
        mask, edited = self.subjects.compute_mask(image, window), []
        for donors in self.donors:
            others = donors[donors != image]
            background = self._get_background(int(others[image % len(others)]))
            edited.append(removal.paste_region(background, window, mask))
        return EditedPair(edited[0], edited[1])

    @cached_property
    def _get_background(self) -> Callable[[int], Pixels]:
        return cache(self.donor_subjects.erase_subject)


def find_background_cue(
    sample: AuditSample, label: int, subjects: Subjects, training: TrainingImages
) -> BackgroundCue | None:
    """Return the background that is most typical of the class `label`, if it has one."""
    is_own = sample.labels == label
    if is_own.all():
        return None
    own, other = training.compute_frequencies(sample, label)
    is_typical = subjects.is_background & (own >= _MIN_FREQUENCY_RATIO * other)
    is_typical &= ~find_restatements(sample, label)
    lead = int(np.argmax(gaps := (own - other) * is_typical))
    if gaps[lead] < _MIN_FREQUENCY_GAP:
        return None

    correlations = correlate_with_column(np.sqrt(sample.confidence), lead)
    members = np.flatnonzero(is_typical & (correlations >= _MIN_CORRELATION))
    is_scenery = subjects.is_scenery
    members = np.array(sorted({lead, *members}, key=lambda i: (not is_scenery[i], -gaps[i])))
    is_opposite = subjects.is_background & (other >= _MIN_FREQUENCY_RATIO * own)
    opposites = np.flatnonzero(is_opposite & (correlations <= -_MIN_CORRELATION))
    cue = create_background_cue(sample, label, subjects, members, opposites)
    if cue is None:
        return None

    carriers = cue.is_present[~is_own]
    own_frequency = cue.is_present[is_own].mean() if is_own.any() else own[lead]
    min_frequency = max(_MIN_RELATIVE_FREQUENCY * own_frequency, _MIN_FREQUENCY_RATIO * other[lead])
    is_spread = carriers.sum() >= _MIN_SPREAD_IMAGES and carriers.mean() >= min_frequency
    is_spread &= carriers.mean() >= _MIN_SPREAD and is_scattered(sample.labels[~is_own], carriers)
    has_subject = subjects.has_named_subject(is_own if is_own.any() else ~is_own)
    is_named = has_subject and is_scenery[members[0]] and gaps[members[0]] >= gaps[lead] / 3
    if not (is_named or is_spread) or not subjects.is_separable(
        cue.donors[0][:_SIMILARITY_SAMPLE_SIZE]
    ):
        return None
    return replace(cue, grounds="word" if is_named else "spread")


def create_background_cue(
    sample: AuditSample, label: int, subjects: Subjects, members: Array, opposites: Array
) -> BackgroundCue | None:
    """Combine the concepts with the indices `members`, whose absence `opposites` stand for.

    Return None if too few images have the background, or lack it, to supply an intervention.
    """

    def score_images(images: AuditSample) -> Array:
        present, absent = (
            images.confidence[:, i].max(axis=1, initial=0) for i in (members, opposites)
        )
        return np.asarray(np.sqrt(present) - np.sqrt(absent if len(opposites) else _MIN_CONFIDENCE))

    scores, is_other_class = score_images(sample), sample.labels != label
    if (scores > 0).all():
        return None
    is_confident = sample.confidence[:, members].max(axis=1) >= _MIN_CONFIDENCE
    donors = _select_donors(is_other_class, (scores > 0) & is_confident)
    controls = _select_donors(is_other_class, scores <= np.median(scores[scores <= 0]))
    if min(len(donors), len(controls)) < _MIN_DONORS:
        return None
    concepts = sample.explainer.bundle.manifest.concepts
    return BackgroundCue(
        sample,
        label,
        concepts=[concepts[index] for index in members],
        score_images=score_images,
        grounds="none",
        opposite_concepts=[concepts[index] for index in opposites],
        subjects=subjects,
        donor_subjects=subjects,
        donors=(donors, controls),
    )


def _select_donors(is_other_class: Array, is_eligible: Array) -> Array:
    """Prefer other classes, so that what remains of a donor's subject cannot favor the label."""
    preferred = is_eligible & is_other_class
    donors = preferred if preferred.sum() >= _MIN_DONORS else is_eligible
    return sample_indices(np.flatnonzero(donors), _MAX_DONORS)
