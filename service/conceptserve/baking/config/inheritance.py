"""What `bake --from` takes from the previous bundle, by the `Scope` of each setting."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from conceptserve.baking.config.settings import RESET, BakeConfig
from conceptserve.bundle.origin import is_placeholder
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import ModelError, RecipeError
from conceptserve.core.records import Scope, map_paths
from conceptserve.models.auto_loader import CUSTOM_ARCHITECTURE, is_hub_name
from conceptserve.models.loaders import weights
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loading import find_architecture, is_factory
from conceptserve.models.transforms import PRETRAINED

SAME_MODEL = frozenset({Scope.DATA, Scope.ARCHITECTURE, Scope.WEIGHTS})
NEW_WEIGHTS = frozenset({Scope.DATA, Scope.ARCHITECTURE})
NEW_ARCHITECTURE = frozenset({Scope.DATA})


def read_previous_config(previous: Bundle, recipe: Recipe) -> BakeConfig:
    """Return `recipe`, which is that of `previous`, pinned to the model that the bundle holds.

    A bundle must never select code to run, so the result names no factory and no transform.
    """
    spec, config = previous.manifest.model, BakeConfig.from_recipe(recipe)
    is_custom = spec.architecture.library == "custom"
    architecture = CUSTOM_ARCHITECTURE if is_custom else spec.architecture.reference
    pinned: dict[str, Any] = {"architecture": architecture}
    if is_custom or "." not in spec.name:  # The pinned tag must not become part of the name.
        pinned["name"] = spec.name
    if is_custom:  # It defines its own head. Earlier releases stored a `head` and ignored it.
        pinned["head"] = ()
    if previous.weights:
        pinned["weights"] = str(previous.weights)
    if config.transform != PRETRAINED:
        pinned["transform"] = None
    return config.model_copy(update=pinned)


def predict_scopes(previous: Bundle, overrides: Mapping[str, Any]) -> frozenset[Scope]:
    """Return the scopes to inherit for loading the model. `compare_models` then corrects them."""
    architecture = overrides.get("architecture")
    is_published = overrides.get("weights") == RESET and not _is_custom(architecture)
    if is_published or not _can_be_same_architecture(previous, architecture):
        return NEW_ARCHITECTURE | ({Scope.WEIGHTS} if "weights" not in overrides else set())
    return NEW_WEIGHTS if "weights" in overrides else SAME_MODEL


def compare_models(
    previous: Bundle, loaded: LoadedClassifier, predicted: frozenset[Scope]
) -> frozenset[Scope]:
    """Return the scopes in which the loaded model is the same as that of `previous`."""
    spec, module = previous.manifest.model, loaded.module
    if loaded.convert:
        try:
            module = loaded.convert(spec.preprocessing.shape)
        except ModelError:  # The file does not take the previous input size.
            return NEW_ARCHITECTURE
    if weights.compute_weights_digest(module) == spec.weights_digest:
        return SAME_MODEL
    if loaded.architecture.library != "custom":
        return predicted - {Scope.WEIGHTS}
    if previous.weights is None:
        return NEW_ARCHITECTURE
    # A custom architecture has no reliable name, and ONNX exporters rename tensors. So compare
    # the shapes of the matrices. One of them may differ, by the number of classes.
    shapes = Counter(tuple(value.shape) for value in module.state_dict().values() if value.ndim > 1)
    previous_shapes = _count_matrix_shapes(previous.weights)
    added, removed = shapes - previous_shapes, previous_shapes - shapes
    output_count = 1 if spec.split.mirrored else len(spec.labels)
    is_head = all(output_count in shape for shape in removed)
    return NEW_WEIGHTS if is_head and added.total() == removed.total() <= 1 else NEW_ARCHITECTURE


def check_paths_are_known(config: BakeConfig) -> None:
    """Raise RecipeError if a path that the bake reads is a placeholder from a manifest."""
    values = config.to_recipe().model_dump(mode="json")
    blanked = map_paths(Recipe, values, lambda path: "" if is_placeholder(path) else path)
    unknown = [name for name, value in values.items() if blanked[name] != value]
    if config.needs_labeller and is_placeholder(config.labeller.model):
        unknown.append("labeller")
    if unknown:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in unknown)
        raise RecipeError(
            f"The earlier bundle does not record the paths for {flags}: its origin.json is "
            "missing or lacks them. Give each again, as a flag or in a recipe file. The value "
            '"" leaves one out.'
        )


def _count_matrix_shapes(file: Path) -> Counter[tuple[int, ...]]:
    with safe_open(file, "numpy") as tensors:
        names = tensors.keys()
        shapes = [tuple(tensors.get_slice(name).get_shape()) for name in names]
    return Counter(shape for shape in shapes if len(shape) > 1)


def _is_custom(architecture: str | None) -> bool:
    return architecture == CUSTOM_ARCHITECTURE or is_factory(architecture)


def _can_be_same_architecture(previous: Bundle, architecture: str | None) -> bool:
    stored = previous.manifest.model.architecture
    stated = previous.manifest.recipe.model.architecture
    if architecture is None or architecture == stated:
        return True
    if _is_custom(architecture):
        return _is_custom(stated)
    if is_hub_name(architecture):
        return False
    requested = find_architecture(architecture)
    return (requested.library, requested.name) == (stored.library, stored.name)
