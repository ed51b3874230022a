"""Decoding of a path, bytes, a PIL image or an array to 8-bit RGB, and snapshots of sources."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from conceptserve.core import limits
from conceptserve.core.arrays import Array, ImageInput
from conceptserve.core.errors import ImageError, TooLargeError
from conceptserve.core.threads import SharedSetting
from conceptserve.images import geometry
from conceptserve.images.decoding import pixel_formats, tiff
from conceptserve.images.decoding.pixel_formats import SampleEncoding, is_high_bit_depth
from conceptserve.images.decoding.pixel_rules import DEFAULT_PIXEL_RULES, PixelRules
from conceptserve.images.geometry import Box, PreprocessedImage, Size, split_into_strips

type ImageSource = ImageInput | PreprocessedImage | InvalidImage

# Pillow supports about forty formats, and passes one of them to Ghostscript.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
IMAGE_FORMATS = (*_PILLOW_FORMATS, "HEIF")


@dataclass(frozen=True)
class InvalidImage:
    """A source that is already known to be invalid. Decoding it raises its error."""

    error_type: type[ImageError]
    message: str


@dataclass(frozen=True)
class DecodedImage:
    """An upright 8-bit RGB image."""

    image: Image.Image
    orientation: int
    """The EXIF orientation that was applied, which the image's masks need too."""


@dataclass(frozen=True)
class StoredImage:
    """An image's pixels as its file stores them: not yet upright, and in any mode.

    Conversion makes several copies of its input, so it runs on one strip at a time.
    """

    pixels: Image.Image
    orientation: int
    rules: PixelRules
    low_bytes: Image.Image | None
    """The low bytes of a 16-bit color image, of which `pixels` has the high bytes."""
    encoding: SampleEncoding

    @property
    def size(self) -> Size:
        """The width and height of the upright image."""
        return geometry.to_oriented_size(self.pixels.size, self.orientation)

    def to_rgb_image(self) -> Image.Image:
        """Return the upright image in 8-bit RGB."""
        has_profile = self.rules.colour_profiles and self.pixels.info.get("icc_profile")
        needs_conversion = has_profile or self.pixels.has_transparency_data or self.low_bytes
        if self.pixels.mode == "RGB" and self.orientation == 1 and not needs_conversion:
            return self.pixels
        image = Image.new("RGB", self.size)
        for box in split_into_strips((0, 0, *self.size)):
            image.paste(strip := self.crop(box), box[:2])
            image.info = strip.info
        return image

    def crop(self, box: Box) -> Image.Image:
        """Return the region `box` of the upright image, in 8-bit RGB."""
        left, top, right, bottom = box
        if self.orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        flips_x, flips_y = geometry.get_reversed_axes(self.orientation)
        if flips_x:
            left, right = self.pixels.width - right, self.pixels.width - left
        if flips_y:
            top, bottom = self.pixels.height - bottom, self.pixels.height - top
        with translate_decoder_errors():
            region = self._convert_region((left, top, right, bottom))
            return geometry.apply_orientation(region, self.orientation)

    @property
    def _value_range(self) -> tuple[float, float] | None:
        return self.rules.value_range or self.encoding.default_range

    def _convert_region(self, box: Box) -> Image.Image:
        region = self.pixels if box == (0, 0, *self.pixels.size) else self.pixels.crop(box)
        if self.low_bytes or (is_high_bit_depth(region) and self.encoding != SampleEncoding()):
            levels = pixel_formats.to_eight_bits(self.get_raw_values(box), self._value_range)
            if self.encoding.is_white_zero:
                levels = 255 - levels
            if region.mode == "RGBA":
                levels = np.dstack([levels, np.asarray(region.getchannel("A"))])
            region = Image.fromarray(levels)
            region.info = self.pixels.info
        return pixel_formats.to_rgb(region, self.rules)

    def check_value_range(self) -> None:
        """Raise ImageError if any value is out of range, including those that a crop discards."""
        if self.low_bytes or is_high_bit_depth(self.pixels):
            strips = map(self.get_raw_values, split_into_strips((0, 0, *self.pixels.size)))
            extrema = [(values.min(), values.max()) for values in strips]
            pixel_formats.validate_value_range(np.array(extrema), self._value_range)

    def get_raw_values(self, box: Box | None = None) -> Array:
        """Return the stored values in `box`, for an image of more than 8 bits per sample."""
        values = np.asarray(self.pixels.crop(box))
        if not self.low_bytes:
            return values.view(np.uint32) if self.encoding.is_uint32 else values
        combined: Array = values.astype(np.uint16) << 8 | np.asarray(self.low_bytes.crop(box))
        return combined[..., :3]


