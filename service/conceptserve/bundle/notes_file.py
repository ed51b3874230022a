"""The file beside a bundle that holds users' names and notes, since a bundle is immutable."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from filelock import FileLock
from pydantic import AfterValidator, Field, ValidationError

from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.origin import ORIGIN_FILENAME
from conceptserve.core.errors import BundleError
from conceptserve.core.records import Record
from conceptserve.core.storage.disk_cache import get_cache_directory
from conceptserve.core.storage.staging import stage_output, write_durably
from conceptserve.core.text import normalize_name, read_text

log = logging.getLogger(__name__)

MAX_NOTE_LENGTH = 10_000
_FIRST_FORMAT_WITH_COPIED_NOTES = 3

NoteKind = Literal["concepts", "groups"]


class Note(Record):
    """A user's annotations on one concept or cluster."""

    name: Annotated[str, Field(max_length=100), AfterValidator(normalize_name)] = ""
    text: str = Field("", max_length=MAX_NOTE_LENGTH)
    hidden: bool = False
    merged_into: str = ""


class StoredNote(Note):
    """A note, with the fields that identify its concept or cluster in a derived bundle."""

    direction: tuple[float, ...] = ()
    """The CAV, or a cluster's mean CAV. A named concept has none: its id is enough."""
    members: tuple[str, ...] = ()
    """The ids of a cluster's concepts. Format 1 has none."""
    default_name: str = ""
    """The name that applies while `name` is empty. Format 1 has none."""


class UnmatchedNote(Note):
    """A parent bundle's note that applies to nothing in the derived bundle."""

    cause: str

    def describe(self) -> str:
        text = self.text and f", with the note “{self.text}”"
        return f"{self.name!r}{text}: {self.cause}"


class Publication(Record):
    """A bundle that was published from these notes, and the edits applied to it."""

    path: str
    """Relative to the notes file's directory, unless it is absolute."""
    digest: str
    edits: dict[str, ConceptEdit]


class BundleNotes(Record):
    """The notes on one bundle."""

    space: str
    """The weights' digest and the layer. Directions are comparable only within one space."""
    concepts: dict[str, StoredNote] = {}
    groups: dict[str, StoredNote] = {}
    published: Publication | None = None
    derived: tuple[str, ...] = ()
    """The bundles that the explorer derived from this one, as for `Publication.path`."""
    unmatched: tuple[UnmatchedNote, ...] = ()
    copied_from: str | None = None
    """The digest of an ancestor, as long as the keys still refer to that ancestor's concepts."""


class NotesFile(Record):
    format: Literal[1, 2] = 2
    pages: dict[str, BundleNotes] = {}
    """Keyed by bundle digest, so that no notes are lost if the directory is reused."""


def get_notes_path(bundle_directory: Path) -> Path:
    """Return the notes file beside `bundle_directory`, or else in the user's data directory.

    The latter is used if the parent directory is read-only, the package or the cache.
    """
    sibling = bundle_directory.with_name(f"{bundle_directory.name}.notes.json")
    is_default = (
        bundle_directory.parent == Path(str(resources.files("conceptserve.artifacts"))).resolve()
    )
    is_temporary = is_default or bundle_directory.is_relative_to(get_cache_directory().resolve())
    if sibling.exists() or (os.access(bundle_directory.parent, os.W_OK) and not is_temporary):
        return sibling
    path_digest = hashlib.sha256(os.fsencode(bundle_directory)).hexdigest()[:16]
    name = bundle_directory.name if is_default else path_digest
    return platformdirs.user_data_path("conceptserve") / f"{name}.notes.json"


def load_notes_file(path: Path) -> NotesFile:
    if not path.exists():
        return NotesFile()
    try:
        return NotesFile(pages=NotesFile.model_validate_json(read_text(path)).pages)
    except ValidationError:
        raise BundleError(
            f"The notes in {path} are damaged, or from a later release. Restore the file, or move "
            "it away to start without notes."
        ) from None


@contextmanager
def open_notes_transaction(path: Path) -> Iterator[NotesFile]:
    """Yield the notes file `path` under an inter-process lock, and then save it atomically."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            yield (notes_file := load_notes_file(path))
            data = notes_file.model_dump_json(exclude_none=True).encode()
            with stage_output(path) as staging_path:
                write_durably(staging_path, data)
    except OSError as error:
        raise BundleError(f"Cannot save {path}: {error.strerror}.") from error


def copy_notes(parent_directory: Path, directory: Path, digest: str) -> None:
    """Give the new bundle in `directory`, with `digest`, its own copy of its parent's notes.

    Notes that a deleted bundle left under `digest` are archived. A failure is only logged, because
    the bundle has been written by then.
    """
    try:
        if (notes := find_notes_to_inherit(parent_directory)) is None:
            return
        with open_notes_transaction(get_notes_path(directory)) as notes_file:
            if stale := notes_file.pages.pop(digest, None):
                notes_file.pages[f"{digest} (deleted, {len(notes_file.pages) + 1})"] = stale
            notes_file.pages[digest] = notes
    except BundleError as error:
        log.warning("The notes were not copied to %s. %s", directory, error)


def find_notes_to_inherit(directory: Path) -> BundleNotes | None:
    """Return the notes that a bundle derived from the one in `directory` starts with.

    If that bundle was deleted, they are the latest in its notes file.
    """
    for source in (directory, *list_uncopied_ancestors(directory)):
        pages, digest = load_notes_file(get_notes_path(source)).pages, read_digest(source)
        key = digest or next(reversed(pages), "")
        if (notes := pages.get(key)) and (notes.concepts or notes.groups):
            return BundleNotes(
                space=notes.space,
                concepts=notes.concepts,
                groups=notes.groups,
                copied_from=notes.copied_from or key,
            )
    return None


def list_uncopied_ancestors(directory: Path) -> list[Path]:
    """Return the ancestors whose notes apply, nearest first. Formats 1 and 2 have no own copy."""
    ancestors = [directory]
    while _read_json(ancestors[-1] / "manifest.json").get("format") in range(
        _FIRST_FORMAT_WITH_COPIED_NOTES
    ):
        if (parent := find_parent_directory(ancestors[-1])) is None or parent in ancestors:
            break
        ancestors.append(parent)
    return ancestors[1:]


def find_parent_directory(directory: Path) -> Path | None:
    """Return the directory of the bundle that the one in `directory` was derived from.

    If the recorded path's parent no longer exists, the bundles are assumed to have moved together.
    """
    if not isinstance(previous := _read_json(directory / ORIGIN_FILENAME).get("previous"), str):
        return None
    path = Path(previous)
    return path if path.parent.exists() else directory.with_name(path.name)


def read_digest(directory: Path) -> str | None:
    """Return the digest of the bundle in `directory` without validating it, or None."""
    digest = _read_json(directory / "manifest.json").get("digest")
    return digest if isinstance(digest, str) else None


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
