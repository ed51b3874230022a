"""Estimating, from a file's header, the memory and the time that preprocessing it will take.

The figures were measured with Pillow 13. `test_image_cost.py` checks the memory.
"""

import re
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from conceptserve.core import limits
from conceptserve.images.decoding.decoder import open_image
from conceptserve.images.decoding.pixel_formats import get_sample_encoding, is_high_bit_depth
from conceptserve.images.decoding.tiff import get_bit_depth
from conceptserve.images.geometry import STRIP_PIXELS, Size
from conceptserve.images.preprocessing import fast_jpeg
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.fast_jpeg import JpegHeader, parse_jpeg_header

JpegDecoding = Literal["exact", "fast", "gpu"]

# Seconds on one core.
_SECONDS_PER_BYTE, _SECONDS_PER_PYTHON_BYTE = 10e-9, 1e-6
_SECONDS_PER_PIXEL, _SECONDS_PER_RESIZED_PIXEL = 22e-9, 6e-9
_SECONDS_PER_JPEG_PIXEL, _SECONDS_PER_FAST_PIXEL, _SECONDS_PER_SCAN_PIXEL = 10e-9, 3e-9, 1e-9
# Bytes for each pixel of the strip that is being converted. High-depth values use float64.
_STRIP_BYTES, _HIGH_DEPTH_STRIP_BYTES = 36, 96
_BYTES_BY_MODE = {"1": 1, "L": 1, "P": 1}
_PYTHON_DECODERS = ("ppm", "ppm_plain", "bmp_rle")
_CODEC_BOX = re.compile(rb"av1C\x81.(.)|hvcC\x01.{15}(..)", re.DOTALL)


class PreprocessingCost(NamedTuple):
    """The estimated cost of converting one file to a model's input."""

    memory_bytes: int
    """The peak memory, excluding the file itself."""
    seconds: float
    """The approximate time on one core, which is used only to order work."""
    image_size: Size = (0, 0)
    """The image's width and height, or zeros if its header cannot be read."""


class _DecoderProfile(NamedTuple):
    image_size: Size
    bytes_per_pixel: float
    seconds_per_pixel: float = _SECONDS_PER_PIXEL
    seconds_per_byte: float = _SECONDS_PER_BYTE
    strip_bytes_per_pixel: int = _STRIP_BYTES
    copies_file: bool = True


def estimate_preprocessing_cost(
    data: bytes, preprocessing: Preprocessing, jpeg_decoding: JpegDecoding
) -> PreprocessingCost:
    """Estimate the cost of preprocessing the file `data`, without decoding any pixels.

    An unreadable or oversized file has a minimal cost, since decoding fails at the header too.
    """
    decoding = jpeg_decoding if preprocessing.supports_fast_decoding else "exact"
    try:
        profile = _get_decoder_profile(data, preprocessing, decoding)
        width, height = size = profile.image_size
        limits.check_size(width, height)
        # The orientation is not known yet, so the worse of the two counts.
        resized = max(_count_resized_pixels(s, preprocessing) for s in (size, size[::-1]))
    except Exception:  # Parsers raise a dozen types on damaged files.
        return PreprocessingCost(len(data), len(data) * _SECONDS_PER_BYTE)
    pixels = width * height
    # The other resizers work on arrays of floats, and copy them.
    resized_bytes, slowdown = (4, 1) if preprocessing.resizer == "pillow" else (48, 2)
    strip_bytes = min(pixels, STRIP_PIXELS) * profile.strip_bytes_per_pixel
    memory = pixels * profile.bytes_per_pixel + strip_bytes + resized * resized_bytes
    memory += len(data) * profile.copies_file
    seconds = slowdown * (pixels * profile.seconds_per_pixel + resized * _SECONDS_PER_RESIZED_PIXEL)
    return PreprocessingCost(int(memory), seconds + len(data) * profile.seconds_per_byte, size)


def _count_resized_pixels(size: Size, preprocessing: Preprocessing) -> int:
    """Count the output pixels of both resize passes, in the more expensive order."""
    width, height = preprocessing.compute_view(size).scaled_size
    return max(width * size[1], size[0] * height) + width * height


