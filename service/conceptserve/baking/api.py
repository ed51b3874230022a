"""`conceptserve.bake`, the Python form of the bake command."""

import inspect
import textwrap
from inspect import Parameter
from typing import Any

from conceptserve.baking.config.settings import SETTINGS, BakeConfig, describe_setting
from conceptserve.baking.pipeline import run_pipeline
from conceptserve.baking.planning import create_plan
from conceptserve.bundle.storage import Bundle, ensure_output_is_empty
from conceptserve.core.records import SettingKind
from conceptserve.models.loading import ModelSource

_TYPE_BY_KIND = {
    SettingKind.PATH: "str | PathLike",
    SettingKind.PATHS: "str | PathLike | Sequence[str | PathLike]",
    SettingKind.TABLE: "Mapping",
}
_PYTHON_ONLY_NOTES = {
    "model": "A module is left as it was.",
    "head": "Or a list of them.",
    "labels": "Or the list of names itself.",
    "transform": "Or the transform itself.",
    "concepts": "An entry may be a mapping with `path`, `category` and a recipe's other keys.",
    "classes": "Or an `ImageFolder`, or any dataset of (image, label).",
    "labeller": "Or the keys of a recipe's [labeller].",
}


def bake(model: ModelSource | None = None, **settings: Any) -> Bundle:
    """Learn a model's concepts, and write them to a new bundle.

    An argument that is None takes its value from `recipe` or `previous`, and otherwise has the
    default that is given here. The empty string restores that default.

    Args:
    {arguments}

    Returns:
        The new bundle, which `Explainer.load` accepts.

    Raises:
        ConceptServeError: Names what is wrong with the model, the data or the settings.
    """
    _SIGNATURE.bind(model, **settings)
    ensure_output_is_empty(out := settings.pop("out"))
    return run_pipeline(create_plan(model, **settings), out)


class _TypeName(str):
    """An annotation that `help` prints without quotes."""

    __repr__ = str.__str__


def _create_parameter(name: str) -> Parameter:
    setting = SETTINGS[name]
    field_type = inspect.formatannotation(BakeConfig.model_fields[name].annotation)
    type_name = setting.argument_type or _TYPE_BY_KIND.get(setting.kind) or field_type
    if name == "out":
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=_TypeName(type_name))
    kind = Parameter.POSITIONAL_OR_KEYWORD if name == "model" else Parameter.KEYWORD_ONLY
    optional_type = _TypeName(f"{type_name.removesuffix(' | None')} | None")
    return Parameter(name, kind, default=None, annotation=optional_type)


def _format_argument(name: str) -> str:
    text = f"{name}: {describe_setting(name)} {_PYTHON_ONLY_NOTES.get(name, '')}"
    return textwrap.fill(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)


_SIGNATURE = inspect.Signature(list(map(_create_parameter, SETTINGS)), return_annotation=Bundle)
bake.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
bake.__doc__ = inspect.cleandoc(bake.__doc__ or "").format(
    arguments="\n".join(map(_format_argument, SETTINGS))
)
