"""Reading and editing the names and notes of one bundle's concepts and clusters."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_json

from conceptserve.bundle import notes_file
from conceptserve.bundle.edits import ConceptEdit, apply_edits
from conceptserve.bundle.notes_file import (
    BundleNotes,
    Note,
    NoteKind,
    NotesFile,
    Publication,
    StoredNote,
    UnmatchedNote,
)
from conceptserve.bundle.storage import Bundle, open_bundle
from conceptserve.core.arrays import Array
from conceptserve.core.errors import BundleError, ConflictError, NotFoundError, OptionError
from conceptserve.core.records import Record
from conceptserve.explorer.forms import parse_form
from conceptserve.explorer.note_matching import NoteMatcher
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.methods.concept import ConceptKey


class NoteEdit(Record):
    """A change to one field. `was` is the value that the page last read, to detect conflicts."""

    field: Literal["name", "text", "hidden", "merged_into"]
    value: str | bool
    was: str | bool


class NoteStore:
    """The notes on the concepts of `bundle`, and on its clusters, `groups` of shape (concepts,)."""

    def __init__(self, bundle: Bundle, groups: Array) -> None:
        self._bundle, self.path = bundle, notes_file.get_notes_path(bundle.path)
        self._matcher = NoteMatcher(bundle, groups)
        stored = notes_file.load_notes_file(self.path)
        notes = self._resolve_notes(stored)
        if (notes.concepts or notes.groups or notes.unmatched) and (
            notes is not stored.pages.get(bundle.digest)
        ):
            # Inherited notes are saved at once, so that they no longer depend on their source.
            with suppress(BundleError), self._open_transaction():
                pass

    def read(self) -> dict[str, Any]:
        fields = {"__all__": set(Note.model_fields)}
        return self._load_notes().model_dump(include={"concepts": fields, "groups": fields})

    def apply_edit(self, kind: NoteKind, key: str, edit: NoteEdit) -> None:
        if key not in (empty_notes := self._matcher.empty_notes[kind]):
            raise NotFoundError(f"The bundle has no concept or cluster {key[:200]!r}.")
        if kind == "groups" and edit.field not in ("name", "text"):
            raise OptionError("A cluster has only a name and a note.")
        with self._open_transaction() as pages:
            page = pages[self._bundle.digest]
            notes: dict[str, StoredNote] = getattr(page, kind)
            old, old_duplicates = notes.get(key, empty_notes[key]), self._find_duplicates(page)
            new = parse_form(StoredNote, to_json(dict(old) | {edit.field: edit.value}), strict=True)
            if getattr(old, edit.field) not in (edit.was, getattr(new, edit.field)):
                raise ConflictError("Another tab has changed this meanwhile.")
            notes[key] = new
            if edit.field == "merged_into" and (target := new.merged_into):
                if target == key or target not in empty_notes:
                    raise OptionError("A concept can be merged only into another concept.")
                if notes.setdefault(target, empty_notes[target]).merged_into:
                    raise OptionError("That concept has itself been merged into another.")
            for duplicate in self._find_duplicates(page) - old_duplicates:
                raise OptionError(
                    f"Another concept is named {duplicate.name!r}. Give this one another name, or "
                    "merge the two."
                )

    def read_edits(self) -> dict[str, ConceptEdit]:
        """Return the renames, merges and hides that would change the bundle, by concept id."""
        return self._collect_edits(self._load_notes().concepts)

    def read_unmatched(self) -> tuple[UnmatchedNote, ...]:
        """Return the parent bundle's notes that could not be carried over."""
        return self._load_notes().unmatched

    def read_publication(self) -> Publication | None:
        """Return the latest bundle that was published from this one, if it still exists."""
        if (published := self._load_notes().published) is None:
            return None
        path = (self.path.parent / published.path).resolve()
        exists = notes_file.read_digest(path) == published.digest
        return published.model_copy(update={"path": str(path)}) if exists else None

    def list_derived_directories(self) -> list[Path]:
        """Return the bundles that `record_derived_bundle` recorded, some of which may be gone."""
        return [(self.path.parent / path).resolve() for path in self._load_notes().derived]

    def record_derived_bundle(
        self, bundle: Bundle, published_edits: dict[str, ConceptEdit] | None = None
    ) -> None:
        """Store the location of `bundle`, and the edits that it has if it was published."""
        path = str(bundle.path)
        if self.path.parent == self._bundle.path.parent:
            with suppress(ValueError):  # On Windows, the paths may be on different drives.
                path = os.path.relpath(bundle.path, self.path.parent)
        with self._open_transaction() as pages:
            notes = pages[self._bundle.digest]
            changes: dict[str, Any] = {"derived": tuple(dict.fromkeys((*notes.derived, path)))}
            if published_edits is not None:
                publication = Publication(path=path, digest=bundle.digest, edits=published_edits)
                changes["published"] = publication
            pages[self._bundle.digest] = notes.model_copy(update=changes)

    def _collect_edits(self, notes: Mapping[str, Note]) -> dict[str, ConceptEdit]:
        edits = {}
        for concept in self._bundle.manifest.concepts:
            if (note := notes.get(concept.id)) is None:
                continue
            name = "" if note.name == concept.name else note.name
            if name or note.hidden or note.merged_into:
                edits[concept.id] = ConceptEdit(
                    was=concept.name, name=name, hidden=note.hidden, merged_into=note.merged_into
                )
        return edits

    def _find_duplicates(self, notes: BundleNotes) -> set[ConceptKey]:
        """Return the keys that several visible concepts would share if `notes` were published."""
        concepts = apply_edits(self._bundle.manifest.concepts, self._collect_edits(notes.concepts))
        counts = Counter(concept.key for concept in concepts if concept.is_visible)
        return {key for key, count in counts.items() if count > 1}

    @contextmanager
    def _open_transaction(self) -> Iterator[dict[str, BundleNotes]]:
        """Yield the file's notes by digest, this bundle's included, and then save them."""
        with notes_file.open_notes_transaction(self.path) as stored:
            notes = self._matcher.identify_notes(self._resolve_notes(stored))
            stored.pages[self._bundle.digest] = notes
            yield stored.pages

    def _load_notes(self) -> BundleNotes:
        return self._resolve_notes(notes_file.load_notes_file(self.path))

    def _resolve_notes(self, stored: NotesFile) -> BundleNotes:
        """Return this bundle's notes in `stored`, or else those that it inherits.

        The fallback is the notes that a deleted bundle left at the same path. Those never override
        a published concept name, unless that bundle was this one's parent.
        """
        directory = self._bundle.path
        notes = stored.pages.get(self._bundle.digest)
        if notes is None and (ancestors := notes_file.list_uncopied_ancestors(directory)):
            notes = notes_file.find_notes_to_inherit(ancestors[0])
        if notes is not None:
            return self._migrate_notes(notes) if notes.copied_from else notes
        if not stored.pages:
            return BundleNotes(space=self._matcher.space)
        notes = self._migrate_notes(next(reversed(stored.pages.values())))
        if notes_file.find_parent_directory(directory) != directory:
            for key, edit in self._bundle.manifest.recipe.edits.concepts.items():
                if edit.name and key in notes.concepts:
                    notes.concepts[key] = notes.concepts[key].model_copy(update={"name": ""})
        return notes

    def _migrate_notes(self, previous: BundleNotes) -> BundleNotes:
        """Rekey `previous`. Notes of format 1 first get their members from the parent bundle."""
        notes = *previous.concepts.values(), *previous.groups.values()
        directory = notes_file.find_parent_directory(self._bundle.path)
        if directory and not all(note.default_name for note in notes):
            with suppress(BundleError):
                if (parent := open_bundle(directory)).digest == previous.copied_from:
                    matcher = NoteMatcher(parent, ConceptQueries(parent).groups)
                    previous = matcher.identify_notes(previous)
        return self._matcher.migrate_notes(previous)
