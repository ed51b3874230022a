"""YOLO: one text file per image, with boxes or polygons in normalized coordinates."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from pathlib import Path, PureWindowsPath

import numpy as np

from conceptserve.core.errors import DataError, ImageError
from conceptserve.core.text import read_text
from conceptserve.images import files
from conceptserve.images.geometry import Size
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources import label_files
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, LabelMap, map_ids_to_keys
from conceptserve.sources.name_lists import NameList, parse_names, read_names
from conceptserve.sources.shapes import Shapes, convert_centered_box
from conceptserve.sources.tables import read_yaml

_MAX_CANVAS_SIZE = 1024
_NAME_LIST_PATTERNS = ("classes.txt", "*.names", "_darknet.labels")


@dataclass(frozen=True)
class _YoloConfig:
    """The contents of an Ultralytics YAML file."""

    file: Path
    names: NameList
    path: str
    splits: tuple[str, ...]
    """Image directories, or text files that list images, relative to `path`."""
    has_keypoints: bool


@dataclass(frozen=True)
class _YoloClasses:
    name_list: NameList
    keys: Mapping[int, ConceptKey]
    scope: frozenset[ConceptKey]
    ignored_ids: tuple[int, ...]
    has_keypoints: bool


@dataclass(frozen=True, slots=True)
class _YoloLabelFile:
    path: Path
    classes: _YoloClasses

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        scale = min(1, _MAX_CANVAS_SIZE / max(image_size))
        size = round(image_size[0] * scale), round(image_size[1] * scale)
        items, name_list = [], self.classes.name_list
        for line_number, line in enumerate(read_text(self.path).splitlines(), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            try:
                class_id, points = self._parse_line(line)
            except ValueError as error:
                raise ImageError(f"Line {line_number} of {self.path} is invalid: {error}") from None
            if class_id not in name_list.names and class_id not in self.classes.ignored_ids:
                hint = (
                    f" If its first line, {name_list.header!r}, is a class and not a header, "
                    f"number the lines like `0: {name_list.header}`."
                )
                raise DataError(
                    f"Line {line_number} of {self.path} has the class {class_id}, which has no "
                    f"name in {name_list.path}.{hint if name_list.header else ''}"
                )
            if key := self.classes.keys.get(class_id):
                items.append((key, [(np.reshape(points, (-1, 2)) * size).ravel().tolist()]))
        yield from Shapes(tuple(items), size).iter_label_maps(image_size)

    def _parse_line(self, line: str) -> tuple[int, list[float]]:
        class_id, *values = map(float, line.split())
        # A fifth value after a box is a confidence or a track id.
        if self.classes.has_keypoints or len(values) in (4, 5):
            x, y, width, height = values[:4]
            values = convert_centered_box(x, y, width, height)[0]
        if len(values) < 6 or len(values) % 2 or not class_id.is_integer():
            raise ValueError("it is neither a box nor a polygon")
        if not all(-1 < value < 2 for value in values):
            raise ValueError("its coordinates are not fractions of the image size")
        return int(class_id), values


def read(path: Path, source: Source) -> Dataset | None:
    """Read `path`: a YOLO directory, an Ultralytics YAML file, or Darknet's obj.data.

    The label files are in a labels/ directory parallel to images/, or beside the images.
    """
    path = files.make_absolute(path)
    if path.is_file() and path.suffix.lower() not in (".yaml", ".yml", ".data", ".names"):
        return None
    root = path if path.is_dir() else path.parent
    config = _find_config(path)
    # CVAT and Roboflow store the names in the parent directory of each split.
    parent_files = filter(Path.is_file, (root.parent / "obj.names", root.parent / "data.yaml"))
    names_files = _find_name_lists(root, max_depth=2) or list(parent_files)
    if not config and not names_files:
        return None
    images = local_images = _find_labelled_images(root, recursive=path.is_dir())
    if config:
        images = _find_configured_images(config, local_images, path.is_file() or not local_images)
    candidates = images or files.find_files(root)
    labels = {image: label_files.find_label_file(image, ".txt", ["labels"]) for image in candidates}
    label_paths = [file for file in labels.values() if file]
    if not any(map(_has_shapes, label_paths)) and not (images and label_paths):
        if local_images or path.is_file():
            raise DataError(f"No image of {path} has a YOLO label file of the same name.")
        return None

    @cache
    def read_classes(names_file: Path) -> _YoloClasses:
        file_config = _read_config(names_file)
        name_list = file_config.names if file_config else read_names(names_file)
        keys = map_ids_to_keys(name_list.names, source)
        has_keypoints = bool(file_config and file_config.has_keypoints)
        return _YoloClasses(name_list, keys, frozenset(keys.values()), source.ignore, has_keypoints)

    @cache
    def find_classes(directory: Path) -> _YoloClasses:
        if nearest_config := _find_nearest_config(directory, root, config):
            return read_classes(nearest_config.file)
        return read_classes(_select_name_list(directory, root, names_files))

    labelled_directories = {image.parent for image, file in labels.items() if file}
    examples, unlabelled, concepts = [], [], {}
    for image, file in labels.items():
        label_directories = label_files.get_parallel_directories(image, ["labels"])
        if file:
            classes = find_classes(file.parent)
            examples.append(Example(image, (), (_YoloLabelFile(file, classes),), classes.scope))
            concepts[classes.name_list.path] = classes.keys.values()
        elif label_directories and label_directories[0].is_dir():
            # As in Ultralytics, an image without a label file is a negative of every class.
            examples.append(Example(image, scope=find_classes(label_directories[0]).scope))
        elif image.parent in labelled_directories:  # A split with no labels is omitted silently.
            unlabelled.append(image)
    keys = tuple(dict.fromkeys(chain.from_iterable(concepts.values())))
    skipped = label_files.report_unlabelled(unlabelled, source)
    return Dataset("YOLO", keys, examples, skipped=skipped)


def _has_shapes(file: Path) -> bool:
    """Return whether `file` contains YOLO labels, as opposed to other text such as a caption."""
    with suppress(DataError):
        return bool(re.search(r"^\s*[\d.]+(\s+-?\.?\d\S*){4}", read_text(file), re.MULTILINE))
    return False


def _find_labelled_images(root: Path, recursive: bool = False) -> list[Path]:
    """Return the images in each images/ directory that has a parallel labels/ with text files.

    These are in `root` or its subdirectories. With `recursive`, deeper ones are added to those.
    """
    directories = [parent / "images" for parent in (root, *files.list_subdirectories(root))]
    directories = list(filter(_has_label_directory, directories))
    if directories and recursive:
        directories = list(filter(_has_label_directory, files.find_directories(root, "images")))
    return list(dict.fromkeys(image for path in directories for image in files.find_files(path)))


def _has_label_directory(directory: Path) -> bool:
    return directory.is_dir() and bool(files.find_files(directory.with_name("labels"), {".txt"}))


def _find_nearest_config(
    directory: Path, root: Path, root_config: _YoloConfig | None
) -> _YoloConfig | None:
    """Return the config for the labels in `directory`. An export below `root` may have its own."""
    for parent in directory.parents:
        if root not in parent.parents or not (parent / "images").is_dir():
            continue
        if config := _find_config(parent):
            return config
        if root_config:
            remedy = f"Delete the wrong one for {directory}, or pass {parent} as its own source."
            for names_file in _find_name_lists(parent, max_depth=0):
                _check_same_classes(read_names(names_file), root_config.names, remedy)
    return root_config


def _find_name_lists(root: Path, max_depth: int) -> list[Path]:
    matches = (files.find_shallowest_matches(root, name, max_depth) for name in _NAME_LIST_PATTERNS)
    return list(chain.from_iterable(matches))


def _check_same_classes(first: NameList, second: NameList, remedy: str) -> None:
    if first.names != second.names:
        raise DataError(f"{first.path} and {second.path} list different classes. {remedy}")


def _select_name_list(directory: Path, root: Path, default_paths: list[Path]) -> Path:
    """Return the name list for the label files in `directory`.

    labelImg writes one into every directory that it saves to, and their orders may differ.
    """
    parents = (path for path in (directory, *directory.parents) if path.is_relative_to(root))
    searches = product(parents, _NAME_LIST_PATTERNS)
    matches = (files.find_shallowest_matches(parent, name, 0) for parent, name in searches)
    first, *others = next(filter(None, matches), default_paths)
    remedy = f"Put the correct list in {directory} as classes.txt."
    for other in others:
        _check_same_classes(read_names(first), read_names(other), remedy)
    return first


def _find_config(path: Path) -> _YoloConfig | None:
    candidates = files.find_shallowest_matches(path, "*.y*ml", 0) if path.is_dir() else [path]
    configs = list(filter(None, map(_read_config, candidates)))
    for other in configs[1:]:
        _check_same_classes(configs[0].names, other.names, "Pass the path of the correct one.")
    return configs[0] if configs else None


def _read_config(file: Path) -> _YoloConfig | None:
    data = read_yaml(file) if file.suffix.lower() in (".yaml", ".yml") else None
    if not isinstance(data, dict) or not isinstance(data.get("names"), dict | list):
        return None
    names = parse_names(data["names"], file)
    values = [data.get(split) or [] for split in ("train", "val", "test")]
    splits = [split for value in values for split in ([value] if isinstance(value, str) else value)]
    path = _normalize_path(data.get("path") or ".")
    return _YoloConfig(file, names, path, tuple(splits), "kpt_shape" in data)


def _normalize_path(path: str) -> str:
    return PureWindowsPath(path.strip()).as_posix()


def _find_configured_images(
    config: _YoloConfig, local_images: list[Path], follow_path: bool
) -> list[Path]:
    """Return the images that `config` describes. `local_images` are those in its own directory."""
    root = config.file.parent
    # Ultralytics resolves a relative `path` against its datasets directory or the working
    # directory. A moved data set keeps its old `path`, so the file's own directory is tried last.
    parents = (root, root / "datasets", root.parent / "datasets", root.parent)
    path = Path(config.path).expanduser()
    bases = [files.make_absolute(p / path) for p in parents] if follow_path and path.parts else []
    for base in (*bases, root):
        images = [image for split in config.splits for image in _find_split_images(base, split)]
        images = [*local_images, *images] if base == root else images or _find_labelled_images(base)
        if images:
            return list(dict.fromkeys(images))
    if config.splits and not files.find_files(root):
        raise DataError(
            f"The images that {config.file} names are not in {(bases or [root])[0]}. Set `path:` "
            f"in it to the directory that contains {config.splits[0]}."
        )
    return []


def _find_split_images(base: Path, split: str) -> list[Path]:
    split = _normalize_path(split)
    # Roboflow writes ../train/images for a directory that is beside the YAML file.
    candidates = (files.make_absolute(base / name) for name in (split.removeprefix("../"), split))
    if not (path := next(filter(Path.exists, candidates), None)):
        return []
    if path.is_dir():
        return files.find_files(path)
    images = []
    for line in map(_normalize_path, filter(str.strip, read_text(path).splitlines())):
        names = (line, line.removeprefix("data/"))  # CVAT prefixes each path with data/.
        paths = (parent / name for parent in (path.parent, base) for name in names)
        if image := files.find_first_file(map(files.make_absolute, paths)):
            images.append(image)
    return images
