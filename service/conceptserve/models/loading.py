"""Loading a classifier from a library's name, a factory, a module or a bundle."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from conceptserve.core.errors import ModelError, format_suggestions
from conceptserve.models.graphs.graph_model import Graph, GraphModel
from conceptserve.models.loaders import base, fine_tuning, saved_config, weights
from conceptserve.models.loaders.base import LoadedClassifier, freeze_module, model_build_context
from conceptserve.models.loaders.timm_loader import TimmLoader
from conceptserve.models.loaders.torchvision_loader import TorchvisionLoader
from conceptserve.models.loaders.weights import StateDict
from conceptserve.models.spec import Architecture, HeadLayer, ModelSpec
from conceptserve.models.transforms import Transform, import_object

ModelSource = str | Path | nn.Module

LOADERS: list[base.ModelLoader] = [TimmLoader(), TorchvisionLoader()]
"""The first one also handles names that have no LIBRARY/ prefix."""

_FACTORY_PATTERN = re.compile(r"[\w.]+:[\w.]+")


def is_factory(source: object) -> bool:
    """Return whether `source` has the form MODULE:FACTORY."""
    return isinstance(source, str) and bool(_FACTORY_PATTERN.fullmatch(source))


def _is_custom(source: object) -> bool:
    return isinstance(source, nn.Module) or is_factory(source)


def is_model_path(source: object) -> bool:
    """Return whether `source` is a model file, or a directory that `save_pretrained` wrote."""
    if not isinstance(source, str):
        return isinstance(source, Path)
    suffixes = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".onnx", ".pt2")
    paths = Path(source), Path(source, "config.json")
    return source.lower().endswith(suffixes) or any(path.is_file() for path in paths)


def load_model(
    source: ModelSource,
    weights_file: Path | None = None,
    transform_input: bool | None = None,
    weights_key: str | None = None,
    head: Sequence[HeadLayer] = (),
    inherited_config: Mapping[str, Any] | None = None,
) -> LoadedClassifier:
    """Load a library's model, a factory's result or a copy of a module.

    `transform_input`, `weights_key` and `head` are the fields of `ModelSettings`.

    Args:
        source: A library's model name, MODULE:FACTORY, or a module.
        weights_file: Default: the published weights, or those that the module has.
        inherited_config: The config of an earlier bundle. It applies to weights of the same
            architecture that have no config of their own.
    """
    checkpoint = weights.read_checkpoint(weights_file, weights_key) if weights_file else None
    is_fine_tuned = checkpoint is not None and not _is_custom(source)
    if transform_input is not None and not (
        is_fine_tuned and find_architecture(str(source)).transform_input
    ):
        raise ModelError(
            "transform_input is only for torchvision/inception_v3 and torchvision/googlenet "
            "with --weights."
        )
    if not is_fine_tuned:
        reject_head(head)
    saved = saved_config.read_saved_config(checkpoint) if checkpoint else {}

    def select_config(architecture: Architecture) -> Mapping[str, Any]:
        inherited = inherited_config or {}
        return saved or (inherited if saved_config.is_config_for(inherited, architecture) else {})

    if _is_custom(source):
        module = _copy_custom_module(source)
        if checkpoint:
            load_state(module, checkpoint.state)
        loaded = LoadedClassifier.from_custom_module(module, type(module).__name__)
        # A transformers model holds its own config.
        if problem_type := getattr(getattr(module, "config", None), "problem_type", None):
            return attach_checkpoint(loaded, checkpoint, {"problem_type": problem_type})
        return attach_checkpoint(loaded, checkpoint, select_config(loaded.architecture))
    architecture = find_architecture(str(source))
    if checkpoint is None:
        name = str(source).removeprefix("timm/").partition("@")[0]
        return LoadedClassifier(*_download_pretrained(architecture), name, is_pretrained=True)
    if transform_input is not None:
        architecture = architecture.model_copy(update={"transform_input": transform_input})
    config, state = select_config(architecture), checkpoint.state
    architecture = saved_config.apply_timm_config(architecture, config)
    probe = _build_probe(architecture, state)
    architecture = fine_tuning.infer_architecture(architecture, probe, state, head)
    name = architecture.name.partition(".")[0]
    loaded = LoadedClassifier(rebuild_model(architecture, state), architecture, name)
    return attach_checkpoint(loaded, checkpoint, config)


def attach_checkpoint(
    loaded: LoadedClassifier, checkpoint: weights.Checkpoint | None, config: Mapping[str, Any]
) -> LoadedClassifier:
    """Return `loaded` with `checkpoint`, its class names and the output type of `config`."""
    saved = checkpoint and (saved_config.read_adjacent_config(checkpoint.path) or checkpoint.extras)
    labels = saved_config.find_config_labels(saved)
    output = saved_config.get_output_type(config)
    return replace(loaded, checkpoint=checkpoint, labels=labels, output=output)


def reject_head(head: Sequence[HeadLayer]) -> None:
    """Raise ModelError if `head` is set, for a model that it cannot apply to."""
    if head:
        raise ModelError(
            f"--head {','.join(head)} applies only to a timm or torchvision architecture with "
            "--weights. Any other model defines its own head: remove --head."
        )


def restore_model(
    spec: ModelSpec, embedded_weights: Path | None, override: ModelSource | None
) -> nn.Module:
    """Load the model of `spec`, and check that it has the weights that the bundle was baked with.

    `embedded_weights` is the bundle's weights file, if it has one. `override` is the operator's
    own architecture or weights file.
    """
    weights_file = Path(str(override)) if is_model_path(override) else embedded_weights
    if override is not None and not is_model_path(override):
        head = () if _is_custom(override) else spec.architecture.head
        module = load_model(override, weights_file, head=head).module
    elif (graph_model := load_stored_graph(embedded_weights)) is not None:
        module = graph_model
        if weights_file and weights_file != embedded_weights:
            load_state(module, weights.read_checkpoint(weights_file).state)
    elif spec.architecture.library == "custom":
        raise ModelError(
            f"The bundle's model, {spec.name}, has a custom architecture, which is not stored "
            "as a graph. Name the function or class that builds it: --model MODULE:FACTORY."
        )
    elif weights_file:
        module = rebuild_model(spec.architecture, weights.read_checkpoint(weights_file).state)
    else:
        try:
            module = _download_pretrained(spec.architecture)[0]
        except ModelError:
            if spec.architecture.revision is None:
                raise
            # A mirror may have only the latest revision. The digest check below detects a change.
            latest = spec.architecture.model_copy(update={"revision": None})
            module = _download_pretrained(latest)[0]
    if (digest := weights.compute_weights_digest(module)) != spec.weights_digest:
        raise ModelError(
            f"The bundle was baked with other weights ({spec.weights_digest[:12]}, not "
            f"{digest[:12]}). To bake it again for these: conceptserve bake --from BUNDLE --model."
        )
    return module


def is_factory_required(spec: ModelSpec, embedded_weights: Path | None) -> bool:
    """Return whether the bundle's model needs the user's code to load."""
    is_custom = spec.architecture.library == "custom"
    return is_custom and weights.read_stored_graph(embedded_weights) is None


def load_stored_graph(path: Path | None) -> nn.Module | None:
    """Return the model in a bundle's weights file, if that file holds a graph."""
    if path and (graph := weights.read_stored_graph(path)):
        return build_graph_model(graph, weights.read_checkpoint(path).state)
    return None


