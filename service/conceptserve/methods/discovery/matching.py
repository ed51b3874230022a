"""Matching the concepts of two models by their heat maps on the same images.

The models' vectors are in different spaces, so they cannot be compared directly.
"""

from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array

MIN_MATCH_COSINE = 0.5
"""The minimum cosine between two concepts' maps, concatenated over all images."""
FOOTPRINT_GRID = (7, 7)


class Footprint(NamedTuple):
    """The indices of one image's active concepts, and their (concepts, cells) maps."""

    concepts: Array
    maps: Array


class FootprintMatcher:
    """Running sums that give the cosine between each old and each new concept's maps."""

    def __init__(self, old_count: int, new_count: int) -> None:
        self._products = np.zeros((old_count, new_count), np.float32)
        self._old_squares, self._new_squares = np.zeros(old_count), np.zeros(new_count)

    def add(self, old: Footprint, new: Footprint) -> None:
        self._products[np.ix_(old.concepts, new.concepts)] += old.maps @ new.maps.T
        self._old_squares[old.concepts] += np.square(old.maps).sum(axis=1)
        self._new_squares[new.concepts] += np.square(new.maps).sum(axis=1)

    def match_concepts(self) -> dict[int, int]:
        """Map each matched new concept's index to the old one's, pairing the closest first."""
        cosines = self._products / (np.sqrt(np.outer(self._old_squares, self._new_squares)) + 1e-12)
        candidates = np.argwhere(cosines >= MIN_MATCH_COSINE).tolist()
        matches: dict[int, int] = {}
        for old, new in sorted(candidates, key=lambda pair: -cosines[*pair]):
            if new not in matches and old not in matches.values():
                matches[new] = old
        return matches
