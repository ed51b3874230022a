"""Reading the lists of class names that come with data sets and models."""

import ast
import csv
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from conceptserve.core.errors import DataError
from conceptserve.core.text import normalize_name, read_json, read_text
from conceptserve.sources.tables import normalize_column_name, read_yaml, split_rows

Color = tuple[int, int, int]

# Normalized headers and JSON keys, in order of precedence.
_NAME_KEYS = (
    *("name", "classname", "labelname", "categoryname", "displayname", "label", "class"),
    *("category", "names", "classnames", "labelnames", "labels", "classes", "categories", "title"),
)
_ID_KEYS = (
    *("index", "classindex", "labelindex", "idx", "classidx", "id", "classid", "labelid"),
    *("categoryid", "pixelvalue", "value", "number", "no", "label", "class"),
)
_LIST_KEYS = ("id2label", "names", "classnames", "labels", "classes", "categories", "label2id")

_ID_AND_NAME = re.compile(r"(\d+)(\s*[:,;=\t]\s*|[.)]\s+|\s+-\s+|\s+)(\S.*)")
_MEASUREMENT_UNIT = re.compile(
    r"([mck]m|[µμu]m|inch(es)?|ft|[mk]g|lbs?|oz|[mc]l|cents?|euros?|dollars?|years?|months?"
    r"|days?|stars?|degrees?|mph|pins?)\b|[gmlvwx%] ",
    re.IGNORECASE,
)
_RGB = r"\d{1,3}[ ,]+\d{1,3}[ ,]+\d{1,3}"
_COLOR_LINE_PATTERNS = (
    re.compile(rf"(?P<name>.+?):(?P<color>{_RGB}|):[^:]*:[^:]*"),  # CVAT's labelmap.txt
    re.compile(
        rf"(?P<id>\d+)[\s:]+(?!{_MEASUREMENT_UNIT.pattern})(?P<name>\S.*?)\s+(?P<color>{_RGB})"
    ),
    re.compile(rf"(?P<color>{_RGB})\s+(?P<name>\D.*)"),  # CamVid
    re.compile(rf"(?P<name>[^,;\t]+?)(:\s*|\s+)(?P<color>{_RGB})"),
)
_CODE_LINE = re.compile(r'[A-Za-z"][\s:=]+[{\[]$|^\[?\{"|^names:|^```')
_NUMBERING_HINT = "Write each line as an id, a colon and a name, like `0: 10 mm bolt`."


@dataclass(frozen=True)
class NameList:
    path: Path
    names: dict[int, str]
    has_ids: bool
    """Whether the file states the ids. Otherwise they are 0-based indices."""
    colors: dict[int, Color] = field(default_factory=dict)
    """Each class's mask color, if the file gives one."""
    header: str | None = None
    """A first line such as `label` that was parsed as a header, but could be a name."""


class _NameEntry(NamedTuple):
    name: str
    id: int | None = None
    color: Color | None = None


def read_labels(path: Path) -> list[str]:
    """Return the class names in `path` in the order of a model's outputs, or raise DataError."""
    names = read_names(path).names
    ids = sorted(names)
    if ids == list(range(1, len(ids) + 1)) and len(ids) > 9:
        raise DataError(
            f"The ids in {path} start at 1, so they are not the model's indices. If they are the "
            "names of its training directories, ImageFolder ordered them 1, 10, 2. List the names "
            "in the order of the model's outputs, or number them from 0."
        )
    if ids[0] not in (0, 1) or ids != list(range(ids[0], ids[0] + len(ids))):
        raise DataError(
            f"The indices in {path} must run from 0 without a gap. If the numbers are part of the "
            f"names, add the indices. {_NUMBERING_HINT}"
        )
    return [names[class_id] for class_id in ids]