def decode_image(source: ImageSource, rules: PixelRules = DEFAULT_PIXEL_RULES) -> DecodedImage:
    """Decode `source`: a path, bytes, a PIL image, an HWC array or a CHW tensor.

    For a model's input, pass its `Preprocessing` as `rules`. Raises ImageError for anything but a
    complete image within the limits.
    """
    stored = load_image(source, rules)
    return DecodedImage(stored.to_rgb_image(), stored.orientation)


def load_image(source: ImageSource, rules: PixelRules = DEFAULT_PIXEL_RULES) -> StoredImage:
    """Load `source` like `decode_image`, but defer conversion, as for resizing a large image."""
    stored = load_image_unchecked(source, rules)
    with translate_decoder_errors():
        stored.check_value_range()
    return stored


def load_image_unchecked(
    source: ImageSource, rules: PixelRules = DEFAULT_PIXEL_RULES
) -> StoredImage:
    """Load `source` without checking the value range, for pixels that are only copied."""
    with translate_decoder_errors():
        if isinstance(source, str | os.PathLike):
            source = read_image_file(source)
        image = open_image(source, rules)
        encoding, low_bytes = pixel_formats.get_sample_encoding(image), None
        if rules.value_range and encoding.is_truncated:
            if source is not image:
                low_bytes = pixel_formats.load_low_bytes(open_image(source))
            if low_bytes is None:
                raise ImageError(
                    "Pillow drops the low bits of this 16-bit image, which the bundle's value "
                    "range needs. Send an array, or the bytes of a greyscale or RGB file: a PNG, "
                    "or a TIFF with PlanarConfiguration=1."
                )
        load_pixels(image)
        orientation = geometry.get_exif_orientation(image) if rules.exif == "apply" else 1
        return StoredImage(image, orientation, rules, low_bytes, encoding)


def load_pixels(image: Image.Image) -> None:
    """Decode the pixels of an image that `open_image` has checked against the limits."""
    with _avif_pixel_limit if image.format == "AVIF" else nullcontext():
        image.load()


@contextmanager
def _raise_pixel_limit() -> Iterator[None]:
    """Raise Pillow's limit, of which an AVIF may use only half: under 48 megapixels."""
    previous = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = previous and max(previous, 2 * limits.MAX_PIXELS)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


