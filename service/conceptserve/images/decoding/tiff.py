"""Selecting the page of a TIFF, and rejecting layouts that Pillow would misread.

Pillow drops samples that it has no mode for, and ignores several tags of TIFF 6.0 that change
what the samples mean.
"""

import io
import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice

from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as TiffTags

from conceptserve.core.errors import ImageError

TIFF_PREFIXES = tuple(TiffImagePlugin.PREFIXES)

_MAX_SCANNED_PAGES = 32
"""Bounds the time to parse a header. A pyramid with a mask for each level has fewer pages."""
_IMAGE_DEPTH_TAG = 32997
_REDUCED_RESOLUTION_FLAG, _TRANSPARENCY_MASK_FLAG = 1, 4
_OLD_JPEG_COMPRESSION = 6
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2
_DEFAULT_YCBCR_TAGS = {
    Tag.YCbCrSubSampling: (1, 1),
    Tag.YCbCrCoefficients: (0.299, 0.587, 0.114),
    Tag.ReferenceBlackWhite: (0, 255, 128, 255, 128, 255),
}
_LAYOUT_TAGS = (
    Tag.PhotometricInterpretation,
    Tag.SamplesPerPixel,
    Tag.BitsPerSample,
    Tag.SampleFormat,
    Tag.ExtraSamples,
    Tag.PlanarConfiguration,
    Tag.Compression,
)
# ImageJ and tifffile can store a whole stack after a single page header.
_STACK_DESCRIPTION = re.compile(r'\AImageJ=.*?^images=(?!1$)|"truncated": true', re.S | re.M)


class Photometric(IntEnum):
    """Values of the PhotometricInterpretation tag."""

    WHITE_IS_ZERO = 0
    BLACK_IS_ZERO = 1
    RGB = 2
    PALETTE = 3
    SEPARATED = 5
    YCBCR = 6
    CIELAB = 8


class SampleFormat(IntEnum):
    """Values of the SampleFormat tag."""

    UNSIGNED = 1
    SIGNED = 2


class TiffLayoutError(ImageError):
    """A TIFF is intact, but its samples are ambiguous or in an unsupported layout."""


def _create_layout_error(problem: str) -> TiffLayoutError:
    hint = "Save it as a PNG, or as one page of interleaved RGB or greyscale in 8 or 16 bits."
    return TiffLayoutError(f"{problem} {hint}")


def open_tiff(data: bytes | bytearray | memoryview) -> Image.Image:
    """Open the first full-resolution page of a TIFF, without decoding its pixels.

    Raises TiffLayoutError if the page lacks some of the bands, or Pillow cannot decode it.
    """
    file = io.BytesIO(data)
    page_index, tags = _select_page(file)
    _check_layout(tags)
    try:
        image = Image.open(file, formats=("TIFF",))
        image.seek(page_index)
    except (UnidentifiedImageError, SyntaxError):
        raise _create_unsupported_error(tags) from None
    return image


def get_tiff_tags(image: Image.Image) -> TiffTags | None:
    """Return the tags of the current page, or None if `image` is not an opened TIFF."""
    return getattr(image, "tag_v2", None)


def get_bit_depth(tags: TiffTags) -> int:
    """Return the number of bits in each sample."""
    return int(max(tags.get(Tag.BitsPerSample, (1,))))


def get_sample_format(tags: TiffTags) -> int:
    """Return the SampleFormat of the first sample."""
    return int(tags.get(Tag.SampleFormat, (SampleFormat.UNSIGNED,))[0])


def is_white_zero(tags: TiffTags) -> bool:
    """Return whether the lowest sample value is white."""
    return bool(tags.get(Tag.PhotometricInterpretation) == Photometric.WHITE_IS_ZERO)


def is_planar(tags: TiffTags) -> bool:
    """Return whether the page has several samples, each stored in its own plane."""
    return bool(tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1)


def check_intensities(tags: TiffTags) -> None:
    """Raise TiffLayoutError unless Pillow converts the page's samples to the right intensities."""
    _check_layout(tags)
    if get_bit_depth(tags) == 8 and get_sample_format(tags) == SampleFormat.SIGNED:
        raise _create_layout_error("The TIFF has signed 8-bit samples (SampleFormat=2).")
    is_palette = tags.get(Tag.PhotometricInterpretation) == Photometric.PALETTE
    if is_palette and 0 < (maximum := max(tags[Tag.ColorMap])) < 256:
        raise _create_layout_error(
            f"The TIFF's ColorMap has values up to {maximum}, where white is 65535, so every "
            "pixel would be black."
        )


def _iter_pages(file: io.BytesIO) -> Iterator[TiffTags]:
    file.seek(0)
    header = file.read(16)
    header = header if 43 in header[2:4] else header[:8]  # 43 is BigTIFF's version number.
    offset, visited_offsets = TiffTags(header).next, {0}
    while offset not in visited_offsets:
        visited_offsets.add(offset)
        file.seek(offset)
        (tags := TiffTags(header)).load(file)
        if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            return
        yield tags
        offset = tags.next


