"""Word lists: the built-in vocabulary, and users' own files."""

import csv
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from conceptserve.core.errors import DataError
from conceptserve.core.text import normalize_name, read_text
from conceptserve.methods.annotation.colors import COLORS
from conceptserve.methods.concept import DISCOVERED_CATEGORY, MAX_NAME_LENGTH, Concept, ConceptKey

BUILTIN_VOCABULARY = "everyday"
"""Selects the built-in vocabulary wherever the path of a word list is accepted."""
ANIMAL_CATEGORY = "animal"
SCENE_CATEGORY = "scene"
MARK_CATEGORY = "mark"
"""The category of the built-in words for things that cause shortcuts."""
PATTERN_CATEGORIES = ("texture", MARK_CATEGORY)
"""The categories that describe the appearance of a surface rather than its identity."""
SURFACE_CATEGORIES = ("material", *PATTERN_CATEGORIES)
DETAIL_CATEGORIES = ("part", *SURFACE_CATEGORIES)
"""The categories that describe a part or the surface of a thing, and not a whole thing."""
MAX_WORDS = 10_000
DEFAULT_LABELLER = "google/siglip-base-patch16-224"

_DEFAULT_CATEGORY = "concept"
_ARTICLE = re.compile(r"^(an?|the) ", re.IGNORECASE)
_PHRASE_COLUMN = re.compile(r"(word|phrase|concept|name)s?")
_NumberedLine = tuple[int, str]
_PhraseEntry = tuple[int, str, str]
"""The line number, the phrase, and its category (empty if there is none)."""


class Word(NamedTuple):
    """A phrase that the labeller scores."""

    name: str
    category: str
    phrase: str
    """The labeller's prompt, also used in summaries: "a beak" for the name "beak"."""
    is_custom: bool = False
    """Whether the user supplied it."""

    def to_concept(self) -> Concept:
        key = ConceptKey(self.category, self.name)
        return Concept(id=key.id, **key._asdict(), phrase=self.phrase, model_labelled=True)


class DetailGroup(NamedTuple):
    """The names of built-in words for one kind of thing, and for the details that it can have."""

    wholes: list[str]
    details: list[str]


def normalize_phrase(phrase: str) -> str:
    """Return the comparison key of `phrase`: case-folded, and without a leading article."""
    return _ARTICLE.sub("", phrase).casefold()


def get_artifact_path(name: str) -> Path:
    return Path(str(resources.files("conceptserve.artifacts") / name))


@cache
def load_builtin_words() -> tuple[Word, ...]:
    entries = _read_entries(get_artifact_path(f"{BUILTIN_VOCABULARY}.txt"), set())
    return tuple(Word(_ARTICLE.sub("", text), category, text) for text, category in entries)


@cache
def load_detail_groups() -> tuple[DetailGroup, ...]:
    tables = tomllib.loads(read_text(get_artifact_path("details.toml")))
    return tuple(DetailGroup(**table) for table in tables.values())


@cache
def load_hypernyms() -> dict[str, list[str]]:
    """Map the name of each general built-in word to the names of the words that it includes."""
    return tomllib.loads(read_text(get_artifact_path("hypernyms.toml")))


@cache
def _index_builtin_words() -> dict[str, Word]:
    return {normalize_phrase(word.name): word for word in load_builtin_words()}


def get_concept_phrase(key: ConceptKey) -> str | None:
    """Return the phrase for the concept `key` in a summary, or None to use its name."""
    if key in COLORS:
        return f"the colour {key.name}"
    if key.category == "texture" and key.name.endswith(("ed", "y")):
        return f"a {key.name} pattern"
    builtin = _index_builtin_words().get(key.name)
    return builtin.phrase if builtin and builtin.phrase != key.name else None


def create_custom_word(text: str, category: str = "") -> Word:
    """Create a user's word named `text`. A built-in word supplies its category and article."""
    builtin = _index_builtin_words().get(normalize_phrase(text))
    phrase = builtin.phrase if builtin and text == builtin.name else text
    default_category = builtin.category if builtin else _DEFAULT_CATEGORY
    return Word(text, category or default_category, phrase, is_custom=True)


