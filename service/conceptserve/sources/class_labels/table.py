"""Class images given as a table of files and labels, as on Kaggle."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from conceptserve.core.errors import DataError
from conceptserve.images.files import has_image_suffix
from conceptserve.sources.image_paths import ImageIndex
from conceptserve.sources.tables import TABLE_SUFFIXES, normalize_column_name, read_table

LabelPredicate = Callable[[str], bool]
"""Returns whether a name is a label of the model."""

# Normalized headers, in order of precedence.
_LABEL_HEADERS = (
    *("label", "labels", "labelname", "classname", "class", "category", "target", "labelid"),
    *("classid", "classindex", "categoryid", "truelabel", "species", "breed", "diagnosis"),
    *("choice", "choices", "tags", "classes", "findinglabels"),
)
_FILE_HEADERS = ("file", "filename", "image", "imageid", "imagename", "path", "filepath")
_ROW_NUMBER_HEADERS = ("", "unnamed0", "indexlevel0")
# The columns that Label Studio adds to an export, and those that record a split.
_METADATA_HEADERS = (
    *("id", "annotationid", "annotator", "createdat", "updatedat", "leadtime"),
    *("isvalid", "fold", "split"),
)
_UNANNOTATED_HEADER = "Unlabeled"
"""Roboflow's indicator column for the images without an annotation."""

_POSITIVE_CELLS = frozenset({"1", "true", "yes"})
# A table uses one of these encodings throughout. Beside 0, a blank or -1 means "unknown".
_NEGATIVE_ENCODINGS = ({"0", "false", "no"}, {"-1"}, {""})
_INDICATOR_CELLS = _POSITIVE_CELLS.union(*_NEGATIVE_ENCODINGS)
_LIST_ITEM = re.compile(r"""'[^']*'|"[^"]*"|\d+""")


@dataclass(frozen=True)
class TableLabels:
    """The labels of a table, as they are written in it."""

    rows: list[tuple[Path, tuple[str, ...]]]
    """Each row's image and labels."""
    names: list[str]
    """Every label, including those whose indicator column contains only zeros."""


