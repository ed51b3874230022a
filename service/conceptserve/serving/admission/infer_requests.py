"""Parsing Open Inference Protocol requests.

A large one is parsed in a child process, unless it holds raw pixels.
"""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, InstanceOf, StrictInt, ValidationError

from conceptserve.core import limits
from conceptserve.core.arrays import Array
from conceptserve.core.errors import RequestError
from conceptserve.core.records import describe_validation_error
from conceptserve.images.preprocessing.cost import PreprocessingCost
from conceptserve.serving.admission import uploads
from conceptserve.serving.admission.uploads import COPY_COST, check_image_count
from conceptserve.v1 import open_inference_pb2 as messages

ELEMENT_LENGTH = struct.Struct("<I")
"""The prefix of each element in the binary form of a BYTES tensor."""

_SCANNED_PREFIX_BYTES = 4096
# The tag of `raw_input_contents`, and its length as a varint.
_RAW_CONTENTS_PATTERN = re.compile(rb"\x3a(?=([\x80-\xff]{0,3}[\x00-\x7f]))")
_PIXEL_RANGE_MESSAGE = "UINT8 data must be whole numbers from 0 to 255."


@dataclass(frozen=True)
class InferRequest:
    """An inference request, from either REST or gRPC."""

    model: str
    id: str | None
    images: list[bytes]
    """Each is an image file."""
    parameters: Mapping[str, object]
    outputs: Mapping[str, Mapping[str, object]]
    """The parameters of each requested output, by name. Empty requests all outputs."""


@dataclass(frozen=True)
class InputTensor:
    """A request's input. `data` is either its raw bytes or a sequence of its elements."""

    datatype: str
    shape: Sequence[int]
    data: memoryview | Sequence[object]

    def to_image_files(self, max_images: int) -> list[bytes]:
        """Return at most `max_images` image files, or raise RequestError."""
        shape = list(self.shape)
        # Our metadata gives the image count as -1, and clients copy that shape.
        fixed_shape = shape[1:] if shape[:1] == [-1] else shape
        if all(side >= 0 for side in fixed_shape):
            if self.datatype == "BYTES":
                check_image_count(math.prod(fixed_shape), max_images)
                elements = self._read_elements(max_images)
                check_image_count(len(elements), max_images)
                return [uploads.decode_if_base64(element) for element in elements]
            is_rgb = len(fixed_shape) >= 3 and len(shape) <= 4 and shape[-1] == 3
            if self.datatype == "UINT8" and is_rgb:
                count, height, width, _ = [1, *shape][-4:]
                check_image_count(abs(count) if height and width else 0, max_images)
                limits.check_size(width, height)
                images = self._read_pixels().reshape(-1, height * width * 3)
                check_image_count(len(images), max_images)
                # The cache and backends take files. A PPM file is a header plus the raw pixels.
                header = b"P6 %d %d 255\n" % (width, height)
                return [header + pixels.data for pixels in images]
        raise RequestError(
            f"The input is {self.datatype[:20]} of shape {shape[:8]}. Send image files as BYTES of "
            "shape [N], or RGB pixels from 0 to 255 as UINT8 of shape [N, height, width, 3]. The "
            "server resizes and normalises them itself."
        )

    def _read_elements(self, max_images: int) -> list[object]:
        if isinstance(self.data, memoryview):
            elements: list[object] = list(_split_elements(self.data, max_images))
        else:
            elements = list(self.data)
            while any(isinstance(element, list) for element in elements):  # JSON may nest them.
                elements = [x for e in elements for x in (e if isinstance(e, list) else [e])]
        self._check_element_count(len(elements))
        return elements

    def _read_pixels(self) -> Array:
        data = self.data
        try:
            if isinstance(data, memoryview):
                values: Array = np.frombuffer(data, np.uint8)
            elif isinstance(data, list):
                values = np.asarray(data)
            else:  # Protobuf's integers, which `asarray` would first copy to a list.
                values = np.fromiter(data, np.uint8, len(data))
        except OverflowError:
            raise RequestError(_PIXEL_RANGE_MESSAGE) from None
        except ValueError:
            raise RequestError("The input's rows differ in length.") from None
        self._check_element_count(values.size)
        if values.dtype == np.uint8:
            return values
        if values.dtype.kind not in "iu" or values.min() < 0 or values.max() > 255:
            raise RequestError(_PIXEL_RANGE_MESSAGE)
        return values.astype(np.uint8)

    def _check_element_count(self, count: int) -> None:
        expected = math.prod(self.shape)
        prefix = f"The input has {count:,} elements, but its shape"
        if expected < 0 and (not count or count % expected):
            shape = list(self.shape)[:8]
            raise RequestError(f"{prefix} {shape} needs a positive multiple of {-expected:,}.")
        if expected >= 0 and count != expected:
            raise RequestError(f"{prefix} needs {expected:,}.")


class _JsonOutput(BaseModel):
    name: str
    parameters: dict[str, object] | None = None


class _JsonInput(_JsonOutput):
    datatype: str
    shape: list[StrictInt]
    data: InstanceOf[list[object]] | None = None  # Validating it would copy it.


