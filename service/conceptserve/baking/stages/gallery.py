"""The stage that writes the gallery: thumbnails of the class images, with their explanations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import (
    REGRESSION_SAMPLE_FACTOR,
    BakeImage,
    deduplicate_images,
)
from conceptserve.baking.stages.learner import ConceptLearner
from conceptserve.baking.stages.tcav import compute_gradients, get_label_gradients
from conceptserve.bundle import gallery
from conceptserve.bundle.gallery import Box, Gallery, GalleryImage, GalleryIndex, Patch
from conceptserve.bundle.storage import GALLERY_DIRECTORY
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.arrays import Array
from conceptserve.explain.gallery_parts import (
    ConceptLocations,
    FilterExamples,
    encode_thumbnail,
    summarize_filters,
)
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.methods.discovery.grouping import group_concepts
from conceptserve.methods.tasks import NO_LABEL, get_task, predict_labels
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.labeller.model import compute_store_key

type SegmentCrop = tuple[int, Box]
"""An image's `sample_hash`, and the bounding box of a segment in it."""
type SegmentCrops = dict[str, list[SegmentCrop]]
"""Each concept's segments nearest to its centroid, nearest first, by concept id."""


class ClassImage(NamedTuple):
    image: BakeImage
    label: int
    predicted: int | None = None
    """Default: the class with the largest logit."""
    labels: tuple[int, ...] | None = None
    predicted_labels: tuple[int, ...] | None = None
    """As in `GalleryImage`."""


@dataclass(frozen=True)
class _ImageConcepts:
    """The scores of the visible concepts in one image."""

    predicted: int
    logits: tuple[float, float]
    """Of the labeled class and of the predicted class."""
    contribution: Array
    """To the same two classes: (2, concepts)."""
    confidence: Array
    boxes: dict[int, tuple[float, Box]]
    """The strength and the box of each present concept, by concept index."""
    outlined_indices: list[int]
    segments: Array
    """For each pixel, the 1-based position of its concept in `outlined_indices`, or 0."""


class _GalleryRecord(NamedTuple):
    """The data that a new gallery stores for one image."""

    concepts: _ImageConcepts
    entry: GalleryImage
    filter_means: Array
    """Each filter's mean activation."""
    filter_peaks: Array
    jpeg: bytes
    labeller_key: bytes


def write_gallery(
    staging: Path,
    learner: ConceptLearner,
    table: ConceptTable,
    scorer: ConceptScorer,
    crops: SegmentCrops,
    previous: GalleryIndex | None = None,
) -> None:
    """Write the gallery of `learner.classes` to `staging`.

    `crops` replace the default patches. The concepts keep their groups in `previous`, if it is set.
    """
    runner, recipe, settings = learner.runner, learner.recipe, learner.recipe.discovery
    max_per_class = max(recipe.tcav.max_class_photos, settings.photos)
    if not (items := _select_entries(runner.context, learner.classes, max_per_class)):
        return
    (directory := staging / GALLERY_DIRECTORY).mkdir()
    ids = [concept.id for concept in table.visible_concepts]
    filter_count = len(table.arrays.cavs.reference)
    columns = _ConceptColumns(table, range(len(ids)), items, settings.patches, runner.context.spec)
    entry_counts = Counter(item.label for item in items if item.label != NO_LABEL)
    centers = {label: np.zeros(filter_count, np.float32) for label in entry_counts}
    entries, keys, examples = [], [], FilterExamples(filter_count)
    is_discovered = np.array([concept.is_discovered for concept in table.visible_concepts])
    create = partial(_create_record, scorer, is_discovered)
    for i, record in enumerate(runner.map_items("Making the gallery", create, items)):
        concepts, label = record.concepts, record.entry.label
        legend = {value: ids[index] for value, index in enumerate(concepts.outlined_indices, 1)}
        boxes = columns.add(i, label, concepts)
        entries.append(record.entry.model_copy(update={"places": boxes, "segments": legend}))
        gallery.save_images(directory, i, record.jpeg, concepts.segments if legend else None)
        if label != NO_LABEL:
            centers[label] += record.filter_means / entry_counts[label]
        if i in columns.first_entry_indices:
            examples.add(i, record.filter_means, record.filter_peaks)
        keys.append(np.frombuffer(record.labeller_key, np.uint8))

    index_by_hash = {item.image.sample_hash: i for i, item in enumerate(items)}
    patches = columns.get_patches()
    for key, member_ids in table.member_ids.items():
        if key in crops:  # A merged concept alternates between its members' crops.
            rows = zip_longest(*(crops.get(member_id, ()) for member_id in member_ids))
            selected = list(filter(None, chain.from_iterable(rows)))[: settings.patches]
            patches[key] = tuple(Patch(photo=index_by_hash[h], box=box) for h, box in selected)
    if previous:
        groups, scores = previous.groups, previous.silhouettes
    else:
        vectors = table.arrays.cavs.vectors[: len(ids)]
        labels, scores = group_concepts(vectors, settings.grouping, settings.groups, recipe.seed)
        groups = dict(zip(ids, labels.tolist(), strict=True))
    index = GalleryIndex(photos=tuple(entries), patches=patches, groups=groups, silhouettes=scores)
    arrays = columns.to_arrays() | examples.to_arrays(len(columns.first_entry_indices))
    arrays |= {"class_centres": np.array(list(centers.values())), "labeller_keys": np.array(keys)}
    gallery.save_gallery(directory, index, arrays)


