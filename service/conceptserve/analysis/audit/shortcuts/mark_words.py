"""Detecting the vocabulary's shortcut marks, such as a watermark, with the labeller.

An audit can thus find a mark for which the bundle has no concept. The labeller is slow, so it runs
only on the requested images.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample, sample_indices
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.progress import QuietProgress
from conceptserve.core.threads import map_ordered
from conceptserve.methods.annotation.words import LABELLER_GRID, PRESENCE_THRESHOLD
from conceptserve.methods.grids import compute_cell_coverage
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import MARK_CATEGORY, Word
from conceptserve.sources.labeller.word_finder import WordFinder

_CENTER_SAMPLE_SIZE = 32
# The labeller is confident only at a mark's center, but its border must be occluded too.
_HEATMAP_EXPONENT = 0.25


class MarkFinder:
    """Finds marks in the audited images. A mark is identified by its word's index."""

    def __init__(self, sample: AuditSample) -> None:
        self._sample = sample

    @cached_property
    def _word_finder(self) -> WordFinder:
        explainer, progress = self._sample.explainer, QuietProgress()
        runtime = explainer.inference.to_runtime(explainer.batcher.concurrency)
        labeller = Labeller.open(explainer.bundle.recipe.labeller.model, runtime, progress)
        count = _CENTER_SAMPLE_SIZE if labeller.center is None else 0
        images = sample_indices(range(len(self._sample.files)), count)
        inputs = [LabellerInput.from_window(self._sample.load_window(image)) for image in images]
        return WordFinder.from_words(labeller, [], labeller.embed_regions(inputs), progress)

    @cached_property
    def mark_indices(self) -> Array:
        return np.flatnonzero([word.category == MARK_CATEGORY for word in self._word_finder.words])

    def get_word(self, mark: int) -> Word:
        return self._word_finder.words[mark]

    def score_windows(self, windows: Iterable[Pixels]) -> Array:
        """Return the (images, marks) presence of each of `mark_indices` in `windows`."""
        finder, threads = self._word_finder, self._sample.explainer.batcher.concurrency

        def score_window(window: Pixels) -> Array:
            (scores,) = finder([LabellerInput.from_window(window)])
            return np.asarray(scores.presence[self.mark_indices])

        return np.array(list(map_ordered(score_window, windows, threads)))

    def name_region(self, windows: Sequence[Pixels], mask: Array) -> Word | None:
        """Return the mark that fits the (rows, columns) `mask` in `windows`, if one does."""
        weights = compute_cell_coverage(mask.astype(np.float32), LABELLER_GRID).ravel()
        scores = self._word_finder([LabellerInput.from_window(window) for window in windows])
        presence = np.mean([weights @ s.cells[:, self.mark_indices] for s in scores], axis=0)
        if presence.max() < PRESENCE_THRESHOLD * weights.sum():
            return None
        return self.get_word(self.mark_indices[presence.argmax()])

    def compute_heatmap(self, window: Pixels, mark: int) -> Array:
        """Return a (rows, columns) heat map of `mark` over `window`, from 0 to 1."""
        (scores,) = self._word_finder([LabellerInput.from_window(window)])
        return np.asarray(scores.compute_heatmaps(np.array([mark]))[0] ** _HEATMAP_EXPONENT)
