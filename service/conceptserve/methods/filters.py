"""The filter report: CAF and FAC lists, and votes among them.

Equation numbers are those of "A concept-aware explainability method for convolutional neural
networks".
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from conceptserve.core.arrays import Array, Batch, argsort_descending, cast, take_along_axis


class ScoreMoments:
    """Running sums of detection scores (eq. 2), for each concept and filter."""

    def __init__(self, concept_count: int, filter_count: int) -> None:
        self.counts = np.zeros(concept_count, np.int64)
        self._weights = np.zeros(concept_count)
        self._sums = np.zeros((concept_count, filter_count))
        self._squares = np.zeros((concept_count, filter_count))

    def add(self, concepts: Array, scores: Array, weights: Array) -> None:
        """Add one image's (concepts, filters) `scores`, weighted by label confidence from 0 to 1.

        `concepts`, which must be distinct indices, and `weights` are (concepts,).
        """
        self.counts[concepts] += 1
        self._weights[concepts] += weights
        self._sums[concepts] += weights[:, None] * scores
        self._squares[concepts] += weights[:, None] * np.square(scores, dtype=np.float64)

    def estimate_moments(self, concepts: Array) -> tuple[Array, Array]:
        """Return D_μ and D_σ, (concepts, filters), by maximum likelihood (eqs. 3 to 6)."""
        counts = self._weights[concepts, None]
        mean = self._sums[concepts] / counts
        variance = np.maximum(self._squares[concepts] / counts - mean**2, 0)
        return mean.astype(np.float32), variance.astype(np.float32)


def count_filter_votes(
    features: Batch, links: Batch, voter_count: int, limit: int
) -> tuple[Batch, Batch, Batch]:
    """Run algorithm 1, with each filter used once. Ties are broken by the voters' activation.

    `features` is (images, rows, columns, filters) and `links` is (filters, concepts). Return the
    voting filters (images, voters), the top concepts (images, limit) and their votes (images,
    limit, voters).
    """
    totals = features.sum(axis=(1, 2))
    voters = argsort_descending(totals)[:, :voter_count]
    votes = links[voters]
    weights = cast(votes, "float32")
    strength = (weights * take_along_axis(totals, voters)[:, :, None]).sum(axis=1)
    top = argsort_descending(weights.sum(axis=1), strength)[:, :limit]
    return voters, top, take_along_axis(votes.mT, top)


@dataclass(frozen=True)
class FilterLists:
    mean: Annotated[Array, "concepts filters"]
    variance: Annotated[Array, "concepts filters"]
    caf: Annotated[Array, "concepts y", "filters"]
    """Each concept's filters, strongest first (eq. 17)."""
    fac: Annotated[Array, "filters z", "concepts"]
    """Each filter's concepts, strongest first (eq. 18)."""
    voters: Annotated[Array, "", "counts"]
    """N, the number of filters that vote."""

    @classmethod
    def from_moments(
        cls, mean: Array, variance: Array, caf_length: int, fac_length: int, voter_count: int
    ) -> Self:
        caf, fac = _select_top_columns(mean, caf_length), _select_top_columns(mean.T, fac_length)
        count = np.array(_clamp_list_length(voter_count, mean.shape[1]), np.int32)
        return cls(mean, variance, caf, fac, count)

    @cached_property
    def links(self) -> Array:
        """(filters, concepts): true where each is in the other's list."""
        in_caf, in_fac = np.zeros(self.mean.shape, bool), np.zeros(self.mean.T.shape, bool)
        np.put_along_axis(in_caf, self.caf, True, axis=1)
        np.put_along_axis(in_fac, self.fac, True, axis=1)
        return np.ascontiguousarray(in_caf.T & in_fac)

    def compute_similarity(self) -> Array:
        """Return the (concepts, concepts) count of shared CAF filters, divided by Y (eq. 27)."""
        in_caf = np.zeros(self.mean.shape, np.float32)
        np.put_along_axis(in_caf, self.caf, 1, axis=1)
        return np.asarray(in_caf @ in_caf.T / self.caf.shape[1])


def _select_top_columns(scores: Array, length: int) -> Array:
    length = _clamp_list_length(length, scores.shape[1])
    return argsort_descending(np.ascontiguousarray(scores))[:, :length].astype(np.int32)


def _clamp_list_length(requested: int, available: int) -> int:
    """Return `requested`, or half of `available` if the list would otherwise exclude nothing."""
    return requested if requested < available else (available + 1) // 2
