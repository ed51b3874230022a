"""Inferring a model's `ModelSpec`, once, at the start of a bake.

The preprocessing of a user's own weights is never guessed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import timm.data
import torch

from conceptserve.core.errors import ModelError, RecipeError
from conceptserve.core.records import validate
from conceptserve.images.decoding.pixel_rules import PixelRules
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models import loading, transforms
from conceptserve.models.checks import check_independence
from conceptserve.models.execution.features import FeatureExtractor, create_probe_inputs
from conceptserve.models.execution.scores import select_output
from conceptserve.models.loaders import saved_config, weights
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loaders.huggingface_loader import PROCESSOR_FILENAME, load_image_processor
from conceptserve.models.settings import ModelSettings
from conceptserve.models.spec import Architecture, ModelSpec, OutputType, create_probe_pixels
from conceptserve.models.split import find_split
from conceptserve.models.transforms import PRETRAINED, Transform, infer_preprocessing

_PROBE_LOGIT_COUNT = 16
_REQUIRED_PREPROCESSING_KEYS = ("size", "mean", "std")
_TIMM_DATA_KEYS = {"input_size", "mean", "std", "interpolation", "crop_pct"}


@dataclass(frozen=True)
class ResolvedPreprocessing:
    preprocessing: Preprocessing
    origin: str
    """A description of its source."""
    user_transform: Transform | None = None
    """The user's transform, which the bake must still check on real images."""


def resolve_preprocessing(
    loaded: LoadedClassifier,
    transform: str | Transform | None,
    overrides: Mapping[str, object],
    inherited: Preprocessing | None = None,
) -> ResolvedPreprocessing:
    """Return the preprocessing of `loaded` from the first available source.

    The order is `transform`, `inherited`, the model's config, published weights, the checkpoint's
    config, and last `overrides` alone.

    Args:
        transform: A transform, "MODULE:NAME" or "pretrained".
        overrides: Fields of `Preprocessing` from flags or a recipe. They override every source.
        inherited: The preprocessing of an earlier bundle whose bake is repeated.

    Raises:
        ModelError: No source defines the preprocessing. The message lists the flags to add.
    """
    user_transform = None
    missing_keys = [key for key in _REQUIRED_PREPROCESSING_KEYS if key not in overrides]
    if transform is not None and transform != PRETRAINED:
        if isinstance(transform, str):
            transform = transforms.import_transform(transform)
        user_transform, size = transform, None
        if "size" in overrides:
            size = _apply_overrides(None, {"size": overrides["size"]}).size
        base, origin = infer_preprocessing(user_transform, size), "your transform"
    elif transform is None and inherited:
        base, origin = inherited, "the earlier bundle"
    elif loaded.transform is not None:
        base, origin = infer_preprocessing(loaded.transform), "the model's own config"
    elif transform == PRETRAINED or loaded.is_pretrained:
        base, origin = _read_published_preprocessing(loaded), "the published weights"
    elif saved := _read_saved_transform(loaded):
        base, origin = infer_preprocessing(saved[0]), saved[1]
    elif not missing_keys:
        return ResolvedPreprocessing(_apply_overrides(None, overrides), "your settings")
    else:
        raise ModelError(_format_missing_preprocessing(loaded, missing_keys))
    if overrides.keys() - PixelRules.model_fields.keys() and base is not inherited:
        origin += ", with your settings"
    return ResolvedPreprocessing(_apply_overrides(base, overrides), origin, user_transform)


