"""Resolving the arguments of `bake`, a recipe file and an earlier bundle to one `BakeConfig`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from conceptserve.baking.config import inheritance
from conceptserve.baking.config.settings import RESET, SETTINGS, BakeConfig, RunSettings
from conceptserve.baking.inputs import is_built_in
from conceptserve.bundle.origin import is_placeholder
from conceptserve.bundle.recipe import Recipe, read_recipe
from conceptserve.bundle.storage import Bundle, open_bundle
from conceptserve.core.errors import DataError, OptionError, RecipeError
from conceptserve.core.progress import Progress, QuietProgress
from conceptserve.core.records import Scope, SettingKind, map_paths, validate
from conceptserve.core.storage.disk_cache import is_cached_dataset, mark_used
from conceptserve.core.storage.remote import is_url, join_location
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.auto_loader import CUSTOM_ARCHITECTURE, is_self_contained_model
from conceptserve.models.loading import ModelSource, is_factory, is_model_path
from conceptserve.models.transforms import Transform
from conceptserve.sources.class_labels.python_dataset import get_dataset_class_names, write_dataset


@dataclass(frozen=True)
class BakeRequest:
    """What to bake: the sources of a `BakeConfig`, and the objects that a recipe cannot hold."""

    base: BakeConfig
    """The settings of `previous`, or else the defaults."""
    scopes: frozenset[Scope]
    """The scopes of `base` that are inherited."""
    overrides: tuple[Mapping[str, Any], ...]
    """Applied in order: the recipe file, the arguments, and then values that the bake derives."""
    root: str
    """The base of the recipe's relative paths."""
    previous: Bundle | None
    """The bundle given as `--from`."""
    transform: Transform | None = None
    class_order: Sequence[str] | None = None
    """The classes of a Python dataset, in the dataset's order."""

    @cached_property
    def config(self) -> BakeConfig:
        config = self.base.select_scopes(self.scopes)
        for values in self.overrides:
            config = config.with_overrides(values)
        if config.first_id is not None:
            entries = [dict(source) | {"first_id": config.first_id} for source in config.concepts]
            config = config.with_overrides({"concepts": entries})
        # Later commands open the labeller too, and may run in another directory.
        if (directory := Path(self.root, config.labeller.model)).is_dir():
            config = config.with_overrides({"labeller": {"model": str(directory)}})
        return config

    @cached_property
    def recipe(self) -> Recipe:
        return self.config.to_recipe()

    @property
    def progress(self) -> Progress:
        return self.config.progress or QuietProgress()

    @property
    def module(self) -> nn.Module | None:
        return self.config.model if isinstance(self.config.model, nn.Module) else None

    @property
    def inherited_preprocessing(self) -> Preprocessing | None:
        """The preprocessing of `previous`, unless the architecture or the transform is new."""
        is_inherited = Scope.ARCHITECTURE in self.scopes and not self.is_overridden("transform")
        if not self.previous or not is_inherited:
            return None
        # Earlier releases applied ICC profiles by default. An explicit setting still applies.
        preprocessing = self.previous.manifest.model.preprocessing
        return preprocessing.model_copy(update={"colour_profiles": False})

    def is_overridden(self, name: str) -> bool:
        """Return whether the setting `name` is overridden, as opposed to inherited."""
        return any(name in values for values in self.overrides)

    def with_overrides(self, **values: Any) -> "BakeRequest":
        """Return a copy with `values` applied last."""
        return replace(self, overrides=(*self.overrides, values))