def build_graph_model(graph: str, state: StateDict) -> nn.Module:
    """Build the model that the JSON `graph` describes, with the weights in `state`."""
    try:
        with model_build_context:
            return freeze_module(GraphModel(Graph.model_validate_json(graph), state))
    except Exception as error:  # A graph from an untrusted bundle may hold anything.
        raise ModelError(f"The model's graph cannot be run: {str(error)[:300]}") from error


def find_architecture(name: str) -> Architecture:
    """Return the architecture for `name`, which is NAME or LIBRARY/NAME, or raise ModelError."""
    prefix, _, suffix = name.partition("/")
    matches = ((item, suffix) for item in LOADERS if item.library == prefix and suffix)
    loader, bare_name = next(matches, (LOADERS[0], name))
    with suppress(ValidationError):
        if architecture := loader.find(bare_name):
            return architecture
    prefixes = "".join(f"{candidate.library}/NAME, " for candidate in LOADERS[1:])
    raise ModelError(
        f"No model is named {name!r}.{format_suggestions(bare_name, loader.names())} A model is a "
        f"{LOADERS[0].library} name, {prefixes}a Hugging Face repository, a file or MODULE:FACTORY."
    )


def rebuild_model(architecture: Architecture, state: StateDict) -> nn.Module:
    """Build a library's `architecture`, and load `state` into it."""
    module = _build_module(architecture, state)
    if architecture.head:
        state = weights.match_state_keys(state, module)
        if path := fine_tuning.find_replaced_head(_build_probe(architecture, state), state):
            module.set_submodule(path, fine_tuning.build_head(path, architecture.head, state))
    return freeze_module(load_state(module, state))