def get_entry_name(image: object) -> str:
    """Return the `GalleryImage.file` of a path, or of a reader that formats as one."""
    return "/".join(Path(str(image)).parts[-2:]).encode(errors="replace").decode()


def _select_entries(
    context: WorkerContext, classes: dict[int, list[BakeImage]], max_per_class: int
) -> list[ClassImage]:
    """Return the gallery's entries, in the order that `GalleryIndex` documents."""
    task = get_task(context.spec)
    if task == "regression":
        max_per_class *= REGRESSION_SAMPLE_FACTOR
    samples = {label: images[:max_per_class] for label, images in classes.items()}
    if task != "multi_label":
        return [
            ClassImage(image, label, label if task == "regression" else None)
            for label, images in samples.items()
            for image in images
        ]
    labels = [label for label in classes if label != NO_LABEL]
    hashes = {label: {image.sample_hash for image in classes[label]} for label in labels}
    label_sets, false_positives = {}, []
    false_positive_counts = Counter[int]()
    for image in deduplicate_images(*samples.values()):
        is_predicted = predict_labels(image.read_activations(context).logits)
        true_labels = tuple(label for label in labels if image.sample_hash in hashes[label])
        predicted_labels = tuple(label for label in labels if is_predicted[label])
        label_sets[image.sample_hash] = true_labels, predicted_labels
        for label in predicted_labels:
            if label not in true_labels and false_positive_counts[label] < max_per_class:
                false_positive_counts[label] += 1
                entry = ClassImage(image, NO_LABEL, label, true_labels, predicted_labels)
                false_positives.append(entry)
    positives = [
        ClassImage(image, label, label, *label_sets[image.sample_hash])
        for label in labels
        for image in samples[label]
    ]
    return positives + false_positives


def extend_gallery(
    staging: Path,
    runner: ShardRunner,
    previous: Gallery,
    items: list[ClassImage],
    table: ConceptTable,
    nearest_id: str,
) -> None:
    """Add the last visible concept to a copy of a gallery, in the group of `nearest_id`.

    The new concept changes the contributions of the others, so all are recomputed.
    """
    spec, manifest, index = runner.context.spec, previous.bundle.manifest, previous.index
    last = len(table.visible_concepts) - 1
    columns = _ConceptColumns(table, [last], items, manifest.recipe.discovery.patches, spec)
    scorer = ConceptScorer(spec, table, manifest.candidates, like=np.zeros(0))
    explain = partial(_explain_image, scorer, False)
    results, entries = runner.map_items("Finding it in the classes", explain, items), []
    for i, (entry, concepts) in enumerate(zip(index.photos, results, strict=True)):
        boxes = entry.places | columns.add(i, entry.label, concepts)
        logits = entry.logits or concepts.logits
        entries.append(entry.model_copy(update={"places": boxes, "logits": logits}))
    patches = index.patches | columns.get_patches()
    groups = index.groups | {table.visible_concepts[last].id: index.groups[nearest_id]}
    changes = {"photos": tuple(entries), "patches": patches, "groups": groups}
    arrays = columns.to_arrays()
    arrays["confidence"][:, :last] = previous.read_array("confidence")
    previous.save_copy(staging, index.model_copy(update=changes), arrays)


