"""Comparing two models' accuracy on the same images.

`before` and `after` are boolean arrays of shape (images,): whether the old and the new model is
correct. An image is *broken* if only the old model is correct, and *fixed* if only the new one is.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.special import bdtr, ndtri

from conceptserve.analysis.intervals import ALPHA
from conceptserve.core.arrays import Array
from conceptserve.core.records import Record

_GROUP_ALPHA = ALPHA / 2
"""The one-sided level that a group must reach before any correction."""
MIN_BROKEN_COUNT = math.ceil(-math.log2(_GROUP_ALPHA))
"""The smallest number of broken images that can be significant."""
_PERMUTATION_COUNT = 10_000
_PERMUTATION_BATCH_SIZE = 250


class AccuracyChange(Record):
    """Two models' accuracy on one group of images."""

    images: int
    before: float
    after: float
    broken: int
    fixed: int
    change: float
    """`after` minus `before`."""
    interval: tuple[float, float]
    """The 95% interval of `change`, for this group alone."""


def compare_accuracy(before: Array, after: Array) -> AccuracyChange:
    """Estimate the change of accuracy on one or more images (Bonett and Price 2012)."""
    count, broken, fixed = len(before), int((before & ~after).sum()), int((after & ~before).sum())
    center, discordance = (fixed - broken) / (count + 2), (fixed + broken + 2) / (count + 2)
    margin = float(ndtri(1 - ALPHA / 2)) * math.sqrt((discordance - center**2) / (count + 2))
    return AccuracyChange(
        images=count,
        before=round(float(before.mean()), 4),
        after=round(float(after.mean()), 4),
        broken=broken,
        fixed=fixed,
        change=round((fixed - broken) / count, 4),
        interval=(round(max(center - margin, -1), 4), round(min(center + margin, 1), 4)),
    )


def compute_adjusted_p_values(before: Array, after: Array, groups: Sequence[Array]) -> Array:
    """Test whether accuracy fell in each of `groups`, and correct for testing them all.

    This is the max-T permutation test (Westfall and Young 1993), which swaps the two models'
    results on random images. Unlike Bonferroni's correction, it costs nothing for a group in which
    few results changed, and little for groups that overlap. A group's statistic is its net number
    of broken images over the square root of its size. It counts only if the group also passes the
    exact McNemar test, so that chance results in tiny groups do not set the threshold.

    Args:
        before, after: See the module's docstring.
        groups: The image indices of each group. They must not depend on which model is the old one.

    Returns:
        (groups,): the probability that any group's statistic is as large by chance.
    """
    is_discordant = before != after
    columns = np.cumsum(is_discordant) - 1
    members = [columns[group[is_discordant[group]]] for group in groups]
    counts = np.array([len(entry) for entry in members], int)
    p_values, testable = np.ones(len(groups)), np.flatnonzero(counts >= MIN_BROKEN_COUNT)
    if not testable.size:
        return p_values
    indices, offsets = np.concatenate([members[i] for i in testable]), np.r_[0, counts[testable]]
    shape = len(testable), int(is_discordant.sum())
    membership = csr_array((np.ones(len(indices), np.float32), indices, offsets.cumsum()), shape)
    min_losses = np.array([[_compute_critical_loss(count)] for count in counts[testable]])
    scales = np.sqrt([len(group) for group in groups])[testable, None]

    def compute_statistics(is_broken: Array) -> Array:
        """Map (discordant images, permutations) to (testable groups, permutations)."""
        losses = membership @ (2 * is_broken.astype(np.float32) - 1)
        return np.where(losses >= min_losses, losses / scales, 0)

    observed = compute_statistics(before[is_discordant, None])
    if observed.any():
        rng, exceeding = np.random.default_rng(0), np.zeros(len(testable))
        for _ in range(_PERMUTATION_COUNT // _PERMUTATION_BATCH_SIZE):
            is_broken = rng.integers(2, size=(shape[1], _PERMUTATION_BATCH_SIZE), dtype=bool)
            exceeding += (compute_statistics(is_broken).max(axis=0) >= observed).sum(axis=1)
        p_values[testable] = (exceeding + 1) / (_PERMUTATION_COUNT + 1)
    return p_values


def _compute_critical_loss(discordant_count: int) -> int:
    """Return the smallest broken minus fixed count that passes the exact McNemar test."""
    tails = bdtr(np.arange(discordant_count + 1), discordant_count, 0.5)
    max_fixed = int(np.searchsorted(tails, _GROUP_ALPHA, side="right")) - 1
    return discordant_count - 2 * max_fixed
