"""Fast JPEG decoding: parsing the header, and cropping and shrinking before resizing."""

import io
import math
import os
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageChops, ImageFilter
from PIL.JpegImagePlugin import JpegImageFile

from conceptserve.core import limits
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ImageError
from conceptserve.images import geometry
from conceptserve.images.decoding.decoder import ImageSource, decode_image, read_image_file
from conceptserve.images.decoding.pixel_formats import is_srgb, to_rgb
from conceptserve.images.encoding import encode_image
from conceptserve.images.geometry import Size, ViewGeometry, get_exif_orientation, to_oriented_size
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.resize import MAX_FILTER_RADIUS

MIN_OVERSAMPLING = 5.6
"""A JPEG that is reduced during decoding stays at least this multiple of its scaled size.
With half the margin, fine detail aliases, and more than one top class in a hundred changes."""
# Below this downscale factor, the fast path saves too little time.
_MIN_DOWNSCALE_FACTOR = 4

JPEG_SIGNATURE = b"\xff\xd8\xff"
_BASELINE_MARKER, _SCAN_MARKER, _APP1_MARKER, _APP2_MARKER = 0xC0, 0xDA, 0xE1, 0xE2
_COMMENT_MARKER = 0xFE
_FRAME_MARKERS = (_BASELINE_MARKER, 0xC1, 0xC2)
_SEGMENT_HEADER, _FRAME_HEADER = struct.Struct(">BBH"), struct.Struct(">BHHB")
_ICC_PREFIX = b"ICC_PROFILE\0"
_MAX_SEGMENTS = 256
_BUFFER_TYPES = (bytes, bytearray, memoryview)
# Maps the components' sampling factors to whether chroma is halved in (width, height).
_CHROMA_SUBSAMPLING = {
    b"\x11\x11\x11": (False, False),
    b"\x21\x11\x11": (True, False),
    b"\x22\x11\x11": (True, True),
}


class JpegHeader(NamedTuple):
    size: Size
    mode: str
    is_baseline: bool
    chroma_subsampling: tuple[bool, bool] | None
    """Whether chroma is halved in (width, height). None for rarer subsampling."""
    metadata_offsets: tuple[int, ...]
    """The offset of each EXIF or XMP segment, which may contain an orientation."""
    icc_profile: bytes

    @property
    def is_gpu_decodable(self) -> bool:
        """Whether a GPU decodes this kind of JPEG in hardware."""
        return self.is_baseline and self.chroma_subsampling is not None


def parse_jpeg_header(data: bytes) -> JpegHeader | None:
    """Parse the header of a well-formed 8-bit colour or grey JPEG, or return None.

    Pillow takes ten times as long, which would limit a GPU's throughput. Raises struct.error if
    `data` is truncated.
    """
    offset, metadata, chunks, frame, is_baseline = 2, [], [], b"", False
    for _ in range(_MAX_SEGMENTS):
        prefix, marker, length = _SEGMENT_HEADER.unpack_from(data, offset)
        if prefix != 0xFF or marker == _SCAN_MARKER:
            break
        start, offset = offset + 4, offset + 2 + length
        if marker in _FRAME_MARKERS:
            if frame:  # Decoders may disagree on which frame header applies.
                return None
            frame, is_baseline = data[start:offset], marker == _BASELINE_MARKER
        elif marker == _APP1_MARKER:
            metadata.append(start - _SEGMENT_HEADER.size)
        elif marker == _APP2_MARKER and data.startswith(_ICC_PREFIX, start):
            chunks.append(data[start + len(_ICC_PREFIX) : offset])
    bits, height, width, components = _FRAME_HEADER.unpack_from(frame)
    has_scan = prefix == 0xFF and marker == _SCAN_MARKER
    if not has_scan or bits != 8 or components not in (1, 3) or not width * height:
        return None
    # Each chunk of a profile starts with its sequence number and the chunk count.
    profile = b"".join(chunk[2:] for chunk in sorted(chunks))
    mode = "L" if components == 1 else "RGB"
    subsampling = (False, False) if components == 1 else _CHROMA_SUBSAMPLING.get(frame[7::3])
    return JpegHeader((width, height), mode, is_baseline, subsampling, tuple(metadata), profile)


def get_reduction_factor(view: ViewGeometry) -> int:
    """Return the factor (1, 2, 4 or 8) by which libjpeg may reduce an image with this `view`."""
    return min(8, 1 << int(math.log2(max(view.downscale_factor / MIN_OVERSAMPLING, 1))))


