"""Call a server with KServe's clients, and print the responses as JSON.

Runs in a separate virtual environment. Usage: kserve_calls.py URL GRPC_ADDRESS IMAGE_PATH
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

URL, GRPC_ADDRESS, IMAGE_BYTES = sys.argv[1], sys.argv[2], Path(sys.argv[3]).read_bytes()
IMAGE_BASE64 = base64.b64encode(IMAGE_BYTES).decode()


def iter_requests():
    binary = InferInput("image", [1], "BYTES")
    binary.set_data_from_numpy(np.array([IMAGE_BYTES], dtype=object))
    for image in (binary, InferInput("image", [1], "BYTES", [IMAGE_BASE64])):
        yield InferRequest("default", [image], parameters={"top_k": 2})


def parse_response(response):
    result = json.loads(response.get_output_by_name("result").as_numpy()[0])
    return [result, response.get_output_by_name("index").as_numpy().tolist()]


async def main():
    responses = {"v2": [], "ready": []}
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        body = {"instances": [{"data": IMAGE_BASE64}], "parameters": {"top_k": 2}}
        responses["predict"] = await client.infer(URL, body, "default")
        responses["explain"] = await client.explain(URL, "default", body)
        responses["ready"].append(await client.is_model_ready(URL, "default"))
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        responses["v2"] += [
            parse_response(await client.infer(URL, request, "default"))
            for request in iter_requests()
        ]
        responses["ready"] += [await client.is_server_live(URL), await client.is_server_ready(URL)]
        responses["ready"].append(await client.is_model_ready(URL, "default"))
        try:
            await client.infer(URL, next(iter_requests()), "other")
        except httpx.HTTPStatusError as error:
            responses["error"] = str(error)
    async with InferenceGRPCClient(GRPC_ADDRESS) as client:
        responses["v2"] += [
            parse_response(await client.infer(request)) for request in iter_requests()
        ]
        responses["ready"] += [await client.is_server_live(), await client.is_server_ready()]
        responses["ready"].append(await client.is_model_ready("default"))
    print(json.dumps(responses))


asyncio.run(main())