@dataclass(frozen=True)
class ClassTable:
    """A CSV, TSV or Parquet table whose column of image paths has been identified."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    image_directory: Path
    file_column: int
    candidates: list[list[Path]]
    """For each row, the images that its path could name."""

    @classmethod
    def read(cls, path: Path, image_directory: Path | None = None) -> Self:
        """Read the table `path`, or raise DataError. `image_directory` defaults to its parent."""
        if path.suffix.lower() not in TABLE_SUFFIXES | {".txt"}:
            raise DataError(f"{path} must be a directory, or a CSV, TSV or Parquet table.")
        directory = image_directory or path.parent
        index, rows = ImageIndex(directory), read_table(path)
        if len(rows) > 1 and _has_file_header(rows[1]):
            del rows[0]  # It only groups the columns of the header below it.
        # The header of an indicator column may equal the name of an image.
        is_image = (has_image_suffix(cell) or index.find_candidates([cell])[0] for cell in rows[0])
        has_header = _has_file_header(rows[0]) or not any(is_image)
        header = rows.pop(0) if has_header else [f"column {i + 1}" for i in range(len(rows[0]))]
        # Concatenated tables repeat their header.
        if not (rows := [row for row in rows if row != header]):
            raise DataError(f"{path} has no rows.")
        candidates = {
            column: index.find_candidates([row[column] for row in rows])
            for column in _select_data_columns(header)
            if column != _find_label_column(header)
        }
        # Row ids such as 1, 2, 3 may match 1.jpg, 2.jpg and 3.jpg by coincidence.
        with_suffixes = {
            column: images
            for column, images in candidates.items()
            if any(images) and any(has_image_suffix(row[column]) for row in rows)
        }
        file_column = _select_file_column(with_suffixes or candidates, header, path, directory)
        return cls(path, header, rows, directory, file_column, candidates[file_column])

    def get_images(self) -> list[Path]:
        """Return the image of each row that has a path."""
        return [self._get_image(i) for i, row in enumerate(self.rows) if row[self.file_column]]

    def parse_labels(
        self, is_label: LabelPredicate | None = None, multi_label: bool = False
    ) -> TableLabels:
        """Return each row's labels, or raise DataError.

        `is_label` recognizes the model's labels, if they are known. With `multi_label`, rows
        without a label are kept as negatives. Missing images are kept, for the bake to report.
        """
        names = [normalize_column_name(cell) for cell in self.header]
        is_known = is_label or (lambda name: False)
        known = {column for column, cell in enumerate(self.header) if is_known(cell)}
        columns = [c for c in _select_data_columns(self.header) if c != self.file_column]
        columns = [c for c in columns if c in known or names[c] not in _METADATA_HEADERS] or columns
        indicators = [c for c in columns if c in known or self._is_indicator_column(c)]
        is_indicator_table = len(indicators) > 1 or (multi_label and known & set(indicators))
        label_column = _find_label_column(self.header)
        if is_indicator_table and (label_column is None or label_column in known):
            row_labels = self._read_indicator_columns(indicators)
            label_names = [self.header[column] for column in indicators]
        elif label_column is not None or len(columns) == 1:
            label_column = columns[0] if label_column is None else label_column
            row_labels = self._split_label_column(label_column, is_label, multi_label)
            label_names = list(dict.fromkeys(name for labels in row_labels for name in labels))
        else:
            raise DataError(
                f"{self.path} has the columns {', '.join(self.header)}. Give the one that holds "
                "the classes the header `label`, or use one column of 0 and 1 for each label."
            )
        ignored = set() if is_known(_UNANNOTATED_HEADER) else {_UNANNOTATED_HEADER} & {*self.header}
        rows = [
            (self._get_image(row_index), tuple(name for name in labels if name not in ignored))
            for row_index, labels in enumerate(row_labels)
            if set(labels) - ignored
            or (multi_label and not labels and self.rows[row_index][self.file_column])
        ]
        if not any(labels for _, labels in rows):
            raise DataError(f"No row of {self.path} has a label.")
        return TableLabels(rows, [name for name in label_names if name not in ignored])

    def _is_indicator_column(self, column: int) -> bool:
        """Return whether `column` has only values such as 0 and 1, and is not entirely blank."""
        cells = {row[column] for row in self.rows}
        return any(cells) and all(_normalize_cell(cell) in _INDICATOR_CELLS for cell in cells)

    def _read_indicator_columns(self, columns: list[int]) -> list[tuple[str, ...]]:
        """Return, for each row, the headers of the `columns` that contain 1, or raise DataError."""
        cells = {row[column] for row in self.rows for column in columns}
        values = {cell: _normalize_cell(cell) for cell in cells}
        encodings = (codes for codes in _NEGATIVE_ENCODINGS if codes & set(values.values()))
        valid_values = _POSITIVE_CELLS.union(next(encodings, ()))
        for row_number, row in enumerate(self.rows, 1):
            for column in columns:
                if values[row[column]] not in valid_values:
                    raise DataError(
                        f"Column {self.header[column]!r} of {self.path} has the value "
                        f"{row[column]!r} in data row {row_number}; expected 0 or 1. Remove the "
                        "rows with unknown labels."
                    )
        positives = {cell for cell, value in values.items() if value in _POSITIVE_CELLS}
        return [tuple(self.header[c] for c in columns if row[c] in positives) for row in self.rows]

    def _split_label_column(
        self, column: int, is_label: LabelPredicate | None, multi_label: bool
    ) -> list[tuple[str, ...]]:
        # Labels separated by unquoted delimiters overflow into columns that have no header.
        overflows = multi_label and not any(self.header[column + 1 :])
        cells_by_row = [row[column : None if overflows else column + 1] for row in self.rows]
        distinct_cells = {cell for cells in cells_by_row for cell in cells}
        labels = {cell: _split_labels(cell, is_label) for cell in distinct_cells}
        return [tuple(name for cell in cells for name in labels[cell]) for cells in cells_by_row]

    def _get_image(self, row_index: int) -> Path:
        cell, images = self.rows[row_index][self.file_column], self.candidates[row_index]
        if len(images) < 2:
            return images[0] if images else self.image_directory / cell
        # Among images of the same name, train.csv refers to those in train/ or train_images/.
        split = re.split(r"[\W_]", self.path.stem.lower())[0]
        matches = [p for p in images if re.split(r"[\W_]", p.parent.name.lower())[0] == split]
        if len(matches) != 1:
            raise DataError(
                f"{cell!r} in {self.path} could be {images[0]} or {images[1]}. Set --images to "
                "the image directory, or write longer paths in the table."
            )
        return matches[0]


def _has_file_header(row: list[str]) -> bool:
    return normalize_column_name(row[0]) in _FILE_HEADERS and not any(map(has_image_suffix, row))


def _select_data_columns(header: list[str]) -> list[int]:
    """Return the indices of the columns that are not row numbers."""
    names = map(normalize_column_name, header)
    columns = [column for column, name in enumerate(names) if name not in _ROW_NUMBER_HEADERS]
    return columns if len(columns) > 1 else list(range(len(header)))


def _find_label_column(header: list[str]) -> int | None:
    names = [normalize_column_name(cell) for cell in header]
    return next((names.index(name) for name in _LABEL_HEADERS if name in names), None)


def _select_file_column(
    matches: dict[int, list[list[Path]]], header: list[str], table: Path, directory: Path
) -> int:
    """Return the column in `matches` that resolves to the most distinct images."""
    counts = {i: len({images[0] for images in rows if images}) for i, rows in matches.items()}
    if not (max_count := max(counts.values(), default=0)):
        raise DataError(f"No column of {table} names images in {directory}. Set --images DIR.")
    column, *tied_columns = (i for i, count in counts.items() if count == max_count)
    if conflict := next((i for i in tied_columns if matches[i] != matches[column]), None):
        raise DataError(
            f"The columns {header[column]!r} and {header[conflict]!r} of {table} both name images. "
            "Remove the one that is not the model's input."
        )
    return column


def _split_labels(cell: str, is_label: LabelPredicate | None) -> tuple[str, ...]:
    """Return the labels in `cell`: one label, a JSON or Python list, or a delimited list.

    A cell that is itself a label is never split. Commas and spaces occur inside labels, so they
    separate labels only if `is_label` is given.
    """
    if not cell:
        return ()
    if is_label and is_label(cell):
        return (cell,)
    if (labels := _parse_list(cell)) is not None:
        return labels
    for delimiter in "|;," if is_label else "|;":
        if delimiter in cell:
            return tuple(filter(None, map(str.strip, cell.split(delimiter))))
    return (is_label and _split_words(cell.split(), is_label)) or (cell,)


def _split_words(words: list[str], is_label: LabelPredicate) -> tuple[str, ...]:
    """Join consecutive `words` into the longest labels. Return () if some word is in no label."""
    labels = []
    while words:
        length = next((n for n in range(len(words), 0, -1) if is_label(" ".join(words[:n]))), 0)
        if not length:
            return ()
        labels.append(" ".join(words[:length]))
        words = words[length:]
    return tuple(labels)


def _parse_list(cell: str) -> tuple[str, ...] | None:
    """Parse `["a", "b"]`, NumPy's `['a' 'b']` or Label Studio's `{"choices": ["a", "b"]}`."""
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        return None
    if cell[0] == "[" and not _LIST_ITEM.sub("", cell[1:-1]).strip():
        # NumPy prints no commas, and Python would concatenate adjacent string literals.
        cell = f"[{','.join(_LIST_ITEM.findall(cell))}]"
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, dict):
        value = value.get("choices")
    if not isinstance(value, list | tuple | set):
        return None
    return tuple(str(label).strip() for label in value)


def _normalize_cell(cell: str) -> str:
    """Return `cell` in lower case, and a number in its shortest form: `1.0` and `1,0` are `1`."""
    try:
        return f"{float(cell.replace(',', '.')):g}"
    except ValueError:
        return cell.lower()