def _read_saved_transform(loaded: LoadedClassifier) -> tuple[Transform, str] | None:
    """Return the transform that the config of `loaded.checkpoint` describes, and its location."""
    if not (checkpoint := loaded.checkpoint):
        return None
    path, module = checkpoint.path, loaded.module
    try:
        for key in ("data_config", "pretrained_cfg"):
            if transform := _parse_timm_config(checkpoint.extras.get(key)):
                return transform, f"{key} in {path.name}"
        # A flag that train.py saved as None took the architecture's value.
        flags = saved_config.get_training_flags(checkpoint, _TIMM_DATA_KEYS)
        if flags and hasattr(module, "pretrained_cfg"):
            return saved_config.create_timm_transform(module, args=flags), f"args in {path.name}"
        if path.name in saved_config.HUB_FILENAMES and path.with_name(PROCESSOR_FILENAME).is_file():
            return load_image_processor(path.parent), PROCESSOR_FILENAME
        config = saved_config.read_adjacent_config(path)
        if transform := _parse_timm_config(config.get("pretrained_cfg", config)):
            return transform, "config.json"
    except Exception as error:  # timm and transformers raise many types on a bad config.
        raise ModelError(
            f"Cannot read the preprocessing that was saved with {path}: {error!r}. "
            "Give --transform instead."
        ) from error
    return None


def _parse_timm_config(config: object) -> Transform | None:
    """Return None unless the config is complete, since timm would fill any gap with a default."""
    if not isinstance(config, Mapping) or not config.keys() >= _TIMM_DATA_KEYS:
        return None
    return saved_config.create_timm_transform(pretrained_cfg=dict(config))


def _read_published_preprocessing(loaded: LoadedClassifier) -> Preprocessing:
    return infer_preprocessing(loading.get_pretrained_transform(loaded.architecture, loaded.module))


def _apply_overrides(base: Preprocessing | None, overrides: Mapping[str, object]) -> Preprocessing:
    values = base.model_dump(exclude_defaults=True) if base else {}
    updated = validate(Preprocessing, values | dict(overrides), RecipeError)
    if not base or "resize" in overrides or (updated.size, updated.mode) == (base.size, base.mode):
        return updated
    # The margin around a crop was chosen for that crop.
    return updated.model_copy(update={"resize": None})


def _format_missing_preprocessing(loaded: LoadedClassifier, missing_keys: list[str]) -> str:
    lines = [
        "These weights do not say how images were preprocessed for them, and a guess would give "
        "wrong predictions. Add one of these:",
        "  --transform MODULE:NAME",
        "      your evaluation transform",
        "  --size 224 --resize 256 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
        "      with your own numbers; leave out --resize if you do not crop",
    ]
    if len(missing_keys) < len(_REQUIRED_PREPROCESSING_KEYS):
        lines[-1] += f" (still missing: {', '.join(f'--{key}' for key in missing_keys)})"
    with suppress(ModelError):
        published = _read_published_preprocessing(loaded)
        lines += ["  --transform pretrained", f"      if you kept this: {published.describe()}"]
    lines.append("In Python, give transform= or preprocessing=.")
    return "\n".join(lines)


