"""Loading ONNX files. ONNX Runtime runs one only as the reference for its converted graph."""

import os
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from conceptserve.core.arrays import Array
from conceptserve.core.errors import ModelError
from conceptserve.models.graphs.onnx_converter import OnnxFile
from conceptserve.models.loaders import saved_config
from conceptserve.models.loaders.base import LoadedClassifier, model_build_context
from conceptserve.models.loaders.huggingface_loader import PROCESSOR_FILENAME, load_image_processor

# Unless this variable is set, importing ONNX Runtime writes a device id and queues an event. It is
# read once, so the caller's environment is restored afterwards.
_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_previous_value = os.environ.get(_TELEMETRY_VARIABLE)
os.environ[_TELEMETRY_VARIABLE] = "1"
try:
    import onnxruntime
finally:
    if _previous_value is None:
        del os.environ[_TELEMETRY_VARIABLE]
    else:
        os.environ[_TELEMETRY_VARIABLE] = _previous_value
# The calling program may have imported it first.
onnxruntime.disable_telemetry_events()

_ACTIVATIONS = {
    "Softmax": methodcaller("softmax", 1),
    "LogSoftmax": methodcaller("log_softmax", 1),
    "Sigmoid": methodcaller("sigmoid"),
}
_IDENTITY_OPS = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "Cast")


def load_onnx_model(path: Path) -> LoadedClassifier:
    """Load the ONNX file `path`, with any class names, task and processor saved with it."""
    file = OnnxFile(path)
    metadata = {entry.key: entry.value for entry in file.model.metadata_props}
    # Optimum writes the model's configs beside model.onnx.
    config = saved_config.read_adjacent_config(path)
    transform = None
    if config and path.with_name(PROCESSOR_FILENAME).is_file():
        # Without a processor, the bake asks for --transform.
        with suppress(OSError, ValueError), model_build_context:
            transform = load_image_processor(path.parent)
    return replace(
        LoadedClassifier.from_custom_module(OnnxRuntimeModel(file), path.stem),
        transform=transform,
        convert=file.convert,
        labels=saved_config.find_config_labels(metadata) or saved_config.find_config_labels(config),
        output=saved_config.get_output_type(config),
    )


class OnnxRuntimeModel(nn.Module):
    """Runs an ONNX file in ONNX Runtime, as the reference for its converted graph."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        model = onnx.ModelProto()
        model.CopyFrom(file.model)
        output_names = [output.name for output in model.graph.output]
        self._activations = {name: _find_activation(model.graph, name) for name in output_names}
        logit_names = [node.input[0] for node in self._activations.values() if node]
        self._output_names = list(dict.fromkeys([*output_names, *logit_names]))
        for name in self._output_names[len(self._activations) :]:
            model.graph.output.add().name = name
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._file = file
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its errors have no common type.
            raise ModelError(f"ONNX Runtime cannot load {file.path}: {error}") from error

    def forward(self, images: Tensor) -> object:
        images = images.permute(0, 2, 3, 1) if self._file.channels_last else images
        columns = zip(*map(self._run_image, images.numpy()), strict=True)
        batches = (torch.from_numpy(np.stack(rows)) for rows in columns)
        values = dict(zip(self._output_names, batches, strict=True))
        outputs = {
            name: _replay_activation(node, values, values[name]) if node else values[name]
            for name, node in self._activations.items()
        }
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _run_image(self, image: Array) -> list[Array]:
        """Return each output for `image`. An output of the file may have lost its batch axis."""
        batch_size = self._file.batch_size or 1
        inputs = {self._file.input.name: image[None].repeat(batch_size, 0)}
        outputs = self._session.run(self._output_names, inputs)
        return [rows[0] if np.shape(rows)[:1] == (batch_size,) else rows for rows in outputs]


def _find_activation(graph: onnx.GraphProto, output_name: str) -> onnx.NodeProto | None:
    """Return the softmax or sigmoid whose values an output holds, if there is one."""
    producers = {node.output[0]: node for node in graph.node}
    node = producers.get(output_name)
    while node and node.op_type in _IDENTITY_OPS:
        node = producers.get(node.input[0])
    return node if node and node.op_type in _ACTIVATIONS else None


def _replay_activation(node: onnx.NodeProto, values: dict[str, Tensor], output: Tensor) -> Tensor:
    """Recompute `output` in PyTorch, so that `ActivationRecorder` records the input of `node`."""
    logits = values[node.input[0]]
    replayed = _ACTIVATIONS[node.op_type](logits.reshape(len(logits), -1)).view(output.shape)
    return replayed if torch.allclose(replayed, output.float(), atol=1e-5) else output
