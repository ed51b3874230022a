"""Clients that stop reading or never finish their headers, and the largest responses."""

import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import grpc
import httpx
import pytest

import synthetic
from conceptserve import Client
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.options import Options
from conceptserve.serving.admission.memory import MB
from conceptserve.serving.admission.response_memory import ResultSizeEstimator
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from heavy import measure_resident_memory
from helpers import parse_json_lines
from load import make_unique
from processes import BIN, Gateway, wait_until
from stalled_clients import OPENERS, OPTIONS, get_reserved_bytes

pytestmark = pytest.mark.slow

IMAGE = synthetic.make_jpeg(0)
RESPONSE_BUDGET = 24 * MB
DESCRIPTOR_LIMIT = 400


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "results.jsonl"


@pytest.fixture(scope="module")
def server(explainer, log_path):
    command = (
        "sh",
        "-c",
        f'ulimit -n {DESCRIPTOR_LIMIT} && exec "$0" serve "$@"',
        BIN / "conceptserve",
    )
    flags = "--request-memory-mb", 64, "--timeout", 3, "--threads", 1, "--result-log", log_path
    with Gateway(*flags, command=command) as gateway:
        # Later requests for the large result are cache hits, which need little of the timeout.
        wait_until(lambda: post_image(gateway, IMAGE, OPTIONS).is_success)
        yield gateway
        assert not [line for line in gateway.output.splitlines() if "Traceback" in line]


def post_image(server, image, options=None):
    return httpx.post(f"{server.url}/v1/explain", content=image, params=options, timeout=60)


def count_resets(server, **labels):
    return server.metric("conceptserve_connection_resets_total", **labels)


def read_until_closed(connection):
    """Return all received bytes. Raises TimeoutError if the server keeps the connection open."""
    connection.settimeout(15)
    chunks = []
    with suppress(ConnectionResetError):
        while chunk := connection.recv(MB):
            chunks.append(chunk)
    return b"".join(chunks)


@pytest.mark.parametrize("interface", OPENERS)
def test_unread_responses_stay_within_budget_and_timeout(server, interface):
    idle_bytes = measure_resident_memory(server.list_process_tree())
    with ExitStack() as stack:
        for index in range(100):
            OPENERS[interface](stack, server, [IMAGE] * 4, index)
        assert (
            RESPONSE_BUDGET / 4 < wait_until(lambda: get_reserved_bytes(server)) <= RESPONSE_BUDGET
        )
        assert post_image(server, make_unique(IMAGE)).status_code == 200
        assert (
            measure_resident_memory(server.list_process_tree()) - idle_bytes < 150 * MB
        )  # All responses total over 500 MB.
        wait_until(lambda: count_resets(server, interface=interface, reason="response_timeout"))
        wait_until(lambda: get_reserved_bytes(server) == 0)
    assert server.metric("conceptserve_requests_total", interface=interface, code="overloaded") > 0


def test_oversized_response_is_rejected_and_client_splits_batch(server):
    files = [("image", IMAGE)] * 12
    response = httpx.post(f"{server.url}/v1/batch", files=files, params=OPTIONS)
    assert response.status_code == 413
    assert "the limit is 21 MB" in response.json()["detail"]
    with Client(server.url) as client:
        results = client.explain_many([IMAGE] * 12, **OPTIONS)
    expected = post_image(server, IMAGE, OPTIONS).json()
    assert [result.model_dump() for result in results] == [expected] * 12


def test_stream_of_large_results_waits_for_reader(server):
    request = {"image": IMAGE, "all_concepts": True, "heatmaps": True}
    requests = [explain_pb2.ExplainStreamRequest(request=request)] * 10
    with grpc.insecure_channel(server.grpc_address) as channel:
        responses = explain_pb2_grpc.ExplainServiceStub(channel).ExplainStream(iter(requests))
        assert [response.error.code for response in responses] == [""] * 10


def test_size_estimate_bounds_result_size(server):
    estimator = ResultSizeEstimator(open_bundle().manifest)
    for options in (OPTIONS, {"concepts": "all"}, {"heatmaps": True}, {"top_k": 1000}, {}):
        actual = len(post_image(server, IMAGE, options).content)
        assert actual <= estimator.estimate_bytes(Options(**options)) <= 1.6 * actual, options


def test_result_log_has_every_contribution(server, log_path):
    image = make_unique(synthetic.IMAGE_PATHS[0].read_bytes())
    concepts = post_image(server, image, {"concepts": 64}).json()["concepts"]
    expected = [concept["id"] for concept in concepts if concept["contribution"]]
    assert len(expected) > 5
    request_id = post_image(server, image, {"concepts": 1}).headers["X-Request-Id"].encode()
    wait_until(lambda: log_path.read_bytes().partition(request_id)[2].endswith(b"\n"))
    (record,) = parse_json_lines(log_path.read_bytes().splitlines()[-1])
    assert [entry["id"] for entry in record["contributions"]] == expected


def test_incomplete_headers_time_out_and_cannot_exhaust_descriptors(server):
    rest_port, grpc_port = urlsplit(server.url).port, int(server.grpc_address.rpartition(":")[2])
    with ExitStack() as stack:

        def connect(port, data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(data)
            return connection

        request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
        connections = [connect(rest_port, request) for _ in range(DESCRIPTOR_LIMIT)]
        assert httpx.get(f"{server.url}/healthz").status_code == 200
        reused = connect(rest_port, request + b"\r\n")
        assert reused.recv(12) == b"HTTP/1.1 200"
        reused.sendall(b"\r\n")
        connections += [reused, connect(rest_port, b""), connect(grpc_port, b"PRI * HTTP/2.0")]
        for connection in connections:
            read_until_closed(connection)
    assert count_resets(server, reason="connection_limit") > 0
    assert count_resets(server, reason="header_timeout") > 0


def test_oversized_headers_are_rejected(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        with suppress(ConnectionError):
            connection.sendall(b"GET / HTTP/1.1\r\nX-Long: " + b"a" * MB)
        assert b"headers exceed 65,536 bytes" in read_until_closed(connection)
