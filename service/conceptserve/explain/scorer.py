"""The arithmetic of a batch's reports, on the device that holds its activations.

It works on the columns of a `ConceptTable`, and combines the members of merged concepts last.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from conceptserve.bundle.merging import ConceptMerger
from conceptserve.bundle.storage import Bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import (
    Batch,
    arange,
    argsort_descending,
    as_batch,
    cast,
    count_selected_columns,
    get_array_namespace,
    move_to_device,
    project,
    scatter,
    take_along_axis,
)
from conceptserve.engines.base import ModelOutputs
from conceptserve.explain.batch_options import (
    ALL_CONCEPTS_COLUMN,
    FRAME_COLUMNS,
    OutputSizes,
    select_target_and_contrast,
)
from conceptserve.explain.reasons import MAX_POSITIONED_CONCEPTS
from conceptserve.explain.summary import is_seen
from conceptserve.methods import contributions, filters, tcav
from conceptserve.methods.annotation.details import find_details
from conceptserve.methods.concept import ConceptKind
from conceptserve.methods.contributions import MIN_CONFIDENCE, Decomposition, decompose_cells
from conceptserve.methods.detection.maps import SqrtGrids
from conceptserve.methods.grids import flatten_grid, upsample_grid
from conceptserve.methods.locations import locate_concepts, normalize_heatmaps
from conceptserve.methods.novelty import NoveltyDetector, NoveltyFeatures
from conceptserve.methods.tasks import compute_probabilities, get_task
from conceptserve.models.spec import ModelSpec

# A word's confidence falls as the vocabulary grows. So its detection threshold is this number
# divided by the vocabulary size, and only the MAX_WORDS most confident words are listed.
_WORD_THRESHOLD_SCALE = 10
MAX_WORDS = 14
# A word's fit to a cell is scaled by this power of its confidence. Otherwise a low-confidence
# "tiger" would absorb a zebra's cells from a high-confidence "stripes".
CONFIDENCE_PENALTY_EXPONENT = 0.06
# A whole object's fit is reduced by this times the confidence of its likeliest part or surface,
# which splits its contribution among those that fit each cell.
WHOLE_PENALTY = 0.15
# A discovered concept is listed if it has this fraction of the sum of the image's coefficients.
_MIN_COEFFICIENT_FRACTION = 0.03
_CANDIDATE_COUNT = 96


def choose_candidate_count(concept_count: int) -> int | None:
    """Return a new bundle's `candidates`, or None if screening would cost more than it saves."""
    return _CANDIDATE_COUNT if concept_count > 2 * _CANDIDATE_COUNT else None


class ClassScores[T](NamedTuple):
    """The model's predictions. Each field has one row per image, as in `ConceptScores`."""

    is_finite: T
    classes: T
    """The top classes or the first regression outputs, for `logits` and `probabilities`."""
    logits: T
    probabilities: T
    pair: T
    """The target and the contrast class, for `pair_logits` and `pair_probabilities`."""
    pair_logits: T
    pair_probabilities: T
    novelty: T
    """The distance from the novelty reference. `Reporter` converts it to a score, or None."""
    label_logits: T
    """Every logit of a multi-label model, by index. It has no columns for other models."""


class ConceptScores[T](NamedTuple):
    """The three reports: filter votes, TCAV and detected concepts."""

    voting_filters: T
    voted_concepts: T
    vote_mask: T
    """Shape (batch, voted concepts, voting filters): which filter voted for which concept."""
    influential_concepts: T
    influences: T
    described_count: T
    """How many entries of `order` are valid. The rest are padding."""
    order: T
    """Concepts by the size of their contribution. The next five fields follow it."""
    is_detected: T
    contributions: T
    confidences: T
    locations: T
    heatmaps: T
    """It has no concepts unless heat maps were requested."""
    remaining_contribution: T
    """The sum of the other concepts' contributions."""


class BatchScores(NamedTuple):
    classes: ClassScores[Batch]
    concepts: ConceptScores[Batch] | None
    """None if no explanation was requested, or if it failed."""


