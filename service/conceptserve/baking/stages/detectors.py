"""The stage that fits the detectors, and evaluates them by cross-validation."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.background import Background
from conceptserve.baking.stages.labeling import ConceptStats, TrainingSample
from conceptserve.bundle.recipe import DetectorSettings
from conceptserve.core.arrays import Array
from conceptserve.methods.detection import training
from conceptserve.methods.detection.detectors import Detectors, Embedding, pool_activations
from conceptserve.methods.detection.maps import MapReadout
from conceptserve.methods.detection.training import CalibrationTrial, DetectorQuality, KernelRidge

_DUPLICATE_COSINE = 0.999
_MAX_FALSE_POSITIVE_RATE = 0.1
"""The maximum fraction of a bundle's landmarks in which a taught concept is detected."""


type _ConceptGroups = Iterator[tuple[list[int], Array]]


@dataclass(frozen=True)
class _TrainingArrays:
    """One row per sample. `peaks`, `is_present` and `targets` have one column per concept."""

    embeddings: Array
    peaks: Array
    """The maxima of the maps that were fitted without the sample's fold."""
    is_present: Array
    targets: Array
    folds: Array
    is_mosaic: Array


def fit_detectors(
    runner: ShardRunner,
    stats: ConceptStats,
    indices: Array,
    samples: list[TrainingSample],
    background: Background,
    settings: DetectorSettings,
) -> tuple[Detectors, list[DetectorQuality]]:
    """Fit and evaluate one detector for each concept of `stats` that is in `indices`."""
    embedding, covariance = background.embedding, background.covariance
    *fold_readouts, maps = stats.contrasts.solve(indices, covariance, settings.map_penalty)
    read = partial(_read_shard, fold_readouts, embedding)
    columns = zip(*runner.map("Trying the detectors", read, samples), strict=True)
    embeddings, peaks, folds = map(np.concatenate, columns)
    is_mosaic = np.array([sample.background_image is not None for sample in samples])
    is_present, targets = _get_labels(stats, indices, samples)
    data = _TrainingArrays(embeddings, peaks, is_present, targets, folds, is_mosaic)
    ridge = KernelRidge(embedding, settings.presence_penalty)
    if background.is_from_bundle:
        presence, calibration, trials = _fit_on_landmarks(ridge, data, embedding, settings.folds)
        screening = calibration[:, ::2]
    else:
        presence, trials = _fit_presence(runner, ridge, data, _group_by_scope(samples, indices))
        is_whole_image = stats.contrasts.is_whole_image(indices)
        calibration, screening = (_calibrate(trials, is_whole_image, count) for count in (2, 1))
        # Without negatives there is nothing to fit, so use the log-odds of Platt's positive target.
        all_positive = data.is_present.all(axis=0)
        calibration[all_positive, -1] = screening[all_positive, -1] = np.log(len(samples) + 1)
    qualities = [DetectorQuality()] * len(indices)
    for column, trial in trials.items():
        # Clip negative slopes, which would inflate the AUC of a detector that is pure noise.
        scores = trial.scores @ np.maximum(calibration[column, :-1], 0)
        qualities[column] = training.evaluate_detector(scores, trial.present, settings.min_auc)
        if background.is_from_bundle:
            recall = float(np.mean(scores[trial.present] + calibration[column, -1] >= 0))
            qualities[column] = replace(qualities[column], recall=recall)
    detectors = Detectors(maps, embedding, presence, calibration, screening, background.blank_gate)
    return detectors, qualities


def _get_labels(
    stats: ConceptStats, indices: Array, samples: list[TrainingSample]
) -> tuple[Array, Array]:
    """Return the `is_present` and `targets` of `_TrainingArrays`."""
    shape = len(samples), len(indices)
    is_present, targets = np.zeros(shape, bool), np.zeros(shape, np.float32)
    for row, sample in enumerate(samples):
        labels = stats.labels[sample.image.sample_hash]
        is_present[row] = np.isin(indices, labels.present)
        scores = np.zeros(len(stats.moments.counts))
        scores[labels.scored] = labels.targets
        targets[row] = scores[indices]
    return is_present, targets


def _read_shard(
    readouts: list[MapReadout],
    embedding: Embedding,
    context: WorkerContext,
    shard: list[TrainingSample],
) -> tuple[Array, Array, Array]:
    """Return the `embeddings`, `peaks` and `folds` of `shard`, given one readout per fold."""
    folds = [sample.image.get_fold(len(readouts)) for sample in shard]
    peaks, descriptors = [], []
    for sample, fold in zip(shard, folds, strict=True):
        grids = sample.read_features(context)
        peaks.append(readouts[fold](*grids).max(axis=(0, 1)))
        descriptors.append(pool_activations(*grids))
    return embedding.embed(np.array(descriptors)), np.array(peaks), np.array(folds)


