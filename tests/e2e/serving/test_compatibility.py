"""Request formats of existing clients: JSON, TorchServe, KServe and Triton."""

import base64
import json
import struct
import subprocess

import grpc
import httpx
import pytest
from starlette.testclient import TestClient

import synthetic
from conceptserve.bundle.storage import open_bundle
from conceptserve.serving.gateway import Gateway
from conceptserve.serving.http.app import create_app
from conceptserve.serving.registry import ModelRegistry
from conceptserve.serving.settings import Settings
from conceptserve.v1 import explain_pb2, explain_pb2_grpc, open_inference_pb2
from helpers import REPOSITORY, SUPPORT, assert_same, require_program, run_cli
from processes import start_stock_torchserve
from snippets import read_snippet_for_server, run_shell
from stock import build_stock_archive

JPEG = synthetic.make_jpeg(0)
JPEG_BASE64 = base64.b64encode(JPEG).decode()
DATA_URI = f"data:image/jpeg;base64,{JPEG_BASE64}"
INFER_PATH = "/v2/models/default/infer"
# The stock handler of TorchServe 0.12.0 accepts each of these requests.
TORCHSERVE_REQUESTS = {
    "put": ("PUT", "", {"content": JPEG}),
    "version": ("POST", "/1.0", {"content": JPEG}),
    "foreign query": ("POST", "?user=3", {"content": JPEG}),
    "file": ("POST", "", {"files": {"body": JPEG}}),
    "foreign parts": ("POST", "", {"files": {"a": b"x", "data": JPEG}, "data": {"user": "3"}}),
    "no file name": ("POST", "", {"files": {"data": (None, JPEG)}}),
    "text": ("POST", "", {"content": JPEG_BASE64, "headers": {"Content-Type": "text/plain"}}),
    "json string": ("POST", "", {"json": JPEG_BASE64}),
}


@pytest.fixture(scope="module")
def http(embedded):
    with httpx.Client(base_url=embedded.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def expected(http):
    return http.post("/v1/explain", content=JPEG).json()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(JPEG)


def make_infer_body(datatype, shape, data, **fields):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}], **fields}


def get_output(response, name):
    return next(output["data"] for output in response["outputs"] if output["name"] == name)


def test_explain_json_bodies_match_raw_upload(http, expected):
    wrapped = base64.encodebytes(JPEG).decode()
    url_safe = base64.urlsafe_b64encode(JPEG).decode().rstrip("=")
    for body in ({"image": JPEG_BASE64}, {"image": DATA_URI}, {"b64": wrapped}, {"data": url_safe}):
        assert http.post("/v1/explain", json=body).json() == expected
    assert http.post("/v1/explain", content=DATA_URI).json() == expected
    assert (
        http.post("/v1/batch", json={"images": [DATA_URI, JPEG_BASE64]}).json()["results"]
        == [expected] * 2
    )
    body = {"image": DATA_URI, "model": "default", "target": 7, "options": {"top_k": 1}}
    result = http.post("/v1/explain", json=body).json()
    assert (result["target"]["index"], len(result["predictions"])) == (7, 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"photo": "AAAA"}, "one key for its images"),
        ({"image": "not base64!"}, "base64"),
        ({"image": 3}, "base64"),
        ({"image": "https://app.example/a.jpg"}, "fetches no URLs"),
        ({"images": []}, "no image"),
        ({"images": ["AAAA"] * 65}, "too many images"),
        ({"image": "AAAA", "top_k": "3"}, "top_k"),
        ({"image": "AAAA", "colour": 1}, "colour: unknown key"),
        ({"image": "AAAA", "model": []}, "model"),
        ({"image": "AAAA", "options": 1}, "options"),
    ],
)
def test_explain_rejects_invalid_json_body_with_cause(http, body, cause):
    response = http.post("/v1/explain", json=body)
    assert response.is_client_error
    assert cause in response.json()["detail"]


def test_kserve_v1_accepts_every_instance_encoding(http, expected):
    forms = [
        {"data": JPEG_BASE64},
        {"data": {"b64": JPEG_BASE64}},
        {"image_bytes": {"b64": JPEG_BASE64}},
        JPEG_BASE64,
        DATA_URI,
    ]
    path = "/v1/models/default:explain"
    for key in ("instances", "inputs"):
        assert_same(http.post(path, json={key: forms}).json()["explanations"], [expected] * 5)
    targeted = http.post(path, json={"instances": [{"data": JPEG_BASE64, "target": 0}]}).json()
    assert targeted["explanations"][0]["target"]["index"] == 0
    mixed = http.post(path, json={"instances": [{"data": JPEG_BASE64, "target": 0}, JPEG_BASE64]})
    assert "same `target`" in mixed.json()["detail"]


