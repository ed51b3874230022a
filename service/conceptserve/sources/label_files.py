"""Finding an image's label file, and rejecting data sets whose label files would be ignored."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from conceptserve.core.errors import DataError
from conceptserve.core.text import read_json
from conceptserve.images.files import find_files, find_first_file, make_absolute
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, SkippedFiles
from conceptserve.sources.tables import TABLE_SUFFIXES

_PER_IMAGE_SUFFIXES = frozenset({".xml", ".json", ".txt"})
_TEXT_SUFFIXES = frozenset({".jsonl", ".ndjson", ".geojson", ".manifest", ".yaml", ".yml"})
_LABEL_SUFFIXES = _PER_IMAGE_SUFFIXES | _TEXT_SUFFIXES | TABLE_SUFFIXES | {".mat", ".npy", ".npz"}
_MAX_SEARCHED_BYTES = 1_000_000


def find_label_file(image: Path, suffix: str, directory_names: Sequence[str]) -> Path | None:
    """Find `image`'s a.txt or a.jpg.txt, in the parallel `directory_names` or else beside it."""
    names = (image.stem + suffix, image.stem + suffix.upper(), image.name + suffix)
    directories = [*get_parallel_directories(image, directory_names), image.parent]
    return find_first_file(directory / name for directory in directories for name in names)


def read_json_files(paths: Iterable[Path], skipped: SkippedFiles) -> Iterator[tuple[Path, Any]]:
    """Yield each of `paths` with its parsed JSON, and append the unreadable ones to `skipped`."""
    for path in paths:
        try:
            yield path, read_json(path)
        except DataError as error:
            skipped.append((str(path), str(error)))


def get_parallel_directories(image: Path, names: Sequence[str]) -> list[Path]:
    """Return the directory of `image` with its last `images` part replaced by each of `names`."""
    for parent in image.parents:
        if parent.name.lower() in ("images", "jpegimages"):
            return [parent.with_name(name) / image.parent.relative_to(parent) for name in names]
    return []


def report_unlabelled(images: Iterable[Path], source: Source) -> tuple[tuple[str, str], ...]:
    """Return `Dataset.skipped` entries for `images`, which have no label file.

    Many such entries abort the bake, since the format may have been misdetected. If
    `source.format` is set, the images are merely not labelled yet, and are omitted silently.
    """
    cause = "It has no label file. To omit such images, set the `format` in a recipe."
    return () if source.format else tuple((str(image), cause) for image in images)


def reject_unread_labels(root: Path, dataset: Dataset) -> None:
    """Raise DataError if an image below `root` has an adjacent label file that `dataset` omits."""
    if not (files := find_files(root, _PER_IMAGE_SUFFIXES)):
        return
    by_name = {name: image for image in find_files(root) for name in (image, image.with_suffix(""))}
    # An example's image may be its label file, if that embeds the image data.
    labelled = {
        make_absolute(Path(str(example.image)))
        for example in dataset.examples
        if example.annotations or example.image_concepts
    }
    reported = labelled | {make_absolute(Path(name)) for name, _ in dataset.skipped}
    pairs = [(file, image) for file in files if (image := by_name.get(file.with_suffix("")))]
    covered = {image for file, image in pairs if make_absolute(file) in reported}
    for file, image in pairs:
        if image not in covered and make_absolute(image) not in labelled:
            raise DataError(
                f"{root} was read as {dataset.format}, which leaves out the labels in {file}. "
                "Save all the labels in one format, or give each format its own directory. To "
                "ignore them, set the `format` in a recipe."
            )


def reject_label_files(root: Path, images: Sequence[Path]) -> None:
    """Raise DataError if `root`, which no reader recognized, seems to have labels for `images`."""
    if file := _find_any_label_file(root, images):
        hint = " YOLO files need a classes.txt." if file.suffix.lower() == ".txt" else ""
        raise DataError(
            f"{file} looks like a label file, but is in no supported layout; docs/data.md "
            f"lists them.{hint} To name the concepts after the directories instead, write "
            f'{{ path = "{root.name}", format = "folders" }} in a recipe.'
        )


def _find_any_label_file(root: Path, images: Sequence[Path]) -> Path | None:
    """Find a table, a mask, or a file that is named after one of `images` or mentions one."""
    stems, names = {image.stem for image in images}, {image.name for image in images}
    for file in find_files(root, _LABEL_SUFFIXES):
        if file.stem in stems or file.stem in names or file.suffix.lower() in TABLE_SUFFIXES:
            return file
        if re.match("readme|licen[cs]e|credits|attribution", file.name, re.IGNORECASE):
            continue
        if "annotation" in file.name.lower() or _contains_any_name(file, names):
            return file
    for image in images:
        mask = re.fullmatch(r"(.+)[_.-](mask|label|seg|gt)", image.stem, re.IGNORECASE)
        if mask and mask[1] in stems:
            return image
    return None


def _contains_any_name(file: Path, names: set[str]) -> bool:
    with suppress(OSError), file.open("rb") as data:
        text = data.read(_MAX_SEARCHED_BYTES).decode(errors="replace")
        # The second split preserves names that contain spaces.
        splits = (re.split(rf"""[{space}"'<>/\\,;]""", text) for space in (r"\s", r"\t\r\n"))
        return any(not names.isdisjoint(words) for words in splits)
    return False