class JpegFile(NamedTuple):
    """A colour or grey JPEG within the limits, of which only the header has been read."""

    data: bytes
    header: JpegHeader
    orientation: int
    view: ViewGeometry

    @classmethod
    def from_source(cls, source: ImageSource, preprocessing: Preprocessing) -> "JpegFile | None":
        """Parse the header of `source`, if it is a JPEG that `preprocessing` can decode fast.

        Otherwise return None, so that exact decoding reads it or reports the error.
        """
        if not preprocessing.supports_fast_decoding:
            return None
        try:
            if isinstance(source, str | os.PathLike):
                source = read_image_file(source)
            if not isinstance(source, _BUFFER_TYPES) or source[:3] != JPEG_SIGNATURE:
                return None
            if (header := parse_jpeg_header(data := bytes(source))) is None:
                return None
            limits.check_bytes(len(data))
            limits.check_size(*header.size)
            uses_exif = header.metadata_offsets and preprocessing.exif == "apply"
            orientation = get_exif_orientation(JpegImageFile(io.BytesIO(data))) if uses_exif else 1
        except Exception:  # Parsers raise a dozen types on damaged files.
            return None
        view = preprocessing.compute_view(to_oriented_size(header.size, orientation))
        return cls(data, header, orientation, view)

    def hide_metadata(self) -> bytes | bytearray:
        """Return `data` with its EXIF and XMP segments relabeled as comments."""
        if not self.header.metadata_offsets:
            return self.data
        data = bytearray(self.data)
        for offset in self.header.metadata_offsets:
            data[offset + 1] = _COMMENT_MARKER
        return data

    def decode_block_means(self) -> Pixels | None:
        """Return the mean luma of each 8 × 8 block, or None if libjpeg reports any error."""
        luma = self._decode_reduced("GRAY", 8)
        return None if luma is None else luma[..., 0]

    def preprocess_fast(self, preprocessing: Preprocessing) -> Pixels | None:
        """Approximate the model's input, or return None for a small or damaged image."""
        if self.view.downscale_factor < _MIN_DOWNSCALE_FACTOR:
            return None
        factor = get_reduction_factor(self.view)
        if (pixels := self._decode_reduced("RGBX", factor)) is None:
            return None
        # In this layout Pillow needs no copy.
        image = Image.frombuffer("RGBX", pixels.shape[1::-1], pixels, "raw", "RGBX", 0, 1)
        size, box = self._get_visible_region()
        box /= factor
        if preprocessing.colour_profiles and not is_srgb(self.header.icc_profile, self.header.mode):
            # Converting after resizing would distort the colors of fine detail.
            radius = MAX_FILTER_RADIUS * (box[1] - box[0]) / size
            outer = (box + np.array([-radius, radius])).round().clip(0, image.size)
            image = image.crop(tuple(outer.ravel())).convert(self.header.mode)
            image.info["icc_profile"] = self.header.icc_profile
            image, box = to_rgb(image, preprocessing), box - outer[0]
        region = image.resize(size, preprocessing.resample, tuple(box.ravel())).convert("RGB")
        region = geometry.apply_orientation(region, self.orientation)
        view = ViewGeometry(region.size, region.size, self.view.window_size)
        return preprocessing.extract_window(region, view)

    def _get_visible_region(self) -> tuple[Size, Array]:
        """Return the size of `scaled_box` and its `(2, 2)` corners in the stored image."""
        corners, orientation = np.reshape(self.view.scaled_box, (2, 2)), self.orientation
        width, height = (corners[1] - corners[0]).tolist()
        fractions = (corners / self.view.scaled_size)[:, to_oriented_size((0, 1), orientation)]
        is_reversed = geometry.get_reversed_axes(orientation)
        fractions = np.where(is_reversed, 1 - fractions[::-1], fractions)
        return to_oriented_size((width, height), orientation), fractions * self.header.size

    def _decode_reduced(self, colorspace: str, factor: int) -> Pixels | None:
        width, height = self.header.size
        width, height = -(-width // factor), -(-height // factor)
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(
                self.data, colorspace, min_width=width, min_height=height, strict=True
            )
        except ValueError:
            return None
        return pixels if pixels.shape[:2] == (height, width) else None


def create_upscaled_jpeg(image: Image.Image, size: Size) -> bytes:
    """Upscale `image` to `size`, and encode it as a JPEG.

    Its high-frequency detail is tiled over the result, which would otherwise have none.
    """
    limits.check_size(*size)
    detail = ImageChops.subtract(image, image.filter(ImageFilter.BoxBlur(2)), offset=128)
    repeats = math.ceil(size[1] / image.height), math.ceil(size[0] / image.width), 1
    tiled = Image.fromarray(np.tile(np.asarray(detail), repeats)[: size[1], : size[0]])
    return encode_image(ImageChops.add(image.resize(size), tiled, offset=-128), quality=88)


def resize_for_fast_decoding(data: bytes, preprocessing: Preprocessing) -> bytes:
    """Upscale the image `data` just enough for fast decoding to reduce it: the worst case."""
    try:
        image = decode_image(data, preprocessing).image
        if get_reduction_factor(view := preprocessing.compute_view(image.size)) > 1:
            return data
        scale = 2.02 * MIN_OVERSAMPLING / view.downscale_factor
        size = round(scale * image.width), round(scale * image.height)
        return create_upscaled_jpeg(image, size)
    except ImageError:  # The measurement skips an invalid image.
        return data
