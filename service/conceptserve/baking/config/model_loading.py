"""Loading the model of a bake, and choosing its preprocessing and its labels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from conceptserve.baking.config import inheritance
from conceptserve.baking.config.request import BakeRequest
from conceptserve.baking.config.settings import RESET, SETTINGS
from conceptserve.bundle.origin import is_placeholder
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import DataError, ModelError
from conceptserve.core.records import Scope
from conceptserve.core.storage.remote import is_url, resolve_local_path
from conceptserve.core.text import normalize_name
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.auto_loader import CUSTOM_ARCHITECTURE, open_model
from conceptserve.models.introspection import (
    ResolvedPreprocessing,
    infer_model_spec,
    resolve_preprocessing,
)
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.spec import ModelSpec
from conceptserve.models.transforms import PRETRAINED, Transform
from conceptserve.sources.class_labels.reader import read_class_names
from conceptserve.sources.name_lists import read_labels, read_names

# The settings that are used before the model can be compared with the previous one.
_LOADER_SETTINGS = ("architecture", "weights", "weights_key", "head", "transform_input")


@dataclass(frozen=True)
class BakeModel:
    """The loaded model of a request, and what remains to be checked on real images."""

    request: BakeRequest
    """Updated with the settings that this model inherits."""
    loaded_model: LoadedClassifier
    spec: ModelSpec
    transform: Transform | None
    """The user's transform, if any."""
    has_guessed_labels: bool
    """The labels come from class directories or previous weights, and their order is unverified."""


def load_model(request: BakeRequest) -> BakeModel:
    """Load the model of `request`, infer its spec, and report the origin of each setting."""
    loaded = _load_weights(request)
    if previous := request.previous:
        request = _update_inherited_scopes(request, previous, loaded)
    resolved = _choose_preprocessing(request, loaded)
    preprocessing = resolved.preprocessing
    if loaded.convert:
        converted = loaded.convert(preprocessing.shape)
        loaded = replace(loaded, module=converted, original=loaded.module, convert=None)
    if previous and not request.is_overridden("labels"):
        request, spec, is_guess = _infer_inherited_spec(request, previous, loaded, preprocessing)
    else:
        spec, is_guess = _infer_spec(request, loaded, preprocessing)
    description = spec.preprocessing.describe()
    request.progress.note(f"Preprocessing, from {resolved.origin}: {description}.")
    inherited_transform = None
    if previous and request.inherited_preprocessing:
        inherited_transform = previous.manifest.recipe.model.transform
    if request.transform or inherited_transform not in (None, PRETRAINED):
        # A later bake must know that the user chose this preprocessing.
        values = request.config.preprocessing
        request = request.with_overrides(transform=CUSTOM_ARCHITECTURE, preprocessing=values)
    return BakeModel(request, loaded, spec, resolved.user_transform, is_guess)


def _load_weights(request: BakeRequest) -> LoadedClassifier:
    """Build the model with its weights, and report each choice that the user can override."""
    settings, previous, note = request.recipe.model, request.previous, request.progress.note
    source = settings.architecture if request.module is None else request.module
    weights = resolve_local_path(settings.weights, request.root) if settings.weights else None
    loaded = open_model(source, weights, settings, previous.weights if previous else None)
    if (checkpoint := loaded.checkpoint) and checkpoint.key:
        other_keys = " or ".join(checkpoint.other_keys)
        advice = f" For {other_keys}, add --weights-key." if other_keys else ""
        note(f"Weights: {checkpoint.key} in {checkpoint.path.name}.{advice}")
    has_new_checkpoint = previous and checkpoint and checkpoint.path != previous.weights
    if has_new_checkpoint and source == CUSTOM_ARCHITECTURE:
        note("The architecture is that of the earlier bundle. If it changed, add --model.")
    if head := loaded.architecture.head:
        note(f"Head: {','.join(head)}. If yours has other layers, list them with --head.")
    if loaded.architecture.transform_input and weights and settings.transform_input is None:
        note(
            f"{loaded.name} is built with transform_input=True, as torchvision builds it for "
            "pretrained weights. If you trained it from scratch, add --no-transform-input."
        )
    return loaded


def _update_inherited_scopes(
    request: BakeRequest, previous: Bundle, loaded: LoadedClassifier
) -> BakeRequest:
    """Return `request` with the scopes in which the loaded model is the previous one."""
    scopes = inheritance.compare_models(previous, loaded, request.scopes)
    values = {name: getattr(request.config, name) for name in _LOADER_SETTINGS}
    if loaded.is_pretrained and Scope.WEIGHTS not in scopes and not request.is_overridden("output"):
        values["output"] = RESET  # Published weights were not trained on the user's data.
    return replace(request, scopes=scopes).with_overrides(**values)


def _choose_preprocessing(request: BakeRequest, loaded: LoadedClassifier) -> ResolvedPreprocessing:
    """Choose the preprocessing. One that new weights declare overrides an inherited one.

    Raises:
        ModelError: The weights declare one, and the user chose another for the previous bundle.
    """
    config, previous, inherited = request.config, request.previous, request.inherited_preprocessing
    transform = config.transform if request.transform is None else request.transform
    resolved = resolve_preprocessing(loaded, transform, config.preprocessing, inherited)
    if not previous or not inherited or Scope.WEIGHTS in request.scopes:
        return resolved
    overrides = replace(request, scopes=inheritance.NEW_ARCHITECTURE).config.preprocessing
    try:
        declared = resolve_preprocessing(loaded, None, overrides)
    except ModelError:  # The weights declare none.
        return resolved
    stored = previous.manifest.recipe.model
    if stored.transform is None and not _has_model_keys(stored.preprocessing):
        return declared  # The previous one came from the model's config, not from the user.
    inherited_summary, declared_summary = (r.preprocessing.describe() for r in (resolved, declared))
    if inherited_summary != declared_summary and not _has_model_keys(overrides):
        raise ModelError(
            f"The new weights and the earlier bundle disagree on the preprocessing.\n"
            f"  From {declared.origin}: {declared_summary}\n"
            f"  From the earlier bundle: {inherited_summary}\n"
            'Add --transform "" for the first. For the second, give --transform MODULE:NAME, or '
            "--size, --mean and --std."
        )
    return resolved


