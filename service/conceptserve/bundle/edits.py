"""Users' edits: taught, renamed, merged and hidden concepts. Later bakes replay them."""

from collections.abc import Mapping, Sequence

from conceptserve.core.records import Record
from conceptserve.methods.concept import Concept, ConceptKey, ConceptKind


class ConceptEdit(Record):
    was: str
    """The concept's name before the edit, for messages."""
    name: str = ""
    hidden: bool = False
    merged_into: str = ""
    """The id of the concept that it is reported as."""

    def describe(self) -> str:
        changes = [f"renamed to {self.name!r}"] * bool(self.name)
        changes += ["hidden"] * self.hidden + ["merged"] * bool(self.merged_into)
        return f"{self.was!r} ({', '.join(changes)})"


class TaughtConcept(Record):
    """A concept that `teach` added. See `taught_examples` for its stored examples."""

    name: str
    category: str
    model_labelled: bool = False

    @property
    def key(self) -> ConceptKey:
        return ConceptKey(self.category, self.name)


class Edits(Record):
    taught: tuple[TaughtConcept, ...] = ()
    concepts: dict[str, ConceptEdit] = {}
    """By the concept's id."""


def apply_edits(concepts: Sequence[Concept], edits: Mapping[str, ConceptEdit]) -> list[Concept]:
    """Apply `edits`, keyed by concept id, to `concepts`. Edits of unknown ids are ignored."""
    edited = {concept.id: concept for concept in concepts}
    for concept_id, edit in edits.items():
        if (concept := edited.get(concept_id)) is None:
            continue
        if edit.name and edit.name != concept.name:
            concept = concept.replace(
                name=edit.name,
                phrase=None,
                unnamed=False,
                suggested_name=None,
                word_category=None,
                rejected_classes=(),
                restated_classes=(),
                # A word's examples were still labelled by the labeller.
                model_labelled=concept.kind is ConceptKind.WORD,
            )
        target = edit.merged_into if edit.merged_into in edited else None
        edited[concept_id] = concept.replace(hidden=edit.hidden and not target, merged_into=target)
    return [c.replace(merged_into=_find_merge_target(c, edited)) for c in edited.values()]


def _find_merge_target(concept: Concept, concepts: Mapping[str, Concept]) -> str | None:
    """Return the id at the end of a chain of merges, or None for a cycle (a recipe allows one)."""
    target = concept
    for _ in concepts:
        if target.merged_into is None:
            return None if target is concept else target.id
        target = concepts[target.merged_into]
    return None
