"""Data sets that store a mask for each image, with a class id or a color per pixel."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError, ImageError
from conceptserve.images.decoding import tiff
from conceptserve.images.decoding.pixel_formats import get_sample_encoding
from conceptserve.images.files import find_directories, find_files, find_first_file
from conceptserve.images.geometry import Size
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources import dataset
from conceptserve.sources.config import Source
from conceptserve.sources.dataset import Dataset, Example, LabelMap, get_unique_values
from conceptserve.sources.name_lists import NameList, read_names

MasksByImage = dict[Path, Path | None]
"""The mask file of each image, or None if it has none."""

_VOID_VALUE = 255
_MASK_SAMPLE_SIZE = 100
_MASK_SUFFIXES = frozenset({".png", ".bmp", ".tif", ".tiff", ".gif"})
_NAME_LIST_FILENAMES = ("classes.txt", "classes.csv", "classes.json", "labelmap.txt")
_RGB_WEIGHTS = (1, 256, 65536)
# Black, and the color of object boundaries in Pascal VOC.
_UNLABELLED_COLORS = (0, int(np.dot((224, 224, 192), _RGB_WEIGHTS)))


@dataclass(frozen=True)
class MaskLegend:
    names: Mapping[int, ConceptKey]
    unlabelled: frozenset[int]
    uses_colors: bool = False
    """Whether the values are colors, packed as R + 256 G + 65536 B."""


@dataclass(frozen=True, slots=True)
class MaskFile:
    """A mask file in which every value must be defined by `legend`."""

    path: Path
    legend: MaskLegend

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        read_mask = _read_packed_colors if self.legend.uses_colors else _read_class_ids
        mask = read_mask(self.path)
        unknown = get_unique_values(mask) - self.legend.names.keys() - self.legend.unlabelled
        if unknown and self.legend.uses_colors:
            color = ",".join(map(str, min(unknown).to_bytes(3, "little")))
            raise DataError(
                f"{self.path} has the colour {color}, which has no name. Add it to the list of "
                "names, as `void` if it means unlabelled. Resizing a mask with smoothing also "
                "produces such colours."
            )
        if unknown:
            raise DataError(
                f"{self.path} has the value {min(unknown)}, which has no name. Set first_id "
                "(--first-id) if the names are numbered from the wrong start, or, in a recipe, "
                f"ignore = [{min(unknown)}] if the value means unlabelled."
            )
        yield LabelMap(mask, self.legend.names)


@dataclass(frozen=True, slots=True)
class PackedMask:
    """A mask whose class ids are packed as R + 256 G + 65536 B, as in COCO panoptic and Broden."""

    path: Path
    names: Mapping[int, ConceptKey]

    def iter_label_maps(self, image_size: Size) -> Iterator[LabelMap]:
        with _open_mask(self.path) as image:
            mask = _get_stored_values(image, self.path)
        yield LabelMap(mask[..., :3] @ _RGB_WEIGHTS if mask.ndim == 3 else mask, self.names)


def read(root: Path, source: Source) -> Dataset | None:
    """Read each pair of images/ and masks/ in and below `root`, with the names in classes.txt."""
    if not ((root / "images").is_dir() and (root / "masks").is_dir()):
        return None
    groups: dict[Path, MasksByImage] = defaultdict(dict)
    for directory in find_directories(root, "images"):
        if (mask_directory := directory.with_name("masks")).is_dir():
            names_file = _find_name_list(directory, root)
            groups[names_file] |= match_images_to_masks(directory, mask_directory)
    splits = [
        build_mask_dataset("mask folders", masks, infer_legend(names_file, masks, source))
        for names_file, masks in groups.items()
    ]
    return dataset.merge_datasets(splits)


def _find_name_list(directory: Path, root: Path) -> Path:
    """Return the name list that is nearest to `directory`, searching up to `root`."""
    parents = directory.relative_to(root).parents
    candidates = (root / parent / name for parent in parents for name in _NAME_LIST_FILENAMES)
    if names_file := find_first_file(candidates):
        return names_file
    raise DataError(f"{directory.parent} has masks/, but no classes.txt that names their values.")


def find_masks(directory: Path) -> list[Path]:
    """Return the files below `directory` that could be masks."""
    return find_files(directory, _MASK_SUFFIXES)


def match_images_to_masks(image_directory: Path, mask_directory: Path) -> MasksByImage:
    """Match each image in `image_directory` to the mask of the same name in `mask_directory`."""
    files = find_masks(mask_directory)
    by_name = {file.relative_to(mask_directory).with_suffix(""): file for file in files}
    masks = {}
    for image in find_files(image_directory):
        name = image.relative_to(image_directory)
        masks[image] = by_name.get(name.with_suffix("")) or by_name.get(name)
    if not any(masks.values()):
        raise DataError(f"No image in {image_directory} has a same-named mask in {mask_directory}.")
    return masks


def build_mask_dataset(format_name: str, masks: MasksByImage, legend: MaskLegend) -> Dataset:
    """Build a data set from `masks`. Images without a mask are reported as skipped."""
    concepts = tuple(dict.fromkeys(legend.names.values()))
    scope = frozenset(concepts)
    files = {image: MaskFile(mask, legend) for image, mask in masks.items() if mask}
    examples = [Example(image, (), (file,), scope) for image, file in files.items()]
    skipped = tuple((str(image), "It has no mask.") for image, mask in masks.items() if not mask)
    return Dataset(format_name, concepts, examples, skipped=skipped)


def build_id_legend(names: Mapping[int, str], source: Source) -> MaskLegend:
    """Build the legend for masks whose values are the keys of `names`."""
    keys = dataset.map_ids_to_keys(names, source)
    return MaskLegend(keys, frozenset({0, _VOID_VALUE, *names, *source.ignore} - keys.keys()))


def infer_legend(names_file: Path, masks: MasksByImage, source: Source) -> MaskLegend:
    """Infer the legend from `names_file` and a sample of `masks`. Raise DataError if ambiguous."""
    name_list = read_names(names_file)
    paths = [mask for mask in masks.values() if mask]
    sample = paths[:: max(1, len(paths) // _MASK_SAMPLE_SIZE)]
    if name_list.colors and any(_is_color_mask(mask, name_list) for mask in sample):
        return _build_color_legend(name_list, source)
    return build_id_legend(_map_values_to_names(name_list, sample, source), source)


def is_coco_stuff(names: Mapping[int, str]) -> bool:
    return (names.get(1), names.get(182)) == ("person", "wood")


def _is_color_mask(mask_path: Path, name_list: NameList) -> bool:
    """Return whether `mask_path` stores colors. A `name_list` with colors may describe id masks."""
    with suppress(ImageError), _open_mask(mask_path) as image:
        if image.mode in ("RGB", "RGBA") and _has_color(np.asarray(image)):
            return True
        if image.mode in ("RGB", "RGBA") or not name_list.has_ids:
            named_colors = {int(np.dot(rgb, _RGB_WEIGHTS)) for rgb in name_list.colors.values()}
            return bool(get_unique_values(_read_packed_colors(mask_path)) & named_colors - {0})
    return False


def _build_color_legend(name_list: NameList, source: Source) -> MaskLegend:
    keys = dataset.map_ids_to_keys(name_list.names, source)
    ids: dict[int, int] = {}
    for class_id, color in name_list.colors.items():
        first_id = ids.setdefault(int(np.dot(color, _RGB_WEIGHTS)), class_id)
        if keys.get(first_id) != keys.get(class_id):
            raise DataError(
                f"{name_list.path} gives {name_list.names[first_id]!r} and "
                f"{name_list.names[class_id]!r} the same colour, {color}. Change one and re-export."
            )
    names = {value: keys[class_id] for value, class_id in ids.items() if class_id in keys}
    unlabelled = frozenset({*_UNLABELLED_COLORS, *ids} - names.keys())
    return MaskLegend(names, unlabelled, uses_colors=True)


def _map_values_to_names(name_list: NameList, sample: list[Path], source: Source) -> dict[int, str]:
    names = name_list.names
    if not (ids := sorted(i for i, name in names.items() if not dataset.is_unlabelled(name))):
        raise DataError(f"{name_list.path} names no concept.")
    first_name = names[ids[0]]
    first_value: int | None = source.first_id
    if first_value is None:
        values: set[int] = set()
        for mask in sample:
            with suppress(ImageError):
                values |= get_unique_values(_read_class_ids(mask)) - set(source.ignore)
        if len(ids) == 1 and values <= {0, _VOID_VALUE}:  # A binary mask.
            return {_VOID_VALUE: first_name}
        first_value = _infer_first_value(name_list, ids, values)
    if first_value is None:
        raise DataError(
            f"{name_list.path} is ambiguous: mask value 0 could be {first_name!r} or unlabelled. "
            f"Set first_id (--first-id) to 0 if 0 is {first_name!r}, or to 1 if 0 is unlabelled."
        )
    return {value - ids[0] + first_value: name for value, name in names.items()}


def _infer_first_value(name_list: NameList, ids: list[int], values: set[int]) -> int | None:
    """Return the mask value of the first concept, or None if it could be either 0 or 1.

    `ids` are the sorted concept ids in `name_list`, and `values` are those in the masks.
    """
    names = name_list.names
    # The maximum value of 1-based numbering cannot occur with 0-based numbering.
    is_one_based = ids[-1] - ids[0] + 1 in values
    if not name_list.has_ids and ids[0] == 0:
        return 1 if is_one_based else None
    if not name_list.has_ids and names[0] == "__ignore__":  # LabelMe's lists start at -1.
        return ids[0] - 1
    # 1-based ids are often stored minus one, with 255 for unlabelled. COCO-Stuff has both variants.
    may_be_shifted = is_coco_stuff(names) or (0 not in names and {0, _VOID_VALUE} <= values)
    return None if ids[0] == 1 and may_be_shifted and not is_one_based else ids[0]


@contextmanager
def _open_mask(path: Path) -> Iterator[Image.Image]:
    try:
        data = path.read_bytes()
        if data.startswith(tiff.TIFF_PREFIXES):
            yield tiff.open_tiff(data)
        else:
            yield Image.open(io.BytesIO(data), formats=("PNG", "BMP", "GIF"))
    except tiff.TiffLayoutError as error:
        raise DataError(f"The mask {path} cannot be used. {error}") from error
    except DataError:
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt files.
        raise ImageError(f"Its mask, {path}, cannot be read: {error}") from error


def _get_stored_values(image: Image.Image, path: Path) -> Array:
    """Return the integers stored in `image`, reverting Pillow's scaling and inversion."""
    if get_sample_encoding(image).is_truncated:
        raise DataError(f"The mask {path} has several 16-bit channels. Save it in greyscale.")
    values = np.asarray(image)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise DataError(f"The mask {path} has float values that are not whole class numbers.")
    values = values.astype(np.int32)
    if (tags := tiff.get_tiff_tags(image)) is None:
        return values
    if image.mode == "1" and tiff.is_white_zero(tags):
        raise DataError(
            f"The mask {path} is a 1-bit TIFF in which 0 is white (PhotometricInterpretation=0), "
            "so its region could be the white pixels or the ones. Save it as an 8-bit PNG."
        )
    if image.mode == "L":
        scale = 255 // (2 ** tiff.get_bit_depth(tags) - 1)
        values = (255 - values if tiff.is_white_zero(tags) else values) // scale
    return values


def _has_color(mask: Array) -> bool:
    return bool(mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any())


def _read_packed_colors(path: Path) -> Array:
    with _open_mask(path) as image:
        if (tags := tiff.get_tiff_tags(image)) is not None:
            tiff.check_intensities(tags)
        return np.asarray(np.asarray(image.convert("RGB"), np.int32) @ _RGB_WEIGHTS)


def _read_class_ids(path: Path) -> Array:
    """Read the class ids in `path`, shape (height, width). A palette image gives its indices."""
    with _open_mask(path) as image:
        mask = _get_stored_values(image, path)
    if mask.ndim == 2:
        return mask
    if _has_color(mask):
        raise DataError(
            f"{path} is in colour, but the list of names gives no colours. Write its lines like "
            "`1,crack,255,0,0`, or save the masks as class numbers in greyscale or a palette."
        )
    return mask[..., 0]
