"""The read-only queries whose results the page shows, and their shared helpers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conceptserve.core.arrays import Array

Json = dict[str, Any]


def round_values(values: ArrayLike) -> Any:
    """Round the scalar or array `values` to four decimals, as plain Python values."""
    return np.asarray(values, float).round(4).tolist()


def find_top_indices(values: Array, max_count: int) -> list[int]:
    """Return the indices of up to `max_count` largest positive `values`, in descending order."""
    positive = np.flatnonzero(values > 0)
    return list(positive[np.argsort(-values[positive], kind="stable")[:max_count]].tolist())
