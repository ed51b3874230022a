"""Every interface returns the same result as the library."""

import asyncio
import base64
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
import redis
import torch
import tritonclient.grpc
import tritonclient.http
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from PIL import Image
from tritonclient.utils import InferenceServerException

import synthetic
import toy
from conceptserve import AsyncClient, Explainer, Result
from conceptserve.core.options import OverlayOptions
from conceptserve.explain.overlay.render import render_overlay
from conceptserve.serving.backends.jvm import TorchServeClient
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from helpers import assert_same, require_program, run_cli
from load import make_unique
from processes import Gateway, start_stock_torchserve

IMAGES = [file.read_bytes() for file in synthetic.IMAGE_PATHS]
CAT = IMAGES[0]
OFFLINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/nonexistent"}


@pytest.fixture(scope="module", params=["embedded", "torchserve"])
def server(request, explainer):
    if request.param == "embedded":
        yield request.getfixturevalue("embedded")
        return
    require_program("java")
    with Gateway("--backend", "torchserve", "--precision", "float32") as gateway:
        yield gateway


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as grpc_channel:
        yield grpc_channel


@pytest.fixture
def stub(channel):
    return explain_pb2_grpc.ExplainServiceStub(channel)


@pytest.fixture(scope="module")
def expected(explainer):
    return [result.model_dump() for result in explainer.explain(IMAGES)]


def post(server, content=None, path="/v1/explain", **request):
    return httpx.post(server.url + path, content=content, timeout=60, **request)


def as_dict(message):
    """Convert `message` to its REST representation. Only unset optional fields become None."""
    if not isinstance(message, Message):
        return message if isinstance(message, str | int | float) else list(map(as_dict, message))
    return {
        name: None
        if field.has_presence and not message.HasField(name)
        else as_dict(getattr(message, name))
        for name, field in message.DESCRIPTOR.fields_by_name.items()
    }


def test_rest_raw_and_form_uploads_match_library_and_share_cache(server, expected):
    image = make_unique(CAT)
    first = post(server, image, headers={"Content-Type": "application/x-www-form-urlencoded"})
    second = post(server, files={"file": image})
    assert (first.headers["X-Cache"], second.headers["X-Cache"]) == ("miss", "hit")
    assert first.content == second.content
    assert_same(first.json(), expected[0])


def test_engine_is_named_in_results_metrics_and_startup_line(server, stub):
    assert post(server, CAT).json()["model"]["engine"] == "openvino"
    assert stub.Explain(explain_pb2.ExplainRequest(image=CAT)).model.engine == "openvino"
    assert server.metric("conceptserve_bundle_info", model="default", engine="openvino") == 1
    assert "Serving default on openvino." in server.output


@pytest.mark.slow
def test_options_apply_to_explainer_and_cache_key(server, stub, explainer):
    options = {"target": "tabby", "versus": "zebra", "top_k": 2, "heatmaps": True}
    expected = explainer.explain(CAT, concepts="all", **options).model_dump()
    post(server, CAT)
    assert_same(post(server, CAT, params=options | {"concepts": "all"}).json(), expected)
    request = explain_pb2.ExplainRequest(image=make_unique(CAT), all_concepts=True, **options)
    assert_same(as_dict(stub.Explain(request)), expected)
    assert len(post(server, CAT, params={"top-k": 3}).json()["predictions"]) == 3


def test_concurrent_requests_are_batched_and_errors_are_isolated(server, expected):
    before = [server.metric(f"conceptserve_batch_size_{part}") for part in ("sum", "count")]
    bodies = [make_unique(b"junk" if n % 5 == 4 else IMAGES[n % 5]) for n in range(40)]
    with ThreadPoolExecutor(40) as pool, httpx.Client(timeout=60) as client:
        responses = list(
            pool.map(lambda b: client.post(f"{server.url}/v1/explain", content=b), bodies)
        )
    for index, response in enumerate(responses):
        if index % 5 == 4:
            assert response.status_code == 400
        else:
            assert_same(response.json(), expected[index % 5])
    assert server.metric("conceptserve_batch_size_sum") - before[0] == 40
    assert server.metric("conceptserve_batch_size_count") - before[1] < 40


def test_identical_requests_in_flight_are_computed_once(server):
    before = server.metric("conceptserve_batch_size_sum")
    results = post(server, files=[("image", make_unique(CAT))] * 12).json()["results"]
    assert len(results) == 12
    assert server.metric("conceptserve_batch_size_sum") - before == 1


@pytest.mark.parametrize(
    ("image", "status", "code", "cause"),
    [
        (b"", 400, "INVALID_ARGUMENT", "empty"),
        (b"/etc/passwd", 400, "INVALID_ARGUMENT", "not an image"),
        (CAT[:50_000], 400, "INVALID_ARGUMENT", "truncated"),
        (
            synthetic.encode_image(synthetic.make_crop(0, (2020, 20))),
            413,
            "RESOURCE_EXHAUSTED",
            "aspect ratio",
        ),
    ],
    ids=["empty", "path", "truncated", "narrow"],
)
def test_rest_and_grpc_errors_report_status_and_cause(server, stub, image, status, code, cause):
    response = post(server, image)
    assert response.status_code == response.json()["status"] == status
    assert response.headers["Content-Type"] == "application/problem+json"
    assert cause in response.json()["detail"]
    with pytest.raises(grpc.RpcError) as caught:
        stub.Explain(explain_pb2.ExplainRequest(image=image))
    assert caught.value.code().name == code
    assert cause in caught.value.details()


