"""Activations on disk, keyed by the digests of the image and the model."""

import math
import shutil
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from conceptserve import baking, engines, images, models
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import DataError
from conceptserve.core.storage.array_store import ArrayStore, get_store_root
from conceptserve.core.storage.disk_cache import list_activations, wrap_cache_write_errors
from conceptserve.core.version import compute_code_digest, get_library_versions
from conceptserve.models.spec import ModelSpec
from conceptserve.sources import dataset
from conceptserve.sources.dataset import MASK_SHAPE

# The code that determines an entry. Changes to other modules do not invalidate the store.
CACHE_KEY_MODULES = (baking, engines, dataset, images, models)
_CACHE_KEY_LIBRARIES = ("openvino", "pillow", "pillow-heif", "timm", "torch", "torchvision")


@dataclass(frozen=True)
class StoredActivations:
    """The stored outputs of one image's forward pass."""

    logits: Array
    features: Array
    early_features: Array
    gradients: Array
    """The gradient of one class's logit. It is empty if the head is linear."""
    thumbnail: Pixels
    """The model's input in RGB, at the size of a mask."""
    geometry: Array
    """The width and height of the image after EXIF rotation, and its EXIF orientation."""


_ARRAY_NAMES = tuple(field.name for field in fields(StoredActivations))


@dataclass(frozen=True)
class ActivationStore:
    """One model's activations, with one entry for each image."""

    entries: ArrayStore

    @classmethod
    def from_spec(cls, spec: ModelSpec, inference_name: str) -> "ActivationStore":
        """Return the store for `spec` on the engine whose `Inference.name` is `inference_name`."""
        identity = spec.model_dump_json(include={"weights_digest", "preprocessing", "split"})
        identity += f"{spec.probe_logits} {inference_name} {MASK_SHAPE}"
        identity += f" {compute_code_digest(*CACHE_KEY_MODULES)}"
        identity += f" {get_library_versions(*_CACHE_KEY_LIBRARIES)}"
        return cls(ArrayStore.from_identity(identity))

    @property
    def directory(self) -> Path:
        return self.entries.directory

    def read_geometry(self, key: str) -> Array | None:
        """Return the `geometry` of entry `key`, or None if any array is missing or corrupted."""
        return (self.entries.read(key, _ARRAY_NAMES) or {}).get("geometry")

    def put(self, key: str, activations: StoredActivations) -> None:
        # Early features are most of the bytes and only locate concepts, so they are rounded to
        # bfloat16. NumPy is slow at converting to float16.
        bits = np.ascontiguousarray(activations.early_features).view(np.uint32)
        high_bits = ((bits + 0x8000) >> 16).astype(np.uint16)
        self.entries.write(key, vars(activations) | {"early_features": high_bits})

    def get(self, key: str, early_features: bool = True) -> StoredActivations:
        """Read the entry `key`. `early_features=False` skips that array, which is most of it."""
        names = [name for name in _ARRAY_NAMES if early_features or name != "early_features"]
        if (arrays := self.entries.read(key, names)) is None:
            raise DataError(
                "Stored activations went missing or were damaged during this bake. Run it again, "
                "and it will recompute them."
            )
        high_bits = arrays.get("early_features", np.zeros(0, np.uint16))
        arrays["early_features"] = np.left_shift(high_bits, 16, dtype=np.uint32).view(np.float32)
        return StoredActivations(**arrays)


def check_disk_space(required_bytes: int, limit_gb: float) -> None:
    """Raise DataError if `required_bytes` exceeds `limit_gb` or the free disk space.

    Existing entries count as free space, since this bake may reuse them.
    """
    with wrap_cache_write_errors():
        root = get_store_root()
        root.mkdir(parents=True, exist_ok=True)
    requirement = f"The activations need {required_bytes / 1e9:.1f} GB"
    if required_bytes > limit_gb * 1e9:
        raise DataError(f"{requirement}, over the limit of {limit_gb:g} GB: raise --store-gb.")
    free_bytes = shutil.disk_usage(root).free
    shortfall = required_bytes - free_bytes
    if shortfall > 0 and shortfall > sum(entry.size for entry in list_activations()):
        raise DataError(
            f"{requirement}, and {root} has {free_bytes / 1e9:.1f} GB free: free some space, or "
            "set CONCEPTSERVE_CACHE_DIR."
        )


def estimate_entry_bytes(spec: ModelSpec) -> int:
    """Estimate the size of one entry, excluding gradients."""
    split = spec.split
    early_features = math.prod(split.map_grid) * sum(layer.channels for layer in split.early_layers)
    features = math.prod(split.layer.grid) * split.layer.channels
    return 4 * (features + len(spec.labels)) + 2 * early_features + 3 * math.prod(MASK_SHAPE)
