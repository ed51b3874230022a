"""TCAV (Kim et al. 2018), ranked by influence and tested against random concepts.

`run_t_test` belongs to the variant of ConceptExplainer (Huang et al. 2023), which fits classifiers.
It is here for comparison: it accepts many concepts that are made of random images.

Serving imports this module, so scipy.stats is imported where it is used.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from conceptserve.core.arrays import Array, Batch, as_batch, project
from conceptserve.methods.grids import normalize_rows

MAX_Q_VALUE = 0.05
"""The largest q-value that is significant."""
_DRAWS_PER_ROUND = 1000
# With this many null values on each side of the observed one, more draws cannot change the result.
_EARLY_STOP_COUNT = 20


@dataclass(frozen=True)
class ConceptVectors:
    """The concept activation vectors (CAVs), and the reference mean that is their origin."""

    vectors: Annotated[Array, "concepts filters"]
    """Unit vectors from the reference mean to each concept's mean."""
    reference: Annotated[Array, "filters"]
    baseline: Annotated[Array, "labels"]
    """The reference images' mean logits."""


@dataclass(frozen=True)
class ClassResults:
    """TCAV results, with a row for each class that had images in the bake."""

    classes: Annotated[Array, "classes", "labels"]
    photos: Annotated[Array, "classes", "counts"]
    score: Annotated[Array, "classes concepts"]
    influence: Annotated[Array, "classes concepts"]
    p_value: Annotated[Array, "classes concepts"]
    q_value: Annotated[Array, "classes concepts"]


def compute_influence(presence: Batch, sensitivity: Batch) -> Batch:
    """Return the sum over cells of (g · v) max(0, (a − μ) · v), as (images, vectors).

    `presence`, (a − μ) · v, and `sensitivity`, g · v, are (images, cells, vectors).
    """
    present = presence.clip(min=0)
    if sensitivity.shape[1] == 1:
        return as_batch(sensitivity[:, 0] * present.sum(axis=1))
    return as_batch((sensitivity * present).sum(axis=1))


@dataclass(frozen=True)
class ClassActivations:
    """The activations and gradients of one class's images."""

    offsets: Array
    """(images, cells, filters): activations minus the reference mean."""
    gradients: Array
    """(images, cells, filters), or one cell if all are equal: gradients of the class's logit."""

    def compute_tcav_scores(self, vectors: Array) -> Array:
        """Return the fraction of images whose logit rises along each of (n, filters) `vectors`."""
        return np.asarray((self.gradients.sum(axis=1) @ vectors.T > 0).mean(axis=0))


@dataclass(frozen=True)
class NullDistribution:
    """Random concepts with about as many samples as those with the indices `concepts`."""

    concepts: Array
    pool: Array
    """(samples, filters): pooled reference images or patches, minus the reference mean."""
    sample_size: int

    def draw_vectors(self, rng: np.random.Generator, count: int) -> Array:
        """Return the (count, filters) CAVs of `count` random subsets of the pool."""
        keys = rng.random((count, len(self.pool)), np.float32)
        cutoffs = np.partition(keys, self.sample_size - 1, axis=1)[:, self.sample_size - 1, None]
        return normalize_rows((keys <= cutoffs).astype(np.float32) @ self.pool)


def group_nulls(concepts: Array, sample_counts: Array, pool: Array) -> Iterator[NullDistribution]:
    """Yield a null of the median size for each group of `concepts` within a factor of 2 in size.

    `sample_counts` is (all concepts,) and `pool` is (samples, filters). Only a vector's direction
    matters, and its distribution changes slowly with the count. A draw takes at most half of the
    pool, since a larger one only mirrors its complement.
    """
    sizes = np.minimum(sample_counts[concepts], max(1, len(pool) // 2))
    while len(concepts):
        in_group = sizes < 2 * sizes.min()
        yield NullDistribution(concepts[in_group], pool, int(np.median(sizes[in_group])))
        concepts, sizes = concepts[~in_group], sizes[~in_group]


def get_default_draw_count(concept_count: int) -> int:
    """Return how many random concepts to draw, so that a single concept can reach q = 0.025."""
    return max(2 * _DRAWS_PER_ROUND, 80 * concept_count)


def run_permutation_test(
    classes: Sequence[ClassActivations],
    observed: Array,
    nulls: Sequence[NullDistribution],
    max_draws: int,
    seed: int,
) -> Array:
    """Return the two-sided p-values of the `observed` influences. Both are (classes, concepts).

    Drawing stops early for a class once no concept is in a null's tail (Besag and Clifford 1991).
    """
    above, below, draw_counts = (np.zeros(observed.shape) for _ in range(3))
    for index, null in enumerate(nulls):
        rng = np.random.default_rng([seed, index])
        for _ in range(math.ceil(max_draws / _DRAWS_PER_ROUND)):
            tail_counts = np.minimum(above, below)[:, null.concepts].min(axis=1)
            if not (undecided := np.flatnonzero(tail_counts < _EARLY_STOP_COUNT)).size:
                break
            vectors = null.draw_vectors(rng, _DRAWS_PER_ROUND)
            for row in undecided.tolist():
                null_values = compute_mean_influence(classes[row], vectors)[:, None]
                entries = row, null.concepts
                above[entries] += (null_values >= observed[entries]).sum(axis=0)
                below[entries] += (null_values <= observed[entries]).sum(axis=0)
                draw_counts[entries] += _DRAWS_PER_ROUND
    return np.asarray(np.minimum(1, 2 * (np.minimum(above, below) + 1) / (draw_counts + 1)))


def compute_q_values(p_values: Array) -> Array:
    """Correct (classes, concepts) `p_values` within each row (Benjamini and Hochberg 1995)."""
    if not p_values.size:
        return p_values
    from scipy.stats import false_discovery_control

    return np.asarray(false_discovery_control(p_values, axis=1))


def compute_mean_influence(activations: ClassActivations, vectors: Array) -> Array:
    """Return the mean influence of each of (n, filters) `vectors`, in cache-sized chunks."""
    count, cells, _ = activations.offsets.shape
    step = max(1, 512 // cells)
    total = np.zeros(len(vectors))
    for start in range(0, count, step):
        part = slice(start, start + step)
        presence = project(activations.offsets[part], vectors.T)
        sensitivity = project(activations.gradients[part], vectors.T)
        total += compute_influence(presence, sensitivity).sum(axis=0)
    return np.asarray(total / count)


def run_t_test(scores: Array) -> Array:
    """Return the two-sided p-value of each row of (concepts, runs) `scores` against 0.5."""
    from scipy import stats

    runs = scores.shape[1]
    error = np.maximum(scores.std(axis=1, ddof=1) / np.sqrt(runs), 1e-12)
    return np.asarray(2 * stats.t.sf(np.abs(scores.mean(axis=1) - 0.5) / error, runs - 1))
