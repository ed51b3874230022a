"""Terminal output: results go to stdout, progress and errors to stderr."""

import io
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import TextWrapper
from typing import TYPE_CHECKING

from conceptserve.analysis.document import (
    Document,
    DocumentPart,
    Paragraph,
    Proportion,
    Section,
    Table,
    Verdict,
    format_cell,
    split_command,
)
from conceptserve.core.errors import ConceptServeError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_STATUS_STYLES = {"pass": "bold green", "warning": "bold yellow", "fail": "bold red"}


def prepare_streams() -> None:
    """Open any closed standard stream on the null device, and escape unprintable output."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            # A socket could get this descriptor, and the event loop aborts on closing one below 3.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:  # It prints the warnings of every command but `serve`.
        logging.lastResort.setFormatter(_EscapingFormatter())
    # Library warnings can contain names too.
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: _escape(format_warning(*args, **kwargs))


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape(super().format(record))


def _escape(text: str) -> str:
    """Escape unprintable characters in `text`, so that a name cannot inject terminal codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_line(text: str) -> None:
    print(_escape(text))


def print_error(message: str) -> None:
    print(_escape(message), file=sys.stderr)


def _create_console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)


def print_heading(text: str, style: str = "bold") -> None:
    _create_console().print(_escape(text), style=style)


def _print_text(text: str, prefix: str = "") -> None:
    """Wrap `text` after `prefix`. A path or a command stays on one line, so it can be copied."""
    sentence, command = split_command(_escape(text))
    width, indent = _create_console().width, " " * len(prefix)
    wrapper = TextWrapper(width, prefix, indent, break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(sentence))
    if command:
        print(f"{indent}  {command}")


def _print_verdict(verdict: Verdict) -> None:
    print_heading(verdict.summary, _STATUS_STYLES[verdict.status])
    for heading, sentences in verdict.list_sections():
        if heading:
            print_heading(f"\n{heading}")
        for sentence in sentences:
            _print_text(sentence, "  - ")
    print()


def print_table(table: Table) -> None:
    from rich import box
    from rich.table import Table as Grid

    console = _create_console()
    grid = Grid(box=box.SIMPLE_HEAD, show_header=any(table.columns), show_edge=False)
    for name, values in zip(table.columns, zip(*table.rows, strict=True), strict=True):
        is_numeric = all(isinstance(value, int | float | Proportion | None) for value in values)
        grid.add_column(_escape(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(_escape(format_cell(value)) for value in row))
    if table.title:
        print_heading(table.title)
    if table.note:
        console.print(_escape(table.note), style="dim")
    console.print(grid, "")


def print_document(
    document: Document, as_json: bool, html: Path | None = None, full: bool = False
) -> None:
    # Write the file first: a reader such as `head` may close the pipe.
    if html:
        from conceptserve.analysis.html_report import render_html

        page = render_html(document, full)
        with handle_write_errors(html):
            html.write_text(page, encoding="utf-8", errors="backslashreplace")
    if as_json:
        print(json.dumps(document.data))
    else:
        _print_parts(document.get_parts(full), full)


def _print_parts(parts: Iterable[DocumentPart], full: bool) -> None:
    """Print the `parts` that are text. Collapsed ones are printed only if `full` is set."""
    for part in parts:
        match part:
            case Verdict():
                _print_verdict(part)
            case Paragraph():
                _print_text(part.text)
                print()
            case Table() if part.rows and (full or not part.collapsed):
                print_table(part)
            case Section() if part.parts and (full or not part.collapsed):
                print_heading(part.title)
                _print_parts(part.parts, full)


def ensure_writable(path: Path | None) -> None:
    """Raise an error unless the file `path`, if there is one, can be written. Call it early."""
    if path is not None:
        with handle_write_errors(path):
            # A link may point to a file that does not exist yet, and a pipe blocks when opened.
            if not os.path.lexists(path):
                path.touch()
                path.unlink()
            elif path.is_file() or path.is_dir():
                path.open("ab").close()


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConceptServeError(f"Cannot write {path}: {error.strerror}.") from error


class TerminalProgress:
    """Shows a bar per stage on a terminal. Otherwise it logs every 10% of a long stage."""

    def __init__(self, bars: "Progress") -> None:
        self._bars = bars

    def stage(self, title: str, total: int) -> Callable[[int], None]:
        if not self._bars.disable:
            from rich.markup import escape

            task = self._bars.add_task(escape(_escape(title)), total=total, visible=total > 0)
            return lambda steps: self._bars.advance(task, steps)
        start_time, completed, last_decile = time.monotonic(), 0, 0

        def advance(steps: int) -> None:
            nonlocal completed, last_decile
            if not total:
                return
            completed = min(completed + steps, total)
            decile = 10 * completed // total
            if completed == total or (decile > last_decile and time.monotonic() - start_time > 5):
                last_decile = decile
                print_error(f"{title}: {completed}/{total}")

        return advance

    def note(self, message: str) -> None:
        print_error(message)


@contextmanager
def open_progress() -> Iterator[TerminalProgress]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    disable = not console.is_terminal
    with Progress(*columns, console=console, disable=disable, redirect_stdout=False) as bars:
        yield TerminalProgress(bars)
