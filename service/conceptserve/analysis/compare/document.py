"""A `RegressionReport` as the parts of a document."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conceptserve.analysis.compare.decision import GroupStatus
from conceptserve.analysis.compare.evidence import ChangedImages, ConceptChange
from conceptserve.analysis.compare.regressions import GroupChange, RegressionReport
from conceptserve.analysis.compare.verdict import describe_change
from conceptserve.analysis.document import (
    DocumentPart,
    ImageGrid,
    Paragraph,
    ProportionChange,
    Section,
    Severity,
    Table,
    format_count,
    format_proportion,
    split_table,
)

_MAX_EXPANDED_ROWS = 20
_MAX_EXPANDED_CARDS = 4
_STATUSES: dict[GroupStatus, tuple[str, Severity | None]] = {
    "worse": ("worse", "fail"),
    "possibly_worse": ("may be worse", "warning"),
    "better": ("better", "pass"),
    "unchanged": ("no clear change", None),
    "too_few_images": ("too few photos", None),
}


def to_json(report: RegressionReport) -> dict[str, Any]:
    overall, classes, slices = (
        [group.model_dump(mode="json", by_alias=True) for group in report.get_groups(kind)]
        for kind in ("overall", "class", "slice")
    )
    return {"outcome": report.outcome, "overall": overall[0], "classes": classes, "slices": slices}


def build_regression_parts(report: RegressionReport) -> list[DocumentPart]:
    """Return the accuracy by class and by slice, and then the evidence."""
    note = "Changes are in percentage points, each with its likely range."
    classes = [*report.get_groups("overall"), *report.get_groups("class")]
    table = _build_accuracy_table("Class", classes, note)
    parts: list[DocumentPart] = [*split_table(table, _MAX_EXPANDED_ROWS, "The other classes")]
    note = "A slice is a group of similar photos. Of all that were searched, these changed most."
    parts.append(_build_accuracy_table("Slice", report.get_groups("slice"), note))
    explained = [g for g in report.groups if g.broken_images.evidence or g.fixed_images.evidence]
    clear_count = sum(_STATUSES[group.status][1] is not None for group in explained)
    cards: list[DocumentPart] = list(map(_build_card, explained))
    expanded_count = min(clear_count, _MAX_EXPANDED_CARDS)
    if remainder := cards[expanded_count:]:
        cards[expanded_count:] = [Section("Other photos that changed", remainder, collapsed=True)]
    return [*parts, Section("What changed, and why", cards)] if expanded_count else parts + cards


def build_statistics_table(report: RegressionReport) -> Table:
    rows = [(g.name, g.images, g.broken, g.fixed, g.p_value, g.min_drop) for g in report.groups]
    columns = "Group", "Photos", "Broke", "Fixed", "Adjusted p", "Smallest failing drop"
    note = "One-sided permutation tests, corrected among the classes and among the slices."
    return Table("Statistics of the gate", columns, rows, note)


def _build_accuracy_table(noun: str, groups: Sequence[GroupChange], note: str) -> Table:
    rows = [
        (
            f"({group.name})" if group.kind == "overall" else group.name,
            group.images,
            f"{format_proportion(group.before)} → {format_proportion(group.after)}",
            ProportionChange(group.change, group.interval, _STATUSES[group.status][1]),
            _STATUSES[group.status][0],
        )
        for group in groups
    ]
    columns = noun, "Photos", "Old → new", "Change", "Result"
    return Table(f"Accuracy by {noun.lower()}", columns, rows, note)


def _build_card(group: GroupChange) -> Section:
    text, severity = _STATUSES[group.status]
    sides = [("broke", group.broken_images), ("were fixed", group.fixed_images)]
    sides.sort(key=lambda side: -len(side[1].files))
    parts: list[DocumentPart] = [Paragraph(describe_change(group))]
    for index, (verb, images) in enumerate(sides):
        count = len(images.evidence)
        shown = f" ({count} of {len(images.files)})" if count < len(images.files) else ""
        pictures = [(e.jpeg, f"{Path(e.file).name}: {e.caption}") for e in images.evidence]
        parts.append(ImageGrid(f"Photos that {verb}{shown}", pictures))
        parts.append(_build_concept_table(verb, images, collapsed=index > 0))
    return Section(f"{group.name}: {text}", parts, severity)


def _build_concept_table(verb: str, images: ChangedImages, collapsed: bool) -> Table:
    def format_name(concept: ConceptChange) -> str:
        return f"{concept.name} (an unnamed pattern)" if concept.unnamed else concept.name

    rows = [(format_name(c), c.before, c.after, c.change) for c in images.concepts]
    if images.margin:
        before, after = images.margin
        rest_before = before - sum(concept.before or 0 for concept in images.concepts)
        rest_after = after - sum(concept.after or 0 for concept in images.concepts)
        rows.append(("(everything else)", rest_before, rest_after, rest_after - rest_before))
        rows.append(("(total)", before, after, after - before))
    cells = [
        (name, *(None if x is None else f"{x:+.2f}" for x in values)) for name, *values in rows
    ]
    count = format_count(images.explained_images, "photo")
    note = f"The evidence for the right answer (+) or for the wrong one (-), averaged over {count}."
    if any(None in row for row in cells):
        note += " A dash marks a concept that one bundle lacks."
    title = f"Concepts that moved on the photos that {verb}"
    return Table(title, ("Concept", "Old", "New", "Change"), cells, note, collapsed)
