"""Loading any kind of model that `bake` or `verify` accepts.

ONNX files and Hugging Face models are loaded only from here. Their bundles store them as graphs,
so serving, which imports `loading` alone, needs neither onnx nor transformers.
"""

import re
from pathlib import Path

from conceptserve.core.errors import ModelError
from conceptserve.models import loading
from conceptserve.models.loaders import saved_config, weights
from conceptserve.models.loaders.base import LoadedClassifier
from conceptserve.models.loaders.huggingface_loader import load_huggingface_model
from conceptserve.models.loading import ModelSource, load_model
from conceptserve.models.settings import DEFAULT_MODEL, ModelSettings

CUSTOM_ARCHITECTURE = "(custom)"
"""A recipe's placeholder for an unnamed architecture: a module, a graph or a model directory."""

_HUB_NAME = re.compile(r"(hf[-_]hub:)?(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?")


def is_self_contained_model(path: Path) -> bool:
    """Return whether `path` holds the architecture as well as the weights."""
    return path.is_dir() or weights.is_onnx(path)


def is_hub_name(source: object) -> bool:
    """Return whether `source` has the form OWNER/NAME or hf-hub:OWNER/NAME."""
    prefixes = tuple(f"{loader.library}/" for loader in loading.LOADERS)
    if not isinstance(source, str) or source.startswith(prefixes):
        return False
    return bool(_HUB_NAME.fullmatch(source))


def open_model(
    source: ModelSource,
    path: Path | None,
    settings: ModelSettings,
    previous_weights: Path | None = None,
) -> LoadedClassifier:
    """Load a model of any kind.

    Args:
        source: A library or hub name, MODULE:FACTORY, a module, or `CUSTOM_ARCHITECTURE`.
        path: A weights file, an ONNX file, or a directory from `save_pretrained`.
        settings: How to read a checkpoint.
        previous_weights: An earlier bundle's weights file. Its graph is the custom architecture.
    """
    if path and is_self_contained_model(path):
        loading.reject_head(settings.head)
        if source not in (CUSTOM_ARCHITECTURE, DEFAULT_MODEL):
            raise ModelError(f"{path} is a whole model: give it alone, as --model.")
        if path.is_dir():
            return load_huggingface_model(str(path), path.resolve().name)
        from conceptserve.models.loaders.onnx_loader import load_onnx_model

        return load_onnx_model(path)
    if is_hub_name(source) and (match := _HUB_NAME.fullmatch(str(source))):
        loading.reject_head(settings.head)
        if path:
            raise ModelError(
                f"--weights cannot be combined with {source}. Give the directory that "
                "save_pretrained wrote as --model, or the name of timm's architecture."
            )
        repository = match["repository"]
        return load_huggingface_model(repository, repository.partition("/")[2], match["revision"])
    key = None if path == previous_weights else settings.weights_key
    inherited = weights.read_stored_config(previous_weights) if previous_weights else {}
    if source != CUSTOM_ARCHITECTURE:
        return load_model(source, path, settings.transform_input, key, settings.head, inherited)
    if path != previous_weights:
        loading.reject_head(settings.head)
    if not path or (module := loading.load_stored_graph(previous_weights)) is None:
        raise ModelError("The architecture is custom: give it as --model MODULE:FACTORY.")
    checkpoint = weights.read_checkpoint(path, key)
    loading.load_state(module, checkpoint.state)
    loaded = LoadedClassifier.from_custom_module(module, settings.name or "model")
    config = saved_config.read_saved_config(checkpoint) or inherited
    return loading.attach_checkpoint(loaded, checkpoint, config)
