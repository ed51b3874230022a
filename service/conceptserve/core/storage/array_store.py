"""An on-disk cache of named arrays. A corrupt entry is detected and treated as a miss."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from conceptserve.core.arrays import Array
from conceptserve.core.errors import DataError
from conceptserve.core.storage.disk_cache import get_cache_directory, mark_used
from conceptserve.core.storage.staging import write_atomically


def get_store_root() -> Path:
    """Return the directory that holds the stores of all models."""
    return get_cache_directory().absolute() / "activations"


@dataclass(frozen=True)
class ArrayStore:
    """One file for each entry, with a checksum for each of its arrays."""

    directory: Path

    @classmethod
    def from_identity(cls, identity: str) -> "ArrayStore":
        """Open the store for `identity`, which covers every input of an entry except its key."""
        return cls(get_store_root() / hashlib.sha256(identity.encode()).hexdigest()[:32])

    def read(self, key: str, names: Iterable[str]) -> dict[str, Array] | None:
        """Return the arrays `names` of entry `key` and mark it used. None if missing or corrupt."""
        try:
            with safe_open(self._get_path(key), "numpy") as entry:
                checksums = entry.metadata() or {}
                arrays = {name: entry.get_tensor(name) for name in names}
        except (OSError, SafetensorError):
            return None
        mark_used(self._get_path(key))
        actual = {name: _compute_checksum(key, array) for name, array in arrays.items()}
        return arrays if actual.items() <= checksums.items() else None

    def write(self, key: str, arrays: Mapping[str, Array]) -> None:
        """Write `arrays` atomically as the entry `key`."""
        contents = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        checksums = {name: _compute_checksum(key, array) for name, array in contents.items()}
        path = self._get_path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, safetensors.numpy.save(contents, checksums))
        except OSError as error:
            raise DataError(
                f"Cannot store activations in {self.directory}: {error.strerror}. Free disk space "
                "or set CONCEPTSERVE_CACHE_DIR, then run the same command to resume."
            ) from error

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.safetensors"


def _compute_checksum(key: str, array: Array) -> str:
    """Include `key`, dtype and shape, to detect a corrupt header or a renamed file."""
    checksum = xxhash.xxh3_64(f"{key} {array.dtype.str} {array.shape}".encode())
    checksum.update(array.data)
    return checksum.hexdigest()