def detect_architecture(module: nn.Module) -> Architecture | None:
    """Return the library architecture that `module` appears to have, if any."""
    return next(filter(None, (loader.detect_architecture(module) for loader in LOADERS)), None)


def get_pretrained_transform(architecture: Architecture, module: nn.Module) -> Transform:
    """Return the evaluation transform of the published weights of `architecture`."""
    known = detect_architecture(module) if architecture.library == "custom" else architecture
    if known and (transform := _get_loader(known).get_pretrained_transform(known, module)):
        return transform
    raise ModelError(
        f"{architecture.name} has no pretrained transform. Give yours as --transform MODULE:NAME."
    )


def _get_loader(architecture: Architecture) -> base.ModelLoader:
    for loader in LOADERS:
        if loader.library == architecture.library:
            return loader
    raise ModelError(f"This release cannot load models from {architecture.library}: upgrade it.")


def _build_module(architecture: Architecture, state: StateDict) -> nn.Module:
    loader = _get_loader(architecture)
    try:
        with model_build_context:
            return loader.build(architecture, weights.strip_common_prefix(state))
    except Exception as error:
        raise ModelError(f"Cannot build {architecture.name}: {error}") from error


def _build_probe(architecture: Architecture, state: StateDict) -> nn.Module:
    """Build the module with `PROBE_CLASS_COUNT` classes. A backbone such as DINO gains a head."""
    outputs = fine_tuning.PROBE_CLASS_COUNT
    return _build_module(architecture.model_copy(update={"outputs": outputs}), state)


def _download_pretrained(architecture: Architecture) -> tuple[nn.Module, Architecture]:
    loader = _get_loader(architecture)
    try:
        with model_build_context:
            module, pinned = loader.download(architecture)
    except Exception as error:  # The hub client, its HTTP library and timm share no error type.
        location = f"the weights file that {loader.library}'s documentation links"
        if architecture.library == "timm":
            location = f"model.safetensors from https://huggingface.co/timm/{architecture.name}"
        raise ModelError(
            f"Cannot get the weights of {architecture.name}: {error}\nCheck the connection, or "
            f"download {location} on another machine and pass the file as --model."
        ) from error
    return freeze_module(module), pinned


def _copy_custom_module(source: ModelSource) -> nn.Module:
    """Deep-copy a module or a factory's result, without a DataParallel or torch.compile wrapper."""
    module = source if isinstance(source, nn.Module) else import_object(str(source))
    if not isinstance(module, nn.Module):
        try:
            with model_build_context:
                module = module()
        except Exception as error:
            raise ModelError(f"Cannot build the model from {source}: {error!r}") from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{source} gave a {type(module).__name__}, not a torch.nn.Module.")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    return copy.deepcopy(getattr(module, "_orig_mod", module))


def load_state(module: nn.Module, state: StateDict) -> nn.Module:
    """Load `state` into `module`, ignoring any wrapper prefix of its keys, and return `module`."""
    try:
        module.load_state_dict(weights.match_state_keys(state, module))
    except RuntimeError as error:
        raise ModelError(f"The weights do not fit the architecture. {str(error)[:600]}") from None
    return module
