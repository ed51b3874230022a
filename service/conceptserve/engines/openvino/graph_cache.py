"""A model's OpenVINO graph, with a disk cache so that later starts need no torch."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conceptserve import engines, models
from conceptserve.core.arrays import Array
from conceptserve.core.storage.disk_cache import compute_file_checksum, get_cache_directory
from conceptserve.core.version import compute_code_digest, get_library_versions
from conceptserve.engines.base import ModuleFactory
from conceptserve.engines.openvino.bindings import ov
from conceptserve.models.spec import ModelSpec, Split

log = logging.getLogger(__name__)

_GRAPH_FILES = ("head.npy", "model.bin", "model.xml")
_CHECKSUM_FILE = "checksums.txt"


@dataclass(frozen=True)
class ConvertedGraph:
    """A converted `FeatureExtractor`, and the weights of the model's head."""

    model: ov.Model
    head_weights: Array
    """`(classes, channels)`; empty unless the head is linear."""

    def has_head(self, split: Split) -> bool:
        """Return whether the first output is the logits. If not, the graph ends at the layer."""
        return len(self.model.outputs) == 2 + bool(split.early_layers)


def load_classifier_graph(
    spec: ModelSpec, module: ModuleFactory, stored_model_digest: str | None = None
) -> ConvertedGraph:
    """Return the graph of `module`, from the cache if its architecture can be identified.

    `stored_model_digest`, as in `EngineSettings`, identifies a custom architecture without torch.
    """

    def convert(factory: ModuleFactory = module) -> ConvertedGraph:
        from conceptserve.engines.openvino.conversion import convert_classifier

        return ConvertedGraph(*convert_classifier(factory(), spec))

    key_parts = [
        spec.model_dump_json(include={"architecture", "weights_digest", "preprocessing", "split"}),
        get_library_versions("timm", "torchvision"),
    ]
    if spec.architecture.library == "custom" and stored_model_digest:
        key_parts.append(stored_model_digest)
    elif spec.architecture.library == "custom":
        from conceptserve.models.graphs.graph_model import GraphModel

        if not isinstance(model := module(), GraphModel):
            # Its code may have changed under the same name.
            return convert(lambda: model)
        key_parts.append(model.serialize_graph())
    return load_cached_graph(" ".join(key_parts), convert)


def load_cached_graph(identity: str, convert: Callable[[], ConvertedGraph]) -> ConvertedGraph:
    """Read a converted model from the cache, or `convert` it if it is missing or damaged."""
    identity += f" {compute_code_digest(engines, models)} {get_library_versions('torch')}"
    key = hashlib.sha256(f"{identity} {ov.get_version()}".encode()).hexdigest()[:32]
    directory = get_cache_directory() / "graphs" / key
    try:
        if (directory / _CHECKSUM_FILE).read_bytes() == _compute_checksums(directory):
            return _read_graph(directory)
        log.warning("The converted model in %s is damaged, so it is converted again.", directory)
    except (RuntimeError, OSError) as error:
        log.debug("No converted model can be read from %s: %s", directory, error)
    graph = convert()
    try:
        _save_graph(graph, directory)
        # A graph rounds differently once it has been saved, and every start should agree.
        return _read_graph(directory)
    except (RuntimeError, OSError) as error:
        log.info("The converted model cannot be cached: %s", error)
    return graph


def _compute_checksums(directory: Path) -> bytes:
    lines = (f"{compute_file_checksum(directory / name)} {name}\n" for name in _GRAPH_FILES)
    return "".join(lines).encode()


def _read_graph(directory: Path) -> ConvertedGraph:
    model = ov.Core().read_model(directory / "model.xml")
    return ConvertedGraph(model, np.load(directory / "head.npy"))


def _save_graph(graph: ConvertedGraph, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as staging:
        ov.save_model(graph.model, Path(staging, "model.xml"), compress_to_fp16=False)
        np.save(Path(staging, "head.npy"), graph.head_weights)
        Path(staging, _CHECKSUM_FILE).write_bytes(_compute_checksums(Path(staging)))
        # The checksums arrive last, so that no other process reads a half-written graph.
        for name in (*_GRAPH_FILES, _CHECKSUM_FILE):
            Path(staging, name).replace(directory / name)
