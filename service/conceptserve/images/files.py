"""Searching directories for images and other files."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"}
    | {".heif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"}
)


def is_ignored_filename(name: str) -> bool:
    """Return whether `name` is hidden, or is metadata from an archiver, file server or Python."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def has_image_suffix(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` ends in the extension of an image file."""
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def make_absolute(path: Path) -> Path:
    """Return the absolute path without any `..` in it. Links are not followed."""
    return Path(os.path.normpath(path.absolute()))


def find_files(directory: Path, suffixes: Container[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files with these suffixes below `directory`, at any depth, sorted by path.

    Links are followed, except those that point to an ancestor directory.
    """
    matches: list[Path] = []
    visited = set()
    for root, children, names in os.walk(directory, followlinks=True):
        real_path = Path(root).resolve()
        if real_path in visited:
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(name for name in children if not _is_ignored_path(Path(root, name)))
        files = (Path(root, name) for name in names if not is_ignored_filename(name))
        matches.extend(file for file in files if file.suffix.lower() in suffixes)
    return sorted(matches)


def find_first_file(paths: Iterable[Path]) -> Path | None:
    """Return the first of `paths` that is an existing file, or None."""
    # Before Python 3.14, `Path.is_file` raises for a name that is too long, as in a signed URL.
    return next(filter(os.path.isfile, paths), None)


def group_images_by_subdirectory(root: Path) -> dict[str, list[Path]]:
    """Return the images below each subdirectory of `root` that has any, by its name."""
    return {path.name: images for path in list_subdirectories(root) if (images := find_files(path))}


def find_shallowest_matches(root: Path, pattern: str, max_depth: int = 2) -> list[Path]:
    """Return the matches of a glob pattern at the shallowest level that has any.

    The search goes at most `max_depth` directories below `root`.
    """
    directories = [root] if root.is_dir() else []
    for level in range(max_depth + 1):
        if level:
            directories = [child for parent in directories for child in list_subdirectories(parent)]
        paths = (path for parent in directories for path in parent.glob(pattern))
        if matches := sorted(path for path in paths if not _is_ignored_path(path)):
            return matches
    return []


def find_directories(root: Path, name: str) -> list[Path]:
    """Return the directories called `name` below `root`, at any depth, sorted by path."""
    matches, pending, visited = [], list_subdirectories(root), set()
    for directory in pending:
        if directory.name == name:
            matches.append(directory)
        elif (real_path := directory.resolve()) not in visited:
            visited.add(real_path)
            pending.extend(list_subdirectories(directory))
    return sorted(matches)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory`, except ignored names and ancestor links."""
    _, names, _ = next(os.walk(directory), (None, [], None))
    return sorted(directory / name for name in names if not _is_ignored_path(directory / name))


def _is_ignored_path(path: Path) -> bool:
    if is_ignored_filename(path.name):
        return True
    if not (path.is_symlink() and path.is_dir()):
        return False
    # A link from one class's directory to its parent would include all the other classes.
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in make_absolute(path).parents)
