"""Reading, writing and identifying weights, without running pickled code."""

import hashlib
import json
import pickle
import re
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from conceptserve.core.errors import ModelError
from conceptserve.models.graphs.graph_model import GraphModel

StateDict = dict[str, Tensor]

# The keys under which training loops save weights. As in timm, the moving average is preferred.
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_GRAPH_KEY = "conceptserve.graph"
# A tensor of JSON bytes. safetensors writes metadata entries in random order, so a second entry
# would give identical bakes different digests.
_CONFIG_KEY = "conceptserve.config"
# State that training saves beside a model, and that does not affect its predictions.
_TRAINING_ONLY = re.compile(
    r"criterion|loss|metric|(^|[._])(acc|accuracy|f1|auroc|n_averaged|(class|pos)_weights?)($|\.)"
)
_SAVE_WEIGHTS_HINT = (
    "    torch.save(model.state_dict(), 'weights.pt')\n"
    "Then give --weights weights.pt, and the architecture or its factory as --model."
)


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a weights file."""

    path: Path
    state: StateDict
    extras: Mapping[str, object]
    """What the training loop saved beside the weights."""
    key: str | None
    """The entry or name prefix under which the weights were found."""
    other_keys: tuple[str, ...]
    """The other entries that hold a state dict."""
    config: Mapping[str, Any]
    """The config from `attach_config`, if this is a bundle's file."""


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """Read a safetensors file, or a file from `torch.save` that holds a state dict.

    `key` selects the weights: an entry of the file, a prefix of the weights' names, or both with a
    dot between them.
    """
    config = {}
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = safetensors.torch.load_file(path)
            tensors.pop(_CONFIG_KEY, None)
            contents: object = tensors
            config = read_stored_config(path)
        else:
            _reject_other_formats(path)
            contents = _load_restricted_pickle(path)
    except (OSError, EOFError, RuntimeError, KeyError, IndexError, SafetensorError) as error:
        raise ModelError(f"Cannot read the weights in {path}: {error}") from error
    entries = contents if isinstance(contents, Mapping) else {}
    states = {name: value for name, value in entries.items() if _is_state_dict(value)}
    if _is_state_dict(entries):
        states = {"": entries}
    if not states:
        if any(hasattr(value, "_modules") for value in (contents, *entries.values())):
            raise _create_pickled_model_error(path)
        raise ModelError(f"{path} holds no state dict, at its top or under one of its keys.")
    entry, _, prefix = (key or "").partition(".")
    if not key or entry not in states:
        standard_keys = [name for name in _STATE_DICT_KEYS if name in states]
        if not standard_keys and len(states) > 1:
            raise _create_weights_key_error(f"{path} holds several sets of weights", list(states))
        entry, prefix = (standard_keys or list(states))[0], key or ""
    state = dict(states[entry])
    if prefix and not (state := _select_prefix(state, f"{prefix.rstrip('.')}.")):
        roots = {name.partition(".")[0] for name in states[entry]} | states.keys() - {""}
        raise _create_weights_key_error(f"{path} has no weights under {key!r}", sorted(roots))
    other_keys = tuple(name for name in states if name != entry)
    selected_key = ".".join(filter(None, (entry, prefix))) or None
    return Checkpoint(path, state, entries if entry else {}, selected_key, other_keys, config)


def read_stored_graph(path: Path | None) -> str | None:
    """Return the JSON graph in the bundle weights file `path`, if there is one."""
    if path is None or path.suffix.lower() != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        graph: str | None = (file.metadata() or {}).get(_GRAPH_KEY)
    return graph


def attach_config(module: nn.Module, config: Mapping[str, Any]) -> None:
    """Make `serialize_weights` store `config` with the weights of `module`."""
    vars(module)[_CONFIG_KEY] = config


def read_stored_config(path: Path) -> dict[str, Any]:
    """Return the config in a bundle's weights file, or {} if there is none."""
    with safetensors.safe_open(path, "pt") as file:
        if _CONFIG_KEY not in file.keys():  # noqa: SIM118  It is not a mapping.
            return {}
        try:
            return dict(json.loads(file.get_tensor(_CONFIG_KEY).numpy().tobytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{_CONFIG_KEY} in {path} is not a JSON object: {error}") from None


def is_onnx(path: Path) -> bool:
    """Return whether `path` is an ONNX model, by its suffix or its first bytes."""
    if path.suffix.lower() in (".onnx", ".safetensors") or not path.is_file():
        return path.suffix.lower() == ".onnx"
    with path.open("rb") as file:
        # The first field is the version of the format, and the second the producer or the graph.
        return bool(re.match(rb"\x08[\x03-\x1f][\x12:]", file.read(3)))


def _reject_other_formats(path: Path) -> None:
    if is_onnx(path):
        raise ModelError(
            f"{path} is an ONNX model, not weights. Give it to `bake` as --model, with no "
            "architecture. Its bundle needs no --model."
        )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] or name for name in archive.namelist()}
        if "constants.pkl" in names:
            raise ModelError(
                f"{path} is a TorchScript program, which PyTorch no longer supports. In the "
                f"code that trained the model, save its weights alone:\n{_SAVE_WEIGHTS_HINT}"
            )
        if names & {"archive_format", "serialized_exported_program.json"}:
            load = f"torch.export.load({str(path)!r}).module()"
            raise _create_unsafe_file_error(path, "a torch.export program", load)


