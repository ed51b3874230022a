import io
import struct
import zlib
from unittest import mock

import cv2
import numpy as np
import pillow_heif
import pytest
import timm.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from conceptserve.core.errors import ImageError, TooLargeError
from conceptserve.images.decoding.decoder import decode_image, load_image, open_image
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.files import find_files
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.preprocessor import (
    deserialize_image,
    preprocess_exact,
    preprocess_file,
)
from conceptserve.images.preprocessing.resize import INTERPOLATIONS, resize_image
from synthetic import encode_image, make_crop

IMAGE = make_crop(0, (60, 40))
side_lengths = st.integers(20, 300)


def decode_pixels(source, **rules):
    return np.asarray(decode_image(source, PixelRules(**rules)).image).astype(int)


@given(
    image_size=st.tuples(side_lengths, side_lengths),
    size=st.sampled_from([(32, 32), (24, 48), (49, 31)]),
    mode=st.sampled_from(["center", "squash", "border"]),
    interpolation=st.sampled_from(["bilinear", "bicubic", "nearest"]),
    crop_fraction=st.sampled_from([1.0, 0.875]),
)
def test_preprocessing_matches_timm(image_size, size, mode, interpolation, crop_fraction):
    image = Image.fromarray(make_crop(1, image_size))
    timm_transform = timm.data.create_transform(
        (3, *size),
        interpolation=interpolation,
        crop_pct=crop_fraction,
        crop_mode=mode,
        normalize=False,
    )
    preprocessing = Preprocessing(
        size=size,
        resize=[int(side / crop_fraction) for side in size],
        mode={"center": "crop", "border": "letterbox"}.get(mode, mode),
        interpolation=interpolation,
    )
    np.testing.assert_array_equal(
        preprocessing.apply(image)[0], timm_transform(image).permute(1, 2, 0)
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "box"])
@given(image_size=st.tuples(side_lengths, side_lengths), size=st.tuples(side_lengths, side_lengths))
def test_resize_matches_opencv(interpolation, image_size, size):
    opencv_names = {"bilinear": "LINEAR", "bicubic": "CUBIC", "nearest": "NEAREST", "box": "AREA"}
    image = make_crop(1, image_size)
    expected = cv2.resize(
        image, size, interpolation=getattr(cv2, f"INTER_{opencv_names[interpolation]}")
    )
    actual = resize_image(Image.fromarray(image), size, "opencv", interpolation)
    assert_nearly_equal(actual, expected)


