"""Reading class images from subdirectories or a table, and matching their names to a model's."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from conceptserve.core.errors import DataError, OptionError
from conceptserve.core.text import normalize_name, read_text
from conceptserve.images import files
from conceptserve.methods.tasks import NO_LABEL, get_task
from conceptserve.models.class_names import ClassNames
from conceptserve.models.spec import ModelSpec
from conceptserve.sources.class_labels.table import ClassTable
from conceptserve.sources.tables import TABLE_SUFFIXES

MIN_CLASS_IMAGES = 10
"""With fewer images, a single image changes a class's TCAV score by more than 0.1."""

_ROBOFLOW_TABLE = "_classes.csv"
_CLASS_NUMBERS_FILENAME = "class_numbers.txt"
"""A file beside the class directories or the table that declares their numbering scheme."""

_NUMBERING_SCHEMES = {
    "label": "they are the model's labels",
    "index": "they are the model's indices",
    "imagefolder": "ImageFolder read these directories for training, and sorted them as text",
}
_MAX_LISTED_ERRORS = 10


def read_classes(
    root: Path, spec: ModelSpec, image_directory: Path | None = None
) -> dict[int, list[Path]]:
    """Return the images of each class of `spec`, by class index, or raise DataError.

    `root` is a directory with one subdirectory per class, a table of files and labels, or a
    directory with one such table. A class is named by its label, a synonym, a WordNet id or its
    index. `image_directory` locates a table's images, if they are not beside or below the table.

    For a multi-label model, an image is listed under each of its labels, or else under NO_LABEL.
    A label whose indicator column contains only zeros has an empty list.
    """
    if root.is_file():
        return _read_table_classes(root, spec, image_directory)
    if image_directory is not None:
        raise DataError(f"--images requires a table of labels, but {root} is not one.")
    groups = files.group_images_by_subdirectory(root)
    try:
        if not groups:
            raise DataError(f"{root} needs one image directory for each class, or a label table.")
        indices = _match_classes(list(groups), spec, root)
    except DataError:
        if not (tables := _find_tables(root, len(groups))):
            raise
        parts = [item for table in tables for item in read_classes(table, spec).items()]
    else:
        parts = [(indices[name], images) for name, images in groups.items()]
    classes: dict[int, list[Path]] = {}
    for index, images in parts:
        classes.setdefault(index, []).extend(images)
    return classes


def _read_table_classes(
    table: Path, spec: ModelSpec, directory: Path | None
) -> dict[int, list[Path]]:
    multi_label = get_task(spec) == "multi_label"
    is_label = _create_label_predicate(spec)
    labels = ClassTable.read(table, directory).parse_labels(is_label, multi_label)
    used_names = {name for _, names in labels.rows for name in names}
    # An all-zero column is skipped unless it marks negatives of one of the model's labels.
    names = [n for n in labels.names if n in used_names or (multi_label and is_label(n))]
    indices = _match_classes(names, spec, table)
    classes: dict[int, list[Path]] = {indices[name]: [] for name in names}
    labelled_images = {image for image, row_names in labels.rows if row_names}
    for image, row_names in labels.rows:
        row_indices = {indices[name] for name in row_names}
        if len(row_indices) > 1 and not multi_label:
            raise DataError(
                f"A row of {table} gives {image.name} the labels {', '.join(row_names)}, but "
                f"{spec.name} predicts one class for each image. If it is a multi-label model, "
                'bake it with output = "sigmoid".'
            )
        for index in row_indices if image in labelled_images else [NO_LABEL]:
            classes.setdefault(index, []).append(image)
    return classes


def read_images(root: Path, image_directory: Path | None = None) -> list[Path]:
    """Return the images in the directory or table `root`, ignoring their labels."""
    if root.is_file():
        return ClassTable.read(root, image_directory).get_images()
    if not (images := files.find_files(root)):
        raise DataError(f"There are no images in {root}.")
    return images


