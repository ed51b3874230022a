"""The package version, and the code and library versions that cache keys include."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

VERSION = "0.3.0"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


@cache
def compute_code_digest(*modules: ModuleType) -> str:
    """Return a digest of the Python source of `modules`, or of all of conceptserve by default.

    A package includes its sub-packages. A wheel, a checkout and an exported archive give the
    same digest.
    """
    files: set[Path] = set()
    paths = [_PACKAGE_DIRECTORY.joinpath(*module.__name__.split(".")[1:]) for module in modules]
    for path in paths or [_PACKAGE_DIRECTORY]:
        files |= set(path.rglob("*.py")) if path.is_dir() else {path.with_suffix(".py")}
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(_PACKAGE_DIRECTORY).as_posix() for file in files):
        # A checkout keeps these two outside the package.
        if not name.startswith(("handlers/", "artifacts/")):
            source = (_PACKAGE_DIRECTORY / name).read_bytes().replace(b"\r\n", b"\n")
            digest.update(f"{name} {len(source)} ".encode() + source)
    return digest.hexdigest()[:32]


@cache
def get_library_versions(*names: str) -> str:
    """Return the installed versions of the distributions `names`, without importing them."""
    from importlib import metadata  # Imported lazily to keep `--help` fast.

    versions = []
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name}=={metadata.version(name)}")
    return " ".join(versions)
