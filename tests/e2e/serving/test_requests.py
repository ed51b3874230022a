"""Class selection in every interface, client-side batch splitting, and archive contents."""

import asyncio
import base64
import json
import sys
import zipfile

import grpc
import httpx
import numpy as np
import pytest
import redis
from conceptserve.handlers.torchserve import Handler
from playwright.sync_api import expect
from ts.context import Context, RequestProcessor
from typer.testing import CliRunner

import synthetic
import toy
from browser import launch_chromium, open_page
from conceptserve import AsyncClient, Client, Explainer
from conceptserve.cli import app
from conceptserve.core.errors import (
    ImageError,
    OptionError,
    TooLargeError,
    UnavailableError,
)
from conceptserve.core.threads import get_blas_controller
from conceptserve.explorer import routes
from conceptserve.explorer.sessions import SessionRegistry
from conceptserve.serving.backends import archive
from conceptserve.serving.backends.handler_settings import BatchReport, HandlerSettings
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from helpers import SUPPORT, require_program, serve_http
from processes import Gateway, Redis

RED = synthetic.encode_image(synthetic.make_patched_image(500, ["red"])[0])
TOY = "--model", "toy:Planted", "--engine", "torch"
MAX_BYTES = 150_000
# The labels are "1", "2" and "3", so "1" is the label of class 0 and the index of class 1.
TYPED_TARGETS = [(0, 0), (1, 1), (2, 2), ("1", 0), ("3", 2)]
TEXT_TARGETS = [("index:1", 1), ("label:1", 0), ("label:2", 1), ("3", 2), ("0", 0)]
AMBIGUITY_MESSAGE = "Write label:1 or index:1"


@pytest.fixture(scope="module")
def bundle(bake_toy):
    return bake_toy(labels=["1", "2", "3"], classes=[])


@pytest.fixture(scope="module")
def server(bundle):
    limits = "--max-images", 7, "--max-bytes", MAX_BYTES
    with Gateway(bundle.path, *TOY, *limits, cwd=SUPPORT) as gateway:
        yield gateway


def test_integer_target_is_index_in_library_and_client(bundle, server):
    with Client(server.url) as client:
        for explainer in (Explainer.load(bundle, model=toy.Planted(), engine="torch"), client):
            for name, index in [*TYPED_TARGETS, (np.int64(1), 1), ("index:1", 1)]:
                assert explainer.explain(RED, target=name).target.index == index
            for prediction in explainer.explain(RED).predictions:
                contrast_class = explainer.explain(RED, versus=prediction.index).target.versus
                assert contrast_class.label == prediction.label
            for invalid_target in (3, -1, True, 1.0, ""):
                with pytest.raises(OptionError):
                    explainer.explain(RED, target=invalid_target)


def test_integer_target_is_index_in_json_and_grpc(server):
    instances = [{"b64": base64.b64encode(RED).decode()}]
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = explain_pb2_grpc.ExplainServiceStub(channel)
        for name, index in TYPED_TARGETS:
            body = {"instances": instances, "parameters": {"target": name}}
            response = httpx.post(f"{server.url}/v1/models/default:explain", json=body)
            assert response.json()["explanations"][0]["target"]["index"] == index
            field = "versus" if isinstance(name, str) else "versus_index"
            grpc_response = stub.Explain(explain_pb2.ExplainRequest(image=RED, **{field: name}))
            assert (grpc_response.target.HasField("versus"), grpc_response.target.versus.index) == (
                True,
                index,
            )
        with pytest.raises(grpc.RpcError, match="not both"):
            stub.Explain(explain_pb2.ExplainRequest(image=RED, target="1", target_index=0))


@pytest.mark.parametrize("location", ["params", "data"])
def test_query_and_form_reject_ambiguous_target(server, location):
    def post(text):
        request = {"files": {"image": RED}, location: {"target": text}}
        return httpx.post(f"{server.url}/v1/explain", **request).json()

    assert [(text, post(text)["target"]["index"]) for text, _ in TEXT_TARGETS] == TEXT_TARGETS
    assert AMBIGUITY_MESSAGE in post("1")["detail"]
    for invalid_target in ("index:3", "index:-1", "index:", "label:0"):
        assert post(invalid_target)["code"] == "invalid_option"


def test_cli_and_explorer_reject_ambiguous_target(bundle, tmp_path):
    (image_path := tmp_path / "red.png").write_bytes(RED)
    command = ["explain", str(image_path), "--bundle", str(bundle.path), *TOY, "--json", "--target"]
    session = SessionRegistry({"model": "toy:Planted", "device": "cpu", "engine": "torch"}).open(
        bundle.path
    )
    for text, index in TEXT_TARGETS[:2]:
        stdout = CliRunner().invoke(app, [*command, text]).stdout
        assert json.loads(stdout)["target"]["index"] == index
        assert routes.explain_upload(session, RED, {"target": text}).target.index == index
    assert AMBIGUITY_MESSAGE in str(CliRunner().invoke(app, [*command, "1"]).exception)
    with pytest.raises(OptionError, match=AMBIGUITY_MESSAGE):
        routes.explain_upload(session, RED, {"target": "1"})


