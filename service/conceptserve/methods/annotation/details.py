"""Labelling the parts and surfaces of the whole objects in an image.

The labeller's cells have attended to the entire image, so a whole takes nearly all the probability
in each of its cells. Its direction is therefore projected out of the cells and of the words, and
only its own details compete for what remains.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.words import (
    LOGIT_SCALE,
    PRESENCE_THRESHOLD,
    WordScorer,
    WordScores,
)
from conceptserve.methods.concept import Concept
from conceptserve.methods.grids import normalize_rows

_MAX_WHOLES = 3
_MAX_PARTS, _MAX_SURFACES = 3, 2
# A cell belongs to a whole if it has this fraction of the whole's largest probability.
_MIN_CELL_FRACTION = 0.3
# A detail's score is its mean cosine in its top cells. Its presence rises from zero to that of its
# whole over this range.
_TOP_CELL_COUNT = 2
_SCORE_RANGE = 0.11, 0.22
# Alternatives such as the colors of fur score alike, so a runner-up must be close to the best.
_PART_MARGIN, _SURFACE_MARGIN = 0.08, 0.03


@dataclass(frozen=True)
class DetailScorer:
    """Raises the scores of the details of the wholes that `scorer` finds."""

    scorer: WordScorer
    wholes: Array
    details: Array
    """(groups, words), like `wholes`: a group's wholes can have each of its details."""
    is_part: Array
    """(words,). The other details are surfaces."""

    def __call__(self, embeddings: Array, scores: WordScores) -> WordScores:
        """Return `scores`, those of the (1 + cells, dimensions) `embeddings`, with details."""
        offsets = normalize_rows(embeddings[1:] - self.scorer.center[1])
        cells, presence = scores.cells.copy(), scores.presence.copy()
        whole_presence = scores.presence * self.wholes.any(axis=0)
        for whole in np.argsort(-whole_presence, kind="stable")[:_MAX_WHOLES]:
            if whole_presence[whole] < PRESENCE_THRESHOLD:
                break
            groups = self.wholes[:, whole]
            is_whole, is_detail = self.wholes[groups].any(axis=0), self.details[groups].any(axis=0)
            weights = scores.cells[:, is_whole | is_detail].sum(axis=1)
            direction = normalize_rows(scores.cells.sum(axis=0) * is_whole @ self.scorer.texts)
            words = np.flatnonzero(is_detail)
            texts = _project_out(self.scorer.texts[words], direction)
            cosines = _project_out(offsets, direction) @ texts.T
            cosines[weights < _MIN_CELL_FRACTION * weights.max()] = -1
            values = self._score_details(cosines, self.is_part[words]) * weights.max()
            is_raised = values > presence[words]
            maps = np.exp(LOGIT_SCALE / 2 * (cosines - cosines.max(axis=0))) * values
            presence[words[is_raised]] = values[is_raised]
            cells[:, words[is_raised]] = maps[:, is_raised]
        return WordScores(cells, presence)

    def _score_details(self, cosines: Array, is_part: Array) -> Array:
        """Map (cells, details) `cosines` to each detail's presence relative to its whole's."""
        scores = np.sort(cosines, axis=0)[-_TOP_CELL_COUNT:].mean(axis=0)
        is_selected = np.zeros(len(scores), bool)
        for is_kind, count, margin in (
            (is_part, _MAX_PARTS, _PART_MARGIN),
            (~is_part, _MAX_SURFACES, _SURFACE_MARGIN),
        ):
            candidates = np.where(is_kind, scores, -np.inf)
            top = np.argsort(-candidates, kind="stable")[:count]
            is_selected[top] |= candidates[top] > candidates.max(initial=-1) - margin
        return np.asarray(np.interp(scores, _SCORE_RANGE, (0, 1)) * is_selected)


def _project_out(vectors: Array, direction: Array) -> Array:
    """Return unit `vectors`, (count, dimensions), with no component along unit `direction`."""
    return normalize_rows(vectors - np.outer(vectors @ direction, direction))


def find_details(concepts: Sequence[Concept]) -> Array:
    """Return a (concepts, concepts) mask: true where the column is a detail of the row."""
    has_detail = np.zeros((len(concepts), len(concepts)), bool)
    for group in {group for concept in concepts for group in concept.detail_of}:
        wholes = [index for index, concept in enumerate(concepts) if group in concept.whole_of]
        details = [index for index, concept in enumerate(concepts) if group in concept.detail_of]
        has_detail[np.ix_(wholes, details)] = True
    np.fill_diagonal(has_detail, False)
    return has_detail
