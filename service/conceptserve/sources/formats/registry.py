"""Detecting the format of concept data. The fallback is one subdirectory for each concept."""

import re
from pathlib import Path
from typing import Protocol

from conceptserve.core.errors import DataError, format_suggestions
from conceptserve.core.text import normalize_name
from conceptserve.images.files import find_files, group_images_by_subdirectory, make_absolute
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example
from conceptserve.sources.formats import coco, createml, labelme, masks, voc, yolo
from conceptserve.sources.formats.research_datasets import read_ade20k, read_broden, read_coco_stuff
from conceptserve.sources.label_files import reject_label_files, reject_unread_labels

_KNOWN_CATEGORIES = ("texture", "scene", "material", "part", "object", "colour", "pattern")
# "train" is absent because it is also a vehicle.
_LAYOUT_NAME = re.compile(
    r"(jpeg)?images|masks|labels|annotations|segmentationclass|val|valid|validation|test"
    r"|(train|val|test)\d{4}|obj_\w+_data",
    re.IGNORECASE,
)


class Reader(Protocol):
    """A function that reads one format of concept data. Add it to `READERS` to register a format.

    `path` is an existing directory or file, and `source` has the recipe's settings. A reader:

    - returns None if `path` is not in its format. Every reader is tried in order, so this check
      should be fast, and should not raise.
    - raises DataError, with the file and the remedy, if the data is in its format but is malformed
      or ambiguous. It never guesses a name or an id.
    - lists each unusable file in `Dataset.skipped`, with the cause.
    - opens no image, and rasterizes regions only in `Annotation.iter_label_maps`.
    - sets the `scope` of each example, and creates concept keys with `map_ids_to_keys` or
      `map_names_to_keys`, which apply the settings in `source`.
    - returns picklable examples in a deterministic order.
    """

    def __call__(self, path: Path, source: Source, /) -> Dataset | None: ...


def _read_concept_directories(root: Path, source: Source) -> Dataset | None:
    """Read each subdirectory of `root` as a concept. Without any, `root` is a single concept."""
    root = make_absolute(root)
    if not (images := find_files(root)):
        return None
    groups = group_images_by_subdirectory(root) or {root.name: images}
    if not source.format:
        reject_label_files(root, images)
        if layout_name := next(filter(_LAYOUT_NAME.fullmatch, groups), None):
            raise DataError(
                f"{root} has an unknown layout: its subdirectory {layout_name!r} is no concept. "
                "Pass the directory that has one subdirectory per concept. If this is that "
                'directory, set format = "folders" in a recipe.'
            )
    singular = root.name.lower().removesuffix("s")
    category = source.category or (singular if singular in _KNOWN_CATEGORIES else "concept")
    keys = {name: ConceptKey(category, normalize_name(name)) for name in groups}
    scope = frozenset(keys.values())
    examples = [Example(f, (keys[name],), scope=scope) for name in groups for f in groups[name]]
    grouped = {example.image for example in examples}
    skipped = [(str(f), "It is in no concept directory.") for f in images if f not in grouped]
    return Dataset("concept folders", tuple(keys.values()), examples, scope, tuple(skipped))


READERS: dict[str, Reader] = {
    "broden": read_broden,
    "ade20k": read_ade20k,
    "coco-stuff": read_coco_stuff,
    "masks": masks.read,
    "yolo": yolo.read,
    "coco": coco.read,
    "voc": voc.read,
    "labelme": labelme.read,
    "createml": createml.read,
    "folders": _read_concept_directories,
}
"""Readers by `Source.format`, in detection order. The last accepts any directory of images."""


def read_dataset(path: Path, source: Source) -> Dataset:
    """Read the data set at `path`, a directory or the file that describes it.

    The format is `source.format`, or else the first whose reader recognizes the files. Raise
    DataError if none does, or if label files would be ignored.
    """
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if source.format is not None and source.format not in READERS:
        raise DataError(
            f"There is no format {source.format!r}.{format_suggestions(source.format, READERS)} "
            f"The formats are {', '.join(READERS)}."
        )
    for name in [source.format] if source.format else READERS:
        try:
            dataset = READERS[name](path, source)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise DataError(f"{path} looks like malformed {name} data: {error!r}") from error
        if dataset:
            if not source.format:
                reject_unread_labels(path, dataset)
            return dataset
    layout = f"the layout of the format {source.format!r}" if source.format else "a known layout"
    raise DataError(f"{path} holds no images in {layout}; docs/data.md lists the layouts.")
