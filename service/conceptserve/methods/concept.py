"""A concept's identity and metadata."""

import hashlib
from enum import Enum, auto
from typing import Literal, NamedTuple

from pydantic import Field

from conceptserve.core.records import Record
from conceptserve.models.class_names import ClassNames

DISCOVERED_CATEGORY = "discovered"
"""The category of the concepts that a bake discovers without labels."""
MAX_NAME_LENGTH = 100


class ConceptKey(NamedTuple):
    """A name within a category: orange the fruit is not orange the colour."""

    category: str
    name: str

    def __str__(self) -> str:
        return f"{self.category}/{self.name}"

    @property
    def id(self) -> str:
        return compute_concept_id(str(self).encode())


def compute_concept_id(content: bytes) -> str:
    """Return a concept id that depends only on `content`."""
    return hashlib.sha256(content).hexdigest()[:12]


class ConceptKind(Enum):
    """Where a concept's training labels came from."""

    ANNOTATED = auto()
    """A data set, a built-in generator or taught examples."""
    WORD = auto()
    """The labeller, which marked the images that match a phrase."""
    DISCOVERED = auto()
    """Discovery in the images of one class, whoever named the concept afterwards."""


class Concept(Record):
    """A concept's metadata: everything except its arrays."""

    id: str = Field(pattern=r"^[0-9a-f]{12}$")
    name: str
    category: str
    phrase: str | None = None
    """How a sentence refers to it, such as "a beak". Default: its name."""
    description: str | None = None
    """How a discovered concept's patches look, such as "a dark, finely textured area". A sentence
    uses it if the concept is unnamed, and for `rejected_classes`."""
    word_category: str | None = None
    """The vocabulary's category of the head word in the name that the labeller gave a discovered
    concept: "scene" for "forest", and "mark" for "label on a tin can"."""
    rejected_classes: tuple[int, ...] = ()
    """The classes in whose images the labeller's name failed validation."""
    restated_classes: tuple[int, ...] = ()
    """The classes of which the name is a synonym or a hypernym, as "dog" is of "beagle"."""
    whole_of: tuple[int, ...] = ()
    """The numbers of the groups of objects that it belongs to, such as that of all birds."""
    detail_of: tuple[int, ...] = ()
    """The numbers of the groups of whose objects it is a part or a surface."""
    model_labelled: bool = False
    """Whether the labeller, and no person, marked its examples or chose its name."""
    unnamed: bool = False
    """Whether it was discovered and no name fits, so that `name` is only a number."""
    samples: int = 0
    extent: Literal["region", "image"] = "region"
    """Whether its examples are regions or whole images."""
    heat: Literal["detector", "local", "projection", "coefficient"] = "detector"
    """What its heat map shows: its detector's map, that map above its mean in the image, each
    cell's projection on its CAV, or the coefficient that its contribution is made of."""
    auc: float | None = None
    """The ROC AUC of its detector on held-out images."""
    average_precision: float | None = None
    detectable: bool = False
    taught: bool = False
    """Whether a user taught it. It is then reported even beside a near duplicate."""
    tested: bool = True
    """False if it was taught without class images, and so has no TCAV results."""
    found_in: int | None = None
    """The index of the class in whose images it was discovered."""
    inherited: bool = False
    """Whether it has the id of a discovered concept that it matched in an earlier bundle."""
    suggested_name: str | None = None
    """An unvalidated name, which only bundles of format 1 hold."""
    merged_into: str | None = None
    """The id of the concept that it is reported as."""
    hidden: bool = False

    @property
    def key(self) -> ConceptKey:
        return ConceptKey(self.category, self.name)

    @property
    def kind(self) -> ConceptKind:
        if self.found_in is not None:
            return ConceptKind.DISCOVERED
        return ConceptKind.WORD if self.model_labelled else ConceptKind.ANNOTATED

    @property
    def is_discovered(self) -> bool:
        return self.kind is ConceptKind.DISCOVERED

    @property
    def is_visible(self) -> bool:
        """Whether results list it under its own id."""
        return self.merged_into is None and not self.hidden

    def restates_class(self, index: int, classes: ClassNames) -> bool:
        """Return whether the name is that of class `index`, a synonym or a hypernym."""
        return index in self.restated_classes or classes.has_name(index, self.name)

    def replace(self, **changes: object) -> "Concept":
        return self.model_copy(update=changes)
