"""Resolving the image paths in annotation files and tables, which may be from another machine."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import parse_qs, unquote, urlsplit

from conceptserve.core.errors import DataError
from conceptserve.core.text import normalize_name
from conceptserve.images.files import find_files, find_first_file, has_image_suffix

_PathParts = tuple[str, ...]

# An absolute path, a drive or URL scheme, a path out of the export, or Label Studio's
# data/upload/, data/local-files/ and images/<project id>/.
_EXTERNAL_PATH = re.compile(r"/|\w+:|\.\./|data/(upload|local-files)/|images/\d+/[^/]+$")
# Label Studio serves local storage through a query, and prefixes each upload with a random id.
_LOCAL_STORAGE_URL = re.compile(r"/data/local-files/?\?d=(.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def join_path(directory: Path, path: str) -> Path:
    """Join `directory` and `path`, which may have Windows separators."""
    return directory / PureWindowsPath(path).as_posix()


def find_image(directory: Path, name: str) -> Path | None:
    """Return the file in `directory` that the path `name` refers to, or None if there is none.

    If `name` is external to the export and does not exist, the longest suffix of it that exists
    is used. Other paths must exist as written, since their directories distinguish splits.
    """
    if (file := join_path(directory, name)).is_file():
        return file
    if not _EXTERNAL_PATH.match(name := name.replace("\\", "/")):
        return None
    paths = (PurePosixPath(path.replace("\\", "/").lstrip("/")) for path in _decode_url(name))
    suffixes = (path.parts[start:] for path in paths for start in range(len(path.parts)))
    return find_first_file(directory.joinpath(*parts) for parts in suffixes if ".." not in parts)


class ImagePathResolver:
    """Resolves the image paths of one data set, and rejects two that would share a file."""

    def __init__(self) -> None:
        self._literal_paths: dict[Path, Path] = {}

    def resolve_path(self, directory: Path, name: str) -> Path:
        """Resolve `name` in `directory`. A missing file is returned as written, to be reported."""
        literal_path = join_path(directory, name)
        file = find_image(directory, name) or literal_path
        if (other_path := self._literal_paths.setdefault(file, literal_path)) != literal_path:
            raise DataError(
                f"The image paths {other_path} and {literal_path} both resolve to {file}. Put "
                f"each image in {directory}, in a subdirectory named as in its path."
            )
        return file


class ImageIndex:
    """The images below a directory, indexed by every suffix of their relative paths."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._images: dict[str, list[Path]] = defaultdict(list)
        self._directory_names: set[str] = set()
        for image in find_files(directory):
            parts = image.relative_to(directory).parts
            self._directory_names.update(map(normalize_name, parts[:-1]))
            for start in range(len(parts)):
                name = "/".join(parts[start:])
                for key in (name, name.removesuffix(image.suffix)):
                    self._images[normalize_name(key)].append(image)

    def find_candidates(self, cells: Sequence[str]) -> list[list[Path]]:
        """Return the candidate images for each of `cells`, the paths in one table column.

        Paths may start with directories that exist only where the table was written. The same
        number of those is dropped from every cell; the remaining cells are resolved one by one.
        """
        paths = [self._split_cell(cell) for cell in cells]
        candidates: dict[_PathParts, list[Path]] = {}
        roots: set[Path] = set()
        for start in range(max(map(len, paths), default=0)):
            matches = ((path, self._find_by_suffix(path[start:])) for path in paths)
            candidates = {path: images for path, images in matches if images}
            if candidates:
                direct = {
                    path: [i for i in images if _get_root(i, path[start:]) == self._directory]
                    for path, images in candidates.items()
                }
                # `1.jpg` beside `extra/1.jpg` is not ambiguous in a table of relative paths.
                candidates = direct if all(direct.values()) else candidates
                roots.add(self._directory)
                for path, images in candidates.items():
                    roots.update(_get_root(image, path[start:]) for image in images)
                break
        unresolved = {p for p in paths if p and p not in candidates and has_image_suffix(p[-1])}
        fallbacks = {path: self._find_by_longest_suffix(path, roots) for path in unresolved}
        # Discard a fallback image that two different paths resolve to.
        counts = Counter(i for images in (candidates | fallbacks).values() for i in images)
        for path, images in fallbacks.items():
            candidates[path] = [image for image in images if counts[image] == 1]
        return [candidates.get(path, []) for path in paths]

    def _split_cell(self, cell: str) -> _PathParts:
        """Split the path in `cell`. A URL is decoded unless its verbatim filename is indexed."""
        *decoded, verbatim = (PureWindowsPath(normalize_name(path)) for path in _decode_url(cell))
        paths = filter(has_image_suffix, [verbatim, *decoded])
        return next((path for path in paths if path.name in self._images), verbatim).parts

    def _find_by_suffix(self, parts: _PathParts) -> list[Path]:
        return self._images.get("/".join(parts), [])

    def _find_by_longest_suffix(self, path: _PathParts, roots: set[Path]) -> list[Path]:
        """Match the end of `path`, directly below one of `roots` unless that set is empty."""
        if "upload" in path and not self._find_by_suffix(path[-1:]):
            path = (*path[:-1], _UPLOAD_PREFIX.sub("", path[-1]))
        for start in range(len(path)):
            suffix = path[start:]
            images = self._find_by_suffix(suffix)
            images = [image for image in images if not roots or _get_root(image, suffix) in roots]
            # A missing `test/1.jpg` must not resolve to `train/1.jpg`.
            if images or (len(suffix) > 1 and suffix[0] in self._directory_names):
                return images
        return []


def _get_root(image: Path, suffix: _PathParts) -> Path:
    """Return the directory below which `suffix` is the relative path of `image`."""
    return image.parents[len(suffix) - 1]


def _decode_url(name: str) -> list[str]:
    """Return the paths that `name` could mean: one for a plain path, and two for a URL.

    The first follows the rules of URL encoding. The last keeps `+`, `&` and `#`, for a path that
    was pasted into a URL without encoding.
    """
    storage_url = _LOCAL_STORAGE_URL.search(name)
    verbatim = unquote(storage_url[1]) if storage_url else name
    if not (_EXTERNAL_PATH.match(name) and ("://" in name or "?" in name)):
        return [verbatim]
    try:
        url = urlsplit(name)
    except ValueError:  # A table's other columns may hold any text.
        return [verbatim]
    query = parse_qs(url.query)
    return [(query.get("d") or query.get("filepath") or [unquote(url.path)])[0], verbatim]
