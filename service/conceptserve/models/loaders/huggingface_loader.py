"""timm and transformers models, from a Hugging Face repository or a `save_pretrained` directory.

The model's own code never runs. Its bundle holds it as a graph, so serving needs no transformers.
"""

import json
from dataclasses import replace
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download
from torch import nn

from conceptserve.core.errors import ModelError
from conceptserve.core.text import read_text
from conceptserve.models.loaders import saved_config
from conceptserve.models.loaders.base import LoadedClassifier, model_build_context
from conceptserve.models.transforms import Transform

PROCESSOR_FILENAME = "preprocessor_config.json"


def load_huggingface_model(
    location: str, name: str, revision: str | None = None
) -> LoadedClassifier:
    """Load the model in the directory or the repository `location`, and call it `name`."""
    is_local = Path(location).is_dir()
    try:
        with model_build_context:
            config_path = Path(location, "config.json")
            if not is_local:
                config_path = Path(hf_hub_download(location, "config.json", revision=revision))
            config = json.loads(read_text(config_path))
            if "architecture" in config and "pretrained_cfg" in config:
                repository = f"{location}@{revision}" if revision else location
                timm_name = f"local-dir:{location}" if is_local else f"hf-hub:{repository}"
                module = timm.create_model(timm_name, pretrained=True)
                transform: Transform | None = saved_config.create_timm_transform(module)
            else:
                module, transform = _load_transformers(location, revision)
    except ModelError:
        raise
    except Exception as error:  # The hub client, timm and transformers share no error type.
        raise ModelError(
            f"Cannot load {location} as a Hugging Face model: {str(error)[:400]}\nGive a "
            "repository that this machine can reach, or a directory that save_pretrained wrote."
        ) from error
    return replace(
        LoadedClassifier.from_custom_module(module, name),
        transform=transform,
        labels=saved_config.find_config_labels(config),
        needs_graph=True,
        output=saved_config.get_output_type(config),
    )


def _load_transformers(location: str, revision: str | None) -> tuple[nn.Module, Transform | None]:
    from transformers import AutoModelForImageClassification

    module, loading_info = AutoModelForImageClassification.from_pretrained(
        location,
        revision=revision,
        trust_remote_code=False,
        output_loading_info=True,
        # A config may otherwise name a kernel, which is code from the hub.
        attn_implementation="eager",
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelError(
            f"{location} has no weights for {', '.join(missing_keys[:3])}, so it is not a trained "
            "image classifier."
        )
    try:
        return module, load_image_processor(location, revision)
    except OSError:
        if Path(location).is_dir() and not any(Path(location).glob("*processor_config.json")):
            return module, None
        raise


def load_image_processor(location: str | Path, revision: str | None = None) -> Transform:
    """Load the Hugging Face processor of a directory or a repository, and run none of its code."""
    from transformers import AutoImageProcessor

    processor: Transform = AutoImageProcessor.from_pretrained(
        location, revision=revision, trust_remote_code=False
    )
    return processor