def test_gateway_accepts_image_above_torchserve_default_limit(server, stub):
    large = synthetic.encode_image(synthetic.make_crop(0, (2000, 1500)), "BMP")
    assert post(server, large).json()["image"]["width"] == 2000
    assert stub.Explain(explain_pb2.ExplainRequest(image=make_unique(large))).image.width == 2000
    assert post(server, bytes(65 * 2**20)).json()["code"] == "too_large"


def test_grpc_stream_responds_in_request_order(stub, expected):
    images = [make_unique(b"junk" if n % 5 == 4 else IMAGES[n % 5]) for n in range(25)]
    requests = (
        explain_pb2.ExplainStreamRequest(id=str(n), request={"image": image})
        for n, image in enumerate(images)
    )
    responses = list(stub.ExplainStream(requests))
    assert [response.id for response in responses] == [str(n) for n in range(25)]
    assert responses[4].error.code == "invalid_image"
    assert_same(as_dict(responses[21].result), expected[1])


def test_kserve_v1_predict_and_explain_match_library(server, expected):
    body = {"instances": [{"b64": base64.b64encode(CAT).decode()}, {"image": {"b64": "anVuaw=="}}]}
    unexplained, rejected = post(server, path="/v1/models/default:predict", json=body).json()[
        "predictions"
    ]
    assert_same(unexplained["predictions"], expected[0]["predictions"])
    assert (unexplained["concepts"], unexplained["not_explained"]) == ([], "not_requested")
    assert rejected["error"]["status"] == 400
    explained = post(server, path="/v1/models/resnet18.tv_in1k:explain", json=body).json()
    assert_same(explained["explanations"][0], expected[0])
    assert_same(explained["predictions"], [unexplained, rejected])
    assert post(server, path="/v1/models/other:predict", json=body).status_code == 404


def test_overlay_matches_library_in_every_interface(server, stub, explainer):
    image, overlay_options = (
        synthetic.make_jpeg(0, (400, 300), orientation=6),
        {"format": "png", "size": 480},
    )

    async def fetch_async():
        async with AsyncClient(server.url) as client:
            return await client.overlay(image, versus=340, **overlay_options)

    response = post(server, image, "/v1/overlay", params=overlay_options | {"versus": "zebra"})
    request = explain_pb2.OverlayRequest(
        request={"image": image, "versus": "zebra"}, **overlay_options
    )
    grpc_response = stub.Overlay(request)
    assert response.headers["Content-Type"] == grpc_response.media_type == "image/png"
    assert response.content == grpc_response.image == asyncio.run(fetch_async())
    result = as_dict(grpc_response.result)
    assert_same(result, explainer.explain(image, versus="zebra", heatmaps=True).model_dump())
    assert grpc_response.image == render_overlay(
        image, Result(**result), OverlayOptions(**overlay_options)
    )


@pytest.mark.parametrize("triton", [tritonclient.http, tritonclient.grpc], ids=["rest", "grpc"])
def test_tritonclient_results_match_library(server, expected, triton):
    is_rest = triton is tritonclient.http
    address = server.url.removeprefix("http://") if is_rest else server.grpc_address
    images = triton.InferInput("anything", [2, 1], "BYTES")
    images.set_data_from_numpy(np.array([IMAGES[:1], IMAGES[1:2]], dtype=object))
    pixels = np.array(Image.open(io.BytesIO(CAT)))[None]
    decoded = triton.InferInput("image", list(pixels.shape), "UINT8").set_data_from_numpy(pixels)
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("default")
        as_json = {} if is_rest else {"as_json": True}
        assert client.get_server_metadata(**as_json)["name"] == "conceptserve"
        output_metadata = client.get_model_metadata("default", **as_json)["outputs"]
        response = client.infer("default", [images], request_id="17", priority=1, timeout=10**7)
        requested_outputs = [triton.InferRequestedOutput("label")]
        label_response = client.infer(
            "default", [decoded], "3", requested_outputs, parameters={"top_k": 2}
        )
        with pytest.raises(InferenceServerException, match="No such model"):
            client.infer("other", [images])
    assert response.get_response(**as_json)["id"] == "17"
    assert [response.as_numpy(output["name"]).ndim for output in output_metadata] == [
        len(output["shape"]) for output in output_metadata
    ]
    assert_same(list(map(json.loads, response.as_numpy("result"))), expected[:2])
    for name in ("index", "probability"):
        columns = [
            [prediction[name] for prediction in result["predictions"]] for result in expected[:2]
        ]
        assert_same(response.as_numpy(name).tolist(), columns)
    labels = [prediction["label"].encode() for prediction in expected[0]["predictions"][:2]]
    assert (label_response.as_numpy("label").tolist(), label_response.as_numpy("result")) == (
        [labels],
        None,
    )