def _has_model_keys(preprocessing: Mapping[str, object]) -> bool:
    """Return whether a `preprocessing` table has keys other than the rules for reading pixels."""
    return bool(preprocessing.keys() - SETTINGS["preprocessing"].data_keys)


def _infer_inherited_spec(
    request: BakeRequest, previous: Bundle, loaded: LoadedClassifier, preprocessing: Preprocessing
) -> tuple[BakeRequest, ModelSpec, bool]:
    """Call `_infer_spec` with the labels of `previous`. Also return the request to store."""
    labels, needs_confirmation = _choose_labels(request, previous.manifest.model.labels, loaded)
    labeled_request = request.with_overrides(labels=labels)
    try:
        spec, is_guess = _infer_spec(labeled_request, loaded, preprocessing)
    except ModelError:
        if not needs_confirmation:
            raise
        # The number of classes changed. Any other error is raised again.
        return request, *_infer_spec(request, loaded, preprocessing)
    is_unconfirmed = needs_confirmation and len(spec.labels) > 1
    if is_unconfirmed and not request.config.classes:
        raise ModelError(
            "The new weights have no labels, and there are no class images to confirm that their "
            "outputs have the earlier bundle's order. Give --labels or --classes."
        )
    # With the same weights the recipe keeps its labels file, for a later bake with new weights.
    stored_request = request if Scope.WEIGHTS in request.scopes else labeled_request
    return stored_request, spec, is_guess or is_unconfirmed


def _choose_labels(
    request: BakeRequest, previous_labels: tuple[str, ...], loaded: LoadedClassifier
) -> tuple[str | tuple[str, ...] | None, bool]:
    """Return a value for the `labels` setting, and whether predictions must confirm its order."""
    source, root = request.base.labels, request.root
    if source is None:
        return None, False
    if Scope.WEIGHTS in request.scopes:  # The file may have been rewritten for other weights since.
        return previous_labels, False
    if loaded.is_pretrained:
        return None, False
    file = source if isinstance(source, str) and _is_existing_file(source, root) else None
    if not loaded.labels:
        return (file, False) if file else (previous_labels, True)
    valid_labels = previous_labels, loaded.labels
    if file and tuple(read_labels(resolve_local_path(file, root))) not in valid_labels:
        raise ModelError(
            f"The labels in {file} changed since the earlier bake, and they differ from those in "
            f"the new checkpoint, which run from {loaded.labels[0]!r} to {loaded.labels[-1]!r}. "
            f'Add --labels {file} to use the file, or --labels "" to use the checkpoint\'s.'
        )
    return None, False


def _is_existing_file(path: str, root: str) -> bool:
    is_remote = is_url(path) or (is_url(root) and not Path(path).is_absolute())
    return not is_placeholder(path) and (is_remote or Path(root, path).is_file())


def _infer_spec(
    request: BakeRequest, loaded: LoadedClassifier, preprocessing: Preprocessing
) -> tuple[ModelSpec, bool]:
    """Return the model's spec with the preferred labels, and whether their order is a guess."""
    settings = request.recipe.model
    if isinstance(settings.labels, str):
        names = read_labels(file := resolve_local_path(settings.labels, request.root))
        try:
            return infer_model_spec(loaded, settings, names, preprocessing), False
        except ModelError as error:
            if str(error).endswith(" labels.") and (header := read_names(file).header):
                raise ModelError(
                    f"{error} The first line of {file}, {header!r}, was read as a header. If it "
                    "is a class, add a first line that says `name`."
                ) from None
            raise
    if settings.labels is not None:
        return infer_model_spec(loaded, settings, settings.labels, preprocessing), False
    class_names = () if loaded.is_pretrained else request.class_order or _list_class_names(request)
    spec = infer_model_spec(loaded, settings, None, preprocessing, len(class_names))
    if spec.labels == loaded.labels:
        first, last = spec.labels[0], spec.labels[-1]
        request.progress.note(f"Labels: the model's own, from {first!r} to {last!r}.")
        return spec, False
    # The labels of the previous bundle are valid only for the same weights.
    previous_spec = request.previous and request.previous.manifest.model
    if previous_spec and previous_spec.weights_digest == spec.weights_digest:
        changes = {"labels": previous_spec.labels, "synonyms": previous_spec.synonyms}
        return spec.model_copy(update=changes), False
    is_numeric = all(re.fullmatch(r"(index:|label:)?\d+(\.0)?", name) for name in class_names)
    if spec.output == "regression" or spec.synonyms or is_numeric:
        return spec, False
    if len(class_names) != len(spec.labels) or {*class_names} == {*spec.labels}:
        return spec, False
    return spec.model_copy(update={"labels": tuple(map(normalize_name, class_names))}), True


def _list_class_names(request: BakeRequest) -> list[str]:
    """Return the class names in directories and tables, sorted as by `ImageFolder`."""
    recipe, names = request.recipe, set[str]()
    with suppress(DataError, OSError):  # `find_inputs` reports these errors.
        images = resolve_local_path(recipe.images, request.root) if recipe.images else None
        for location in recipe.classes:
            names |= read_class_names(resolve_local_path(location, request.root), images)
    return sorted(names)
