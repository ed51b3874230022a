"""Per-class concept statistics, with the pending edits applied."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from conceptserve.bundle.edits import ConceptEdit, apply_edits
from conceptserve.bundle.merging import ConceptMerger, list_member_columns
from conceptserve.core.arrays import Array
from conceptserve.explorer.queries import Json, find_top_indices, round_values
from conceptserve.explorer.queries.breakdown import build_breakdown
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.methods.tcav import MAX_Q_VALUE

_MAX_OTHER_CONCEPTS = 10
_MIN_CONCEPTS = 6
_MAX_CONTRIBUTORS = 14
_MAX_LISTED_CLASSES = 8
_MIN_FRACTION_OF_MAX = 0.1


def is_noticeable(values: Array) -> Array:
    """Return which `values` `(..., concepts)` are not negligible relative to the row maximum."""
    magnitudes = abs(values)
    return np.asarray(magnitudes > _MIN_FRACTION_OF_MAX * magnitudes.max(axis=-1, keepdims=True))


class ClassQueries:
    """A bundle's per-class statistics, merged as publishing `edits` would merge them.

    The arrays keep a column for each hidden or merged concept, because the page can still open it.
    A `label` is a class's index, and a `row` is its index in the TCAV arrays.
    """

    def __init__(self, concepts: ConceptQueries, edits: Mapping[str, ConceptEdit]) -> None:
        self.concepts, self.edits = concepts, edits
        edited = apply_edits(concepts.bundle.manifest.concepts, edits)
        self.is_visible = np.array([concept.is_visible for concept in edited])
        self.member_columns = list_member_columns(edited)
        self.merger = ConceptMerger(self.member_columns)
        self.tcav = self.merger.merge_class_results(concepts.tcav)
        means = concepts.mean_contributions
        zeros = np.zeros_like(self.tcav.influence)
        self.contributions = zeros if means is None else self.merger.take_sum(means)
        """The mean contributions, of shape (classes, concepts). Zeros if none are stored."""

    def get_entry(self, row: int, concept: int) -> Json:
        """Return the statistics of `concept` for the class in `row`."""
        return {
            "id": self.concepts.concept_ids[concept],
            "label": int(self.tcav.classes[row]),
            "contribution": round_values(self.contributions[row, concept]),
            "influence": round_values(self.tcav.influence[row, concept]),
            "score": round_values(self.tcav.score[row, concept]),
            "q_value": round_values(self.tcav.q_value[row, concept]),
        }

    def get_main_entry(self, concept: int) -> Json | None:
        """Return a tested `concept`'s entry for its discovery class, or the most influenced one."""
        if not self.concepts.class_rows or not self.concepts.is_tested[concept]:
            return None
        row = self.concepts.class_rows.get(int(self.concepts.discovery_classes[concept]))
        if row is None:
            row = int(abs(self.tcav.influence[:, concept]).argmax())
        return self.get_entry(row, concept)

    def list_relevant_concepts(self, label: int) -> list[int]:
        """Return the concepts discovered in class `label`, and the most influential others."""
        row = self.concepts.get_class_row(label)
        influences = abs(self.tcav.influence[row]) * self.is_visible
        is_discovered = self.is_visible & (self.concepts.discovery_classes == label)
        is_significant = (self.tcav.q_value[row] <= MAX_Q_VALUE) & is_noticeable(influences)
        candidates = np.flatnonzero(self.is_visible & self.concepts.is_tested & ~is_discovered)
        candidates = candidates[np.lexsort((-influences[candidates], ~is_significant[candidates]))]
        count = max(is_significant[candidates].sum(), _MIN_CONCEPTS - is_discovered.sum())
        influential = candidates[: min(count, _MAX_OTHER_CONCEPTS)].tolist()
        contributors = self.list_top_contributors(row)
        return sorted({*np.flatnonzero(is_discovered).tolist(), *influential, *contributors})

    def list_top_contributors(self, row: int) -> list[int]:
        """Return the concepts with the largest mean contributions of either sign, skipping none."""
        magnitudes = abs(self.contributions[row]) * self.is_visible
        count = np.clip(is_noticeable(magnitudes).sum(), _MIN_CONCEPTS, _MAX_CONTRIBUTORS)
        return find_top_indices(magnitudes, int(count))

    def get_card(self, label: int) -> Json:
        """Return the relevant concepts of class `label`, and its images' prediction counts.

        `breakdown` splits the class's mean logit, and its first `top_count` concepts are listed.
        """
        row, gallery = self.concepts.get_class_row(label), self.concepts.gallery
        images = gallery.index.photos if gallery else ()
        indices = self.concepts.class_images.get(label, ())
        breakdown, bundle = None, self.concepts.bundle
        if logits := [pair[0] for index in indices if (pair := images[index].logits)]:
            means, baseline = self.contributions[row] * self.is_visible, bundle.arrays.cavs.baseline
            breakdown = build_breakdown(
                bundle, means, float(np.mean(logits)), float(baseline[label])
            )
        return {
            "label": label,
            "breakdown": breakdown,
            "top_count": len(self.list_top_contributors(row)),
            "concepts": [self.get_entry(row, c) for c in self.list_relevant_concepts(label)],
            "predictions": Counter(images[index].predicted for index in indices),
        }

    def list_class_entries(self, concept: int) -> list[Json]:
        """Return the entries of the classes where `concept` has its largest significant effects."""
        if not self.concepts.is_tested[concept]:
            return []
        is_significant = self.tcav.q_value[:, concept] <= MAX_Q_VALUE
        rows = []
        for values in (self.tcav.influence, self.contributions):
            rows += find_top_indices(abs(values[:, concept]) * is_significant, _MAX_LISTED_CLASSES)
        return [self.get_entry(row, concept) for row in dict.fromkeys(rows)]

    def list_cluster_entries(self, group: int) -> list[Json]:
        """Return the main entry of each visible concept in the cluster `group`."""
        concepts = np.flatnonzero((self.concepts.groups == group) & self.is_visible).tolist()
        return [entry for entry in map(self.get_main_entry, concepts) if entry]

    def merge_gallery_rows(self, contributions: Array) -> Array:
        """Merge `contributions` `(images, concepts)`. Concepts that are not visible get zero."""
        gallery = self.concepts.require_gallery()
        merged = gallery.merge_contributions(self.merger, contributions.astype(np.float32))
        return np.asarray(merged * self.is_visible)
