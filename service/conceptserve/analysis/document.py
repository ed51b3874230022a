"""Reports as text, tables and charts, which are rendered in the terminal or as HTML."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from conceptserve.core.text import format_percent

Severity = Literal["pass", "warning", "fail"]


@dataclass(frozen=True)
class Verdict:
    """A report's conclusion, in sentences that need no knowledge of statistics."""

    status: Severity
    summary: str
    reasons: Sequence[str] = ()
    limits: Sequence[str] = ()
    """What was not tested, or could not have been detected."""
    next_steps: Sequence[str] = ()

    def list_sections(self) -> list[tuple[str, Sequence[str]]]:
        """Return the heading and the sentences of each list that is not empty."""
        headings = "", "What to do next", "What this does not cover"
        lists = self.reasons, self.next_steps, self.limits
        return [(heading, items) for heading, items in zip(headings, lists, strict=True) if items]


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Proportion:
    """A table cell that is printed as a percentage, and drawn as a bar in HTML."""

    value: float

    def __str__(self) -> str:
        return format_proportion(self.value)


@dataclass(frozen=True)
class ProportionChange:
    """A table cell with a difference of proportions and its interval, which HTML also draws."""

    value: float
    interval: tuple[float, float]
    severity: Severity | None = None

    def __str__(self) -> str:
        digits = 1 if 0 < abs(self.value) < 0.02 else 0
        points = (round(100 * value, digits) for value in (self.value, *self.interval))
        return "{} ({} to {})".format(*(f"{value:+g}" if value else "0" for value in points))


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""
    collapsed: bool = False
    """Whether it is collapsed in HTML, and omitted from the terminal unless requested."""

    @classmethod
    def from_records(
        cls,
        title: str,
        headings: Mapping[str, str],
        records: Iterable[Mapping[str, Any]],
        note: str = "",
        collapsed: bool = False,
    ) -> Self:
        """Tabulate JSON objects. `headings` maps the key of each column to its heading."""
        rows = [[record.get(key) for key in headings] for record in records]
        return cls(title, list(headings.values()), rows, note, collapsed)


@dataclass(frozen=True)
class BarChart:
    title: str
    names: Sequence[str]
    series: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class LineChart:
    title: str
    axis_labels: tuple[str, str]
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]


@dataclass(frozen=True)
class MatrixChart:
    title: str
    names: Sequence[str]
    values: Sequence[Sequence[float]]


@dataclass(frozen=True)
class ImageGrid:
    title: str
    captioned_images: Sequence[tuple[bytes, str]]
    """Each image's JPEG bytes and its caption."""


@dataclass(frozen=True)
class Section:
    """A titled group of parts. With a `severity`, HTML draws it as a card of that colour."""

    title: str
    parts: Sequence["DocumentPart"]
    severity: Severity | None = None
    collapsed: bool = False
    """See `Table.collapsed`."""


Chart = BarChart | LineChart | MatrixChart
DocumentPart = Verdict | Paragraph | Section | Table | Chart | ImageGrid


@dataclass(frozen=True)
class Document:
    title: str
    data: dict[str, Any]
    """The complete report as JSON."""
    parts: Sequence[DocumentPart]
    appendix: Sequence[DocumentPart] = ()
    """Statistics for specialists, which are rendered only with `--full`."""

    def get_parts(self, full: bool) -> list[DocumentPart]:
        if self.appendix and not full:
            return [*self.parts, Paragraph("Run the command with --full to add the statistics.")]
        return [*self.parts, *self.appendix]


def split_table(table: Table, row_count: int, remainder_title: str) -> list[Table]:
    """Return a table with the first `row_count` rows, and a collapsed one with any others."""
    if len(table.rows) <= row_count:
        return [table]
    note = f"{table.note} The first {row_count} of {len(table.rows)} are shown.".strip()
    remainder = Table(remainder_title, table.columns, table.rows[row_count:], collapsed=True)
    return [Table(table.title, table.columns, table.rows[:row_count], note), remainder]


def split_command(text: str) -> tuple[str, str]:
    """Split `text` after a colon that introduces a command. Without one, the command is empty."""
    sentence, separator, arguments = text.partition(": conceptserve ")
    return (f"{sentence}:", f"conceptserve {arguments}") if separator else (text, "")


def format_proportion(value: float) -> str:
    """Format a measured proportion as a percentage that is 0% or 100% only if it is exactly so."""
    return f"{value:.0%}" if value in (0, 1) else format_percent(value)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the regular `noun` in the right number: "1 class", "2 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_names(names: Sequence[str], max_count: int = 4) -> str:
    """List one or more `names` in a sentence, replacing those after `max_count` by their number."""
    if len(names) > max_count + 1:
        names = [*names[:max_count], f"{len(names) - max_count} others"]
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def format_cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"
    return str(value)
