"""Three sources of candidate marks: shared pixels, the bundle's concepts, and the labeller."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.map_statistics import MapStatistics
from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.analysis.audit.shortcuts.cue import (
    Cue,
    Grounds,
    correlate_with_column,
    find_restatements,
    is_scattered,
)
from conceptserve.analysis.audit.shortcuts.mark_words import MarkFinder
from conceptserve.analysis.audit.shortcuts.marks import MarkCue, TintCue
from conceptserve.analysis.audit.shortcuts.training import TrainingImages, compress_like_gallery
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.threads import map_ordered
from conceptserve.explain.reasons import describe_position
from conceptserve.methods import overlays
from conceptserve.methods.concept import Concept
from conceptserve.methods.grids import resize_planes
from conceptserve.methods.metrics import compute_roc_auc
from conceptserve.sources.labeller.vocabulary import is_mark

OVERLAY_WORDS = frozenset(
    {"watermark", "date stamp", "caption", "signature", "round stamp", "ruler", "scale bar"}
    | {"colour chart", "drawn arrow", "drawn circle", "pen marks", "crosshair", "dark corners"}
    | {"black border", "white border", "coloured frame"}
)
"""The marks that are not a part of any object, as a logo or a label may be."""
_TINT_WORDS = ("colour cast", "sepia tone")
MIN_CARRIERS = 4
"""This many images of other classes must have a mark, to show that it has spread."""
_MAX_DONORS = 4
_MIN_CONCEPT_AUC = 0.85
_PEAK_DISTANCE_FRACTION = 0.1
_MAX_CONCEPTS_PER_MARK, _MAX_CANDIDATES_PER_CLASS = 4, 2
_MIN_CORRELATION = 0.8
_MIN_NULL_IMAGES = 8
# A concept is present if its peak is this many times as far above the median of the images
# without it as their upper quantile is. Look-alike objects rarely get that far.
_NULL_QUANTILE, _OUTLIER_FACTOR = 0.93, 2.0
_MIN_RELATIVE_PEAK = 0.3
_MIN_WIDE_SPREAD = 0.25
_MAX_MARK_AREA = 0.4
_MIN_TINT_AUC, _TINT_SAMPLE_SIZE = 0.9, 24
_HEATMAP_EXPONENT = 1.5
_MIN_WORD_ERRORS, _WORD_SAMPLE_SIZE, _WORD_CONTROL_SAMPLE_SIZE = 5, 8, 12
# Far below the threshold of a bake, since an intervention follows.
_MIN_WORD_PRESENCE, _MIN_WORD_RATIO = 0.01, 3
_MIN_WORD_LIMIT, _IMAGES_PER_WORD_CHECK = 64, 20


def find_overlay_cue(
    sample: AuditSample, label: int, training: TrainingImages, finder: MarkFinder | None
) -> MarkCue | None:
    """Return the overlay that the training images of the class `label` share, if there is one."""
    if (overlay := training.overlays.get(label)) is None:
        return None
    windows = training.load_class(label)
    donors = [windows[index] for index in overlay.examples[:_MAX_DONORS]]
    size = donors[0].shape[:2]
    mask = resize_planes(overlay.mask.astype(np.float32), size, Image.Resampling.BILINEAR) > 0.1

    def score_windows(load_window: Callable[[int], Pixels], count: int) -> Array:
        threads = sample.explainer.batcher.concurrency
        scores = map_ordered(
            lambda i: overlay.score_presence(load_window(i)), range(count), threads
        )
        return np.subtract(list(scores), overlays.PRESENCE_THRESHOLD)

    @cache
    def score_images(images: AuditSample) -> Array:
        return score_windows(
            lambda i: compress_like_gallery(images.load_window(i)), len(images.files)
        )

    is_present = score_images(sample) > 0
    has_spread = (is_present & (sample.labels != label)).sum() >= MIN_CARRIERS
    if overlay.is_aligned and not has_spread:
        return None
    training_scores = score_windows(training.load_window, len(training.select(label)))
    maps = MapStatistics.concatenate([sample.maps, training.maps])
    has_overlay = np.concatenate([is_present, training_scores > 0])
    concepts = _find_overlay_concepts(sample, maps, has_overlay, overlay.mask)
    is_named = any(map(is_mark, concepts))
    if finder and not is_named and (word := finder.name_region(donors[:2], overlay.mask)):
        concepts.append(word.to_concept())
    has_word = any(concept.name in OVERLAY_WORDS for concept in concepts)
    grounds: Grounds = "overlay" if has_spread or has_word or not overlay.is_central else "none"
    position = describe_position(overlay.box, overlay.mask.shape[::-1])
    fields = sample, label, concepts, score_images, donors
    return MarkCue(*fields, locate=lambda _: mask, grounds=grounds, position=position)


def _find_overlay_concepts(
    sample: AuditSample, maps: MapStatistics, has_overlay: Array, mask: Array
) -> list[Concept]:
    """Return the concepts that detect the overlay, and whose maps peak within its `mask`."""
    aucs = compute_roc_auc(maps.peak, has_overlay)
    surroundings = maximum_filter(mask, 1 + 2 * round(_PEAK_DISTANCE_FRACTION * min(mask.shape)))
    rows, columns = (
        ((offsets[has_overlay] + 0.5) * size).astype(int)
        for offsets, size in zip((maps.y, maps.x), mask.shape, strict=True)
    )
    is_inside = surroundings[rows, columns].sum(axis=0) > has_overlay.sum() / 2
    ranked = np.argsort(-aucs, kind="stable")
    indices = ranked[(is_inside & (aucs >= _MIN_CONCEPT_AUC))[ranked]][:_MAX_CONCEPTS_PER_MARK]
    return [sample.explainer.bundle.manifest.concepts[index] for index in indices]


def find_concept_cues(
    sample: AuditSample, label: int, training: TrainingImages, is_excluded: Array
) -> Iterator[list[Cue]]:
    """Yield the concepts of the class `label` that may be marks, each as a mark and as a tint.

    `is_excluded`, (concepts,), marks those that are known to be something else.
    """
    if (thresholds := compute_peak_thresholds(sample, label, training)) is None:
        return
    concepts, is_other = sample.explainer.bundle.manifest.concepts, sample.labels != label
    is_present, is_predicted = sample.maps.peak >= thresholds, sample.predicted == label
    errors = (is_present & (is_other & is_predicted)[:, None]).sum(axis=0)
    is_word = np.array([concept.name in OVERLAY_WORDS for concept in concepts])
    is_word &= (is_present & is_predicted[:, None]).sum(axis=0) >= MIN_CARRIERS
    is_word &= ~find_restatements(sample, label)
    is_widespread = is_present[is_other].sum(axis=0) >= max(
        _MIN_NULL_IMAGES, _MIN_WIDE_SPREAD * is_other.sum()
    )
    is_frequent = (errors >= MIN_CARRIERS - 1) | is_widespread
    ranked = np.lexsort((-is_present.sum(axis=0), -errors))
    pending = ranked[((is_frequent & ~is_excluded) | is_word)[ranked]].tolist()
    count = 0
    while pending and count < _MAX_CANDIDATES_PER_CLASS:
        lead = pending.pop(0)
        if not (is_word[lead] or is_scattered(sample.labels[is_other], is_present[is_other, lead])):
            continue
        correlations = correlate_with_column(sample.maps.peak, lead)
        members = [lead, *(i for i in pending if correlations[i] >= _MIN_CORRELATION)]
        pending, count = [index for index in pending if index not in members], count + 1
        grounds: Grounds = "spread" if errors[lead] >= MIN_CARRIERS else "none"
        grounds = "widespread" if is_widespread[lead] else grounds
        cues = create_concept_cues(sample, label, members[:_MAX_CONCEPTS_PER_MARK], thresholds)
        yield [replace(cue, grounds="word" if is_word[lead] else grounds) for cue in cues]


def compute_peak_thresholds(
    sample: AuditSample, label: int, training: TrainingImages
) -> Array | None:
    """Return the peak at which each concept is present as it is in the class `label`.

    It is infinite for a concept that this class does not have, and None without enough images.
    """
    is_own, is_predicted = training.select(label), sample.predicted == label
    if is_own.any() and (~is_own).sum() >= _MIN_NULL_IMAGES:
        own, null = training.maps.peak[is_own], training.maps.peak[~is_own]
    else:
        own, null = sample.maps.peak[is_predicted], sample.maps.peak[~is_predicted]
    if not len(own) or len(null) < _MIN_NULL_IMAGES:
        return None
    median, upper = np.quantile(null, [0.5, _NULL_QUANTILE], axis=0)
    typical = np.quantile(own, 0.75, axis=0) - median
    margins = np.maximum(_OUTLIER_FACTOR * (upper - median), _MIN_RELATIVE_PEAK * typical)
    return np.where((typical >= margins) & (typical > 0), median + margins, np.inf)


def create_concept_cues(
    sample: AuditSample, label: int, members: Sequence[int], thresholds: Array
) -> list[Cue]:
    """Combine the concepts with the indices `members` as a mark and as a tint, if they can be."""

    def score_images(images: AuditSample) -> Array:
        return np.asarray((images.maps.peak[:, members] / thresholds[members]).max(axis=1) - 1)

    scores, is_other = score_images(sample), sample.labels != label
    # A donor of another class brings nothing else that favors the label.
    ranked = np.lexsort((-scores, ~is_other))
    indices = ranked[scores[ranked] > 0][:_MAX_DONORS]
    if not len(indices):
        return []

    def locate(window: Pixels) -> Array:
        maps = sample.compute_maps(window)[..., members].clip(min=0)
        heatmap = (maps / np.maximum(maps.max(axis=(0, 1)), thresholds[members])).max(axis=2)
        return removal.expand_heatmap(heatmap**_HEATMAP_EXPONENT, window)

    donors = list(map(sample.load_window, indices))
    concepts = [sample.explainer.bundle.manifest.concepts[index] for index in members]
    fields = sample, label, concepts, score_images, donors
    is_small = np.median(sample.maps.area[indices, members[0]]) <= _MAX_MARK_AREA
    cues: list[Cue] = [MarkCue(*fields, locate, grounds="none")] if is_small else []
    if _differ_in_color(sample, (scores > 0) & is_other, scores <= 0):
        cues.append(TintCue(*fields, grounds="none"))
    return cues


def _differ_in_color(sample: AuditSample, first: Array, second: Array) -> bool:
    """Return whether mean color can separate the images in the masks `first` and `second`.

    Neutralizing colors has no control edit, and would otherwise count against any colorful class.
    """
    groups = [sample_indices(np.flatnonzero(mask), _TINT_SAMPLE_SIZE) for mask in (first, second)]
    if not all(map(len, groups)):
        return True
    means = np.array(
        [sample.load_window(i)[::4, ::4].mean(axis=(0, 1)) for i in np.concatenate(groups)]
    )
    chroma, is_first = (
        means - means.mean(axis=1, keepdims=True),
        np.arange(len(means)) < len(groups[0]),
    )
    direction = chroma[is_first].mean(axis=0) - chroma[~is_first].mean(axis=0)
    return bool(compute_roc_auc(chroma @ direction[:, None], is_first)[0] >= _MIN_TINT_AUC)


def find_word_cue(
    sample: AuditSample, label: int, training: TrainingImages, finder: MarkFinder
) -> Cue | None:
    """Return the mark that the labeller sees in the false positives of `label`, and not elsewhere.

    In `sample`, only false positives are read, and can count as having it.
    """
    errors = np.flatnonzero((sample.predicted == label) & (sample.labels != label))
    controls = sample_indices(range(len(sample.files)), _WORD_CONTROL_SAMPLE_SIZE)
    if len(errors) < _MIN_WORD_ERRORS:
        return None
    images = sample_indices(errors, _WORD_SAMPLE_SIZE)
    presence = finder.score_windows(list(map(sample.load_window, images)))
    floor = np.full(presence.shape[1], _MIN_WORD_PRESENCE)
    is_own = training.select(label)
    # Classes share most of these images, whose embeddings are then cached.
    order = sample_indices(np.arange(len(is_own)), len(is_own))
    null = list(map(training.load_window, order[~is_own[order]][: len(controls)]))
    if null := null or [sample.load_window(i) for i in controls if sample.predicted[i] != label]:
        floor = floor.clip(min=_MIN_WORD_RATIO * np.quantile(finder.score_windows(null), 0.75, 0))
    typical = np.median(presence, axis=0)
    if (typical >= floor).any() and is_own.any():
        own = list(map(training.load_window, np.flatnonzero(is_own)[:_MAX_DONORS]))
        typical = np.minimum(typical, np.median(finder.score_windows(own), axis=0))
    column = int(np.argmax(typical * (typical >= floor)))
    if typical[column] < floor[column]:
        return None
    scores = np.full(len(sample.files), -1.0)
    images = sample_indices(
        errors, max(_MIN_WORD_LIMIT, len(sample.files) // _IMAGES_PER_WORD_CHECK)
    )
    scores[images] += (
        finder.score_windows(map(sample.load_window, images))[:, column] / floor[column]
    )

    def score_images(other: AuditSample) -> Array:
        if other is sample:
            return scores
        rows = finder.score_windows(map(other.load_window, range(len(other.files))))
        return np.asarray(rows[:, column] / floor[column] - 1)

    donors = list(map(sample.load_window, np.argsort(-scores)[:_MAX_DONORS]))
    mark = int(finder.mark_indices[column])
    word = finder.get_word(mark)
    fields = sample, label, [word.to_concept()], score_images, donors
    if word.name in _TINT_WORDS:
        return TintCue(*fields, grounds="spread")
    locate = partial(_locate_word, finder, mark)
    return MarkCue(*fields, locate, grounds="word" if word.name in OVERLAY_WORDS else "spread")


def _locate_word(finder: MarkFinder, mark: int, window: Pixels) -> Array:
    return removal.expand_heatmap(finder.compute_heatmap(window, mark), window)
