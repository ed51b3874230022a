"""A gallery of held-out images, which one forward pass builds in memory."""

import heapq
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from conceptserve.bundle.gallery import Gallery, GalleryImage, GalleryIndex, Patch, to_stored_dtypes
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError, ImageError
from conceptserve.core.progress import StageCallback
from conceptserve.engines.base import make_one_hot_grad_outputs
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.gallery_parts import (
    ConceptLocations,
    FilterExamples,
    encode_thumbnail,
    summarize_filters,
)
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.images.geometry import ImageMetadata
from conceptserve.images.preprocessing.preprocessor import preprocess_exact
from conceptserve.methods.tasks import NO_LABEL, get_task, predict_labels
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.reader import read_classes, read_images, summarize_classes
from conceptserve.sources.dataset import create_thumbnail
from conceptserve.sources.labeller.model import compute_store_key


class LabelledImage(NamedTuple):
    path: Path
    labels: tuple[int, ...]
    """Its class, all its true labels, or the regression outputs to show."""


@dataclass(frozen=True)
class HeldOutGallery(Gallery):
    """A `Gallery` whose arrays are in memory, and whose thumbnails are temporary files."""

    arrays: dict[str, Array]
    paths: list[Path]
    """Each entry's original file, which `locations` also follows."""
    locations: list[ConceptLocations]
    thumbnail_directory: Path
    """It is deleted with the gallery."""
    skipped: list[dict[str, str]]

    def read_array(self, name: str, selection: Any = slice(None)) -> Array:
        return np.array(self.arrays[name][selection])

    def has_array(self, name: str) -> bool:
        return name in self.arrays

    def get_thumbnail_path(self, image_index: int) -> Path:
        key = self.arrays["labeller_keys"][image_index].tobytes().hex()
        return self.thumbnail_directory / f"{key}.jpg"

    def read_segment_map(self, image_index: int) -> Array | None:
        locations = self.locations[image_index]
        return locations.compute_segment_map() if locations.outlined_indices else None

    def preprocess_thumbnail(self, image_index: int) -> tuple[Pixels, ImageMetadata]:
        """Return the model input of an entry's original file."""
        return preprocess_exact(self.paths[image_index], self.bundle.manifest.model.preprocessing)


class _Entry(NamedTuple):
    image: GalleryImage
    path: Path
    contributions: Array
    """To the entry's label and to its prediction: (2, concepts)."""
    confidence: Array
    locations: ConceptLocations
    filter_means: Array
    labeller_key: bytes


def list_labelled_images(
    queries: ConceptQueries, path: Path, image_directory: Path | None
) -> list[LabelledImage]:
    """Read `path` and `image_directory` as `read_classes` does, without decoding any image."""
    spec = queries.bundle.manifest.model
    if queries.task == "regression":
        outputs = tuple(queries.class_rows) or (0,)
        return [LabelledImage(file, outputs) for file in read_images(path, image_directory)]
    classes = dict(sorted(read_classes(path, spec, image_directory).items()))
    if queries.task == "single_label":
        return [LabelledImage(f, (label,)) for label, files in classes.items() for f in files]
    shared_images = summarize_classes(classes).shared_images
    originals = {file: shared.files[0] for shared in shared_images for file in shared.files}
    labels: dict[Path, set[int]] = defaultdict(set)
    for label, files in classes.items():
        for file in files:
            labels[originals.get(file, file)] |= {label} - {NO_LABEL}
    return [LabelledImage(file, tuple(sorted(indices))) for file, indices in labels.items()]


