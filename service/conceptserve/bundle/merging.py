"""The rules by which a merged concept's numbers follow from those of its members.

Contributions add up. Influences overlap, so the strongest member's is taken, with its TCAV results.
Confidences and detections take the maximum.
"""

from collections.abc import Sequence

import numpy as np

from conceptserve.core.arrays import (
    Batch,
    count_selected_columns,
    get_array_namespace,
    move_to_device,
    take_along_axis,
)
from conceptserve.methods.concept import Concept
from conceptserve.methods.tcav import ClassResults

_HOST = np.zeros(0)


def list_member_columns(concepts: Sequence[Concept]) -> list[list[int]]:
    """Return, for each concept, its own index and then those of the concepts merged into it."""
    members = {concept.id: [column] for column, concept in enumerate(concepts)}
    for column, concept in enumerate(concepts):
        if concept.merged_into in members:
            members[concept.merged_into].append(column)
    return list(members.values())


class ConceptMerger:
    """Reduces arrays of shape (rows, columns) to (rows, concepts), in numpy or in torch.

    Without merges, a result may be a view of the argument.

    Args:
        members: For each concept of the result, its own column and then its other members'.
        like: An array on the device of the arguments.
    """

    def __init__(self, members: Sequence[list[int]], like: Batch = _HOST) -> None:
        counts = np.array([len(columns) for columns in members])
        max_count, merged = int(counts.max()), np.flatnonzero(counts > 1)
        padded = np.array([(columns + columns[:1] * max_count)[:max_count] for columns in members])
        self.has_merges = max_count > 1
        self.member_columns = move_to_device(padded, like)
        """Shape (concepts, members). Short rows are padded with the first column."""
        is_prefix = np.array_equal(padded, np.arange(len(members))[:, None])
        self._own_columns = slice(len(members)) if is_prefix else self.member_columns[:, 0]
        self._merged_indices = move_to_device(merged, like)
        # Shape (members, merged concepts), because numpy is slow to reduce a short last axis.
        self._merged_columns = self.member_columns[self._merged_indices].T
        self._is_member = move_to_device(np.arange(max_count)[:, None] < counts[merged], like)

    def get_member_columns(self, concepts: Batch) -> Batch:
        """Return the (batch, count, members) columns of `concepts`, with the least padding."""
        members = self.member_columns[concepts].reshape(-1, self.member_columns.shape[1])
        count = 1 + count_selected_columns(members != members[:, :1], members.shape[1] - 1)
        return members[:, :count].reshape(*concepts.shape, count)

    def take_sum(self, values: Batch) -> Batch:
        result = values[:, self._own_columns]
        if self.has_merges:
            members = values[:, self._merged_columns] * self._is_member
            result[:, self._merged_indices] = members.sum(axis=1)
        return result

    def take_max(self, values: Batch) -> Batch:
        result = values[:, self._own_columns]
        if self.has_merges:
            members = values[:, self._merged_columns]
            result[:, self._merged_indices] = get_array_namespace(values).amax(members, axis=1)
        return result

    def take_strongest(self, values: Batch, influences: Batch) -> Batch:
        """Return the value of each concept's member whose influence has the largest magnitude."""
        result = values[:, self._own_columns]
        if self.has_merges:
            strongest = abs(influences[:, self._merged_columns]).argmax(axis=1)
            columns = self.member_columns[self._merged_indices, strongest]
            result[:, self._merged_indices] = take_along_axis(values, columns)
        return result

    def merge_class_results(self, results: ClassResults) -> ClassResults:
        """Return, for each class, the TCAV results of each concept's strongest member."""
        arrays = results.score, results.influence, results.p_value, results.q_value
        merged = (self.take_strongest(array, results.influence) for array in arrays)
        return ClassResults(results.classes, results.photos, *merged)
