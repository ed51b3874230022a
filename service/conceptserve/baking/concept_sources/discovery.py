"""Unsupervised discovery of concepts in the activations of the class images."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain, compress

import numpy as np
from PIL import Image

from conceptserve.baking.runner import WorkerContext
from conceptserve.baking.stages.gallery import SegmentCrop, SegmentCrops
from conceptserve.baking.stages.images import BakeImage, deduplicate_images
from conceptserve.baking.stages.labeling import ConceptSource, Labels
from conceptserve.baking.stages.learner import ConceptLearner, FitResult
from conceptserve.baking.stages.tcav import ClassSample
from conceptserve.baking.store import StoredActivations
from conceptserve.bundle.gallery import Box
from conceptserve.bundle.manifest import DroppedConcept
from conceptserve.bundle.recipe import DiscoverySettings
from conceptserve.core.arrays import Array
from conceptserve.methods.concept import (
    DISCOVERED_CATEGORY,
    Concept,
    ConceptKey,
    compute_concept_id,
)
from conceptserve.methods.contributions import MAX_BASIS, solve_batched_nnls
from conceptserve.methods.discovery import dictionary, segments
from conceptserve.methods.grids import flatten_grid, upsample_grid
from conceptserve.methods.locations import normalize_heatmaps
from conceptserve.methods.tasks import NO_LABEL, get_output_noun
from conceptserve.methods.tcav import ClassResults
from conceptserve.sources.dataset import MASK_SHAPE

_STRONG_INFLUENCE_RATIO, _MIN_INFLUENCE_RATIO = 0.5, 0.02
# An atom is present if it dominates a cell with this fraction of its typical peak. A nonzero
# coefficient is not enough: any atom has a small one in a quarter of other classes' images.
_PRESENCE_THRESHOLD = 0.3
_MASK_THRESHOLD = 0.5
_STAGE_TITLE = "Discovering concepts"


@dataclass(frozen=True)
class AtomSource(ConceptSource):
    """A `ConceptSource` for dictionary atoms. An image's labels come from its coefficients."""

    peaks: Array
    reference: Array
    vectors: Array = field(kw_only=True)

    def label(self, context: WorkerContext, image: BakeImage, stored: StoredActivations) -> Labels:
        projections = (flatten_grid(stored.features) - self.reference) @ self.vectors.T
        basis = np.sort(np.argsort(-projections.max(axis=0) / self.peaks)[:MAX_BASIS])
        gram = self.vectors[basis] @ self.vectors[basis].T
        coefficients = solve_batched_nnls(gram[None], projections[None, :, basis])[0]
        dominant = dictionary.select_largest_projection(projections[:, basis])
        strengths = np.tanh((dominant * (coefficients > 1e-3)).max(axis=0) / self.peaks[basis])
        is_present = strengths >= _PRESENCE_THRESHOLD
        grid = coefficients[:, is_present].reshape(*stored.features.shape[:2], -1)
        grid = upsample_grid(grid, stored.early_features.shape[:2])
        heatmaps = normalize_heatmaps(grid.transpose(2, 0, 1))
        masks = heatmaps * (heatmaps >= _MASK_THRESHOLD)
        return Labels(basis[is_present], masks, strengths[is_present], basis, strengths)


@dataclass(frozen=True)
class SegmentSource(ConceptSource):
    """A `ConceptSource` for clusters of segments."""

    grids: Mapping[int, Sequence[tuple[int, bytes]]]
    """By `sample_hash`, for each class of the image: its first concept and packed cluster grid."""

    def label(self, context: WorkerContext, image: BakeImage, stored: StoredActivations) -> Labels:
        concepts, masks = [], []
        for offset, packed in self.grids[image.sample_hash]:
            grid = np.frombuffer(zlib.decompress(packed), np.int8).reshape(MASK_SHAPE)
            clusters = np.unique(grid[grid >= 0]).astype(int)
            concepts.append(offset + clusters)
            masks.append(grid == clusters[:, None, None])
        return Labels.from_masks(np.concatenate(concepts), np.concatenate(masks).astype("f"))


