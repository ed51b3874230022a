"""Fault injection with real processes, on both backends."""

import asyncio
import base64
import json
import shutil
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
import grpc
import httpx
import psutil
import pytest
import redis
from PIL import Image

import synthetic
from conceptserve.bundle.storage import open_bundle, rewrite_bundle
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from helpers import require_program, run_cli
from inputs import make_uniform_png
from load import make_unique
from processes import Gateway, Redis, wait_until

CAT = synthetic.IMAGE_PATHS[0].read_bytes()
SLOW_JPEG = synthetic.encode_image(synthetic.make_crop(0, (3000, 2000)), "JPEG")
LARGE_PNG = make_uniform_png(5000, 4000)
QUEUE_SIZE = 24


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("torchserve", marks=pytest.mark.slow)]
)
def backend(request, explainer):
    require_program("java" if request.param == "torchserve" else "sh")
    return "--backend", request.param, "--threads", 1


@pytest.fixture(scope="module")
def cache():
    require_program("redis-server")
    holder = [Redis()]
    yield holder
    holder[0].stop()


@pytest.fixture(scope="module")
def bundle_link(backend, tmp_path_factory):
    (path := tmp_path_factory.mktemp("bundles") / "current").symlink_to(open_bundle().path)
    return path


@pytest.fixture(scope="module")
def server(backend, cache, bundle_link):
    settings = "--queue-size", QUEUE_SIZE, "--redis", cache[0].url, "--reload-interval", 0.1
    with Gateway(bundle_link, *backend, *settings) as gateway:
        yield gateway


def post_image(server, image=None, timeout=60):
    return httpx.post(
        f"{server.url}/v1/explain", content=image or make_unique(CAT), timeout=timeout
    )


def is_ready(server):
    return httpx.get(f"{server.url}/readyz").status_code == 200


def count_computed_images(server):
    return server.metric("conceptserve_batch_size_sum")


def wait_until_queued(server, count):
    wait_until(lambda: server.metric("conceptserve_queue_depth") >= count)


def filter_running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_overload_returns_429_and_probes_still_respond(server):
    async def send_burst():
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
            grpc.aio.insecure_channel(server.grpc_address) as channel,
        ):

            async def request_rest(path="/v1/explain", method="POST"):
                data = make_unique(CAT) if method == "POST" else None
                async with session.request(method, server.url + path, data=data) as response:
                    return response.status, response.headers.get("Retry-After")

            async def call_grpc():
                stub = explain_pb2_grpc.ExplainServiceStub(channel)
                return (
                    await stub.Explain(explain_pb2.ExplainRequest(image=make_unique(CAT))).code()
                ).name

            requests = [call() for _ in range(5 * QUEUE_SIZE) for call in (request_rest, call_grpc)]
            return await asyncio.gather(
                *requests, request_rest("/healthz", "GET"), request_rest("/readyz", "GET")
            )

    *outcomes, liveness, readiness = asyncio.run(send_burst())
    counts = Counter(outcomes)
    assert (
        {(429, "1"), "RESOURCE_EXHAUSTED"}
        < counts.keys()
        <= {(429, "1"), "RESOURCE_EXHAUSTED", (200, None), "OK"}
    )
    assert counts[200, None] + counts["OK"] >= QUEUE_SIZE
    assert liveness == readiness == (200, None)


