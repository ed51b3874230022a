"""Each TIFF layout decodes to the expected pixels, or raises an error that names the cause."""

import io
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

from conceptserve.core.errors import DataError, ImageError
from conceptserve.images.decoding.decoder import (
    decode_image,
    read_high_depth_values,
    snapshot_image,
)
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.cost import estimate_preprocessing_cost
from conceptserve.sources.class_labels.python_dataset import write_dataset
from datasets_on_disk import IMAGE, SQUARE, assert_masks, load_dataset, write_files

GRAY = IMAGE[..., 0]
PLANES = IMAGE.transpose(2, 0, 1)
FOUR_SAMPLES = np.dstack([IMAGE, GRAY[::-1]])
TWELVE_BIT_RANGE = (0, 4095)
BANDS = {"photometric": "minisblack"}
PLANAR = {"planarconfig": "separate", "compression": "zlib"}
WHITE_IS_ZERO = {"photometric": "miniswhite"}


def encode_tiff(array, *, overwrite=None, **options):
    """Encode `array`, then overwrite the values of the first page's tags."""
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for name, value in (overwrite or {}).items():
            tiff.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def encode_pages(*pages, **writer_options):
    with tifffile.TiffWriter(file := io.BytesIO(), **writer_options) as writer:
        for array, options in pages:
            writer.write(array, **options)
    return file.getvalue()


def encode_packed(array, bit_depth):
    """Encode a greyscale array whose samples are not a whole number of bytes."""
    bits = (array[..., None] >> np.arange(bit_depth)[::-1] & 1).reshape(len(array), -1)
    tags = {"BitsPerSample": bit_depth, "ImageWidth": array.shape[1]}
    return encode_tiff(np.packbits(bits, axis=1), metadata=None, overwrite=tags)


def remove_photometric_tag(data):
    return data.replace(b"\x06\x01\x03\x00", b"\x07\x01\x03\x00", 1)  # Tag 262 becomes 263.


def decode_pixels(source, value_range=None):
    return np.asarray(decode_image(source, PixelRules(value_range=value_range)).image)