def read_class_names(root: Path, image_directory: Path | None = None) -> set[str]:
    """Return the class names in `root` verbatim. The arguments are those of `read_classes`."""
    if root.is_file():
        return set(ClassTable.read(root, image_directory).parse_labels().names)
    names = {directory.name for directory in files.list_subdirectories(root)}
    tables = _find_tables(root, len(names))
    return set[str]().union(*map(read_class_names, tables)) if tables else names


def _find_tables(root: Path, subdirectory_count: int) -> list[Path]:
    """Return the tables that label `root`: its only one, or Roboflow's in each split directory."""
    paths = (path for path in root.glob("*") if not files.is_ignored_filename(path.name))
    tables = [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]
    if subdirectory_count < 2 and len(tables) == 1:
        return tables
    tables = [directory / _ROBOFLOW_TABLE for directory in files.list_subdirectories(root)]
    return [table for table in tables if table.is_file()]


@dataclass(frozen=True)
class SharedImage:
    """One image that is listed under more than one class."""

    classes: tuple[int, ...]
    files: tuple[Path, ...]


@dataclass(frozen=True)
class ClassImageSummary:
    """Statistics of the class images, reported before a bake. Classes are indices."""

    image_counts: dict[int, int]
    """The number of distinct images in each class. Identical files count once."""
    shared_images: tuple[SharedImage, ...]
    undersized_classes: tuple[int, ...]
    """The classes with fewer than MIN_CLASS_IMAGES distinct images."""


def summarize_classes(classes: Mapping[int, Sequence[Path]]) -> ClassImageSummary:
    """Count the images of each class, and find shared images and undersized classes.

    `classes` is the result of `read_classes`. Images are compared by content. An unreadable file
    is not counted; the bake reports it as skipped.
    """
    by_size: dict[int, list[tuple[int, Path]]] = defaultdict(list)
    for index, images in classes.items():
        for file in images:
            with suppress(OSError):
                by_size[file.stat().st_size].append((index, file))
    copies: dict[tuple[int, bytes], list[tuple[int, Path]]] = defaultdict(list)
    for size, entries in by_size.items():
        for index, file in entries:
            # A file with a unique size has no duplicate, so it is not hashed.
            with suppress(OSError):
                copies[size, _hash_file(file) if len(entries) > 1 else b""].append((index, file))
    counts, shared = dict.fromkeys(sorted(classes), 0), []
    for entries in copies.values():
        indices = tuple(sorted({index for index, _ in entries}))
        for index in indices:
            counts[index] += 1
        if len(indices) > 1:
            shared.append(SharedImage(indices, tuple(sorted(file for _, file in entries))))
    shared.sort(key=lambda image: image.files)
    undersized = (i for i, count in counts.items() if count < MIN_CLASS_IMAGES and i != NO_LABEL)
    return ClassImageSummary(counts, tuple(shared), tuple(undersized))


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as data:
        return hashlib.file_digest(data, "sha256").digest()


def _match_classes(names: Sequence[str], spec: ModelSpec, origin: Path) -> dict[str, int]:
    """Return the class index in `spec` of each of `names`, or raise DataError.

    `origin` is the parent of the directories with these names, or the table with these labels.
    A number could be a label, an index, or a directory that ImageFolder sorted as text (0, 1, 10,
    2). If those schemes give different classes, the user must declare one.
    """
    classes = _build_class_names(spec)
    # pandas writes 1 as 1.0 if its column has an empty cell.
    integers = {n: n[:-2] for n in names if re.fullmatch(r"\d+\.0", n) and n not in spec.labels}
    if integers and origin.is_file():
        matches = _match_classes([integers.get(name, name) for name in names], spec, origin)
        return {name: matches[integers.get(name, name)] for name in names}
    indices, numbers, errors = {}, [], []
    for name in names:
        if normalize_name(name).isdecimal():
            numbers.append(name)
            continue
        try:
            indices[name] = classes.parse_index(normalize_name(name))
        except OptionError as error:
            errors.append(str(error))
    if len(errors) > _MAX_LISTED_ERRORS:
        errors[_MAX_LISTED_ERRORS:] = [f"… and {len(errors) - _MAX_LISTED_ERRORS} more."]
    if errors:
        subject = "Directories" if origin.is_dir() else "Labels"
        heading = f"{subject} in {origin} match no one label of the model:"
        raise DataError("\n".join([heading, *errors]))
    return indices | _match_numbers(numbers, spec, origin) if numbers else indices