def _create_pickled_model_error(path: Path) -> ModelError:
    load = f"torch.load({str(path)!r}, weights_only=False)"
    return _create_unsafe_file_error(path, "a whole pickled model", load)


def _create_unsafe_file_error(path: Path, kind: str, load_expression: str) -> ModelError:
    return ModelError(
        f"{path} is {kind}, and loading it could run code. If you trust it, save its weights "
        f"alone:\n    model = {load_expression}\n{_SAVE_WEIGHTS_HINT}"
    )


class _PickleStub:
    """Replaces any class or function that a pickle names, so that none of them runs."""

    def __new__(cls, *args: object, **kwargs: object) -> "OrderedDict[str, object]":  # type: ignore[misc]
        return OrderedDict()


def _load_restricted_pickle(path: Path) -> object:
    """Load tensors, NumPy's numbers and plain data. Any other object becomes a dict."""
    safe_globals: dict[str, Any] = {"argparse.Namespace": Namespace}
    safe_globals |= {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
    for package in ("core", "_core"):  # NumPy 2 renamed it.
        safe_globals[f"numpy.{package}.multiarray.scalar"] = np.float64(0).__reduce__()[0]
        safe_globals[f"numpy.{package}.multiarray._reconstruct"] = np.zeros(0).__reduce__()[0]
    unsafe_names: list[str] = []
    try:
        if zipfile.is_zipfile(path):
            unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        substitutes = dict.fromkeys(unsafe_names, _PickleStub) | safe_globals
        allowed = [(substitute, name) for name, substitute in substitutes.items()]
        dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"}
        with torch.serialization.safe_globals([*allowed, *dtypes]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, TypeError, ValueError, AttributeError) as error:
        if "torch.nn.modules" in f"{unsafe_names} {error}":
            raise _create_pickled_model_error(path) from None
        raise ModelError(
            f"{path} is damaged or holds more than tensors, and loading it could run code. Save "
            "the weights alone: torch.save(model.state_dict(), path)."
        ) from None


def _is_state_dict(value: object) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items())


def _select_prefix(state: StateDict, prefix: str) -> StateDict:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def _create_weights_key_error(problem: str, keys: list[str]) -> ModelError:
    return ModelError(f"{problem}. Choose with --weights-key: {', '.join(keys)}.")


def match_state_keys(state: StateDict, module: nn.Module) -> StateDict:
    """Return the weights of `module` in `state`, without a wrapper's prefix such as Lightning's.

    Weights outside the module are dropped only if their names mark them as training state.

    Raises:
        ModelError: There are several copies of the module, or other weights that may matter.
    """
    expected = set(module.state_dict())
    if expected == state.keys():
        return state
    state = {name.replace("_orig_mod.", ""): value for name, value in state.items()}
    match_counts = Counter(
        name[:start]
        for name in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in expected
    )
    if not match_counts:
        return state
    max_count = max(match_counts.values())
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    keys = [prefix.rstrip(".") for prefix in prefixes]
    if "" not in prefixes and len(prefixes) > 1 and 2 * max_count > len(expected):
        raise _create_weights_key_error("The file holds the model more than once", keys)
    prefix = min(prefixes, key=len)
    extra_names = [k for k in state if not k.startswith(prefix) and not _TRAINING_ONLY.search(k)]
    if extra_names:
        raise ModelError(
            f"Beside the model under {keys[0]!r}, the file has {', '.join(extra_names[:4])}. If "
            "predictions use those, give the whole model as --model MODULE:FACTORY. If they do "
            f"not, add --weights-key {keys[0]}."
        )
    selected = _select_prefix(state, prefix).items()
    return {k: v for k, v in selected if k in expected or not _TRAINING_ONLY.search(k)}


def strip_common_prefix(state: StateDict) -> StateDict:
    """Drop the training-only entries of `state`, and every prefix that all other keys share."""
    state = {name: value for name, value in state.items() if not _TRAINING_ONLY.search(name)}
    while len(roots := {name.partition(".")[0] for name in state}) == 1:
        if not (stripped := _select_prefix(state, f"{roots.pop()}.")):
            break
        state = stripped
    return state


def serialize_weights(module: nn.Module) -> bytes:
    """Return the weights of `module` as a safetensors file, with its graph if it has one."""
    # Cloned, since safetensors rejects tensors that share memory.
    state = {name: value.contiguous().clone() for name, value in module.state_dict().items()}
    if config := vars(module).get(_CONFIG_KEY):
        state[_CONFIG_KEY] = torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)
    graph = {_GRAPH_KEY: module.serialize_graph()} if isinstance(module, GraphModel) else None
    return safetensors.torch.save(state, graph)


def compute_weights_digest(module: nn.Module) -> str:
    """Return the SHA-256 of the weights of `module`, independent of their file format."""
    digest = hashlib.sha256()
    for name, value in sorted(module.state_dict().items()):
        if not name.endswith("num_batches_tracked"):
            digest.update(f"{name}{tuple(value.shape)}".encode())
            digest.update(value.to(torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