@dataclass(frozen=True)
class Discovery:
    """The discovered concepts, before `ConceptLearner` fits them."""

    source: ConceptSource
    images: list[BakeImage]
    """The class images that discovery used."""
    crops: SegmentCrops = field(default_factory=dict)


def discover_concepts(learner: ConceptLearner) -> Discovery:
    """Discover the concepts of each class, with placeholder names such as "cat #1"."""
    runner, settings, seed = learner.runner, learner.recipe.discovery, learner.recipe.seed
    samples = [
        (label, group[: settings.photos])
        for label, images in learner.classes.items()
        if label != NO_LABEL
        for group in _split_by_output(runner.context, label, images)
    ]
    distinct = deduplicate_images(*(images for _, images in samples))
    spec, counts = runner.context.spec, Counter[int]()

    def create_concept(label: int, content: bytes, heat_kind: str) -> Concept:
        counts[label] += 1
        name = f"{spec.classes.get_unique_label(label)} #{counts[label]}"
        key = ConceptKey(DISCOVERED_CATEGORY, name)
        # The id depends on `content`, so another concept with the same name never reuses it.
        concept_id = compute_concept_id(f"{spec.weights_digest} {key}".encode() + content)
        fields = {"id": concept_id, "found_in": label, "unnamed": True, "heat": heat_kind}
        return Concept.model_validate(key._asdict() | fields)

    if settings.method == "dictionary":
        reference = learner.background.mean
        fit = partial(_fit_atoms, settings, seed, reference)
        class_atoms = runner.map_items(_STAGE_TITLE, fit, samples, shard_size=1)
        atoms = dictionary.merge_duplicate_atoms(list(chain(*class_atoms)))
        atoms.sort(key=lambda atom: atom.label)
        concepts = [create_concept(a.label, a.vector.tobytes(), "coefficient") for a in atoms]
        vectors, peaks = np.array([a.vector for a in atoms]), np.array([a.peak for a in atoms])
        return Discovery(AtomSource(concepts, peaks, reference, vectors=vectors), distinct)

    concepts, crops = [], {}
    grids: dict[int, list[tuple[int, bytes]]] = {}
    cluster = partial(_cluster_segments, settings, seed)
    results = runner.map_items(_STAGE_TITLE, cluster, samples, shard_size=1)
    for (label, images), (packed, clusters) in zip(samples, results, strict=True):
        for image, grid in zip(images, packed, strict=True):
            grids.setdefault(image.sample_hash, []).append((len(concepts), grid))
        for members in clusters:
            concepts.append(create_concept(label, repr(members).encode(), "projection"))
            crops[concepts[-1].id] = members
    return Discovery(SegmentSource(concepts, grids), distinct, crops)


def _split_by_output(
    context: WorkerContext, label: int, images: list[BakeImage]
) -> list[list[BakeImage]]:
    """Split a regression output's images at the median value. A class is not split."""
    if context.spec.output != "regression":
        return [images]
    values = np.array([image.read_activations(context).logits[label] for image in images])
    is_upper = values > np.median(values)
    return [list(compress(images, mask)) for mask in (is_upper, ~is_upper) if mask.any()]


def fit_discovered_concepts(
    learner: ConceptLearner, discovery: Discovery, other_count: int
) -> FitResult:
    """Fit the concepts, keep those that influence a class, and apply the recipe's [names]."""
    if not discovery.source.concepts:
        return FitResult()
    result = learner.fit(discovery.source, discovery.images, other_count)
    if (table := result.table) is None:
        return result
    source_classes = np.array([concept.found_in for concept in table.concepts])
    tcav, spec = table.arrays.tcav, learner.runner.context.spec
    if spec.output == "regression":
        # A concept that lowers a value explains it as much as one that raises it.
        tcav = replace(tcav, influence=abs(tcav.influence))
    is_influential = _is_influential(tcav, source_classes, learner.recipe.discovery.max_q_value)
    columns, concepts = [], []
    for column, concept in enumerate(table.concepts):
        if not is_influential[column]:
            reason = f"it matters to no {get_output_noun(spec)}"
            result.dropped.append(DroppedConcept.from_concept(concept, reason))
        elif key := learner.recipe.names.translate(concept.key):
            columns.append(column)
            concepts.append(concept.replace(name=key.name, unnamed=key == concept.key))
            if concept.heat == "coefficient":
                # Its coefficients locate it, regardless of the detector's quality.
                concepts[-1] = concepts[-1].replace(detectable=True)
    return replace(result, table=table.take(columns).with_concepts(concepts) if columns else None)