_avif_pixel_limit = SharedSetting(_raise_pixel_limit)


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception from a decoder to an ImageError that names the cause."""
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        formats = ", ".join(IMAGE_FORMATS)
        message = f"The data cannot be decoded: it is not an image in one of {formats}."
        raise ImageError(message) from None
    except Image.DecompressionBombError:
        message = f"The image is too large: the limit is {limits.MAX_PIXELS:,} pixels."
        raise TooLargeError(message) from None
    except MemoryError:
        raise TooLargeError("The image is too large: there is no memory to decode it.") from None
    except Exception as error:  # Decoders raise a dozen types on damaged files.
        raise ImageError(f"The image cannot be decoded: {error}") from error


def read_high_depth_values(data: bytes) -> Array | None:
    """Return the stored values of the file `data`, or None if it has only 8 bits per sample."""
    image = open_image(data)
    encoding = pixel_formats.get_sample_encoding(image)
    if not encoding.is_truncated and not is_high_bit_depth(image):
        return None
    low_bytes = pixel_formats.load_low_bytes(open_image(data)) if encoding.is_truncated else None
    if encoding.is_truncated and low_bytes is None:
        # The high bytes are enough to show that the values need a stated range.
        return np.asarray(image, np.uint16) << 8
    return StoredImage(image, 1, DEFAULT_PIXEL_RULES, low_bytes, encoding).get_raw_values()


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    """Return the bytes at `path`. Raises ImageError if the file is unreadable or too large."""
    file = Path(path)
    try:
        limits.check_bytes(file.stat().st_size)
        return file.read_bytes()
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror}.") from error


def open_image(source: ImageSource, rules: PixelRules = DEFAULT_PIXEL_RULES) -> Image.Image:
    """Read an image's header and check its size. Pillow decodes the pixels on first use."""
    image = _open_source(source, rules)
    if not image.width or not image.height:
        raise ImageError("The image is empty: it has no pixels.")
    limits.check_size(*image.size)
    if (tags := tiff.get_tiff_tags(image)) is not None:
        tiff.check_intensities(tags)
    return image


def _open_source(source: ImageSource, rules: PixelRules) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, InvalidImage):
        raise source.error_type(source.message)
    if isinstance(source, str | os.PathLike):
        source = read_image_file(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        return pixel_formats.convert_array_to_image(source, rules.value_range)
    if not source:
        raise ImageError("The image is empty: it has no bytes.")
    limits.check_bytes(len(source))
    if bytes(source[:4]) in tiff.TIFF_PREFIXES:
        return tiff.open_tiff(source)
    file = io.BytesIO(source)
    try:
        # Pillow measures a BytesIO with `getbuffer`, which copies it. Raw pixels are large.
        is_raw = source[:2] == b"P6"
        return Image.open(io.BufferedReader(file) if is_raw else file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if source[4:8] != b"ftyp":
            raise
        # Imported lazily, since it loads a video codec. It is not registered with Pillow, which
        # would change the formats that the host program can open.
        import pillow_heif

        if not pillow_heif.is_supported(io.BytesIO(source)):
            raise
        heif: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(source))
        # Otherwise `draft` substitutes an embedded thumbnail, which may show other pixels.
        heif.info["thumbnails"] = []
        return heif


def snapshot_image(source: ImageSource) -> ImageSource:
    """Return a source that decodes as `source` does now, however `source` is mutated later.

    Bytes and paths are not copied, so a path's file is read when it is decoded. A PIL image that
    is not yet loaded is loaded here. For an invalid image, decoding the snapshot raises the error.
    """
    if isinstance(source, str | bytes | InvalidImage):
        return source
    try:
        with translate_decoder_errors():
            return _copy_source(source)
    except ImageError as error:
        return InvalidImage(type(error), str(error))


def _copy_source(source: ImageSource) -> ImageSource:
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Image.Image):
        return _copy_pil_image(source)
    if isinstance(source, PreprocessedImage):
        return replace(source, pixels=source.pixels.copy())
    if pixel_formats.is_tensor(source):
        return source.detach().clone()
    # A read-only array is copied too: it may be a view of a buffer that its owner writes to.
    return np.asarray(source).copy()


def _copy_pil_image(source: Image.Image) -> Image.Image:
    encoding = pixel_formats.get_sample_encoding(open_image(source))
    load_pixels(source)
    snapshot = source.copy()
    pixel_formats.set_sample_encoding(snapshot, encoding)
    # `copy` omits changes made through `getexif`. Damaged EXIF data is left for decoding to find.
    with suppress(Exception):
        orientation = geometry.get_exif_orientation(source)
        snapshot.getexif()[ExifTags.Base.Orientation] = orientation
    return snapshot
