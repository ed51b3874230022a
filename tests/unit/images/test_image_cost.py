"""Memory estimates from image headers, compared with the measured peak of decoding."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.images.preprocessing.cost import estimate_preprocessing_cost
from conceptserve.serving.admission.memory import MB
from synthetic import encode_image

PREPROCESSING = Preprocessing(resize=256)
(ROTATED_EXIF := Image.Exif())[0x0112] = 6
HEIF_OPTIONS = {"enc_params": {"preset": "ultrafast"}}
FORMAT_CASES = [
    ("RGBA", "PNG", {"compress_level": 1}),
    ("RGB", "JPEG", {"exif": ROTATED_EXIF}),
    ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
    ("RGBA", "WEBP", {"lossless": True, "method": 0}),
    ("F", "TIFF", {"compression": "packbits"}),
    ("RGB", "PPM", {}),
]
SLOW_FORMAT_CASES = [
    ("CMYK", "JPEG", {"progressive": True}),
    ("I;16", "PNG", {"compress_level": 1}),
    ("RGB", "WEBP", {"method": 0}),
    (
        "RGBA",
        "WEBP",
        {"method": 0, "save_all": True, "append_images": [Image.new("RGBA", (4000, 3000), "red")]},
    ),
    ("RGBA", "TIFF", {"compression": "packbits", "exif": ROTATED_EXIF}),
    ("F", "TIFF", {"compression": "packbits", "strip_size": 2**30}),
    ("P", "GIF", {"transparency": 0}),
    ("RGB", "BMP", {}),
    ("RGB", "AVIF", {"speed": 10}),
    ("RGBA", "AVIF", {"speed": 10, "subsampling": "4:4:4"}),
    ("RGB", "HEIF", HEIF_OPTIONS),
    ("RGBA", "HEIF", HEIF_OPTIONS | {"chroma": 444}),
]


# Runs in a subprocess, as in the server, because heap state from other tests changes the peak.
PEAK_MEMORY_SCRIPT = r"""
import re, sys
from pathlib import Path
from conceptserve.images.preprocessing.preprocessor import preprocess_file
from conceptserve.images.preprocessing.config import Preprocessing

def read_status_kb(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

data = sys.stdin.buffer.read()
Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
before = read_status_kb("VmRSS")
preprocess_file(data, Preprocessing(resize=256))
print(1024 * (read_status_kb("VmHWM") - before))
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("mode", "image_format", "settings"),
    [
        *FORMAT_CASES,
        *(pytest.param(*case, marks=pytest.mark.figures) for case in SLOW_FORMAT_CASES),
    ],
)
def test_cost_estimate_bounds_peak_decoding_memory(mode, image_format, settings):
    pillow_heif.register_heif_opener()  # Needed to encode HEIF.
    data = encode_image(Image.new(mode, (4000, 3000)), image_format, **settings)
    cost = estimate_preprocessing_cost(data, PREPROCESSING, "exact")
    assert sorted(cost.image_size) == [3000, 4000]
    assert cost.memory_bytes < 18 * 12e6
    # The server's decoders return libheif's freed planes to the OS; this subprocess does not.
    allowance_bytes = 24 * MB if image_format == "HEIF" else 0
    peak_bytes = int(
        subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT], input=data)
    )
    assert peak_bytes <= cost.memory_bytes + allowance_bytes


def test_cost_estimate_of_large_camera_images_fits_default_budget():
    webp = bytearray(encode_image(np.zeros((8, 8, 3), np.uint8), "WEBP"))
    webp[26:30] = np.array([8064, 6048], "<u2").tobytes()
    jpeg = encode_image(np.zeros((8, 8, 3), np.uint8), "JPEG")
    jpeg = jpeg.replace(
        b"\x08\0\x08\0\x08\3", b"\x08%b\3" % np.array([9000, 12000], ">u2").tobytes()
    )
    for header, size in ((bytes(webp), (8064, 6048)), (jpeg, (12000, 9000))):
        cost = estimate_preprocessing_cost(header + bytes(40 * MB), PREPROCESSING, "exact")
        assert cost.image_size == size
        assert cost.memory_bytes + 40 * MB < 720 * MB