def test_torchserve_routes_match_library(server, expected):
    probabilities = {
        prediction["label"]: prediction["probability"] for prediction in expected[0]["predictions"]
    }
    response = post(server, CAT, "/predictions/default").json()
    assert_same(response, probabilities)
    assert list(response) == list(probabilities)
    assert_same(post(server, CAT, "/explanations/default").json(), expected[0])


def test_health_and_reflection_services_respond(server, channel):
    assert [httpx.get(server.url + path).status_code for path in ("/healthz", "/readyz")] == [
        200,
        200,
    ]
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert (
        "conceptserve.v1.ExplainService"
        in ProtoReflectionDescriptorDatabase(channel).get_services()
    )


def test_server_listens_only_on_loopback(server):
    listening = [
        c for p in server.list_process_tree() for c in p.net_connections() if c.status == "LISTEN"
    ]
    assert len(listening) >= 2
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {
        "127.0.0.1"
    }


def call_stock_grpc(port, **inputs):
    async def call():
        predictions = TorchServeClient(port, "model")
        try:
            return json.loads(await predictions(**inputs))
        finally:
            await predictions.close()

    return asyncio.run(call())


@pytest.mark.slow
def test_torchserve_backend_reports_fast_decoding_for_large_jpegs():
    """The startup probe is a small image, whose decoding mode must not determine cache keys."""
    require_program("java")
    with Gateway("--backend", "torchserve", "--device", "cpu", "--threads", 1) as server:
        metadata = httpx.get(f"{server.url}/v1/models/default").json()
        responses = [
            post(server, image).json() for image in (CAT, synthetic.make_jpeg(0, (1920, 1080)))
        ]
    assert [body["model"]["decoding"] for body in (metadata, *responses)] == [
        "fast",
        "exact",
        "fast",
    ]


@pytest.mark.slow
def test_exported_archive_serves_on_stock_torchserve(embedded, expected, redis_server, tmp_path):
    require_program("java")
    archive = tmp_path / "store" / "cats.mar"
    run_cli("export", "--out", archive, "--redis", redis_server.url, "--precision", "float32")
    assert "conceptserve/handlers/torchserve.py" in zipfile.ZipFile(archive).namelist()
    offline = OFFLINE_ENV | {"CONCEPTSERVE_CACHE_DIR": tmp_path / "cache"}
    with start_stock_torchserve(
        archive, IMAGES[1], "default_workers_per_model=1", offline
    ) as stock:
        first, second = (
            httpx.put(stock.url, content=CAT),
            httpx.post(stock.url, files={"data": CAT}),
        )
        assert_same(first.json(), expected[0])
        assert (first.headers["X-Cache"], second.headers["X-Cache"]) == ("miss", "hit")
        assert redis.Redis.from_url(redis_server.url).dbsize() == 2
        explained = httpx.post(
            stock.url.replace("predictions", "explanations"), files={"data": CAT}, data={"top_k": 1}
        )
        assert len(explained.json()["predictions"]) == 1
        assert httpx.post(stock.url, content=b"junk").status_code == 400
        for path, content in [
            ("/explanations/{}", CAT),
            ("/explanations/{}", b"junk!"),
            ("/ping", b""),
        ]:
            stock_response = httpx.post(
                httpx.URL(stock.url).join(path.format("model")), content=content
            )
            gateway_response = post(embedded, content, path.format("default"))
            assert_same(
                [gateway_response.status_code, gateway_response.json()],
                [stock_response.status_code, stock_response.json()],
            )
        path = httpx.post(
            stock.url, content=str(synthetic.IMAGE_PATHS[0]), headers={"Content-Type": "text/plain"}
        )
        assert path.status_code == 400
        assert_same(call_stock_grpc(stock.grpc_port, data=IMAGES[2]), expected[2])
        assert call_stock_grpc(stock.grpc_port, data=b"junk")["error"]["code"] == "invalid_image"


@pytest.mark.slow
def test_custom_module_serves_offline_without_checkpoint_or_code(bake_toy, tmp_path):
    require_program("java")
    model = toy.Deep()
    model.head[3].bias.data += 1
    torch.save(model.state_dict(), checkpoint := tmp_path / "trained.pt")
    bundle = bake_toy("toy:Deep", weights=checkpoint)
    checkpoint.unlink()
    image = synthetic.encode_image(synthetic.make_patched_image(500, ["red"])[0])
    expected = Explainer.load(bundle, model=toy.Deep()).explain(image).model_dump()
    assert [concept["name"] for concept in expected["concepts"]] == ["red"]
    for backend in ("embedded", "torchserve"):
        arguments = bundle.path, "--backend", backend, "--threads", 1
        with Gateway(*arguments, cwd=tmp_path, env=OFFLINE_ENV) as server:
            assert_same(post(server, image).json(), expected)
    run_cli("export", bundle.path, "--out", archive := tmp_path / "toy.mar", cwd=tmp_path)
    with start_stock_torchserve(
        archive, image, "default_workers_per_model=1", OFFLINE_ENV
    ) as stock:
        assert_same(httpx.post(stock.url, content=image).json(), expected)
