"""Reading what was saved with a model's weights: its task, its arguments and its class names.

None of these can be derived from the weights, and each changes the served prediction.
"""

import ast
import json
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.data
from torch import nn

from conceptserve.core.errors import ModelError
from conceptserve.core.text import read_text
from conceptserve.models.loaders.weights import Checkpoint
from conceptserve.models.spec import Architecture, OutputType, is_loader_option, validate_arguments
from conceptserve.models.transforms import Transform

HUB_FILENAMES = ("model.safetensors", "pytorch_model.bin", "model.onnx")
"""A config file describes the weights with these names, not every file in its directory."""

_OUTPUT_TYPES: dict[str, OutputType] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "regression",
}
_TIMM_TRAINING_FLAGS = {"model", "gp", "bn_eps"}
# The shapes of the weights determine these.
_DERIVED_ARGUMENTS = ("num_classes", "in_chans")
_LABEL_KEYS = (
    *("id2label", "idx_to_class", "class_to_idx", "label2id"),
    *("class_names", "label_names", "classes", "labels", "names"),
)
_CONFIG_SECTIONS = ("hyper_parameters", "pretrained_cfg", "config", "meta", "args")


def read_adjacent_config(weights_path: Path) -> dict[str, Any]:
    """Return the config.json that describes `weights_path`, or {} if there is none."""
    path = weights_path.with_name("config.json")
    if weights_path.name not in HUB_FILENAMES or not path.is_file():
        return {}
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        message = f"{path} describes {weights_path.name}, but is not JSON: {error}"
        raise ModelError(message) from None
    return config if isinstance(config, dict) else {}


def read_saved_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return a checkpoint's config, under the keys of config.json. It may be empty."""
    if not (flags := get_training_flags(checkpoint, _TIMM_TRAINING_FLAGS)):
        return checkpoint.config or read_adjacent_config(checkpoint.path)
    model_args = {"global_pool": flags["gp"], "bn_eps": flags["bn_eps"]}
    return {
        "architecture": flags["model"],
        "model_args": model_args | dict(flags.get("model_kwargs") or {}),
        "input_args": {key: flags.get(key) for key in ("input_size", "img_size")},
        "problem_type": "multi_label_classification" if flags.get("task") == "multilabel" else None,
    }


def get_training_flags(checkpoint: Checkpoint, required_keys: set[str]) -> dict[str, Any]:
    """Return the flags that timm's train.py saved, or {} if any of `required_keys` is missing."""
    args = checkpoint.extras.get("args")
    return vars(args) if isinstance(args, Namespace) and vars(args).keys() >= required_keys else {}


def create_stored_config(architecture: Architecture, output: OutputType | None) -> dict[str, Any]:
    """Return the config for a bundle's weights file, so that a later bake can read it back."""
    if not architecture.arguments and output is None:
        return {}
    problem_types = {value: key for key, value in _OUTPUT_TYPES.items()}
    return {
        "architecture": architecture.name,
        "model_args": architecture.arguments,
        "problem_type": output and problem_types[output],
    }


def get_output_type(config: Mapping[str, Any]) -> OutputType | None:
    """Return the output type that `problem_type` declares, or None if it is not set."""
    if (problem_type := config.get("problem_type")) is None:
        return None
    if str(problem_type) not in _OUTPUT_TYPES:
        raise ModelError(
            f"The model's config has problem_type={problem_type!r}; expected one of "
            f"{', '.join(_OUTPUT_TYPES)}."
        )
    return _OUTPUT_TYPES[problem_type]


def is_config_for(config: Mapping[str, Any], architecture: Architecture) -> bool:
    """Return whether `config` names `architecture`, whatever the tag of its weights."""
    return str(config.get("architecture")).partition(".")[0] == architecture.name.partition(".")[0]


def apply_timm_config(architecture: Architecture, config: Mapping[str, Any]) -> Architecture:
    """Return a timm architecture with the constructor arguments that `config` records.

    Raises:
        ModelError: `config` names another architecture, or a bundle cannot store an argument.
    """
    if architecture.library != "timm" or "architecture" not in config:
        return architecture
    saved_name = str(config["architecture"])
    if timm.is_model(saved_name) and not is_config_for(config, architecture):
        raise ModelError(
            f"The weights were saved from {saved_name}, not {architecture.name.partition('.')[0]}. "
            f"Give --model {saved_name}."
        )
    try:
        arguments = {
            key: value
            for key, value in dict(config.get("model_args") or {}).items()
            if value is not None and key not in _DERIVED_ARGUMENTS and not is_loader_option(key)
        }
        # train.py passes the input size on to an architecture whose input size is fixed.
        resolved = timm.models.resolve_model_input_args(
            architecture.name, config.get("input_args"), **validate_arguments(arguments)
        )
        if "img_size" in resolved:
            arguments["img_size"] = resolved["img_size"]
        return architecture.model_copy(update={"arguments": validate_arguments(arguments)})
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"Cannot rebuild {saved_name} from the arguments saved with its weights: {error} "
            "Write a function that builds the model, and give it as --model MODULE:FACTORY."
        ) from None


def find_config_labels(config: object) -> tuple[str, ...] | None:
    """Return the class names that `config` lists or indexes, ordered as the model's outputs."""
    config = vars(config) if isinstance(config, Namespace) else config
    if not isinstance(config, Mapping):
        return None
    candidates = [_parse_labels(config.get(key)) for key in _LABEL_KEYS]
    candidates += [find_config_labels(config.get(key)) for key in _CONFIG_SECTIONS]
    return next(filter(None, candidates), None)


def _parse_labels(names: object) -> tuple[str, ...] | None:
    if isinstance(names, str):  # ONNX's metadata holds only text.
        with suppress(ValueError, SyntaxError):
            names = ast.literal_eval(names)
    if isinstance(names, Mapping):
        if all(isinstance(value, Integral) for value in names.values()):
            names = {index: name for name, index in names.items()}
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(by_index))]
    if not isinstance(names, list | tuple | np.ndarray) or np.ndim(np.array(names, object)) != 1:
        return None
    # transformers writes LABEL_0, LABEL_1 and so on if the classes have no names.
    if not all(isinstance(name, str) and not re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    return tuple(map(str, names))


def create_timm_transform(module: nn.Module | None = None, **options: Any) -> Transform:
    """Build timm's evaluation transform for `module`. `options` go to `resolve_data_config`."""
    config = timm.data.resolve_data_config(model=module, **options)
    transform: Transform = timm.data.create_transform(**config)
    return transform
