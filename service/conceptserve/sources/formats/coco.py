"""COCO's JSON: instances (polygons, run lengths or boxes) and panoptic."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from conceptserve.core.errors import DataError
from conceptserve.core.text import read_json
from conceptserve.images import files
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, map_ids_to_keys, merge_datasets
from conceptserve.sources.formats.masks import PackedMask
from conceptserve.sources.image_paths import ImagePathResolver, find_image
from conceptserve.sources.shapes import Outline, Shapes, box_outline, parse_rotation

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_")
_MAX_PROBE_FILES = 20
"""If this many JSON files are not COCO, the search stops: there may be one for each image."""


def read(path: Path, source: Source) -> Dataset | None:
    """Read the JSON file `path`, or all those below it. A split without images is skipped."""
    probe_files = _list_probe_files(path)
    splits, unresolved, resolver = [], [], ImagePathResolver()

    def read_file(file: Path) -> None:
        data = read_json(file)
        if isinstance(data, dict) and {"images", "annotations", "categories"} <= data.keys():
            if directory := _find_image_directory(file, data["images"]):
                splits.append(_read_split(file, data, directory, resolver, source))
            elif data["images"]:
                unresolved.append(file)

    for file in probe_files:
        read_file(file)
    if not splits and not unresolved:
        return None
    for file in sorted(set(files.find_files(path, {".json"})).difference(probe_files)):
        if not file.name.startswith(_OTHER_TASK_PREFIXES):
            read_file(file)
    if not splits:
        raise DataError(f"Images of {unresolved[0]} are not beside it or in a nearby directory.")
    cause = "None of the images that it lists is beside it or in a directory of its split."
    skipped = tuple((str(file), cause) for file in unresolved)
    return replace(merge_datasets(splits), skipped=skipped)


def _list_probe_files(path: Path) -> list[Path]:
    """Return the files that decide whether `path` is in COCO's format."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" else []
    directories = files.list_subdirectories(path)
    probe_files = set(_list_json_files([path / "annotations"]))
    for group in ([path], directories, [parent / "annotations" for parent in directories]):
        probe_files.update(_list_json_files(group)[:_MAX_PROBE_FILES])
    return sorted(probe_files)


def _list_json_files(directories: list[Path]) -> list[Path]:
    paths = (path for parent in directories for path in sorted(parent.glob("*.[jJ][sS][oO][nN]")))
    visible = (path for path in paths if not files.is_ignored_filename(path.name))
    return [path for path in visible if not path.name.startswith(_OTHER_TASK_PREFIXES)]


def _find_image_directory(file: Path, images: list[dict[str, Any]]) -> Path | None:
    """Return the directory of the images that `file` lists, or None if they are absent.

    Splits often repeat file names, such as frame_000000.jpg. So the nearest directory is chosen,
    unless another has over twice as many of the images.
    """
    names = [image["file_name"] for image in images[:: max(1, len(images) // 200)]]
    candidates = []
    for base in (file.parent, files.make_absolute(file).parent.parent):
        candidates += [*_find_split_directories(file, base), base, base / "images", base / "data"]
    counts = {path: sum(bool(find_image(path, name)) for name in names) for path in candidates}
    threshold = max(1, max(counts.values()) / 2)
    return next((path for path, count in counts.items() if count >= threshold), None)


def _find_split_directories(file: Path, base: Path) -> list[Path]:
    """Return the directories in `base` that are named by the longest suffix of `file`'s stem.

    instances_night_train.json belongs to night_train/. Without that directory, it belongs to
    train/, unless that is CVAT's images/train/ and has its own instances_train.json.
    """
    words = file.stem.split("_")
    for start in range(len(words)):
        split = "_".join(words[start:])
        parents = [base, base / "images"]
        if start > 1 and file.with_name(f"{words[0]}_{split}{file.suffix}").is_file():
            parents = [base]
        directories = [parent / split for parent in parents if (parent / split).is_dir()]
        if split and directories:
            return directories
    return []


def _read_split(
    file: Path, data: dict[str, Any], directory: Path, resolver: ImagePathResolver, source: Source
) -> Dataset:
    names = {c["id"]: "" if c["name"] is None else str(c["name"]) for c in data["categories"]}
    keys = map_ids_to_keys(names, source)

    def get_key(entry: dict[str, Any]) -> ConceptKey | None:
        if (class_id := entry["category_id"]) not in names and class_id not in source.ignore:
            raise DataError(f"{file} uses the category id {class_id!r}, which it does not define.")
        return keys.get(class_id)

    by_image = defaultdict(list)
    for entry in data["annotations"]:
        by_image[entry["image_id"]].append(entry)
    is_panoptic = any("segments_info" in entry for entry in data["annotations"][:1])
    scope, examples = frozenset(keys.values()), []
    for image in data["images"]:
        entries = by_image[image["id"]]
        annotations: list[PackedMask | Shapes] = []
        if is_panoptic:
            for entry in entries:
                segments = {s["id"]: key for s in entry["segments_info"] if (key := get_key(s))}
                annotations.append(PackedMask(file.with_suffix("") / entry["file_name"], segments))
        else:
            items = tuple((key, _parse_outline(e)) for e in entries if (key := get_key(e)))
            size = (int(image["width"]), int(image["height"])) if image.get("width") else None
            annotations.append(Shapes(items, size))
        image_path = resolver.resolve_path(directory, image["file_name"])
        examples.append(Example(image_path, (), tuple(annotations), scope))
    format_name = "COCO panoptic" if is_panoptic else "COCO instances"
    return Dataset(format_name, tuple(dict.fromkeys(keys.values())), examples)


def _parse_outline(annotation: dict[str, Any]) -> Outline:
    outline: Outline | None = annotation.get("segmentation")
    if outline and outline != [[]]:
        return outline
    left, top, width, height = map(float, annotation["bbox"])
    attributes = annotation.get("attributes")
    rotation = parse_rotation(attributes.get("rotation") if isinstance(attributes, dict) else None)
    return box_outline(left, top, left + width, top + height, rotation)
