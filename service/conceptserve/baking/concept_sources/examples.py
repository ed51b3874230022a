"""Concepts from examples: datasets with masks, directories, colors and taught examples."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.runner import WorkerContext
from conceptserve.baking.stages.images import BakeImage, DownscaledImage
from conceptserve.baking.stages.labeling import ConceptScope, ConceptSource, Labels, TrainingSample
from conceptserve.baking.store import StoredActivations
from conceptserve.bundle.edits import TaughtConcept
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.taught_examples import MIN_EXAMPLES
from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.colors import COLORS, find_color_regions
from conceptserve.methods.concept import Concept, ConceptKey
from conceptserve.sources.dataset import MASK_SHAPE
from conceptserve.sources.labeller.vocabulary import get_concept_phrase

_MOSAICS_PER_EXAMPLE = 3
_MAX_MOSAIC_EXAMPLES = 50


@dataclass(frozen=True)
class ExampleSource(ConceptSource):
    """A `ConceptSource` that reads `BakeImage.examples`."""

    index_by_key: Mapping[ConceptKey, int]
    """The index in `concepts` for each key that the examples use."""
    open_world: frozenset[ConceptKey]
    """Concepts that are assumed to be absent from the reference images."""
    min_region: int = 1
    has_colors: bool = False

    @classmethod
    def from_datasets(cls, inputs: BakeInputs, recipe: Recipe) -> Self:
        ids = recipe.names.assign_ids(inputs.concept_keys)
        indices = {key: i for i, key in enumerate(ids)}
        renamed = {key: recipe.names.translate(key) for key in inputs.concept_keys}
        return cls(
            [Concept(id=ids[key], **key._asdict(), phrase=get_concept_phrase(key)) for key in ids],
            {key: indices[new_key] for key, new_key in renamed.items() if new_key},
            frozenset().union(*(dataset.open_world for dataset in inputs.datasets.values())),
            recipe.min_region,
            inputs.has_colors,
            min_samples=recipe.min_samples,
        )

    @classmethod
    def from_taught(cls, taught: Sequence[TaughtConcept]) -> Self:
        concepts = [Concept(id=c.key.id, taught=True, **c.model_dump()) for c in taught]
        indices = {concept.key: i for i, concept in enumerate(taught)}
        return cls(concepts, indices, frozenset(indices), min_samples=MIN_EXAMPLES)

    def label(self, context: WorkerContext, image: BakeImage, stored: StoredActivations) -> Labels:
        width, height, orientation = stored.geometry.tolist()
        view = context.spec.preprocessing.compute_view((width, height))
        regions = [example.compute_masks(view, orientation) for example in image.examples]
        if self.has_colors:
            regions.append(find_color_regions(stored.thumbnail, view))
        merged: dict[int, Array] = {}
        for masks_by_key in regions:
            for key, mask in masks_by_key.items():
                if (index := self.index_by_key.get(key)) is not None:
                    merged[index] = mask | merged.get(index, False)
        present = [i for i in sorted(merged) if merged[i].sum() >= self.min_region]
        masks = np.array([merged[i] for i in present], np.float32).reshape(-1, *MASK_SHAPE)
        return Labels.from_masks(np.array(present, np.int32), masks)

    def create_samples(self, images: list[BakeImage], fold_count: int) -> list[TrainingSample]:
        @cache  # Samples with the same annotations share one set.
        def get_scopes(groups: frozenset[frozenset[ConceptKey]]) -> frozenset[ConceptScope]:
            return frozenset(map(get_scope, groups))

        @cache
        def get_scope(keys: frozenset[ConceptKey]) -> ConceptScope:
            return frozenset(self.index_by_key[key] for key in keys if key in self.index_by_key)

        colors = frozenset(COLORS if self.has_colors else ())
        samples, backgrounds = [], defaultdict(list)
        for image in images:
            implied = (colors, self.open_world) if image.is_reference else (colors,)
            groups = frozenset([*implied, *(example.scope for example in image.examples)])
            samples.append(TrainingSample(image, get_scopes(groups)))
            if image.is_reference and not any(example.image_concepts for example in image.examples):
                backgrounds[image.get_fold(fold_count)].append(image)

        counts: Counter[ConceptKey] = Counter()
        for image in images:
            positive = [e for e in image.examples if self.open_world.intersection(e.image_concepts)]
            # Negative mosaics, without which any blurred patch in a sharp image would be positive.
            blurred = [e for e in image.examples if isinstance(e.image, DownscaledImage)]
            counts.update(keys := {key for example in positive for key in example.image_concepts})
            # Use the same fold, or a held-out mosaic would contain a training image.
            candidates = backgrounds[image.get_fold(fold_count)]
            if candidates and (blurred or any(counts[key] <= _MAX_MOSAIC_EXAMPLES for key in keys)):
                scopes = get_scopes(frozenset(example.scope for example in positive + blurred))
                for i in image.create_rng().integers(0, len(candidates), _MOSAICS_PER_EXAMPLE):
                    samples.append(TrainingSample(image, scopes, candidates[i]))
        return samples