def load_held_out_gallery(
    explainer: Explainer,
    training: ConceptQueries,
    images: list[LabelledImage],
    stage: StageCallback,
) -> HeldOutGallery:
    """Run the model on `images`. The clusters of concepts are those of `training`."""
    directory = TemporaryDirectory(prefix="conceptserve-thumbnails-")
    builder = _EntryBuilder(explainer, images, thumbnails := Path(directory.name))
    examples, example_entries = FilterExamples(explainer.spec.split.layer.channels), []
    entries: list[_Entry] = []
    advance = stage("Running the model on the held-out photos", len(images))
    for batch in explainer.batcher.map(partial(explainer.batcher.run, builder.run_batch), images):
        for image_entries, peaks in batch:
            if image_entries:
                examples.add(len(entries), image_entries[0].filter_means, peaks)
                example_entries.append(len(entries))
            entries += image_entries
        advance(len(batch))
    skipped = sorted(builder.skipped, key=lambda item: item["file"])
    labels = sorted({entry.image.label for entry in entries} - {NO_LABEL})
    if not labels:
        cause = f": {skipped[0]['error']}" if skipped else "."
        raise DataError(f"No labelled image can be used{cause}")

    # A false positive is dropped if every image with its label was skipped.
    order = [i for i, e in enumerate(entries) if e.image.label >= 0 or e.image.predicted in labels]
    order.sort(key=lambda i: (entries[i].image.label == NO_LABEL, entries[i].image.label))
    new_indices = np.zeros(len(entries), np.int32)
    new_indices[order] = np.arange(len(order))
    entries = [entries[i] for i in order]
    arrays = _stack_arrays(entries, labels) | examples.to_arrays(len(example_entries))
    arrays["filter_photos"] = new_indices[arrays["filter_photos"]]
    index = GalleryIndex(
        photos=tuple(entry.image for entry in entries),
        patches=_select_patches(training, entries),
        groups=dict(zip(training.concept_ids, training.groups.tolist(), strict=True)),
        silhouettes=training.silhouettes,
    )
    paths, locations = [e.path for e in entries], [e.locations for e in entries]
    gallery = HeldOutGallery(training.bundle, index, arrays, paths, locations, thumbnails, skipped)
    weakref.finalize(gallery, directory.cleanup)
    return gallery


class _EntryBuilder:
    """Runs batches of images, and saves their thumbnails in `directory`."""

    def __init__(self, explainer: Explainer, images: list[LabelledImage], directory: Path) -> None:
        self._explainer, self._directory = explainer, directory
        self._concepts = explainer.bundle.manifest.concepts
        self._is_discovered = np.array([concept.is_discovered for concept in self._concepts])
        self._annotated_labels = sorted(set(chain.from_iterable(i.labels for i in images)))
        self.skipped: list[dict[str, str]] = []

    def run_batch(self, batch: Sequence[LabelledImage]) -> list[tuple[list[_Entry], Array]]:
        """Return each image's entries and filter peaks. An unreadable image has neither."""
        explainer, windows = self._explainer, {}
        spec, scorer, head = explainer.spec, explainer.scorer, explainer.inference.linear_head
        results: list[tuple[list[_Entry], Array]] = [([], np.zeros(0))] * len(batch)
        for index, image in enumerate(batch):
            try:
                windows[index] = preprocess_exact(image.path, spec.preprocessing)[0]
            except ImageError as error:
                self.skipped.append({"file": str(image.path), "error": str(error)})
        if not windows:
            return results
        first_labels = [(*batch[index].labels, 0)[0] for index in windows]
        grad_outputs = None if head else make_one_hot_grad_outputs(first_labels)
        outputs = explainer.engine.run(np.stack(list(windows.values())), grad_outputs)
        batch_detections = scorer.detect(outputs.features, outputs.early_features)
        for row, (index, window) in enumerate(windows.items()):
            detections, image = batch_detections.select_image(row), batch[index]
            records = _describe_outputs(spec, image, outputs.logits[row], self._annotated_labels)
            contributions = {}
            for target in {c for r in records for c in (r.label, r.predicted)} - {NO_LABEL}:
                if head:
                    gradients = head.compute_class_gradients(np.array([target]))
                elif target == first_labels[row] and outputs.gradients is not None:
                    gradients = outputs.gradients[row : row + 1]
                else:
                    select_target = make_one_hot_grad_outputs([target])
                    rerun = explainer.engine.run(window[None], select_target)
                    gradients = np.asarray(rerun.gradients)
                contributions[target] = scorer.attribute(detections, gradients)[1][0]
            locations = ConceptLocations.from_detections(scorer, detections, self._is_discovered)
            confidence = scorer.merge_max(detections.confidence)[0]
            means, peaks = summarize_filters(outputs.features[row])
            key = compute_store_key(create_thumbnail(window))
            (self._directory / f"{key}.jpg").write_bytes(encode_thumbnail(window))
            entries, regions = [], self._describe_regions(locations)
            for record in records:
                predicted = contributions[record.predicted]
                pair = np.array([contributions.get(record.label, predicted), predicted])
                stored = to_stored_dtypes(pair, confidence, spec)
                located = record.model_copy(update=regions)
                entries.append(
                    _Entry(located, image.path, *stored, locations, means, bytes.fromhex(key))
                )
            results[index] = entries, peaks
        return results

    def _describe_regions(self, locations: ConceptLocations) -> dict[str, Any]:
        """Return the fields `segments` and `places` of a `GalleryImage`."""
        concepts, outlined = self._concepts, locations.outlined_indices
        boxes = ((concepts[index], box) for index, (_, box) in locations.boxes.items())
        return {
            "segments": {value: concepts[index].id for value, index in enumerate(outlined, 1)},
            "places": {concept.id: box for concept, box in boxes if not concept.is_discovered},
        }


