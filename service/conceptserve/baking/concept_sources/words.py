"""Concepts from words, whose regions the labeller marks in each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage
from conceptserve.baking.stages.labeling import ConceptSource, Labels
from conceptserve.baking.stages.learner import ConceptLearner, FitResult
from conceptserve.baking.store import StoredActivations
from conceptserve.bundle.manifest import DroppedConcept
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.annotation.details import find_details
from conceptserve.methods.annotation.words import PRESENCE_THRESHOLD
from conceptserve.methods.concept import Concept
from conceptserve.methods.detection.maps import MapReadout, SqrtGrids
from conceptserve.methods.grids import upsample_grid
from conceptserve.methods.locations import normalize_heatmaps
from conceptserve.sources.config import NameRules
from conceptserve.sources.labeller import vocabulary
from conceptserve.sources.labeller.model import Labeller, LabellerInput
from conceptserve.sources.labeller.vocabulary import Word, normalize_phrase
from conceptserve.sources.labeller.word_finder import WordFinder, index_detail_groups

_MIN_SCORED_PRESENCE = 0.002
_CENTERING_SAMPLE_SIZE = 256
_HAS_EXAMPLES_REASON = "examples of it were given, and are used instead"


def create_labeller_input(
    context: WorkerContext, image: BakeImage, stored: StoredActivations
) -> LabellerInput:
    return LabellerInput(stored.thumbnail, partial(image.load_pixels, context))


def run_labeller(
    runner: ShardRunner, labeller: Labeller, images: list[BakeImage], custom_words: Sequence[Word]
) -> WordFinder:
    """Run `labeller` on the `images` that are not in its store, and fit a `WordFinder`."""
    label = partial(_label_shard, labeller)
    shard_size = 4 if runner.context.inference.device_engine is None else 64
    for _ in runner.map("Running the labeller", label, images, shard_size):
        pass
    sample = _embed_regions(labeller, runner.context, images[:_CENTERING_SAMPLE_SIZE])
    finder = WordFinder.from_words(labeller, custom_words, sample, runner.progress)
    return finder.fit(sample, runner.progress)


def _label_shard(labeller: Labeller, context: WorkerContext, shard: list[BakeImage]) -> None:
    _embed_regions(labeller, context, shard)


def _embed_regions(
    labeller: Labeller, context: WorkerContext, images: list[BakeImage]
) -> list[Array]:
    stored = (image.read_activations(context) for image in images)
    inputs = map(partial(create_labeller_input, context), images, stored)
    return labeller.embed_regions(list(inputs))


@dataclass(frozen=True)
class WordSource(ConceptSource):
    """A `ConceptSource` for a subset of `finder.words`. The other words act as distractors."""

    finder: WordFinder
    word_indices: Array
    """The index in `finder.words` of each concept."""
    guide_maps: MapReadout | None = None
    """Maps from a first fit, whose finer grid sharpens the labeller's regions."""

    def label(self, context: WorkerContext, image: BakeImage, stored: StoredActivations) -> Labels:
        (scores,) = self.finder([create_labeller_input(context, image, stored)])
        presence = scores.presence[self.word_indices]
        present = np.flatnonzero(presence >= PRESENCE_THRESHOLD)
        scored = np.flatnonzero(presence >= _MIN_SCORED_PRESENCE)
        regions = scores.compute_heatmaps(self.word_indices[present]).transpose(1, 2, 0)
        masks = upsample_grid(regions, stored.early_features.shape[:2]).transpose(2, 0, 1)
        if (guide := self.guide_maps) is not None and present.size:
            grids = SqrtGrids.from_features(stored.features, stored.early_features)
            maps = grids.compute_maps(guide.weights[:, present], guide.bias[present])
            masks = masks * (np.square(normalize_heatmaps(maps.transpose(2, 0, 1))) + 1e-3)
        masks = masks / masks.max(axis=(1, 2), keepdims=True)
        return Labels(present, masks, presence[present], scored, np.sqrt(presence[scored]))


