"""A comparison's conclusion, in sentences."""

import math
from collections import Counter

from conceptserve.analysis.audit.report import AuditReport
from conceptserve.analysis.compare.paired import MIN_BROKEN_COUNT
from conceptserve.analysis.compare.regressions import GroupChange, RegressionReport
from conceptserve.analysis.document import (
    Severity,
    Verdict,
    format_count,
    format_names,
    format_proportion,
)

_MAX_QUOTED_GROUPS = 3
_RECOMMENDED_IMAGE_COUNT = 25

NO_IMAGES_VERDICT = Verdict(
    "warning",
    "No verdict: the models' predictions were not compared.",
    ["This report compares their concepts, which does not show whether either is more accurate."],
    next_steps=["Add --audit with held-out photos, in one directory for each class."],
)


def build_verdict(report: RegressionReport, old: AuditReport, new: AuditReport) -> Verdict:
    """Summarize `report`, and the shortcuts in the audits of the `old` and the `new` model."""
    (overall,) = report.get_groups("overall")
    by_status = {
        status: [group for group in report.groups if group.status == status]
        for status in ("worse", "possibly_worse", "better")
    }
    worse, possibly_worse, better = (
        [group for group in groups if group is not overall] or groups
        for groups in by_status.values()
    )
    reasons = [describe_change(group) for group in worse if group is not overall]
    reasons = [*reasons[:_MAX_QUOTED_GROUPS], describe_change(overall)]
    next_steps = []
    status: Severity = "warning"
    if report.outcome == "failed":
        status, summary = "fail", f"Do not ship the new model yet: it is worse {_locate(worse)}."
        next_steps = [
            "Look at the photos that broke, and at what changed in the training data or settings.",
            "Keep the old model until the loss is fixed, or you decide that it is acceptable.",
        ]
    elif report.outcome == "undecided":
        summary = "No verdict: there are too few photos to detect a regression."
        next_steps.append(
            f"Compare on more photos: about {_RECOMMENDED_IMAGE_COUNT} of each class, of which "
            f"the old model gets at least {MIN_BROKEN_COUNT} right."
        )
    elif possibly_worse:
        summary = f"The new model passes, but it may be worse {_locate(possibly_worse)}."
        next_steps.append("Look at the photos that broke. If they matter, compare on more photos.")
    else:
        status = "warning" if report.untestable_classes else "pass"
        summary = "The new model passes: these photos show no regression."
    for group in [group for group in possibly_worse if group is not overall][:_MAX_QUOTED_GROUPS]:
        reasons.append(f"{describe_change(group)} Chance or a new random seed could cause that.")
    if better:
        reasons.append(f"The new model is better {_locate(better)}.")
    if shortcuts := new.get_findings("shortcut"):
        status = "fail" if status == "fail" else "warning"
        reasons.append(f"The new model relies on a shortcut. {shortcuts[0].summary}")
        next_steps.append("Run `conceptserve audit` on the new model, for the shortcut's evidence.")
    elif old.get_findings("shortcut") and "shortcut" not in new.untested:
        reasons.append("The old model relies on a shortcut. None is confirmed in the new one.")
    next_steps = next_steps or ["Run `conceptserve audit` on it, for the faults that both share."]
    return Verdict(status, summary, reasons, _list_limits(report, new), next_steps)


def describe_change(group: GroupChange) -> str:
    """Return a sentence with the accuracy of `group` before and after, and the image counts."""
    subject = "Overall accuracy" if group.kind == "overall" else f"Accuracy on {group.name}"
    before, after = map(format_proportion, (group.before, group.after))
    verb = "fell" if group.change < 0 else "rose"
    change = f"stayed at {after}" if before == after else f"{verb} from {before} to {after}"
    fixed = f"{group.fixed or 'none'} {'was' if group.fixed <= 1 else 'were'} fixed"
    count = format_count(group.images, "photo")
    text = f"{subject} {change}: of {count}, {group.broken or 'none'} broke and {fixed}."
    if group.label and group.change < 0:
        other, other_count = next(iter(group.broken_images.wrong_predictions.items()))
        if 2 * other_count > group.broken > 1:
            text += f" The new model takes {other_count} of those that broke for {other}."
    return text


def _locate(groups: list[GroupChange]) -> str:
    """Return the phrase that says where the model changed. Slices of a listed class are omitted."""
    if groups[0].kind == "overall":
        return "overall"
    classes = {group.label for group in groups if group.kind == "class"}
    names = [g.name for g in groups if g.kind == "class" or g.label not in classes]
    return f"on {format_names(names, _MAX_QUOTED_GROUPS - 1)}"


def _list_limits(report: RegressionReport, new: AuditReport) -> list[str]:
    limits, untestable = [], [group.name for group in report.untestable_classes]
    tested = set(report.audited_classes) - set(untestable)
    if sizes := Counter(
        (g.images, g.min_drop) for g in report.get_groups("class") if g.name in tested
    ):
        (count, min_drop), _ = sizes.most_common(1)[0]
        lost = math.ceil(round(count * min_drop, 2))
        limits.append(
            f"A smaller loss can pass: a class of {count} photos must lose at least {lost}."
        )
    if untestable:
        limits.append(
            f"No loss could be detected for {format_names(untestable)}, because the old model "
            "gets too few photos right."
        )
    if report.missing_classes:
        limits.append(f"There are no photos of {format_names(report.missing_classes)}.")
    if not report.matches.list_index_pairs():
        limits.append("No slice was tested, because the bundles have no concept in common.")
    if cause := new.untested.get("shortcut"):
        limits.append(f"The new model was not tested for shortcuts. {cause}")
    if new.skipped:
        limits.append(f"{format_count(len(new.skipped), 'file')} could not be read.")
    return limits