@pytest.mark.parametrize("name", TORCHSERVE_REQUESTS)
def test_predictions_accepts_torchserve_request_formats(http, expected, name):
    method, suffix, request = TORCHSERVE_REQUESTS[name]
    response = http.request(method, f"/predictions/default{suffix}", **request).json()
    assert response == {
        prediction["label"]: prediction["probability"] for prediction in expected["predictions"]
    }
    for path in ("/invocations", "/models/default/invoke"):
        assert (
            http.request(method, path + suffix.removeprefix("/1.0"), **request).json() == response
        )


def test_invocations_selects_model_by_model_name(http):
    for location in ("params", "data"):
        request = {"files": {"data": JPEG}, location: {"model_name": "default", "top_k": 2}}
        assert len(http.post("/invocations", **request).json()) == 2
        request[location]["model_name"] = "other"
        assert http.post("/invocations", **request).json()["type"] == "ModelNotFoundException"


@pytest.mark.parametrize("path", ["/v1/batch", "/v1/overlay", "/explanations/default"])
def test_form_without_closing_boundary_is_rejected(http, path):
    request = httpx.Request("POST", http.base_url, files={"data": JPEG})
    body, headers = request.read(), {"Content-Type": request.headers["Content-Type"]}
    assert http.post(path, content=body.removesuffix(b"\r\n"), headers=headers).status_code == 200
    for end in (-4, body.rindex(b"\r\n--"), len(body) // 2):
        response = http.post(path, content=body[:end], headers=headers)
        assert response.status_code == 400
        assert "without the closing boundary" in response.text


@pytest.mark.parametrize("verb", ["predict", "explain"])
def test_kserve_v1_fails_if_every_image_fails(http, verb):
    path = f"/v1/models/default:{verb}"
    for instances in (["AAAA"], ["AAAA", "BBBB"]):
        response = http.post(path, json={"instances": instances})
        assert (response.status_code, response.json()["code"]) == (400, "invalid_image")
    assert http.post(path, json={"instances": ["AAAA", JPEG_BASE64]}).status_code == 200


def test_infer_accepts_shape_from_model_metadata(http, embedded, expected):
    (metadata,) = http.get("/v2/models/default").json()["inputs"]
    assert metadata["shape"] == [-1]
    response = http.post(
        INFER_PATH, json={"inputs": [metadata | {"data": [JPEG_BASE64] * 2}]}
    ).json()
    assert get_output(response, "summary") == [expected["summary"]] * 2
    request = open_inference_pb2.ModelInferRequest(
        model_name="default",
        inputs=[metadata],
        raw_input_contents=[2 * (struct.pack("<I", len(JPEG)) + JPEG)],
    )
    with grpc.insecure_channel(embedded.grpc_address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        data = infer(request.SerializeToString())
    assert open_inference_pb2.ModelInferResponse.FromString(data).outputs[0].shape == [2]


def test_lone_surrogates_in_json_are_client_errors(http):
    text = "\ud800"
    for path, body in [
        ("/v1/explain", {"image": JPEG_BASE64, "target": text}),
        ("/v1/explain", {"image": JPEG_BASE64, "model": text}),
        ("/v1/explain", {"image": JPEG_BASE64, text: 1}),
        ("/v1/models/default:explain", {"instances": [{"data": JPEG_BASE64, "target": text}]}),
        (INFER_PATH, make_infer_body(text, [1], [JPEG_BASE64])),
        (INFER_PATH, make_infer_body("BYTES", [1], [text])),
        (INFER_PATH, make_infer_body("BYTES", [1], [JPEG_BASE64], parameters={text: text})),
        (INFER_PATH, make_infer_body("BYTES", [1], [JPEG_BASE64], outputs=[{"name": text}])),
    ]:
        assert http.post(path, content=json.dumps(body)).is_client_error, body.keys()


def test_openapi_describes_batch_json_body(http):
    content = http.get("/openapi.json").json()["paths"]["/v1/batch"]["post"]["requestBody"][
        "content"
    ]
    schemas = content["application/json"]["schema"]["anyOf"]
    assert [schema["required"] for schema in schemas[:2]] == [["image"], ["images"]]


def test_form_fields_preserve_non_ascii_text(http):
    for path in ("/v1/explain", "/explanations/default"):
        assert "猫é" in http.post(path, files={"data": JPEG}, data={"target": "猫é"}).text


def test_unknown_model_is_reported_before_invalid_option(http, embedded):
    for path in ("/v1/explain", "/v1/overlay", "/predictions/other"):
        query = {"model": "other", "top_k": 0}
        assert http.post(path, params=query, content=JPEG).status_code == 404
    request = explain_pb2.ExplainRequest(image=JPEG, model="other", top_k=0)
    with grpc.insecure_channel(embedded.grpc_address) as channel:
        error = explain_pb2_grpc.ExplainServiceStub(channel).Explain.future(request).exception()
    assert error.code() == grpc.StatusCode.NOT_FOUND


def test_form_fields_fall_back_to_latin_1(http):
    parts = {"data": JPEG, "target": (None, "zzé".encode("latin-1"))}
    for path in ("/v1/explain", "/explanations/default"):
        assert "zzé" in http.post(path, files=parts).text


def test_predictions_errors_use_torchserve_format(http):
    missing = http.post("/predictions/other", content=JPEG).json()
    assert (missing["code"], missing["type"]) == (404, "ModelNotFoundException")
    for request, cause in [
        ({"content": b"junk!"}, "not an image"),
        ({"files": {"a": JPEG}}, "data"),
    ]:
        rejected = http.post("/predictions/default", **request)
        assert rejected.status_code == rejected.json()["code"] == 400
        assert cause in rejected.json()["message"]


def test_probes_report_not_ready_before_model_loads():
    settings = Settings()
    app = create_app(Gateway(ModelRegistry([], settings), settings))
    http = TestClient(app, base_url="http://localhost")
    for path, status, body in [
        ("/ping", 500, {"status": "Unhealthy"}),
        ("/v2/health/live", 200, {"live": True}),
        ("/v2/health/ready", 503, {"ready": False}),
        ("/v2/models/default/ready", 503, {"name": "default", "ready": False}),
    ]:
        assert (http.get(path).status_code, http.get(path).json()) == (status, body)
    response = http.post("/predictions/default", content=JPEG)
    assert (response.json()["type"], response.headers["Retry-After"]) == (
        "ServiceUnavailableException",
        "1",
    )


def test_infer_pixel_tensors_match_file_upload(http, embedded):
    pixels = synthetic.make_crop(0, (24, 16))
    result = http.post("/v1/explain", content=synthetic.encode_image(pixels)).json()
    flat = pixels.ravel().tolist()
    for shape, data in (
        ([16, 24, 3], pixels.tolist()),
        ([1, 16, 24, 3], flat),
        ([-1, 16, 24, 3], flat),
    ):
        response = http.post(INFER_PATH, json=make_infer_body("UINT8", shape, data)).json()
        assert_same(json.loads(get_output(response, "result")[0]), result)
    assert result["model"]["bundle"].startswith(response["model_version"])
    with grpc.insecure_channel(embedded.grpc_address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for tensor in (
            {"datatype": "UINT8", "shape": [1, 16, 24, 3], "contents": {"uint_contents": flat}},
            {
                "datatype": "BYTES",
                "shape": [1],
                "contents": {"bytes_contents": [synthetic.encode_image(pixels)]},
            },
        ):
            request = open_inference_pb2.ModelInferRequest(model_name="default", inputs=[tensor])
            response = open_inference_pb2.ModelInferResponse.FromString(
                infer(request.SerializeToString())
            )
            assert_same(json.loads(response.raw_output_contents[0][4:]), result)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"instances": []}, "inputs: Field required"),
        ({"inputs": []}, "one input"),
        (make_infer_body("FP32", [1, 3, 2, 2], [0.5] * 12), "normalises them itself"),
        (make_infer_body("UINT8", [1, 3, 2, 2], [0] * 12), "[N, height, width, 3]"),
        (make_infer_body("UINT8", [1, 1, 3], [0, 0, 256]), "from 0 to 255"),
        (make_infer_body("UINT8", [1, 1, 3], [0, 0, 0.5]), "whole numbers"),
        (make_infer_body("UINT8", [1, 1, 3], [0, [0, 0]]), "differ in length"),
        (make_infer_body("UINT8", [1, 0, 3], []), "no image"),
        (make_infer_body("UINT8", [10**5, 10**5, 3], [0]), "too large"),
        (make_infer_body("BYTES", [-2], ["AAAA"]), "shape [-2]"),
        (make_infer_body("BYTES", [-1, -1], ["AAAA"]), "shape [-1, -1]"),
        (make_infer_body("BYTES", [-1], []), "positive multiple of 1"),
        (make_infer_body("BYTES", [-1], ["AAAA"] * 65), "too many images"),
        (make_infer_body("UINT8", [-1, 1, 3], [0] * 3), "shape [-1, 1, 3]"),
        (make_infer_body("UINT8", [-1, 1, 1, 3], [0] * 4), "positive multiple of 3"),
        (make_infer_body("UINT8", [-1, 1, 1, 3], [0] * 195), "too many images"),
        (make_infer_body("BYTES", [2], ["AAAA"]), "its shape needs 2"),
        (make_infer_body("BYTES", [65], ["AAAA"] * 65), "too many images"),
        (make_infer_body("BYTES", [1], None), "neither `data`"),
        (make_infer_body("BYTES", [2, 1], [[JPEG_BASE64], ["AAAA"]]), "Image 1: "),
        (make_infer_body("BYTES", [1], [JPEG_BASE64], parameters={"topk": 1}), "topk: unknown key"),
        (
            make_infer_body("BYTES", [1], [JPEG_BASE64], outputs=[{"name": "logits"}]),
            "no output 'logits'",
        ),
        (
            make_infer_body(
                "BYTES",
                [1],
                [JPEG_BASE64],
                outputs=[{"name": "label", "parameters": {"classification": 3}}],
            ),
            "'classification' is not supported",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_infer_rejects_invalid_request_with_cause(http, body, cause):
    response = http.post(INFER_PATH, json=body)
    assert response.is_client_error
    assert cause in response.json()["error"]


def test_infer_rejects_binary_data_with_wrong_length(http):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 8}}
    header = json.dumps({"inputs": [tensor]}).encode()
    for length, raw, cause in [
        (len(header), struct.pack("<I", 5) + b"four", "after its length"),
        (len(header), JPEG, "after its length"),
        (10**6, b"", "length of the body's JSON"),
        ("many", b"", "length of the body's JSON"),
    ]:
        headers = {"Inference-Header-Content-Length": str(length)}
        assert cause in http.post(INFER_PATH, content=header + raw, headers=headers).json()["error"]


