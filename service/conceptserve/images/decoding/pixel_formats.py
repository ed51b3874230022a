"""Conversion of bit depths, color spaces, arrays and tensors to 8-bit RGB, without torch."""

import io
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np
from PIL import Image, ImageCms, ImageFile

from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ImageError
from conceptserve.images.decoding import tiff
from conceptserve.images.decoding.pixel_rules import PixelRules

if TYPE_CHECKING:
    from torch import Tensor

_ENCODING_ATTRIBUTE = "_conceptserve_sample_encoding"
_CHANNEL_COUNTS = (1, 3, 4)
_RANGE_TOLERANCE = 1 / 510
"""Half of an 8-bit level."""


class SampleEncoding(NamedTuple):
    """The properties of a file's samples that Pillow does not apply to its pixels."""

    is_truncated: bool = False
    """The file is 16-bit colour, of which Pillow keeps only the high bytes."""
    is_white_zero: bool = False
    """The lowest value is white. Pillow inverts only samples of up to 8 bits."""
    is_uint32: bool = False
    """The samples are unsigned 32-bit integers, which Pillow holds as signed."""
    default_range: tuple[float, float] | None = None
    """The file's own value range, for a bundle that states none."""


def to_rgb(image: Image.Image, rules: PixelRules) -> Image.Image:
    """Convert `image`, in any mode, to 8-bit RGB according to `rules`."""
    profile = image.info.get("icc_profile") if rules.colour_profiles else None
    if is_high_bit_depth(image):
        values, transparent = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(to_eight_bits(values, rules.value_range))
        if transparent is not None:
            image.putalpha(Image.fromarray(values != transparent))
    alpha = None
    if image.has_transparency_data:
        is_gray = image.mode in ("1", "L", "LA")
        image = image.convert("LA" if is_gray else "RGBA")
        alpha, image = image.getchannel("A"), image.convert("L" if is_gray else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _get_srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None and rules.transparency == "white":
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether Pillow stores `image` in more than 8 bits per sample."""
    return image.mode.startswith("I") or image.mode == "F"


def to_eight_bits(values: Array, value_range: tuple[float, float] | None) -> Pixels:
    """Scale `values` from `value_range` to 0..255. Raises ImageError if any is outside it.

    Pillow's own conversion clips at 255 instead, which turns a 16-bit image white.
    """
    is_float = values.dtype.kind == "f"
    black, white = validate_value_range(values, value_range)
    shifted = np.subtract(values, black, dtype=np.float64)
    # Integers fall into 256 equal bins, which for a whole number of bits keeps the top eight.
    if is_float or white - black < 255:
        levels = np.rint(shifted * (255 / (white - black)))
    else:
        levels = shifted * 256 / (white - black + 1)
    return np.asarray(levels.clip(0, 255), np.uint8)


def validate_value_range(
    values: Array, value_range: tuple[float, float] | None
) -> tuple[float, float]:
    """Return the values of black and white. Raises ImageError if a value lies outside them."""
    is_float = values.dtype.kind == "f"
    black, white = value_range or (0, 1 if is_float else 65535)
    minimum, maximum = float(values.min()), float(values.max())
    # Arithmetic on floats overshoots a little. Up to half a level changes no pixel.
    tolerance = (white - black) / 510 if is_float else 0
    if not black - tolerance <= minimum <= maximum <= white + tolerance:
        raise ImageError(
            f"The image's values run from {minimum:g} to {maximum:g}, outside the range of "
            f"{black:g} to {white:g} that the bundle reads. Send an image that is not normalised, "
            "or bake with the right --value-range BLACK,WHITE."
        )
    return black, white


def get_sample_encoding(image: Image.Image) -> SampleEncoding:
    """Return the encoding of an image. Call it before `image.load`, which discards the tiles."""
    if encoding := getattr(image, _ENCODING_ATTRIBUTE, None):
        return SampleEncoding(*encoding)
    if (tags := tiff.get_tiff_tags(image)) is None:
        tiles = getattr(image, "tile", ())
        return SampleEncoding(image.mode in ("RGB", "RGBA") and any(map(_is_16_bit_tile, tiles)))
    bit_depth = tiff.get_bit_depth(tags)
    if not is_high_bit_depth(image):
        return SampleEncoding(is_truncated=bit_depth == 16)
    return SampleEncoding(
        is_white_zero=tiff.is_white_zero(tags),
        is_uint32=bit_depth == 32 and tiff.get_sample_format(tags) == tiff.SampleFormat.UNSIGNED,
        default_range=(0, 4095) if bit_depth == 12 else None,
    )


def set_sample_encoding(image: Image.Image, encoding: SampleEncoding) -> None:
    """Attach `encoding` to a copy of an opened file, since a copy has no tags and no tiles."""
    # Not in `image.info`, which every image that is converted from this one would inherit.
    setattr(image, _ENCODING_ATTRIBUTE, encoding)


def load_low_bytes(image: Image.Image) -> Image.Image | None:
    """Decode the low bytes of a newly opened 16-bit colour file, by swapping its byte order.

    Returns None for a layout that Pillow does not unpack by its raw mode alone: CMYK,
    premultiplied alpha, PPM and separate planes.
    """
    tags = tiff.get_tiff_tags(image)
    if (tags is not None and tiff.is_planar(tags)) or not isinstance(image, ImageFile.ImageFile):
        return None
    for index, tile in enumerate(image.tile):
        raw_mode = _get_raw_mode(tile)
        if not raw_mode.startswith(("RGB;16", "RGBA;16", "RGBX;16")):
            return None
        is_little_endian = raw_mode[-1] == "L" or (raw_mode[-1], sys.byteorder) == ("N", "little")
        swapped_mode = raw_mode[:-1] + ("B" if is_little_endian else "L")
        args = (swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
        image.tile[index] = tile._replace(args=args)
    image.load()
    return image


def _is_16_bit_tile(tile: ImageFile._Tile) -> bool:
    if tile.codec_name.startswith("ppm") and isinstance(tile.args, tuple):
        return bool(tile.args[-1] == 65535)
    return ";16" in _get_raw_mode(tile)[:-1]  # A final ";16" is BMP's 16 bits for a whole pixel.


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def is_srgb(profile: bytes, mode: str) -> bool:
    """Return whether converting from the ICC `profile` to sRGB is the identity."""
    return not profile or _get_srgb_transform(profile, mode) is None


def build_srgb_lookup_table(profile: bytes, mode: str, level_count: int) -> Pixels | None:
    """Return a lookup table from the ICC `profile` to sRGB, or None if `profile` is sRGB.

    It is indexed by blue, green and red, each with `level_count` levels, and holds RGB values.
    """
    if (transform := _get_srgb_transform(profile, mode)) is None:
        return None
    table = transform.apply(_create_color_lattice(level_count, mode))
    return np.asarray(table).reshape(level_count, level_count, level_count, 3)


def _create_color_lattice(level_count: int, mode: str) -> Image.Image:
    levels = np.linspace(0, 255, level_count).round().astype(np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], axis=-1)
    return Image.fromarray(cube.reshape(level_count, -1, 3)).convert(mode)


@lru_cache(maxsize=64)
def _get_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB, and for an invalid or mismatched `profile`, as viewers ignore it."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        flags = ImageCms.Flags.NOCACHE  # Its one-pixel cache would be shared between threads.
        transform = ImageCms.ImageCmsTransform(source, target, mode, "RGB", flags=flags)
    except (OSError, ValueError):
        return None
    # Cameras embed many variants of sRGB under unreliable names, so the effect is tested.
    probe = _create_color_lattice(6, mode)
    difference = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def is_tensor(value: object) -> "TypeGuard[Tensor]":
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def convert_array_to_image(source: object, value_range: tuple[float, float] | None) -> Image.Image:
    """Convert an array (height, width, channels) or a tensor (channels, height, width) to 8 bits.

    Raises ImageError for an unsupported shape or dtype, or for values outside `value_range`.
    """
    array = to_channels_last(source) if is_tensor(source) else np.asarray(source)
    if is_tensor(source) and array.dtype.kind == "f" and value_range is None:
        minimum, maximum = float(array.min()), float(array.max())
        if not -_RANGE_TOLERANCE <= minimum <= maximum <= 1 + _RANGE_TOLERANCE:
            raise ImageError(
                f"The tensor's values run from {minimum:.3g} to {maximum:.3g}. An image must be "
                "uint8, or floats from 0 to 1. If this is the model's own input, already resized "
                "and normalised, pass normalised=True."
            )
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS):
        expected = "height × width, with 1, 3 or 4 channels last"
        raise ImageError(f"An array must be {expected}; got {array.shape}.")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    has_known_range = array.dtype == np.uint16 or (array.dtype.kind in "iu" and value_range)
    if not has_known_range and array.dtype.kind != "f":
        expected = "uint8, uint16 or floats, unless the bundle states a value range"
        raise ImageError(f"An array must be {expected}; got {array.dtype}.")
    return Image.fromarray(to_eight_bits(array, value_range))


def to_channels_last(tensor: "Tensor") -> Array:
    """Return `tensor` as an array of shape (height, width, channels) or (height, width)."""
    shape = tuple(tensor.shape)
    is_channels_first = len(shape) == 3 and shape[0] in _CHANNEL_COUNTS
    is_channels_last = len(shape) == 3 and shape[2] in _CHANNEL_COUNTS
    if 0 in shape or not (is_channels_first or is_channels_last or len(shape) == 2):
        expected = "channels × height × width, with 1, 3 or 4 channels"
        raise ImageError(f"A tensor must be {expected}; got {shape}.")
    # NumPy has no bfloat16.
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    return np.moveaxis(values, 0, 2) if is_channels_first else values