def _is_influential(tcav: ClassResults, source_classes: Array, max_q_value: float) -> Array:
    """Mask the concepts that are significant for any class or strong for their source class."""
    at_source = np.where(tcav.classes[:, None] == source_classes, tcav.influence, 0)
    is_strong = at_source >= _STRONG_INFLUENCE_RATIO * at_source.max(axis=1, keepdims=True)
    min_influence = _MIN_INFLUENCE_RATIO * tcav.influence.max(axis=1, keepdims=True).clip(min=0)
    is_significant = (tcav.q_value <= max_q_value) & (tcav.influence > min_influence)
    return np.asarray((is_significant | (is_strong & (at_source > 0))).any(axis=0))


def _fit_atoms(
    settings: DiscoverySettings, seed: int, mean: Array, context: WorkerContext, sample: ClassSample
) -> list[dictionary.Atom]:
    label, images = sample
    grids = (image.read_activations(context).features for image in images)
    offsets = np.array(list(map(flatten_grid, grids))) - mean
    min_images = math.ceil(settings.min_photo_share * len(images))
    rng = np.random.default_rng([seed, label])
    return dictionary.fit_atoms(offsets, label, settings.concepts, min_images, rng)


def _cluster_segments(
    settings: DiscoverySettings, seed: int, context: WorkerContext, sample: ClassSample
) -> tuple[list[bytes], list[list[SegmentCrop]]]:
    """Return each image's compressed cluster grid, and each cluster's most central segments."""
    _, images = sample
    thumbnails = (image.read_activations(context).thumbnail for image in images)
    masks = [segments.compute_segments(thumbnail, settings.scales) for thumbnail in thumbnails]
    embeddings = np.concatenate(list(map(partial(_embed_crops, context), images, masks)))
    image_ids = np.repeat(np.arange(len(images)), list(map(len, masks)))
    min_images = math.ceil(settings.min_photo_share * len(images))
    clusters = segments.cluster_segments(embeddings, image_ids, settings.concepts, min_images, seed)
    image_labels = (clusters.labels[image_ids == i] for i in range(len(images)))
    grids = map(segments.assign_pixel_clusters, masks, image_labels)
    all_masks, crops = list(chain(*masks)), []
    for cluster in range(clusters.labels.max() + 1):
        members = np.flatnonzero(clusters.labels == cluster)
        members = members[np.argsort(clusters.distances[members], kind="stable")]
        # Put the nearest segment of each image first, so that a few images do not supply all.
        nearest = np.sort(np.unique(image_ids[members], return_index=True)[1])
        selected = [*members[nearest], *np.delete(members, nearest)][: settings.patches]
        crops.append([(images[image_ids[i]].sample_hash, _get_box(all_masks[i])) for i in selected])
    return [zlib.compress(grid.astype(np.int8).tobytes()) for grid in grids], crops


def _get_box(mask: Array) -> Box:
    image = Image.fromarray(mask)
    return tuple(np.divide(image.getbbox() or 0, image.size * 2).round(4).tolist())


def _embed_crops(context: WorkerContext, image: BakeImage, masks: Array) -> Array:
    pixels, rows = image.load_pixels(context), []
    for batch in batched(masks, context.batcher.size):
        crops = np.stack([segments.crop_segment(pixels, mask) for mask in batch])
        rows += [segments.embed_crop(features) for features in context.engine.run(crops).features]
    return np.array(rows)
