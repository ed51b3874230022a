"""`ConceptSource`, and the stage that labels images with it and accumulates their activations."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from conceptserve.baking.runner import WorkerContext
from conceptserve.baking.stages.images import BakeImage
from conceptserve.baking.store import StoredActivations
from conceptserve.bundle.recipe import Recipe
from conceptserve.core.arrays import Array
from conceptserve.core.errors import ImageError
from conceptserve.methods.concept import Concept
from conceptserve.methods.detection import maps
from conceptserve.methods.filters import ScoreMoments
from conceptserve.methods.grids import compute_cell_coverage, compute_pooling_weights, flatten_grid
from conceptserve.models.spec import Split

ConceptScope = frozenset[int]
"""The concepts for which an image is annotated. It is a negative for those that are absent."""

_MOSAIC_SIDE_RANGE = 0.25, 0.75
_MOSAIC_RESOLUTION = 56
_MAX_REGION_WEIGHTS = 1000
_MAX_CLASSIFIER_EXAMPLES = 100


class Labels(NamedTuple):
    """The labels of one image. `present` and `scored` index `ConceptSource.concepts`."""

    present: Array
    masks: Array
    """(present, height, width) in [0, 1], at any resolution, covering the model's input."""
    confidence: Array
    """The confidence of each label in `present`, in [0, 1]."""
    scored: Array
    targets: Array
    """The detector's regression target for each of `scored`. It is 0 for other concepts."""

    @classmethod
    def from_masks(cls, present: Array, masks: Array) -> "Labels":
        ones = np.ones(len(present), np.float32)
        return cls(present, masks, ones, present, ones)


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """A detector's training sample: an image, or a mosaic of it with the same labels.

    A concept that is given as whole images fills every example, but in use it is one part of a
    scene. A mosaic pastes a part of the example's activations into those of a reference image,
    which needs no further forward pass.
    """

    image: BakeImage
    scopes: frozenset[ConceptScope]
    background_image: BakeImage | None = None

    def read_features(self, context: WorkerContext) -> list[Array]:
        """Return the features and the early features, each as (height, width, channels)."""
        foreground = self.image.read_activations(context, early_features=True)
        if self.background_image is None:
            return [foreground.features, foreground.early_features]
        background = self.background_image.read_activations(context, early_features=True)
        rng = np.random.default_rng([self.image.sample_hash, self.background_image.sample_hash])
        side = round(_MOSAIC_RESOLUTION * rng.uniform(*_MOSAIC_SIDE_RANGE))
        top, left = rng.integers(0, _MOSAIC_RESOLUTION - side + 1, 2)
        window = np.zeros((_MOSAIC_RESOLUTION, _MOSAIC_RESOLUTION), np.float32)
        window[top : top + side, left : left + side] = 1

        def paste_window(front: Array, back: Array) -> Array:
            coverage = compute_cell_coverage(window, front.shape[:2])[..., None]
            return np.asarray(back + coverage * (front - back))

        features = paste_window(foreground.features, background.features)
        return [features, paste_window(foreground.early_features, background.early_features)]


@dataclass(frozen=True)
class ConceptSource(ABC):
    """Defines concepts, and labels their regions in each image.

    `ConceptLearner` fits the CAVs, filter scores and detectors, and runs TCAV. A source must:

    - return the same labels for the same image, on any thread and in any process;
    - be small and picklable, since it is sent to Ray workers. It holds no list of images.
    """

    concepts: Sequence[Concept]
    """Each concept's id, name and origin. The measurements are filled in later."""
    min_samples: int = field(default=1, kw_only=True)
    """A concept that is present in fewer images is dropped."""
    vectors: Array | None = field(default=None, kw_only=True)
    """Precomputed CAVs, or None to fit them."""

    @abstractmethod
    def label(self, context: WorkerContext, image: BakeImage, stored: StoredActivations) -> Labels:
        """Label `image`. Raise ImageError to have it skipped and reported."""

    def create_samples(self, images: list[BakeImage], fold_count: int) -> list[TrainingSample]:
        """Return the detectors' samples. By default every image is annotated for all concepts."""
        scopes = frozenset([frozenset(range(len(self.concepts)))])
        return [TrainingSample(image, scopes) for image in images]


@dataclass(frozen=True)
class _RegionStats:
    """The statistics of one image. The arrays have one row per present concept."""

    labels: Labels
    """Without its masks, which are large."""
    filter_scores: Array
    weights: Array
    area_fractions: Array
    means: Array
    """Row 0 is the mean of the whole image, and the regions follow."""


class ConceptStats:
    """Accumulates the statistics of one source's labels. Only a short list is kept per image."""

    def __init__(self, concept_count: int, split: Split, recipe: Recipe) -> None:
        self.moments = ScoreMoments(concept_count, split.layer.channels)
        self.contrasts = maps.ContrastSums(recipe.detectors.folds, concept_count, split.channels)
        self.images: list[BakeImage] = []
        self.labels: dict[int, Labels] = {}
        """Keyed by `BakeImage.sample_hash`."""
        self.region_weights: list[Array] = []
        """The pooling weights of a sample of the regions."""
        self.classifier_examples: dict[int, list[Array]] = defaultdict(list)
        """For fitting classifiers: the mean activations in some of each concept's regions."""
        self._recipe = recipe

    def add(self, image: BakeImage, regions: _RegionStats) -> None:
        labels, scores, areas = regions.labels, regions.filter_scores, regions.area_fractions
        self.images.append(image)
        self.labels[image.sample_hash] = labels
        self.moments.add(labels.present, scores, labels.confidence)
        fold, means = image.get_fold(self._recipe.detectors.folds), regions.means
        self.contrasts.add(fold, labels.present, means[1:], areas, means[0], labels.confidence)
        if len(self.region_weights) < _MAX_REGION_WEIGHTS:
            self.region_weights.extend(regions.weights[areas <= maps.WHOLE_IMAGE_COVERAGE])
        if self._recipe.tcav.method == "classifiers":
            for concept, score in zip(labels.present.tolist(), scores, strict=True):
                if len(self.classifier_examples[concept]) < _MAX_CLASSIFIER_EXAMPLES:
                    self.classifier_examples[concept].append(score)


def measure_regions(
    source: ConceptSource, context: WorkerContext, image: BakeImage
) -> _RegionStats | str:
    """Label `image` and pool its activations in each region, or return why it is skipped."""
    stored = image.read_activations(context, early_features=True)
    try:
        labels = source.label(context, image, stored)
    except ImageError as error:
        return str(error)
    masks, cells = labels.masks, flatten_grid(stored.features)
    weights = compute_pooling_weights(masks, stored.features.shape[:2]).reshape(-1, len(cells))
    map_grid = stored.early_features.shape[:2]
    coverage = [np.ones((1, *map_grid), np.float32), compute_cell_coverage(masks, map_grid)]
    means = maps.compute_region_means(np.vstack(coverage), stored.features, stored.early_features)
    labels = labels._replace(masks=np.zeros(0))
    return _RegionStats(labels, weights @ cells, weights, masks.mean(axis=(1, 2)), means)
