"""Fitting a model's last layer on `Observations`: one problem, or one for each of its labels."""

from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.baking.repair.last_layer import LastLayer
from conceptserve.baking.repair.observations import CueObservation, Observations
from conceptserve.baking.repair.proof import LogitChanges
from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError
from conceptserve.methods.repair import FOLD_COUNT, LayerUpdate, RepairProblem, fit_repair
from conceptserve.models.spec import ModelSpec

MIN_CLASS_IMAGES = FOLD_COUNT
"""A class with fewer images keeps its weights."""


class LayerFit(NamedTuple):
    update: LayerUpdate
    """With one row for each label, so two for a model with a single logit."""
    held_out: LogitChanges
    strength: float


def compute_changes(update: LayerUpdate, observed: Observations) -> LogitChanges:
    """Return what `update`, with one row for each label, adds to the logits of `observed`."""
    pairs = [update.compute_change(cue.pair_outputs.layer_inputs) for cue in observed.cues]
    return LogitChanges(update.compute_change(observed.outputs.layer_inputs), pairs)


def to_layer_update(update: LayerUpdate, spec: ModelSpec) -> LayerUpdate:
    """Map an update with one row for each label to the layer's own outputs."""
    return LayerUpdate(update.weights[1:], update.bias[1:]) if spec.split.mirrored else update


def list_fitted_classes(sample: AuditSample) -> Array:
    """Return the classes of `sample` that have enough images."""
    classes, counts = np.unique(sample.labels, return_counts=True)
    return np.asarray(classes[counts >= MIN_CLASS_IMAGES])


def fit_layer(
    observed: Observations,
    layer: LastLayer,
    spec: ModelSpec,
    is_training_data: bool,
    max_accuracy_drop: float,
) -> LayerFit:
    """Fit an update that makes each sample of `observed` ignore its cues."""
    matrix = np.vstack([-layer.matrix, layer.matrix]) if spec.split.mirrored else layer.matrix
    update = LayerUpdate(np.zeros_like(matrix), np.zeros(len(matrix)))
    fits = []
    for sample in observed.samples:
        cue_indices = [index for index, cue in enumerate(observed.cues) if cue.sample is sample]
        if not cue_indices or len(classes := list_fitted_classes(sample)) < 2:
            continue
        rows = _ProblemRows(observed, sample, cue_indices, classes)
        problem = rows.create_problem(matrix, layer.bias_key is not None, is_training_data)
        fit = fit_repair(problem, max_accuracy_drop)
        for total, part in zip(vars(update).values(), vars(fit.update).values(), strict=True):
            total[rows.columns] = rows.to_model_columns(part.T).T
        fits.append((rows, fit))
    if not fits:
        raise DataError(f"A repair needs two classes with at least {MIN_CLASS_IMAGES} images each.")
    # The rows that no problem contains were not used, so the final update applies to them.
    changes = compute_changes(update, observed)
    for rows, fit in fits:
        rows.scatter_changes(rows.to_model_columns(fit.held_out_change), changes)
    return LayerFit(update, changes, min(fit.strength for _, fit in fits))


class _ProblemRows:
    """Maps the images and pairs of some classes of one sample to the rows of a `RepairProblem`."""

    def __init__(
        self, observed: Observations, sample: AuditSample, cue_indices: list[int], classes: Array
    ) -> None:
        self._outputs, self._sample, self._classes = observed.outputs, sample, classes
        self._images = np.flatnonzero(np.isin(sample.labels, classes))
        self._cues: dict[int, CueObservation] = {i: observed.cues[i] for i in cue_indices}
        self._pairs = {
            index: np.flatnonzero(np.isin(cue.pair_images, self._images))
            for index, cue in self._cues.items()
        }
        self.columns = classes if sample.binary_label is None else classes[:1]
        """The model's labels that the problem changes."""

    def create_problem(
        self, matrix: Array, has_bias: bool, is_training_data: bool
    ) -> RepairProblem:
        """Build the problem, given the layer's (labels, inputs) `matrix`."""
        certainty = np.column_stack([cue.certainty for cue in self._cues.values()])
        inputs, logits = (
            [self._outputs.layer_inputs[self._images]],
            [self._outputs.logits[self._images]],
        )
        cues, pair_images = [certainty[self._images]], []
        for column, (index, cue) in enumerate(self._cues.items()):
            pairs = self._pairs[index]
            pair_images.append(cue.pair_images[pairs])
            inputs += list(cue.pair_outputs.layer_inputs[pairs])
            logits += list(cue.pair_outputs.logits[pairs])
            cues.append(certainty[pair_images[-1].repeat(2)])
            cues[-1][:, column] = np.tile([1, 0], len(pairs))
        sources = np.concatenate(pair_images)
        labels = self._sample.labels[np.concatenate([self._images, sources.repeat(2)])]
        return RepairProblem(
            inputs=np.concatenate(inputs),
            logits=self._to_problem_columns(np.concatenate(logits)),
            labels=np.searchsorted(self._classes, labels),
            cues=np.concatenate(cues),
            pair_images=np.searchsorted(self._images, sources),
            weights=self._to_problem_columns(matrix.T).T,
            has_bias=has_bias,
            is_training_data=is_training_data,
        )

    def to_model_columns(self, values: Array) -> Array:
        """Map the last axis of `values` from the problem's classes to `columns`."""
        return values if self._sample.binary_label is None else values[..., :1] - values[..., 1:]

    def scatter_changes(self, values: Array, changes: LogitChanges) -> None:
        """Write the (rows, columns) `values` into `changes`."""
        start = len(self._images)
        changes.images[np.ix_(self._images, self.columns)] = values[:start]
        for index, pairs in self._pairs.items():
            block = values[start : (start := start + 2 * len(pairs))]
            selection = np.ix_(pairs, [0, 1], self.columns)
            changes.pairs[index][selection] = block.reshape(-1, 2, len(self.columns))

    def _to_problem_columns(self, values: Array) -> Array:
        """Select `columns`. A binary label's logit z becomes z / 2, and -z / 2 for its absence."""
        selected = values[:, self.columns]
        return selected if self._sample.binary_label is None else selected * [0.5, -0.5]
