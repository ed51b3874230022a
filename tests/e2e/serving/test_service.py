"""Keys, TLS, origins, several bundles, sampling, logs and traces."""

import asyncio
import base64
import json
import queue
import ssl
import subprocess
from types import SimpleNamespace

import grpc
import httpx
import pytest
import redis
import tritonclient.grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException

import synthetic
from browser import launch_chromium
from conceptserve import AsyncClient, Client, ImageError
from conceptserve.core.errors import (
    DeadlineError,
    OptionError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
)
from conceptserve.core.result import Problem
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from helpers import parse_json_lines, require_program, run_cli, serve_http
from load import make_unique
from processes import BIN, Gateway, Redis, find_free_port, wait_until
from snippets import read_serve_flags, read_snippet

CAT = synthetic.IMAGE_PATHS[0].read_bytes()
AUTH_HEADERS = {"Authorization": "Bearer second"}


@pytest.fixture(scope="module")
def secured(explainer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("secured")
    cert, key, port = directory / "cert.pem", directory / "key.pem", find_free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require_program("openssl"), *request.split(), "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    (directory / "keys").write_bytes(b"\xef\xbb\xbf# old\r\nfirst\r\nsecond # alice\r\n")
    require_program("redis-server")
    tls = (
        "--tls-port",
        port,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    )
    traces = []
    with (
        Redis(*tls, "--requirepass", "hush") as store,
        serve_http(
            lambda r: traces.append(r.body) or (200, {"Content-Type": "text/html"}, b"")
        ) as collector,
    ):
        env = {
            "CONCEPTSERVE_REDIS": f"rediss://:hush@127.0.0.1:{port}?ssl_ca_certs={cert}",
            "CONCEPTSERVE_REDIS_PREFIX": "team:",
            "CONCEPTSERVE_API_KEYS_FILE": directory / "keys",
            "OTEL_BSP_SCHEDULE_DELAY": 50,
        }
        flags = f"""--tls-cert {cert} --tls-key {key} --explain-share 0.5 --max-images 30
            --result-log {directory}/results --otlp-endpoint {collector} --max-bytes 2000000"""
        origins = read_serve_flags("operations.md", "--allowed-origins")
        flags += f" {origins.replace('http://localhost:3000', collector)}"
        flags += f" {read_serve_flags('compatibility.md', '--torchserve-answer')}"
        with Gateway("a=default", "b=default", *flags.split(), "--threads", 1, env=env) as server:
            tls_config = ssl.create_default_context(cafile=cert)
            with httpx.Client(base_url=server.url, verify=tls_config, timeout=60) as http:
                yield SimpleNamespace(**locals())


def test_api_key_is_required_except_for_probes(secured):
    for headers, status in (
        ({}, 401),
        ({"X-API-Key": "wrong"}, 401),
        ({"X-API-Key": "# old"}, 401),
        ({"X-API-Key": "first"}, 200),
        (AUTH_HEADERS, 200),
    ):
        assert secured.http.post("/v1/explain", content=CAT, headers=headers).status_code == status
        assert secured.http.get("/v1/models/a", headers=headers).status_code == status
    assert [secured.http.get(path).status_code for path in ("/readyz", "/metrics")] == [200, 200]


@pytest.mark.parametrize(
    ("method", "path", "error_key"),
    [
        ("POST", "/v1/overlay", "detail"),
        ("POST", "/page/preview", "detail"),
        ("POST", "/predictions/a", "message"),
        ("POST", "/explanations/a", "message"),
        ("POST", "/v2/models/a/infer", "error"),
        ("GET", "/v2/models/a", "error"),
        ("GET", "/v2/models/a/ready", "error"),
    ],
)
def test_every_protocol_enforces_keys_limits_and_origins(secured, method, path, error_key):
    rejected = secured.http.request(method, path, content=CAT)
    assert (rejected.status_code, rejected.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "API key" in rejected.json()[error_key]
    foreign_headers = AUTH_HEADERS | {"Origin": "https://other.example"}
    assert secured.http.request(method, path, headers=foreign_headers).status_code == 403
    if method == "POST":
        assert (
            secured.http.post(path, content=bytes(2_000_001), headers=AUTH_HEADERS).status_code
            == 413
        )


def test_grpc_overlay_and_open_inference_require_key(secured):
    address, key = secured.server.grpc_address, {"x-api-key": "first"}
    tls_config = {"ssl": True, "root_certificates": secured.cert}
    with tritonclient.grpc.InferenceServerClient(address, **tls_config) as client:
        assert client.is_server_ready()
        assert client.is_model_ready("b", headers=key)
        for call in (
            client.is_model_ready,
            client.get_model_metadata,
            lambda m: client.infer(m, []),
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call("b")
    credentials = grpc.ssl_channel_credentials(secured.cert.read_bytes())
    with grpc.secure_channel(address, credentials) as channel:
        overlay = explain_pb2_grpc.ExplainServiceStub(channel).Overlay
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            overlay(explain_pb2.OverlayRequest(request={"image": CAT}))
        # --explain-share is 0.5, but overlay requests are always explained.
        for seed in range(6):
            request = {"image": synthetic.encode_image(synthetic.make_crop(seed))}
            response = overlay(
                explain_pb2.OverlayRequest(request=request, size=256), metadata=(*key.items(),)
            )
            assert response.result.summary


@pytest.mark.parametrize(
    "method",
    [
        "conceptserve.v1.ExplainService/Explain",
        "conceptserve.v1.ExplainService/Overlay",
        "inference.GRPCInferenceService/ModelInfer",
    ],
)
def test_grpc_checks_key_before_reading_message(secured, method):
    credentials = grpc.ssl_channel_credentials(secured.cert.read_bytes())
    never_sent = queue.Queue()
    with grpc.secure_channel(secured.server.grpc_address, credentials) as channel:
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            channel.stream_unary(f"/{method}")(iter(never_sent.get, None), timeout=20)
        never_sent.put(None)
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            channel.unary_unary(f"/{method}")(b"\xff", metadata=[("x-api-key", "first")])


def test_predictions_can_use_exported_archive_format(secured):
    response = secured.http.put(
        "/predictions/b?explain=true", content=CAT, headers=AUTH_HEADERS
    ).json()
    assert "because of a cat" in response["summary"]
    rejected = secured.http.put("/predictions/b", content=b"junk!", headers=AUTH_HEADERS)
    assert (rejected.status_code, rejected.json()["error"]["code"]) == (400, "invalid_image")


def test_cors_allows_only_configured_origins(secured):
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for origin, allowed in [
        ("https://app.example", True),
        ("http://app.example", False),
        ("https://app.example:8443", False),
        ("https://app.example.other.example", False),
        ("null", False),
    ]:
        preflight = secured.http.options(
            "/v1/explain", headers=preflight_headers | {"Origin": origin}
        )
        unauthenticated = secured.http.post("/v1/explain", content=CAT, headers={"Origin": origin})
        assert (preflight.is_success, unauthenticated.status_code) == (
            allowed,
            401 if allowed else 403,
        )
        for response in (preflight, unauthenticated):
            allowed_origin = response.headers.get("Access-Control-Allow-Origin")
            assert allowed_origin == (origin if allowed else None)


def test_allowed_origin_page_loads_overlay(secured):
    snippet = read_snippet("api.md", "showWhy").replace("http://127.0.0.1:8080", secured.server.url)
    script = f"""async ([bytes, key]) => {{
        const img = new Image();
        await ({snippet})(new Blob([new Uint8Array(bytes)]), img, key);
        await img.decode();
        return img.naturalWidth;
    }}"""
    image = list(synthetic.make_jpeg(0, (60, 40)))
    with launch_chromium() as browser:
        page = browser.new_page(ignore_https_errors=True)
        page.goto(secured.collector)
        assert page.evaluate(script, [image, "first"]) == 640
        with pytest.raises(Exception, match="Send a valid API key"):
            page.evaluate(script, [image, "wrong"])
        page.goto(secured.collector.replace("127.0.0.1", "localhost"))
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate(script, [image, "first"])


def test_grpcurl_calls_over_tls_with_reflection(secured):
    def run_grpcurl(method, message, *flags):
        command = [require_program("grpcurl"), "-cacert", secured.cert, *flags, "-d", "@"]
        return subprocess.run(
            [*command, secured.server.grpc_address, method],
            input=json.dumps(message),
            capture_output=True,
            text=True,
        )

    service, key = "conceptserve.v1.ExplainService", ("-H", "authorization: Bearer first")
    request = {"image": base64.b64encode(CAT).decode(), "explain": True, "model": "b"}
    assert "SERVING" in run_grpcurl("grpc.health.v1.Health/Check", {}).stdout
    assert "true" in run_grpcurl("inference.GRPCInferenceService/ServerLive", {}).stdout
    for method, message in (("Explain", request), ("ExplainStream", {"request": request})):
        assert "Unauthenticated" in run_grpcurl(f"{service}/{method}", message).stderr
        assert "because of a cat" in run_grpcurl(f"{service}/{method}", message, *key).stdout


def test_redis_cache_supports_tls_password_and_prefix(secured):
    image = make_unique(CAT)
    responses = [
        secured.http.post("/v1/explain", content=image, headers=AUTH_HEADERS) for _ in range(2)
    ]
    assert [response.headers["X-Cache"] for response in responses] == ["miss", "hit"]
    keys = redis.Redis(port=secured.store.port, password="hush").keys()
    assert {key[:5] for key in keys} == {b"team:"}
    assert "hush" not in secured.server.output


def test_explain_share_samples_unless_explanation_is_requested(secured):
    images = [synthetic.encode_image(synthetic.make_crop(seed)) for seed in range(30)]
    with Client(secured.server.url, api_key="first", verify=secured.tls_config) as client:
        results = client.explain_many(images, model="b")
        assert {result.not_explained for result in results} == {None, "not_sampled"}
        assert all(result.predictions for result in results)
        assert all(result.summary for result in client.explain_many(images[:8], explain=True))
    unsampled = images[[result.not_explained for result in results].index("not_sampled")]
    for path, reason in (("/predictions/b", "not_sampled"), ("/explanations/b", None)):
        response = secured.http.post(path, content=unsampled, headers=AUTH_HEADERS)
        assert response.json()["not_explained"] == reason
    too_many = secured.http.post("/v1/batch", files=[("image", CAT[:9])] * 31, headers=AUTH_HEADERS)
    assert "too many images" in too_many.json()["detail"]
    assert secured.server.output.count(" from the bundle ") == 2


def test_request_id_appears_in_access_log_result_log_and_trace(secured):
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    headers = AUTH_HEADERS | {
        "X-Request-Id": "order-17",
        "traceparent": f"00-{trace_id}-b7ad6b7169203331-01",
    }
    response = secured.http.post("/v1/explain", content=make_unique(CAT), headers=headers)
    assert response.headers["X-Request-Id"] == "order-17"
    log = secured.directory / "results"
    wait_until(lambda: "order-17" in log.read_text())
    assert parse_json_lines(log.read_text())[-1]["result"] == response.json()
    lines = [
        json.loads(line) for line in secured.server.output.splitlines() if line.startswith("{")
    ]
    assert [line["code"] for line in lines if line.get("request_id") == "order-17"] == ["ok"]

    def get_span_names():
        batches = map(ExportTraceServiceRequest.FromString, secured.traces)
        spans = (
            s
            for b in batches
            for r in b.resource_spans
            for group in r.scope_spans
            for s in group.spans
        )
        return {span.name for span in spans if span.trace_id.hex() == trace_id}

    wait_until(lambda: get_span_names() == {"rest explain", "model"}, 20)
    sanitized = secured.http.get("/healthz", headers={"X-Request-Id": 'a" b'})
    assert sanitized.headers["X-Request-Id"].isalnum()


def test_chunked_upload_over_limit_returns_413(secured):
    response = secured.http.post(
        "/v1/explain", content=iter([bytes(500_000)] * 5), headers=AUTH_HEADERS
    )
    assert response.status_code == 413


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "evil.example"},
    ],
)
def test_gateway_rejects_foreign_origin_or_host(embedded, headers):
    assert httpx.post(f"{embedded.url}/v1/explain", content=CAT, headers=headers).status_code == 403


