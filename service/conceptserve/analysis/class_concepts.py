"""The concepts that a class relies on most, as every report ranks them."""

from typing import NamedTuple

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.methods.tcav import MAX_Q_VALUE, ClassResults


class RankedConcept(NamedTuple):
    concept: int
    value: float


def rank_class_concepts(
    tcav: ClassResults,
    mean_contributions: Array | None,
    row: int,
    is_listed: Array | bool = True,
    signed: bool = False,
) -> list[RankedConcept]:
    """Return the concepts that raise the class in `row` of `tcav`, strongest first.

    Args:
        tcav: The bundle's TCAV results. Without `mean_contributions`, concepts are ranked by their
            significant influence.
        mean_contributions: (classes, concepts), the means over the gallery, if it stores them.
        row: The class's row in both.
        is_listed: (concepts,), false for the concepts to leave out.
        signed: Also list the concepts that lower the output, as for a regression model.
    """
    if mean_contributions is None:
        values = tcav.influence[row] * (tcav.q_value[row] <= MAX_Q_VALUE)
    else:
        values = mean_contributions[row]
    keys = (np.abs(values) if signed else values) * is_listed
    order = np.argsort(-keys, kind="stable")[: int((keys > 0).sum())]
    return [RankedConcept(concept, float(values[concept])) for concept in order.tolist()]
