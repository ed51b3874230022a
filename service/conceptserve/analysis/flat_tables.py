"""Writing flat tables as CSV or Parquet files, with DuckDB."""

import codecs
import glob
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from conceptserve.core.errors import ConceptServeError, OptionError
from conceptserve.core.result import Result
from conceptserve.core.storage.staging import create_staging_directory, stage_output

RESULT_COLUMNS = {
    "file": "VARCHAR",
    "label": "VARCHAR",
    "probability": "DOUBLE",
    "novelty": "DOUBLE",
    "unfamiliar": "BOOLEAN",
    "target": "VARCHAR",
    "versus": "VARCHAR",
    "rank": "INTEGER",
    "concept": "VARCHAR",
    "category": "VARCHAR",
    "concept_id": "VARCHAR",
    "model_labelled": "BOOLEAN",
    "confidence": "DOUBLE",
    "contribution": "DOUBLE",
    "left": "INTEGER",
    "top": "INTEGER",
    "right": "INTEGER",
    "bottom": "INTEGER",
    "logit": "DOUBLE",
    "baseline": "DOUBLE",
    "omitted": "DOUBLE",
    "unexplained": "DOUBLE",
    "summary": "VARCHAR",
    "bundle": "VARCHAR",
    "error": "VARCHAR",
    "predicted_labels": "VARCHAR",
    "value": "DOUBLE",
}

_FORMULA_PATTERN = r"^([=+\-@\t\r])"
"""The first character of a cell that a spreadsheet would evaluate as a formula."""


@contextmanager
def open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """Open an in-memory database that spills to a temporary directory and downloads nothing."""
    config: dict[str, Any] = {"memory_limit": "600MB", "autoinstall_known_extensions": False}
    with (
        TemporaryDirectory() as directory,
        duckdb.connect(config=config | {"temp_directory": directory}) as connection,
    ):
        # Each thread holds read buffers, which must all fit within the memory limit.
        connection.execute("SET threads = least(current_setting('threads'), 4)")
        connection.execute("SET enable_progress_bar = false")
        yield connection


def check_table_suffix(path: Path) -> None:
    """Raise OptionError unless `path` ends in .csv or .parquet."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise OptionError(f"The output must end in .csv or .parquet, which {path} does not.")


def write_table(table: duckdb.DuckDBPyRelation, path: Path) -> None:
    """Write `table` atomically, in the format that the suffix of `path` names.

    In a CSV file, text that starts like a formula is prefixed with an apostrophe.
    """
    check_table_suffix(path)
    with stage_output(path) as staged:
        raw_csv = staged.with_name("plain")
        try:
            if path.suffix.lower() == ".parquet":
                table.write_parquet(str(staged))
            else:
                _escape_formulas(table).write_csv(str(raw_csv), header=True)
                with raw_csv.open("rb") as source, staged.open("wb") as target:
                    target.write(codecs.BOM_UTF8)  # Without it, Excel misreads accents.
                    shutil.copyfileobj(source, target)
        except duckdb.IOException as error:
            raise ConceptServeError(f"Cannot write {path}: {error}") from error


def write_results(outcomes: Iterable[tuple[Path, Result | ConceptServeError]], path: Path) -> None:
    """Write a row to `path` for each concept of each image, or one for an image with none."""
    rows = ({"file": str(file), **row} for file, item in outcomes for row in _flatten_result(item))
    write_records(rows, RESULT_COLUMNS, path)


def write_records(rows: Iterable[dict[str, object]], columns: dict[str, str], path: Path) -> None:
    """Write `rows` like `write_table`. `columns` has the SQL types; a missing key is null."""
    with create_staging_directory(path.parent) as directory, open_database() as connection:
        staged = Path(directory, "rows.jsonl").absolute()
        # A file's name need not be valid Unicode.
        with staged.open("w", encoding="utf-8", errors="replace") as stream:
            for row in rows:
                print(json.dumps(row, ensure_ascii=False), file=stream)
        pattern = glob.escape(str(staged))
        table = connection.read_json(pattern, columns=columns, format="newline_delimited")
        write_table(table, path)


def _escape_formulas(table: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    cells = [
        rf"""regexp_replace("{name}", '{_FORMULA_PATTERN}', '''\1') AS "{name}" """
        if str(column_type) == "VARCHAR"
        else f'"{name}"'
        for name, column_type in zip(table.columns, table.types, strict=True)
    ]
    return table.project(", ".join(cells))


def _flatten_result(result: Result | ConceptServeError) -> list[dict[str, object]]:
    if isinstance(result, ConceptServeError):
        return [{"error": str(result)}]
    top = result.predictions[0]
    row: dict[str, object] = {"label": top.label, "probability": top.probability}
    row |= {"summary": result.summary, "bundle": result.model.bundle}
    if result.task == "multi_label":
        labels = [prediction.label for prediction in result.predicted_labels]
        row["predicted_labels"] = json.dumps(labels, ensure_ascii=False)
        if not labels:
            row |= {"label": None, "probability": None}
    elif result.task == "regression":
        row["value"] = top.value
        if result.target and result.target.index != top.index:
            row |= {"label": result.target.label, "value": result.target.logit}
    if novelty := result.novelty:
        row |= {"novelty": novelty.score, "unfamiliar": novelty.unfamiliar}
    if target := result.target:
        row |= target.model_dump(include={"logit", "baseline", "omitted", "unexplained"})
        row |= {"target": target.label, "versus": target.versus and target.versus.label}
    if result.not_explained == "failed":
        row["error"] = "The explanation failed."
    return [
        row
        | {"rank": rank, "concept": concept.name, "concept_id": concept.id}
        | concept.model_dump(include={"category", "model_labelled", "confidence", "contribution"})
        | dict(zip(("left", "top", "right", "bottom"), concept.box, strict=True))
        for rank, concept in enumerate(result.concepts, 1)
    ] or [row]