def read_names(path: Path) -> NameList:
    """Read a name list from the text, CSV, JSON or YAML file at `path`, or raise DataError."""
    if path.suffix.lower() == ".json":
        return parse_names(read_json(path), path)
    if path.suffix.lower() in (".yaml", ".yml"):
        return parse_names(read_yaml(path), path)
    text = read_text(path)
    if text.lstrip().startswith(("[", "{")):
        # The repr of a Python list or dict. A name such as [UNK] fails to parse and falls through.
        with suppress(ValueError, SyntaxError, TypeError):
            return parse_names(ast.literal_eval(text.strip()), path)
    numbered_lines = _strip_comments(text, path)
    lines = [line for _, line in numbered_lines if line]
    if not lines:
        raise DataError(f"{path} has no names.")
    if code_line := next(filter(_CODE_LINE.search, lines), None):
        raise DataError(f"{path} is not a list of names: it has the line {code_line!r}.")
    header = None
    if len(lines) > 1 and normalize_column_name(lines[0]) in _NAME_KEYS:
        header = lines.pop(0)
    elif len(lines) > 1 and _is_id_and_name_header(lines[0]):
        del lines[0]
    entries = _parse_color_lines(lines) or _parse_table(lines, path) or _parse_lines(lines, path)
    name_list = _build_name_list(entries, path)
    empty_line = next((line_number for line_number, line in numbered_lines if not line), None)
    if empty_line and not (name_list.has_ids or name_list.colors):
        raise DataError(
            f"Line {empty_line} of {path} is empty, so the ids of the following names are "
            "ambiguous. Remove it, or give it a name."
        )
    return name_list if name_list.has_ids else replace(name_list, header=header)


def parse_names(data: object, path: Path) -> NameList:
    """Parse `data`, loaded from the JSON or YAML file `path`: a list, or a map to or from ids."""
    if isinstance(data, list):
        return _build_name_list([_parse_entry(item, path) for item in data], path)
    if isinstance(data, dict):
        items = data.items()
        lists = {normalize_column_name(str(k)): v for k, v in items if isinstance(v, dict | list)}
        if key := _select_key(_LIST_KEYS, lists):
            return parse_names(lists[key], path)
        has_integer_values = all(isinstance(value, int) for value in data.values())
        if all(str(key).isdecimal() for key in data) and not has_integer_values:
            entries = [_parse_entry(value, path)._replace(id=int(key)) for key, value in items]
            return _build_name_list(entries, path)
        if all(str(value).isdecimal() for value in data.values()):
            return _build_name_list([_NameEntry(str(name), int(i)) for name, i in items], path)
    raise DataError(f"{path} must hold a list of names, or map indices to names.")


def _is_id_and_name_header(line: str) -> bool:
    words = [normalize_column_name(word) for word in line.split(" ")]
    return len(words) == 2 and line[0].isalpha() and words[0] in _ID_KEYS and words[1] in _NAME_KEYS


def _select_key(preferred: Sequence[str], available: Container[str]) -> str | None:
    return next((key for key in preferred if key in available), None)


def _parse_entry(item: object, path: Path) -> _NameEntry:
    """Parse one class from `item`: a name, a mapping or a pair."""
    if isinstance(item, str | int | float):
        return _NameEntry(str(item))
    if isinstance(item, list | tuple) and item and isinstance(item[-1], str):
        # TorchServe's index_to_name.json pairs each name with a WordNet id.
        return _NameEntry(item[-1], item[0] if isinstance(item[0], int) else None)
    if isinstance(item, dict):
        values = {normalize_column_name(str(k)): str(v) for k, v in item.items() if v is not None}
        if entries := _parse_named_columns(list(values), [list(values.values())], path):
            return entries[0]
    raise DataError(f'{path} has the entry {item!r:.80}, which has no "name".')


def _build_name_list(entries: list[_NameEntry], path: Path) -> NameList:
    if not entries:
        raise DataError(f"{path} has no names.")
    has_ids = any(entry.id is not None for entry in entries)
    names, colors = {}, {}
    for index, entry in enumerate(entries):
        class_id = entry.id if has_ids else index
        if class_id is None:
            raise DataError(f"{path} gives ids to some names, but not to {entry.name!r}.")
        if class_id in names:
            raise DataError(f"{path} gives the same id, {class_id}, to two names.")
        if not (name := normalize_name(entry.name)):
            raise DataError(f"{path} has no name for the id {class_id}.")
        names[class_id] = name
        if entry.color:
            colors[class_id] = entry.color
    return NameList(path, names, has_ids, colors)


