"""Procedural textures, which give any model named concepts without a download.

A texture that DTD also has uses DTD's name, so that the two merge into one concept.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from conceptserve.core.arrays import Array
from conceptserve.images.encoding import encode_image
from conceptserve.methods.concept import ConceptKey
from conceptserve.sources.dataset import Dataset, Example

_IMAGE_SIZE, _EXAMPLES_PER_PATTERN = 256, 40


def _fold_phase(values: Array) -> Array:
    """Return a triangle wave of `values`: 0 at integers and 1 halfway between them."""
    return np.asarray(2 * np.abs(values - np.round(values)))


def _sample_noise(rng: Generator, scale: float) -> Array:
    """Return unit-variance noise of the image's size, blurred by `scale` pixels."""
    noise = rng.normal(size=(_IMAGE_SIZE // 4, _IMAGE_SIZE // 4))
    coarse = ndimage.gaussian_filter(noise, scale / 4, mode="wrap")
    return np.asarray(ndimage.zoom(coarse / coarse.std(), 4, order=1))


def _compute_edge_distances(u: Array, v: Array, rng: Generator, jitter: float) -> Array:
    """Return the distance of each point (`u`, `v`) from the edges of a jittered hexagonal grid."""
    rows, columns = np.mgrid[-20:21, -20:21]
    centers = np.stack([columns + rows % 2 / 2, rows * 0.866], axis=-1).reshape(-1, 2)
    tree = KDTree(centers + rng.normal(0, jitter, centers.shape))
    distances, _ = tree.query(np.stack([u, v], axis=-1), k=2)
    return np.asarray(distances[..., 1] - distances[..., 0])


# Each function is positive in the foreground and negative in the background. The coordinates u and
# v are measured in periods of the pattern.
_PATTERN_FIELDS: dict[str, Callable[[Array, Array, Generator], Array]] = {
    "striped": lambda u, v, r: _fold_phase(u + 0.25 * _sample_noise(r, 28)) - 0.5,
    "banded": lambda u, v, r: _fold_phase(u / 1.5) - r.uniform(0.4, 0.6),
    "chequered": lambda u, v, r: (_fold_phase(u / 1.5) - 0.5) * (_fold_phase(v / 1.5) - 0.5) * 4,
    "dotted": lambda u, v, r: (
        r.uniform(0.3, 0.6) - np.hypot(_fold_phase(u + np.round(v) / 2), _fold_phase(v))
    ),
    "zigzagged": lambda u, v, r: _fold_phase(v + r.uniform(0.5, 1) * _fold_phase(u / 1.5)) - 0.5,
    "wavy": lambda u, v, r: _fold_phase(v + r.uniform(0.2, 0.5) * np.sin(2.5 * u)) - 0.5,
    "grid": lambda u, v, r: r.uniform(0.1, 0.2) - np.minimum(_fold_phase(u), _fold_phase(v)),
    "bricked": lambda u, v, r: (
        0.14 - np.minimum(2 * _fold_phase(u / 2 + np.floor(v) / 2), _fold_phase(v))
    ),
    "spiralled": lambda u, v, r: _fold_phase(np.hypot(u, v) + np.arctan2(u, v) / (2 * np.pi)) - 0.5,
    "honeycombed": lambda u, v, r: r.uniform(0.1, 0.2) - _compute_edge_distances(u, v, r, 0.01),
    "cracked": lambda u, v, r: (
        0.05 - _compute_edge_distances(u / 1.6 + 0.03 * _sample_noise(r, 5), v / 1.6, r, 0.3)
    ),
    "blotchy": lambda u, v, r: (_sample_noise(r, r.uniform(5, 12)) - 0.4) / 4,
}


@dataclass(frozen=True, slots=True)
class _PatternImage:
    """One example of a pattern, rendered deterministically from its name and index."""

    name: str
    index: int

    def read(self) -> bytes:
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), self.index])
        origin = rng.uniform(0.35, 0.65, (2, 1, 1)) * _IMAGE_SIZE
        y, x = np.mgrid[:_IMAGE_SIZE, :_IMAGE_SIZE] - origin
        angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]) + rng.normal(0, 0.05)
        # Simulate a camera: perspective, uneven illumination and sensor noise.
        period = rng.uniform(18, 48) * (1 + rng.normal(0, 0.0007) * y)
        u, v = x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)
        alpha = 0.5 + rng.uniform(4, 12) * _PATTERN_FIELDS[self.name](u / period, v / period, rng)
        dark, light = rng.uniform(0, 110, 3), rng.uniform(150, 255, 3)
        foreground, background = (dark, light) if rng.random() < 0.7 else (light, dark)
        colors = background + alpha.clip(0, 1)[..., None] * (foreground - background)
        illumination = 1 + 0.08 * _sample_noise(rng, 40)
        pixels = colors * illumination[..., None] + rng.normal(0, 4, (*x.shape, 1))
        return encode_image(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "BMP")


def create_pattern_dataset() -> Dataset:
    """Return the built-in `patterns` source."""
    keys = [ConceptKey("texture", name) for name in _PATTERN_FIELDS]
    scope = frozenset(keys)
    pairs = product(keys, range(_EXAMPLES_PER_PATTERN))
    examples = [Example(_PatternImage(key.name, i), (key,), scope=scope) for key, i in pairs]
    return Dataset("drawn patterns", tuple(keys), examples, open_world=scope, is_synthetic=True)
