"""Selecting the part or the surface that a concept's patches show.

Scored freely, the detail that is most associated with the whole wins: "berries" for tomatoes, and
"an udder" for a dog's flank. The whole is therefore identified first, in the context of its image,
and it limits the candidates to its own details.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.baking.concept_sources.name_evidence import ConceptRegion, NameEvidence
from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.appearance import compute_color_fractions
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.annotation.names import stack_probabilities
from conceptserve.methods.grids import normalize_rows
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.word_finder import WordFinder, index_detail_groups

# Embeddings are centered partly on those of the bake, which discounts what all its images share.
_LOCAL_CENTER_WEIGHT = 0.4
# A group applies if its wholes have this probability, and this fraction of that of all wholes.
_MIN_GROUP_PROBABILITY, _MIN_GROUP_FRACTION = 0.06, 0.3
_MIN_WHOLE_PROBABILITY = 0.15
_MAX_CANDIDATES = 3
# A detail's score is a cosine. In the held-out half, and in each class, it must be within these
# margins of the best candidate's.
_HELD_OUT_MARGIN, _CLASS_MARGIN = 0.04, 0.07
_MIN_CLASS_SCORE = 0.05
# Every instance has its parts and materials, so they need less evidence than a texture, a mark or
# a word outside the whole's groups. Ranks are among all details.
_MIN_EXPECTED_SCORE, _MAX_EXPECTED_RANK = 0.1, 25
_MIN_UNEXPECTED_SCORE, _MAX_UNEXPECTED_RANK = 0.15, 1
# The labeller binds colors poorly ("yellow peel" for limes), so hues are checked against pixels.
_HUES = ("pink", "red", "orange", "yellow", "green", "blue", "purple")
_MIN_HUE_FRACTION = 0.1
# A named hue needs this fraction of the main hue's area: for selection, and within a class.
_MIN_HUE_RATIO, _MIN_CLASS_HUE_RATIO = 0.5, 0.3
_HUE_WEIGHT, _NEUTRAL_HUE_FRACTION = 0.15, 0.3
# Enlarging and tiling crops causes these.
_MOSAIC_ARTIFACTS = ("collage", "screenshot", "blur", "motion blur", "image noise", "pixelation")


class Details(NamedTuple):
    """Indices of validated words, or None."""

    best: int | None
    material: int | None


class DetailSelector:
    """Scores the built-in words of `finder` as details of a concept."""

    def __init__(self, finder: WordFinder, evidence: Sequence[NameEvidence]) -> None:
        """`evidence` is that of all concepts, and sets the centers."""
        names = np.array([word.name for word in finder.words])
        is_builtin = np.array([not word.is_custom for word in finder.words])
        self._texts = finder.scorer.texts
        self._categories = np.array([word.category for word in finder.words])
        self._is_detail = np.isin(self._categories, vocabulary.DETAIL_CATEGORIES)
        self._is_pattern = np.isin(self._categories, vocabulary.PATTERN_CATEGORIES)
        self._is_mark = self._categories == vocabulary.MARK_CATEGORY
        self._is_usable = is_builtin & ~np.isin(names, _MOSAIC_ARTIFACTS)
        self._wholes, self._details = index_detail_groups(names.tolist())
        self._hue_columns = [[color.name for color in COLORS].index(hue) for hue in _HUES]
        terms = [re.split(r"[ -]", name) for name in names]
        self._hues = np.array([[hue in parts for hue in _HUES] for parts in terms])

        def blend_center(generic: Array, embeddings: Sequence[Array]) -> Array:
            local = np.mean(embeddings, axis=0) if embeddings else generic
            return np.asarray(generic + _LOCAL_CENTER_WEIGHT * (local - generic))

        center = finder.scorer.center
        regions = [region.embedding for item in evidence for region in item.regions]
        mosaics = [_pool_mosaics(item.mosaics) for item in evidence if item.mosaics is not None]
        self._region_center = blend_center(center[1], regions)
        self._mosaic_center = blend_center(center, [pair.mean(axis=0) for pair in mosaics])

    def select_details(self, evidence: NameEvidence) -> Details:
        """Rank the details on the even regions, and validate them on the odd ones."""
        scores = np.array([self._score_regions(evidence.regions[half::2]) for half in (0, 1)])
        is_expected = self._find_expected_details(evidence.regions)
        is_candidate = (is_expected | self._is_mark) & self._is_usable
        if not is_expected.any():
            # A whole without a group has none of the parts of other wholes.
            probabilities = self._average_probabilities(evidence.regions)
            has_whole = probabilities[~self._is_detail].max() >= _MIN_WHOLE_PROBABILITY
            is_foreign = self._details.any(axis=0) & (self._categories == "part") & has_whole
            is_candidate = self._is_detail & self._is_usable & ~is_foreign
        if evidence.mosaics is None:
            # Without crops, a face outscores every other part of the body.
            is_candidate &= (is_expected | self._is_mark) & (self._categories != "part")
        else:
            offsets = normalize_rows(_pool_mosaics(evidence.mosaics) - self._mosaic_center)
            scores = (scores + offsets.sum(axis=1) @ self._texts.T) / (1 + offsets.shape[1])
        scores += self._score_hues(evidence.regions, _MIN_HUE_RATIO)

        sorted_scores = -np.sort(-scores[:, self._is_detail & self._is_usable], axis=1)
        thresholds = np.where(
            is_expected & ~self._is_pattern,
            sorted_scores[:, _MAX_EXPECTED_RANK, None].clip(min=_MIN_EXPECTED_SCORE),
            sorted_scores[:, _MAX_UNEXPECTED_RANK, None].clip(min=_MIN_UNEXPECTED_SCORE),
        )
        is_strong = scores >= thresholds

        def select_word(mask: Array) -> int | None:
            indices = np.flatnonzero(mask & is_strong[0])
            ranked = indices[np.argsort(-scores[0, indices], kind="stable")][:_MAX_CANDIDATES]
            best = scores[1, mask & is_strong[1]].max(initial=-np.inf)
            passes = is_strong[1, ranked] & (scores[1, ranked] >= best - _HELD_OUT_MARGIN)
            return next(iter(ranked[passes].tolist()), None)

        is_material = is_candidate & is_expected & (self._categories == "material")
        return Details(select_word(is_candidate), select_word(is_material))

    def is_detail_supported(self, regions: Sequence[ConceptRegion], word_index: int) -> bool:
        """Return whether a detail belongs to the whole in `regions`, and competes there."""
        scores = self._score_regions(regions) + self._score_hues(regions, _MIN_CLASS_HUE_RATIO)
        is_expected = self._find_expected_details(regions)
        has_wholes = self._details[:, word_index].any() and not self._is_mark[word_index]
        if has_wholes and is_expected.any() and not is_expected[word_index]:
            return False
        # Parts do not compete, since only crops tell those of one whole apart.
        category = self._categories[word_index]
        is_alternative = is_expected & (self._categories == category) & (category != "part")
        threshold = (scores[is_alternative] - _CLASS_MARGIN).max(initial=_MIN_CLASS_SCORE)
        return bool(scores[word_index] >= threshold)

    def _find_expected_details(self, regions: Sequence[ConceptRegion]) -> Array:
        """Return a (words,) mask of the details of the wholes that `regions` belong to."""
        probabilities = self._average_probabilities(regions)
        threshold = _MIN_GROUP_FRACTION * probabilities[~self._is_detail].sum()
        applies = self._wholes @ probabilities >= max(threshold, _MIN_GROUP_PROBABILITY)
        return np.asarray(self._details[applies].any(axis=0))

    def _average_probabilities(self, regions: Sequence[ConceptRegion]) -> Array:
        scores = [region.scores for region in regions]
        return np.asarray(stack_probabilities(scores, len(self._texts)).mean(axis=0))

    def _score_regions(self, regions: Sequence[ConceptRegion]) -> Array:
        offsets = np.array([region.embedding for region in regions]) - self._region_center
        return np.asarray(self._texts @ normalize_rows(offsets).mean(axis=0))

    def _score_hues(self, regions: Sequence[ConceptRegion], min_ratio: float) -> Array:
        """Return a (words,) adjustment for the hues that a word names: -inf if one is absent."""
        appearances = [region.appearance for region in regions]
        fractions = compute_color_fractions(appearances)[self._hue_columns]
        is_absent = fractions < max(_MIN_HUE_FRACTION, min_ratio * fractions.max())
        bonus = _HUE_WEIGHT * (self._hues @ fractions - _NEUTRAL_HUE_FRACTION)
        return np.where(self._hues @ is_absent, -np.inf, bonus * self._hues.any(axis=1))


def _pool_mosaics(mosaics: Array) -> Array:
    """Reduce (mosaics, 1 + cells, dimensions) to each mosaic's embedding and its cells' mean."""
    return np.stack([mosaics[:, 0], mosaics[:, 1:].mean(axis=1)], axis=1)
