"""A snapshot is unaffected when its producer reuses the object for the next frame."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence

from conceptserve.client.request_plan import RequestPlan, create_results_route
from conceptserve.core.errors import ImageError, TooLargeError
from conceptserve.core.options import Options
from conceptserve.images.decoding.decoder import decode_image, snapshot_image
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.files import find_files
from conceptserve.sources.class_labels.python_dataset import write_dataset
from synthetic import encode_image, make_crop

FRAMES = [make_crop(seed, (24, 16)) for seed in range(3)]
FILES = [encode_image(frame, "BMP") for frame in FRAMES]


def iter_reused_buffer(create_view):
    buffer = bytearray(FILES[0])
    for data in FILES:
        buffer[:] = data
        yield create_view(buffer)


def iter_reused_array(create_view):
    array = np.full((16, 24, 4), 255, np.uint8)
    view = create_view(array)
    for frame in FRAMES:
        array[..., :3] = frame
        yield view


PRODUCERS = {
    "bytearray": lambda: iter_reused_buffer(lambda buffer: buffer),
    "memoryview": lambda: iter_reused_buffer(lambda buffer: memoryview(buffer).toreadonly()),
    "array": lambda: iter_reused_array(lambda array: array),
    "read-only array": lambda: iter_reused_array(lambda array: np.broadcast_to(array, array.shape)),
    "tensor": lambda: iter_reused_array(lambda array: torch.from_numpy(array).permute(2, 0, 1)),
    "PIL view": lambda: iter_reused_array(Image.fromarray),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_snapshot_keeps_frame_of_reused_object(producer):
    snapshots = [snapshot_image(frame) for frame in PRODUCERS[producer]()]
    np.testing.assert_array_equal([decode_image(snapshot).image for snapshot in snapshots], FRAMES)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "TIFF", "WEBP"])
def test_snapshot_keeps_frame_of_image_sequence(image_format):
    images = [Image.fromarray(frame).quantize(16) for frame in FRAMES]
    expected = [image.convert("RGB") for image in images]
    first, *others = expected if image_format == "PNG" else images
    data = encode_image(first, image_format, save_all=True, append_images=others, lossless=True)
    snapshots = list(map(snapshot_image, ImageSequence.Iterator(Image.open(io.BytesIO(data)))))
    np.testing.assert_array_equal(
        [decode_image(snapshot).image for snapshot in snapshots], expected
    )


@pytest.mark.parametrize("producer", PRODUCERS)
def test_write_dataset_keeps_frame_of_reused_object(producer):
    table = write_dataset((frame, "label") for frame in PRODUCERS[producer]())
    paths = [table.parent / line.split(",")[0] for line in table.read_text().splitlines()[1:]]
    np.testing.assert_array_equal([decode_image(path).image for path in paths], FRAMES)


@pytest.mark.parametrize("producer", ["bytearray", "memoryview"])
def test_request_plan_keeps_frame_of_reused_buffer(producer):
    plan = RequestPlan(create_results_route(), PRODUCERS[producer](), Options(), None, None, 30, 0)
    assert [data for _, (_, data) in plan.build_next_request()["files"]] == FILES


def test_snapshot_returns_immutable_source_unchanged():
    for source in (FILES[0], "image.jpg"):
        assert snapshot_image(source) is source


def test_snapshot_keeps_orientation_set_through_getexif():
    image = Image.fromarray(FRAMES[0])
    image.getexif()[ExifTags.Base.Orientation] = 3
    snapshot = snapshot_image(image)
    image.getexif()[ExifTags.Base.Orientation] = 1
    np.testing.assert_array_equal(decode_image(snapshot).image, FRAMES[0][::-1, ::-1])


def test_snapshot_decodes_as_source_for_real_variants(real_data):
    rules = PixelRules(colour_profiles=True)
    paths = find_files(real_data / "image-variants")
    paths = [path for path in paths if path.parent.name != "heic" and path.stat().st_size < 360_000]
    assert len(paths) > 80
    for path in paths:
        with Image.open(path) as image:
            snapshot = snapshot_image(image)
        actual, expected = decode_image(snapshot, rules), decode_image(path, rules)
        assert actual.orientation == expected.orientation, path
        assert actual.image.tobytes() == expected.image.tobytes(), path


def test_snapshot_defers_error_to_decoding():
    (released := memoryview(b"data")).release()
    png_16_bit = cv2.imencode(".png", FRAMES[0] * np.uint16(16))[1].tobytes()
    for source, error_type, message in [
        (Image.open(io.BytesIO(FILES[0][:200])), ImageError, "truncated"),
        (Image.open(io.BytesIO(b"P5 20200 200 255\n")), TooLargeError, "too narrow"),
        (Image.open(io.BytesIO(png_16_bit)), ImageError, "drops the low bits"),
        (released, ImageError, "released"),
        (None, ImageError, "An array must be"),
        ([[1], [1, 2]], ImageError, "inhomogeneous"),
    ]:
        snapshot = snapshot_image(source)
        with pytest.raises(error_type, match=message):
            decode_image(snapshot, PixelRules(value_range=(0, 4095)))


def test_snapshot_does_not_import_torch():
    code = (
        "import sys; from conceptserve.images.decoding.decoder import snapshot_image;"
        "snapshot_image([[0]]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
