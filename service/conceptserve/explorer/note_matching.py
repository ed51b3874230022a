"""Matching a parent bundle's notes to the concepts and clusters of a derived bundle."""

from collections import Counter

import numpy as np

from conceptserve.bundle.notes_file import (
    MAX_NOTE_LENGTH,
    BundleNotes,
    NoteKind,
    StoredNote,
    UnmatchedNote,
)
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.methods.grids import normalize_rows

_MIN_MATCH_COSINE = 0.99
_MIN_JACCARD_INDEX = 0.3
_MAX_NAMED_MEMBERS = 3


class NoteMatcher:
    """Identifies the concepts of `bundle` and its clusters, `groups` of shape (concepts,)."""

    def __init__(self, bundle: Bundle, groups: Array) -> None:
        manifest, vectors = bundle.manifest, bundle.arrays.cavs.vectors
        self.space = f"{manifest.backbone_digest} {manifest.model.split.layer.name}"
        self._concepts = {concept.id: concept for concept in bundle.table.concepts}
        self._group_keys = dict(zip(bundle.concept_indices, map(str, groups), strict=True))
        self.empty_notes: dict[NoteKind, dict[str, StoredNote]] = {"concepts": {}, "groups": {}}
        """A note with only the identifying fields, for each visible concept and each cluster."""
        for concept, vector in zip(manifest.concepts, vectors, strict=True):
            direction = _round_direction(vector) if concept.is_discovered else ()
            note = StoredNote.model_construct(direction=direction, default_name=concept.name)
            self.empty_notes["concepts"][concept.id] = note
        for group in np.unique(groups):
            members = [manifest.concepts[i] for i in np.flatnonzero(groups == group)]
            names = ", ".join(concept.name for concept in members[:_MAX_NAMED_MEMBERS])
            self.empty_notes["groups"][str(group)] = StoredNote.model_construct(
                direction=_round_direction(normalize_rows(vectors[groups == group].mean(axis=0))),
                members=tuple(concept.id for concept in members),
                default_name=f"the cluster of {names}",
            )

    def identify_note(self, kind: NoteKind, key: str, note: StoredNote) -> StoredNote:
        """Return `note` with the identifying fields of the concept or cluster `key`."""
        empty = self.empty_notes[kind].get(key, note)
        fields = "direction", "members", "default_name"
        return note.model_copy(update={name: getattr(empty, name) for name in fields})

    def identify_notes(self, notes: BundleNotes) -> BundleNotes:
        """Apply `identify_note` to each of `notes`, whose keys refer to this bundle."""
        changes: dict[str, object] = {
            kind: {key: self.identify_note(kind, key, n) for key, n in getattr(notes, kind).items()}
            for kind in self.empty_notes
        }
        return notes.model_copy(update=changes)

    def migrate_notes(self, previous: BundleNotes) -> BundleNotes:
        """Rekey `previous` for this bundle. Notes that match nothing are listed in `unmatched`."""
        unmatched: list[UnmatchedNote] = []
        concepts = self._migrate_concept_notes(previous, unmatched)
        matches, groups = self._match_groups(previous), {}
        for key, note in previous.groups.items():
            if key in matches:
                groups[matches[key]] = note
            elif note.name or note.text:
                unmatched.append(
                    _create_unmatched_note(note, "no cluster has most of its concepts")
                )
        notes = BundleNotes(
            space=self.space,
            concepts=concepts,
            groups=groups,
            unmatched=tuple(unmatched),
            derived=previous.derived,
        )
        return self.identify_notes(notes)

    def _migrate_concept_notes(
        self, previous: BundleNotes, unmatched: list[UnmatchedNote]
    ) -> dict[str, StoredNote]:
        matches = {key: key for key in previous.concepts if key in self._concepts}
        matches |= self._match_directions("concepts", previous, matches)
        notes, set_aside = {}, []
        for key, note in previous.concepts.items():
            if (concept := self._concepts.get(matches.get(key, ""))) is None:
                if note.name or note.text or note.hidden or note.merged_into:
                    unmatched.append(
                        _create_unmatched_note(note, "the new bundle has no such concept")
                    )
            elif not concept.is_visible:
                set_aside.append((concept, note))
            else:
                target_id = self._find_visible_id(matches.get(note.merged_into, ""))
                if note.merged_into and not target_id:
                    merge = note.model_copy(update={"text": ""})
                    unmatched.append(
                        _create_unmatched_note(merge, "what it was merged into is gone")
                    )
                target_id = "" if target_id == concept.id else target_id
                notes[concept.id] = note.model_copy(update={"merged_into": target_id})
        for concept, note in set_aside:
            if not note.text:
                continue
            if not (target_id := self._find_visible_id(concept.id)):
                unmatched.append(_create_unmatched_note(note, "the concept is hidden"))
                continue
            target = notes.get(target_id, StoredNote())
            text = f"{target.text}\n{note.name or concept.name}: {note.text}".lstrip("\n")
            if len(text) > MAX_NOTE_LENGTH:
                unmatched.append(_create_unmatched_note(note, "the merged concept's note is full"))
            else:
                notes[target_id] = target.model_copy(update={"text": text})
        return notes

    def _find_visible_id(self, concept_id: str) -> str:
        """Return the id under which `concept_id` is reported, or "" if it is hidden or unknown."""
        concept = self._concepts.get(concept_id)
        visible_id = (concept.merged_into or concept.id) if concept else ""
        return visible_id if visible_id in self._group_keys else ""

    def _match_groups(self, previous: BundleNotes) -> dict[str, str]:
        """Match clusters one to one by their members that are still visible, or by direction."""
        candidates = []
        for key, note in previous.groups.items():
            counts = Counter(self._group_keys[i] for i in note.members if i in self._group_keys)
            for new_key, shared_count in counts.most_common(1):
                new_count = len(self.empty_notes["groups"][new_key].members)
                jaccard_index = shared_count / (counts.total() + new_count - shared_count)
                if 2 * shared_count >= counts.total() and jaccard_index >= _MIN_JACCARD_INDEX:
                    candidates.append((jaccard_index, key, new_key))
        best_keys = {new_key: key for _, key, new_key in sorted(candidates)}
        matches = {key: new_key for new_key, key in best_keys.items()}
        return matches | self._match_directions("groups", previous, matches)

    def _match_directions(
        self, kind: NoteKind, previous: BundleNotes, matches: dict[str, str]
    ) -> dict[str, str]:
        """Return the mutual nearest neighbors among the keys that `matches` does not have."""
        notes: dict[str, StoredNote] = getattr(previous, kind)
        old = {k: n.direction for k, n in notes.items() if n.direction and k not in matches}
        new = {k: n.direction for k, n in self.empty_notes[kind].items() if n.direction}
        for key in matches.values():
            new.pop(key, None)
        if not old or not new or previous.space != self.space:
            return {}
        cosines = np.array(list(old.values())) @ np.array(list(new.values())).T
        return {
            key: list(new)[column]
            for row, (key, column) in enumerate(zip(old, cosines.argmax(axis=1), strict=True))
            if cosines[row, column] >= _MIN_MATCH_COSINE and cosines[:, column].argmax() == row
        }


def _round_direction(vector: Array) -> tuple[float, ...]:
    return tuple(vector.astype(float).round(4).tolist())


def _create_unmatched_note(note: StoredNote, cause: str) -> UnmatchedNote:
    name = note.name or note.default_name or "a concept or cluster"
    return UnmatchedNote(name=name[:100], text=note.text, cause=cause)