@pytest.mark.usefixtures("working_directory")
def test_documented_compatibility_snippets_return_expected_results(embedded, expected, capsys):
    def run_snippet(containing, page="compatibility.md"):
        return run_shell(page, containing, embedded)

    top_prediction, top_3 = expected["predictions"][0], expected["predictions"][:3]
    probabilities, end = json.JSONDecoder().raw_decode(stdout := run_snippet("/ping"))
    assert probabilities[top_prediction["label"]] == top_prediction["probability"]
    assert json.loads(stdout[end:]) == {"status": "Healthy"}
    assert json.loads(run_snippet("/invocations")) == probabilities
    assert json.loads(run_snippet("/explanations"))["target"]["versus"]["label"] == "beagle"
    assert get_output(json.loads(run_snippet("/infer")), "label") == [
        prediction["label"] for prediction in top_3
    ]
    assert_same(json.loads(run_snippet(":explain"))["predictions"][0]["predictions"], top_3)
    assert_same(json.loads(run_snippet('\\"top_k\\": 3}" |', "api.md"))["predictions"], top_3)
    exec(read_snippet_for_server("compatibility.md", "tritonclient", embedded), {})
    assert capsys.readouterr().out.strip() == expected["summary"]


@pytest.mark.figures
def test_predictions_match_stock_torchserve_handler(http, tmp_path):
    require_program("java")
    archive = build_stock_archive(open_bundle(None), tmp_path / "store")
    with start_stock_torchserve(archive, JPEG, "default_workers_per_model=1") as stock:
        for method, suffix, request in TORCHSERVE_REQUESTS.values():
            stock_response = httpx.request(method, stock.url + suffix, **request).json()
            gateway_response = http.request(
                method, f"/predictions/default{suffix}", **request
            ).json()
            assert_same(gateway_response, stock_response)
            assert list(gateway_response) == list(stock_response)
        stock_response = httpx.post(f"{stock.url}-other", content=JPEG).json()
    gateway_response = http.post("/predictions/other", content=JPEG).json()
    assert gateway_response | {"message": stock_response["message"]} == stock_response