PREVIEW = IMAGE[::4, ::4], {"subfiletype": 1}
INVERTED_16_BIT = encode_tiff(~(GRAY * np.uint16(257)), **WHITE_IS_ZERO)
SUPPORTED = {
    "planar RGB": (encode_tiff(PLANES, photometric="rgb", **PLANAR), None, IMAGE),
    "RGB and infrared": (
        encode_tiff(FOUR_SAMPLES, photometric="rgb", extrasamples=[0]),
        None,
        IMAGE,
    ),
    "grey and alpha": (
        encode_tiff(np.dstack([GRAY, SQUARE * np.uint8(255)]), extrasamples=[2], **BANDS),
        None,
        np.where(SQUARE, GRAY, 255),
    ),
    "white is zero, 8 bits": (encode_tiff(~GRAY, **WHITE_IS_ZERO), None, GRAY),
    "white is zero, 16 bits": (INVERTED_16_BIT, None, GRAY),
    "white is zero, in a range": (
        encode_tiff(4095 - GRAY * np.uint16(16), byteorder=">", **WHITE_IS_ZERO),
        TWELVE_BIT_RANGE,
        GRAY,
    ),
    "white is zero, floats": (encode_tiff(1 - GRAY / np.float32(255), **WHITE_IS_ZERO), None, GRAY),
    "packed 12 bits": (encode_packed(GRAY * np.uint16(16), 12), None, GRAY),
    "uint32": (encode_tiff(GRAY.astype(np.uint32) << 24), (0, 2**32 - 1), GRAY),
    "int16": (encode_tiff(GRAY * np.int16(16) - 2048), (-2048, 2047), GRAY),
    "ImageJ, one image": (encode_tiff(GRAY, imagej=True), None, GRAY),
    "preview first": (encode_pages(PREVIEW, (IMAGE, {})), None, IMAGE),
    "preview first, BigTIFF": (
        encode_pages(PREVIEW, (IMAGE, {"compression": "zlib"}), bigtiff=True, byteorder=">"),
        None,
        IMAGE,
    ),
    "preview first, 16-bit RGB": (
        encode_pages(PREVIEW, (IMAGE * np.uint16(16), {})),
        TWELVE_BIT_RANGE,
        IMAGE,
    ),
    "pyramid": (encode_pages((GRAY, {}), (GRAY[::2, ::2], {"subfiletype": 1})), None, GRAY),
    "one pyramid level": (encode_tiff(GRAY, subfiletype=1), None, GRAY),
    "RGB pages": (encode_pages((IMAGE, {}), (~IMAGE, {})), None, IMAGE),
}
REJECTED = {
    "planar bands": (encode_tiff(PLANES, **BANDS, **PLANAR), "3 greyscale bands"),
    "contiguous bands": (encode_tiff(IMAGE, planarconfig="contig", **BANDS), "3 greyscale bands"),
    "two bands": (encode_tiff(IMAGE[..., :2], extrasamples=[0], **BANDS), "2 greyscale bands"),
    "pages": (encode_tiff(PLANES, metadata=None, **BANDS), "stack"),
    "ImageJ": (encode_tiff(PLANES, imagej=True, metadata={"axes": "CYX"}), "stack"),
    "ImageJ, one header": (encode_tiff(PLANES, imagej=True, truncate=True), "stack"),
    "tifffile, one header": (encode_tiff(PLANES, truncate=True, **BANDS), "stack"),
    "OME": (encode_tiff(PLANES, ome=True, **BANDS), "stack"),
    "pages with previews": (encode_pages((GRAY, {}), PREVIEW, (~GRAY, {}), PREVIEW), "stack"),
    "volume": (encode_tiff(PLANES, volumetric=True, **BANDS), "ImageDepth=3"),
    "SubIFD": (encode_pages((PREVIEW[0], {"subfiletype": 1, "subifds": 1}), (IMAGE, {})), "SubIFD"),
    "int8": (encode_tiff(GRAY.view(np.int8)), "signed 8-bit"),
    "float RGB": (encode_tiff(IMAGE / np.float32(255), photometric="rgb"), r"SampleFormat=\(3"),
    "planar Lab": (encode_tiff(PLANES, photometric="cielab", **PLANAR), "PlanarConfiguration=2"),
    "no photometric": (remove_photometric_tag(encode_tiff(GRAY)), "no PhotometricInterpretation"),
    "8-bit ColorMap": (
        encode_tiff(GRAY, colormap=np.tile(np.arange(256, dtype=np.uint16), (3, 1))),
        "ColorMap has values up to 255",
    ),
    "other inks": (
        encode_tiff(FOUR_SAMPLES, photometric="separated", extratags=[(332, "H", 1, 2)]),
        "InkSet",
    ),
    "subsampled YCbCr": (
        encode_tiff(IMAGE, photometric="ycbcr", overwrite={"YCbCrSubSampling": (2, 2)}),
        "YCbCrSubSampling",
    ),
    "sparse": (encode_tiff(GRAY, overwrite={"StripOffsets": 0}), "sparse"),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_decode_applies_tiff_layout(name):
    data, value_range, expected = SUPPORTED[name]
    assert (decode_pixels(data, value_range) == np.atleast_3d(expected)).all()
    assert estimate_preprocessing_cost(
        data, Preprocessing(value_range=value_range), "exact"
    ).image_size == (60, 40)


@pytest.mark.parametrize("name", REJECTED)
def test_decode_rejects_ambiguous_tiff_layout(name):
    data, message = REJECTED[name]
    with pytest.raises(ImageError, match=message):
        decode_image(data)
    assert estimate_preprocessing_cost(data, Preprocessing(), "exact").memory_bytes == len(data)


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(PLANES * np.uint16(16), photometric="rgb", **PLANAR),
        encode_tiff(FOUR_SAMPLES * np.uint16(16), photometric="separated"),
        encode_tiff(FOUR_SAMPLES * np.uint16(16), photometric="rgb", extrasamples=[1]),
        b"P6 60 40 65535\n" + (IMAGE * np.uint16(16)).astype(">u2").tobytes(),
    ],
    ids=["planar", "CMYK", "premultiplied", "PPM"],
)
def test_decode_rejects_value_range_without_low_bytes(data):
    with pytest.raises(ImageError, match="drops the low bits"):
        decode_pixels(data, TWELVE_BIT_RANGE)


