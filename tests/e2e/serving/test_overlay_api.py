"""The overlay endpoint: options, errors and queue accounting."""

import asyncio
import base64
import io
import threading
from pathlib import Path

import httpx
import pytest
from PIL import Image

import synthetic
from conceptserve import Client, ConceptServeError, ImageError
from conceptserve.core.errors import OptionError, OverloadedError, StartError
from conceptserve.core.options import Options, OverlayOptions
from conceptserve.core.threads import get_blas_controller
from conceptserve.explain.overlay import render
from conceptserve.serving.admission.access import AccessControl
from conceptserve.serving.admission.response_memory import ResponseReservation
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.registry import ModelRegistry
from conceptserve.serving.settings import Settings
from helpers import serve_http
from snippets import read_snippet_for_server, run_shell

JPEG = synthetic.make_jpeg(0, (400, 300))


def read_format_and_size(data):
    with Image.open(io.BytesIO(data)) as image:
        return image.format, image.size


@pytest.mark.slow
def test_documented_overlay_snippets_write_expected_images(embedded, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(JPEG)
    run_shell("api.md", "marked.webp", embedded)
    assert read_format_and_size(Path("why.jpg").read_bytes()) == ("JPEG", (960, 540))
    assert read_format_and_size(Path("marked.webp").read_bytes()) == ("WEBP", (640, 480))
    exec(read_snippet_for_server("api.md", "client.overlay", embedded), {})
    assert read_format_and_size(Path("why.png").read_bytes()) == ("PNG", (800, 450))
    exec(read_snippet_for_server("api.md", "OverlayRequest", embedded), {})
    assert read_format_and_size(Path("why.jpg").read_bytes()) == ("JPEG", (640, 360))
    assert capsys.readouterr().out.strip() == Client(embedded.url).explain(JPEG).summary


def test_overlay_accepts_options_in_query_form_or_json(embedded):
    url, options = f"{embedded.url}/v1/overlay", {"format": "png", "size": 300, "chart": False}
    first, *others = (
        httpx.post(url, content=JPEG, params=options),
        httpx.post(url, files={"image": JPEG}, data=options),
        httpx.post(url, json={"image": base64.b64encode(JPEG).decode(), **options}),
    )
    assert read_format_and_size(first.content) == ("PNG", (300, 225))
    assert [(response.content, response.headers["X-Cache"]) for response in others] == [
        (first.content, "hit")
    ] * 2
    unexplained = httpx.post(url, content=JPEG, params=options | {"explain": False})
    assert read_format_and_size(unexplained.content) == ("PNG", (300, 225))
    assert unexplained.content != first.content


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        ({"content": b"junk"}, "invalid_image"),
        ({"content": JPEG, "params": {"size": 5000}}, "invalid_option"),
        ({"content": JPEG, "params": {"format": "gif"}}, "invalid_option"),
        ({"content": JPEG, "params": {"width": 300}}, "invalid_option"),
        ({"content": JPEG, "params": {"model": "other"}}, "not_found"),
        ({"files": [("image", JPEG)] * 2}, "invalid_request"),
    ],
)
def test_overlay_errors_return_problem_codes(embedded, request_, code):
    assert httpx.post(f"{embedded.url}/v1/overlay", **request_).json()["code"] == code


def test_client_overlay_raises_retries_and_rejects_non_image_response(embedded):
    with Client(embedded.url) as client:
        with pytest.raises(ImageError):
            client.overlay(b"junk")
        with pytest.raises(OptionError):
            client.overlay(JPEG, target="no such class")
    responses = [
        (503, {}, b""),
        (200, {"Content-Type": "image/jpeg"}, b"picture"),
        (200, {}, b"page"),
    ]
    with serve_http(lambda request: responses.pop(0)) as url, Client(url) as client:
        assert client.overlay(JPEG) == b"picture"
        with pytest.raises(ConceptServeError, match="not conceptserve's"):
            client.overlay(JPEG)


def test_render_overlay_runs_off_event_loop_and_counts_against_queue(toy_bundle, monkeypatch):
    started, released, original_render = threading.Event(), threading.Event(), render.render_overlay

    def render_when_released(*arguments):
        started.set()
        assert released.wait(5), "The event loop did not run."
        return original_render(*arguments)

    async def run_requests():
        settings = Settings(model="toy:Planted", engine="torch", threads=1, queue_size=1)
        registry = ModelRegistry([str(toy_bundle.path)], settings)
        gateway = Gateway(registry, settings)
        request = (
            ResponseReservation(gateway.response_buffer),
            None,
            JPEG,
            Options(),
            OverlayOptions(size=320),
        )
        await registry.start()
        try:
            first = asyncio.create_task(gateway.render_overlay(*request))
            await asyncio.to_thread(started.wait, 30)
            with pytest.raises(OverloadedError):  # Rejected even on a cache hit.
                await gateway.render_overlay(*request)
            released.set()
            return (await first)[0]
        finally:
            await registry.stop()

    monkeypatch.setattr(render, "render_overlay", render_when_released)
    with get_blas_controller().limit(limits=None):  # Restores the BLAS thread limit on exit.
        assert read_format_and_size(asyncio.run(run_requests())) == ("JPEG", (320, 180))


def test_access_control_normalizes_origins_and_rejects_invalid_ones():
    text = "HTTPS://App.Example:443/, http://[::1]:3000,capacitor://localhost,"
    origins = AccessControl(Settings(allowed_origins=text)).allowed_origins
    assert origins == {"https://app.example", "http://[::1]:3000", "capacitor://localhost"}
    for invalid_origin in (
        "*",
        "null",
        "app.example",
        "https://*.example",
        "https://app.example/page",
    ):
        with pytest.raises(StartError, match="is not an origin"):
            AccessControl(Settings(allowed_origins=invalid_origin))