def _group_by_scope(samples: list[TrainingSample], indices: Array) -> _ConceptGroups:
    """Yield (columns, rows) for concepts with the same labeled samples, which share one solve."""
    rows_by_scopes = defaultdict(list)
    for row, sample in enumerate(samples):
        rows_by_scopes[sample.scopes].append(row)
    columns_by_groups = defaultdict(list)
    for column, concept in enumerate(indices.tolist()):
        matching = (group for group in rows_by_scopes if any(concept in scope for scope in group))
        columns_by_groups[tuple(matching)].append(column)
    for groups, columns in columns_by_groups.items():
        yield columns, np.sort([row for group in groups for row in rows_by_scopes[group]])


def _fit_presence(
    runner: ShardRunner, ridge: KernelRidge, data: _TrainingArrays, groups: _ConceptGroups
) -> tuple[Array, dict[int, CalibrationTrial]]:
    advance = runner.progress.stage("Fitting the detectors", data.is_present.shape[1])
    presence, trials = np.zeros((ridge.landmark_count, data.is_present.shape[1]), np.float32), {}
    for columns, rows in groups:
        targets = data.targets[np.ix_(rows, np.array(columns))]
        presence[:, columns], held_out = ridge.fit(data.embeddings[rows], targets, data.folds[rows])
        for i, column in enumerate(columns):
            if (is_present := data.is_present[rows, column]).any() and not is_present.all():
                scores = np.column_stack([held_out[:, i], data.peaks[rows, column]])
                trials[column] = CalibrationTrial(scores, is_present)
        advance(len(columns))
    return presence, trials


def _calibrate(trials: dict[int, CalibrationTrial], is_whole_image: Array, count: int) -> Array:
    """Calibrate on the first `count` scores. Concepts of the same extent share their slopes."""
    calibration = np.zeros((len(is_whole_image), count + 1), np.float32)
    for extent in (False, True):
        if columns := [column for column in sorted(trials) if is_whole_image[column] == extent]:
            selected = (trials[column] for column in columns)
            subset = [CalibrationTrial(t.scores[:, :count], t.present) for t in selected]
            calibration[columns] = training.calibrate_trials(subset)
    return calibration


def _fit_on_landmarks(
    ridge: KernelRidge, data: _TrainingArrays, embedding: Embedding, fold_count: int
) -> tuple[Array, Array, dict[int, CalibrationTrial]]:
    """Fit and calibrate the detector of one concept without the images of the original bake.

    The bundle's landmarks serve as additional negatives. The bundle stores no heatmaps of
    reference images, so the heatmap maximum has zero weight in the calibration.
    """
    similarities = embedding.landmarks @ data.embeddings[~data.is_mosaic].T
    negatives = embedding.landmarks[similarities.max(axis=1) < _DUPLICATE_COSINE]
    embeddings = np.vstack([data.embeddings, negatives])
    targets = np.pad(data.targets, [(0, len(negatives)), (0, 0)])
    folds = np.concatenate([data.folds, np.arange(len(negatives)) % fold_count])
    is_sample = np.arange(len(embeddings)) < len(data.folds)
    is_mosaic = np.pad(data.is_mosaic, (0, len(negatives)))
    # In a single fit, mosaics against other concepts would make reference images positives.
    subsets = is_sample & ~is_mosaic, is_sample, ~is_mosaic
    solutions = zip(*(ridge.fit(embeddings, targets, folds, rows) for rows in subsets), strict=True)
    presence, held_out = (np.average(arrays, 0, (2, 1, 1)) for arrays in solutions)
    trial = CalibrationTrial(held_out[is_sample], data.is_present[:, 0])
    slope, bias = training.calibrate_trials([trial])[0]
    slope = max(slope, 1e-3)  # Weak mosaics must not invert the scores.
    if len(negatives):
        bias = min(bias, -slope * np.quantile(held_out[~is_sample], 1 - _MAX_FALSE_POSITIVE_RATE))
    scores = np.pad(held_out[subsets[0]], [(0, 0), (0, 1)])
    trial = CalibrationTrial(scores, data.is_present[~data.is_mosaic, 0])
    return presence.astype(np.float32), np.array([[slope, 0, bias]], np.float32), {0: trial}
