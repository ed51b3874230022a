"""The rules for which concepts the summary of a result states. `sentence` writes it.

`is_seen` and `select_reasons` are also the rules of the audit and the explorer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from conceptserve.core.arrays import Array
from conceptserve.methods.concept import Concept

SEEN_THRESHOLD = 0.5
"""A concept with this confidence counts as seen."""
# A model-labelled detector predicts the labeller, which has errors too, so its threshold is higher.
_MODEL_LABELLED_THRESHOLD = 0.7
DEFAULT_APPEARANCE = "an unnamed pattern"
"""For a concept with neither a usable name nor a `Concept.description`."""
UNFAMILIAR_PREFIX = "This photo is unfamiliar, so the answer may be wrong: "
# Fractions of the evidence.
_MAINLY_FRACTION, _PARTLY_FRACTION = 0.5, 0.2
_MIN_REASON_FRACTION, _MIN_MINOR_FRACTION = 0.1, 0.03
_MAX_REASONS = 3
_MIN_LOGIT_CONTRIBUTION = 0.05  # It changes the odds by 5%.


class Reason(NamedTuple):
    """A detected concept's contribution to one prediction."""

    concept: Concept
    contribution: float
    confidence: float
    is_target: bool = False
    """Whether its name only restates the target class, which makes it a circular reason."""
    appearance: str | None = None
    """Replaces the name, if that is a number or failed validation in the image's class."""
    position: str = ""
    """Where it is in the image. It is set only with `appearance`."""
    is_plural: bool = False
    """Whether it stands for several concepts with the same phrase."""

    @property
    def is_named(self) -> bool:
        return self.appearance is None

    @property
    def is_confident(self) -> bool:
        """Whether it is stated without "looks like". An unnamed pattern makes no claim."""
        is_detected = is_confident_detection(self.confidence, self.concept.model_labelled)
        return is_detected or self.appearance == DEFAULT_APPEARANCE

    @property
    def description(self) -> str | None:
        """The value of `DetectedConcept.description`."""
        return self.appearance and f"{self.appearance} {self.position}".strip()

    @property
    def phrase(self) -> str:
        """The text that refers to it, without any hedge."""
        if self.is_target and self.is_confident:
            return f"the {self.concept.name} itself"
        return self.description or self.concept.phrase or self.concept.name


class ExplainedPrediction(NamedTuple):
    """The prediction that is explained. With a contrast class, the logits are differences."""

    label: str
    contrast_label: str | None
    probability: float
    contrast_probability: float
    logit: float
    baseline: float
    unexplained: float


class StatedReasons(NamedTuple):
    """The reasons that a summary states. Each of `major` is larger than any of `minor`."""

    major: list[Reason]
    minor: list[Reason]
    is_mainly_explained: bool
    is_mainly_unexplained: bool


def is_seen(is_detected: Array, confidence: Array) -> Array:
    """Return, elementwise, whether a concept counts as seen in an image."""
    seen: Array = is_detected & (confidence >= SEEN_THRESHOLD)
    return seen


def is_confident_detection(confidence: float, model_labelled: bool) -> bool:
    """Return whether a concept may be named without "looks like"."""
    return confidence >= (_MODEL_LABELLED_THRESHOLD if model_labelled else SEEN_THRESHOLD)


def compute_unexplained_fraction(logit_offset: float, unexplained: float) -> float:
    """Return |`unexplained` / `logit_offset`|, at most 1. The offset is logit minus baseline."""
    return min(1, abs(unexplained / logit_offset)) if logit_offset else 1


def select_reasons(
    contributions: Sequence[float], total: float, min_contribution: float = _MIN_LOGIT_CONTRIBUTION
) -> list[int]:
    """Return the indices of the contributions that explain `total`, largest first.

    The list is empty if the concepts do not explain it. `min_contribution` keeps a near tie between
    two classes from being attributed to noise.
    """
    sign, evidence = _measure_evidence(contributions, total, 0)
    values = [sign * value for value in contributions]
    min_value = max(_MIN_REASON_FRACTION * evidence, min_contribution)
    indices = [index for index, value in enumerate(values) if value > min_value]
    indices = sorted(indices, key=values.__getitem__, reverse=True)[:_MAX_REASONS]
    return indices if sum(values[index] for index in indices) >= _PARTLY_FRACTION * evidence else []


def list_named_reasons(prediction: ExplainedPrediction, reasons: Sequence[Reason]) -> list[Reason]:
    """Return the `reasons` that the summary states, in its order."""
    selection = select_stated_reasons(prediction, reasons)
    return selection.major + selection.minor


def select_stated_reasons(
    prediction: ExplainedPrediction, reasons: Sequence[Reason]
) -> StatedReasons:
    """Select the largest `reasons` that have the sign of the logit minus the baseline.

    Reasons with one phrase, such as all that restate the class, are summed, and are ranked by the
    largest of them. Minor reasons are added only if no major one has an informative name.
    """
    total, unexplained = prediction.logit - prediction.baseline, prediction.unexplained
    sign, evidence = _measure_evidence([r.contribution for r in reasons], total, unexplained)
    candidates = [r for r in reasons if sign * r.contribution > _MIN_MINOR_FRACTION * evidence]
    groups: dict[object, Reason] = {}
    for reason in sorted(candidates, key=lambda reason: -sign * reason.contribution):
        key = reason.is_target or reason.description or (reason.concept.category, reason.phrase)
        if first := groups.get(key):
            contribution = first.contribution + reason.contribution
            groups[key] = first._replace(contribution=contribution, is_plural=True)
        else:
            groups[key] = reason
    largest = list(groups.values())[:_MAX_REASONS]
    major = largest.copy()
    while major and sign * major[-1].contribution <= _MIN_REASON_FRACTION * evidence:
        major.pop()
    explained = sign * sum([reason.contribution for reason in major])
    is_mainly_unexplained = sign * unexplained >= _MAINLY_FRACTION * evidence
    if not major or explained < _PARTLY_FRACTION * evidence:
        return StatedReasons(
            [], [] if is_mainly_unexplained else largest, False, is_mainly_unexplained
        )
    is_informative = any(reason.is_named and not reason.is_target for reason in major)
    return StatedReasons(
        major,
        [] if is_informative else largest[len(major) :],
        explained > max(_MAINLY_FRACTION * evidence, abs(unexplained)),
        is_mainly_unexplained,
    )


def _measure_evidence(
    contributions: Sequence[float], total: float, unexplained: float
) -> tuple[int, float]:
    """Return the sign of `total`, and the evidence: the size of the sum of terms with that sign.

    The terms are the contributions, `unexplained`, and the remainder of `total`. Where they have
    both signs, `total` alone would overstate each one's fraction.
    """
    sign = -1 if total < 0 else 1
    terms = [sign * value for value in (*contributions, unexplained)]
    terms.append(abs(total) - sum(terms))
    return sign, sum([term for term in terms if term > 0])
