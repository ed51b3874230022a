"""Collecting what a discovered concept is named from: its regions, and mosaics of their crops."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from conceptserve.baking.concept_sources.discovery import Discovery
from conceptserve.baking.concept_sources.words import create_labeller_input
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage
from conceptserve.baking.stages.labeling import ConceptSource
from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.appearance import Appearance, measure_appearances
from conceptserve.methods.annotation.mosaics import (
    TILE_COUNT,
    CropBox,
    create_mosaic,
    find_crop_box,
)
from conceptserve.methods.annotation.names import (
    MASK_EXPONENT,
    MIN_TEST_IMAGES,
    NAMING_IMAGE_COUNT,
    ImageRegion,
)
from conceptserve.methods.annotation.words import LABELLER_GRID
from conceptserve.methods.grids import compute_cell_coverage
from conceptserve.methods.tasks import get_task, predict_labels
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.word_finder import WordFinder

_REGIONS_PER_CLASS = 10
# A concept's mosaics take two passes of the labeller, so they add a sixth to its passes.
_IMAGES_PER_MOSAIC_CONCEPT, _MIN_MOSAIC_CONCEPTS = 12, 20


class ConceptRegion(NamedTuple):
    """One concept's region in one image."""

    scores: ImageRegion
    embedding: Array
    """The mean of the labeller's cell embeddings in the region."""
    appearance: Appearance
    box: CropBox
    image_hash: int
    classes: tuple[int, ...]
    """The classes that the model predicts for the image."""


@dataclass
class NameEvidence:
    """One concept's strongest regions, strongest first. Even ones select; odd ones validate."""

    regions: list[ConceptRegion] = field(default_factory=list)
    class_regions: dict[int, list[ConceptRegion]] = field(default_factory=dict)
    mosaics: Array | None = None
    """(2, 1 + cells, dimensions): the embeddings of a mosaic of even regions and one of odd."""

    def add(self, region: ConceptRegion) -> None:
        self.regions = _select_strongest([*self.regions, region], NAMING_IMAGE_COUNT)
        for label in region.classes:
            regions = [*self.class_regions.get(label, ()), region]
            self.class_regions[label] = _select_strongest(regions, _REGIONS_PER_CLASS)

    @property
    def can_validate(self) -> bool:
        return len(self.regions) >= 2 * MIN_TEST_IMAGES


def _select_strongest(regions: Sequence[ConceptRegion], count: int) -> list[ConceptRegion]:
    return sorted(regions, key=lambda region: -region.scores.strength)[:count]


def merge_class_regions(members: Sequence[NameEvidence]) -> dict[int, list[ConceptRegion]]:
    """Return the strongest regions of all `members` in each class."""
    merged: dict[int, list[ConceptRegion]] = defaultdict(list)
    for member in members:
        for label, regions in member.class_regions.items():
            merged[label] = _select_strongest([*merged[label], *regions], _REGIONS_PER_CLASS)
    return merged


def collect_evidence(
    runner: ShardRunner, finder: WordFinder, discovery: Discovery
) -> tuple[dict[str, NameEvidence], Array]:
    """Return the evidence by concept id, and each word's mean probability in all cells."""
    evidence: dict[str, NameEvidence] = defaultdict(NameEvidence)
    base_rates = np.zeros(len(finder.words))
    measure = partial(_measure_regions, finder, discovery.source)
    for regions, means in runner.map_items("Naming concepts", measure, discovery.images):
        base_rates += means / len(discovery.images)
        for concept_id, region in regions:
            evidence[concept_id].add(region)
    return dict(evidence), base_rates


def add_mosaics(
    runner: ShardRunner,
    labeller: Labeller,
    images: Sequence[BakeImage],
    ranked_evidence: Sequence[NameEvidence],
) -> None:
    """Set `mosaics` on the first of `ranked_evidence`, in proportion to the number of `images`."""
    count = max(_MIN_MOSAIC_CONCEPTS, len(images) // _IMAGES_PER_MOSAIC_CONCEPT)
    selected = [evidence for evidence in ranked_evidence if evidence.can_validate][:count]
    images_by_hash = {image.sample_hash: image for image in images}
    jobs = [
        [(images_by_hash[r.image_hash], r.box) for r in evidence.regions[half::2][:TILE_COUNT]]
        for evidence in selected
        for half in (0, 1)
    ]
    embed = partial(_embed_mosaic, labeller)
    embeddings = runner.map_items("Labelling their patches", embed, jobs, shard_size=2)
    for evidence in selected:
        evidence.mosaics = np.stack([next(embeddings), next(embeddings)])


def _embed_mosaic(
    labeller: Labeller, context: WorkerContext, crops: list[tuple[BakeImage, CropBox]]
) -> Array:
    tiles = [(image.load_pixels(context), box) for image, box in crops]
    mosaic = create_mosaic(tiles, labeller.input_size)
    return labeller.embed_regions([LabellerInput.from_window(mosaic)])[0]


def _measure_regions(
    finder: WordFinder, source: ConceptSource, context: WorkerContext, image: BakeImage
) -> tuple[list[tuple[str, ConceptRegion]], Array]:
    """Return (concept id, region) pairs, and the mean word probabilities of the image's cells."""
    stored = image.read_activations(context, early_features=True)
    labels = source.label(context, image, stored)
    (embeddings,) = finder.labeller.embed_regions([create_labeller_input(context, image, stored)])
    scores, weights = finder.score(embeddings), labels.masks**MASK_EXPONENT
    cell_masks = compute_cell_coverage(labels.masks, LABELLER_GRID)
    appearances = measure_appearances(stored.thumbnail, weights)
    classes, regions = _predict_classes(context, stored.logits), []
    for row, column in enumerate(labels.present):
        mask = cell_masks[row].ravel()
        region = ConceptRegion(
            ImageRegion.from_scores(scores, mask, float(labels.confidence[row])),
            np.average(embeddings[1:], axis=0, weights=mask**MASK_EXPONENT),
            appearances[row],
            find_crop_box(weights[row]),
            image.sample_hash,
            classes,
        )
        regions.append((source.concepts[column].id, region))
    return regions, scores.cells.mean(axis=0)


def _predict_classes(context: WorkerContext, logits: Array) -> tuple[int, ...]:
    match get_task(context.spec):
        case "single_label":
            return (int(logits.argmax()),)
        case "multi_label":
            return tuple(np.flatnonzero(predict_labels(logits)).tolist())
    return ()
