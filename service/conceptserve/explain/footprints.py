"""Activation maps of a bundle's discovered concepts, for matching them with another model's."""

import numpy as np

from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.methods.discovery.matching import FOOTPRINT_GRID, Footprint
from conceptserve.methods.grids import compute_cell_coverage
from conceptserve.models.spec import ModelSpec


class FootprintReader:
    """Computes footprints of the discovered concepts only, including merged and hidden ones."""

    def __init__(self, spec: ModelSpec, table: ConceptTable) -> None:
        columns = np.flatnonzero([concept.is_discovered for concept in table.concepts])
        discovered = table.take(columns)
        self.concepts = discovered.concepts
        restored = {"hidden": False, "merged_into": None, "detectable": True}
        table = discovered.with_concepts([concept.replace(**restored) for concept in self.concepts])
        self._scorer = ConceptScorer(spec, table, None, like=np.zeros(0))

    def __call__(self, features: Array, early_features: Array) -> Footprint:
        """Return one image's footprint. Both arguments have shape (height, width, channels)."""
        detections = self._scorer.detect(features[None], early_features[None])
        columns = np.flatnonzero(detections.is_detected[0])
        maps = self._scorer.compute_maps(detections, columns[None])[0].clip(min=0)
        coverage = compute_cell_coverage(maps, FOOTPRINT_GRID)
        return Footprint(columns, coverage.reshape(len(columns), np.prod(FOOTPRINT_GRID)))
