"""A recipe's settings for its concept sources: their locations, and rules for their names."""

from collections.abc import Iterable
from typing import Literal

from pydantic import model_validator

from conceptserve.core.errors import RecipeError, format_suggestions
from conceptserve.core.records import Record
from conceptserve.methods.concept import DISCOVERED_CATEGORY, ConceptKey


class Source(Record):
    """The location of a data set, and the settings that its files do not state."""

    path: str
    """A data set in any known format, or the name of a built-in source such as `colours`."""
    format: str | None = None
    """A name in `registry.READERS`. By default the format is recognised from the files."""
    category: str | None = None
    """Default: `object` for regions. Concept directories use their parent's name."""
    first_id: Literal[0, 1] | None = None
    """The mask value of the first concept in the list, if the files are ambiguous."""
    ignore: tuple[int, ...] = ()
    """Mask values that mean "unlabelled", besides 255 and names such as background."""

    @model_validator(mode="before")
    @classmethod
    def _expand_path_shorthand(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class NameRules(Record):
    """A recipe's changes to concept names. A rule names a concept as `name` or `category/name`."""

    rename: dict[str, str] = {}
    merge: dict[str, tuple[str, ...]] = {}
    exclude: tuple[str, ...] = ()

    def translate(self, key: ConceptKey) -> ConceptKey | None:
        """Return the bundle's key for the data set concept `key`, or None if it is excluded."""
        spellings = (str(key), key.name)
        if any(spelling in self.exclude for spelling in spellings):
            return None
        for spelling in spellings:
            merged = (name for name, members in self.merge.items() if spelling in members)
            if name := self.rename.get(spelling) or next(merged, None):
                return ConceptKey(key.category, name)
        return key

    def assign_ids(self, keys: Iterable[ConceptKey]) -> dict[ConceptKey, str]:
        """Return the translated `keys` in sorted order, each with an id that survives renaming."""
        source_keys: dict[ConceptKey, set[ConceptKey]] = {}
        for key in keys:
            if target := self.translate(key):
                source_keys.setdefault(target, set()).add(key)
        groups = sorted(source_keys.items())
        return {key: (key if key in sources else min(sources)).id for key, sources in groups}

    def validate_names(self, keys: Iterable[ConceptKey]) -> None:
        """Raise RecipeError if a rule matches none of `keys`, or two rules name one concept."""
        known_names = {spelling for key in keys for spelling in (str(key), key.name)}
        members = [member for group in self.merge.values() for member in group]
        rule_names = [*self.rename, *members, *self.exclude]
        for name in rule_names:
            if name not in known_names and not name.startswith(f"{DISCOVERED_CATEGORY}/"):
                suggestions = format_suggestions(name, known_names)
                raise RecipeError(f"No data set has the concept {name!r}.{suggestions}")
            if rule_names.count(name) > 1:
                raise RecipeError(f"More than one rule renames, merges or excludes {name!r}.")