def get_word_category(concept: Concept) -> str:
    """Return the built-in category of the head word in the name of `concept`, or else its own."""
    builtin = _index_builtin_words().get(normalize_phrase(concept.name))
    return concept.word_category or (builtin.category if builtin else concept.category)


def is_mark(concept: Concept) -> bool:
    """Return whether `concept` belongs to MARK_CATEGORY, by its category or by its name."""
    return MARK_CATEGORY in (concept.category, get_word_category(concept))


def read_words(path: Path) -> list[Word]:
    """Read one phrase per line from `path`. docs/words.md describes the syntax for categories."""
    entries = _read_entries(path, {entry.category for entry in load_builtin_words()})
    if not entries:
        raise DataError(f"{path} has no words: write one phrase on each line.")
    if len(entries) > MAX_WORDS:
        raise DataError(f"{path} has {len(entries)} phrases; the limit is {MAX_WORDS}.")
    return deduplicate_words(create_custom_word(*entry) for entry in entries)


def deduplicate_words(words: Iterable[Word]) -> list[Word]:
    """Return `words` without later duplicates that differ only in case or in their article."""
    unique: dict[str, Word] = {}
    for word in words:
        unique.setdefault(normalize_phrase(word.name), word)
    return list(unique.values())


def _read_entries(path: Path, known_categories: set[str]) -> list[tuple[str, str]]:
    """Return (phrase, category) for each entry in `path`. A missing category is empty."""
    lines = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip(" ")
        if normalize_name(line.strip(",;")) and not line.startswith(("#", "```")):
            lines.append((line_number, line))
    table = _parse_table_entries(lines)
    entries = _parse_list_entries(lines, known_categories) if table is None else table
    for line_number, text, category in entries:
        is_too_long = max(len(text), len(category)) > MAX_NAME_LENGTH
        if not text or is_too_long or not (text + category).isprintable():
            raise DataError(
                f"Line {line_number} of {path} is not a phrase of 1 to {MAX_NAME_LENGTH} "
                "printable characters."
            )
        if category == DISCOVERED_CATEGORY:
            raise DataError(f"{path}: the category {category!r} is reserved for discovery.")
    return [(text, category) for _, text, category in entries]


def _parse_table_entries(lines: list[_NumberedLine]) -> list[_PhraseEntry] | None:
    """Parse the `lines` below a header with phrase and category columns, or else return None."""
    for index, (_, line) in enumerate(lines):
        delimiter = _detect_delimiter(line)
        header = [cell.lower() for cell in _split_cells(line, delimiter)]
        if "category" in header and (column := next(filter(_PHRASE_COLUMN.fullmatch, header), "")):
            entries = []
            for line_number, data_line in lines[index + 1 :]:
                row = dict(zip(header, _split_cells(data_line, delimiter), strict=False))
                entries.append((line_number, row.get(column, ""), row.get("category", "")))
            return entries
    return None


def _parse_list_entries(lines: list[_NumberedLine], categories: set[str]) -> list[_PhraseEntry]:
    if lines and _PHRASE_COLUMN.fullmatch(lines[0][1].lower()):
        lines = lines[1:]
    rows = [[*filter(None, _split_cells(line, _detect_delimiter(line)))] for _, line in lines]
    # A phrase may contain a comma, so the last cell is a category only if known or repeated.
    counts = Counter(cells[-1] for cells in rows if len(cells) > 1)
    categories = categories | {cell for cell, count in counts.items() if count > 1}
    entries, heading = [], ""
    for (line_number, line), cells in zip(lines, rows, strict=True):
        if line[0] == "[" and line[-1] == "]":
            heading = normalize_name(line[1:-1])
        elif len(cells) > 1 and ("\t" in line or cells[-1] in categories):
            entries.append((line_number, ", ".join(cells[:-1]), cells[-1]))
        else:
            phrase = cells[0] if len(cells) == 1 else normalize_name(line)
            entries.append((line_number, phrase, heading))
    return entries


def _detect_delimiter(line: str) -> str:
    return next((delimiter for delimiter in "\t;" if delimiter in line), ",")


def _split_cells(line: str, delimiter: str) -> list[str]:
    (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [normalize_name(cell) for cell in cells]
