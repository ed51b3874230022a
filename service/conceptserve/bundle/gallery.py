"""A bundle's class images, and the model's outputs for each.

They are never exported, and are served only as the examples of `serve --examples`.

The arrays are:

contribution        (entries, concepts), to each entry's label
rival_contribution  (mispredicted entries, concepts), to the predicted class
class_contribution  (classes, concepts), the mean of `contribution` over each class
confidence          (entries, concepts), from 0 to 255
class_centres       (classes, filters)
filter_photos       for each filter, the entries with the highest activations
filter_peaks        the x and y of the filter's peak in each of those
labeller_keys       (entries, bytes), each image's key in the labeller's store

An image has one entry, and so one row, for each class or regression output that it is listed under.
A multi-label model's false positive is a further entry: `label` is NO_LABEL, and `predicted` is the
wrongly predicted label.

Format 1 has influence and rival_influence in place of the contributions, and no labeller_keys.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image
from safetensors import SafetensorError, safe_open

from conceptserve.bundle import storage
from conceptserve.bundle.merging import ConceptMerger
from conceptserve.bundle.storage import GALLERY_DIRECTORY, Bundle
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import BundleError
from conceptserve.core.records import Record
from conceptserve.images.decoding.decoder import decode_image
from conceptserve.images.geometry import ImageMetadata
from conceptserve.images.preprocessing.preprocessor import preprocess_window
from conceptserve.methods.tasks import NO_LABEL, get_task
from conceptserve.models.spec import ModelSpec

_INDEX_FILENAME, _ARRAYS_FILENAME = "index.json", "arrays.safetensors"
_CONCEPT_INDEPENDENT_ARRAYS = ("class_centres", "filter_photos", "filter_peaks", "labeller_keys")

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the model's window."""


class GalleryImage(Record):
    """One entry of the gallery."""

    file: str
    label: int
    predicted: int
    probability: float | None = None
    predicted_probability: float | None = None
    """A regression model has neither probability."""
    logits: tuple[float, float] | None = None
    """The logits of `label` and `predicted`. Format 1 has none."""
    segments: dict[int, str] = {}
    """The id of the discovered concept for each value of its segment map."""
    places: dict[str, Box] = {}
    """The box of each detected named concept, by id."""
    labels: tuple[int, ...] | None = None
    predicted_labels: tuple[int, ...] | None = None
    """For a multi-label model, all true and all predicted labels of the image. From format 3."""
    value: float | None = None
    """For a regression model, the predicted value of the output `label`."""


class Patch(Record):
    """An occurrence of a concept: an entry's index, and a box in its image."""

    photo: int
    box: Box


class GalleryIndex(Record):
    """Concepts are keyed by id. A class's entries are contiguous, and NO_LABEL is last."""

    photos: tuple[GalleryImage, ...]
    patches: dict[str, tuple[Patch, ...]]
    """The most typical first."""
    groups: dict[str, int]
    silhouettes: dict[int, float]


