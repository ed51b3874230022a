"""The stage that fits the CAVs, and tests each one's influence on each class (TCAV)."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage
from conceptserve.baking.stages.labeling import ConceptStats
from conceptserve.bundle.recipe import Recipe
from conceptserve.core.arrays import Array
from conceptserve.engines.base import make_one_hot_grad_outputs
from conceptserve.methods import tcav
from conceptserve.methods.grids import flatten_grid, normalize_rows
from conceptserve.methods.tasks import NO_LABEL
from conceptserve.methods.tcav import ClassActivations, ClassResults, NullDistribution

# The classes of a shard share each round of random concepts, whose sampling is half the cost.
_MAX_CLASSES_PER_SHARD = 4

type ClassSample = tuple[int, list[BakeImage]]
"""A class index and images of that class."""


@dataclass(frozen=True)
class FittedCavs:
    """CAVs and their null distributions."""

    vectors: Array
    reference: Array
    nulls: list[NullDistribution]
    classifier_vectors: Array | None
    """(concepts, classifiers, filters). If set, a t-test replaces the permutation test."""


def fit_cavs(
    stats: ConceptStats, indices: Array, reference: Array, pools: Array, recipe: Recipe
) -> FittedCavs:
    """Fit the CAVs of the concepts at `indices`. `pools` is the result of `sample_random_pools`."""
    image_pool, region_pool = pools
    is_whole_image, counts = stats.contrasts.is_whole_image(indices), stats.moments.counts[indices]
    nulls = [
        *tcav.group_nulls(np.flatnonzero(is_whole_image), counts, image_pool),
        *tcav.group_nulls(np.flatnonzero(~is_whole_image), counts, region_pool),
    ]
    if recipe.tcav.method == "means":
        means, _ = stats.moments.estimate_moments(indices)
        return FittedCavs(normalize_rows(means - reference), reference, nulls, None)
    rng, runs = np.random.default_rng(recipe.seed), []
    for concept, is_whole in zip(indices.tolist(), is_whole_image, strict=True):
        positives = np.array(stats.classifier_examples[concept]) - reference
        pool = image_pool if is_whole else region_pool
        runs.append(_fit_classifier_vectors(positives, pool, recipe.tcav.classifiers, rng))
    return FittedCavs(normalize_rows(np.mean(runs, axis=1)), reference, nulls, np.array(runs))


def _fit_classifier_vectors(
    examples: Array, pool: Array, run_count: int, rng: np.random.Generator
) -> Array:
    """Return the (run_count, filters) normals of classifiers of `examples` against random sets.

    `examples` and `pool`, from which the sets are drawn, are (samples, filters).
    """
    from sklearn.linear_model import LogisticRegression

    size = min(len(examples), max(1, len(pool) // 2))
    labels = np.repeat([1, 0], [len(examples), size])
    normals = []
    for _ in range(run_count):
        negatives = pool[rng.choice(len(pool), size, replace=False)]
        classifier = LogisticRegression(max_iter=1000).fit(np.vstack([examples, negatives]), labels)
        normals.append(classifier.coef_[0])
    return normalize_rows(np.array(normals))


def run_tcav(
    runner: ShardRunner,
    classes: dict[int, list[BakeImage]],
    cavs: FittedCavs,
    max_draws: int,
    recipe: Recipe,
) -> ClassResults:
    """Test every CAV on every class, against at most `max_draws` random concepts."""
    labels = [label for label in classes if label != NO_LABEL]
    samples = [(label, classes[label][: recipe.tcav.max_class_photos]) for label in labels]
    shard_size = min(_MAX_CLASSES_PER_SHARD, max(1, math.ceil(len(labels) / runner.thread_count)))
    run = partial(_run_class_tests, cavs, max_draws, recipe.seed)
    shards = runner.map("Testing classes", run, samples, shard_size)
    empty = np.zeros((3, 0, len(cavs.vectors)))
    scores, influence, p_values = np.concatenate([empty, *shards], axis=1)
    counts = np.array([len(images) for _, images in samples], int)
    q_values = tcav.compute_q_values(p_values)
    return ClassResults(np.array(labels, int), counts, scores, influence, p_values, q_values)


def get_label_gradients(context: WorkerContext, label: int, stored_gradients: Array) -> Array:
    """Return the gradients of the logit of `label`, the image's class, as a grid."""
    head = context.inference.linear_head
    return stored_gradients if head is None else head.compute_class_gradients(np.array(label))


def compute_gradients(context: WorkerContext, images: list[BakeImage], targets: Array) -> Array:
    """Return the gradients of one target class for each of `images`.

    The store has only the gradient of the labeled class, so a nonlinear head needs a new pass.
    """
    if (head := context.inference.linear_head) is not None:
        return head.compute_class_gradients(targets)
    pixels = np.stack([image.load_pixels(context) for image in images])
    return np.asarray(context.engine.run(pixels, make_one_hot_grad_outputs(targets)).gradients)


def _run_class_tests(
    cavs: FittedCavs, max_draws: int, seed: int, context: WorkerContext, shard: list[ClassSample]
) -> Array:
    """Return the scores, influences and p-values, stacked as (3, classes, concepts)."""

    def read_class(label: int, images: list[BakeImage]) -> ClassActivations:
        stored = [image.read_activations(context) for image in images]
        gradients = [flatten_grid(get_label_gradients(context, label, s.gradients)) for s in stored]
        offsets = np.array([flatten_grid(entry.features) for entry in stored]) - cavs.reference
        return ClassActivations(offsets, np.array(gradients))

    classes = [read_class(label, images) for label, images in shard]
    influence = np.array([tcav.compute_mean_influence(c, cavs.vectors) for c in classes])
    if (runs := cavs.classifier_vectors) is None:
        scores = np.array([c.compute_tcav_scores(cavs.vectors) for c in classes])
        p_values = tcav.run_permutation_test(classes, influence, cavs.nulls, max_draws, seed)
    else:
        by_run = np.array([[c.compute_tcav_scores(vectors) for vectors in runs] for c in classes])
        scores, p_values = by_run.mean(axis=2), np.array(list(map(tcav.run_t_test, by_run)))
    return np.array([scores, influence, p_values])
