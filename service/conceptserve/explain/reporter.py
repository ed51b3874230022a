"""Building a batch's results from its scores.

On a GPU this is most of an image's CPU time, so arrays are rounded and converted to lists once for
the whole batch.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice, repeat
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array, sigmoid
from conceptserve.core.errors import ModelError
from conceptserve.core.options import Options
from conceptserve.core.result import ModelInfo
from conceptserve.explain import result_structs as structs
from conceptserve.explain import sentence, summary
from conceptserve.explain.batch_options import NO_CLASS, DecodedRequests
from conceptserve.explain.reasons import ReasonFactory
from conceptserve.explain.result_structs import DECIMALS, ResultStruct, round_logit
from conceptserve.explain.scorer import BatchScores, ClassScores, ConceptScores
from conceptserve.images.geometry import ViewGeometry
from conceptserve.methods.locations import LOCATION_SCALE
from conceptserve.methods.novelty import is_unfamiliar
from conceptserve.methods.tasks import get_task, predict_labels

log = logging.getLogger(__name__)

_SIGNIFICANT_DIGITS = 6
_CLASS_STATISTICS = ("influence", "score", "p_value", "q_value")
_Predictions = list[structs.PredictionStruct]


class _ReportInputs(NamedTuple):
    """One image's scores for its concept report, rounded."""

    is_finite: bool
    class_indices: list[int]
    """The target and the contrast class, which `logits` and `probabilities` follow."""
    logits: list[float]
    probabilities: list[float]
    target_value: float
    """The target's output before rounding, which may be far smaller than any logit."""
    votes: list[structs.VoteStruct]
    tcav: list[structs.TcavStruct]
    concept_count: int
    """How many entries of `concept_indices` are valid. The rest are padding."""
    concept_indices: list[int]
    """Concepts by the size of their contribution. The next seven fields follow this order."""
    is_detected: list[bool]
    is_seen: list[bool]
    contributions: list[float]
    confidences: list[float]
    peaks: list[list[int]]
    """Like `boxes` and `heatmaps`, it ends at the batch's longest requested list."""
    boxes: list[list[int]]
    heatmaps: Array
    other_contribution: float
    """The sum of the contributions of the concepts that are not in `concept_indices`."""


