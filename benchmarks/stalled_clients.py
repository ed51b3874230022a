"""Server memory while clients request the largest responses and never read them.

    .venv/bin/python benchmarks/stalled_clients.py [--backend embedded] [--clients 100]

Each backend runs with its default settings. For each interface, the clients ask for
`concepts=all&heatmaps=true` in batches of several sizes, on every route that returns whole results.
It exits with 1 if the server grows by more than 1.5 GB, fails an ordinary request, or still holds
a response after its timeout.
"""

import argparse
import base64
import json
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import httpx

from conceptserve.serving.settings import Settings
from conceptserve.v1 import explain_pb2, open_inference_pb2
from heavy import MAX_ADDED_BYTES, SMALL_JPEG, measure_peak_memory, measure_resident_memory
from load import make_unique
from processes import Gateway, wait_until

OPTIONS = {"concepts": "all", "heatmaps": True}
# Without these, the client's own buffers would absorb a response of several megabytes.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),
]
_RECEIVE_BUFFER_BYTES = 4096


def open_rest_request(stack, server, images, client_index):
    """Send one batch on a socket that `stack` closes, and return that socket."""
    encoded = [base64.b64encode(image).decode() for image in images]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(images)], "data": encoded}
    path, document = [
        ("/v1/batch", {"images": encoded, **OPTIONS}),
        ("/v1/models/default:explain", {"instances": encoded, "parameters": OPTIONS}),
        ("/v2/models/default/infer", {"inputs": [tensor], "parameters": OPTIONS}),
    ][client_index % 3]
    body = json.dumps(document).encode()
    connection = stack.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def open_grpc_call(stack, server, images, client_index):
    """Start one call on a channel that `stack` closes, and return it without reading from it."""
    requests = [{"image": image, "all_concepts": True, "heatmaps": True} for image in images]
    tensor = {"datatype": "BYTES", "shape": [len(images)], "contents": {"bytes_contents": images}}
    parameters = {"concepts": {"string_param": "all"}, "heatmaps": {"bool_param": True}}
    infer_request = {"model_name": "default", "inputs": [tensor], "parameters": parameters}
    method, messages = [
        (
            "inference.GRPCInferenceService/ModelInfer",
            [open_inference_pb2.ModelInferRequest(**infer_request)],
        ),
        ("conceptserve.v1.ExplainService/Explain", [explain_pb2.ExplainRequest(**requests[0])]),
        (
            "conceptserve.v1.ExplainService/ExplainStream",
            [explain_pb2.ExplainStreamRequest(request=request) for request in requests],
        ),
    ][client_index % 3]
    channel = stack.enter_context(grpc.insecure_channel(server.grpc_address, _CHANNEL_OPTIONS))
    call = channel.stream_stream(f"/{method}")(message.SerializeToString() for message in messages)
    stack.callback(call.cancel)
    return call


OPENERS = {"rest": open_rest_request, "grpc": open_grpc_call}


def get_reserved_bytes(server):
    return server.metric("conceptserve_response_bytes")


def measure_interface(server, idle_bytes, interface, client_count):
    """Print one interface's figures, and return whether they are within the limits."""
    done, statuses, reserved_samples = threading.Event(), Counter(), []
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        peak = pool.submit(measure_peak_memory, server, done)
        stack.callback(done.set)
        for index in range(client_count):
            # Smaller batches fill whatever capacity the larger ones leave.
            images = [make_unique(SMALL_JPEG) for _ in range((64, 32, 16, 4)[index % 4])]
            OPENERS[interface](stack, server, images, index)

        def probe_until_released():
            response = httpx.post(
                f"{server.url}/v1/explain", content=make_unique(SMALL_JPEG), timeout=90
            )
            statuses[response.status_code] += 1
            reserved_samples.append(get_reserved_bytes(server))
            time.sleep(1)
            return reserved_samples[-1] == 0

        wait_until(probe_until_released, 3 * Settings().timeout, "the responses to be released")
    added_bytes = peak.result() - idle_bytes
    resets = server.metric("conceptserve_connection_resets_total", interface=interface)
    print(
        f"  {interface}: memory +{added_bytes / 1e6:.0f} MB, {max(reserved_samples) / 1e6:.0f} MB "
        f"reserved, {resets:.0f} connections reset, ordinary requests: {dict(statuses)}",
        flush=True,
    )
    return added_bytes <= MAX_ADDED_BYTES and resets > 0 and statuses.keys() == {200}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", choices=("embedded", "torchserve"))
    parser.add_argument("--interface", action="append", choices=tuple(OPENERS))
    parser.add_argument("--clients", type=int, default=100)
    args = parser.parse_args()
    passed = True
    for backend in args.backend or ("embedded", "torchserve"):
        with Gateway("--backend", backend, "--log-level", "warning") as server:
            time.sleep(6)  # Until the server has trimmed the memory that loading used.
            idle_bytes = measure_resident_memory(server.list_process_tree())
            print(f"{backend}: {idle_bytes / 1e6:.0f} MB when idle", flush=True)
            for interface in args.interface or OPENERS:
                passed &= measure_interface(server, idle_bytes, interface, args.clients)
            if "Traceback" in server.output:
                print(server.output[-3000:])
                passed = False
    raise SystemExit(int(not passed))


if __name__ == "__main__":
    main()