@dataclass(frozen=True)
class Gallery:
    bundle: Bundle
    index: GalleryIndex

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "Gallery | None":
        """Open and check a bundle's gallery, or return None if it has none."""
        if not (bundle.path / GALLERY_DIRECTORY).exists():
            return None
        try:
            text = storage.read_bundle_file(bundle.path, f"{GALLERY_DIRECTORY}/{_INDEX_FILENAME}")
            gallery = cls(bundle, GalleryIndex.model_validate_json(text))
            gallery._validate()
        except (BundleError, OSError, ValueError, SafetensorError) as error:
            cause = str(error)[:300]
            raise BundleError(f"The gallery of {bundle.path} cannot be used: {cause}") from error
        return gallery

    def read_array(self, name: str, selection: Any = slice(None)) -> Array:
        """Read `selection` of the array `name`, without loading all of it (possibly gigabytes)."""
        stored = self._arrays.get_slice(name)
        if 0 in (shape := stored.get_shape()):
            return np.asarray(np.zeros(shape, np.float16)[selection])
        return np.asarray(stored[selection])

    def has_array(self, name: str) -> bool:
        return name in self._arrays.keys()  # noqa: SIM118

    def read_contributions(self, rows: Any = slice(None)) -> Array:
        """Read each concept's contribution to the label of the entries `rows`."""
        return self.read_array(self._measure, rows)

    def read_confidence(self, selection: Any) -> Array:
        """Read a part of the confidences, of shape (entries, concepts), as values from 0 to 1."""
        return self.read_array("confidence", selection) / np.float32(255)

    def read_mean_contributions(self) -> Array | None:
        """Read the mean contributions, of shape (classes, concepts), if they are stored."""
        name = "class_contribution"
        return self.read_array(name) if self.has_array(name) else None

    def merge_contributions(self, merger: ConceptMerger, values: Array) -> Array:
        """Merge the columns of `values`, from `read_contributions` or `read_contribution_pair`."""
        if self._measure == "influence":
            return merger.take_strongest(values, values)
        return merger.take_sum(values)

    @cached_property
    def misprediction_rows(self) -> dict[int, int]:
        """Each mispredicted entry's row in the arrays for the predicted class."""
        indices = (i for i, image in enumerate(self.index.photos) if image.predicted != image.label)
        return {index: row for row, index in enumerate(indices)}

    @cached_property
    def distinct_images(self) -> list[int]:
        """The index of each image's first entry. A single-label model has one entry per file."""
        is_single_label = get_task(self.bundle.manifest.model) == "single_label"
        if is_single_label or not self.has_array("labeller_keys"):
            return list(range(len(self.index.photos)))
        _, first_indices = np.unique(self.read_array("labeller_keys"), axis=0, return_index=True)
        return sorted(first_indices.tolist())

    def read_contribution_pair(self, image_index: int) -> Array:
        """Return the contributions to an entry's label and prediction, as (2, concepts)."""
        for_label = for_prediction = self.read_contributions(image_index)
        if (row := self.misprediction_rows.get(image_index)) is not None:
            for_prediction = self.read_array(f"rival_{self._measure}", row)
        return np.array([for_label, for_prediction])

    def get_thumbnail_path(self, image_index: int) -> Path:
        return self._resolve_file(f"photos/{image_index}.jpg")

    def read_segment_map(self, image_index: int) -> Array | None:
        if not self.index.photos[image_index].segments:
            return None
        file = self._resolve_file(f"segments/{image_index}.png")
        return np.asarray(decode_image(file).image)[..., 0]

    def preprocess_thumbnail(self, image_index: int) -> tuple[Pixels, ImageMetadata]:
        """Return an entry's model input, up to the thumbnail's JPEG compression."""
        preprocessing = self.bundle.manifest.model.preprocessing
        return preprocess_window(self.get_thumbnail_path(image_index), preprocessing)

    def save_copy(self, root: Path, index: GalleryIndex, concept_arrays: dict[str, Array]) -> None:
        """Save a copy with new `concept_arrays` into the bundle at `root`, if it has a gallery."""
        if (root / GALLERY_DIRECTORY).exists():
            names = filter(self.has_array, _CONCEPT_INDEPENDENT_ARRAYS)
            unchanged = {name: self.read_array(name) for name in names}
            save_gallery(root / GALLERY_DIRECTORY, index, unchanged | concept_arrays)

    def save_merged(self, root: Path, index: GalleryIndex, merger: ConceptMerger) -> None:
        """Call `save_copy` with the columns of each concept's members merged."""
        arrays = {
            name: self.merge_contributions(merger, self.read_array(name))
            for name in (self._measure, f"rival_{self._measure}")
        }
        arrays["confidence"] = merger.take_max(self.read_array("confidence"))
        self.save_copy(root, index, arrays)

    @cached_property
    def _measure(self) -> str:
        """The name of the array that holds each concept's value in each image.

        Format 1 stored influences, and so does a bundle that was published from it. Converting
        them to contributions would need the model.
        """
        return "contribution" if self.has_array("contribution") else "influence"

    @cached_property
    def _arrays(self) -> Any:
        return safe_open(self._resolve_file(_ARRAYS_FILENAME), "numpy")

    def _resolve_file(self, name: str) -> Path:
        return storage.resolve_bundle_file(self.bundle.path, f"{GALLERY_DIRECTORY}/{name}")

    def _validate(self) -> None:
        images, manifest = self.index.photos, self.bundle.manifest
        rows = len(images), len(self.misprediction_rows), len(images)
        names = self._measure, f"rival_{self._measure}", "confidence"
        shapes = [self._arrays.get_slice(name).get_shape() for name in names]
        labels = {image.label for image in images} - {NO_LABEL}
        if not (
            shapes == [[count, len(manifest.concepts)] for count in rows]
            and self.index.groups.keys() == self.bundle.concept_indices.keys()
            and labels == set(self.bundle.arrays.tcav.classes.tolist())
            and all(0 <= image.predicted < len(manifest.model.labels) for image in images)
            and all(0 <= p.photo < len(images) for ps in self.index.patches.values() for p in ps)
        ):
            raise BundleError("its array shapes, concept ids or indices do not match the manifest")


def save_gallery(directory: Path, index: GalleryIndex, arrays: dict[str, Array]) -> None:
    (directory / _INDEX_FILENAME).write_bytes(index.model_dump_json(exclude_defaults=True).encode())
    if "contribution" in arrays:
        starts = np.flatnonzero(np.diff([image.label for image in index.photos])) + 1
        means = [rows.mean(0, np.float32) for rows in np.split(arrays["contribution"], starts)]
        if index.photos[-1].label == NO_LABEL:
            del means[-1]
        arrays = arrays | {"class_contribution": np.array(means)}
    contents = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    (directory / _ARRAYS_FILENAME).write_bytes(safetensors.numpy.save(contents))


def save_images(
    directory: Path, image_index: int, thumbnail: bytes, segments: Array | None
) -> None:
    for name in ("photos", "segments"):
        (directory / name).mkdir(exist_ok=True)
    (directory / f"photos/{image_index}.jpg").write_bytes(thumbnail)
    if segments is not None:
        Image.fromarray(segments.astype(np.uint8)).save(directory / f"segments/{image_index}.png")


def get_contribution_dtype(spec: ModelSpec) -> type[np.floating]:
    """Return the stored type of contributions. Regression values may not fit into float16."""
    return np.float32 if spec.output == "regression" else np.float16


def to_stored_dtypes(
    contribution: Array, confidence: Array, spec: ModelSpec
) -> tuple[Array, Array]:
    limits = np.finfo(dtype := get_contribution_dtype(spec))
    stored = contribution.clip(limits.min, limits.max).astype(dtype)
    return stored, (255 * confidence).round().astype(np.uint8)
