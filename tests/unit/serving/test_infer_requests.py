"""Parsing the Open Inference Protocol's binary tensors, and estimating its cost."""

import json

import numpy as np
import pytest

from conceptserve.images.decoding.decoder import decode_image
from conceptserve.serving.admission import infer_requests
from conceptserve.serving.admission.uploads import COPY_COST
from conceptserve.v1.open_inference_pb2 import ModelInferRequest

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 30, 40, 3), np.uint8)
TENSOR = {"name": "image", "datatype": "UINT8", "shape": PIXELS.shape}


def decode_images(request):
    return [np.asarray(decode_image(file).image) for file in request.images]


@pytest.mark.parametrize("is_raw_field_last", [True, False])
def test_grpc_raw_pixels_parse_in_any_field_order(is_raw_field_last):
    messages = (
        ModelInferRequest(id="a", inputs=[TENSOR]),
        ModelInferRequest(raw_input_contents=[PIXELS.tobytes()]),
    )
    parts = [message.SerializeToString() for message in messages]
    content = b"".join(parts if is_raw_field_last else parts[::-1])
    request = infer_requests.parse_grpc_request(2, content)
    assert request.id == "a"
    np.testing.assert_array_equal(decode_images(request), PIXELS)
    assert (infer_requests.estimate_grpc_cost(content) == COPY_COST) == is_raw_field_last


def test_grpc_integers_that_resemble_raw_contents_are_not_split():
    values = [0x3A, 4, 1, 2, 3, 4]  # The tag and the length of `raw_input_contents`.
    tensor = TENSOR | {"shape": [1, 2, 3], "contents": {"uint_contents": values}}
    content = ModelInferRequest(inputs=[tensor]).SerializeToString()
    (image,) = decode_images(infer_requests.parse_grpc_request(1, content))
    assert image.ravel().tolist() == values
    assert infer_requests.estimate_grpc_cost(content).memory_bytes > 8 * len(content)


@pytest.mark.parametrize("datatype", ["UINT8", "BYTES"])
def test_rest_cost_is_one_copy_only_for_raw_pixels(datatype):
    tensor = TENSOR | {"datatype": datatype, "parameters": {"binary_data_size": PIXELS.size}}
    header = json.dumps({"id": "UINT8", "inputs": [tensor]}).encode()
    cost = infer_requests.estimate_rest_cost(len(header), header + PIXELS.tobytes())
    assert (cost == COPY_COST) == (datatype == "UINT8")
