"""Rendering a document as one HTML file that needs no script and no network."""

import base64
import io
import re
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from conceptserve.analysis.document import (
    BarChart,
    Chart,
    Document,
    DocumentPart,
    ImageGrid,
    LineChart,
    Paragraph,
    Proportion,
    ProportionChange,
    Section,
    Table,
    Verdict,
    format_cell,
    split_command,
)
from conceptserve.explain.overlay.regions import PALETTE

_RC_PARAMS: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def render_html(report: Document, full: bool = False) -> str:
    """Render `report`, with its appendix if `full` is set."""
    style = (files() / "report.css").read_text()
    body = "".join(_render_part(part, 2) for part in report.get_parts(full))
    title = escape(report.title)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{style}</style>'
        f"<main><h1>{title}</h1>{body}</main></html>"
    )


def to_data_url(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def _render_part(part: DocumentPart, level: int) -> str:
    """Render `part`, whose title becomes a heading of the given `level`."""
    match part:
        case Verdict():
            return _render_verdict(part)
        case Paragraph():
            return f"<p>{_render_text(part.text)}</p>"
        case Section():
            content = "".join(_render_part(child, level + 1) for child in part.parts)
        case Table():
            content = _render_table(part)
        case ImageGrid():
            content = _render_images(part)
        case _:
            content = _render_chart(part)
    if not content:
        return ""
    if isinstance(part, Section | Table) and part.collapsed:
        return f"<details><summary>{escape(part.title)}</summary>{content}</details>"
    heading = f"<h{level}>{escape(part.title)}</h{level}>" if part.title else ""
    if isinstance(part, Section) and part.severity:
        return f'<section class="card {part.severity}">{heading}{content}</section>'
    return heading + content


def _render_text(text: str) -> str:
    """Escape `text`, and mark a trailing command and any span in backticks as code."""
    sentence, command = map(escape, split_command(text))
    sentence = re.sub(r"`([^`]+)`", r"<code>\1</code>", sentence)
    return f'{sentence} <code class="command">{command}</code>' if command else sentence


def _render_verdict(verdict: Verdict) -> str:
    content = f"<h2>{escape(verdict.summary)}</h2>"
    for heading, sentences in verdict.list_sections():
        items = "".join(f"<li>{_render_text(sentence)}</li>" for sentence in sentences)
        content += f"{heading and f'<h3>{heading}</h3>'}<ul>{items}</ul>"
    return f'<section class="verdict {verdict.status}">{content}</section>'


def _render_images(grid: ImageGrid) -> str:
    figures = "".join(
        f'<figure><img alt="" src="{to_data_url("jpeg", jpeg)}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for jpeg, caption in grid.captioned_images
    )
    return figures and f'<div class="images">{figures}</div>'


def _render_table(table: Table) -> str:
    if not table.rows:
        return ""
    names = "".join(f"<th>{escape(name)}</th>" if name else "<td></td>" for name in table.columns)
    head = f"<thead><tr>{names}</tr></thead>" if any(table.columns) else ""
    cells = ([f"<td>{_render_cell(value)}</td>" for value in row] for row in table.rows)
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    note = table.note and f'<p class="note">{escape(table.note)}</p>'
    return f'{note}<div class="table" tabindex="0"><table>{head}{body}</table></div>'


def _render_cell(value: Any) -> str:
    text = escape(format_cell(value))
    if isinstance(value, Proportion):
        return f'<span class="bar" style="--value:{value.value:.1%}"></span>{text}'
    if isinstance(value, ProportionChange):
        # The axis runs from -1 to 1.
        low, point, high = (f"{(x + 1) / 2:.1%}" for x in sorted([value.value, *value.interval]))
        style = f"--low:{low};--value:{point};--high:{high}"
        return f'<span class="change {value.severity or ""}" style="{style}"></span>{text}'
    return text


def _render_chart(chart: Chart) -> str:
    if isinstance(chart, BarChart) and not chart.names:
        return ""
    buffer = io.BytesIO()
    with rc_context(_RC_PARAMS):
        _draw_chart(chart).savefig(buffer, format="svg", metadata={"Date": None})
    source = to_data_url("svg+xml", buffer.getvalue())
    return f'<img alt="{escape(chart.title)}" src="{source}">'


def _draw_chart(chart: Chart) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=PALETTE[::-1])
    if isinstance(chart, LineChart):
        for name, (x, y) in chart.series.items():
            axes.plot(x, y, marker=".", label=name)
        axes.set(xlabel=chart.axis_labels[0], ylabel=chart.axis_labels[1])
        axes.legend(frameon=False)
    elif isinstance(chart, BarChart):
        count, positions = len(chart.series), np.arange(len(chart.names))
        figure.set_figheight(0.8 + len(positions) * (0.14 + 0.09 * count))
        for index, (name, values) in enumerate(chart.series.items()):
            shift = (index - (count - 1) / 2) * 0.8 / count
            axes.barh(positions + shift, values, 0.8 / count, label=name)
        axes.set_yticks(positions, chart.names)
        axes.set_ylim(len(positions) - 0.5, -0.5)
        figure.legend(loc="outside upper right", ncols=min(count, 3), frameon=False)
    else:
        figure.set_size_inches(9, 8)
        figure.colorbar(axes.imshow(chart.values, vmin=0, vmax=1, cmap="Blues"), shrink=0.5)
        axes.set_xticks(range(len(chart.names)), chart.names, rotation=90, size=8)
        axes.set_yticks(range(len(chart.names)), chart.names, size=8)
    return figure