@pytest.mark.slow
def test_page_explains_clicked_or_typed_class(server):
    with launch_chromium() as browser:
        page = open_page(browser)
        page.goto(server.url)
        expect(page.locator("#about")).to_contain_text("Planted")
        page.set_input_files(
            "input[type=file]", {"name": "red", "mimeType": "image/png", "buffer": RED}
        )
        page.locator(".prediction-list button").last.click()
        expect(page.locator(".prediction-list [aria-pressed=true] .name")).to_have_text("2")
        page.fill("[name=versus]", "1")
        page.keyboard.press("Enter")
        expect(page.locator(".photo-summary")).to_contain_text("2 (<1%) trails 1 (>99%)")
        assert page.errors == []


def test_archive_omits_redis_password_and_handler_parses_targets(bundle, tmp_path, monkeypatch):
    require_program("redis-server")
    monkeypatch.chdir(SUPPORT)  # Restores the working directory, which the handler changes.
    monkeypatch.setattr(sys, "path", list(sys.path))  # It adds the archive's copy of the package.
    out, unpacked = tmp_path / "toy.mar", tmp_path / "unpacked"
    with Redis("--requirepass", "hush-hush-7") as store:
        url = store.url.replace("//", "//:hush-hush-7@")
        for redis_url in (f"{store.url}?password=hush-hush-7", url):
            archive.export_archive(
                bundle, out, HandlerSettings(redis=redis_url, model="toy:Planted")
            )
            with zipfile.ZipFile(out) as files:
                assert not [name for name in files.namelist() if b"hush-hush" in files.read(name)]
                files.extractall(unpacked)
        config = json.loads((unpacked / "model-config.yaml").read_text())
        config["handler"]["engine"] = "torch"
        context = Context("toy", str(unpacked), {}, 1, None, "0", model_yaml_config=config)
        batch = [{"data": RED, "target": text.encode()} for text, _ in TEXT_TARGETS]
        batch += [
            {"data": RED, "options": json.dumps({"target": n}).encode()} for n, _ in TYPED_TARGETS
        ]
        batch.append({"data": RED, "target": b"1"})
        context.request_processor = [RequestProcessor({}) for _ in batch]
        monkeypatch.setenv("CONCEPTSERVE_REDIS", url)
        with get_blas_controller().limit(limits=None):  # Restores the BLAS thread limit on exit.
            (handler := Handler()).initialize(context)
            *responses, error_response = map(json.loads, handler.handle(batch, context))
        assert redis.Redis.from_url(url).dbsize() == 3
    assert [response["target"]["index"] for response in responses] == [
        index for _, index in TEXT_TARGETS + TYPED_TARGETS
    ]
    assert AMBIGUITY_MESSAGE in error_response["error"]["detail"]


def make_noise_image(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return synthetic.encode_image(pixels)


def test_explain_many_splits_by_image_count(server):
    widths = range(10, 80)

    async def explain_async():
        async with AsyncClient(server.url) as client:
            return await client.explain_many(make_noise_image(width, 8) for width in widths)

    with Client(server.url) as client:
        blocking = client.explain_many([make_noise_image(width, 8) for width in widths])
    for results in (blocking, asyncio.run(explain_async())):
        assert [result.image.width for result in results] == list(widths)


def test_explain_many_splits_by_bytes_and_isolates_bad_images(server, tmp_path):
    images = [make_noise_image(width, 200) for width in range(100, 106)]
    assert MAX_BYTES / 3 < len(images[0]) < MAX_BYTES / 2
    images[1:1] = [make_noise_image(1000, 1000), b"junk", tmp_path / "missing.png"]
    with Client(server.url) as client:
        first, oversized, junk, missing, *rest = client.explain_many(images)
    assert [result.image.width for result in (first, *rest)] == list(range(100, 106))
    assert list(map(type, (oversized, junk, missing))) == [TooLargeError, ImageError, ImageError]


def test_explain_many_stops_retrying_unavailable_server():
    requests = []
    with serve_http(lambda request: requests.append(request) or (503, {}, b"")) as url:
        outcomes = Client(url, retries=1).explain_many([b"image"] * 200)
    assert list(map(type, outcomes)) == [UnavailableError] * 200
    assert len(requests) == 2


def test_handler_reports_batch_once_and_excludes_health_probe(bundle, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    settings = HandlerSettings(
        bundle=str(bundle.path), model="toy:Planted", engine="torch", supervised=True
    )
    config = {"handler": settings.model_dump()}
    context = Context("toy", str(SUPPORT), {}, 1, None, "0", model_yaml_config=config)
    batch = [{"data": RED, "probe": b"1"}, {"data": RED}, {"data": RED}]
    context.request_processor = [RequestProcessor({}) for _ in batch]
    with get_blas_controller().limit(limits=None):  # Undoes the handler's thread limit.
        (handler := Handler()).initialize(context)
        bodies = handler.handle(batch, context)
    reports = [BatchReport.model_validate_json(body.splitlines()[0]) for body in bodies]
    assert [(report.first, report.size) for report in reports] == [
        (False, 2),
        (True, 2),
        (False, 2),
    ]
    assert not any(report.is_error for report in reports)