class _JsonRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, object] | None = None
    inputs: list[_JsonInput]
    outputs: list[_JsonOutput] | None = None


def parse_rest_request(model: str, json_length: int, max_images: int, body: bytes) -> InferRequest:
    """Parse a REST `body`: `json_length` bytes of JSON, followed by any binary data."""
    request = _parse_json_request(body[:json_length])
    tensor = _get_only_input(request.inputs)
    if tensor.data is None and "binary_data_size" not in (tensor.parameters or {}):
        raise RequestError("The input has neither `data` nor the parameter `binary_data_size`.")
    data = memoryview(body)[json_length:] if tensor.data is None else tensor.data
    images = InputTensor(tensor.datatype, tensor.shape, data).to_image_files(max_images)
    outputs = {output.name: output.parameters or {} for output in request.outputs or ()}
    return InferRequest(model, request.id, images, request.parameters or {}, outputs)


def _parse_json_request(content: bytes) -> _JsonRequest:
    try:
        return _JsonRequest.model_validate(uploads.parse_json_object(content))
    except ValidationError as error:
        detail = describe_validation_error(error)
        raise RequestError(f"This is not an inference request: {detail}") from None


def estimate_rest_cost(json_length: int, body: bytes) -> PreprocessingCost:
    """Estimate the cost of `parse_rest_request`."""
    is_short = json_length <= _SCANNED_PREFIX_BYTES
    if is_short and _has_pixel_input(_parse_json_request(body[:json_length]).inputs):
        return COPY_COST
    cost, raw_bytes = uploads.estimate_text_cost(body[:json_length]), len(body) - json_length
    return PreprocessingCost(cost.memory_bytes + 6 * raw_bytes, cost.seconds + 8e-9 * raw_bytes)


def parse_grpc_request(max_images: int, content: bytes) -> InferRequest:
    """Parse `content`, a serialised ModelInferRequest."""
    split = _split_raw_contents(content)
    request, raw = split or (uploads.parse_protobuf(messages.ModelInferRequest, content), None)
    tensor = _get_only_input(request.inputs)
    data: memoryview | Sequence[object] = tensor.contents.uint_contents
    if request.raw_input_contents:
        data = memoryview(request.raw_input_contents[0])
    elif raw is not None:
        data = raw
    elif tensor.datatype == "BYTES":
        data = tensor.contents.bytes_contents
    images = InputTensor(tensor.datatype, tensor.shape, data).to_image_files(max_images)
    parameters = _unpack_parameters(request.parameters)
    outputs = {output.name: _unpack_parameters(output.parameters) for output in request.outputs}
    return InferRequest(request.model_name, request.id, images, parameters, outputs)


def estimate_grpc_cost(content: bytes) -> PreprocessingCost:
    """Estimate the cost of `parse_grpc_request`, which is highest for `uint_contents`."""
    size, split = len(content), _split_raw_contents(content)
    if split and _has_pixel_input(split[0].inputs):
        return COPY_COST
    # Protobuf writes the inputs before the raw contents, so their type is near the start.
    if b"BYTES" in content[:_SCANNED_PREFIX_BYTES] or split:
        return PreprocessingCost(7 * size, 8e-9 * size)
    # Each integer takes four bytes, in an array that doubles until it holds them all.
    return PreprocessingCost(9 * size // 2 + 8 * 2 ** (size - 1).bit_length(), 40e-9 * size)


def _split_raw_contents(content: bytes) -> tuple[messages.ModelInferRequest, memoryview] | None:
    """If `content` ends with raw contents, return its other fields and a view of those contents."""
    for field in _RAW_CONTENTS_PATTERN.finditer(content, 0, _SCANNED_PREFIX_BYTES):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(field[1]))
        if field.end(1) + length == len(content):
            with suppress(RequestError):  # The match may be inside another field.
                head = uploads.parse_protobuf(messages.ModelInferRequest, content[: field.start()])
                return head, memoryview(content)[field.end(1) :]
    return None


def _has_pixel_input(
    inputs: Sequence[_JsonInput | messages.ModelInferRequest.InferInputTensor],
) -> bool:
    return _get_only_input(inputs).datatype == "UINT8"


def _get_only_input[T](inputs: Sequence[T]) -> T:
    if len(inputs) != 1:
        raise RequestError(f"Send one input that holds all the images, not {len(inputs)}.")
    return inputs[0]


def _unpack_parameters(parameters: Mapping[str, messages.InferParameter]) -> dict[str, object]:
    return {name: value for name, oneof in parameters.items() for _, value in oneof.ListFields()}


def _split_elements(raw: memoryview, max_images: int) -> list[bytes]:
    """Split raw BYTES data into at most `max_images` elements. Each follows its length."""
    elements: list[bytes] = []
    end = 0
    while end + ELEMENT_LENGTH.size <= len(raw):
        start = end + ELEMENT_LENGTH.size
        end = start + ELEMENT_LENGTH.unpack_from(raw, end)[0]
        elements.append(raw[start:end].tobytes())
        check_image_count(len(elements), max_images)
    if end != len(raw):
        raise RequestError(
            "Raw BYTES data must hold as many elements as its shape says, each after its length "
            "in four little-endian bytes."
        )
    return elements
