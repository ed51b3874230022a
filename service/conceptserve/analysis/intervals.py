"""Simultaneous confidence intervals, with a Bonferroni correction for `test_count` tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from conceptserve.core.arrays import Array

ALPHA = 0.05


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def round_values(self) -> list[float]:
        return [round(float(value), 4) for value in self]


def estimate_proportion(count: int, total: int, test_count: int) -> Estimate:
    """Estimate `count / total`, with the exact interval (Clopper and Pearson 1934)."""
    tail = ALPHA / test_count / 2
    low = betaincinv(count, total - count + 1, tail) if count else 0
    high = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1
    return Estimate(count / max(total, 1), float(low), float(high))


def estimate_difference(first: Estimate, second: Estimate) -> Estimate:
    """Estimate the proportion `first` minus `second` from their intervals (Newcombe 1998)."""
    difference = first.value - second.value
    lower_margin = np.hypot(first.value - first.low, second.high - second.value)
    upper_margin = np.hypot(first.high - first.value, second.value - second.low)
    return Estimate(difference, float(difference - lower_margin), float(difference + upper_margin))


def estimate_mean(values: Sequence[float] | Array, test_count: int) -> Estimate:
    """Estimate the mean of two or more `values`, with Student's t interval."""
    mean, error = float(np.mean(values)), np.std(values, ddof=1) / np.sqrt(len(values))
    margin = float(stdtrit(len(values) - 1, 1 - ALPHA / test_count / 2) * error)
    return Estimate(mean, mean - margin, mean + margin)
