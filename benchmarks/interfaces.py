"""Pictures and the Open Inference Protocol through each interface, beside a plain explanation.

.venv/bin/python benchmarks/interfaces.py FOLDER_OF_JPEGS
"""

import argparse
import base64
import io
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import grpc
import httpx
import numpy as np
import tritonclient.grpc
import tritonclient.http
from PIL import Image

from conceptserve import Explainer
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from inputs import read_images, resize_to_12_megapixels
from processes import BIN, Gateway

ROUNDS = 9
BATCH_SIZE = 64
DIRECTORY_IMAGE_COUNT = 100


def compare_latencies(title, methods, inputs, images_per_input=1):
    """Print each method's median latency and its ratio to the first's. Calls are interleaved."""
    seconds = {name: [] for name in methods}
    for item in inputs:
        for name, call in methods.items():
            start_time = time.perf_counter()
            call(item)
            seconds[name].append(time.perf_counter() - start_time)
    # The first round is discarded as warm-up, unless it is the only one.
    medians = {
        name: median(times[1:] or times) / images_per_input for name, times in seconds.items()
    }
    baseline = next(iter(medians.values()))
    for name, latency in medians.items():
        print(
            f"| {title} | {name} | {1000 * latency:.0f} ms | {latency / baseline:.2f}× |",
            flush=True,
        )


def make_cli_runner(*options):
    """Return a function that writes images to a directory and runs `explain` on it."""

    def run(images):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "photos").mkdir()
            for index, image in enumerate(images):
                Path(directory, "photos", f"{index}.jpg").write_bytes(image)
            command = [BIN / "conceptserve", "explain", "photos", "--json", *options]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)

    return run


def infer(triton, client, datatype, values):
    tensor = triton.InferInput("image", list(values.shape), datatype).set_data_from_numpy(values)
    if not all(client.infer("default", [tensor]).as_numpy("summary")):
        raise RuntimeError("an answer without an explanation")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    images = read_images(parser.parse_args().photos)
    sizes = {"small": images, "12 megapixels": list(map(resize_to_12_megapixels, images[:ROUNDS]))}
    print("| Input | Interface | A photo | Against the plain explanation |\n|---|---|---|---|")
    with ExitStack() as stack:
        server = stack.enter_context(Gateway("--cache-mb", 0))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        channel = stack.enter_context(grpc.insecure_channel(server.grpc_address))
        stub, explainer = explain_pb2_grpc.ExplainServiceStub(channel), Explainer.load()
        addresses = {
            "REST": (tritonclient.http, server.url.removeprefix("http://")),
            "gRPC": (tritonclient.grpc, server.grpc_address),
        }
        v2 = {
            name: partial(infer, triton, stack.enter_context(triton.InferenceServerClient(address)))
            for name, (triton, address) in addresses.items()
        }

        def post(route, image):
            http.post(route, content=image).raise_for_status()

        def post_json(subset):
            data = [base64.b64encode(image).decode() for image in subset]
            tensor = {"name": "image", "shape": [len(data)], "datatype": "BYTES", "data": data}
            http.post("/v2/models/default/infer", json={"inputs": [tensor]}).raise_for_status()

        def build_request(image):
            return explain_pb2.ExplainRequest(image=image)

        files = {
            f"V2 over {name}": lambda subset, send=send: send("BYTES", np.array(subset, object))
            for name, send in v2.items()
        } | {"V2 as JSON": post_json}
        for title, subset in sizes.items():
            sample = subset[:ROUNDS]
            library = {
                "Library": explainer.explain,
                "Library, with `plot`": lambda image: explainer.explain(image).plot(),
            }
            compare_latencies(title, library, sample)
            endpoints = {
                "REST": partial(post, "/v1/explain"),
                "REST overlay": partial(post, "/v1/overlay"),
                "gRPC": lambda image: stub.Explain(build_request(image)),
                "gRPC overlay": lambda image: stub.Overlay(
                    explain_pb2.OverlayRequest(request=build_request(image))
                ),
            }
            single_file = {
                name: lambda image, send=send: send([image]) for name, send in files.items()
            }
            compare_latencies(title, endpoints | single_file, sample)
            pixels = [np.asarray(Image.open(io.BytesIO(image)))[None] for image in sample[:5]]
            tensors = {
                f"V2 pixels over {name}": partial(send, "UINT8") for name, send in v2.items()
            }
            compare_latencies(title, {"Library, on pixels": explainer.explain} | tensors, pixels)
            commands = {
                "Command": make_cli_runner(),
                "Command, `--overlay`": make_cli_runner("--overlay", "out"),
            }
            compare_latencies(
                f"{DIRECTORY_IMAGE_COUNT} × {title}",
                commands,
                [list(islice(cycle(subset), DIRECTORY_IMAGE_COUNT))],
                DIRECTORY_IMAGE_COUNT,
            )
        batches = [list(islice(cycle(images), BATCH_SIZE))] * 3
        compare_latencies(
            f"{BATCH_SIZE} × small", {"Library": explainer.explain} | files, batches, BATCH_SIZE
        )


if __name__ == "__main__":
    main()
