"""Generators of small synthetic images and datasets."""

import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

SAMPLES = Path(find_spec("skimage").origin).with_name("data")
IMAGE_PATHS = [
    SAMPLES / name for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
]
PATCH_COLORS = ("red", "green", "blue")
PATTERNS = ("stripes", "checks", "dots")


def encode_image(image, image_format="PNG", **settings):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), image_format, **settings)
    return file.getvalue()


@cache
def _load_sample(index):
    return Image.open(IMAGE_PATHS[index]).convert("RGB")


def make_crop(seed, size=(96, 96)):
    """Return a random crop of a scikit-image sample, determined by `seed`."""
    rng = np.random.default_rng(seed)
    sample = _load_sample(seed % len(IMAGE_PATHS))
    side = rng.uniform(100, 280)
    left, top = rng.uniform(0, np.subtract(sample.size, side))
    return np.array(sample.resize(size, box=(left, top, left + side, top + side)))


def make_gray_crop(seed, size=(96, 96)):
    return np.array(Image.fromarray(make_crop(seed, size)).convert("L").convert("RGB"))


def make_patched_image(seed, colors, size=(96, 96)):
    """Return a gray image with a square of each of `colors` in separate quadrants, and its mask."""
    rng = np.random.default_rng(seed)
    image, mask = make_gray_crop(seed, size), np.zeros(size[::-1], np.uint8)
    half = np.array(size) // 2
    for name, quadrant in zip(colors, rng.permutation(4), strict=False):
        side = int(min(half) * rng.uniform(0.6, 0.9))
        left, top = half * divmod(quadrant, 2) + rng.integers(0, half - side)
        region = np.s_[top : top + side, left : left + side]
        image[region] = 255 * np.eye(3)[PATCH_COLORS.index(name)]
        mask[region] = PATCH_COLORS.index(name) + 1
    return image, mask


def make_pattern(name, seed, side=96):
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:side, :side] * 2 * np.pi / rng.uniform(side / 9, side / 5)
    waves = {
        "stripes": np.sin(columns + 0.2 * rng.normal() * rows),
        "checks": np.sin(rows) * np.sin(columns),
        "dots": np.sin(rows) + np.sin(columns) - 1.1,
    }
    dark, light = rng.uniform(0, 90, 3), rng.uniform(160, 255, 3)
    return np.where(waves[name][..., None] > 0, dark, light).astype(np.uint8)


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)
    return path


def write_mask_dataset(root, count=60, first_seed=0):
    for seed in range(first_seed, first_seed + count):
        colors = [name for bit, name in enumerate(PATCH_COLORS) if seed % 8 >> bit & 1]
        image, mask = make_patched_image(seed, colors)
        save_image(image, root / "images" / f"{seed}.png")
        save_image(mask, root / "masks" / f"{seed}.png")
    (root / "classes.txt").write_text("\n".join(["unlabelled", *PATCH_COLORS]))
    return root


def write_pattern_directories(root, count=20, names=PATTERNS):
    for name in names:
        for seed in range(count):
            save_image(make_pattern(name, seed), root / name / f"{seed}.png")
    return root


def write_image_directory(root, count, draw=make_crop):
    for seed in range(1000, 1000 + count):
        save_image(draw(seed), root / f"{seed}.png")
    return root


def make_jpeg(seed, size=(300, 200), orientation=1, mode="RGB", **settings):
    image, exif = Image.fromarray(make_crop(seed, size)).convert(mode), Image.Exif()
    exif[0x0112] = orientation
    return encode_image(image, "JPEG", exif=exif, **{"subsampling": 0} | settings)


def make_srgb_profile(swapped=False):
    """Return an sRGB ICC profile, with the red and green primaries exchanged if `swapped`."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = (
        srgb.replace(b"rXYZ", b"@XYZ").replace(b"gXYZ", b"rXYZ").replace(b"@XYZ", b"gXYZ")
    )
    return swapped_profile if swapped else srgb
