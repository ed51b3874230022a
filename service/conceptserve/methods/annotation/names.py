"""Selecting a name for a discovered concept, and validating it on held-out images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.words import WordScores

NAMING_IMAGE_COUNT = 20
"""A concept is named from this many images: those in which it is strongest."""
MIN_TEST_IMAGES = 3
MASK_EXPONENT = 4
"""A soft mask is raised to this power, which concentrates it on its peak."""

_WORDS_PER_REGION = 10
_MAX_CANDIDATES = 4
_MIN_IMAGE_FRACTION = 0.6
# If no word matches, the same few generic words have a low top probability in every image. A name
# therefore needs a high probability, or a low one that is well above the word's mean.
_HIGH_PROBABILITY, _LOW_PROBABILITY = 0.12, 0.03
# Within a class, a name needs this fraction of the top word's probability.
_MIN_CLASS_PROBABILITY_RATIO = 0.25


class ImageRegion(NamedTuple):
    """The most probable words for one concept's region in one image. Arrays are (top words,)."""

    strength: float
    words: Array
    probabilities: Array

    @classmethod
    def from_scores(cls, scores: WordScores, mask: Array, strength: float) -> "ImageRegion":
        """Pool `scores` over the cells, weighted by the (cells,) soft `mask`."""
        weights = mask**MASK_EXPONENT
        probabilities = weights @ scores.cells / weights.sum()
        top = np.argpartition(-probabilities, _WORDS_PER_REGION)[:_WORDS_PER_REGION].copy()
        return cls(strength, top, probabilities[top])


class NameCandidate(NamedTuple):
    """A word that passed validation."""

    word_index: int
    probability: float
    is_top: bool
    """Whether it ranked first among the candidates."""


def select_names(regions: Sequence[ImageRegion], word_thresholds: Array) -> list[NameCandidate]:
    """Return the words that match a concept, best first. Even regions select; odd ones validate.

    `regions` are sorted strongest first. `word_thresholds`, (words,), has a probability well above
    each word's mean in the bake's images.
    """
    probabilities = stack_probabilities(regions, len(word_thresholds))
    if len(held_out := probabilities[1::2]) < MIN_TEST_IMAGES:
        return []
    ranked = np.argsort(-_compute_robust_mean(probabilities[::2]), kind="stable")
    candidates = ranked[:_MAX_CANDIDATES].tolist()
    thresholds = word_thresholds.clip(_LOW_PROBABILITY, _HIGH_PROBABILITY)
    means = _compute_robust_mean(held_out)
    passes = (means >= thresholds) & ((held_out > 0).mean(axis=0) >= _MIN_IMAGE_FRACTION)
    return [NameCandidate(i, float(means[i]), i == candidates[0]) for i in candidates if passes[i]]


def is_name_supported(regions: Sequence[ImageRegion], word_index: int, word_count: int) -> bool:
    """Return whether a word competes with the top word in `regions`, which are of one class."""
    means = _compute_robust_mean(stack_probabilities(regions, word_count))
    return bool(means[word_index] >= _MIN_CLASS_PROBABILITY_RATIO * means.max())


def stack_probabilities(regions: Sequence[ImageRegion], word_count: int) -> Array:
    """Return the (regions, word_count) probabilities, with zero outside each region's top words."""
    probabilities = np.zeros((len(regions), word_count))
    for row, region in zip(probabilities, regions, strict=True):
        row[region.words] = region.probabilities
    return probabilities


def _compute_robust_mean(probabilities: Array) -> Array:
    """Average (images, words) `probabilities` over images, limiting the effect of an outlier."""
    return np.asarray(np.square(np.sqrt(probabilities).mean(axis=0)))
