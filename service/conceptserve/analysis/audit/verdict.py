"""An audit's conclusion: a verdict for people, and the conditions that fail a pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from conceptserve.analysis.audit.findings import FindingKind
from conceptserve.analysis.audit.report import AuditReport
from conceptserve.analysis.document import (
    Severity,
    Verdict,
    format_count,
    format_names,
    format_proportion,
)
from conceptserve.sources.class_labels.reader import MIN_CLASS_IMAGES


class KindDescription(NamedTuple):
    title: str
    noun: str
    severity: Severity
    definition: str
    advice: str
    """What to do about a finding that has no advice of its own."""


KINDS: dict[FindingKind, KindDescription] = {
    "shortcut": KindDescription(
        "Shortcuts",
        "shortcut",
        "fail",
        "The model relies on something other than the object. Editing the photos confirmed it.",
        "Remove the shortcut with `conceptserve repair`, or retrain on photos without the bias.",
    ),
    "suspect": KindDescription(
        "Suspected shortcuts",
        "suspected shortcut",
        "warning",
        "These may be shortcuts, but the photos neither confirm nor rule them out.",
        "Audit more photos, to confirm or rule out the suspected shortcuts.",
    ),
    "slice": KindDescription(
        "Weak slices",
        "weak slice",
        "warning",
        "A slice is a group of similar photos. The model does worse on these than on the others.",
        "Add training photos like those of the weak slices. `--output FILE.csv` lists them.",
    ),
    "confusion": KindDescription(
        "Confusions",
        "confusion",
        "warning",
        "The model makes these mistakes repeatedly.",
        "Look at the confused photos, and add training photos that tell those classes apart.",
    ),
    "label": KindDescription(
        "Likely wrong labels",
        "likely wrong label",
        "warning",
        "Have a person check these labels.",
        "Check the doubted labels, correct those that are wrong, and audit again.",
    ),
}
"""Every kind of finding, the most serious first."""

_MAX_QUOTED_FINDINGS = 3
_MIN_WEAKEST_CLASS_GAP = 0.05


def build_verdict(report: AuditReport, per_class: Sequence[Mapping[str, Any]]) -> Verdict:
    """Summarize `report`. `per_class` has each class's `class`, `images` and `accuracy`."""
    by_kind = {kind: findings for kind in KINDS if (findings := report.get_findings(kind))}
    counts = [format_count(len(findings), KINDS[kind].noun) for kind, findings in by_kind.items()]
    reasons = [_describe_accuracy(report, per_class)]
    quoted = [f for kind, findings in by_kind.items() if kind != "label" for f in findings]
    reasons += [
        finding.summary for finding in by_kind.get("shortcut", quoted)[:_MAX_QUOTED_FINDINGS]
    ]
    next_steps = [findings[0].advice or KINDS[kind].advice for kind, findings in by_kind.items()]
    status: Severity = "warning"
    if "shortcut" in by_kind:
        status, summary = "fail", f"Do not ship this model yet: it relies on {counts[0]}."
        if counts[1:]:
            reasons.append(f"The audit also found {format_names(counts[1:])}.")
    elif "shortcut" in report.untested:
        summary = "No verdict: these photos could not be tested for shortcuts."
        next_steps.insert(0, "Audit more held-out photos before you rely on this model.")
        if counts:
            reasons.append(f"The audit did find {format_names(counts)}.")
    elif counts:
        summary = f"No shortcut is confirmed, but review {format_names(counts)}."
    else:
        status = "warning" if report.untested or report.skipped else "pass"
        tested = [KINDS[kind].noun for kind in ("shortcut", "slice") if kind not in report.untested]
        summary = f"The audit found no {' or '.join(tested)} in these photos."
        next_steps.append("Decide whether this accuracy is enough for your use.")
    limits = _list_limits(report, per_class)
    return Verdict(status, summary, reasons, limits, list(dict.fromkeys(next_steps)))


def _describe_accuracy(report: AuditReport, per_class: Sequence[Mapping[str, Any]]) -> str:
    subject = "gets every label right" if report.per_label else "is right"
    text = f"The model {subject} on {format_proportion(report.accuracy)} of "
    text += f"{format_count(report.photos, 'photo')}."
    weakest = min(per_class, key=lambda entry: entry["accuracy"], default=None)
    if weakest and weakest["accuracy"] <= report.accuracy - _MIN_WEAKEST_CLASS_GAP:
        accuracy = format_proportion(weakest["accuracy"])
        text += f" It recognises {weakest['class']} least often: in {accuracy} of its photos."
    return text


def _list_limits(report: AuditReport, per_class: Sequence[Mapping[str, Any]]) -> list[str]:
    titles_by_cause: dict[str, list[str]] = {}
    for kind, cause in report.untested.items():
        titles_by_cause.setdefault(cause, []).append(KINDS[kind].title.lower())
    limits = [f"Not tested: {format_names(t)}. {cause}" for cause, t in titles_by_cause.items()]
    if small := [entry["class"] for entry in per_class if entry["images"] < MIN_CLASS_IMAGES]:
        names = format_names(small)
        limits.append(
            f"There are fewer than {MIN_CLASS_IMAGES} photos of {names}: too few to judge."
        )
    if report.samples:
        spec, audited = report.samples[0].explainer.spec, {entry["class"] for entry in per_class}
        labels = map(spec.classes.get_unique_label, range(len(spec.labels)))
        if missing := [label for label in labels if label not in audited]:
            limits.append(f"There are no photos of {format_names(missing)}.")
    if report.skipped:
        limits.append(f"{format_count(len(report.skipped), 'file')} could not be read.")
    return [*limits, "The audit cannot find a weakness that none of these photos shows."]


def list_gate_failures(report: AuditReport, min_effects: Mapping[FindingKind, float]) -> list[str]:
    """Return a message for each kind in `min_effects` that was found, or could not be tested."""
    messages = []
    for kind, min_effect in min_effects.items():
        noun = KINDS[kind].noun
        cause = report.untested.get(kind)
        if kind == "suspect":
            cause = cause or report.untested.get("shortcut")
        if failed := [f for f in report.get_findings(kind) if f.effect >= min_effect]:
            count = format_count(len(failed), noun)
            messages.append(f"The gate fails on {count}. The first: {failed[0].summary}")
        elif cause:
            messages.append(f"The gate fails, because it could not test for a {noun}. {cause}")
    return messages
