"""The data sets and labelled examples that every reader returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError, ImageError
from conceptserve.core.text import normalize_name
from conceptserve.images.decoding.decoder import read_image_file
from conceptserve.images.encoding import encode_image
from conceptserve.images.geometry import ImageMetadata, Size, ViewGeometry, apply_orientation
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.preprocessor import preprocess_exact, preprocess_window
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source

SkippedFiles = list[tuple[str, str]]
"""The path and cause of each skipped file."""

MASK_SHAPE = (112, 112)
_UNLABELLED_NAMES = {"unlabelled", "unlabeled", "background", "bg", "void", "ignore", "none"}


@dataclass(frozen=True)
class LabelMap:
    """A class id for each pixel, shape (height, width). Ids not in `names` are unlabelled."""

    values: Array
    names: Mapping[int, ConceptKey]
    frame: Literal["stored", "upright", "window"] = "stored"
    """The coordinate frame: before EXIF rotation, after it, or the model's input window."""


class Annotation(Protocol):
    """The labelled regions of one image, rasterized on demand."""

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        """Yield the regions of an upright image of `image_size`, overlapping ones separately.

        Raise ImageError to skip the image, or DataError to abort the bake.
        """


class ImageReader(Protocol):
    """An image that has no file of its own."""

    def read(self) -> bytes: ...


@dataclass(frozen=True)
class WindowImage:
    """An image already cropped to a model's input window, which preprocessing only resizes."""

    source: Path | bytes = field(repr=False)

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> "WindowImage":
        return cls(encode_image(Image.fromarray(pixels.squeeze()), "PNG", compress_level=1))

    def read(self) -> bytes:
        return read_image_file(self.source) if isinstance(self.source, Path) else self.source


def create_thumbnail(window: Pixels) -> Pixels:
    """Resize `window`, shape (height, width, channels), to an RGB array of (*MASK_SHAPE, 3)."""
    image = Image.fromarray(window.squeeze()).convert("RGB")
    return np.asarray(image.resize(MASK_SHAPE[::-1], Image.Resampling.BOX))


@dataclass(frozen=True, slots=True)
class Example:
    image: Path | ImageReader
    image_concepts: tuple[ConceptKey, ...] = ()
    """Image-level labels."""
    annotations: tuple[Annotation, ...] = ()
    scope: frozenset[ConceptKey] = frozenset()
    """The concepts that the image was annotated for. It is a negative of the absent ones."""

    def read(self) -> bytes:
        """Return the bytes of the image file."""
        return read_image_file(self.image) if isinstance(self.image, Path) else self.image.read()

    def preprocess(self, data: bytes, preprocessing: Preprocessing) -> tuple[Pixels, ImageMetadata]:
        """Return the model's input and the image metadata for `data`, the result of `read`."""
        preprocess = preprocess_window if isinstance(self.image, WindowImage) else preprocess_exact
        return preprocess(data, preprocessing)

    def compute_masks(self, view: ViewGeometry, orientation: int) -> dict[ConceptKey, Array]:
        """Return each concept's mask over `view`, shape MASK_SHAPE, for this EXIF `orientation`."""
        masks = {key: np.ones(MASK_SHAPE, bool) for key in self.image_concepts}
        for annotation in self.annotations:
            for label_map in annotation.iter_label_maps(view.image_size):
                values = label_map.values
                if label_map.frame != "window":
                    upright = _rotate_label_map(label_map, view.image_size, orientation)
                    values = view.transform_labels(upright, MASK_SHAPE)
                for value in sorted(get_unique_values(values)):
                    if key := label_map.names.get(value):
                        masks[key] = (values == value) | masks.get(key, False)
        return masks


@dataclass(frozen=True)
class Dataset:
    """The concepts and examples that a reader parsed from one source."""

    format: str
    """The name of the format, as the dry run shows it."""
    concepts: tuple[ConceptKey, ...]
    examples: list[Example]
    open_world: frozenset[ConceptKey] = frozenset()
    """Concepts that have only positive examples. The reference images are their negatives."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The path and cause of each skipped file."""
    is_synthetic: bool = False
    """Whether the images are generated, which excludes them from the reference images."""


def is_unlabelled(name: str) -> bool:
    """Return whether `name`, such as `background`, denotes no concept."""
    return name.strip("_").lower() in _UNLABELLED_NAMES


def map_names_to_keys(names: Iterable[str], source: Source) -> dict[str, ConceptKey]:
    """Return the concept key for each of `names`, omitting unlabelled ones such as `background`."""
    category, names = source.category or "object", list(names)
    if not all(map(str.strip, names)):
        raise DataError(f"A class in {source.path or 'the data set'} has an empty name.")
    names = [name for name in names if not is_unlabelled(name)]
    return {name: ConceptKey(category, normalize_name(name)) for name in names}


def map_ids_to_keys(names: Mapping[int, str], source: Source) -> dict[int, ConceptKey]:
    """Return the concept key for each id in `names`, omitting unlabelled and `source.ignore`."""
    keys = map_names_to_keys(names.values(), source)
    return {i: keys[name] for i, name in names.items() if name in keys and i not in source.ignore}


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets`, the splits of one data set."""
    return Dataset(
        ", ".join(dict.fromkeys(part.format for part in datasets)),
        tuple(dict.fromkeys(key for part in datasets for key in part.concepts)),
        [example for part in datasets for example in part.examples],
        skipped=tuple(entry for part in datasets for entry in part.skipped),
    )


def get_unique_values(mask: Array) -> set[int]:
    # Masks have long runs, so sorting only the first value of each run is faster.
    flat = mask.ravel()
    return {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}


def _rotate_label_map(label_map: LabelMap, image_size: Size, orientation: int) -> Array:
    """Apply `orientation` to `label_map`, unless its aspect ratio shows that it is upright."""
    values = label_map.values.astype(np.int32, copy=False)
    candidates = [values]
    if orientation != 1:
        rotated = np.asarray(apply_orientation(Image.fromarray(values), orientation))
        candidates = [values, rotated] if label_map.frame == "upright" else [rotated, values]
    for candidate in candidates:
        rows, columns = candidate.shape
        # A mask may be a resized copy, with a rounding error of one pixel.
        if abs(rows * image_size[0] - columns * image_size[1]) <= max(*image_size, rows, columns):
            return candidate
    raise ImageError(
        f"Its label map is {values.shape[1]}×{values.shape[0]}, which does not fit the aspect "
        f"ratio of the {image_size[0]}×{image_size[1]} image."
    )
