"""Reading CSV, TSV, Parquet and YAML files, with every value as text."""

import csv
import importlib
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from conceptserve.core.errors import DataError
from conceptserve.core.text import read_text

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".parquet"})
_DELIMITERS = "\t;,|"
_SAMPLE_LINE_COUNT = 50


def read_table(path: Path) -> list[list[str]]:
    """Return the rows of the table at `path`, header first, all of equal length.

    Empty rows, empty columns and title lines above the header are omitted.
    """
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    try:
        rows = split_rows(read_text(path))
    except csv.Error as error:
        raise DataError(f"{path} is not a valid table: {error}.") from None
    while rows and (sum(map(bool, rows[0])) < 2 or rows[0][0].startswith("# ")):
        del rows[0]
    if not rows:
        raise DataError(f"{path} is not a table: it has no row with two or more cells.")
    return rows


def read_records(path: Path) -> list[dict[str, str]]:
    """Return each row of the table at `path` as a dict keyed by normalized column name."""
    header, *rows = read_table(path)
    names = [normalize_column_name(cell) for cell in header]
    return [dict(zip(names, row, strict=True)) for row in rows]


def split_rows(text: str) -> list[list[str]]:
    """Split `text` into equal-length rows, at the delimiter that gives the most regular table."""

    def parse_rows(part: str, delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(part), delimiter=delimiter, skipinitialspace=True)
        return [cells for row in reader if any(cells := [cell.strip() for cell in row])]

    sample = "\n".join(text.split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT])

    def count_regular_rows(delimiter: str) -> int:
        widths = Counter(len(row) for row in parse_rows(sample, delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    rows = parse_rows(text, max(_DELIMITERS, key=count_regular_rows))
    columns = sorted({i for row in rows for i, cell in enumerate(row) if cell})
    return [[row[i] if i < len(row) else "" for i in columns] for row in rows]


def normalize_column_name(cell: str) -> str:
    """Lowercase `cell` and remove separators, so that `Class Name` equals `class_name`."""
    return re.sub(r"[\W_]+", "", cell.lower())


def read_yaml(path: Path) -> Any:
    """Parse the YAML file at `path`. Scalars stay strings, or the class "no" would be False."""
    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not valid YAML: {error}") from None


def _read_parquet(path: Path) -> list[list[str]]:
    try:
        parquet = importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise DataError(f"Reading {path} needs pyarrow: pip install pyarrow.") from None
    try:
        columns = parquet.read_table(path).to_pydict()
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is not a valid Parquet file: {error}") from None
    rows = zip(*columns.values(), strict=True)
    return [list(columns), *(["" if v is None else str(v).strip() for v in row] for row in rows)]