class Reporter:
    """Combines a batch's scores with a bundle's labels and concept names."""

    def __init__(self, bundle: Bundle) -> None:
        self._labels, self._tcav = bundle.manifest.model.labels, bundle.arrays.tcav
        self._task = get_task(bundle.manifest.model)
        self._reason_factory = ReasonFactory(bundle.manifest)
        self._baselines = bundle.arrays.cavs.baseline.tolist()
        self._concepts, self._novelty_reference = bundle.manifest.concepts, bundle.novelty_reference
        self._class_rows = np.full(len(self._labels), -1)
        self._class_rows[self._tcav.classes] = np.arange(len(self._tcav.classes))
        self._is_tested = np.array([concept.tested for concept in self._concepts])
        fields = "id", "name", "category", "suggested_name", "model_labelled"
        self._concept_fields = np.array(
            [[getattr(concept, name) for concept in self._concepts] for name in fields], object
        )

    def build_results(
        self, scores: BatchScores, requests: DecodedRequests, model: ModelInfo
    ) -> list[ResultStruct | ModelError]:
        """Return each image's result, or an error if its logits are not finite.

        If an explanation fails, the result still has its predictions.
        """
        results = self._build_bare_results(scores.classes, requests, model)
        report_inputs: list[_ReportInputs] = []
        if scores.concepts:
            views = [meta.view for meta, _ in requests]
            try:
                report_inputs = self._split_scores(scores.classes, scores.concepts, views)
            except Exception:
                log.exception("The explanation failed")
        for row, inputs in enumerate(report_inputs):
            meta, options = requests[row]
            if options.explain and scores.classes.is_finite[row]:
                try:
                    results[row] = self._add_report(results[row], inputs, meta.view, options)
                except Exception:
                    log.exception("The explanation failed")
        return [
            result if is_finite else ModelError("The model's logits for this image are not finite.")
            for result, is_finite in zip(results, scores.classes.is_finite.tolist(), strict=True)
        ]

    def get_tcav_statistics(self, target: int) -> list[dict[str, float]]:
        """Return each concept's TCAV statistics for class `target`, or {} if it was not tested."""
        if (row := self._class_rows[target]) < 0:
            return [{}] * len(self._concepts)
        statistics = self._get_class_statistics(row).tolist()
        return [
            dict(zip(_CLASS_STATISTICS, values, strict=True)) if is_tested else {}
            for is_tested, values in zip(self._is_tested, statistics, strict=True)
        ]

    def _get_class_statistics(self, index: "np.integer | tuple[Array, Array]") -> Array:
        """Index the (classes, concepts) arrays, and stack `_CLASS_STATISTICS` as a last axis."""
        statistics = [getattr(self._tcav, name)[index] for name in _CLASS_STATISTICS]
        return _round_significant(np.stack(statistics, -1))

    def _build_bare_results(
        self, scores: ClassScores[Array], requests: DecodedRequests, model: ModelInfo
    ) -> list[ResultStruct]:
        """Return each image's result as it is if no concept report is added."""
        fast_model = structs.ModelStruct(**model.model_dump())
        exact_model = replace(fast_model, decoding="exact")
        predictions = self._build_predictions(scores.classes, scores.logits, scores.probabilities)
        novelties = self._build_novelties(scores.novelty)
        predicted_labels = self._select_predicted_labels(scores.label_logits)
        return [
            ResultStruct(
                model=fast_model if meta.fast_path else exact_model,
                image=structs.ImageStruct(*meta.view.image_size, list(meta.view.visible_box)),
                predictions=predictions[row][: options.top_k],
                not_explained="failed" if options.explain else "not_requested",
                novelty=novelties[row],
                task=self._task,
                predicted_labels=predicted_labels[row],
            )
            for row, (meta, options) in enumerate(requests)
        ]

    def _build_predictions(
        self, indices: Array, logits: Array, probabilities: Array
    ) -> list[_Predictions]:
        """Return each image's predictions. The arrays have shape (batch, predictions)."""
        absent = np.full(indices.shape, None)
        if self._task == "regression":
            columns = indices, absent, _round_decimals(logits), _round_significant(logits)
        else:
            columns = indices, _round_significant(probabilities), _round_decimals(logits), absent
        return [
            [
                structs.PredictionStruct(self._labels[index], index, probability, logit, value)
                for index, probability, logit, value in zip(*row, strict=True)
            ]
            for row in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _build_novelties(self, distances: Array) -> Sequence[structs.NoveltyStruct | None]:
        if not self._novelty_reference:
            return [None] * len(distances)
        return [
            None if math.isnan(score) else structs.NoveltyStruct(score, is_unfamiliar(score))
            for score in self._novelty_reference.score_distances(distances).tolist()
        ]

    def _select_predicted_labels(self, label_logits: Array) -> list[_Predictions]:
        """Return each image's predicted labels, in descending order of logit."""
        labels_by_image: list[_Predictions] = [[] for _ in range(len(label_logits))]
        if not label_logits.size:
            return labels_by_image
        rows, indices = np.nonzero(predict_labels(label_logits))
        logits = label_logits[rows, indices]
        probabilities = sigmoid(logits.astype(float)).astype(np.float32)
        (labels,) = self._build_predictions(indices[None], logits[None], probabilities[None])
        for index in np.argsort(-logits, kind="stable"):
            labels_by_image[rows[index]].append(labels[index])
        return labels_by_image

    def _split_scores(
        self, classes: ClassScores[Array], scores: ConceptScores[Array], views: list[ViewGeometry]
    ) -> list[_ReportInputs]:
        """Round a batch's scores, and split them by image."""
        valid = np.s_[:, : scores.described_count.max()]
        contributions = _round_decimals(scores.contributions[valid])
        confidences = _round_decimals(scores.confidences[valid])
        peaks, boxes = _convert_to_pixels(scores.locations[valid] / LOCATION_SCALE, views)
        totals = (contributions + confidences).sum(1) + scores.influences.sum(1)
        columns = zip(
            np.isfinite(totals + scores.remaining_contribution).tolist(),
            classes.pair.tolist(),
            _round_decimals(classes.pair_logits).tolist(),
            _round_significant(classes.pair_probabilities).tolist(),
            classes.pair_logits[:, 0].tolist(),
            self._build_votes(scores),
            self._build_tcav_entries(scores, classes.pair[:, 0]),
            scores.described_count.tolist(),
            scores.order[valid].tolist(),
            scores.is_detected[valid].tolist(),
            summary.is_seen(scores.is_detected[valid], confidences).tolist(),
            contributions.tolist(),
            confidences.tolist(),
            peaks.tolist(),
            boxes.tolist(),
            scores.heatmaps,
            _round_decimals(scores.remaining_contribution).tolist(),
            strict=True,
        )
        return list(map(_ReportInputs._make, columns))

    def _build_entries[T](
        self, entry_type: Callable[..., T], indices: Array | list[int], *columns: Iterable[object]
    ) -> list[T]:
        """Return an entry for each concept in `indices`, or as many as `columns` have values.

        `columns` are the fields of `entry_type` between `suggested_name` and `model_labelled`.
        """
        *names, model_labelled = self._concept_fields.take(indices, axis=1).tolist()
        return list(map(entry_type, *names, *columns, model_labelled))

    def _build_votes(self, scores: ConceptScores[Array]) -> list[list[structs.VoteStruct]]:
        """Return each image's filter report: the concepts that have at least one vote."""
        mask, voter_count = scores.vote_mask > 0, scores.voting_filters.shape[1]
        all_voters = np.broadcast_to(scores.voting_filters[:, None], mask.shape)
        voters = iter(all_voters[mask].tolist())
        reports = []
        for indices, all_counts in zip(scores.voted_concepts, mask.sum(axis=2), strict=True):
            has_votes = all_counts > 0
            voted, counts = indices[has_votes], all_counts[has_votes]
            confidences = (counts / voter_count).tolist()
            filters = [list(islice(voters, count)) for count in counts.tolist()]
            reports.append(self._build_entries(structs.VoteStruct, voted, confidences, filters))
        return reports

    def _build_tcav_entries(
        self, scores: ConceptScores[Array], targets: Array
    ) -> list[list[structs.TcavStruct]]:
        """Return each image's TCAV entries. `targets` has each image's class index."""
        indices = scores.influential_concepts
        influences = _round_decimals(scores.influences).tolist()
        class_rows = np.broadcast_to(self._class_rows[targets, None], indices.shape)
        statistics = np.full((*indices.shape, len(_CLASS_STATISTICS)), None)
        if (tested := (class_rows >= 0) & self._is_tested[indices]).any():
            statistics[tested] = self._get_class_statistics((class_rows[tested], indices[tested]))
        return [
            self._build_entries(structs.TcavStruct, indices[row], influences[row], *columns)
            for row, columns in enumerate(statistics.mT.tolist())
        ]

    def _add_report(
        self, result: ResultStruct, inputs: _ReportInputs, view: ViewGeometry, options: Options
    ) -> ResultStruct:
        """Return a copy of the bare `result` with its concept report."""
        if not inputs.is_finite:
            raise ModelError("The concepts' scores for this image are not finite.")
        indices = inputs.concept_indices[: inputs.concept_count]
        columns = inputs.confidences, inputs.contributions, inputs.peaks, inputs.boxes, repeat(None)
        concepts = self._build_entries(structs.DetectionStruct, indices, *columns)
        target = self._build_target(inputs, len(concepts))
        reasons = self._create_reasons(result, inputs)
        for concept, reason in zip(compress(concepts, inputs.is_detected), reasons, strict=False):
            if reason.appearance:
                concept.description = reason.description
        prefix = summary.UNFAMILIAR_PREFIX if result.novelty and result.novelty.unfamiliar else ""
        result = replace(
            result,
            filter_report=inputs.votes,
            tcav=inputs.tcav,
            target=target,
            concepts=concepts,
            summary=prefix + self._write_summary(result, target, reasons, inputs),
            not_explained=None,
            seen=[self._concepts[index].id for index in compress(indices, inputs.is_seen)],
        )
        if options.concepts != "all":  # The lists have the batch's maximum length.
            result = result.truncate(options.concepts)
        if options.heatmaps:
            for concept, grid in zip(result.concepts, inputs.heatmaps, strict=False):
                values = grid.astype(float).round(4).ravel().tolist()
                box = list(view.window_box)
                concept.heatmap = structs.HeatmapStruct(len(grid), grid.shape[1], values, box)
        return result

    def _build_target(self, inputs: _ReportInputs, listed_count: int) -> structs.TargetStruct:
        """Split the target's logit, given that the first `listed_count` concepts are listed."""
        (index, versus_index), (logit, versus_logit) = inputs.class_indices, inputs.logits
        baseline, versus = self._baselines[index], None
        if versus_index != NO_CLASS:
            versus = structs.VersusStruct(self._labels[versus_index], versus_index, versus_logit)
            logit = round_logit(logit - versus_logit)
            baseline -= self._baselines[versus_index]
        baseline = round_logit(baseline)
        contributions = inputs.contributions[: inputs.concept_count]
        omitted = round_logit(sum(contributions[listed_count:]) + inputs.other_contribution)
        unexplained = round_logit(logit - baseline - sum(contributions[:listed_count]) - omitted)
        label = self._labels[index]
        return structs.TargetStruct(label, index, logit, baseline, omitted, unexplained, versus)

    def _create_reasons(self, result: ResultStruct, inputs: _ReportInputs) -> list[summary.Reason]:
        """Return a reason for each detected concept."""
        indices, target = inputs.concept_indices[: inputs.concept_count], inputs.class_indices[0]
        rows = zip(indices, inputs.contributions, inputs.confidences, strict=False)
        return self._reason_factory.create_reasons(
            list(compress(rows, inputs.is_detected)),
            list(compress(inputs.boxes, inputs.is_detected)),
            (result.image.width, result.image.height),
            target,
            result.predictions[0].index if self._task == "single_label" else target,
        )

    def _write_summary(
        self,
        result: ResultStruct,
        target: structs.TargetStruct,
        reasons: list[summary.Reason],
        inputs: _ReportInputs,
    ) -> str:
        labels = target.label, target.versus.label if target.versus else None
        probability, versus_probability = inputs.probabilities
        terms = target.logit, target.baseline, target.unexplained
        explained = summary.ExplainedPrediction(*labels, probability, versus_probability, *terms)
        if self._task == "single_label":
            return sentence.summarize_class(explained, reasons)
        if self._task == "regression":
            return sentence.summarize_value(explained, reasons, inputs.target_value)
        other_labels = [
            (prediction.label, prediction.probability or 0)
            for prediction in result.predicted_labels
            if prediction.index != target.index
        ]
        is_predicted = len(other_labels) < len(result.predicted_labels)
        return sentence.summarize_labels(explained, reasons, other_labels, is_predicted)


def _convert_to_pixels(locations: Array, views: list[ViewGeometry]) -> tuple[Array, Array]:
    """Return the peaks (batch, concepts, 2) and the boxes (batch, concepts, 4), in pixels.

    `locations` has shape (batch, concepts, 6): each peak and box, as fractions of the view's
    bounds. A peak stays within its box, and a box within its view.
    """
    bounds, visible = (
        np.array(boxes).reshape(-1, 1, 2, 2).transpose(2, 0, 1, 3)
        for boxes in ([view.window_bounds for view in views], [view.visible_box for view in views])
    )
    peaks, starts, ends = (
        bounds[0] + points * (bounds[1] - bounds[0]) for points in np.dsplit(locations, 3)
    )
    peaks = np.floor(peaks).clip(visible[0], visible[1] - 1)
    starts = np.minimum(starts.round().clip(*visible), peaks)
    ends = np.maximum(ends.round().clip(*visible), peaks + 1)
    return peaks.astype(int), np.dstack([starts, ends]).astype(int)


def _round_decimals(values: Array) -> Array:
    """Apply `round_logit` to an array."""
    return np.asarray(values.astype(float).round(DECIMALS) + 0.0)


def _round_significant(values: Array) -> Array:
    values = values.astype(float)
    scale = 10 ** (_SIGNIFICANT_DIGITS - np.ceil(np.log10(np.abs(values).clip(min=1e-60))))
    return np.asarray((values * scale).round() / scale)
