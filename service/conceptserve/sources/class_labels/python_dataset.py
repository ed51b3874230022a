"""Class images given in Python, as an `ImageFolder` or any dataset of (image, label)."""

import copy
import csv
import hashlib
import io
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from conceptserve.core.errors import DataError
from conceptserve.core.storage.disk_cache import get_cache_directory, wrap_cache_write_errors
from conceptserve.images.decoding.decoder import load_image_unchecked
from conceptserve.images.decoding.tiff import Photometric
from conceptserve.images.encoding import encode_image
from conceptserve.images.files import has_image_suffix

_FORMAT_FOR_MODE = {
    **dict.fromkeys(("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"), "PNG"),
    **dict.fromkeys(("I", "I;16L", "F", "CMYK"), "TIFF"),
}


def get_dataset_class_names(dataset: object) -> list[str] | None:
    """Return the class names of `dataset`, from torchvision's `classes` attribute, or None."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return get_dataset_class_names(dataset.dataset)
    return [str(name) for name in getattr(dataset, "classes", ())] or None


def write_dataset(dataset: object) -> Path:
    """Write `dataset` to the cache as image files and a table of labels. Return the table's path.

    A bake reads files so that it is resumable, distributable and reproducible.
    """
    directory = get_cache_directory() / "datasets"
    names, rows = get_dataset_class_names(dataset), []
    with wrap_cache_write_errors():
        (image_directory := directory / "photos").mkdir(parents=True, exist_ok=True)
    for index, item in enumerate(_iter_raw_items(dataset)):
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(f"Item {index} of the dataset is not a pair of an image and a label.")
        data, suffix = _encode_item_image(item[0], index)
        file = image_directory / f"{hashlib.sha256(data).hexdigest()[:32]}{suffix}"
        if not file.is_file() or file.stat().st_size != len(data):
            with wrap_cache_write_errors():
                file.write_bytes(data)
        rows.append((f"photos/{file.name}", _format_label(item[1], names, index)))
    if not rows:
        raise DataError("The dataset is empty.")
    csv.writer(text := io.StringIO()).writerows([("file", "label"), *rows])
    data = text.getvalue().encode()
    with wrap_cache_write_errors():
        (table := directory / f"{hashlib.sha256(data).hexdigest()[:16]}.csv").write_bytes(data)
    return table


def _iter_raw_items(dataset: object, indices: Sequence[int] | None = None) -> Iterator[object]:
    """Yield the items of `dataset` at `indices` (default: all), bypassing its transform."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # A Subset.
        indices = dataset.indices if indices is None else [dataset.indices[i] for i in indices]
        yield from _iter_raw_items(dataset.dataset, indices)
        return
    if hasattr(dataset, "transform"):
        dataset = copy.copy(dataset)
        dataset.transform = dataset.transform and _apply_identity
        if hasattr(dataset, "samples") and hasattr(dataset, "loader"):  # An ImageFolder.
            dataset.loader = Path
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        yield from (dataset[i] for i in (range(len(dataset)) if indices is None else indices))
    elif isinstance(dataset, Iterable):
        yield from dataset
    else:
        raise DataError(f"A {type(dataset).__name__} is neither a path nor a dataset.")


def _apply_identity(image: object = None, /, **kwargs: object) -> object:
    """Return the input unchanged. An albumentations transform takes `image` by keyword."""
    return kwargs or image


def _encode_item_image(image: object, item_index: int) -> tuple[bytes, str]:
    """Return `image` as file contents and a suffix. Color conversion is left to preprocessing."""
    if isinstance(image, str | os.PathLike):
        file = Path(image)
        try:
            image = file.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error
        if has_image_suffix(file):
            return image, file.suffix
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image), f".{load_image_unchecked(image).pixels.format}".lower()
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        if array.dtype != np.uint8:
            raise DataError(
                f"Dataset item {item_index} has dtype {array.dtype}, so it may be normalised "
                "already. Pass PIL images, paths or uint8 arrays, and the transform as transform=."
            )
        is_channels_first = array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > 4
        image = array.transpose(1, 2, 0) if is_channels_first else array
    stored = load_image_unchecked(image)
    if not (file_format := _FORMAT_FOR_MODE.get(stored.pixels.mode)):
        return encode_image(stored.to_rgb_image(), "PNG", compress_level=1), ".png"
    (exif := Image.Exif())[ExifTags.Base.Orientation] = stored.orientation
    if stored.encoding.is_white_zero:
        file_format = "TIFF"
        exif[ExifTags.Base.PhotometricInterpretation] = Photometric.WHITE_IS_ZERO
    # Pillow would read an opened TIFF's tags from its file, which may be closed, and would apply
    # its compression, which may be lossy.
    pixels = stored.pixels.copy()
    data = encode_image(pixels, file_format, exif=exif, compress_level=1, compression="raw")
    return data, f".{file_format.lower()}"


def _format_label(label: object, names: list[str] | None, item_index: int) -> str:
    if isinstance(label, str):
        return label
    try:
        index = operator.index(label)  # type: ignore[arg-type]
    except TypeError:
        raise DataError(f"The label of item {item_index} is neither a name nor an index.") from None
    # Numeric class names would be ambiguous in the table, so the index is written explicitly.
    if names and 0 <= index < len(names) and not all(map(str.isdecimal, names)):
        return names[index]
    return f"index:{index}"
