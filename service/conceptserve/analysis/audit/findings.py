"""The result types of an audit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import ConfigDict, Field, InstanceOf

from conceptserve.core.records import Record
from conceptserve.methods.concept import Concept
from conceptserve.sources.labeller.vocabulary import is_mark

FindingKind = Literal["shortcut", "suspect", "slice", "confusion", "label"]
LabelError = Literal["false_positive", "false_negative"]
Mechanism = Literal["drags", "leans"]
RemovalMethod = Literal["cover", "neutralise", "replace"]


@dataclass(frozen=True)
class ConceptMention:
    """A reference to a concept in a sentence: by name, as a phrase, or as the cause of an error.

    A tint is a cause that normalizing the image's colors removes.
    """

    concept: Concept
    style: Literal["name", "phrase", "cause", "tint"] = "name"

    def format_text(self, concepts_by_id: Mapping[str, Concept]) -> str:
        concept = concepts_by_id.get(self.concept.id, self.concept)
        text = concept.name if self.style == "name" else concept.phrase or concept.name
        if self.style in ("name", "phrase"):
            return text
        if concept.unnamed:
            return f"{'a colour cast' if self.style == 'tint' else 'an unnamed pattern'} ({text})"
        # A mark that is not in the vocabulary is named after the object that it most resembles.
        if concept.model_labelled and not is_mark(concept):
            return "a colour cast" if self.style == "tint" else f"something that looks like {text}"
        return text


Sentence = tuple[str | InstanceOf[ConceptMention], ...]
"""Text that can be formatted again after a concept is renamed."""


def format_sentence(sentence: Sentence, concepts_by_id: Mapping[str, Concept] | None = None) -> str:
    """Join the parts of `sentence`. Concepts in `concepts_by_id` take their names from it."""
    concepts = concepts_by_id or {}
    return "".join(p if isinstance(p, str) else p.format_text(concepts) for p in sentence)


class Evidence(Record):
    """One image that illustrates a finding."""

    file: str
    caption: str
    sentence: Sentence = Field((), exclude=True, repr=False)
    """The caption, if it mentions a concept."""
    jpeg: bytes = Field(exclude=True, repr=False)

    def rename_concepts(self, concepts_by_id: Mapping[str, Concept]) -> Self:
        caption = format_sentence(self.sentence, concepts_by_id) or self.caption
        return self.model_copy(update={"caption": caption})


class FindingConcept(Record):
    """A concept that a finding involves."""

    id: str | None
    """None for a mark that the bundle has no concept for."""
    name: str
    present: bool = True
    """False if the finding's images are those without it."""
    effect: float | None = None
    """In a confusion, its mean contribution to the predicted class's margin over the true class."""
    interval: tuple[float, float] | None = None


class GroupAccuracy(Record):
    """The accuracy on a group of images."""

    images: int
    accuracy: float
    interval: tuple[float, float]


class AuditFinding(Record):
    """A confirmed or suspected shortcut, a slice, a confusion or a likely wrong label."""

    model_config = ConfigDict(populate_by_name=True)

    kind: FindingKind
    label: str = Field(serialization_alias="class")
    summary: str
    effect: float
    interval: tuple[float, float]
    """The 95% interval, simultaneous over all tests of this kind."""
    measure: str
    """The quantity that `effect` measures."""
    other: str | None = None
    """The class that is predicted instead. A multi-label model has `error` in its place."""
    file: str | None = None
    concept: str | None = None
    concept_id: str | None = None
    joined_by: tuple[str, ...] = ()
    """The ids of further concepts that are parts of the same mark."""
    mechanism: Mechanism | None = None
    removal: RemovalMethod | None = None
    concepts: tuple[FindingConcept, ...] = ()
    """Every concept in the finding, the most important first."""
    files: tuple[str, ...] = ()
    """Every image in the finding, the most certain first."""
    inside: GroupAccuracy | None = None
    outside: GroupAccuracy | None = None
    """For a shortcut or a slice, the accuracy on the affected images and on comparable others."""
    shift: float | None = None
    """For a shortcut, the mean change of its class's logit margin against the control."""
    training_share: float | None = None
    """The fraction of the gallery's images of the class that belong to a slice."""
    images_needed: int | None = None
    """For a suspect, an estimate of the number of audited images that would decide it."""
    advice: str | None = None
    """What to do about the finding, as a sentence."""
    evidence: tuple[Evidence, ...] = ()
    sentence: Sentence = Field((), exclude=True, repr=False)
    """The summary, if it mentions a concept."""
    advice_sentence: Sentence = Field((), exclude=True, repr=False)
    """The advice, if it mentions a concept."""
    error: LabelError | None = None
    """For a multi-label model, whether `label` is predicted wrongly or is missed."""

    def rename_concepts(self, concepts_by_id: Mapping[str, Concept]) -> Self:
        """Return a copy in which each concept has its name from `concepts_by_id`."""
        names = {id_: concept.name for id_, concept in concepts_by_id.items()}
        changes = {
            "summary": format_sentence(self.sentence, concepts_by_id) or self.summary,
            "advice": format_sentence(self.advice_sentence, concepts_by_id) or self.advice,
            "concept": names[self.concept_id] if self.concept_id else self.concept,
            "concepts": tuple(
                c.model_copy(update={"name": names[c.id]}) if c.id else c for c in self.concepts
            ),
            "evidence": tuple(item.rename_concepts(concepts_by_id) for item in self.evidence),
        }
        return self.model_copy(update=changes)
