"""The examples of taught concepts. A bundle keeps them, so that a later bake can teach them again.

They are outside the digest, and are never served or exported.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from conceptserve.bundle.gallery import Box
from conceptserve.bundle.storage import TAUGHT_DIRECTORY, read_bundle_file, resolve_bundle_file
from conceptserve.core.errors import BundleError
from conceptserve.images.geometry import Size
from conceptserve.methods.concept import ConceptKey
from conceptserve.methods.grids import make_box_mask
from conceptserve.sources.dataset import MASK_SHAPE, Example, LabelMap, WindowImage

MIN_EXAMPLES = 10
_INDEX_FILENAME = "examples.json"
# For each example: the path of its original, if it was a file, and its boxes.
_ENTRIES_ADAPTER = TypeAdapter(list[tuple[str | None, tuple[Box, ...] | None]])


@dataclass(frozen=True)
class TaughtExample:
    image: Path | WindowImage
    boxes: tuple[Box, ...] | None = ()
    """The concept's boxes. An empty tuple means the whole view, and None a negative example."""
    original: Path | None = None

    def read_bytes(self) -> bytes:
        return Example(self.image).read()

    def to_example(self, key: ConceptKey) -> Example:
        image_labels = (key,) if self.boxes == () else ()
        regions = (_BoxAnnotation(key, self.boxes),) if self.boxes else ()
        return Example(self.image, image_labels, regions, frozenset([key]))


@dataclass(frozen=True)
class _BoxAnnotation:
    key: ConceptKey
    boxes: tuple[Box, ...]

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        mask = np.any([make_box_mask(box, MASK_SHAPE) for box in self.boxes], axis=0)
        yield LabelMap(mask.astype(np.int8), {1: self.key}, "window")


def write_examples(
    bundle_directory: Path, key: ConceptKey, examples: Sequence[TaughtExample], store_images: bool
) -> None:
    """Write `examples` into a staged bundle. Without `store_images`, write only their paths."""
    if not store_images and not all(example.original for example in examples):
        return
    (directory := bundle_directory / TAUGHT_DIRECTORY / key.id).mkdir(parents=True)
    entries: list[tuple[str | None, tuple[Box, ...] | None]] = []
    for index, example in enumerate(examples):
        if store_images and isinstance(example.image, WindowImage):
            (directory / f"{index}.png").write_bytes(example.image.read())
        entries.append((str(example.original) if example.original else None, example.boxes))
    (directory / _INDEX_FILENAME).write_bytes(_ENTRIES_ADAPTER.dump_json(entries))


def read_examples(bundle_directory: Path, key: ConceptKey) -> list[TaughtExample]:
    """Return the examples of the concept `key`, or [] if any of them is missing."""
    directory = f"{TAUGHT_DIRECTORY}/{key.id}"
    examples = []
    try:
        index_json = read_bundle_file(bundle_directory, f"{directory}/{_INDEX_FILENAME}")
        for index, (path, boxes) in enumerate(_ENTRIES_ADAPTER.validate_json(index_json)):
            original, stored_name = Path(path) if path else None, f"{directory}/{index}.png"
            if original and original.is_file() and not (bundle_directory / stored_name).exists():
                examples.append(TaughtExample(original, boxes, original))
            else:
                image = WindowImage(resolve_bundle_file(bundle_directory, stored_name))
                examples.append(TaughtExample(image, boxes, original))
    except (BundleError, OSError, ValidationError):
        return []
    return examples
