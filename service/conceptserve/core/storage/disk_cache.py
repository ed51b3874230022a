"""The cache directory: its location, checksums of its files, and eviction."""

import csv
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

import platformdirs
import xxhash

from conceptserve.core.errors import DataError

CACHE_DIRECTORIES = {
    "activations": "Activations and thumbnails of baked images",
    "datasets": "Copies of Python datasets' images",
    "graphs": "Converted models",
    "remote": "Copies of remote data and bundles",
}
"""Every subdirectory of the cache directory, with a description of its contents."""

# File timestamps lag the clock by a tick.
_TIMESTAMP_TOLERANCE_SECONDS = 0.1


class CacheEntry(NamedTuple):
    """A file or directory that is evicted as a unit. Entries sort in the order of eviction."""

    last_used: float
    is_referenced: bool
    """Whether a table lists it. Tables are evicted first, so none lists a deleted image."""
    size: int
    path: str


def get_cache_directory() -> Path:
    """Return the directory for regenerable data: converted models, activations and downloads."""
    override = os.environ.get("CONCEPTSERVE_CACHE_DIR")
    return Path(override or platformdirs.user_cache_path("conceptserve"))


@contextmanager
def wrap_cache_write_errors() -> Iterator[None]:
    """Convert an OSError to a DataError that explains how to change the cache directory."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache directory {get_cache_directory()}: {error.strerror}. Set "
            "CONCEPTSERVE_CACHE_DIR to a writable directory."
        ) from error


def compute_file_checksum(path: Path) -> str | None:
    """Return the XXH3 hash of the file `path`, or None if it cannot be read.

    It detects accidental corruption, not tampering, and is fast enough to run at every start.
    """
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    except OSError:
        return None


def measure_size(path: Path) -> int:
    """Return the total bytes of the files below the directory `path`."""
    return sum(entry.size for entry in _list_file_entries(path, "**/*"))


def clear_cache() -> None:
    """Delete the contents of `CACHE_DIRECTORIES`, or raise DataError if any of it remains."""
    failures = []
    for name in CACHE_DIRECTORIES:
        # A subdirectory may be a link to another disk, which rmtree does not follow.
        for path in list((get_cache_directory() / name).glob("*")):
            try:
                _delete_path(path)
            except OSError as error:
                failures.append(f"{error.filename} ({error.strerror})")
    if failures:
        raise DataError(f"Cannot delete {len(failures)} cache entries, such as {failures[0]}.")


def trim_cache(limit_gb: float, protect_since: float) -> None:
    """Evict the least recently used activations and copies of data until they fit in `limit_gb`.

    Entries that were used after `protect_since`, in seconds since the epoch, are never evicted.
    """
    entries = sorted([*list_activations(), *_list_datasets(), *_list_remote_copies()])
    excess = sum(entry.size for entry in entries) - limit_gb * 1e9
    for entry in entries:
        if excess <= 0 or entry.last_used >= protect_since - _TIMESTAMP_TOLERANCE_SECONDS:
            break
        with suppress(OSError):  # The cache is read-only.
            _delete_path(Path(entry.path))
        excess -= entry.size


def mark_used(path: Path) -> None:
    """Update the modification time of the cache entry `path`, which defers its eviction."""
    with suppress(OSError):  # A read-only cache can still be read.
        os.utime(path)


def is_cached_dataset(path: Path) -> bool:
    """Return whether `path` is the table of a Python dataset in the cache directory."""
    return path.resolve().parent == (get_cache_directory() / "datasets").resolve()


def list_activations() -> Iterator[CacheEntry]:
    """Yield the entries of every model's activation store."""
    return _list_file_entries(get_cache_directory() / "activations", "*/*/*")


def _list_datasets() -> Iterator[CacheEntry]:
    """Yield tables and images. An image inherits `last_used` from the newest table listing it."""
    directory = get_cache_directory() / "datasets"
    last_used: dict[str, float] = {}
    for table in sorted(_list_file_entries(directory, "*.csv")):
        yield table
        with suppress(OSError, ValueError, csv.Error):  # A corrupt table protects no image.
            lines = Path(table.path).read_text(encoding="utf-8").split("\n")
            last_used |= {Path(row[0]).name: table.last_used for row in csv.reader(lines) if row}
    for image in _list_file_entries(directory, "*/*"):
        table_time = last_used.get(Path(image.path).name, 0)
        yield image._replace(last_used=max(image.last_used, table_time), is_referenced=True)


def _list_remote_copies() -> Iterator[CacheEntry]:
    for directory in (get_cache_directory() / "remote").glob("*"):
        with suppress(FileNotFoundError):
            last_used = directory.stat().st_mtime
            yield CacheEntry(last_used, False, measure_size(directory), str(directory))


def _list_file_entries(directory: Path, pattern: str) -> Iterator[CacheEntry]:
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):  # Another process may have evicted it.
            if S_ISREG((status := path.stat()).st_mode):
                yield CacheEntry(status.st_mtime, False, status.st_size, str(path))


def _delete_path(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
