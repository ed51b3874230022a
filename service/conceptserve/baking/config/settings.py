"""`BakeConfig`, the one declaration of a bake's settings.

The keywords of `conceptserve.bake` and the flags of the command are generated from its fields. The
command line imports this module, so it must not import NumPy.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from conceptserve.bundle.recipe import DataSettings, Recipe
from conceptserve.core.errors import OptionError, RecipeError
from conceptserve.core.options import EngineName, Runtime
from conceptserve.core.records import Record, Scope, Setting, SettingKind, get_settings, validate
from conceptserve.models.settings import ModelSettings

RESET = ""
"""As an argument, it restores a setting's default."""

# Overriding the first setting resets the second, since only one of them can apply.
_EXCLUSIVE_SETTINGS = (("traffic", "drift_reference"), ("drift_reference", "traffic"))


_RunSetting = partial(Setting, Scope.RUN)
_PathSetting = partial(_RunSetting, kind=SettingKind.PATH)


def _describe_runtime_field(name: str) -> Setting:
    return _RunSetting(str(Runtime.model_fields[name].description))


class RunSettings(Record):
    """The settings of one run, which no recipe stores."""

    model: Annotated[
        Any,
        _RunSetting(
            "A timm name, torchvision/NAME, a Hugging Face repository or directory, an ONNX file, "
            "MODULE:FACTORY or a weights file. Default: timm's resnet18.tv_in1k.",
            argument_type="str | PathLike | torch.nn.Module",
        ),
    ] = None
    out: Annotated[
        str | None, _PathSetting("The new bundle's directory or URL. It must be unused.")
    ] = None
    recipe: Annotated[
        str | None, _PathSetting("A TOML file of settings, which the others override.")
    ] = None
    previous: Annotated[
        str | None, _PathSetting("An earlier bundle, whose settings and edits are inherited.")
    ] = None
    data: Annotated[
        str | None,
        _PathSetting("Where the recipe's relative paths start. Default: its own directory."),
    ] = None
    first_id: Annotated[
        Literal[0, 1] | None,
        _RunSetting("The mask value of the first concept in each data set's list."),
    ] = None
    device: Annotated[str, _describe_runtime_field("device")] = "auto"
    engine: Annotated[EngineName, _describe_runtime_field("engine")] = "auto"
    threads: Annotated[int | None, _describe_runtime_field("threads")] = Field(None, ge=1)
    ray: Annotated[str | None, _RunSetting("The address of a Ray cluster to run on.")] = None
    store_gb: Annotated[
        float, _RunSetting("The limit in GB on cached activations and copies of data.")
    ] = Field(50, ge=0, allow_inf_nan=True)
    progress: Annotated[
        Any,
        _RunSetting(
            "Receives each stage and note. Default: notes go to the log.",
            has_flag=False,
            argument_type="Progress",
        ),
    ] = None


class BakeConfig(DataSettings, ModelSettings, RunSettings):
    """Every setting of a bake. Each field's `Setting` gives its scope and its description."""

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Return a config with the values of `recipe`, and default run settings."""
        return cls(**dict(recipe.model), **_select_fields(recipe, DataSettings))

    def to_recipe(self) -> Recipe:
        """Return the settings that a bundle stores."""
        model = ModelSettings(**_select_fields(self, ModelSettings))
        return Recipe(model=model, **_select_fields(self, DataSettings))

    def to_runtime(self) -> Runtime:
        """Return the settings of the engine, which always bakes in float32."""
        values = self.model_dump(include=set(Runtime.model_fields))
        return validate(Runtime, values | {"precision": "float32"}, OptionError)

    def select_scopes(self, scopes: Collection[Scope]) -> Self:
        """Return a copy in which every value outside `scopes` has its default."""
        values = {}
        for name, setting in SETTINGS.items():
            value = getattr(self, name)
            if setting.scope in scopes and value not in setting.run_values:
                values[name] = value
            elif setting.data_keys and Scope.DATA in scopes:
                values[name] = _select_data_keys(name, value)
        return type(self)(**values)

    def with_overrides(self, arguments: Mapping[str, Any]) -> Self:
        """Return a copy with `arguments`, keyed by field name, in place of its own values.

        A table is merged key by key, and `RESET` restores a default.

        Raises:
            RecipeError: An argument is unknown or invalid.
        """
        values = dict(self)
        if "transform" in arguments:
            values["preprocessing"] = _select_data_keys("preprocessing", self.preprocessing)
        for overridden, excluded in _EXCLUSIVE_SETTINGS:
            if arguments.get(overridden):
                del values[excluded]
        for name, value in arguments.items():
            if name in SETTINGS and value in (RESET, [RESET]):
                values.pop(name, None)
            elif name in SETTINGS and SETTINGS[name].kind is SettingKind.TABLE:
                values[name] = {**dict(values[name]), **value} if type(value) is dict else value
            else:
                values[name] = value
        return validate(type(self), values, RecipeError)


SETTINGS = get_settings(BakeConfig)


def describe_setting(name: str) -> str:
    """Return the description of a field of `BakeConfig`, with its default if that is a scalar."""
    description, default = SETTINGS[name].description, BakeConfig.model_fields[name].default
    is_scalar = isinstance(default, str | int | float) and name != "architecture"
    return f"{description} Default: {default}." if is_scalar else description


def _select_fields(source: BaseModel, model: type[BaseModel]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in model.model_fields}


def _select_data_keys(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in SETTINGS[name].data_keys}