def _describe_outputs(
    spec: ModelSpec, image: LabelledImage, logits: Array, annotated_labels: list[int]
) -> list[GalleryImage]:
    """Return an image's entries, as `bundle.gallery` defines them, without their regions."""
    task, fields = get_task(spec), dict[str, Any]()
    fields["file"] = "/".join(image.path.parts[-2:]).encode(errors="replace").decode()
    pairs = [(label, label) for label in image.labels]
    if task == "single_label":
        pairs = [(image.labels[0], int(logits.argmax()))]
    elif task == "multi_label":
        predictions = tuple(label for label in annotated_labels if predict_labels(logits[label]))
        pairs += [(NO_LABEL, label) for label in predictions if label not in image.labels]
        fields |= {"labels": image.labels, "predicted_labels": predictions}
    probabilities = None if task == "regression" else spec.compute_probabilities(logits).round(5)
    entries = []
    for label, predicted in pairs:
        columns = [predicted if label == NO_LABEL else label, predicted]
        values = {"logits": logits[columns].astype(float).round(4).tolist()}
        if probabilities is None:
            values["value"] = float(logits[label])
        else:
            values["predicted_probability"] = float(probabilities[predicted])
            values["probability"] = None if label == NO_LABEL else float(probabilities[label])
        entries.append(GalleryImage(label=label, predicted=predicted, **fields, **values))
    return entries


def _stack_arrays(entries: list[_Entry], labels: list[int]) -> dict[str, Array]:
    """Return the arrays that `bundle.gallery` lists, except the filters' examples."""
    pairs = np.array([entry.contributions for entry in entries])
    true_labels, predicted = np.transpose([(e.image.label, e.image.predicted) for e in entries])
    class_rows = [np.flatnonzero(true_labels == label) for label in labels]
    centers = [np.mean([entries[i].filter_means for i in rows], axis=0) for rows in class_rows]
    return {
        "contribution": pairs[:, 0],
        "rival_contribution": pairs[true_labels != predicted, 1],
        "class_contribution": np.array([pairs[rows, 0].mean(0, np.float32) for rows in class_rows]),
        "confidence": np.array([entry.confidence for entry in entries]),
        "class_centres": np.array(centers),
        "labeller_keys": np.array([np.frombuffer(e.labeller_key, np.uint8) for e in entries]),
    }


def _select_patches(
    training: ConceptQueries, entries: list[_Entry]
) -> dict[str, tuple[Patch, ...]]:
    """Return each concept's strongest occurrences, at most one in each image."""
    first_indices = {entry.labeller_key: i for i, entry in reversed(list(enumerate(entries)))}
    occurrences = defaultdict(list)
    for index in first_indices.values():
        for concept, (strength, box) in entries[index].locations.boxes.items():
            occurrences[training.concept_ids[concept]].append((-strength, index, box))
    max_count = training.bundle.manifest.recipe.discovery.patches
    return {
        key: tuple(Patch(photo=i, box=box) for _, i, box in heapq.nsmallest(max_count, items))
        for key, items in occurrences.items()
    }
