"""The record that a manifest keeps of each repair of its model."""

import shlex

from pydantic import Field

from conceptserve.core.records import Record

DEFAULT_MAX_ACCURACY_DROP = 0.1
"""How far a repair may lower overall accuracy, which a shortcut inflates."""


class RepairedConcept(Record):
    """A concept that the repaired logits ignore, with its name at the time of the repair."""

    id: str | None
    """None for a mark that the bundle has no concept for."""
    name: str


class RepairRecord(Record):
    """One change of the model's last linear layer."""

    concepts: tuple[RepairedConcept, ...] = Field(min_length=1)
    is_automatic: bool
    """Whether an audit selected `concepts`, and not the user."""
    parameters: tuple[str, ...]
    """The state dict keys of the tensors that changed."""
    previous_bundle: str
    previous_weights_digest: str
    image_count: int
    """The number of images that the layer was fitted on."""
    accuracy: tuple[float, float]
    worst_group_accuracy: tuple[float, float]
    """Each is before and after the repair, on images that the fit did not use."""

    @property
    def concept_names(self) -> list[str]:
        return list(dict.fromkeys(concept.name for concept in self.concepts))

    def format_summary(self) -> str:
        before, after = self.worst_group_accuracy
        return (
            f"The last layer was refitted on {self.image_count} photos to ignore "
            f"{', '.join(self.concept_names)}. The worst group's accuracy went from {before:.0%} "
            f"to {after:.0%}."
        )

    def format_command(self) -> str:
        """Return the command that repeats this repair, with placeholders for the paths."""
        names = [] if self.is_automatic else self.concept_names
        options = [part for name in names for part in ("--ignore", name)]
        return shlex.join(["conceptserve", "repair", "BUNDLE", "IMAGES", *options, "--out", "NEW"])