@pytest.mark.parametrize("resizer", ["torch", "torch-float"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@given(
    image_size=st.tuples(side_lengths, side_lengths),
    size=st.tuples(side_lengths, side_lengths),
    antialias=st.booleans(),
)
def test_resize_matches_pytorch(resizer, interpolation, image_size, size, antialias):
    image = make_crop(1, image_size)
    planes = torch.tensor(image).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(
        planes if resizer == "torch" else planes.float(),
        size[::-1],
        mode=interpolation,
        antialias=antialias,
    )
    actual = resize_image(Image.fromarray(image), size, resizer, interpolation, antialias)
    assert_nearly_equal(actual, expected[0].permute(1, 2, 0).float().round().clip(0, 255).numpy())


def assert_nearly_equal(actual, expected):
    """Allow rare differences of 1, because a sum that ends in .5 may round in either direction."""
    errors = np.abs(np.asarray(actual, int) - expected)
    assert errors.max() <= 1
    assert errors.mean() < 0.02


@given(st.tuples(side_lengths, side_lengths), st.sampled_from(["crop", "squash", "letterbox"]))
def test_view_transforms_masks_and_points_consistently_with_image(image_size, mode):
    width, height = image_size
    right_half = np.broadcast_to(np.arange(width) >= width // 2, (height, width))
    image = Image.fromarray((255 * right_half).astype(np.uint8)).convert("RGB")
    actual, view = Preprocessing(size=64, mode=mode, interpolation="nearest").apply(image)
    np.testing.assert_array_equal(
        view.transform_labels(right_half, (64, 64)) == 1, actual[..., 0] == 255
    )
    points = np.array([[0.2, 0.9], [0.5, 0.5]])
    np.testing.assert_allclose(
        view.to_window_coordinates(view.to_image_coordinates(points)), points
    )
    left, top, right, bottom = view.visible_box
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_compute_view_returns_center_crop_box():
    assert Preprocessing(resize=256).compute_view((640, 480)).visible_box == [109, 30, 529, 450]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF"])
def test_decode_applies_exif_orientation(orientation, image_format):
    (exif := Image.Exif())[0x0112] = orientation
    data = encode_image(IMAGE, image_format, exif=exif, lossless=True)
    np.testing.assert_array_equal(
        decode_pixels(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )


def test_deserialize_image_restores_pixels_and_geometry():
    (exif := Image.Exif())[0x0112] = 6
    preprocessing = Preprocessing(size=(16, 24))
    expected = preprocess_file(encode_image(IMAGE, exif=exif), preprocessing)
    actual = deserialize_image(
        expected.pixels.tobytes(), expected.metadata.to_json(), preprocessing
    )
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    assert actual.metadata == (preprocessing.compute_view((40, 60)), 6, None)


def patch_strip_size():
    return mock.patch("conceptserve.images.geometry.STRIP_PIXELS", 700)


@given(
    image_size=st.tuples(side_lengths, side_lengths),
    size=st.tuples(side_lengths, side_lengths),
    interpolation=st.sampled_from(INTERPOLATIONS["pillow"]),
    orientation=st.integers(1, 8),
    data=st.data(),
)
def test_resize_with_box_matches_pillow_resize_then_crop(
    image_size, size, interpolation, orientation, data
):
    """Pillow resizes a tall image vertically first, which changes the rounding."""
    (exif := Image.Exif())[0x0112] = orientation
    file = encode_image(Image.fromarray(make_crop(1, image_size)), exif=exif, compress_level=0)
    left, top = (data.draw(st.integers(0, side - 1)) for side in size)
    right, bottom = (data.draw(st.integers(n + 1, size[i])) for i, n in enumerate((left, top)))
    box = left, top, right, bottom
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    expected = upright.resize(size, Image.Resampling[interpolation.upper()]).crop(box)
    with patch_strip_size():
        actual = resize_image(load_image(file), size, "pillow", interpolation, box=box)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("resizer", INTERPOLATIONS)
@given(
    image_size=st.tuples(side_lengths, side_lengths),
    mode=st.sampled_from(["RGB", "RGBA", "LA", "P", "I;16", "1"]),
    orientation=st.integers(1, 8),
    grayscale=st.sampled_from([None, "before"]),
    data=st.data(),
)
def test_strip_conversion_matches_full_image_conversion(
    resizer, image_size, mode, orientation, grayscale, data
):
    (exif := Image.Exif())[0x0112] = orientation
    rgb = make_crop(1, image_size)
    image = Image.fromarray(np.dstack([rgb, rgb[::-1, :, 0]]))
    image = Image.fromarray(rgb[..., 0] * np.uint16(250)) if ";" in mode else image.convert(mode)
    file = encode_image(image, exif=exif, compress_level=0)
    interpolation = data.draw(st.sampled_from(INTERPOLATIONS[resizer]))
    preprocessing = Preprocessing(
        size=48, resizer=resizer, interpolation=interpolation, greyscale=grayscale
    )
    expected = decode_image(file).image
    with patch_strip_size():
        np.testing.assert_array_equal(decode_image(file).image, expected)
        np.testing.assert_array_equal(
            preprocess_exact(file, preprocessing)[0], preprocessing.apply(expected)[0]
        )


def test_value_range_error_reports_extrema_across_all_strips():
    ramp = np.linspace(-3, 200, 6000, dtype=np.float32).reshape(100, 60)
    with patch_strip_size(), pytest.raises(ImageError, match="run from -3 to 200"):
        decode_image(encode_image(Image.fromarray(ramp), "TIFF"))


@pytest.mark.parametrize("shape", [(400, 40), (40, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("dtype", "channels", "outlier"),
    [(np.float32, 1, 5000), (np.float32, 1, np.nan), (np.uint16, 1, 5000), (np.uint16, 3, 5000)],
)
def test_value_range_check_covers_cropped_pixels(shape, dtype, channels, outlier):
    values = np.full((*shape, channels), 100, dtype)
    values[0, 0] = outlier
    data = cv2.imencode(".tiff", values)[1].tobytes()
    with pytest.raises(ImageError, match=f"to {outlier}, outside the range of 0 to 4095"):
        preprocess_exact(data, Preprocessing(size=16, resize=80, value_range=(0, 4095)))


def test_heif_draft_ignores_embedded_thumbnail():
    image = Image.fromarray(make_crop(2, (400, 300)))
    pillow_heif.from_pillow(image).save(
        file := io.BytesIO(), thumbnails=[128], enc_params={"preset": "ultrafast"}
    )
    assert pillow_heif.HeifImageFile(io.BytesIO(file.getvalue())).draft(None, (40, 30))
    image = open_image(file.getvalue())
    assert image.draft(None, (40, 30)) is None
    assert decode_image(image).image.size == (400, 300)


@pytest.mark.parametrize(
    ("declared_size", "error_type", "message"),
    [((20_000, 20_000), TooLargeError, "too large"), ((64, 64), ImageError, "limit exceeded")],
)
def test_heif_cannot_exceed_limit_or_declared_size(declared_size, error_type, message):
    pillow_heif.from_pillow(Image.new("RGB", (384, 320))).save(file := io.BytesIO())
    box = b"ispe\0\0\0\0%b"
    data = file.getvalue().replace(
        box % struct.pack(">II", 384, 320), box % struct.pack(">II", *declared_size)
    )
    with pytest.raises(error_type, match=message):
        decode_image(data)


def test_decode_accepts_avif_at_pillow_pixel_limit(monkeypatch):
    data = encode_image(IMAGE, "AVIF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 60 * 40)
    assert decode_image(data).image.size == (60, 40)
    assert Image.MAX_IMAGE_PIXELS == 60 * 40


def test_decode_scales_16_bit_values():
    gray = IMAGE[..., 0]
    for image_format in ("PNG", "TIFF", "PPM"):
        np.testing.assert_array_equal(
            decode_pixels(encode_image(gray.astype(np.uint16) * 257, image_format))[..., 1], gray
        )


def test_decode_requires_value_range_for_floats_above_1():
    gray = IMAGE[..., 0]
    data = encode_image(Image.fromarray(gray.astype(np.float32)), "TIFF")
    with pytest.raises(ImageError, match=r"outside the range of 0 to 1 .*--value-range"):
        decode_image(data)
    np.testing.assert_array_equal(decode_pixels(data, value_range=(0, 255))[..., 1], gray)


@pytest.mark.parametrize("extension", [".png", ".tiff"])
@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., :1]], ids=["colour", "grey"])
def test_decode_applies_12_bit_range_to_16_bit_file(extension, image):
    data = cv2.imencode(extension, image[..., ::-1].astype(np.uint16) * 16 + 7)[1].tobytes()
    with patch_strip_size():
        assert (decode_pixels(data, value_range=(0, 4095)) == image).all()
    with pytest.raises(ImageError, match="outside the range of 0 to 255"):
        decode_pixels(data, value_range=(0, 255))


def test_decode_composites_alpha_over_white():
    alpha = np.zeros(IMAGE.shape[:2], np.uint8)
    alpha[:, 30:] = 255
    actual = decode_pixels(encode_image(np.dstack([IMAGE, alpha])))
    assert (actual[:, :30] == 255).all()
    np.testing.assert_array_equal(actual[:, 30:], IMAGE[:, 30:])


def test_decode_ignores_srgb_and_corrupted_icc_profiles():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"junk" * 50):
        data = encode_image(IMAGE, icc_profile=profile)
        np.testing.assert_array_equal(decode_pixels(data, colour_profiles=True), IMAGE)


def test_decode_applies_icc_profile_only_when_enabled(real_data):
    file = next((real_data / "image-variants").rglob("icc_profile_big.jpg"))
    unconverted = np.asarray(Image.open(file).convert("RGB"))
    np.testing.assert_array_equal(decode_pixels(file), unconverted)
    assert np.abs(decode_pixels(file, colour_profiles=True) - unconverted).mean() > 5


def test_decode_preserves_pixels_of_arrays_and_pil_images():
    for source in (IMAGE, IMAGE / 255, IMAGE.astype(np.uint16) * 257, Image.fromarray(IMAGE)):
        np.testing.assert_array_equal(decode_pixels(source), IMAGE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encode_image(IMAGE, "PCX"), "not an image"),
        (IMAGE.transpose(2, 0, 1), "channels last"),
        (IMAGE / 64 - 2, "not normalised"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        ("no such file.jpg", "No such file"),
    ],
    ids=range(7),
)
def test_decode_reports_cause_of_invalid_image(source, message):
    with pytest.raises(ImageError, match=message):
        decode_image(source)


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "PPM", "TIFF"]
)
def test_decode_rejects_truncated_file(image_format):
    pillow_heif.register_heif_opener()  # Needed to encode HEIF.
    data = encode_image(make_crop(2, (300, 200)), image_format)
    assert decode_image(data).image.size == (300, 200)
    with pytest.raises(ImageError):
        decode_image(data[: len(data) * 2 // 3])


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP"]),
    st.integers(0, 400),
    st.binary(max_size=8),
)
@pytest.mark.filterwarnings("ignore")
def test_decode_raises_only_image_error_on_corrupted_bytes(image_format, offset, replacement):
    data = encode_image(IMAGE, image_format)
    try:
        assert (
            decode_image(data[:offset] + replacement + data[offset + len(replacement) :]).image.mode
            == "RGB"
        )
    except ImageError as error:
        assert str(error)  # noqa: PT017


def test_decode_accepts_rotated_50_megapixel_jpeg():
    (exif := Image.Exif())[0x0112] = 6
    image = Image.fromarray(IMAGE).resize((8160, 6120), Image.NEAREST)
    assert decode_image(encode_image(image, "JPEG", exif=exif)).image.size == (6120, 8160)


def make_png_with_declared_size(width, height):
    """Return a PNG whose header declares this size. Decoding its data raises a different error."""
    data = bytearray(encode_image(IMAGE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("size", [(11_000, 11_000), (60_000, 60_000), (20_200, 200)])
@pytest.mark.filterwarnings("ignore")
def test_decode_checks_size_limits_before_reading_pixels(size):
    with pytest.raises(TooLargeError, match="limit"):
        decode_image(make_png_with_declared_size(*size))


def test_find_files_skips_system_files_and_symlink_loops(tmp_path):
    names = ["b.JPG", "a/é 1.png", ".DS_Store", "._b.JPG", "Thumbs.db", "__MACOSX/c.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_files(tmp_path) == [tmp_path / "a/é 1.png", tmp_path / "b.JPG"]


def decode_reference(file):
    """Decode `file` to upright 8-bit sRGB with Pillow's helpers, independently of the product."""
    pillow_heif.register_heif_opener()
    image = ImageOps.exif_transpose(Image.open(file))
    profile, transparent_value = image.info.get("icc_profile"), image.info.get("transparency")
    if image.mode.startswith("I"):
        values = np.asarray(image)
        image = Image.fromarray(
            np.where(values == transparent_value, 255, values // 256).astype(np.uint8)
        )
    if image.mode == "CMYK" and profile:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    image = image.convert("RGB") if image.mode == "LAB" else image
    image = image.convert("RGBA")
    if profile and profile[16:20] == b"RGB ":
        image = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB")
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@pytest.mark.slow
def test_decode_matches_pillow_reference_for_real_variants(real_data):
    files = find_files(real_data / "image-variants")
    assert len(files) > 100
    errors = {
        file.name: np.abs(
            decode_pixels(file, colour_profiles=True) - np.asarray(decode_reference(file))
        ).mean()
        for file in files
    }
    assert {name: error for name, error in errors.items() if error > 0.5} == {}
