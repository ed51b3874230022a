"""Enumerating slices of a set of images, and testing them for an excess of errors.

A slice is the set of images that satisfy one or two conditions on their concepts. The search is
corrected by the permutation distribution of the maximum statistic (Westfall and Young 1993).
"""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr

from conceptserve.core.arrays import Array

MIN_SLICE_SIZE = 5
"""The minimum number of images inside a slice, and outside it."""
PERMUTATION_COUNT = 499
_MAX_PAIRED_CONDITIONS = 32
# A second condition must raise the log-likelihood ratio by this much to be preferred.
_PAIR_PENALTY = 2.0


class Condition(NamedTuple):
    """The presence or the absence of the concept with the index `concept`."""

    concept: int
    present: bool = True


class Slices(NamedTuple):
    conditions: list[tuple[Condition, ...]]
    members: Array
    """(slices, images): whether each image satisfies all conditions of each slice."""


def enumerate_slices(
    is_seen: Array, can_be_absent: Array | None = None, min_size: int = MIN_SLICE_SIZE
) -> Slices:
    """List the distinct slices of one or two conditions, independently of any model's errors.

    Args:
        is_seen: Shape (images, concepts). Clear a column to exclude its concept.
        can_be_absent: Shape (concepts,): whether a concept's absence is a condition. Default: none.
        min_size: The minimum number of images inside a slice, and outside it.
    """
    image_count, counts = len(is_seen), is_seen.sum(axis=0)
    concepts = np.flatnonzero((counts >= min_size) & (counts <= image_count - min_size))
    concepts = concepts[np.argsort(-counts[concepts], kind="stable")]
    masks = {Condition(concept): is_seen[:, concept] for concept in concepts.tolist()}
    if can_be_absent is not None:
        absent = concepts[can_be_absent[concepts]].tolist()
        masks |= {Condition(concept, False): ~is_seen[:, concept] for concept in absent}
    paired = set(concepts[:_MAX_PAIRED_CONDITIONS].tolist())
    pairs = combinations([condition for condition in masks if condition.concept in paired], 2)
    distinct: dict[bytes, tuple[Condition, ...]] = {}
    for conditions in (*combinations(masks, 1), *pairs):
        mask = masks[conditions[0]] & masks[conditions[-1]]
        if np.count_nonzero(mask) >= min_size:
            distinct.setdefault(mask.tobytes(), conditions)
    members = np.frombuffer(b"".join(distinct), bool).reshape(len(distinct), image_count)
    return Slices(list(distinct.values()), members)


def score_slices(slices: Slices, is_error: Array, strata: Array) -> Array:
    """Return each slice's log-likelihood ratio for an excess of errors, penalized for a pair.

    Args:
        slices: The slices of the images.
        is_error: Shape (images,), or (images, permutations) of it within each stratum.
        strata: Shape (images,): the class of each image. A slice is expected to have the error
            rates of its images' classes, so a concept of a difficult class has no excess.
    """
    errors = is_error.reshape(len(strata), -1).astype(np.float32)
    _, indices, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rates = (np.bincount(indices, errors[:, 0]) / sizes)[indices]
    members, total = slices.members.astype(np.float32), float(errors[:, 0].sum())
    inside, actual = members.sum(axis=1, keepdims=True), (members @ errors).astype(float)
    expected, outside = (members @ rates)[:, None], len(strata) - inside

    def count_cells(count: Array) -> tuple[Array, ...]:
        return count, inside - count, total - count, outside - total + count

    cells = zip(count_cells(actual), count_cells(expected), strict=True)
    ratios = sum(rel_entr(count, reference.clip(min=1e-9)) for count, reference in cells)
    penalties = _PAIR_PENALTY * (np.array(list(map(len, slices.conditions)))[:, None] - 1)
    scores = np.where(actual > expected, ratios, 0) - penalties
    return np.reshape(scores, (len(members), *is_error.shape[1:]))


def permute_errors(is_error: Array, strata: Array, rng: np.random.Generator) -> Array:
    """Shuffle `is_error` within each stratum. The result has shape (images, PERMUTATION_COUNT)."""
    permuted = np.repeat(is_error[:, None], PERMUTATION_COUNT, axis=1)
    for stratum in np.unique(strata[is_error]):
        rows = strata == stratum
        permuted[rows] = rng.permuted(permuted[rows], axis=0)
    return permuted


def compute_threshold(null_scores: Iterable[Array], alpha: float) -> float:
    """Return the score that any slice exceeds by chance with a probability of at most `alpha`.

    `null_scores` has the (slices, PERMUTATION_COUNT) scores of each group of slices.
    """
    maxima = np.zeros(PERMUTATION_COUNT)
    for scores in null_scores:
        maxima = np.maximum(maxima, scores.max(axis=0, initial=0))
    # The tolerance keeps a tie from counting as an excess.
    return float(np.sort(maxima)[-int(alpha * (PERMUTATION_COUNT + 1))]) + 1e-6
