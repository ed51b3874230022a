"""A cue: something in an image that may be a shortcut, and the edit that adds or removes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import batched
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.threads import map_ordered
from conceptserve.methods.concept import Concept
from conceptserve.methods.grids import normalize_rows

CueKind = Literal["background", "mark", "tint"]
Grounds = Literal["overlay", "word", "spread", "widespread", "none"]
"""The evidence that a cue is not the object. No intervention can tell, since inserting a gull also
makes a waterbird.

overlay      many training images have the same pixels
word         the labeller names it as scenery or as a mark
spread       the audit's other classes have it, although in training they did not
widespread   a large part of their images have it
"""

_MIN_CLASS_DIVERSITY = 0.7


class EditedPair(NamedTuple):
    """Two versions of one audited image that are edited alike, and differ only in the cue."""

    with_cue: Pixels
    control: Pixels
    mask: Array | None = None
    """(height, width): the region to outline in evidence."""


@dataclass(frozen=True, eq=False)
class Cue(ABC):
    """Something that may make the model predict the class `label`."""

    kind: ClassVar[CueKind]

    sample: AuditSample
    label: int
    concepts: Sequence[Concept]
    """The concepts that stand for it, the most important first."""
    score_images: Callable[[AuditSample], Array]
    """Returns the (images,) certainty that each has the cue. It is positive for those that do."""
    _: KW_ONLY
    grounds: Grounds
    opposite_concepts: Sequence[Concept] = ()
    """The concepts that stand for its absence, as a forest does for the sea."""
    position: str | None = None
    """Where it always is, such as "at the bottom right"."""

    @cached_property
    def scores(self) -> Array:
        return self.score_images(self.sample)

    @cached_property
    def is_present(self) -> Array:
        return self.scores > 0

    def apply_to(self, sample: AuditSample) -> Self:
        """Return the same cue, with the same donors, for other images of the same bundle."""
        return replace(self, sample=sample)

    @abstractmethod
    def intervene(self, image: int) -> EditedPair:
        """Edit the audited image with the index `image`. It is deterministic and thread-safe."""

    def measure_margins(self, images: Array) -> Array:
        """Return the (images, 2) margins of `label`, with the cue and in the control."""
        batcher = self.sample.explainer.batcher

        def measure_batch(batch: Sequence[int]) -> Array:
            pairs = map(self.intervene, batch)
            windows = [window for pair in pairs for window in (pair.with_cue, pair.control)]
            return compute_margins(self.sample.run_model(np.stack(windows)), self.label)

        batches = batched(images.tolist(), max(batcher.size // 2, 1))
        margins = map_ordered(measure_batch, batches, batcher.concurrency)
        return np.concatenate([np.zeros(0), *margins]).reshape(-1, 2)


def compute_margins(logits: Array, label: int) -> Array:
    """Return the lead of `label` over the top other class in `logits`, (..., classes)."""
    return np.asarray(logits[..., label] - np.delete(logits, label, axis=-1).max(axis=-1))


def correlate_with_column(values: Array, column: int) -> Array:
    """Return the correlation of each column of `values`, (images, concepts), with `column`."""
    centered = normalize_rows((values - values.mean(axis=0)).T)
    return np.asarray(centered @ centered[column])


def is_scattered(labels: Array, is_carrier: Array) -> bool:
    """Return whether the carriers have nearly as many distinct `labels` as random images would.

    A part of an object is seen only in the few classes that resemble its own.
    """
    fractions = np.unique(labels, return_counts=True)[1] / len(labels)
    expected = (1 - (1 - fractions) ** is_carrier.sum()).sum()
    return bool(len(np.unique(labels[is_carrier])) >= _MIN_CLASS_DIVERSITY * expected)


def find_restatements(sample: AuditSample, label: int) -> Array:
    """Return the (concepts,) mask of those whose name means the class `label` itself."""
    index = label if sample.binary_label is None else sample.binary_label
    classes, concepts = sample.explainer.spec.classes, sample.explainer.bundle.manifest.concepts
    return np.array([concept.restates_class(index, classes) for concept in concepts])
