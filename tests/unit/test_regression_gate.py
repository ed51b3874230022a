from itertools import product

import numpy as np
import pytest
from scipy import stats

from conceptserve.analysis.compare.decision import Group, decide_groups
from conceptserve.analysis.compare.paired import compare_accuracy, compute_adjusted_p_values


def make_results(changes, class_size=25, correct_count=21):
    """Return `before`, `after` and the groups, given each class's (broken, fixed) counts."""
    before = np.tile(np.arange(class_size) < correct_count, (len(changes), 1))
    after = before.copy()
    for row, (broken, fixed) in zip(after, changes, strict=True):
        row[:broken], row[correct_count : correct_count + fixed] = False, True
    rows = np.arange(before.size).reshape(before.shape)
    groups = [*(Group("class", entry) for entry in rows), Group("overall", rows.ravel())]
    return before.ravel(), after.ravel(), groups


def list_statuses(*arguments, **options):
    return [decision.status for decision in decide_groups(*arguments, **options)]


@pytest.mark.parametrize("seed", range(3))
def test_adjusted_p_values_match_exhaustive_enumeration(seed):
    rng = np.random.default_rng(seed)
    is_broken = np.arange(12) >= seed
    groups = [rng.permutation(20)[:size] for size in (8, 14, 17, 20)] + [np.arange(3, 11)]

    def compute_statistics(is_broken):
        for group in groups:
            changed = is_broken[group[group < 12]]
            broken, fixed = changed.sum(), (~changed).sum()
            is_significant = tails[broken + fixed][fixed] <= 0.025
            yield is_significant * (broken - fixed) / np.sqrt(len(group))

    tails = [stats.binom.cdf(np.arange(count + 1), count, 0.5) for count in range(13)]
    maxima = np.array(
        [max(compute_statistics(np.array(s))) for s in product([False, True], repeat=12)]
    )
    expected = [(maxima >= statistic).mean() for statistic in compute_statistics(is_broken)]
    before, after = (np.r_[correct, np.ones(8, bool)] for correct in (is_broken, ~is_broken))
    assert min(expected) < 0.05
    assert compute_adjusted_p_values(before, after, groups) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("count", "broken", "fixed"), [(25, 0.35, 0.03), (200, 0.02, 0.04)])
def test_compare_accuracy_interval_covers_true_change(count, broken, fixed):
    rng = np.random.default_rng(0)
    outcomes = rng.choice(3, (1000, count), p=[broken, fixed, 1 - broken - fixed])
    low, high = np.array([compare_accuracy(row != 1, row != 0).interval for row in outcomes]).T
    assert 0.93 <= ((low <= fixed - broken) & (fixed - broken <= high)).mean() <= 0.99


@pytest.mark.parametrize("change", [(8, 0), (9, 1), (10, 2), (7, 0)])
def test_gate_fails_lost_third_of_class_despite_noise_and_slices(change):
    noise = [(1, 1), (3, 3), (0, 4), (2, 1), (4, 3), (3, 0), (2, 3), (4, 4), (0, 0), (1, 2), (2, 4)]
    before, after, groups = make_results([change, *noise])
    rng = np.random.default_rng(0)
    groups += [Group("slice", rng.permutation(len(before))[:60]) for _ in range(500)]
    statuses = list_statuses(before, after, groups)
    assert statuses[0] == "worse"
    assert "worse" not in statuses[1:12]


def test_gate_rarely_fails_equally_good_models():
    rng, failure_count = np.random.default_rng(0), 0
    groups = make_results([(0, 0)] * 10)[2]
    groups += [Group("slice", rng.permutation(250)[:40]) for _ in range(20)]
    for before, after in rng.random((100, 2, 250)) < 0.75:
        failure_count += "worse" in list_statuses(before, after, groups, min_drop=0)
    assert failure_count <= 8  # The 95th percentile of the count at a rate of 5%.


def test_gate_fails_loss_spread_over_all_classes():
    assert list_statuses(*make_results([(2, 0)] * 10)) == ["unchanged"] * 10 + ["worse"]


def test_gate_applies_min_drop_to_significant_loss():
    results = make_results([(30, 0), (0, 30)], class_size=1000, correct_count=900)
    assert list_statuses(*results)[:2] == ["possibly_worse", "better"]
    assert list_statuses(*results, min_drop=0.03)[0] == "worse"


def test_gate_does_not_let_tiny_classes_mask_regression():
    before, after, groups = make_results([(8, 0), (10, 4)])
    groups[1:2] = [Group("class", rows) for rows in np.split(groups[1].rows, 25)]
    assert list_statuses(before, after, groups)[:2] == ["worse", "too_few_images"]