def open_request(server, image, byte_count=None, headers=""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    head = f"POST /v1/explain HTTP/1.1\r\nHost: localhost\r\n{headers}"
    head += f"Content-Length: {len(image)}\r\n\r\n"
    connection.sendall(head.encode() + image[:byte_count])
    return connection


def test_disconnect_drops_queued_work_unless_shared(server):
    before, shared = count_computed_images(server), make_unique(SLOW_JPEG)
    connections = [
        open_request(server, image) for image in [*map(make_unique, [SLOW_JPEG] * 19), shared]
    ]
    wait_until_queued(server, 16)
    with ThreadPoolExecutor() as pool, grpc.insecure_channel(server.grpc_address) as channel:
        pending = pool.submit(post_image, server, shared)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            explain_pb2_grpc.ExplainServiceStub(channel).Explain(
                explain_pb2.ExplainRequest(image=make_unique(SLOW_JPEG)), timeout=0.15
            )
        for connection in connections:
            connection.close()
        assert pending.result().json()["image"]["width"] == 3000
    wait_until(lambda: server.metric("conceptserve_queue_depth") == 0)
    assert count_computed_images(server) - before < 17


def list_decoders(server):
    return [
        process
        for process in filter_running(server.list_process_tree())
        if "process_pool" in str(process.cmdline())
    ]


def test_large_image_result_matches_library(server, explainer):
    (exif := Image.Exif())[0x0112] = 6
    image = synthetic.encode_image(
        synthetic.make_crop(0, (3000, 2400)), "WEBP", method=0, exif=exif
    )
    text = base64.b64encode(image + bytes(2**20)).decode()  # Parsed in a child process too.
    response = httpx.post(f"{server.url}/v1/explain", json={"image": text}, timeout=60).json()
    expected = explainer.explain(image)
    assert response["image"] == expected.image.model_dump(mode="json")
    assert response["predictions"][0]["label"] == expected.predictions[0].label
    assert response["predictions"][0]["logit"] == pytest.approx(
        expected.predictions[0].logit, abs=0.3
    )
    assert "cannot be decoded" in post_image(server, LARGE_PNG[:-9000]).json()["detail"]


def test_small_images_bypass_heavy_batch_and_disconnect_cancels_batch(server):
    """The decoder processes are suspended, so that the batch stays in the queue."""
    assert post_image(server, make_unique(LARGE_PNG)).status_code == 200
    for decoder in (suspended := list_decoders(server)):
        decoder.suspend()
    request = httpx.Request(
        "POST", server.url, files=[("image", make_unique(LARGE_PNG)) for _ in range(64)]
    )
    content_type = f"Content-Type: {request.headers['content-type']}\r\n"
    with open_request(server, request.read(), headers=content_type):
        wait_until_queued(server, QUEUE_SIZE)
        assert 80e6 < server.metric("conceptserve_decoding_bytes") < 120e6
        assert [
            post_image(server, image).status_code
            for image in (make_unique(CAT), make_unique(SLOW_JPEG))
        ] == [200] * 2
        assert is_ready(server)
        assert server.metric("conceptserve_queue_depth") <= QUEUE_SIZE + 1
        before = count_computed_images(server)
    wait_until(lambda: server.metric("conceptserve_queue_depth") == 0)
    assert len(filter_running(suspended)) == len(suspended) - 1
    for decoder in filter_running(suspended):
        decoder.resume()
    assert (
        count_computed_images(server) - before < QUEUE_SIZE // 2
    )  # TorchServe's probes count too.
    assert server.metric("conceptserve_upload_bytes") == 0


def test_killed_decoding_process_returns_retryable_error(server):
    def post_rest(image):
        response = post_image(server, image)
        return response.status_code, response.headers.get("Retry-After")

    def call_grpc(image):
        with grpc.insecure_channel(server.grpc_address) as channel:
            stub = explain_pb2_grpc.ExplainServiceStub(channel)
            return stub.Explain.future(explain_pb2.ExplainRequest(image=image)).code().name

    for send, expected in ((post_rest, (503, "1")), (call_grpc, "UNAVAILABLE")):
        assert post_image(server, make_unique(LARGE_PNG)).status_code == 200
        # The pool for large images runs at a lower priority than the pool for parsing.
        priority = server.list_process_tree()[0].nice()
        suspended = [decoder for decoder in list_decoders(server) if decoder.nice() > priority]
        for decoder in suspended:
            decoder.suspend()
        with ThreadPoolExecutor() as pool:
            outcome = pool.submit(send, make_unique(LARGE_PNG))
            wait_until(lambda: server.metric("conceptserve_decoding_bytes"))
            for decoder in suspended:
                decoder.kill()
            assert outcome.result() == expected


def test_gateway_rejects_oversized_input_from_header(server):
    webp = bytearray(synthetic.encode_image(synthetic.make_crop(0, (8, 8)), "WEBP", lossless=True))
    webp[21:25] = (11_999 | 9_899 << 14).to_bytes(4, "little")
    response = post_image(server, bytes(webp))
    assert response.status_code == 413
    assert "12000×9900" in response.json()["detail"]
    nested = json.dumps({"inputs": []}).replace("[]", f"[{'[0],' * 6_000_000}[0]]")
    response = httpx.post(f"{server.url}/v2/models/default/infer", content=nested, timeout=60)
    assert response.status_code == 413
    assert "--request-memory-mb" in response.json()["error"]


def test_slow_uploads_do_not_block_other_requests(server):
    stalled = [open_request(server, CAT, byte_count=1000) for _ in range(3 * QUEUE_SIZE)]
    assert post_image(server).status_code == 200
    stalled[0].sendall(CAT[1000:])
    assert stalled[0].recv(12) == b"HTTP/1.1 200"
    for connection in stalled:
        connection.close()


@pytest.mark.parametrize("fault", ["stopped", "hung", "full"])
def test_gateway_serves_during_redis_fault_and_reconnects(server, cache, fault):
    def is_caching():
        return [
            post_image(server, image).headers["X-Cache"] for image in [make_unique(CAT)] * 2
        ] == [
            "miss",
            "hit",
        ]

    store, errors = cache[0], server.metric("conceptserve_cache_errors_total")
    wait_until(is_caching)
    if fault == "stopped":
        store.stop()
    elif fault == "hung":
        store.process.send_signal(signal.SIGSTOP)
    else:
        redis.Redis.from_url(store.url).config_set("maxmemory", 1)
    assert [post_image(server).status_code for _ in range(6)] == [200] * 6
    # After a connection failure, later requests skip Redis.
    assert (
        0
        < server.metric("conceptserve_cache_errors_total") - errors
        <= (6 if fault == "full" else 3)
    )
    if fault == "stopped":
        cache[0] = Redis(port=store.port)
    elif fault == "hung":
        store.process.send_signal(signal.SIGCONT)
    else:
        redis.Redis.from_url(store.url).config_set("maxmemory", 0)
    wait_until(is_caching)


@pytest.mark.parametrize("process_name", ["model_service_worker", "ModelServer"])
def test_gateway_recovers_from_killed_worker_or_jvm(server, backend, process_name):
    if "embedded" in backend:
        assert server.list_process_tree()[1:] == list_decoders(server)  # Its workers are threads.
        return
    matches = [
        p
        for p in server.list_process_tree()
        if process_name in " ".join(p.cmdline()) and p.name() != "sh"
    ]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(post_image, server, make_unique(SLOW_JPEG)) for _ in range(8)]
        wait_until_queued(server, 6)
        matches[0].kill()
        wait_until(lambda: not is_ready(server), 10)
        for response in (future.result() for future in futures):
            assert response.status_code == 200 or response.headers["Retry-After"]
    wait_until(lambda: is_ready(server), 90)
    assert post_image(server).status_code == 200


