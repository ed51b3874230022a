"""Writing the one-sentence summary of a result."""

from collections.abc import Sequence
from itertools import groupby

from conceptserve.core.result import NO_PREDICTED_LABEL
from conceptserve.core.text import format_percent, format_value
from conceptserve.explain.summary import (
    DEFAULT_APPEARANCE,
    ExplainedPrediction,
    Reason,
    select_stated_reasons,
)

_PLURAL_APPEARANCE = "unnamed patterns"


def summarize_class(prediction: ExplainedPrediction, reasons: Sequence[Reason]) -> str:
    """Write the summary. `reasons` are all the detected concepts that contribute, largest first."""
    text = f"{prediction.label} ({format_percent(prediction.probability)})"
    if prediction.contrast_label is not None:
        relation = "rather than" if prediction.logit > 0 else "trails"
        percent = format_percent(prediction.contrast_probability)
        text += f" {relation} {prediction.contrast_label} ({percent})"
    if prediction.logit < prediction.baseline:
        text += ", scoring below its baseline"
    return text + _describe_reasons(prediction, reasons, "{} because of")


def summarize_labels(
    explained: ExplainedPrediction,
    reasons: Sequence[Reason],
    other_labels: Sequence[tuple[str, float]],
    is_predicted: bool,
) -> str:
    """Write a multi-label model's summary, which lists every predicted label.

    `other_labels` has the name and probability of each predicted label except the `explained` one,
    and `is_predicted` is whether that one is predicted. See `summarize_class` for `reasons`.
    """
    explanation = summarize_class(explained, reasons)
    listed = [f"{label} ({format_percent(probability)})" for label, probability in other_labels]
    if not is_predicted:
        prediction = f"Predicted: {_join_phrases(listed, 'and')}" if listed else NO_PREDICTED_LABEL
        explanation = f"{prediction}. Below the 50% threshold: {explanation}"
    elif listed:
        explanation += f" Also predicted: {_join_phrases(listed, 'and')}."
    return explanation


def summarize_value(explained: ExplainedPrediction, reasons: Sequence[Reason], value: float) -> str:
    """Write a regression output's summary. Raised and lowered are relative to the baseline."""
    direction = "lowered" if explained.logit < explained.baseline else "raised"
    clause = _describe_reasons(explained, reasons, f"{direction} {{}} by")
    return f"{explained.label} {format_value(value)}{clause}"


def _describe_reasons(
    prediction: ExplainedPrediction, reasons: Sequence[Reason], template: str
) -> str:
    """Return the end of the sentence. `template` has one field, for "mainly" or "partly"."""
    major, minor, is_mainly_explained, is_mainly_unexplained = select_stated_reasons(
        prediction, reasons
    )
    major, minor = (_drop_repeated_surfaces(group, major + minor) for group in (major, minor))
    if not major:
        if is_mainly_unexplained:
            return "; the known concepts explain little of this."
        ending = f"led by {_format_reasons(minor, reasons)}" if minor else "and none stands out"
        return f"; many concepts add a little to this, {ending}."
    names = _format_reasons(major, reasons)
    if minor:
        names += f", helped by {_format_reasons(minor, reasons)}"
    if is_mainly_explained:
        return f", {template.format('mainly')} {names}."
    suffix = "; most of it is unexplained" if is_mainly_unexplained else ""
    return f", {template.format('partly')} {names}{suffix}."


def _drop_repeated_surfaces(reasons: Sequence[Reason], stated: Sequence[Reason]) -> list[Reason]:
    """Shorten "a snout with wiry fur" to "a snout" if `stated` also has "wiry fur"."""
    phrases, shortened = [reason.phrase for reason in stated], []
    for reason in reasons:
        part, separator, surface = reason.phrase.partition(" with ")
        if separator and reason.concept.model_labelled and surface in phrases:
            reason = reason._replace(concept=reason.concept.replace(phrase=part))
        shortened.append(reason)
    return shortened


def _format_reasons(selected: Sequence[Reason], detected: Sequence[Reason]) -> str:
    """Join the phrases of `selected`, in order. `detected` are all of the image's reasons."""
    phrases: list[str] = []
    is_after_hedge = needs_comma = False
    for is_confident, run in groupby(selected, lambda reason: reason.is_confident):
        texts: list[str] = []
        previous_appearance = None
        for reason in run:
            is_repeated = reason.appearance == previous_appearance == DEFAULT_APPEARANCE
            texts.append(_format_reason(reason, detected, is_repeated))
            previous_appearance = reason.appearance
        hedge = f"something that looks like {_join_phrases(texts, 'or')}"
        phrases += texts if is_confident else [hedge]
        # The comma ends the scope of "looks like".
        needs_comma, is_after_hedge = is_after_hedge and len(texts) == 1, not is_confident
    if needs_comma:
        phrases[-2] += ","
    return _join_phrases(phrases, "and")


def _join_phrases(phrases: Sequence[str], conjunction: str) -> str:
    *others, last = phrases
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _format_reason(reason: Reason, detected: Sequence[Reason], is_repeated: bool) -> str:
    """Return the phrase of `reason`. `is_repeated` is whether it follows an unnamed pattern."""
    concept = reason.concept
    if appearance := reason.appearance:
        if is_repeated:
            appearance = "others" if reason.is_plural else "another"
        elif reason.is_plural and appearance == DEFAULT_APPEARANCE:
            appearance = _PLURAL_APPEARANCE
        return f"{appearance} {reason.position}".strip()
    # Orange the fruit is not orange the colour.
    is_ambiguous = not (concept.is_discovered or reason.is_target) and any(
        other.concept.name == concept.name and other.concept.category != concept.category
        for other in detected
    )
    return f"the {concept.category} {concept.name}" if is_ambiguous else reason.phrase