class Detections(NamedTuple):
    """A batch's scores for every table column, which do not depend on the target class."""

    grids: SqrtGrids
    confidence: Batch
    is_detected: Batch
    """Shape (batch, columns), like `confidence`. True for the columns that are reported."""
    projections: Batch
    """Shape (batch, cells, columns): each cell's offset from the reference, along each CAV."""
    decomposition: Decomposition
    coefficient_sums: Batch
    """The sum of each column's coefficients."""

    def select_image(self, row: int) -> "Detections":
        """Return a batch that has only the image at `row`."""
        rows = slice(row, row + 1)
        grids = SqrtGrids(*(grid[rows] for grid in self.grids))
        decomposition = Decomposition(*(array[rows] for array in self.decomposition))
        arrays = self.confidence[rows], self.is_detected[rows], self.projections[rows]
        return Detections(grids, *arrays, decomposition, self.coefficient_sums[rows])


class ConceptScorer:
    """Detects a bundle's concepts, locates them and attributes logits to them."""

    def __init__(
        self,
        spec: ModelSpec,
        table: ConceptTable,
        candidate_count: int | None,
        like: Batch,
        novelty_reference: NoveltyDetector | None = None,
    ) -> None:
        """Move the arrays of `table`, whose visible concepts come first, to the device of `like`.

        Maps are computed only for the `candidate_count` concepts with the highest presence scores,
        or for all if it is None. Without a `novelty_reference`, every novelty distance is zero.
        """
        concepts, arrays, members = table.concepts, table.arrays, table.member_columns
        reported = np.isin(np.arange(len(concepts)), np.concatenate(members))
        detectable = reported & [concept.detectable for concept in concepts]
        heat_types = np.array([concept.heat for concept in concepts])
        discovered = detectable & [concept.is_discovered for concept in concepts]
        words = np.array([concept.kind is ConceptKind.WORD for concept in concepts])
        categories, names = np.array([concept.key for concept in concepts]).T
        cosines = arrays.cavs.vectors @ arrays.cavs.vectors.T
        can_suppress = (categories[:, None] == categories) | (names[:, None] == names)
        is_taught = np.array([concept.taught for concept in concepts])
        # Any concept can suppress a word, but a word never suppresses a human-labelled concept.
        can_suppress = (can_suppress & ~(words | is_taught)[:, None]) | words
        has_detail = find_details(concepts)
        can_suppress &= ~(discovered | is_taught) & ~has_detail & ~has_detail.T
        for columns in members:  # Members are summed, so none suppresses another.
            can_suppress[np.ix_(columns, columns)] = False
        word_threshold = min(MIN_CONFIDENCE, _WORD_THRESHOLD_SCALE / max(int(words.sum()), 1))
        thresholds = np.where(words, word_threshold, MIN_CONFIDENCE)
        filter_lists = table.merge_arrays().filters

        self._spec, self._voter_count = spec, int(filter_lists.voters)
        is_screened = candidate_count and candidate_count < len(concepts)
        self._candidate_count = candidate_count if is_screened else None
        # A summary gives such a concept's position, however few concepts the request lists.
        has_descriptions = any(concept.unnamed or concept.rejected_classes for concept in concepts)
        self._min_located_count = MAX_POSITIONED_CONCEPTS if has_descriptions else 0
        self._heat_types = set(heat_types.tolist())
        self._has_words, self._has_discovered = bool(words.any()), bool(discovered.any())
        to_device = partial(move_to_device, like=like)
        detectors = replace(arrays.detectors, presence=np.asfortranarray(arrays.detectors.presence))
        self._detectors, self._cavs = to_device(detectors), to_device(arrays.cavs)
        self._novelty_reference = novelty_reference and to_device(novelty_reference)
        self._map_weights = to_device(np.ascontiguousarray(arrays.detectors.maps.weights.T))
        self._filter_links, self._cav_cosines = to_device(filter_lists.links), to_device(cosines)
        is_duplicate = cosines > contributions.DUPLICATE_DIRECTION_COSINE
        self._suppression_mask = to_device(can_suppress & is_duplicate)
        self._thresholds = to_device(np.where(detectable, thresholds, 2).astype(np.float32))
        self._is_detectable, self._is_word = to_device(detectable), to_device(words)
        self._has_detail = to_device(has_detail) if has_detail.any() else None
        self._is_discovered = to_device(discovered)
        self._has_coefficient_map = to_device(heat_types == "coefficient")
        self._has_local_map = to_device(heat_types == "local")
        self._merger, self._visible_count = ConceptMerger(members, like), len(members)
        self._is_listable = self.merge_max(self._is_detectable[None])

    @classmethod
    def from_bundle(cls, bundle: Bundle, like: Batch) -> Self:
        spec, candidate_count = bundle.manifest.model, bundle.manifest.candidates
        return cls(spec, bundle.table, candidate_count, like, bundle.novelty_reference)

    def __call__(
        self,
        outputs: ModelOutputs,
        batch_options: Batch,
        sizes: OutputSizes,
        detections: Detections | None = None,
    ) -> BatchScores:
        """Score a batch. Pass `detections` if `detect` was already called on `outputs`."""
        xp, logits = get_array_namespace(batch_options), outputs.logits
        probabilities, task = compute_probabilities(self._spec, logits), get_task(self._spec)
        if task == "regression":
            ranking = xp.broadcast_to(arange(logits.shape[1], logits), logits.shape)
        else:
            ranking = argsort_descending(logits)
        top_classes = ranking[:, : sizes.top_k]
        pair = xp.stack(select_target_and_contrast(batch_options, logits), axis=1)
        novelty = xp.zeros_like(probabilities[:, 0])
        if self._novelty_reference:
            features = NoveltyFeatures.from_features(outputs.features, probabilities)
            novelty = self._novelty_reference.compute_distances(features)
        classes = ClassScores(
            is_finite=as_batch(xp.isfinite(logits).all(axis=1)),
            classes=top_classes,
            logits=take_along_axis(logits, top_classes),
            probabilities=take_along_axis(probabilities, top_classes),
            pair=pair,
            pair_logits=take_along_axis(logits, pair),
            pair_probabilities=take_along_axis(probabilities, pair),
            novelty=novelty,
            label_logits=logits if task == "multi_label" else logits[:, :0],
        )
        if not sizes.explain:
            return BatchScores(classes, None)
        detections = detections or self.detect(outputs.features, outputs.early_features)
        return BatchScores(classes, self._score_concepts(outputs, detections, batch_options, sizes))

    def detect(self, features: Batch, early_features: Batch) -> Detections:
        """Detect concepts in (batch, height, width, channels) features, and decompose each cell."""
        xp, detectors = get_array_namespace(features), self._detectors
        grids = SqrtGrids.from_features(features, early_features)
        presence = detectors.score_presence(features, early_features)
        if self._candidate_count:
            slope, bias = detectors.screening.T
            confidence = presence.compute_confidence(slope * presence.scores + bias)
            ranking = argsort_descending(confidence * self._is_detectable)
            columns = ranking[:, : self._candidate_count]
            maps = self._compute_detector_maps(grids, columns)
        else:
            confidence = xp.zeros_like(presence.scores)
            columns = xp.broadcast_to(arange(confidence.shape[1], confidence), confidence.shape)
            maps = grids.compute_maps(detectors.maps.weights, detectors.maps.bias)
        slope, peak_slope, bias = xp.moveaxis(detectors.calibration[columns], 2, 0)
        scores, peaks = take_along_axis(presence.scores, columns), xp.amax(maps, axis=(1, 2))
        refined = presence.compute_confidence(slope * scores + peak_slope * peaks + bias)
        confidence = scatter(refined, columns, confidence)

        thresholded = refined * (refined >= self._thresholds[columns])
        is_similar = self._suppression_mask
        selected = contributions.suppress_duplicate_concepts(thresholded, maps, columns, is_similar)
        if self._has_words:
            words = selected & self._is_word[columns]
            ranks = argsort_descending(-argsort_descending(refined * words))
            selected = selected & ~(words & ((ranks >= MAX_WORDS) | presence.is_blank))
        is_detected = scatter(selected, columns, xp.zeros_like(confidence, dtype=xp.bool))

        # Discovered concepts partition their classes, so an image between two of them is decomposed
        # into both, even if neither detector is confident.
        priority = xp.where(is_detected, 2, confidence * self._is_discovered)
        projections = project(flatten_grid(features) - self._cavs.reference, self._cavs.vectors.T)
        penalties = None
        if self._has_words:
            penalties = (1 - confidence**CONFIDENCE_PENALTY_EXPONENT) * self._is_word
            if self._has_detail is not None:
                strongest = _find_strongest_details(self._has_detail, columns, refined * selected)
                whole_penalties = WHOLE_PENALTY * strongest
                penalties = penalties + scatter(whole_penalties, columns, xp.zeros_like(penalties))
        decomposition = decompose_cells(projections, self._cav_cosines, priority, penalties)
        basis, coefficients = decomposition
        sums = scatter(coefficients.sum(axis=1), basis, xp.zeros_like(confidence))
        if "coefficient" in self._heat_types:
            large = sums > _MIN_COEFFICIENT_FRACTION * sums.sum(axis=1, keepdims=True)
            is_detected = is_detected | (self._has_coefficient_map & large & ~presence.is_blank)
        return Detections(grids, confidence, is_detected, projections, decomposition, sums)

    def attribute(self, detections: Detections, gradients: Batch) -> tuple[Batch, Batch]:
        """Return the (batch, visible concepts) influences and contributions along `gradients`."""
        sensitivity = project(flatten_grid(gradients), self._cavs.vectors.T)
        influence = tcav.compute_influence(detections.projections, sensitivity)
        by_column = detections.decomposition.compute_contributions(sensitivity)
        return self._merger.take_strongest(influence, influence), self._merger.take_sum(by_column)

    def merge_max(self, values: Batch) -> Batch:
        """Reduce (batch, columns) to (batch, visible concepts) by the maximum over the members."""
        return self._merger.take_max(values)

    def find_seen(self, detections: Detections) -> Batch:
        """Return a (batch, visible concepts) mask of the concepts that `Result.seen` lists."""
        confidence = self.merge_max(detections.confidence)
        return is_seen(self.merge_max(detections.is_detected), confidence)

    def compute_heatmaps(
        self, detections: Detections, concepts: Batch, use_detector_maps: bool = False
    ) -> Batch:
        """Return heat maps of shape (batch, count, rows, columns), each scaled to a peak of 1.

        `concepts` has shape (batch, count), and indexes the visible concepts. `use_detector_maps`
        selects the detectors' maps, which have a higher resolution, for discovered concepts too.
        """
        xp = get_array_namespace(concepts)
        members = self._merger.get_member_columns(concepts)
        columns = members.reshape(len(concepts), -1)
        heatmaps = self._compute_column_heatmaps(detections, columns, use_detector_maps)
        if members.shape[2] == 1:
            return heatmaps
        weights = detections.coefficient_sums + 1e-6 * detections.confidence
        heatmaps = heatmaps * take_along_axis(weights, columns)[..., None, None]
        merged = xp.amax(heatmaps.reshape(*members.shape, *heatmaps.shape[2:]), 2)
        return as_batch(merged / xp.amax(merged, axis=(2, 3), keepdims=True).clip(min=1e-30))

    def compute_maps(
        self, detections: Detections, columns: Batch, use_detector_maps: bool = False
    ) -> Batch:
        """Return unscaled maps like `compute_heatmaps`, but for `columns` of the table."""
        xp, split = get_array_namespace(columns), self._spec.split
        maps = self._compute_detector_maps(detections.grids, columns)
        if "local" in self._heat_types:
            # An object's typical context raises its whole map, which would blur its location.
            mean = maps.mean(axis=(1, 2), keepdims=True).clip(min=0)
            maps = maps - mean * self._has_local_map[columns][:, None, None]
        if not use_detector_maps and self._has_discovered:
            # A concept is located where its projection exceeds the image's mean.
            coarse = take_along_axis(detections.projections.mT, columns).mT.clip(min=0)
            coarse = coarse - coarse.mean(axis=1, keepdims=True)
            if "coefficient" in self._heat_types:
                basis, coefficients = detections.decomposition
                weights = coefficients @ cast(basis[:, :, None] == columns[:, None], "float32")
                used = self._has_coefficient_map[columns] & (weights.sum(axis=1) > 0)
                coarse = xp.where(used[:, None], weights, coarse)
            grid = coarse.reshape(len(columns), *split.layer.grid, columns.shape[1])
            discovered = self._is_discovered[columns][:, None, None]
            maps = xp.where(discovered, upsample_grid(grid, split.map_grid), maps)
        return xp.moveaxis(maps, 3, 1)

    def _compute_column_heatmaps(
        self, detections: Detections, columns: Batch, use_detector_maps: bool
    ) -> Batch:
        maps = self.compute_maps(detections, columns, use_detector_maps)
        if not use_detector_maps and "coefficient" in self._heat_types:
            # A receptive field covers most of the image, so a strong concept has a coefficient in
            # every cell.
            mean = maps.mean(axis=(2, 3), keepdims=True)
            maps = maps - mean * self._has_coefficient_map[columns][..., None, None]
        return normalize_heatmaps(maps)

    def _compute_detector_maps(self, grids: SqrtGrids, columns: Batch) -> Batch:
        return grids.compute_maps(self._map_weights[columns].mT, self._detectors.maps.bias[columns])

    def _score_concepts(
        self, outputs: ModelOutputs, detections: Detections, options: Batch, sizes: OutputSizes
    ) -> ConceptScores[Batch]:
        xp = get_array_namespace(options)
        is_detected = self.merge_max(detections.is_detected)
        confidence = self.merge_max(detections.confidence)
        assert outputs.gradients is not None
        influence, contribution = self.attribute(detections, outputs.gradients)
        described = is_detected | (self._is_listable & (options[:, ALL_CONCEPTS_COLUMN, None] > 0))
        max_count = self._visible_count if sizes.all_concepts else contributions.MAX_BASIS
        keys = xp.where(described, abs(contribution), -1)
        count = count_selected_columns(described, max_count)
        order = argsort_descending(keys, confidence)[:, :count]
        located_count = max(sizes.concept_count, self._min_located_count)
        heatmaps = self.compute_heatmaps(detections, order[:, :located_count])
        influential = argsort_descending(influence)[:, : sizes.concept_count]
        voters, voted, vote_mask = filters.count_filter_votes(
            outputs.features, self._filter_links, self._voter_count, sizes.concept_count
        )
        return ConceptScores(
            voting_filters=voters,
            voted_concepts=voted,
            vote_mask=vote_mask,
            influential_concepts=influential,
            influences=take_along_axis(influence, influential),
            described_count=described.sum(axis=1),
            order=order,
            is_detected=take_along_axis(is_detected, order),
            contributions=take_along_axis(contribution, order),
            confidences=take_along_axis(confidence, order),
            locations=locate_concepts(heatmaps, options[:, FRAME_COLUMNS]),
            heatmaps=heatmaps if sizes.heatmaps else heatmaps[:, :0],
            remaining_contribution=(contribution * ~described).sum(axis=1),
        )


def _find_strongest_details(has_detail: Batch, columns: Batch, confidence: Batch) -> Batch:
    """Return, for each of `columns`, the largest `confidence` among its parts and surfaces."""
    slots = contributions.select_positive(confidence, contributions.MAX_DETECTED, min_count=1)
    is_detail = has_detail[columns[:, None], take_along_axis(columns, slots)[:, :, None]]
    values = is_detail * take_along_axis(confidence, slots)[:, :, None]
    return get_array_namespace(values).amax(values, axis=1)