@pytest.mark.slow
def test_reload_swaps_bundle_under_load_and_rejects_corrupt_bundle(server, bundle_link):
    def switch_link(directory):
        (temp_link := bundle_link.with_name("draft")).symlink_to(directory)
        temp_link.replace(bundle_link)

    old = open_bundle()
    new = rewrite_bundle(
        old, bundle_link.with_name("new"), old.manifest.model_copy(update={"made_by": "a test"})
    )
    corrupt = shutil.copytree(new.path, bundle_link.with_name("bad"))
    (corrupt / "arrays.safetensors").write_bytes(b"junk")
    switch_link(corrupt)
    wait_until(lambda: server.metric("conceptserve_bundle_reloads_total", result="failed"))
    assert post_image(server, CAT).json()["model"]["bundle"] == old.digest

    def wait_for_new_bundle(_):
        wait_until(
            lambda: post_image(server).raise_for_status().json()["model"]["bundle"] == new.digest,
            120,
        )

    switch_link(new.path)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(wait_for_new_bundle, range(2)))
    assert post_image(server, CAT).json()["model"]["bundle"] == new.digest


def test_sigterm_drains_accepted_requests(server):
    """Must be the last test that uses `server`, because it terminates the process."""
    processes = server.list_process_tree()
    with ThreadPoolExecutor(8) as pool, grpc.insecure_channel(server.grpc_address) as channel:
        stub = explain_pb2_grpc.ExplainServiceStub(channel)
        before = server.metric("conceptserve_images_total")
        calls = [
            stub.Explain.future(explain_pb2.ExplainRequest(image=make_unique(SLOW_JPEG)))
            for _ in range(6)
        ]
        posts = [pool.submit(post_image, server, make_unique(SLOW_JPEG)) for _ in range(6)]
        wait_until(
            lambda: (
                server.metric("conceptserve_images_total")
                - before
                + server.metric("conceptserve_queue_depth")
                >= 12
            )
        )
        server.process.terminate()
        assert [future.result().status_code for future in posts] == [200] * 6
        assert all(call.result().summary for call in calls)
    assert server.process.wait(30) == 0
    wait_until(lambda: not filter_running(processes), 10)
    assert "Traceback" not in server.output


@pytest.mark.slow
def test_no_process_outlives_sigkill(explainer):
    require_program("java")
    with Gateway("--backend", "torchserve", "--threads", 1) as server:
        processes = server.list_process_tree()
        server.process.kill()
        assert len(processes) > 3
        wait_until(lambda: not filter_running(processes), 10)


@pytest.mark.slow
def test_serve_exits_1_with_cause_on_startup_failure(backend, tmp_path):
    import safetensors.torch
    import timm

    def get_startup_error(*arguments):
        return run_cli(
            "serve", "--http-port", 0, "--grpc-port", 0, *backend, *arguments, status=1
        ).stderr

    with socket.create_server(("127.0.0.1", 0)) as listener:
        for flag in ("--http-port", "--grpc-port"):
            assert f"See {flag}" in get_startup_error(flag, listener.getsockname()[1])
    damaged = shutil.copytree(open_bundle().path, tmp_path / "damaged")
    (damaged / "arrays.safetensors").write_bytes(b"junk")
    assert "arrays.safetensors was changed or damaged" in get_startup_error(damaged)
    safetensors.torch.save_file(
        timm.create_model("resnet18").state_dict(), tmp_path / "w.safetensors"
    )
    assert "other weights" in get_startup_error("--model", tmp_path / "w.safetensors")


def test_serve_suggests_install_command_without_java():
    arguments = "serve", "--backend", "torchserve", "--http-port", 0, "--grpc-port", 0
    assert (
        "apt-get install" in run_cli(*arguments, status=1, env={"PATH": "", "JAVA_HOME": ""}).stderr
    )
