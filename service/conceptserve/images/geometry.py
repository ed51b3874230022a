"""The geometry between an image's stored pixels, its upright form and the model's input."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from conceptserve.core.arrays import Array, Pixels

Size = tuple[int, int]
"""Width and height, as in Pillow."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

STRIP_PIXELS = 2**17
"""A larger image is read in strips of about this many pixels."""

_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, where 1 means upright."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _ORIENTATION_TRANSPOSES else 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` upright, given its EXIF `orientation`."""
    if orientation not in _ORIENTATION_TRANSPOSES:
        return image
    return image.transpose(_ORIENTATION_TRANSPOSES[orientation])


def get_reversed_axes(orientation: int) -> tuple[bool, bool]:
    """Return whether the EXIF `orientation` reverses the stored columns, and the stored rows."""
    return orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)


def to_oriented_size(size: Size, orientation: int) -> Size:
    """Swap the width and the height if the EXIF `orientation` transposes the axes."""
    return size[::-1] if orientation > 4 else size


def split_into_strips(box: Box, is_vertical: bool = False) -> list[Box]:
    """Split `box` into strips of about STRIP_PIXELS: horizontal, or vertical with `is_vertical`."""
    left, top, right, bottom = box
    if is_vertical:
        step = max(1, STRIP_PIXELS // (bottom - top))
        return [(x, top, min(x + step, right), bottom) for x in range(left, right, step)]
    step = max(1, STRIP_PIXELS // (right - left))
    return [(left, y, right, min(y + step, bottom)) for y in range(top, bottom, step)]


@dataclass(frozen=True)
class ViewGeometry:
    """The position of the model's input window in one image.

    The image is scaled, and the input is a centered window of it, padded where necessary.
    """

    image_size: Size
    scaled_size: Size
    window_size: Size
    round_down: bool = False
    """Whether a half-pixel crop offset is rounded down, instead of to the nearest even integer."""

    @cached_property
    def window_offset(self) -> Size:
        """The window's top left corner in the scaled image; negative where it is padded."""
        to_int = int if self.round_down else round
        left, top = (
            to_int((scaled - window) / 2) if scaled >= window else -((window - scaled) // 2)
            for scaled, window in zip(self.scaled_size, self.window_size, strict=True)
        )
        return left, top

    @property
    def downscale_factor(self) -> float:
        """The ratio of `image_size` to `scaled_size`, on the axis where it is smaller."""
        (width, height), (scaled_width, scaled_height) = self.image_size, self.scaled_size
        return min(width / scaled_width, height / scaled_height)

    @cached_property
    def scaled_box(self) -> Box:
        """The intersection of the scaled image and the window."""
        corners = np.array([self.window_offset, np.add(self.window_offset, self.window_size)])
        left, top, right, bottom = corners.clip(0, self.scaled_size).ravel().tolist()
        return left, top, right, bottom

    def pad_to_window(self, image: Image.Image, fill: tuple[int, ...]) -> Image.Image:
        """Pad `image`, the contents of `scaled_box`, to `window_size` with the color `fill`."""
        if image.size == self.window_size:
            return image
        canvas = Image.new(image.mode, self.window_size, fill)
        canvas.paste(image, (max(0, -self.window_offset[0]), max(0, -self.window_offset[1])))
        return canvas

    def transform_labels(self, labels: Array, shape: tuple[int, int]) -> Array:
        """Map an upright integer label map to the window, at `shape`, with -1 in any padding."""
        image = Image.fromarray(labels.astype(np.int32))
        scaled = image.resize(self.scaled_size, Image.Resampling.NEAREST)
        window = self.pad_to_window(scaled.crop(self.scaled_box), (-1,))
        return np.asarray(window.resize(shape[::-1], Image.Resampling.NEAREST))

    def to_image_coordinates(self, points: Array) -> Array:
        """Map `(..., 2)` x, y fractions of the window to image pixels, without clipping."""
        scale = np.divide(self.image_size, self.scaled_size)
        return np.asarray((points * self.window_size + self.window_offset) * scale)

    def to_window_coordinates(self, points: Array) -> Array:
        """Invert `to_image_coordinates`."""
        scale = np.divide(self.scaled_size, self.image_size)
        return np.asarray((points * scale - self.window_offset) / self.window_size)

    @cached_property
    def window_box(self) -> list[int]:
        """The window in image pixels, padding included: left, top, right, bottom."""
        return [round(value) for value in self.window_bounds]

    @cached_property
    def visible_box(self) -> list[int]:
        """`window_box`, clipped to the image."""
        left, top, right, bottom = self.window_box
        width, height = self.image_size
        left, top = min(max(left, 0), width - 1), min(max(top, 0), height - 1)
        right, bottom = min(max(right, left + 1), width), min(max(bottom, top + 1), height)
        return [left, top, right, bottom]

    @cached_property
    def visible_fractions(self) -> list[float]:
        """`visible_box` as fractions of the window, which excludes only letterbox padding."""
        corners = np.reshape(self.visible_box, (2, 2))
        return list(self.to_window_coordinates(corners).ravel().tolist())

    @cached_property
    def window_bounds(self) -> list[float]:
        """`window_box` before rounding."""
        return list(self.to_image_coordinates(np.array([[0, 0], [1, 1]])).ravel().tolist())


class ImageMetadata(NamedTuple):
    """The transformation from one image to the model's input."""

    view: ViewGeometry
    orientation: int
    fast_path: Literal["slight", "full"] | None = None
    """The extent of fast decoding. Only "full" counts when agreement is measured."""

    def to_json(self) -> bytes:
        """Serialize the image size and the orientation, for `deserialize_image`."""
        return json.dumps([self.view.image_size, self.orientation]).encode()


@dataclass(frozen=True)
class PreprocessedImage:
    """An image that is already the model's input, which preprocessing returns unchanged."""

    pixels: Pixels
    metadata: ImageMetadata
