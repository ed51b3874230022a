"""Converting detected concepts to reasons, which may restate the class or need a description."""

from collections.abc import Sequence
from functools import lru_cache

from conceptserve.bundle.manifest import Manifest
from conceptserve.bundle.storage import Bundle
from conceptserve.core.result import Result
from conceptserve.explain.summary import (
    DEFAULT_APPEARANCE,
    ExplainedPrediction,
    Reason,
    list_named_reasons,
)

MAX_POSITIONED_CONCEPTS = 10
"""Only the descriptions of this many detected concepts, the largest, have a position."""
_POSITIONS = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the centre", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_CENTER_RANGE = 0.38, 0.62
_WHOLE_IMAGE_FRACTION = 0.6


class ReasonFactory:
    """Creates the reasons of one bundle's results."""

    def __init__(self, manifest: Manifest) -> None:
        self._concepts = concepts = manifest.concepts
        classes = manifest.model.classes

        @lru_cache(maxsize=2**16)
        def restates_class(index: int, target: int) -> bool:
            return concepts[index].restates_class(target, classes)

        self._restates_class = restates_class

    def create_reasons(
        self,
        detections: Sequence[tuple[int, float, float]],
        boxes: Sequence[Sequence[int]],
        image_size: tuple[int, int],
        target: int,
        image_class: int,
    ) -> list[Reason]:
        """Return a reason for each of `detections`: (concept index, contribution, confidence).

        `boxes` are those of the first `detections`, in pixels. `target` is the explained class, and
        `image_class` the class that the image presumably belongs to.
        """
        reasons = []
        for rank, (index, contribution, confidence) in enumerate(detections):
            concept = self._concepts[index]
            if concept.unnamed or image_class in concept.rejected_classes:
                has_box = rank < min(len(boxes), MAX_POSITIONED_CONCEPTS)
                position = describe_position(boxes[rank], image_size) if has_box else ""
                appearance = concept.description or DEFAULT_APPEARANCE
                reason = Reason(concept, contribution, confidence, False, appearance, position)
            else:
                is_target = self._restates_class(index, target)
                reason = Reason(concept, contribution, confidence, is_target)
            reasons.append(reason)
        return reasons


def list_result_reasons(result: Result, bundle: Bundle) -> list[Reason]:
    """Return the reasons that the summary of `result` states, in its order.

    `result` must list every detected concept and no other: request `concepts=MAX_BASIS`.
    """
    if (target := result.target) is None:
        return []
    indices = bundle.concept_indices
    reasons = ReasonFactory(bundle.manifest).create_reasons(
        [(indices[c.id], c.contribution, c.confidence) for c in result.concepts],
        [concept.box for concept in result.concepts],
        (result.image.width, result.image.height),
        target.index,
        result.predictions[0].index if result.task == "single_label" else target.index,
    )
    terms = target.logit, target.baseline, target.unexplained
    return list_named_reasons(ExplainedPrediction(target.label, None, 0, 0, *terms), reasons)


def describe_position(box: Sequence[int], image_size: tuple[int, int]) -> str:
    """Return where `box` (left, top, right, bottom) is in an image of (width, height) pixels."""
    (left, top, right, bottom), (width, height) = box, image_size
    if (right - left) * (bottom - top) >= _WHOLE_IMAGE_FRACTION * width * height:
        return "across the image"
    low, high = _CENTER_RANGE
    x, y = (left + right) / 2 / width, (top + bottom) / 2 / height
    return _POSITIONS[(y >= low) + (y > high)][(x >= low) + (x > high)]