def _create_label_predicate(spec: ModelSpec) -> Callable[[str], bool]:
    """Return a function that tells whether a name is a label, a synonym or an index of `spec`."""
    classes = _build_class_names(spec)

    @cache
    def is_label(name: str) -> bool:
        with suppress(OptionError):
            return classes.get_index(normalize_name(name)) >= 0
        return False

    return is_label


def _build_class_names(spec: ModelSpec) -> ClassNames:
    # Each part of a label such as "parachute, chute" is a synonym.
    parts = {index: label.split(",") for index, label in enumerate(spec.labels) if "," in label}
    synonyms = {i: (*spec.synonyms.get(i, ()), *names) for i, names in parts.items()}
    return ClassNames(spec.labels, {**spec.synonyms, **synonyms})


def _match_numbers(names: list[str], spec: ModelSpec, origin: Path) -> dict[str, int]:
    class_count = len(spec.labels)
    # The schemes under which every one of `names` maps to a class.
    mappings: dict[str, dict[str, int]] = {}
    for scheme in ("label", "index"):
        with suppress(OptionError):
            mappings[scheme] = {n: spec.classes.parse_index(f"{scheme}:{n}") for n in names}
    candidates = dict(mappings)
    directory_names = sorted(path.name for path in files.list_subdirectories(origin))
    if len(directory_names) == class_count:
        mappings["imagefolder"] = {name: directory_names.index(name) for name in names}

    file = (origin if origin.is_dir() else origin.parent) / _CLASS_NUMBERS_FILENAME
    if file.is_file():
        return mappings[_read_numbering_scheme(file, mappings, class_count)]

    # Only a published model has synonyms, and ImageFolder did not order its classes by number.
    if origin.is_dir() and candidates and not spec.synonyms:
        all_names = sorted(map(str, range(class_count)))
        if "imagefolder" in mappings and sorted(names) != sorted(names, key=int):
            candidates["imagefolder"] = mappings["imagefolder"]
        elif "index" in candidates and set(names) < set(all_names):
            # These may be a subset of the directories that ImageFolder sorted.
            candidates["imagefolder"] = {name: all_names.index(name) for name in names}
    if ambiguous := next((n for n in names if len({m[n] for m in candidates.values()}) > 1), None):
        options = (f"class {m[ambiguous]} by {scheme}" for scheme, m in candidates.items())
        problem = f"In {origin}, {ambiguous!r} could be {', or '.join(options)}."
    elif candidates:
        return next(iter(candidates.values()))
    else:
        problem = (
            f"The numbers in {origin}, up to {max(names, key=int)}, are neither all labels of the "
            f"model nor all indices: its indices are 0 to {class_count - 1}."
        )
    choices = "".join(f"\n  {scheme}: if {_NUMBERING_SCHEMES[scheme]}" for scheme in mappings)
    example = ambiguous or names[0]
    ending = f", or put one of these words in {file}:{choices}" if choices else "."
    raise DataError(f"{problem} Write each one like label:{example} or index:{example}{ending}")


def _read_numbering_scheme(file: Path, valid_schemes: Container[str], class_count: int) -> str:
    scheme = read_text(file).strip().lower()
    if scheme not in _NUMBERING_SCHEMES:
        raise DataError(f"{file} must contain one of the words {', '.join(_NUMBERING_SCHEMES)}.")
    if scheme not in valid_schemes:
        causes = {
            "label": "not every number there is a label of the model",
            "index": f"the model's indices are only 0 to {class_count - 1}",
            "imagefolder": f"the directory count is not the model's class count, {class_count}",
        }
        raise DataError(f"{file} says {scheme!r}, but {causes[scheme]}.")
    return scheme
