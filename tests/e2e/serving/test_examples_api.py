"""`serve --examples`: the same examples on every interface, and none without the flag."""

import io
from pathlib import Path

import grpc
import httpx
import pytest
from PIL import Image

from conceptserve import Client, Explainer
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.errors import OptionError
from conceptserve.core.options import Options
from conceptserve.serving.admission.response_memory import ResultSizeEstimator
from conceptserve.v1 import explain_pb2, explain_pb2_grpc
from helpers import assert_same
from processes import Gateway, wait_until

FIXTURES = Path(__file__).parents[2] / "fixtures"
BUNDLE, BUNDLE_WITHOUT_GALLERY = FIXTURES / "format-2/taught", FIXTURES / "format-2/watched"
IMAGE = (FIXTURES / "format-1/photo-1.png").read_bytes()


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("examples") / "results.jsonl"


@pytest.fixture(scope="module")
def server(log_path):
    flags = "--examples", "--engine", "torch", "--result-log", log_path
    with Gateway(BUNDLE, BUNDLE_WITHOUT_GALLERY, *flags) as gateway:
        yield gateway


@pytest.mark.slow
def test_rest_and_grpc_return_library_examples_without_file_names(server):
    expected = (
        Explainer.load(BUNDLE, engine="torch").explain(IMAGE, examples=2, concepts=3).examples
    )
    actual = Client(server.url).explain(IMAGE, examples=2, concepts=3).examples
    assert len(actual.similar) == 2
    request = explain_pb2.ExplainRequest(image=IMAGE, examples=2, concepts=3)
    with grpc.insecure_channel(server.grpc_address) as channel:
        message = explain_pb2_grpc.ExplainServiceStub(channel).Explain(request).examples

    def list_images(examples):
        return [*examples.similar, *(patch for c in examples.concepts for patch in c.patches)]

    for examples in (actual, message):
        assert not any(image.file for image in list_images(examples))
        assert_same(
            [[image.image, image.label, image.similarity or 0] for image in list_images(examples)],
            [[image.image, image.label, image.similarity or 0] for image in list_images(expected)],
        )


def test_cache_and_result_log_hold_no_examples(server, log_path):
    first, second = (
        httpx.post(f"{server.url}/v1/explain?top_k=1&examples={count}", content=IMAGE)
        for count in (8, 0)
    )
    assert (first.headers["X-Cache"], second.headers["X-Cache"]) == ("miss", "hit")
    assert b"data:image" in first.content
    assert second.json()["examples"] is None
    wait_until(lambda: second.headers["X-Request-Id"] in log_path.read_text())
    assert "data:image" not in log_path.read_text()
    estimator = ResultSizeEstimator(open_bundle(BUNDLE).manifest)
    assert len(first.content) <= estimator.estimate_bytes(Options(examples=8))


def test_overlay_draws_examples_only_on_request(server):
    overlays = (Client(server.url).overlay(IMAGE, examples=count) for count in (None, 3))
    assert [Image.open(io.BytesIO(data)).size for data in overlays] == [(960, 540), (960, 720)]


def test_examples_are_refused_without_flag_or_gallery(server, embedded):
    cases = (embedded, "default", "--examples"), (server, "watched", "gallery")
    for gateway, model, message in cases:
        assert httpx.get(f"{gateway.url}/v1/models/{model}").json()["examples"] is False
        for send in (Client(gateway.url).explain, Client(gateway.url).overlay):
            with pytest.raises(OptionError, match=message):
                send(IMAGE, examples=1, model=model)
    assert httpx.get(f"{server.url}/v1/models/taught").json()["examples"] is True
