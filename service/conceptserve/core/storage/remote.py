"""Directories at fsspec URLs, such as s3://bucket/data, which are read through a local copy."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from conceptserve.core.errors import ConceptServeError, DataError
from conceptserve.core.storage import disk_cache
from conceptserve.core.storage.staging import write_atomically

_DOWNLOAD_BATCH_SIZE = 256
# For each file of a local copy: its version in the store, and the copy's checksum.
_INDEX_ADAPTER = TypeAdapter(dict[str, tuple[str, str | None]])


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def join_location(root: str | Path, location: str | os.PathLike[str]) -> str:
    """Resolve `location` against `root`. Either may be a URL."""
    if is_url(location):
        return str(location)
    if is_url(root) and not Path(location).is_absolute():
        return f"{str(root).rstrip('/')}/{os.fspath(location)}"
    return str(Path(root, location))


def resolve_local_path(location: str | os.PathLike[str], root: str | Path = Path()) -> Path:
    """Resolve `location` against `root`, and return a local path. A URL is downloaded first."""
    joined = join_location(root, location)
    return _update_local_copy(joined) if is_url(joined) else Path(joined)


def has_files(url: str) -> bool:
    """Return whether any file exists at or under `url`."""
    with _open_filesystem(url) as (filesystem, path):
        return bool(filesystem.find(path))


def upload_directory(directory: Path, url: str, marker_file: str) -> None:
    """Copy `directory` to `url`.

    Object stores cannot rename a directory, so `marker_file`, which marks the upload as
    complete, is uploaded last.
    """
    files = [file for file in directory.rglob("*") if file.is_file()]
    names = [file.relative_to(directory).as_posix() for file in files]
    with _open_filesystem(url) as (filesystem, path):
        for group in ([name for name in names if name != marker_file], [marker_file]):
            sources = [str(directory / name) for name in group]
            filesystem.put(sources, [f"{path}/{name}" for name in group])


def _update_local_copy(url: str) -> Path:
    """Synchronize the local copy of `url`, and return its path.

    Only new, changed and corrupt files are downloaded, so an interrupted copy resumes.
    """
    url_digest = hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:24]
    directory = disk_cache.get_cache_directory() / "remote" / url_digest
    with _open_filesystem(url) as (filesystem, path):
        parent, index_file = PurePosixPath(path).parent, directory / "index.json"
        versions = {
            str(PurePosixPath(name).relative_to(parent)): _get_file_version(info)
            for name, info in filesystem.find(path, detail=True).items()
            if not name.endswith("/") and ".." not in PurePosixPath(name).parts
        }
        if not versions:
            raise DataError(f"There is nothing at {url}.")
        (copy := directory / "copy").mkdir(parents=True, exist_ok=True)
        disk_cache.mark_used(directory)
        try:
            index = _INDEX_ADAPTER.validate_json(index_file.read_bytes())
        except (OSError, ValidationError):
            index = {}
        for file in list(copy.rglob("*")):
            if file.is_file() and file.relative_to(copy).as_posix() not in versions:
                file.unlink()
        stale = [
            name
            for name, version in versions.items()
            if index.get(name) != (version, disk_cache.compute_file_checksum(copy / name))
        ]
        for names in batched(stale, _DOWNLOAD_BATCH_SIZE):
            staging_paths = [directory / f"{uuid.uuid4().hex}.part" for _ in names]
            filesystem.get([str(parent / name) for name in names], list(map(str, staging_paths)))
            for name, staging_path in zip(names, staging_paths, strict=True):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                index[name] = versions[name], disk_cache.compute_file_checksum(staging_path)
                staging_path.replace(copy / name)
            write_atomically(index_file, _INDEX_ADAPTER.dump_json(index))
    return copy / PurePosixPath(path).name


def _get_file_version(info: dict[str, Any]) -> str:
    keys = "size", "ETag", "etag", "mtime", "LastModified", "created"
    return str([info.get(key) for key in keys])


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        yield filesystem, path.rstrip("/")
    except ConceptServeError:
        raise
    except Exception as error:  # Each fsspec backend has its own exception types.
        raise DataError(f"Cannot use {url}: {error}") from error