def _strip_comments(text: str, path: Path) -> list[tuple[int, str]]:
    """Return (line number, line) for each line of `text` that is not a comment.

    Empty lines are kept unless adjacent to a comment. Excel's `sep=;` line counts as a comment.
    """
    lines = [line.strip() for line in text.rstrip().split("\n")]
    comments = {i for i, line in enumerate(lines) if re.match(r"#\s|##|//\s|sep=.$", line)}
    if comments:
        comments |= {i for i, line in enumerate(lines) if line == "#"}
    content = [i for i, line in enumerate(lines) if line and not line.startswith(("#", "// "))]
    has_ids = all(_ID_AND_NAME.fullmatch(lines[i]) for i in content)
    for i, line in enumerate(lines):
        # "#10 screw" is a name, and so is every line of a list of hashtags.
        if not content or i in comments or not re.match("#" if has_ids else r"#[^\W\d]", line):
            continue
        if i > content[0] and not has_ids:
            raise DataError(
                f"Line {i + 1} of {path}, {line!r}, could be a comment or a name. Put a space "
                f"after the # of a comment. If it is a name: {_NUMBERING_HINT}"
            )
        comments.add(i)
    numbered_lines = [
        (i + 1, re.sub(r"\s+#\s+[^\d\s].*", "", line))
        for i, line in enumerate(lines)
        if i not in comments and (line or not comments & {i - 1, i + 1})
    ]
    while numbered_lines and not numbered_lines[-1][1]:
        del numbered_lines[-1]
    return numbered_lines


def _parse_color(text: str) -> Color | None:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
    elif re.fullmatch(_RGB, text := text.strip("()[] ")):
        red, green, blue = map(int, re.findall(r"\d+", text))
    else:
        return None
    return red, green, blue


def _parse_color_lines(lines: list[str]) -> list[_NameEntry] | None:
    """Parse non-CSV `lines` that give each name a color. Return None if no pattern matches all."""
    for pattern in _COLOR_LINE_PATTERNS:
        rows = [match.groupdict() for line in lines if (match := pattern.fullmatch(line))]
        if len(rows) == len(lines):
            return [
                _NameEntry(r["name"], int(r["id"]) if "id" in r else None, _parse_color(r["color"]))
                for r in rows
            ]
    return None


def _parse_table(lines: list[str], path: Path) -> list[_NameEntry] | None:
    """Parse `lines` as a table. Return None if their delimiters are part of the names."""
    try:
        rows = split_rows("\n".join(lines))
    except csv.Error:
        return None
    if not rows or len(rows[0]) < 2:
        return None
    # Rows with a single cell are titles above the header.
    start = next((i for i, row in enumerate(rows[:-1]) if sum(map(bool, row)) > 1), None)
    if start is not None and not any(map(str.isdecimal, rows[start])):
        header = [normalize_column_name(cell) for cell in rows[start]]
        if entries := _parse_named_columns(header, rows[start + 1 :], path, is_header=start == 0):
            return entries
    return _parse_unnamed_columns(rows, lines, path)


def _parse_named_columns(
    header: list[str], rows: list[list[str]], path: Path, is_header: bool = True
) -> list[_NameEntry] | None:
    """Parse `rows` by the column names in `header`. Return None if there is no name column.

    If `header` is not the file's first line (`is_header` is False), a numeric column is required.
    """
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    numeric = {key for key, cells in columns.items() if all(map(_is_integer, cells))}
    name_key = _select_key(_NAME_KEYS, columns.keys() - numeric) or _select_key(_NAME_KEYS, columns)
    # pandas writes its index without a header.
    id_key = _select_key((*_ID_KEYS, ""), numeric - {name_key or "?"})
    if name_key is None or not (is_header or numeric):
        return None
    if id_key is None and (key := _select_key(_ID_KEYS, columns.keys() - {name_key})):
        invalid = [cell for cell in columns[key] if not _is_integer(cell)]
        if len(invalid) < len(rows):
            raise DataError(f"{path} has {invalid[0]!r} in its column {key!r}, which is not an id.")
    rgb = next((k for k in ("rgb", ("red", "green", "blue")) if numeric.issuperset(k)), None)
    color_key = _select_key(("color", "colour", "rgb", "colorrgb", "hex"), columns)
    color_keys = list(rgb or ([color_key] if color_key else []))
    entries = []
    for i, name in enumerate(columns[name_key]):
        class_id = None if id_key is None else int(float(columns[id_key][i]))
        color = _parse_color(" ".join(columns[key][i] for key in color_keys))
        entries.append(_NameEntry(name, class_id, color))
    return entries


def _is_integer(cell: str) -> bool:
    # pandas writes 1 as 1.0 if its column has an empty cell.
    return cell.removeprefix("-").removesuffix(".0").isdecimal()


