"""Resolving class names to indices, and formatting unambiguous labels."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache

from conceptserve.core.errors import OptionError, format_suggestions
from conceptserve.core.options import CLASS_OPTIONS, Options

_MAX_DESCRIBED = 4


class ClassNames:
    """A model's classes, looked up by label, synonym or index."""

    def __init__(self, labels: Sequence[str], synonyms: Mapping[int, Sequence[str]]) -> None:
        self.labels, self.synonyms = labels, synonyms

    def get_index(self, name: str | int) -> int:
        """Return the index of the class `name`, or raise OptionError.

        An integer is an index. A string is a label or, failing that, a synonym, a WordNet id,
        `index:N`, `label:NAME` or an index in digits.
        """
        if not isinstance(name, str):
            if not 0 <= name < len(self.labels):
                last = len(self.labels) - 1
                raise OptionError(f"The model has no class {name}: its indices are 0 to {last}.")
            return int(name)
        if (index := self._find_by_name(name)) is not None:
            return index
        if name.startswith(("index:", "label:")):
            return self.parse_index(name)
        if name.isdecimal() and int(name) < len(self.labels):
            return int(name)
        suggestions = format_suggestions(name, self.labels)
        raise OptionError(f"The model has no class {name!r}.{suggestions}")

    def parse_index(self, text: str) -> int:
        """Return the index of the class in `text` (a flag, query or form), or raise OptionError.

        Text has no integer type, so `index:1` and `label:1` disambiguate. A bare number is
        rejected if it is one class's label and another's index.
        """
        if text.startswith("index:"):
            if not (digits := text.removeprefix("index:").strip()).isdecimal():
                raise OptionError(f"{text!r} is not an index: write it like index:0.")
            return self.get_index(int(digits))
        if text.startswith("label:"):
            if (match := self._find_by_name(label := text.removeprefix("label:"))) is None:
                suggestions = format_suggestions(label, self.labels)
                raise OptionError(f"No class has the label {label!r}.{suggestions}")
            return match
        resolved, digits = self.get_index(text), text.strip()
        if digits.isdecimal() and resolved != (index := int(digits)) and index < len(self.labels):
            raise OptionError(
                f"{text!r} is the label of class {resolved}, and also the index of the class "
                f"{self.labels[index]!r}. Write label:{digits} or index:{index}."
            )
        return resolved

    def resolve_options(self, options: Options, from_text: Collection[str] = ()) -> Options:
        """Return `options` with its classes as indices, or raise OptionError.

        `from_text` names the options that arrived as text, and so follow `parse_index`.
        """
        indices = {}
        for option in CLASS_OPTIONS:
            if isinstance(name := getattr(options, option), str) and option in from_text:
                indices[option] = self.parse_index(name)
            elif name is not None:
                indices[option] = self.get_index(name)
        return options.model_copy(update=indices) if indices else options

    def get_unique_label(self, index: int) -> str:
        """Return the label of class `index`, followed by the index if the label is not unique."""
        label = self.labels[index]
        return label if self._name_indexes[0][label] == {index} else f"{label} ({index})"

    def has_name(self, index: int, name: str) -> bool:
        """Return whether `name` is the label or a synonym of class `index`, singular or plural."""
        return _to_singular(name) in self._names_by_class[index]

    @cached_property
    def _names_by_class(self) -> list[set[str]]:
        return [
            {_to_singular(name) for name in (*label.split(","), *self.synonyms.get(index, ()))}
            for index, label in enumerate(self.labels)
        ]

    def _find_by_name(self, name: str) -> int | None:
        """Return the index of the class with the label or synonym `name`, if there is one."""
        keys = name, _normalize_name(name), _normalize_name(name)
        for table, key in zip(self._name_indexes, keys, strict=True):
            matches = sorted(table.get(key, ()))
            if len(matches) > 1:
                indices = " and ".join(map(str, matches))
                choices = " or ".join(map(self._describe_index, matches[:_MAX_DESCRIBED]))
                raise OptionError(f"{name!r} names the classes {indices}: give {choices}.")
            if matches:
                return matches[0]
        return None

    def _describe_index(self, index: int) -> str:
        """Identify class `index` by its neighbors, since label lists are grouped by topic."""
        neighbors = (i for i in (index - 1, index + 1) if 0 <= i < len(self.labels))
        return f"index:{index} (next to {' and '.join(repr(self.labels[i]) for i in neighbors)})"

    @cached_property
    def _name_indexes(self) -> list[dict[str, set[int]]]:
        exact, normalized, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
        for index, label in enumerate(self.labels):
            exact[label].add(index)
            normalized[_normalize_name(label)].add(index)
            for synonym in self.synonyms.get(index, ()):
                synonyms[_normalize_name(synonym)].add(index)
        return [exact, normalized, synonyms]


@lru_cache(maxsize=8192)
def _to_singular(name: str) -> str:
    return _normalize_name(name).removeprefix("a ").removeprefix("the ").removesuffix("s")


def _normalize_name(name: str) -> str:
    # macOS stores the accents in a directory name decomposed.
    name = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(name.replace("_", " ").replace("-", " ").split())
