"""Which concepts may describe a slice, and the words for its conditions.

Detectors read the activations of the audited model, so an image that is taken for a lime tends to
be seen with the concepts of limes. Such a concept restates the error and describes no image.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit.findings import ConceptMention, Sentence
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.explain.summary import SEEN_THRESHOLD
from conceptserve.methods.concept import Concept
from conceptserve.methods.slices import MIN_SLICE_SIZE, Condition
from conceptserve.sources.labeller.vocabulary import MARK_CATEGORY, create_custom_word

_SCENE_CATEGORY = "scene"
_CONTEXT_CATEGORIES = {_SCENE_CATEGORY, MARK_CATEGORY}
_MAX_CENTERED_FRACTION = 0.25
# A concept is typical of a class if it is this many times as frequent there as in another.
_MIN_FREQUENCY_RATIO = 2
_MIN_FREQUENCY = 0.1
_MIN_COOCCURRENCE = 0.8


class ClassExamples(NamedTuple):
    label: int
    is_seen: Array
    """(images, concepts): the detections in typical images of the class. There may be none."""


@dataclass(frozen=True)
class SliceConcepts:
    """What a bundle records about its concepts. Concept axes follow `manifest.concepts`."""

    bundle: Bundle
    gallery: Gallery | None

    @cached_property
    def is_context(self) -> Array:
        """(concepts,): whether each names a scene or a mark, and the model classifies neither."""
        categories = _CONTEXT_CATEGORIES - self._class_categories
        return np.array(
            [
                bool(
                    categories & {c.category, c.word_category, create_custom_word(c.name).category}
                )
                for c in self.bundle.manifest.concepts
            ]
        )

    def read_training_detections(self, label: int) -> Array:
        """Return the (images, concepts) detections in the gallery's images of the class `label`."""
        rows = np.flatnonzero(self._gallery_labels == label)
        if self.gallery is None or not len(rows):
            return np.zeros((0, len(self.is_context)), bool)
        return self.gallery.read_confidence(slice(rows[0], rows[-1] + 1)) >= SEEN_THRESHOLD

    def find_restating(
        self, is_seen: Array, is_correct: Array, actual: ClassExamples, other: ClassExamples
    ) -> Array:
        """Return a (concepts,) mask of those that restate a confusion of `actual` with `other`.

        `is_seen` has the (images, concepts) detections in the audited images of `actual`. A concept
        that is typical of `other` is accepted if it is seen beside the concepts of `actual`, as a
        leash is on a cat, and not in their place.
        """
        has_actual = is_seen[:, self._find_typical(actual, other)].any(axis=1)
        fractions = is_seen[has_actual].sum(axis=0) / is_seen.sum(axis=0).clip(min=1)
        is_replacing = self._find_typical(other, actual) & (fractions < _MIN_COOCCURRENCE)
        # An object that fills the image is peripheral too, but is seen only with its prediction.
        is_background = self._is_peripheral & (is_seen[is_correct].sum(axis=0) >= MIN_SLICE_SIZE)
        is_background &= _SCENE_CATEGORY not in self._class_categories
        is_discovered = [c.found_in == other.label for c in self.bundle.manifest.concepts]
        is_restating = (is_replacing | is_discovered) & ~self.is_context & ~is_background
        return np.asarray(is_restating | self._find_named(actual) | self._find_named(other))

    def _find_named(self, examples: ClassExamples) -> list[bool]:
        """Mask the concepts that have the name of a class, a synonym or a hypernym."""
        spec, label = self.bundle.manifest.model, examples.label
        is_class = label < len(spec.labels)  # A label's absence has the next index.
        concepts = self.bundle.manifest.concepts
        return [is_class and concept.restates_class(label, spec.classes) for concept in concepts]

    def _find_typical(self, examples: ClassExamples, other: ClassExamples) -> Array:
        """Mask the concepts, except contexts, that distinguish a class from the class `other`."""
        first, second = (x.is_seen.sum(axis=0) / max(len(x.is_seen), 1) for x in (examples, other))
        minimum = np.maximum(_MIN_FREQUENCY, _MIN_FREQUENCY_RATIO * second)
        return np.asarray((first >= minimum) & ~self.is_context)

    @cached_property
    def _gallery_labels(self) -> Array:
        return np.array(
            [image.label for image in self.gallery.index.photos] if self.gallery else []
        )

    @cached_property
    def _class_categories(self) -> set[str]:
        """The vocabulary's categories that hold a third of the class names or more."""
        labels = self.bundle.manifest.model.labels
        counts = Counter(create_custom_word(label).category for label in labels)
        return {category for category, count in counts.items() if 3 * count >= len(labels)}

    @cached_property
    def _is_peripheral(self) -> Array:
        """Mask the discovered concepts whose typical patches seldom cover the image's center."""
        concepts = self.bundle.manifest.concepts
        is_peripheral = np.zeros(len(concepts), bool)
        for index, concept in enumerate(concepts):
            patches = self.gallery.index.patches.get(concept.id) if self.gallery else None
            if concept.is_discovered and patches:
                boxes = np.array([patch.box for patch in patches])
                is_centered = ((boxes[:, :2] <= 0.5) & (boxes[:, 2:] >= 0.5)).all(axis=1)
                is_peripheral[index] = is_centered.mean() < _MAX_CENTERED_FRACTION
        return is_peripheral


def describe_conditions(conditions: Sequence[Condition], concepts: Sequence[Concept]) -> Sentence:
    """Word `conditions`, which index `concepts`, as in "with the sea and without a forest"."""
    parts: Sentence = ()
    for index, (concept, present) in enumerate(conditions):
        preposition = "with " if present else "without "
        if index:
            is_repeated = present == conditions[index - 1].present
            preposition = (" and " if present else " or ") if is_repeated else f" and {preposition}"
        mention = ConceptMention(
            concepts[concept], "cause" if concepts[concept].unnamed else "phrase"
        )
        parts += preposition, mention
    return parts