def test_grpc_health_and_reflection_follow_standard(embedded):
    with grpc.insecure_channel(embedded.grpc_address) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        for response in (health.Check(request()), next(health.Watch(request()))):
            assert response.status == response.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(request(service="other"))
        database = ProtoReflectionDescriptorDatabase(channel)
        assert len(services := database.get_services()) == 4
        assert all(database.FindFileContainingSymbol(name).service for name in services)


def test_grpc_stream_responds_to_messages_before_malformed_one(embedded):
    valid_message = explain_pb2.ExplainStreamRequest(
        id="a", request={"image": CAT}
    ).SerializeToString()
    with grpc.insecure_channel(embedded.grpc_address) as channel:
        stream = channel.stream_stream("/conceptserve.v1.ExplainService/ExplainStream")
        responses = stream(iter([valid_message, b"\xff"]))
        assert explain_pb2.ExplainStreamResponse.FromString(next(responses)).result.summary
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            next(responses)


def test_serve_requires_keys_on_public_host():
    assert "--allow-unauthenticated" in run_cli("serve", "--host", "0.0.0.0", status=1).stderr
    assert "contains no keys" in run_cli("serve", "--api-keys", " , ", status=1).stderr


@pytest.mark.slow
def test_openapi_contract_passes_schemathesis(embedded, tmp_path):
    # A schema cannot describe valid image bytes, so 400 is correct for generated bodies.
    checks = "--checks", "all", "--exclude-checks", "positive_data_acceptance"
    command = "run", f"{embedded.url}/openapi.json", *checks, "--max-examples", 15, "--seed", 1
    process = subprocess.run(
        [BIN / "schemathesis", *map(str, command)], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.returncode == 0, process.stdout[-6000:]


def test_sync_and_async_clients_return_results_and_typed_errors(embedded, secured, explainer):
    async def explain_async():
        async with AsyncClient(embedded.url) as client:
            return await client.explain_many([synthetic.IMAGE_PATHS[0], b"junk"], top_k=2)

    result, error = asyncio.run(explain_async())
    assert (result.summary, len(result.predictions)) == (explainer.explain(CAT).summary, 2)
    assert isinstance(error, ImageError)
    with pytest.raises(UnauthenticatedError):
        Client(secured.server.url, verify=secured.tls_config).explain(CAT)
    with pytest.raises(UnavailableError):
        Client(f"http://127.0.0.1:{find_free_port()}", retries=1).explain(CAT)
    with pytest.raises(DeadlineError):
        Client(embedded.url).explain(make_unique(CAT), timeout=0.005)


def test_client_strips_key_and_omits_invalid_key_from_error(secured):
    with Client(secured.server.url, api_key="first\n", verify=secured.tls_config) as client:
        assert client.explain(CAT).predictions
    for invalid_key in ("hush\nhush", "“hush”"):
        with pytest.raises(OptionError, match="api_key") as exc_info:
            Client(api_key=invalid_key)
        assert "hush" not in str(exc_info.value)


@pytest.mark.slow
def test_client_retries_only_rejected_images(explainer):
    result = explainer.explain(CAT).model_dump()
    rejected = {"error": Problem.from_error(OverloadedError("full")).model_dump()}
    responses = [
        (502, "bad gateway"),
        (200, {"results": [result, rejected]}),
        (200, {"results": [result]}),
    ]
    image_counts = []

    def handle_request(request):
        image_counts.append(request.body.count(b"filename="))
        status, body = responses.pop(0)
        return status, {}, json.dumps(body).encode()

    with serve_http(handle_request) as url:
        assert [actual.model_dump() for actual in Client(url).explain_many([b"1", b"2"])] == [
            result
        ] * 2
    assert image_counts == [2, 2, 1]