def _get_decoder_profile(
    data: bytes, preprocessing: Preprocessing, jpeg_decoding: JpegDecoding
) -> _DecoderProfile:
    if data.startswith(fast_jpeg.JPEG_SIGNATURE):
        with suppress(struct.error):
            if header := parse_jpeg_header(data):
                return _get_jpeg_profile(header, data, jpeg_decoding)
    if data.startswith(b"RIFF"):
        return _get_webp_profile(data)
    image = open_image(data)
    if image.format in ("AVIF", "HEIF"):
        codec_bytes = _estimate_video_codec_bytes(image, data)
        return _DecoderProfile(image.size, codec_bytes, 2 * _SECONDS_PER_PIXEL)
    stored_bytes = 2 if image.mode.startswith("I;16") else _BYTES_BY_MODE.get(image.mode, 4)
    needs_low_bytes = preprocessing.value_range and get_sample_encoding(image).is_truncated
    is_high_depth = is_high_bit_depth(image) or needs_low_bytes
    total_bytes: float = stored_bytes * (2 if needs_low_bytes else 1)
    codecs = {tile.codec_name for tile in getattr(image, "tile", ())}
    if image.format == "PPM" and image.mode == "RGB" and codecs == {"raw"}:
        return _DecoderProfile(
            image.size, total_bytes, _SECONDS_PER_JPEG_PIXEL, 0, copies_file=False
        )
    in_python = not codecs.isdisjoint(_PYTHON_DECODERS)
    if in_python:
        total_bytes += 2.25 * stored_bytes
    elif isinstance(image, TiffImageFile):
        total_bytes += _estimate_tiff_extra_bytes(image, stored_bytes)
    elif image.format in ("JPEG", "MPO") and image.info.get("progressive"):
        total_bytes += 2 * len(image.getbands())
    return _DecoderProfile(
        image.size,
        total_bytes,
        seconds_per_byte=_SECONDS_PER_PYTHON_BYTE if in_python else _SECONDS_PER_BYTE,
        strip_bytes_per_pixel=_HIGH_DEPTH_STRIP_BYTES if is_high_depth else _STRIP_BYTES,
    )


def _get_jpeg_profile(header: JpegHeader, data: bytes, decoding: JpegDecoding) -> _DecoderProfile:
    # A near tie or a slightly damaged file is decoded in full, so there must be memory for that.
    memory: float = 1 if header.mode == "L" else 4
    if decoding == "gpu" and header.is_gpu_decodable:
        return _DecoderProfile(header.size, memory, _SECONDS_PER_SCAN_PIXEL)
    seconds = _SECONDS_PER_FAST_PIXEL if decoding == "fast" else _SECONDS_PER_JPEG_PIXEL
    if not header.is_baseline:  # Every coefficient is kept until the last scan.
        halvings = sum(header.chroma_subsampling or ())
        memory += 2 if header.mode == "L" else 2 + 4 / 2**halvings
        seconds += _SECONDS_PER_SCAN_PIXEL * data.count(b"\xff\xda")
    return _DecoderProfile(header.size, memory, seconds)


def _get_webp_profile(data: bytes) -> _DecoderProfile:
    """Read the header here, since Pillow allocates the whole image when it opens the file."""
    chunk, is_animated = data[12:16], False
    if chunk == b"VP8X":
        width, height = (int.from_bytes(data[i : i + 3], "little") + 1 for i in (24, 27))
        is_animated = bool(data[20] & 2)
    elif chunk == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    # libwebp has two canvases, which Pillow copies twice. For a still, it frees them in between.
    return _DecoderProfile((width, height), 16 if is_animated else 12)


def _estimate_video_codec_bytes(image: Image.Image, data: bytes) -> float:
    """Return the bytes per pixel of AVIF or HEIF, from the codec's depth and subsampling."""
    bands, max_bytes = 4 if image.has_transparency_data else 3, 0.0
    for av1, hevc in _CODEC_BOX.findall(data, 0, 2**20) or [(b"\x40", b"")]:
        if av1:
            depth, halvings = 2 if av1[0] & 0x40 else 1, (av1[0] & 0x0C).bit_count()
        else:
            depth, halvings = 2 if hevc[1] & 7 else 1, 3 - max(hevc[0] & 3, 1)
        planes = depth * (bands - 2 + 2 / 2**halvings)
        max_bytes = max(max_bytes, depth * bands + 1.5 * planes + (4 if av1 else 1.75))
    return max_bytes


def _estimate_tiff_extra_bytes(image: TiffImageFile, stored_bytes_per_pixel: int) -> float:
    """Return the extra bytes per pixel of a TIFF: a strip or tile buffer, or a rotated copy."""
    tags = image.tag_v2
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    strip_rows = min(tags.get(Tag.RowsPerStrip, height), height)
    buffer_pixels = tags.get(Tag.TileWidth, width) * tags.get(Tag.TileLength, strip_rows)
    file_bytes_per_pixel = tags.get(Tag.SamplesPerPixel, 1) * get_bit_depth(tags) / 8
    sample_bytes = max(stored_bytes_per_pixel, file_bytes_per_pixel)
    buffer_bytes = buffer_pixels / (width * height) * sample_bytes * image.use_load_libtiff
    may_rotate = tags.get(Tag.Orientation, 1) != 1 or Tag.XMLPacket in tags
    return float(max(buffer_bytes, stored_bytes_per_pixel * may_rotate))
