"""Decoding and resizing a batch of images to the model's input."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from conceptserve.core.arrays import Batch, Pixels
from conceptserve.core.errors import ImageError
from conceptserve.images.decoding.decoder import ImageSource, decode_image, load_image
from conceptserve.images.decoding.pixel_formats import is_tensor, to_channels_last
from conceptserve.images.geometry import ImageMetadata, PreprocessedImage, ViewGeometry
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.fast_jpeg import JpegFile, get_reduction_factor

_MAX_OVERSHOOT = 0.25
"""Bicubic resizing of floats rings past black and white by up to about this much."""

PreprocessedBatch = tuple[Batch, list[ImageMetadata | ImageError]]
"""The pixels of the images that can be decoded, and the metadata or the error of every image."""
Preprocessor = Callable[[Sequence[ImageSource]], PreprocessedBatch]
"""Decodes images, and resizes them to the model's input."""
_Window = tuple[Pixels, ImageMetadata]


def preprocess_exact(image: ImageSource, preprocessing: Preprocessing) -> _Window:
    """Decode one image in full, and resize it as the model's own pipeline does."""
    stored = load_image(image, preprocessing)
    view = preprocessing.compute_view(stored.size)
    return preprocessing.extract_window(stored, view), ImageMetadata(view, stored.orientation)


def preprocess_file(image: bytes, preprocessing: Preprocessing) -> PreprocessedImage:
    """Preprocess one file exactly, for a model in another process."""
    return PreprocessedImage(*preprocess_exact(image, preprocessing))


def deserialize_image(
    pixels: bytes, metadata: bytes, preprocessing: Preprocessing
) -> PreprocessedImage:
    """Rebuild a preprocessed image from `pixels.tobytes()` and `metadata.to_json()`."""
    image_size, orientation = json.loads(metadata)
    view = preprocessing.compute_view(tuple(image_size))
    array = np.frombuffer(pixels, np.uint8).reshape(preprocessing.shape)
    return PreprocessedImage(array, ImageMetadata(view, orientation))


def preprocess_window(image: ImageSource, preprocessing: Preprocessing) -> _Window:
    """Preprocess an `image` that is already cropped to a model's window."""
    size = preprocessing.size[::-1]
    view = ViewGeometry(size, size, size)
    return preprocessing.extract_window(decode_image(image).image, view), ImageMetadata(view, 1)


def convert_model_inputs(
    tensors: Sequence[ImageSource], preprocessing: Preprocessing
) -> PreprocessedBatch:
    """Convert resized, normalized `tensors` to the result of a `Preprocessor`."""
    size = preprocessing.size[::-1]
    metadata = ImageMetadata(ViewGeometry(size, size, size), 1)
    return _preprocess_batch(
        tensors, preprocessing, lambda t: (_convert_normalized_tensor(t, preprocessing), metadata)
    )


def _convert_normalized_tensor(image: object, preprocessing: Preprocessing) -> Pixels:
    """Invert the normalization of the tensor `image`, to 8-bit pixels. Raises ImageError."""
    if not is_tensor(image) or not image.is_floating_point():
        raise ImageError("With normalised=True, an image must be a torch tensor of floats.")
    height, width, channels = preprocessing.shape
    if tuple(image.shape) != (channels, height, width):
        raise ImageError(
            f"With normalised=True, a tensor must have the shape of the model's input, "
            f"{(channels, height, width)}; got {tuple(image.shape)}."
        )
    values = preprocessing.to_unit_rgb(to_channels_last(image))
    if not -_MAX_OVERSHOOT <= values.min() <= values.max() <= 1 + _MAX_OVERSHOOT:
        raise ImageError(
            f"The tensor was not normalised with the bundle's mean {list(preprocessing.mean)} "
            f"and std {list(preprocessing.std)}: undoing that gives values from "
            f"{values.min():.3g} to {values.max():.3g}, where 0 to 1 is expected."
        )
    return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8)


def _preprocess_batch(
    images: Sequence[ImageSource],
    preprocessing: Preprocessing,
    preprocess_image: Callable[[ImageSource], _Window],
) -> PreprocessedBatch:
    windows = np.empty((len(images), *preprocessing.shape), np.uint8)
    entries: list[ImageMetadata | ImageError] = []
    count = 0
    for image in images:
        try:
            windows[count], metadata = preprocess_image(image)
        except ImageError as error:
            entries.append(error)
        else:
            entries.append(metadata)
            count += 1
    return windows[:count], entries


@dataclass(frozen=True)
class CpuPreprocessor:
    """Preprocesses on the calling thread. With `fast`, large JPEGs use the fast path."""

    preprocessing: Preprocessing
    fast: bool

    def __call__(self, images: Sequence[ImageSource]) -> PreprocessedBatch:
        return _preprocess_batch(images, self.preprocessing, self._preprocess_image)

    def _preprocess_image(self, image: ImageSource) -> _Window:
        if isinstance(image, PreprocessedImage):
            return image.pixels, image.metadata
        if self.fast and (jpeg := JpegFile.from_source(image, self.preprocessing)):
            if (pixels := jpeg.preprocess_fast(self.preprocessing)) is not None:
                extent: Final = "full" if get_reduction_factor(jpeg.view) > 1 else "slight"
                return pixels, ImageMetadata(jpeg.view, jpeg.orientation, extent)
            image = jpeg.data
        return preprocess_exact(image, self.preprocessing)
