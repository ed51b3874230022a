"""The stage that fits the detectors of taught concepts, with the class images as unlabeled data."""

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.background import Background
from conceptserve.baking.stages.images import BakeImage, deduplicate_images
from conceptserve.baking.stages.labeling import (
    ConceptSource,
    ConceptStats,
    TrainingSample,
    measure_regions,
)
from conceptserve.bundle.recipe import Recipe
from conceptserve.core.arrays import Array
from conceptserve.methods.detection.detectors import Detectors, Embedding, pool_activations
from conceptserve.methods.detection.maps import CellCovariance, MapReadout, solve_ridge
from conceptserve.methods.detection.self_training import (
    PartialLabels,
    SelfTrainedDetector,
    fit_self_trained_detector,
)
from conceptserve.methods.detection.training import DetectorQuality, KernelRidge

MIN_CLASS_IMAGES = 30
"""With fewer class images, a taught concept is contrasted with the reference images instead."""
_MAX_CLASS_IMAGES, _MAX_REFERENCE_IMAGES = 2000, 512
_MAX_FOLDS = 12
_DUPLICATE_COSINE = 0.95
# Fractions of the recipe's penalties, which suit the noisier labels of data sets.
_PRESENCE_PENALTY_FACTOR, _MAP_PENALTY_FACTOR = 0.6, 0.2
_ALWAYS_CANDIDATE = 0, 10
"""The screening slope and bias. A small concept has only a map peak, which screening ignores."""


@dataclass(frozen=True)
class TaughtDetectorFitter:
    runner: ShardRunner
    background: Background
    classes: dict[int, list[BakeImage]]
    recipe: Recipe

    def fit(
        self,
        source: ConceptSource,
        stats: ConceptStats,
        indices: Array,
        samples: list[TrainingSample],
    ) -> tuple[Detectors, list[DetectorQuality]]:
        """Fit and evaluate one detector for each concept of `source` that is in `indices`."""
        background, class_images = self.background, deduplicate_images(*self.classes.values())
        covariance = background.covariance
        penalty = _PRESENCE_PENALTY_FACTOR * self.recipe.detectors.presence_penalty
        ridge, map_weights, fits = KernelRidge(background.embedding, penalty), [], []
        for index in indices.tolist():
            key = source.concepts[index].key
            examples = [s for s in samples if any(key in e.scope for e in s.image.examples)]
            positives = [
                image for image in stats.images if index in stats.labels[image.sample_hash].present
            ]
            readout = self._fit_maps(source, index, positives, covariance)
            map_weights.append(readout.weights[:, -1])
            fits.append(self._fit_presence(ridge, readout, positives, examples, class_images))
        presence, calibration, qualities = zip(*fits, strict=True)
        screening = [_ALWAYS_CANDIDATE if quality.detectable else (0, -10) for quality in qualities]
        detectors = Detectors(
            _create_readout(np.array(map_weights).T, covariance),
            background.embedding,
            np.column_stack(presence),
            np.array(calibration),
            np.array(screening, np.float32),
            background.blank_gate,
        )
        return detectors, list(qualities)

    def _fit_maps(
        self, source: ConceptSource, index: int, images: list[BakeImage], covariance: CellCovariance
    ) -> MapReadout:
        """Return a map without each fold of the positive `images`, and then one from all of them.

        Regions are contrasted with the mean cell: the rest of an example may show the concept too.
        """
        pool = partial(_pool_concept_region, source, index)
        offsets = np.array(list(self.runner.map_items("Pooling the examples", pool, images)))
        offsets -= covariance.mean
        folds = _assign_folds(len(images))
        contrasts = [offsets[folds != fold].mean(axis=0) for fold in range(folds.max() + 2)]
        penalty = _MAP_PENALTY_FACTOR * self.recipe.detectors.map_penalty
        weights = solve_ridge(covariance.within, np.array(contrasts).T, penalty)
        return _create_readout(weights, covariance)

    def _fit_presence(
        self,
        ridge: KernelRidge,
        readout: MapReadout,
        positives: list[BakeImage],
        examples: list[TrainingSample],
        class_images: list[BakeImage],
    ) -> SelfTrainedDetector:
        """Self-train on `examples`, whose images are negatives unless they are in `positives`."""
        class_indices = {
            image.sample_hash: index
            for index, images in enumerate(self.classes.values())
            for image in images
        }
        # Without --reference, the reference images are class images, and so are not negatives.
        reference = self.background.reference_images if self.recipe.reference else []
        groups = examples, class_images[:_MAX_CLASS_IMAGES], reference[:_MAX_REFERENCE_IMAGES]
        samples = examples + [TrainingSample(image, frozenset()) for image in chain(*groups[1:])]
        roles = np.repeat(range(3), [len(group) for group in groups])
        is_example, is_class_image, is_reference = (roles == role for role in range(3))
        is_mosaic = np.array([sample.background_image is not None for sample in samples])
        hashes = [sample.image.sample_hash for sample in samples]
        positive_hashes = (image.sample_hash for image in positives)
        fold_by_hash = dict(zip(positive_hashes, _assign_folds(len(positives)), strict=True))
        folds = np.where(is_example, [fold_by_hash.get(key, -1) for key in hashes], -1)
        classes = np.where(is_class_image, [class_indices.get(key, -1) for key in hashes], -1)

        read = partial(_read_sample, readout, self.background.embedding)
        columns = zip(*self.runner.map_items("Trying the detectors", read, samples), strict=True)
        embeddings, all_peaks = map(np.array, columns)
        # A fold of -1 selects the map from all the examples.
        peaks = all_peaks[np.arange(len(samples)), folds]
        # An example that is a copy of a class image replaces it, or it could not be held out.
        example_rows = np.flatnonzero(is_example & ~is_mosaic)
        cosines = embeddings[example_rows] @ embeddings.T * is_class_image
        is_copy = cosines.max(axis=1) > _DUPLICATE_COSINE
        duplicates = cosines.argmax(axis=1)[is_copy]
        classes[example_rows[is_copy]] = classes[duplicates]
        rows = np.delete(np.arange(len(samples)), duplicates)
        is_negative = is_reference | (is_example & (folds < 0))
        fields = folds, is_negative, is_mosaic, is_reference, classes
        labels = PartialLabels(*(field[rows] for field in fields))
        return fit_self_trained_detector(
            ridge.create_smoother(embeddings[rows]), peaks[rows], labels
        )


def _assign_folds(count: int) -> Array:
    """Return the folds of `count` images that are sorted by hash. Few images get one each."""
    return np.arange(count) % _MAX_FOLDS


def _create_readout(weights: Array, covariance: CellCovariance) -> MapReadout:
    weights = np.ascontiguousarray(weights, np.float32)
    return MapReadout(weights, (-covariance.mean @ weights).astype(np.float32))


def _pool_concept_region(
    source: ConceptSource, index: int, context: WorkerContext, image: BakeImage
) -> Array:
    regions = measure_regions(source, context, image)
    assert not isinstance(regions, str)  # `ConceptLearner.measure` has skipped such images.
    return np.asarray(regions.means[1:][regions.labels.present == index][0])


def _read_sample(
    readout: MapReadout, embedding: Embedding, context: WorkerContext, sample: TrainingSample
) -> tuple[Array, Array]:
    """Return the embedding of `sample`, and the maximum of each map of `readout`."""
    grids = sample.read_features(context)
    return embedding.embed(pool_activations(*grids)), readout(*grids).max(axis=(0, 1))
