"""The stages that turn one source's labels into concepts. Baking and teaching both run them."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from conceptserve.baking.inputs import SkippedFiles
from conceptserve.baking.runner import ShardRunner
from conceptserve.baking.stages.background import Background, sample_random_pools
from conceptserve.baking.stages.detectors import fit_detectors
from conceptserve.baking.stages.images import BakeImage, deduplicate_images
from conceptserve.baking.stages.labeling import (
    ConceptSource,
    ConceptStats,
    TrainingSample,
    measure_regions,
)
from conceptserve.baking.stages.taught_detectors import MIN_CLASS_IMAGES, TaughtDetectorFitter
from conceptserve.baking.stages.tcav import fit_cavs, run_tcav
from conceptserve.bundle.arrays import BundleArrays
from conceptserve.bundle.manifest import DroppedConcept
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.methods import tcav
from conceptserve.methods.concept import Concept, ConceptKind
from conceptserve.methods.detection.detectors import Detectors
from conceptserve.methods.detection.training import DetectorQuality
from conceptserve.methods.filters import FilterLists

# Words and discovered concepts form correlated groups, so no single one needs a tiny p-value.
_MAX_GROUPED_DRAWS = 10_000


@dataclass(frozen=True)
class FitResult:
    """The fitted and the dropped concepts of one or more sources. `+` concatenates two results."""

    table: ConceptTable | None = None
    dropped: list[DroppedConcept] = field(default_factory=list)
    recalls: dict[str, float | None] = field(default_factory=dict)
    """`DetectorQuality.recall`, by concept id."""

    @property
    def concepts(self) -> tuple[Concept, ...]:
        return self.table.concepts if self.table else ()

    def __add__(self, other: "FitResult") -> "FitResult":
        table = self.table.join(other.table) if self.table and other.table else None
        dropped, recalls = self.dropped + other.dropped, self.recalls | other.recalls
        return FitResult(table or self.table or other.table, dropped, recalls)


@dataclass(frozen=True)
class ConceptLearner:
    """Learns the concepts of each source against one background and one set of classes."""

    runner: ShardRunner
    background: Background
    classes: dict[int, list[BakeImage]]
    recipe: Recipe
    skips: SkippedFiles

    def measure(self, source: ConceptSource, images: list[BakeImage]) -> ConceptStats:
        """Label `images` with `source`, and accumulate the activations of each concept."""
        stats = ConceptStats(len(source.concepts), self.runner.context.spec.split, self.recipe)
        results = self.runner.map_items("Reading labels", partial(measure_regions, source), images)
        skipped = []
        for image, result in zip(images, results, strict=True):
            if isinstance(result, str):
                skipped.append((str(image.source.image), result))
            else:
                stats.add(image, result)
        annotated_count = sum(any(e.annotations for e in image.examples) for image in images)
        self.skips.add("the data sets with regions", annotated_count, skipped)
        return stats

    def fit(self, source: ConceptSource, images: list[BakeImage], other_count: int) -> FitResult:
        """Fit and test the concepts of `source` that have enough examples in `images`.

        `other_count` is the number of other concepts in the bundle: more concepts need more draws.
        """
        runner, background, recipe = self.runner, self.background, self.recipe
        stats = self.measure(source, images)
        counts, minimum = stats.moments.counts, source.min_samples
        dropped = [
            DroppedConcept.from_concept(concept, f"{count} of the {minimum} examples needed")
            for concept, count in zip(source.concepts, counts, strict=True)
            if count < minimum
        ]
        if not (indices := np.flatnonzero(counts >= minimum)).size:
            return FitResult(None, dropped)

        pools = sample_random_pools(runner, background, np.array(stats.region_weights))
        cavs = fit_cavs(stats, indices, background.mean, pools, recipe)
        if source.vectors is not None:
            cavs = replace(cavs, vectors=source.vectors[indices])
        draw_count = tcav.get_default_draw_count(other_count + len(indices))
        if all(concept.kind is not ConceptKind.ANNOTATED for concept in source.concepts):
            draw_count = min(draw_count, _MAX_GROUPED_DRAWS)
        results = run_tcav(runner, self.classes, cavs, recipe.tcav.draws or draw_count, recipe)

        samples = source.create_samples(stats.images, recipe.detectors.folds)
        detectors, qualities = self._fit_detectors(source, stats, indices, samples)
        concepts, is_whole_image = [], stats.contrasts.is_whole_image(indices)
        for i, is_whole, quality in zip(indices.tolist(), is_whole_image, qualities, strict=True):
            concept, extent = source.concepts[i], "image" if is_whole else "region"
            fields = {name: value for name, value in vars(quality).items() if name != "recall"}
            concept = concept.replace(samples=int(counts[i]), extent=extent, **fields)
            is_local = concept.heat == "detector" and not is_whole
            concepts.append(concept.replace(heat="local") if is_local else concept)
        moments = stats.moments.estimate_moments(indices)
        filters = FilterLists.from_moments(*moments, *recipe.filters.lengths)
        vectors = tcav.ConceptVectors(cavs.vectors, background.mean, background.baseline)
        arrays = BundleArrays(filters, vectors, results, detectors)
        recalls = {c.id: quality.recall for c, quality in zip(concepts, qualities, strict=True)}
        return FitResult(ConceptTable(tuple(concepts), arrays), dropped, recalls)

    def _fit_detectors(
        self,
        source: ConceptSource,
        stats: ConceptStats,
        indices: Array,
        samples: list[TrainingSample],
    ) -> tuple[Detectors, list[DetectorQuality]]:
        runner, background, recipe = self.runner, self.background, self.recipe
        # The class images may show a taught concept too.
        if all(concept.taught for concept in source.concepts):
            class_count = len(deduplicate_images(*self.classes.values()))
            if class_count >= MIN_CLASS_IMAGES:
                fitter = TaughtDetectorFitter(runner, background, self.classes, recipe)
                return fitter.fit(source, stats, indices, samples)
        return fit_detectors(runner, stats, indices, samples, background, recipe.detectors)