def test_read_high_depth_values_detects_12_bits_in_planar_file():
    data = encode_tiff(np.full((3, 8, 8), 4095, np.uint16), photometric="rgb", **PLANAR)
    assert read_high_depth_values(data).max() == 0x0F00


def test_decode_applies_tags_of_pil_image(tmp_path):
    (path := tmp_path / "inverted.tif").write_bytes(INVERTED_16_BIT)
    with Image.open(path) as image:
        snapshot = snapshot_image(image)
    table = write_dataset([(image, "label")])
    copied_path = table.parent / table.read_text().splitlines()[1].split(",")[0]
    for source in (
        image,
        snapshot,
        snapshot_image(snapshot),
        copied_path,
        decode_image(image).image,
    ):
        np.testing.assert_array_equal(decode_pixels(source)[..., 0], GRAY)
    with pytest.raises(ImageError, match="3 greyscale bands"):
        decode_image(Image.open(io.BytesIO(REJECTED["planar bands"][0])))


def test_decode_reads_current_page_of_pil_image():
    pages = ImageSequence.Iterator(Image.open(io.BytesIO(REJECTED["ImageJ"][0])))
    np.testing.assert_array_equal([decode_pixels(page)[..., 0] for page in pages], PLANES)


def test_tiff_error_round_trips_through_pickle():
    with pytest.raises(ImageError) as exc_info:
        decode_image(REJECTED["pages"][0])
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert (error.code, error.http_status, str(error)) == (
        "invalid_image",
        400,
        str(exc_info.value),
    )


CLASS_IDS = SQUARE * np.uint8(3)


def read_mask_example(directory, data):
    write_files(
        directory, {"images/a.png": IMAGE, "masks/a.tif": "", "classes.txt": "0 void\n3 crack"}
    )
    (directory / "masks/a.tif").write_bytes(data)
    return load_dataset(directory).examples[0]


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(CLASS_IDS, **WHITE_IS_ZERO),
        encode_tiff(CLASS_IDS.astype(np.uint16), **WHITE_IS_ZERO),
        encode_tiff(CLASS_IDS.astype(np.int8)),
        encode_tiff(CLASS_IDS.astype(np.float32)),
        encode_packed(CLASS_IDS, 2),
        encode_packed(CLASS_IDS, 4),
        encode_pages(PREVIEW, (CLASS_IDS, {})),
    ],
    ids=["white is zero", "16 bits", "int8", "floats", "2 bits", "4 bits", "preview first"],
)
def test_mask_yields_stored_class_ids(tmp_path, data):
    assert_masks(read_mask_example(tmp_path, data), {"crack": SQUARE})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_tiff(np.stack([CLASS_IDS] * 2), **BANDS, **PLANAR), "2 greyscale bands"),
        (encode_tiff(np.stack([CLASS_IDS] * 2), **BANDS), "stack"),
        (encode_tiff(SQUARE * np.float32(0.9)), "not whole class numbers"),
        (encode_tiff(SQUARE, **WHITE_IS_ZERO), "1-bit TIFF in which 0 is white"),
        (encode_tiff(np.dstack([SQUARE * np.uint16(3)] * 3), photometric="rgb"), "16-bit channels"),
    ],
    ids=["bands", "pages", "fractions", "1 bit", "16-bit RGB"],
)
def test_mask_rejects_ambiguous_layout(tmp_path, data, message):
    with pytest.raises(DataError, match=f"a.tif.*{message}"):
        read_mask_example(tmp_path, data)