def _select_page(file: io.BytesIO) -> tuple[int, TiffTags]:
    """Return the index and the tags of the first page that is neither a preview nor a mask."""
    pages = enumerate(islice(_iter_pages(file), _MAX_SCANNED_PAGES))
    main_pages = ((index, tags) for index, tags in pages if not _is_auxiliary(tags))
    page_index, tags = next(main_pages, None) or (0, _get_standalone_preview(file))
    # A 1-bit page is a scanned document, not a band.
    is_band = _count_bands(tags) == 1 and get_bit_depth(tags) > 1
    if is_band and (
        _STACK_DESCRIPTION.search(str(tags.get(Tag.ImageDescription, "")))
        or any(_get_size(other_tags) == _get_size(tags) for _, other_tags in main_pages)
    ):
        raise _create_layout_error(
            "The TIFF is a stack of single-band pages (channels, slices or frames), and does not "
            "say how they form one image."
        )
    return page_index, tags


def _get_standalone_preview(file: io.BytesIO) -> TiffTags:
    """Return the first page of a file with no main page, such as one level of a pyramid."""
    if (tags := next(_iter_pages(file), None)) is None:
        raise ImageError("The image cannot be decoded: the TIFF is truncated or has no page.")
    if Tag.SubIFDs in tags:
        raise _create_layout_error(
            "The TIFF's pages are only previews, and its full-resolution image is in a SubIFD, "
            "as in a camera's raw file."
        )
    return tags


def _is_auxiliary(tags: TiffTags) -> bool:
    flags = tags.get(Tag.NewSubfileType, 0) & (_REDUCED_RESOLUTION_FLAG | _TRANSPARENCY_MASK_FLAG)
    return bool(flags or tags.get(Tag.SubfileType) == 2)  # The deprecated form of "reduced".


def _get_size(tags: TiffTags) -> tuple[int, int]:
    return tags[Tag.ImageWidth], tags[Tag.ImageLength]


def _count_bands(tags: TiffTags) -> int:
    """Return the number of samples in a pixel, excluding alpha."""
    extra_samples = tags.get(Tag.ExtraSamples, ())
    alpha_count = sum(kind in (_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA) for kind in extra_samples)
    return int(tags.get(Tag.SamplesPerPixel, 1) - alpha_count)


def _check_layout(tags: TiffTags) -> None:
    """Raise TiffLayoutError if Pillow would drop some of the page's samples, or misplace them."""
    photometric = tags.get(Tag.PhotometricInterpretation)
    compression = tags.get(Tag.Compression, 1)
    if compression == _OLD_JPEG_COMPRESSION:  # The JPEG stream describes its own samples.
        return
    if photometric is None and 1 < get_bit_depth(tags) <= 8:
        problem = "The TIFF has no PhotometricInterpretation, so 0 could be black or white."
        raise _create_layout_error(problem)
    is_grayscale = photometric in (None, Photometric.WHITE_IS_ZERO, Photometric.BLACK_IS_ZERO)
    if is_grayscale and _count_bands(tags) != 1:
        raise _create_layout_error(
            f"The TIFF has {_count_bands(tags)} greyscale bands, and does not say which are red, "
            "green and blue."
        )
    if (depth := tags.get(_IMAGE_DEPTH_TAG, 1)) != 1:
        raise _create_layout_error(f"The TIFF is a volume with ImageDepth={depth}.")
    if photometric == Photometric.SEPARATED and tags.get(Tag.InkSet, 1) != 1:
        raise _create_layout_error("The TIFF's inks are not CMYK (InkSet=2).")
    has_extra_bands = photometric == Photometric.RGB and _count_bands(tags) > 3
    has_undeclared_alpha = has_extra_bands and Tag.ExtraSamples not in tags
    if is_planar(tags) and (photometric == Photometric.CIELAB or has_undeclared_alpha):
        raise _create_unsupported_error(tags)
    if compression == 1:
        _check_uncompressed_layout(tags)


def _check_uncompressed_layout(tags: TiffTags) -> None:
    """Check what only libtiff handles. Pillow uses libtiff for compressed pages alone."""
    if 0 in tags.get(Tag.StripOffsets, tags.get(Tag.TileOffsets, ())):
        raise _create_layout_error("The TIFF is sparse: a strip or tile has offset 0.")
    photometric = tags.get(Tag.PhotometricInterpretation)
    if is_planar(tags) and (
        photometric == Photometric.YCBCR
        or (photometric == Photometric.SEPARATED and get_bit_depth(tags) > 8)
        or not set(tags.get(Tag.ExtraSamples, ())) <= {_UNASSOCIATED_ALPHA}
    ):
        raise _create_unsupported_error(tags)
    if photometric == Photometric.YCBCR and _count_bands(tags) != 1:
        for tag, expected in _DEFAULT_YCBCR_TAGS.items():
            if tuple(round(float(value), 3) for value in tags.get(tag, expected)) != expected:
                raise _create_layout_error(
                    f"The TIFF is uncompressed YCbCr with {tag.name}={tags[tag]!s:.60}; expected "
                    f"{expected}."
                )


def _create_unsupported_error(tags: TiffTags) -> TiffLayoutError:
    layout = ", ".join(f"{tag.name}={tags[tag]!s:.40}" for tag in _LAYOUT_TAGS if tag in tags)
    return _create_layout_error(f"The TIFF's layout is not supported: {layout}.")
