"""The enumeration of slices, their score, and the correction for the search."""

from itertools import combinations

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from conceptserve.methods import slices as method
from conceptserve.methods.slices import Condition, enumerate_slices, score_slices


def find_significant(is_seen, is_error, strata, rng):
    slices = enumerate_slices(is_seen)
    null_scores = score_slices(slices, method.permute_errors(is_error, strata, rng), strata)
    threshold = method.compute_threshold([null_scores], 0.05)
    scores = score_slices(slices, is_error, strata)
    return [slices.conditions[i] for i in np.argsort(-scores) if scores[i] > threshold]


@pytest.mark.parametrize("seed", range(5))
def test_enumerate_slices_matches_naive_enumeration(seed):
    rng = np.random.default_rng(seed)
    is_seen, can_be_absent = rng.random((30, 6)) < rng.random(6), rng.random(6) < 0.5
    singles = [
        frozenset(np.flatnonzero(column == present))
        for column, is_allowed in zip(is_seen.T, can_be_absent, strict=True)
        for present in {True, not is_allowed}
        if 5 <= column.sum() <= 25
    ]
    expected = {s for s in singles + [a & b for a, b in combinations(singles, 2)] if len(s) >= 5}
    slices = enumerate_slices(is_seen, can_be_absent)
    actual = [frozenset(np.flatnonzero(row)) for row in slices.members]
    assert (set(actual), len(actual)) == (expected, len(expected))
    for conditions, row in zip(*slices, strict=True):
        assert (row == np.all([is_seen[:, i] == present for i, present in conditions], 0)).all()


def test_score_slices_is_half_of_g_statistic_for_excess_only():
    is_seen = np.arange(40)[:, None] < 12
    is_error = np.isin(np.arange(40), [*range(8), 20, 30, 39])
    slices = enumerate_slices(is_seen, np.ones(1, bool))
    expected = chi2_contingency([[8, 4], [3, 25]], False, "log-likelihood").statistic / 2
    assert score_slices(slices, is_error, np.zeros(40)) == pytest.approx([expected, 0])


def test_search_controls_false_discoveries_when_classes_differ_in_concepts_and_errors():
    strata, discovery_count = np.repeat([0, 1, 2], 40), 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        is_seen = rng.random((120, 6)) < rng.random((3, 6))[strata]
        is_error = rng.random(120) < np.array([0.05, 0.2, 0.6])[strata]
        discovery_count += bool(find_significant(is_seen, is_error, strata, rng))
    # At a rate of 5%, the count exceeds 17 with a probability of 1%.
    assert 0 < discovery_count <= 17


def test_search_finds_conjunction_among_irrelevant_concepts():
    rng = np.random.default_rng(0)
    is_seen = rng.random((200, 20)) < 0.4
    is_error = rng.random(200) < np.where(is_seen[:, 3] & is_seen[:, 7], 0.7, 0.1)
    best, *_ = find_significant(is_seen, is_error, np.zeros(200), rng)
    assert set(best) == {Condition(3), Condition(7)}
