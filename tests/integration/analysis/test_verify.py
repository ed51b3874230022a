"""`verify` compares the served logits and probabilities with the source model's."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import toy
from conceptserve.bundle.manifest import compute_manifest_digest
from conceptserve.cli import app


class ReturnsProbabilities(toy.Planted):
    def forward(self, images):
        return super().forward(images).log_softmax(1).exp()


class EndsInSigmoid(toy.Planted):
    def forward(self, images):
        return super().forward(images).sigmoid()


def run_verify(bundle_path, image_path, *arguments, model="toy:Planted"):
    arguments = ("--model", model, "--transform", "toy:transform", "--json", *arguments)
    command = ["verify", str(bundle_path), str(image_path), "--engine", "torch", *arguments]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["passed"] else 1)
    return report


@pytest.fixture(scope="module")
def image_path(tmp_path_factory):
    """Return the path of a JPEG that is large enough for fast decoding."""
    path = tmp_path_factory.mktemp("verify") / "large.jpg"
    pixels = np.random.default_rng(0).integers(0, 256, (23, 23, 3), np.uint8)
    Image.fromarray(pixels).resize((800, 800), Image.NEAREST).save(path)
    return path


def test_verify_fails_on_equal_logits_with_other_probabilities(toy_bundle, image_path):
    report = run_verify(toy_bundle.path, image_path, model=f"{__name__}:EndsInSigmoid")
    assert report["largest_difference"] < 0.001 < report["largest_probability_difference"]
    assert not report["passed"]


def test_verify_compares_probabilities_of_model_without_logits(toy_bundle, image_path):
    report = run_verify(toy_bundle.path, image_path, model=f"{__name__}:ReturnsProbabilities")
    assert report["largest_difference"] is None
    assert report["passed"]


@pytest.mark.parametrize(("logit_error", "expected"), [(0.5, True), (1e-7, False)])
def test_verify_checks_faster_mode_that_serve_would_use(
    toy_bundle, image_path, tmp_path, logit_error, expected
):
    path = shutil.copytree(toy_bundle.path, tmp_path / "bundle") / "manifest.json"
    manifest = json.loads(path.read_text())
    mode = {"engine": "torch-cpu", "precision": "float32", "decoding": "fast"}
    # With this margin_error, no image is run again exactly as a near tie.
    errors = {"logit_error": logit_error, "margin_error": 1e-9}
    manifest["agreements"] = [mode | errors | {"photos": 500, "same_top_1": 1, "shared_filters": 1}]
    path.write_text(json.dumps(manifest | {"digest": compute_manifest_digest(manifest)}))
    report = run_verify(path.parent, image_path)
    assert report["decoding"] == "fast"
    assert report["largest_exact_difference"] < 0.001 < report["largest_difference"]
    assert report["passed"] == expected
    assert not run_verify(path.parent, image_path, "--tolerance", "0.001")["passed"]
