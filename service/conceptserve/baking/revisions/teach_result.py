"""Judging a taught concept by whether its held-out examples are reported."""

from dataclasses import dataclass

import numpy as np

from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import DataError
from conceptserve.explain.summary import SEEN_THRESHOLD
from conceptserve.methods.concept import Concept

_MIN_RECALL, _RELIABLE_RECALL = 0.6, 0.8
"""Below these fractions of held-out examples, teaching fails, and `TeachResult.summary` warns."""
_RARE_FRACTION = 0.02


@dataclass(frozen=True)
class TeachResult:
    """The outcome of `teach`."""

    bundle: Bundle
    concept: Concept
    nearest: Concept
    """The concept with the most similar CAV. `likeness` is their cosine similarity."""
    likeness: float
    reported_count: int
    """How many of the `concept.samples` examples are reported when they are held out."""
    class_image_counts: tuple[int, int] | None = None
    """The number of gallery images in which it is seen, and of all, if there is a gallery."""

    @property
    def summary(self) -> str:
        """Sentences that say how well the concept is detected."""
        concept = self.concept
        ratio = f"{self.reported_count} of {concept.samples}"
        text = f"{concept.name!r} is reported in {ratio} held-out examples"
        if self.class_image_counts:
            text += ", and in {} of {} class images".format(*self.class_image_counts)
            if self.class_image_counts[0] < _RARE_FRACTION * self.class_image_counts[1]:
                text += ". If more of those show it, teach it from patches of them"
        if self.reported_count < _RELIABLE_RECALL * concept.samples:
            text += ". It will often be missed: teach it from more examples"
        return f"{text}."


def check_detector(concept: Concept, reported_count: int, has_gallery: bool) -> None:
    """Raise DataError unless `concept` is detectable, and enough held-out examples are reported."""
    advice = "Give more examples, or more similar ones."
    if not concept.detectable:
        raise DataError(
            f"The layer cannot tell {concept.name!r} from other images: its held-out examples do "
            f"not score clearly higher than they do. {advice}"
        )
    if reported_count < _MIN_RECALL * concept.samples:
        if not has_gallery:
            advice += " If the class images show it too, teach a bundle that has their gallery."
        raise DataError(
            f"{concept.name!r} was not taught: it would be reported in only {reported_count} of "
            f"{concept.samples} held-out examples. {advice}"
        )


def count_class_images(bundle: Bundle) -> tuple[int, int] | None:
    """Return `TeachResult.class_image_counts` for the last concept of `bundle`."""
    if (gallery := Gallery.from_bundle(bundle)) is None:
        return None
    column = len(bundle.manifest.concepts) - 1
    confidence = gallery.read_confidence(np.s_[:, column:])[gallery.distinct_images]
    return int((confidence >= SEEN_THRESHOLD).sum()), len(confidence)