def infer_model_spec(
    loaded: LoadedClassifier,
    settings: ModelSettings,
    labels: Sequence[str] | None,
    preprocessing: Preprocessing,
    class_count: int | None = None,
) -> ModelSpec:
    """Run `loaded` on probe images, and return the spec that a bundle stores.

    `labels` defaults to the model's own class names, ImageNet's or the indices. `class_count`, the
    number of classes in the data, helps to identify the scores among several outputs.
    """
    class_count = len(labels or loaded.labels or ()) or class_count
    declared_output = loaded.output if settings.output == "auto" else settings.output
    is_regression = declared_output == "regression"
    result = find_split(
        loaded.module, preprocessing, settings.layer, settings.scores, class_count, is_regression
    )
    output_count = result.output_count
    if labels is None and output_count == 1 and declared_output and len(loaded.labels or ()) == 1:
        labels = loaded.labels
    mirrored = output_count == 1 and not is_regression and (labels is None or len(labels) == 2)
    update = {"mirrored": mirrored, "hold_norms": settings.hold_norms}
    split = result.split.model_copy(update=update)
    synonyms: dict[int, tuple[str, ...]] = {}
    if labels is None:
        labels, synonyms = _get_default_labels(loaded, output_count, is_regression)
    elif len(labels) != output_count and not mirrored:
        raise ModelError(f"The model has {output_count} outputs, but {len(labels)} labels.")
    output: OutputType = declared_output or "softmax"
    if output_count == 1 and not is_regression:
        output = "sigmoid"
    elif settings.output == "auto" and result.activation:
        output = result.activation
    pixels = torch.from_numpy(create_probe_pixels(preprocessing, 1))
    try:
        with torch.no_grad():
            extractor = FeatureExtractor(loaded.module, preprocessing, split)
            logits = extractor.run(pixels, differentiable=False)[0]
    except (RuntimeError, IndexError, ValueError) as error:
        check_independence(loaded.module, create_probe_inputs(preprocessing))
        raise ModelError(
            f"The model runs on two images but fails on one: {error}\nIf it calls squeeze() "
            "before its last step, use flatten(1) there, which keeps the batch's axis."
        ) from error
    if not logits.isfinite().all():
        raise ModelError("The model's logits are not finite: its weights may be damaged.")
    architecture = _find_equivalent_architecture(loaded, preprocessing, output_count)
    name = loaded.name if architecture == loaded.architecture else architecture.name.split(".")[0]
    return ModelSpec(
        name=settings.name or name,
        architecture=architecture,
        weights_digest=weights.compute_weights_digest(loaded.module),
        preprocessing=preprocessing,
        split=split,
        output=output,
        labels=tuple(labels),
        synonyms=synonyms,
        probe_logits=tuple(round(value, 4) for value in logits[0, :_PROBE_LOGIT_COUNT].tolist()),
    )


def _get_default_labels(
    loaded: LoadedClassifier, output_count: int, is_regression: bool
) -> tuple[Sequence[str], dict[int, tuple[str, ...]]]:
    """Return the labels, and the synonyms by class index."""
    label_count = output_count if is_regression else max(output_count, 2)
    labels = loaded.labels if len(loaded.labels or ()) == label_count else None
    if output_count == 1:
        return labels or (["value"] if is_regression else ["negative", "positive"]), {}
    if is_regression:
        return labels or [f"value {index}" for index in range(output_count)], {}
    subset = None
    if hasattr(loaded.module, "pretrained_cfg") and not labels:
        subset = timm.data.infer_imagenet_subset(loaded.module)
    elif output_count == 1000:
        subset = "imagenet-1k"
    if subset is None or (info := timm.data.ImageNetInfo(subset)).num_classes() != output_count:
        return labels or [str(index) for index in range(output_count)], {}
    names = [info.index_to_description(index).split(", ") for index in range(output_count)]
    synonyms = {i: (info.index_to_label_name(i), *names[i][1:]) for i in range(output_count)}
    primary_names = [name[0] for name in names]
    if not labels:
        return primary_names, synonyms
    # Lists of ImageNet's classes differ in a few spellings.
    match_count = sum(label.split(", ")[0] == primary_names[i] for i, label in enumerate(labels))
    if match_count <= 0.9 * output_count:
        return labels, {}
    return labels, {i: (primary_names[i], *synonyms[i]) for i in synonyms}


def _find_equivalent_architecture(
    loaded: LoadedClassifier, preprocessing: Preprocessing, output_count: int
) -> Architecture:
    """Return a library architecture that computes the same as a custom module, or else its own.

    A bundle that names a library architecture loads without --model.
    """
    module = loaded.module
    if loaded.architecture.library == "custom" and (
        detected := loading.detect_architecture(module)
    ):
        update = {"outputs": output_count, "channels": preprocessing.shape[2]}
        candidate = detected.model_copy(update=update)
        inputs = create_probe_inputs(preprocessing)
        with suppress(ModelError, RuntimeError, AssertionError), torch.no_grad():
            rebuilt = loading.rebuild_model(candidate, module.state_dict())
            if torch.allclose(rebuilt(inputs), select_output(module(inputs), None), atol=1e-5):
                return candidate
    return loaded.architecture
