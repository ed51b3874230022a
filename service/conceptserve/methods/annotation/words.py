"""Scoring the words of a vocabulary from the labeller's embeddings of an image.

Each cell has a softmax over all words, so an irrelevant phrase scores low everywhere. A word's
presence is a weighted mean of its probability in its top cells and in the whole image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.methods.grids import normalize_rows

LABELLER_GRID = (7, 7)
"""The rows and columns of the labeller's cell embeddings."""
PRESENCE_THRESHOLD = 0.1
"""The minimum presence at which an image is labelled with a word."""
LOGIT_SCALE = 27.0
"""Converts a cosine between centered embeddings to a logit."""

_TOP_CELL_COUNT = 3
_WHOLE_IMAGE_WEIGHT = 0.3
# A built-in phrase this similar to a custom one is dropped, since they would split the probability.
_SYNONYM_COSINE = 0.75

# An image is a close-up if surface words have this much of its probability; 0.1 is typical.
_MIN_SURFACE_PROBABILITY = 0.35
_MIN_CLOSE_UPS, _MIN_CLOSE_UP_FRACTION = 10, 0.25
# Offsets the imbalance between a few custom words and about a hundred pattern words.
_CUSTOM_WORD_PRIOR = 2.0
# Among near-identical images some word always ranks first. A word must therefore also be in this
# top fraction of the whole vocabulary in some cell, or a mottled sheet would be "a giraffe".
_PLAUSIBLE_WORD_FRACTION = 0.1


class WordScores(NamedTuple):
    """The labeller's scores for one image: `cells` is (cells, words) and `presence` is (words,)."""

    cells: Array
    presence: Array

    def compute_heatmaps(self, words: Array) -> Array:
        """Return (words, *LABELLER_GRID) heat maps of the indices `words`, each with maximum 1."""
        probabilities = self.cells[:, words].T.reshape(-1, *LABELLER_GRID)
        return np.asarray(np.square(probabilities / probabilities.max(axis=(1, 2), keepdims=True)))


@dataclass(frozen=True)
class WordScorer:
    texts: Array
    """(words, dimensions), from `normalize_text_embeddings`."""
    center: Array
    """(2, dimensions): the mean embedding of reference images, and that of their cells."""
    priors: Array | float = 1.0
    """(words,): the weights in the softmax."""

    def __call__(self, embeddings: Array) -> WordScores:
        """Score `embeddings`, (1 + cells, dimensions): the whole image, then each of its cells."""
        image = self._compute_probabilities(embeddings[0] - self.center[0])
        cells = self._compute_probabilities(embeddings[1:] - self.center[1])
        top_cells = np.sort(np.ascontiguousarray(cells.T))[:, -_TOP_CELL_COUNT:].mean(axis=1)
        presence = (1 - _WHOLE_IMAGE_WEIGHT) * top_cells + _WHOLE_IMAGE_WEIGHT * image
        return WordScores(cells, presence)

    def _compute_probabilities(self, offsets: Array) -> Array:
        weights = np.exp(LOGIT_SCALE * normalize_rows(offsets) @ self.texts.T) * self.priors
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def compute_embedding_center(embeddings: Sequence[Array]) -> Array:
    """Compute a `WordScorer.center` from `embeddings`, each (1 + cells, dimensions)."""
    mean = np.mean(embeddings, axis=0)
    return np.array([mean[0], mean[1:].mean(axis=0)], np.float32)


def normalize_text_embeddings(texts: Array, built_in: Array) -> Array:
    """Center (words, dimensions) `texts` on the mean of `built_in`, and scale to unit length.

    Without centering, general words score lower than rare ones.
    """
    return normalize_rows(texts - built_in.mean(axis=0))


def find_distinct_words(built_in: Array, custom: Array) -> Array:
    """Return the indices in `built_in` with no synonym in `custom`, both (words, dimensions)."""
    return np.flatnonzero((built_in @ custom.T).max(axis=1, initial=0) < _SYNONYM_COSINE)


@dataclass(frozen=True)
class CloseUpScorer:
    """Scores close-up images, and delegates other images to `default_scorer`.

    The embeddings of close-ups of one surface, such as steel or fabric, differ far more from other
    images than from one another. The same few words then rank first in all of them: "a rough
    surface" outscores every phrase about a defect, and a pitted sheet is "the moon". Built-in words
    therefore have zero presence in close-ups, and only those for patterns and marks can name a
    discovered concept. Custom words are scored relative to the mean close-up.
    """

    default_scorer: WordScorer
    relative_scorer: WordScorer
    """Scores the custom words, followed by the patterns."""
    custom_word_count: int
    """The custom words precede the built-in ones."""
    surfaces: Array
    """(words,): true for the words that describe a surface."""
    patterns: Array
    """(words,): true for the surface words that describe only its appearance."""

    @classmethod
    def from_sample(
        cls,
        default_scorer: WordScorer,
        texts: Array,
        custom_word_count: int,
        surfaces: Array,
        patterns: Array,
        sample: Sequence[Array],
    ) -> Self | None:
        """Fit a scorer to `sample`, or return None if few of its images are similar close-ups.

        `texts` are the uncentered (words, dimensions) embeddings of the words of `default_scorer`.
        Each entry of `sample` is one image's (1 + cells, dimensions) embeddings.
        """
        is_close_up = partial(_is_close_up, custom_word_count=custom_word_count, surfaces=surfaces)
        close_ups = [image for image in sample if is_close_up(default_scorer(image))]
        if len(close_ups) < max(_MIN_CLOSE_UPS, _MIN_CLOSE_UP_FRACTION * len(sample)):
            return None
        center = compute_embedding_center(close_ups)
        spread = np.mean([np.linalg.norm(image[0] - center[0]) for image in close_ups])
        if spread > np.linalg.norm(center[0] - default_scorer.center[0]):
            return None
        stacked = np.vstack([texts[:custom_word_count], texts[patterns]])
        priors = np.ones(len(stacked), np.float32)
        priors[:custom_word_count] = _CUSTOM_WORD_PRIOR
        scorer = WordScorer(normalize_text_embeddings(stacked, texts[patterns]), center, priors)
        return cls(default_scorer, scorer, custom_word_count, surfaces, patterns)

    def __call__(self, embeddings: Array) -> WordScores:
        scores = self.default_scorer(embeddings)
        if not _is_close_up(scores, self.custom_word_count, self.surfaces):
            return scores
        bounds = np.quantile(scores.cells, 1 - _PLAUSIBLE_WORD_FRACTION, axis=1, keepdims=True)
        custom = np.s_[..., : self.custom_word_count]
        plausible = (scores.cells[custom] >= bounds).any(axis=0)
        merged = WordScores(scores.cells * self.patterns, np.zeros_like(scores.presence))
        relative_scores = self.relative_scorer(embeddings)
        for output, default, relative in zip(merged, scores, relative_scores, strict=True):
            output[custom] = np.maximum(default[custom], relative[custom] * plausible)
        return merged


def _is_close_up(scores: WordScores, custom_word_count: int, surfaces: Array) -> bool:
    built_in = scores.cells[:, custom_word_count:].sum(axis=0)
    surface_total = built_in[surfaces[custom_word_count:]].sum()
    return bool(surface_total >= _MIN_SURFACE_PROBABILITY * built_in.sum())
