"""Atomic writes: output is staged under a temporary name, and then renamed."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from filelock import BaseFileLock, FileLock

_STAGING_PREFIX = ".conceptserve-draft-"


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to the cache file `path`, so that no other process sees a partial file.

    It is cheaper than `stage_output`, but a killed process's staging file remains until eviction.
    """
    staging_path = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        staging_path.write_bytes(data)
        staging_path.replace(path)
    except OSError:
        with suppress(OSError):
            staging_path.unlink()
        raise


def write_durably(path: Path, data: bytes) -> None:
    """Write `data` to `path` and fsync it, so that it survives a power failure."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or a directory, and rename it to `path` on success.

    Its parent is a temporary directory, which may hold other temporary files.
    """
    with create_staging_directory(path.parent) as directory:
        yield (staging_path := directory / "output")
        staging_path.replace(path)


@contextmanager
def create_staging_directory(parent: Path | None) -> Iterator[Path]:
    """Yield an empty directory in `parent` (None: the system's temporary one), then delete it.

    A killed process cannot delete its staging directory, so the next call with the same `parent`
    does. A file lock, released on process exit, distinguishes those from directories in use.
    """
    parent = parent or Path(gettempdir())
    _remove_abandoned_directories(parent)
    with TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as name, ExitStack() as stack:
        directory = Path(name, "draft").absolute()
        try:
            stack.enter_context(_create_lock(directory.parent))
        except (OSError, NotImplementedError):  # Without locks, this name prevents its removal.
            directory = directory.with_name("unlocked")
        directory.mkdir()
        yield directory


def _remove_abandoned_directories(parent: Path) -> None:
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError, NotImplementedError):  # It is locked, or owned by another user.
            # A writer creates `draft` only after it acquires the lock.
            if not directory.is_symlink() and (directory / "draft").is_dir():
                with _create_lock(directory):
                    shutil.rmtree(directory, ignore_errors=True)


def _create_lock(directory: Path) -> BaseFileLock:
    return FileLock(directory / "lock", blocking=False)
