"""The Open Inference Protocol (KServe's V2): what its REST and gRPC forms share."""

import asyncio
import struct
from dataclasses import dataclass
from typing import Any, Literal

from conceptserve.core.errors import ConceptServeError, RequestError
from conceptserve.core.result import Result
from conceptserve.core.version import VERSION
from conceptserve.explain.result_structs import parse_without_concept_lists
from conceptserve.serving.admission.infer_requests import ELEMENT_LENGTH, InferRequest
from conceptserve.serving.admission.uploads import Upload, validate_typed_options
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.observability.logs import set_caller_id
from conceptserve.serving.registry import LoadedModel
from conceptserve.serving.request import ClientRequest

# Each output's type and number of axes. The first axis is the image, and the second the rank.
_OUTPUTS: dict[str, tuple[Literal["BYTES", "FP32", "INT64"], int]] = {
    "result": ("BYTES", 1),
    "summary": ("BYTES", 1),
    "label": ("BYTES", 2),
    "index": ("INT64", 2),
    "probability": ("FP32", 2),
    "value": ("FP32", 2),
}
# Triton's and MLServer's clients send these. None of them affects a result.
_IGNORED_PARAMETERS = (
    "binary_data_output", "content_type", "headers", "priority", "sequence_", "timeout", "triton_",
)  # fmt: skip
_VERSION_LENGTH = 12
_STRUCT_CODES = {"FP32": "f", "INT64": "q"}

SERVER_METADATA: dict[str, Any] = {
    "name": "conceptserve",
    "version": VERSION,
    "extensions": ["binary_tensor_data"],
}


@dataclass(frozen=True)
class OutputTensor:
    """One output of a response. `values` are its elements, row by row."""

    name: str
    datatype: Literal["BYTES", "FP32", "INT64"]
    shape: list[int]
    values: list[Any]
    """Numbers, or UTF-8 `bytes` for BYTES."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}

    def to_raw_parts(self) -> list[bytes]:
        """Return the parts of the protocol's binary form. BYTES elements are not copied."""
        if self.datatype != "BYTES":
            code = _STRUCT_CODES[self.datatype]
            return [struct.pack(f"<{len(self.values)}{code}", *self.values)]
        return [part for value in self.values for part in (ELEMENT_LENGTH.pack(len(value)), value)]


def is_model_ready(gateway: Gateway, model: str) -> bool:
    """Return whether `model` is ready, or raise NotFoundError."""
    loaded = gateway.registry.find_entry(model).loaded
    return loaded is not None and loaded.backend.ready and not gateway.draining


def get_model_metadata(gateway: Gateway, model: str) -> dict[str, Any]:
    """Return the metadata of `model`. Its version is a prefix of its bundle's digest."""
    loaded = gateway.registry.find_entry(model).require_loaded()
    return {
        "name": model,
        "versions": [loaded.bundle.digest[:_VERSION_LENGTH]],
        "platform": "conceptserve",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": name, "datatype": _OUTPUTS[name][0], "shape": [-1] * _OUTPUTS[name][1]}
            for name in _list_output_names(loaded)
        ],
    }


def _list_output_names(loaded: LoadedModel) -> list[str]:
    """Return a model's outputs. A regression model has `value` for `probability`."""
    is_regression = loaded.bundle.manifest.model.output == "regression"
    return [name for name in _OUTPUTS if name != ("probability" if is_regression else "value")]


async def infer(client: ClientRequest, request: InferRequest) -> tuple[str, list[OutputTensor]]:
    """Explain the images of `request`, and return the model's version and the outputs.

    Any failure raises, since the protocol has no per-image error.
    """
    set_caller_id(request.id)
    model, images = request.model, request.images
    names = _list_output_names(client.gateway.registry.find_entry(model).require_loaded())
    for name, parameters in request.outputs.items():
        if name not in names:
            raise RequestError(f"There is no output {name[:50]!r}: use {', '.join(names)}.")
        if unknown := parameters.keys() - {"binary_data", "content_type"}:
            raise RequestError(f"The output parameter {min(unknown)[:50]!r} is not supported.")
    options = {k: v for k, v in request.parameters.items() if not k.startswith(_IGNORED_PARAMETERS)}
    upload = Upload(images, typed_options=validate_typed_options(options))
    outcomes = await client.explain_many(model, upload)
    columns: dict[str, list[Any]] = {name: [] for name in request.outputs or names}
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, ConceptServeError):
            raise type(outcome)(f"Image {index}: {outcome}") if len(images) > 1 else outcome
        result = parse_without_concept_lists(outcome.body)
        for name, values in columns.items():
            values += _get_output_values(name, outcome.body, result)
        await asyncio.sleep(0)
    outputs = []
    for name, values in columns.items():
        datatype, axis_count = _OUTPUTS[name]
        shape = [len(images), len(values) // len(images)]
        outputs.append(OutputTensor(name, datatype, shape[:axis_count], values))
    return result.model.bundle[:_VERSION_LENGTH], outputs


def _get_output_values(name: str, body: bytes, result: Result) -> list[Any]:
    """Return one image's elements of the output `name`."""
    if name == "result":
        return [body]
    if name == "summary":
        return [result.summary.encode()]
    if name == "label":
        return [prediction.label.encode() for prediction in result.predictions]
    return [getattr(prediction, name) for prediction in result.predictions]