class _ConceptColumns:
    """Collects the gallery's arrays for all visible concepts, and the patches of some."""

    def __init__(
        self,
        table: ConceptTable,
        patch_columns: Sequence[int],
        items: Sequence[ClassImage],
        max_patches: int,
        spec: ModelSpec,
    ) -> None:
        self._concepts, self._max_patches = table.visible_concepts, max_patches
        hashes = np.array([item.image.sample_hash for item in items], np.uint64)
        self.first_entry_indices = set(np.unique(hashes, return_index=True)[1].tolist())
        """The index of each image's first entry. Only these supply patches."""
        shape = len(items), len(self._concepts)
        self._contribution = np.zeros(shape, gallery.get_contribution_dtype(spec))
        self._confidence = np.zeros(shape, np.uint8)
        self._contrasts: list[Array] = []
        self._patches: dict[int, list[tuple[float, int, Box]]] = {i: [] for i in patch_columns}

    def add(self, index: int, label: int, concepts: _ImageConcepts) -> dict[str, Box]:
        """Record the entry at `index`, and return the boxes of the concepts with no outline."""
        self._contribution[index], contrast = concepts.contribution
        self._confidence[index] = concepts.confidence
        if concepts.predicted != label:
            self._contrasts.append(contrast)
        boxes = {}
        for column, (strength, box) in concepts.boxes.items():
            if (patches := self._patches.get(column)) is not None:
                if index in self.first_entry_indices:
                    patches[:] = sorted([*patches, (-strength, index, box)])[: self._max_patches]
                if not self._concepts[column].is_discovered:
                    boxes[self._concepts[column].id] = box
        return boxes

    def get_patches(self) -> dict[str, tuple[Patch, ...]]:
        return {
            self._concepts[column].id: tuple(Patch(photo=i, box=box) for _, i, box in patches)
            for column, patches in self._patches.items()
            if patches
        }

    def to_arrays(self) -> dict[str, Array]:
        contrasts = np.array(self._contrasts, np.float16).reshape(-1, len(self._concepts))
        return {
            "contribution": self._contribution,
            "rival_contribution": contrasts,
            "confidence": self._confidence,
        }


def _explain_image(
    scorer: ConceptScorer, is_discovered: Array | bool, context: WorkerContext, item: ClassImage
) -> _ImageConcepts:
    stored = item.image.read_activations(context, early_features=True)
    predicted = int(stored.logits.argmax()) if item.predicted is None else item.predicted
    detections = scorer.detect(stored.features[None], stored.early_features[None])
    gradients = []
    if item.label != NO_LABEL:
        gradients.append(get_label_gradients(context, item.label, stored.gradients)[None])
    if predicted != item.label:
        gradients.append(compute_gradients(context, [item.image], np.array([predicted])))
    contributions = np.concatenate([scorer.attribute(detections, grid)[1] for grid in gradients])
    # A false positive has no labeled class, so both values describe the predicted one.
    label = predicted if item.label == NO_LABEL else item.label
    logits = stored.logits[[label, predicted]].astype(float).round(4).tolist()
    confidence = scorer.merge_max(detections.confidence)[0]
    locations = ConceptLocations.from_detections(scorer, detections, is_discovered)
    return _ImageConcepts(
        predicted,
        tuple(logits),
        *gallery.to_stored_dtypes(contributions[[0, -1]], confidence, context.spec),
        locations.boxes,
        locations.outlined_indices,
        locations.compute_segment_map(),
    )


def _create_record(
    scorer: ConceptScorer, is_discovered: Array, context: WorkerContext, item: ClassImage
) -> _GalleryRecord:
    concepts = _explain_image(scorer, is_discovered, context, item)
    stored = item.image.read_activations(context)
    if context.spec.output == "regression":
        outputs = {"value": float(stored.logits[item.label])}
    else:
        probabilities = context.spec.compute_probabilities(stored.logits).round(5).tolist()
        outputs = {"predicted_probability": probabilities[concepts.predicted]}
        if item.label != NO_LABEL:
            outputs["probability"] = probabilities[item.label]
    entry = GalleryImage(
        file=get_entry_name(item.image.source.image),
        label=item.label,
        predicted=concepts.predicted,
        logits=concepts.logits,
        labels=item.labels,
        predicted_labels=item.predicted_labels,
    ).model_copy(update=outputs)
    jpeg = encode_thumbnail(item.image.load_pixels(context))
    key = bytes.fromhex(compute_store_key(stored.thumbnail))
    return _GalleryRecord(concepts, entry, *summarize_filters(stored.features), jpeg, key)