def resolve_request(model: ModelSource | None = None, **settings: Any) -> BakeRequest:
    """Combine the arguments of `bake` with its `recipe` and `previous` into one request.

    In `settings`, None keeps the value of `recipe` or `previous`, and `RESET` restores the default.
    """
    arguments = {name: value for name, value in settings.items() if value is not None}
    run_names = [name for name in arguments if name in RunSettings.model_fields]
    run_values = {name: arguments.pop(name) for name in run_names} | {"model": model}
    run = validate(RunSettings, map_paths(RunSettings, run_values, str), OptionError)
    previous = None if run.previous is None else open_bundle(run.previous)
    previous_root = _resolve_root(run.data or (previous and previous.origin.data) or ".")
    root = _resolve_root(run.data or str(Path(run.recipe).parent)) if run.recipe else previous_root

    transform, class_order = None, None
    if callable(arguments.get("transform")):
        transform, arguments["transform"] = arguments["transform"], RESET
    if not _is_path_argument(classes := arguments.get("classes", ())):
        class_order, arguments["classes"] = get_dataset_class_names(classes), write_dataset(classes)
    stored = previous.manifest.recipe.model if previous else None
    if stored and stored.weights and is_factory(model) and model == stored.architecture:
        # As in other commands, a factory that needed a weights file gives only the architecture.
        arguments["architecture"], model = model, None
    arguments = _normalize_overrides(arguments, model, root)
    file_values = _read_recipe_overrides(Path(run.recipe)) if run.recipe else {}

    base, scopes = BakeConfig(), inheritance.SAME_MODEL
    if previous:
        previous_recipe = previous.recipe
        if previous_root != root:
            previous_recipe = previous_recipe.with_paths(partial(_rebase_path, previous_root))
        base = inheritance.read_previous_config(previous, previous_recipe)
        scopes = inheritance.predict_scopes(previous, file_values | arguments)
    overrides = file_values, arguments | dict(run)
    request = BakeRequest(base, scopes, overrides, root, previous, transform, class_order)
    inheritance.check_paths_are_known(request.config)
    _mark_cached_datasets_used(request)
    return request


def _read_recipe_overrides(file: Path) -> dict[str, Any]:
    """Return the keys that a recipe file states, with those of its [model] table flattened."""
    values = read_recipe(file).model_dump(mode="json", exclude_unset=True)
    model_values = values.pop("model", {})
    if "architecture" in model_values:
        model_values.setdefault("weights", RESET)
    return {**values, **model_values}


def _normalize_overrides(arguments: Mapping[str, Any], model: object, root: str) -> dict[str, Any]:
    """Convert `arguments` to the form that `BakeConfig` takes.

    Paths relative to the working directory are made valid relative to `root`. `model` sets the
    architecture, the weights or both.
    """

    def resolve_path(path: str) -> str:
        is_portable = is_built_in(path, ".") or is_url(path) or root == str(Path.cwd())
        return path if is_portable else str(Path(path).resolve())

    values = dict(arguments)
    if is_model_path(model):
        model_path, weights = str(model), values.get("weights")
        if weights and resolve_path(str(weights)) != resolve_path(model_path):
            raise RecipeError(
                f"Both {model} and {weights} are given as the weights. Give one file, and name its "
                "model with --architecture."
            )
        values["weights"] = model_path
        if is_self_contained_model(Path(model_path)):
            values.setdefault("architecture", CUSTOM_ARCHITECTURE)
    elif model is not None:
        values = {"weights": RESET, "name": RESET, **values}
        values["architecture"] = CUSTOM_ARCHITECTURE if isinstance(model, nn.Module) else model
    if isinstance(labeller := values.get("labeller"), str | os.PathLike) and labeller != RESET:
        is_local = Path(labeller).is_dir()
        values["labeller"] = {"model": str(Path(labeller).resolve() if is_local else labeller)}
    for name, setting in SETTINGS.items():
        if setting.kind is SettingKind.TABLE and isinstance(values.get(name), Mapping):
            values[name] = dict(values[name])
    return map_paths(BakeConfig, values, resolve_path)


def _is_path_argument(value: object) -> bool:
    """Return whether `value` is a path or a list of paths, as opposed to a dataset."""
    entries = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def _resolve_root(location: str) -> str:
    return location if is_url(location) else str(Path(location).resolve())


def _rebase_path(root: str, path: str) -> str:
    """Return a recipe's `path` in a form that does not depend on `root`."""
    is_portable = is_placeholder(path) or is_built_in(path, root)
    return path if is_portable else join_location(root, path)


def _mark_cached_datasets_used(request: BakeRequest) -> None:
    """Protect the cached copy of an inherited Python dataset from eviction, if it still exists."""
    tables = (Path(request.root, path) for path in request.config.classes)
    for table in filter(is_cached_dataset, tables):
        if not table.is_file():
            raise DataError(
                f"The class images were a Python dataset, whose copy {table} is no longer cached. "
                "Pass the dataset again as classes=, or give its images as --classes."
            )
        mark_used(table)
