"""The most expensive valid requests for every route, for `heavy.py` and `soak.py`."""

import base64
import json
import random
import time
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import grpc
from PIL import Image

from conceptserve.images.encoding import encode_image
from conceptserve.v1 import explain_pb2, explain_pb2_grpc, open_inference_pb2
from load import make_unique

REJECTED_STATUSES = {"429", "503", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
INFER_PATH = "/v2/models/default/infer"
OVERLAY_OPTIONS = {"size": 2048, "format": "png"}


class HeavyRequests:
    """A client that sends requests that miss the cache. Each method returns a status string.

    `files` is the result of `inputs.make_largest_files`.
    """

    def __init__(self, files, url, http, channel):
        self.files, self.url, self.http = files, url, http
        self.stub = explain_pb2_grpc.ExplainServiceStub(channel)
        self.infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self.explain = channel.unary_unary("/conceptserve.v1.ExplainService/Explain")
        self.bmp_message, self.bmp_created_at = b"", 0
        self.phone_jpeg = encode_image(
            Image.linear_gradient("L").resize((4032, 3024)).convert("RGB")
        )
        self.bmp_base64 = base64.b64encode(files["BMP"] + bytes(-len(files["BMP"]) % 3))

    @classmethod
    @asynccontextmanager
    async def connect(cls, files, url, grpc_address):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
            grpc.aio.insecure_channel(grpc_address, options) as channel,
        ):
            yield cls(files, url, http, channel)

    def get_workloads(self, interface):
        """Map each workload name to its client count and the request functions to cycle through."""
        files, is_rest = self.files, interface == "rest"
        send_file, send_overlay = (
            (self.post_file, self.post_overlay) if is_rest else (self.call, self.call_overlay)
        )
        batches = [self.post_form] if is_rest else [self.call_batch, self.call_stream]
        parsed = [self.post_json, self.post_v1, self.post_predictions, self.post_raw_tensor]
        parsed += [partial(self.post_json_tensor, nested) for nested in (False, True)]
        if not is_rest:
            parsed = [partial(self.call_tensor, raw) for raw in (False, True)]
        formats = [partial(send_file, file) for file in files.values()]
        return {
            "every format": (4, [*formats, partial(send_overlay, files["PNG"])]),
            "64 flat PNGs": (2, [partial(send, files["PNG"]) for send in batches]),
            "64 phone JPEGs": (3, [partial(send, self.phone_jpeg) for send in batches]),
            "6 MB phone JPEGs": (24, [partial(send_file, self.phone_jpeg.ljust(6_000_000, b"\0"))]),
            "base64 and tensors": (6, parsed),
            "47 MB uploads": (
                48,
                [partial(self.post_file, files["BMP"]) if is_rest else self.call_bmp],
            ),
        }

    async def post(self, path, data, **settings):
        async with self.http.post(self.url + path, data=data, **settings) as response:
            body = await response.read()
        failed = response.ok and body.count(b'{"error"') > body.count(b'"code":"overloaded"')
        unavailable = b'"code":"unavailable"' in body
        return "503" if unavailable else "an image failed" if failed else str(response.status)

    async def post_parts(self, path, *parts, **settings):
        """Stream `parts` in 1 MiB chunks, to avoid copying them into one body."""

        async def iter_chunks():
            for part in parts:
                for start in range(0, len(part), 2**20):
                    yield memoryview(part)[start : start + 2**20]

        return await self.post(path, iter_chunks(), **settings)

    async def post_file(self, file):
        return await self.post_parts("/v1/explain", file, make_unique(b""))

    async def post_overlay(self, file):
        return await self.post("/v1/overlay", make_unique(file), params=OVERLAY_OPTIONS)

    async def post_form(self, file):
        form = aiohttp.FormData()
        for _ in range(64):
            form.add_field("image", make_unique(file), filename="image")
        return await self.post("/v1/batch", form)

    async def post_base64(self, path, prefix, suffix):
        return await self.post_parts(
            path, prefix, self.bmp_base64, base64.b64encode(make_unique(b"")), suffix
        )

    async def post_json(self):
        return await self.post_base64("/v1/explain", b'{"image": "', b'"}')

    async def post_v1(self):
        path = "/v1/models/default:explain"
        return await self.post_base64(path, b'{"instances": [{"b64": "', b'"}]}')

    async def post_predictions(self):
        return await self.post_base64("/predictions/default", b'"', b'"')

    async def post_json_tensor(self, nested):
        side = 1700 if nested else 3300
        first = b"%d,%d,%d" % (*random.randbytes(3),)
        pixel = b"[%b]" if nested else b"%b"
        data = pixel % first, (b"," + pixel % b"0,0,0") * (side * side - 1)
        head = b'{"inputs":[{"name":"x","datatype":"UINT8","shape":[%d,%d,3],"data":['
        return await self.post_parts(INFER_PATH, head % (side, side), *data, b"]}]}")

    async def post_raw_tensor(self):
        metadata, data = _make_pixel_input(5000)
        metadata["parameters"] = {"binary_data_size": len(data)}
        head = json.dumps({"inputs": [metadata]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        return await self.post_parts(INFER_PATH, head, data, headers=headers)

    async def call(self, file):
        return await _get_status(
            self.stub.Explain(explain_pb2.ExplainRequest(image=make_unique(file)))
        )

    async def call_bmp(self):
        """Send the BMP. The message is reused for a second, as copying it saturates a core."""
        if time.monotonic() > self.bmp_created_at + 1:
            self.bmp_message = _encode_field(1, make_unique(self.files["BMP"]))
            self.bmp_created_at = time.monotonic()
        return await _get_status(self.explain(self.bmp_message))

    async def call_overlay(self, file):
        request = explain_pb2.OverlayRequest(
            request={"image": make_unique(file)}, **OVERLAY_OPTIONS
        )
        return await _get_status(self.stub.Overlay(request))

    async def call_stream(self, file):
        async def read_responses():
            requests = (
                explain_pb2.ExplainStreamRequest(request={"image": make_unique(file)})
                for _ in range(64)
            )
            codes = {response.error.code async for response in self.stub.ExplainStream(requests)}
            return "an image failed" if codes - {"", "overloaded", "unavailable"} else None

        return await _get_status(read_responses())

    async def call_batch(self, file):
        contents = {"bytes_contents": [make_unique(file) for _ in range(64)]}
        metadata = {"name": "x", "datatype": "BYTES", "shape": [64], "contents": contents}
        request = open_inference_pb2.ModelInferRequest(model_name="default", inputs=[metadata])
        return await _get_status(self.infer(request.SerializeToString()))

    async def call_tensor(self, raw):
        metadata, data = _make_pixel_input(5000 if raw else 3400)
        request = open_inference_pb2.ModelInferRequest(model_name="default")
        if raw:
            request.inputs.add(**metadata)
            request.raw_input_contents.append(data)
            return await _get_status(self.infer(request.SerializeToString()))
        # Encoded directly, since creating 43 million integers would take the client minutes.
        tensor = request.InferInputTensor(**metadata).SerializeToString() + _encode_field(
            5, _encode_field(4, data)
        )
        return await _get_status(self.infer(request.SerializeToString() + _encode_field(5, tensor)))


def _make_pixel_input(width):
    """Return tensor metadata and pixel bytes, each below 128 and so a valid one-byte varint."""
    metadata = {"name": "x", "datatype": "UINT8", "shape": [4200, width, 3]}
    return metadata, make_unique(b"").ljust(4200 * width * 3, b"\0")


def _encode_field(field_number, content):
    """Encode `content` as a length-delimited protobuf field."""
    length = bytes(len(content) >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))
    return bytes([field_number << 3 | 2]) + length + content


async def _get_status(call):
    try:
        outcome = await call
    except grpc.aio.AioRpcError as error:
        too_large = error.trailing_metadata().get("x-error-code") == "too_large"
        if error.code() is grpc.StatusCode.INTERNAL:
            return f"INTERNAL ({error.details()[:80]})"
        return "too large" if too_large else error.code().name
    return outcome if isinstance(outcome, str) else "200"