def fit_word_concepts(
    learner: ConceptLearner,
    finder: WordFinder,
    words: Sequence[Word],
    images: list[BakeImage],
    others: FitResult,
) -> FitResult:
    """Fit the `words` that occur in `images` and do not duplicate a concept of `others`."""
    recipe, settings = learner.recipe, learner.recipe.labeller
    detectors = recipe.detectors.model_copy(update={"presence_penalty": settings.presence_penalty})
    learner = replace(learner, recipe=recipe.model_copy(update={"detectors": detectors}))
    # Colors are excluded, so that the color orange does not suppress the fruit.
    other_concepts = [concept for concept in others.concepts if concept.key not in COLORS]
    labeled_names = {normalize_phrase(c.name) for c in other_concepts if not c.is_discovered}
    custom = [word for word in words if word.is_custom]
    dropped = [
        DroppedConcept.from_concept(word.to_concept(), _HAS_EXAMPLES_REASON)
        for word in custom
        if normalize_phrase(word.name) in labeled_names
    ]
    positions = {word: i for i, word in enumerate(finder.words)}
    words = [w for w in words if w in positions and normalize_phrase(w.name) not in labeled_names]
    indices = np.array([positions[word] for word in words], int)
    concepts = [finder.words[i].to_concept() for i in indices]
    min_samples = settings.min_samples or recipe.min_samples
    source = WordSource(concepts, finder, indices, min_samples=min_samples)
    contrasts = learner.measure(source, images).contrasts
    covariance = learner.background.covariance
    *_, guide_maps = contrasts.solve(np.arange(len(words)), covariance, detectors.map_penalty)
    result = learner.fit(replace(source, guide_maps=guide_maps), images, len(other_concepts))
    if (table := result.table) is None:
        return FitResult(None, dropped + result.dropped)
    if finder.details:
        table = assign_detail_groups(table)
    custom_ids = {word.to_concept().id for word in custom}
    reasons = _find_drop_reasons(table, custom_ids, others.table, settings.max_overlap)
    dropped += [DroppedConcept.from_concept(table.concepts[i], reasons[i]) for i in sorted(reasons)]
    dropped += result.dropped
    if not (columns := [i for i in range(len(table.concepts)) if i not in reasons]):
        return FitResult(None, dropped)
    table = table.take(columns)
    concepts = _apply_name_rules(table.concepts, recipe.names, other_concepts)
    return FitResult(table.with_concepts(concepts), dropped)


def assign_detail_groups(table: ConceptTable) -> ConceptTable:
    """Set `whole_of` and `detail_of` on the concepts of `table`, by their names."""
    concepts = table.concepts
    wholes, details = index_detail_groups([concept.name for concept in concepts])
    details &= [concept.category in vocabulary.DETAIL_CATEGORIES for concept in concepts]
    wholes &= [concept.key not in COLORS for concept in concepts]
    grouped = [
        concept.replace(whole_of=_list_indices(is_whole), detail_of=_list_indices(is_detail))
        for concept, is_whole, is_detail in zip(concepts, wholes.T, details.T, strict=True)
    ]
    return table.with_concepts(grouped)


def _list_indices(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def _apply_name_rules(
    words: Sequence[Concept], rules: NameRules, other_concepts: Sequence[Concept]
) -> list[Concept]:
    """Rename `words` by `rules`. Words that get the same name become members of one concept."""
    keys = [rules.translate(concept.key) for concept in words]
    id_by_name = {c.name: c.id for c, key in zip(words, keys, strict=True) if key == c.key}
    id_by_name |= {concept.name: concept.id for concept in other_concepts}
    renamed = []
    for concept, key in zip(words, keys, strict=True):
        if key and key != concept.key:
            target_id = id_by_name.setdefault(key.name, concept.id)
            if target_id == concept.id:
                concept = concept.replace(name=key.name, phrase=None)
            else:
                concept = concept.replace(merged_into=target_id)
        renamed.append(concept)
    return renamed


def _find_drop_reasons(
    table: ConceptTable, custom_ids: set[str], other_table: ConceptTable | None, max_overlap: float
) -> dict[int, str]:
    """Return a reason, by column, for each undetectable word and duplicate built-in word."""
    words = table.concepts
    reasons = {i: "the layer cannot detect it" for i, c in enumerate(words) if not c.detectable}
    joined = table.join(other_table) if other_table else table
    overlaps = table.arrays.cavs.vectors @ joined.arrays.cavs.vectors.T
    # The earlier layers locate a part, even if this layer hardly tells it from its whole.
    has_detail = find_details(joined.concepts)
    overlaps[(has_detail | has_detail.T)[: len(words)]] = 0
    is_retained = np.array([concept.detectable for concept in joined.concepts])
    is_retained[: len(words)] &= [concept.id in custom_ids for concept in words]
    for column in np.argsort([-concept.samples for concept in words], kind="stable").tolist():
        if column not in reasons and not is_retained[column]:
            nearest = int((overlaps[column] * is_retained).argmax())
            if is_retained[nearest] and overlaps[column, nearest] > max_overlap:
                reasons[column] = f"the layer sees it as {joined.concepts[nearest].name}"
            else:
                is_retained[column] = True
    return reasons
