"""The schema of manifest.json.

The fields of these records, and of those that they contain, are the stored keys. To rename a field,
give it the stored key as an alias. To add, remove or redefine a key, raise FORMAT and add a step to
`migrations`.
"""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.repairs import RepairRecord
from conceptserve.bundle.table import ConceptTable
from conceptserve.core.errors import BundleError
from conceptserve.core.records import Record, validate
from conceptserve.engines.agreement import Agreement
from conceptserve.methods.concept import Concept
from conceptserve.models.spec import ModelSpec

FORMAT = 3

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# A closed list: a bundle cannot name a path.
FileName = Literal[
    "arrays.safetensors", "familiar.safetensors", "ordinary.safetensors", "weights.safetensors"
]


class DroppedConcept(Record):
    name: str
    category: str
    reason: str

    @classmethod
    def from_concept(cls, concept: Concept, reason: str) -> "DroppedConcept":
        return cls(name=concept.name, category=concept.category, reason=reason)


class LabellerInfo(Record):
    """The image-text model that labelled the examples of the model-labelled concepts."""

    name: str
    digest: Digest


class Traffic(Record):
    """Concept statistics of a sample of images. The manifest's is the reference for drift."""

    photos: int = Field(ge=1)
    seen: dict[str, Annotated[int, Field(ge=0)]]
    """The number of images in which each concept was seen, by id."""
    unexplained: float | None = Field(ge=0, le=1)
    """The mean unexplained fraction of the top logit. None after concepts are taught or hidden."""

    def get_seen_fraction(self, concept_id: str) -> float:
        """Return the fraction of images with `concept_id`. It is positive, for use as a divisor."""
        return max(self.seen.get(concept_id, 0), 0.5) / self.photos


class Accuracy(Record):
    """The model's accuracy on a bake's class images: top-1, or exact match for multi-label."""

    photos: int = Field(ge=1)
    correct: int = Field(ge=0)
    balanced: float = Field(ge=0, le=1)
    """The mean of the per-class accuracies or, for multi-label, their balanced accuracies."""

    def format_summary(self) -> str:
        accuracy = self.correct / self.photos
        text = f"{accuracy:.1%} ({self.correct} of {self.photos} photos)"
        if abs(accuracy - self.balanced) > 0.01:
            text += f", or {self.balanced:.1%} as a mean over the classes"
        return text


class Manifest(Record):
    """Everything in a bundle except its arrays, weights and images."""

    model_config = ConfigDict(validate_by_name=True)

    format: int = FORMAT
    made_by: str
    model: ModelSpec
    concepts: tuple[Concept, ...] = Field(min_length=1)
    set_aside: tuple[Concept, ...] = ()
    """Merged and hidden concepts. Their columns in the arrays follow those of `concepts`."""
    candidates: int | None = Field(None, ge=1)
    """The number of concepts whose maps are computed for an image. None means all."""
    dropped: tuple[DroppedConcept, ...] = ()
    labeller: LabellerInfo | None = None
    photos: dict[str, int] = {}
    """The number of images used for each purpose."""
    accuracy: Accuracy | None = None
    agreements: tuple[Agreement, ...] = ()
    traffic: Traffic
    repairs: tuple[RepairRecord, ...] = ()
    """The changes that `repair` made to the model, oldest first."""
    stored_recipe: dict[str, Any] = Field(validation_alias="recipe", serialization_alias="recipe")
    files: dict[FileName, Digest] = {}

    @property
    def recipe(self) -> Recipe:
        """The recipe that made the bundle, without the absolute paths that `Bundle.recipe` has.

        It is validated lazily, so that a later release's settings never stop a server.
        """
        try:
            return validate(Recipe, self.stored_recipe, BundleError)
        except BundleError as error:
            raise BundleError(
                f"The bundle's recipe is from {self.made_by}, and this release cannot read it "
                f"({error}). It can be served, but for anything else upgrade conceptserve."
            ) from None

    @property
    def backbone_digest(self) -> str:
        """The weights' digest before any repair. Models that share it have the same activations."""
        if self.repairs:
            return self.repairs[0].previous_weights_digest
        return self.model.weights_digest

    def with_table(self, table: ConceptTable) -> "Manifest":
        """Return a copy with the concepts of `table`, in which the visible ones come first."""
        set_aside = table.concepts[len(table.visible_concepts) :]
        return self.model_copy(update={"concepts": table.visible_concepts, "set_aside": set_aside})

    @property
    def monitored_concepts(self) -> list[Concept]:
        """The concepts that have a reference for drift. Those taught after the bake have none."""
        return [concept for concept in self.concepts if concept.id in self.traffic.seen]


def compute_manifest_digest(manifest: dict[str, Any]) -> str:
    """Return a bundle's digest. It hashes the stored JSON, so later defaults cannot change it."""
    content = {key: value for key, value in manifest.items() if key != "digest"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