def _parse_unnamed_columns(
    rows: list[list[str]], lines: list[str], path: Path
) -> list[_NameEntry] | None:
    """Parse `rows` whose header is absent or unknown. Exactly one column must contain text."""

    def is_text(cell: str) -> bool:
        return not (re.fullmatch(r"-?\d+(\.\d+)?", cell) or _parse_color(cell))

    if len(rows) > 2 and all(rows[0]) and all(map(is_text, rows[0])):
        rows = rows[1:]
    if not all(all(row) for row in rows):
        return None
    columns = list(zip(*rows, strict=True))
    text_columns = [i for i, cells in enumerate(columns) if any(map(is_text, cells))]
    ambiguity_error = DataError(
        f"{path} has rows such as {lines[-1]!r}, and it is unclear which column holds the names. "
        "Add a header that calls the columns `id` and `name`."
    )
    if len(text_columns) != 1:
        # "tench, Tinca tinca" is one name, with or without an id before it.
        if len(text_columns) == len(columns) or len(columns) == 2 or ", " in lines[-1]:
            return None
        raise ambiguity_error
    (index,) = text_columns
    before, names, after = columns[:index], columns[index], columns[index + 1 :]
    if len(columns) == 2 and before:
        return None if len(rows) == len(lines) else _parse_lines(lines[1:], path)
    color_columns = before[-3:] if len(before) > 2 else after[-3:] if before else after[:3]
    colors = [_parse_color(" ".join(cells)) for cells in zip(*color_columns, strict=True)]
    ids = before[0] if len(before) in (1, 4) else None
    if ids is None and len(columns) == 2 and all(map(str.isdecimal, after[0])):
        min_id = min(map(int, after[0]))
        if min_id <= 1 and len(set(names)) == len(names):
            ids = after[0]
    if not (all(map(_is_integer, ids)) if ids else all(colors) and len(columns) in (2, 4)):
        raise ambiguity_error
    class_ids = [int(float(cell)) for cell in ids] if ids else [None] * len(names)
    return list(map(_NameEntry, names, class_ids, colors))


def _parse_lines(lines: list[str], path: Path) -> list[_NameEntry]:
    """Parse a name from each of `lines`, after an id if every line has one."""
    if sum(bool(re.search(rf"[:,;\t]{_RGB}\b", line)) for line in lines) > len(lines) / 2:
        raise DataError(
            f"{path} has a colour on most lines, but they are not all of one form. Write every "
            "line like `0,crack,255,0,0` or, as CVAT does, like `crack:255,0,0::`."
        )
    matches = [match for line in lines if (match := _ID_AND_NAME.fullmatch(line))]
    if len(matches) <= len(lines) / 2 or _has_numeric_name_prefixes(matches, path):
        return [_NameEntry(_strip_quotes(line)) for line in lines]
    if len(matches) < len(lines):
        line = next(filterfalse(_ID_AND_NAME.fullmatch, lines))
        # Above ids that start at 0, a line without one can only be a header.
        if line != lines[0] or len(matches) < len(lines) - 1 or int(matches[0][1]):
            raise DataError(f"{path} has ids on most lines, but not on {line!r}. {_NUMBERING_HINT}")
    return [_NameEntry(_strip_quotes(match[3]), int(match[1])) for match in matches]


def _has_numeric_name_prefixes(matches: list[re.Match[str]], path: Path) -> bool:
    """Distinguish the name `10 mm bolt` from the id in `10 bolt`. Raise DataError if ambiguous."""
    if all(match[2] in (":", ",") and match[3][0].isdigit() for match in matches):
        # "1:18 scale" and "1,000 yen" are names, unless the leading numbers enumerate the lines.
        return sorted(int(match[1]) for match in matches) != list(range(len(matches)))
    if any(match[2].strip(" ") for match in matches):
        return False
    names = [normalize_name(match[3]) for match in matches]
    if all(map(_MEASUREMENT_UNIT.match, names)) or len(set(names)) == 1 < len(names):
        return True
    if len(set(names)) < 0.8 * len(names) or len({match[1] for match in matches}) < len(matches):
        raise DataError(
            f"The lines of {path}, such as {matches[-1][0]!r}, start with numbers that could be "
            f"ids or part of the names. {_NUMBERING_HINT}"
        )
    return False


def _strip_quotes(name: str) -> str:
    """Remove the quotes and trailing delimiters that a spreadsheet or a program adds to `name`."""
    name = name.rstrip(",;") or name
    if quoted := re.fullmatch(r"""(["'])(.+)\1""", name):
        return quoted[2].replace('""', '"')
    return name