@pytest.mark.figures
@pytest.mark.usefixtures("working_directory")
def test_kserve_clients_get_expected_results(http, embedded, expected, tmp_path):
    """KServe needs an older Python and older libraries, so it gets a separate venv."""
    subprocess.run([REPOSITORY / "scripts/create-venv", "3.12", tmp_path / "kserve"], check=True)
    python = tmp_path / "kserve/bin/python"
    install = "pip", "install", "--quiet", "--python", python, "kserve==0.21.0"
    subprocess.run([REPOSITORY / "scripts/uv", *install], check=True)

    def run_python(*arguments):
        return run_cli(*arguments, executable=python, cwd=tmp_path).stdout.splitlines()[-1]

    assert (
        run_python("-c", read_snippet_for_server("compatibility.md", "from kserve", embedded))
        == expected["summary"]
    )
    script = SUPPORT / "kserve_calls.py", embedded.url, embedded.grpc_address, "photo.jpg"
    responses = json.loads(run_python(*script))
    result = expected | {"predictions": expected["predictions"][:2]}
    assert_same(
        responses["v2"],
        [[result, [[prediction["index"] for prediction in result["predictions"]]]]] * 4,
    )
    assert_same(responses["explain"], responses["predict"] | {"explanations": [result]})
    assert responses["ready"] == [True] * 7
    assert "No such model" in responses["error"]
