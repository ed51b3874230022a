"""A bundle's concepts together with their arrays: selecting, joining and merging them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import get_args, get_type_hints

import numpy as np

from conceptserve.bundle.arrays import BundleArrays
from conceptserve.bundle.merging import ConceptMerger, list_member_columns
from conceptserve.core.arrays import Array
from conceptserve.methods.concept import Concept
from conceptserve.methods.filters import FilterLists


@dataclass(frozen=True)
class ConceptTable:
    """Concepts, with one column of the arrays for each.

    A merged or hidden concept keeps its column, so that a merge loses no detector and a later
    bake can recognise what was hidden. In a bundle, the visible concepts come first.

    `take` and `join` leave q-values unchanged. A bake's finalization recomputes them.
    """

    concepts: tuple[Concept, ...]
    arrays: BundleArrays

    @cached_property
    def visible_concepts(self) -> tuple[Concept, ...]:
        return tuple(concept for concept in self.concepts if concept.is_visible)

    @cached_property
    def member_columns(self) -> list[list[int]]:
        """For each visible concept, its own column and then those that were merged into it."""
        members = list_member_columns(self.concepts)
        return [columns for columns in members if self.concepts[columns[0]].is_visible]

    @cached_property
    def member_ids(self) -> dict[str, list[str]]:
        """The ids of the columns in `member_columns`, by the id of the visible concept."""
        members = ([self.concepts[i].id for i in columns] for columns in self.member_columns)
        return {ids[0]: ids for ids in members}

    def take(self, columns: Sequence[int] | Array) -> "ConceptTable":
        index = np.asarray(columns, int)
        arrays = _map_concept_axes(lambda axis, array: array.take(index, axis), self.arrays)
        return ConceptTable(tuple(self.concepts[column] for column in index), _rank_filters(arrays))

    def join(self, other: "ConceptTable") -> "ConceptTable":
        """Append the concepts of `other`, which must have been fitted on the same background."""
        arrays = _map_concept_axes(
            lambda axis, *pair: np.concatenate(pair, axis), self.arrays, other.arrays
        )
        return ConceptTable(self.concepts + other.concepts, _rank_filters(arrays))

    def with_concepts(self, concepts: Sequence[Concept]) -> "ConceptTable":
        return ConceptTable(tuple(concepts), self.arrays)

    def merge_arrays(self) -> BundleArrays:
        """Return arrays with one column for each visible concept.

        A merged concept's filter scores are pooled over its members' examples. For each class, it
        has the TCAV result of its most influential member.
        """
        if len(self.visible_concepts) == len(self.concepts):
            return self.arrays
        merged = self.take([columns[0] for columns in self.member_columns]).arrays
        scores, mean, variance = self.arrays.filters, merged.filters.mean, merged.filters.variance
        for index, columns in enumerate(self.member_columns):
            if len(columns) > 1:
                weights = [self.concepts[column].samples for column in columns]
                mean[index] = np.average(scores.mean[columns], 0, weights)
                moments = scores.variance[columns] + np.square(scores.mean[columns] - mean[index])
                variance[index] = np.average(moments, 0, weights)
        tcav = ConceptMerger(self.member_columns).merge_class_results(self.arrays.tcav)
        return _rank_filters(replace(merged, tcav=tcav))


def _rank_filters(arrays: BundleArrays) -> BundleArrays:
    lists = arrays.filters
    lengths = lists.caf.shape[1], lists.fac.shape[1], int(lists.voters)
    return replace(arrays, filters=FilterLists.from_moments(lists.mean, lists.variance, *lengths))


def _map_concept_axes[T](transform: Callable[..., Array], tree: T, *others: T) -> T:
    """Call `transform(axis, array, *other_arrays)` for each array that has an axis of concepts."""
    changes: dict[str, object] = {}
    for name, hint in get_type_hints(type(tree), include_extras=True).items():
        values = [getattr(node, name) for node in (tree, *others)]
        if is_dataclass(values[0]):
            changes[name] = _map_concept_axes(transform, *values)
        elif "concepts" in (axes := get_args(hint)[1].split()):
            changes[name] = transform(axes.index("concepts"), *values)
    return replace(tree, **changes)  # type: ignore[type-var]
