"""Pydantic support: the base record, validation messages, and the metadata of bake settings."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from conceptserve.core.errors import ConceptServeError


class Record(BaseModel):
    """An immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def validate[ModelT: BaseModel](
    model: type[ModelT], values: Any, error_type: type[ConceptServeError], strict: bool = False
) -> ModelT:
    """Build `model` from `values`, or raise `error_type` with one clause per invalid field."""
    try:
        return model.model_validate(values, strict=strict or None)
    except ValidationError as error:
        raise error_type(describe_validation_error(error)) from None


def describe_validation_error(error: ValidationError) -> str:
    """Summarize the first five failures in `error` on one line, without the input values."""
    clauses = []
    for details in error.errors()[:5]:
        location = ".".join(str(part) for part in details["loc"])[:200]
        message = "unknown key" if details["type"] == "extra_forbidden" else details["msg"]
        message = message.removeprefix("Value error, ")
        clauses.append(f"{location}: {message}" if location else message)
    return "; ".join(clauses)


class Scope(Enum):
    """What a setting depends on. `bake --from` inherits it only if that is unchanged."""

    DATA = auto()
    ARCHITECTURE = auto()
    WEIGHTS = auto()
    RUN = auto()
    """Never inherited."""


class SettingKind(Enum):
    """The form of a setting's value."""

    VALUE = auto()
    PATH = auto()
    """A local path or a URL."""
    PATHS = auto()
    """One or more entries. An entry is a path, a URL or a table with the key `path`."""
    TABLE = auto()
    """A mapping. An override replaces only the keys that it has."""


@dataclass(frozen=True)
class Setting:
    """`Annotated` metadata for a field of `BakeConfig`: its flag, keyword and inheritance."""

    scope: Scope
    description: str
    kind: SettingKind = SettingKind.VALUE
    has_flag: bool = True
    argument_type: str | None = None
    """The keyword's annotation, if it accepts more types than `kind` and the field imply."""
    data_keys: frozenset[str] = frozenset()
    """The keys of a table that have `Scope.DATA` instead of `scope`."""
    run_values: tuple[object, ...] = ()
    """The values that have `Scope.RUN` instead of `scope`."""


def get_settings(model: type[BaseModel]) -> dict[str, Setting]:
    """Return the `Setting` of each field of `model` that has one, by field name."""
    return {
        name: metadata
        for name, field in model.model_fields.items()
        for metadata in field.metadata
        if isinstance(metadata, Setting)
    }


def map_paths(
    model: type[BaseModel], values: Mapping[str, Any], convert: Callable[[str], str]
) -> dict[str, Any]:
    """Return `values`, keyed by the fields of `model`, with `convert` applied to every path."""

    def convert_entry(entry: object) -> object:
        if isinstance(entry, Mapping) and "path" in entry:
            return {**entry, "path": convert_entry(entry["path"])}
        is_path = isinstance(entry, str | os.PathLike) and entry != ""
        return convert(os.fspath(entry)) if is_path else entry  # type: ignore[call-overload]

    converted = dict(values)
    for name, setting in get_settings(model).items():
        if name not in values or setting.kind not in (SettingKind.PATH, SettingKind.PATHS):
            continue
        if setting.kind is SettingKind.PATHS and isinstance(values[name], list | tuple):
            converted[name] = [convert_entry(entry) for entry in values[name]]
        else:
            converted[name] = convert_entry(values[name])
    return converted
