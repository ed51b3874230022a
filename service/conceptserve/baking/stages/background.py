"""The stage that fits the background statistics, against which every concept is learned."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage, ImageSets, PooledImage, deduplicate_images
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.methods.detection import maps
from conceptserve.methods.detection.detectors import BlankClassifier, Embedding, pool_activations
from conceptserve.methods.detection.maps import MAX_REFERENCE_IMAGES, ReferenceStats, ScatterMatrix
from conceptserve.methods.grids import flatten_grid

_MAX_COVARIANCE_IMAGES = 1024


@dataclass(frozen=True)
class Background:
    """Unsupervised statistics of the activations, from a bounded sample of a bake's images."""

    reference_images: list[BakeImage]
    mean: Array
    """The mean activations of `reference_images`, which is the origin of every CAV."""
    baseline: Array
    """Their mean logits."""
    covariance: maps.CellCovariance
    """It includes the within-image covariance, which `reference_stats` omits."""
    embedding: Embedding
    blank_gate: BlankClassifier
    reference_stats: ReferenceStats
    """The part that the bundle stores for `teach`."""
    is_from_bundle: bool = False

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "Background":
        """Restore it from `bundle`, which stores only the mean activations of each image."""
        stats, split = bundle.reference_stats, bundle.manifest.model.split
        images = [PooledImage.from_row(i, row, split) for i, row in enumerate(stats.pooled)]
        cavs, detectors = bundle.table.arrays.cavs, bundle.table.arrays.detectors
        moments = cavs.reference, cavs.baseline, stats.covariance
        embedding, blank_gate = detectors.embedding, detectors.blank
        return cls(images, *moments, embedding, blank_gate, stats, is_from_bundle=True)


def fit_background(runner: ShardRunner, images: ImageSets, landmark_count: int) -> Background:
    sample = images.training[:landmark_count]
    groups = sample, images.blanks, images.reference[:MAX_REFERENCE_IMAGES]
    distinct = deduplicate_images(*groups)
    rows = runner.map_items("Sampling activations", _compute_descriptor, distinct)
    descriptors = {image.sample_hash: row for image, row in zip(distinct, rows, strict=True)}
    real, blanks, references = (
        np.array([descriptors[image.sample_hash] for image in group]) for group in groups
    )
    covariance = measure_covariance(runner, sample[:_MAX_COVARIANCE_IMAGES])
    sums = zip(*runner.map("Reading the reference", _sum_outputs, images.reference), strict=True)
    mean, baseline = (np.sum(shard_sums, axis=0) / len(images.reference) for shard_sums in sums)
    # The finest layer sharpens the heatmaps, but only adds noise to the presence score.
    split = runner.context.spec.split
    channel_count = sum(layer.channels for layer in (split.layer, *split.early_layers[:1]))
    embedding, blank_gate = Embedding.fit(real, channel_count), BlankClassifier.fit(real, blanks)
    stats = ReferenceStats.from_descriptors(references, covariance)
    mean = mean.astype(np.float32)
    return Background(images.reference, mean, baseline, covariance, embedding, blank_gate, stats)


def measure_covariance(runner: ShardRunner, images: list[BakeImage]) -> maps.CellCovariance:
    scatters = runner.map("Measuring their spread", _compute_scatter, images, shard_size=64)
    return reduce(ScatterMatrix.merge, scatters).compute_covariance()


def sample_random_pools(
    runner: ShardRunner, background: Background, region_weights: Array
) -> Array:
    """Return the pools for random concepts: whole reference images, and one region of each.

    The result is (2, images, channels): mean activations minus the reference mean. The regions
    are sampled from the pooling weights `region_weights`, of shape (regions, cells).
    """
    pool = partial(_pool_random_region, region_weights)
    pairs = runner.map_items("Drawing random regions", pool, background.reference_images)
    pools: Array = np.stack(list(pairs), axis=1) - background.mean
    # If the reference consists of a few classes, a random concept that oversamples one becomes that
    # class's direction, and no real concept can exceed it. So center each class separately.
    classes = np.array([image.reference_class for image in background.reference_images])
    for label in np.unique(classes[classes >= 0]):
        pools[:, classes == label] -= pools[:, classes == label].mean(axis=1, keepdims=True)
    return pools


def _compute_descriptor(context: WorkerContext, image: BakeImage) -> Array:
    stored = image.read_activations(context, early_features=True)
    return pool_activations(stored.features, stored.early_features)


def _compute_scatter(context: WorkerContext, shard: list[BakeImage]) -> ScatterMatrix:
    stored = (image.read_activations(context, early_features=True) for image in shard)
    grids = [maps.compute_cell_features(entry.features, entry.early_features) for entry in stored]
    return ScatterMatrix.from_images(grids, [image.create_rng() for image in shard])


def _sum_outputs(context: WorkerContext, shard: list[BakeImage]) -> tuple[Array, Array]:
    stored = [image.read_activations(context) for image in shard]
    means = [flatten_grid(entry.features).mean(axis=0) for entry in stored]
    logits = [entry.logits for entry in stored]
    return np.array(means, np.float64).sum(axis=0), np.array(logits, np.float64).sum(axis=0)


def _pool_random_region(region_weights: Array, context: WorkerContext, image: BakeImage) -> Array:
    """Return the mean activations of `image` and of a random region of it: (2, channels)."""
    grid = flatten_grid(image.read_activations(context).features)
    mean = grid.mean(axis=0)
    region_mean = image.create_rng().choice(region_weights) @ grid if len(region_weights) else mean
    return np.array([mean, region_mean])
