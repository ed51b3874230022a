"""Regression models report values, never probabilities or classes."""

import csv
import re
from base64 import b64encode
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

import synthetic
import toy
from conceptserve import Client, Explainer, Result
from conceptserve.analysis.audit.report import run_audit
from conceptserve.analysis.drift import measure_traffic
from conceptserve.analysis.flat_tables import write_results
from conceptserve.analysis.inspection import inspect_bundle
from conceptserve.bundle.gallery import Gallery
from conceptserve.cli.explain import print_result
from conceptserve.core.errors import OptionError
from conceptserve.core.options import Options
from conceptserve.core.progress import QuietProgress
from conceptserve.core.text import format_value
from conceptserve.engines.base import ModelOutputs
from conceptserve.explain.batch_options import OutputSizes
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.images.encoding import encode_image
from conceptserve.models.spec import create_probe_pixels
from helpers import SUPPORT, run_cli
from processes import Gateway
from task_models import Estimator, bake_estimator, write_images

RED, BLUE, GREEN = (
    synthetic.make_patched_image(7, [color])[0] for color in ("red", "blue", "green")
)
CLASSIFIER_WORDS = re.compile(r"probab|class|logit", re.IGNORECASE)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    write_images(directory := tmp_path_factory.mktemp("unlabelled"), 32)
    return directory


@pytest.fixture(scope="module")
def estimator(bake_toy, image_directory):
    bundle = bake_estimator(bake_toy, image_directory, traffic=image_directory)
    return Explainer.load(bundle, model=Estimator(), engine="torch")


@pytest.mark.parametrize(
    ("value", "text"),
    [(42.44, "42.4"), (-0.012345, "-0.0123"), (450123.4, "450123"), (0, "0"), (1, "1.00")],
)
def test_format_value_keeps_three_significant_digits(value, text):
    assert format_value(value) == text


def test_result_lists_model_values_in_output_order(estimator):
    (trace,) = estimator.trace_images([RED])
    with torch.no_grad():
        (expected,) = Estimator()(toy.transform(Image.fromarray(trace.pixels))[None]).tolist()
    (body,) = estimator.run_json([(RED, Options())])
    result = Result.model_validate_json(body, strict=True)
    assert result.model_dump_json().encode() == body
    assert (result.task, result.target.label) == ("regression", "age")
    assert [(p.label, p.probability) for p in result.predictions] == [
        ("age", None),
        ("price", None),
    ]
    assert [p.value for p in result.predictions] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("image", "target", "reason"),
    [
        (RED, 0, "raised mainly by red"),
        (BLUE, 0, "lowered mainly by blue"),
        (GREEN, 1, "raised mainly by green"),
    ],
)
def test_summary_gives_value_and_direction(estimator, image, target, reason):
    result = estimator.explain(image, target=target)
    prediction = result.predictions[target]
    assert result.summary == f"{prediction.label} {format_value(prediction.value)}, {reason}."


def test_tables_and_overlay_omit_probability(estimator, tmp_path, capsys):
    result, prediction_only = estimator.explain(RED), estimator.explain(RED, explain=False)
    age = format_value(result.predictions[0].value)
    assert repr(prediction_only) == f"<Result 'age {age}, price 300000', not explained>"
    assert result.plot(size=320).size == prediction_only.plot(size=320).size == (320, 180)
    print_result(Path("red.png"), result, full=True)
    output = capsys.readouterr().out
    assert "Value" in output
    assert not CLASSIFIER_WORDS.search(output)
    write_results([(Path("red.png"), prediction_only)], tmp_path / "results.csv")
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["probability"], float(row["value"])) == ("", result.predictions[0].value)
    overview, reliance, *_ = inspect_bundle(estimator.bundle).parts
    assert not CLASSIFIER_WORDS.search(str([overview, reliance]))
    assert "blue -" in dict(reliance.rows)["age"]


def test_versus_and_audit_reject_regression_model(estimator, image_directory):
    with pytest.raises(OptionError, match=r"`versus` needs classes.*regression"):
        estimator.explain(RED, versus="price")
    with pytest.raises(OptionError, match=r"audit needs classes.*regression"):
        run_audit(estimator, image_directory, QuietProgress().stage)


def test_novelty_is_independent_of_output_values(estimator):
    outputs = estimator.engine.run(create_probe_pixels(estimator.spec.preprocessing))
    bundle, options = estimator.bundle, np.array([[0, -1, 0, 0, 0, 1, 1]] * 2, np.float32)
    sizes = OutputSizes(2, 0, explain=False)
    expected = estimator.scorer(outputs, options, sizes).classes
    # The same scorer runs on torch tensors, as it does on a GPU.
    scorer = ConceptScorer(
        estimator.spec, bundle.table, None, torch.zeros(0), bundle.novelty_reference
    )
    arrays = -outputs.logits, outputs.features, outputs.early_features
    negated = ModelOutputs(*map(torch.tensor, arrays), None)
    actual = scorer(negated, torch.tensor(options), sizes).classes
    assert actual.novelty.numpy() == pytest.approx(expected.novelty, abs=1e-4)
    assert actual.classes.tolist() == expected.classes.tolist() == [[0, 1], [0, 1]]


def test_drift_reference_measures_default_output(estimator, image_directory):
    sample = measure_traffic(estimator, sorted(image_directory.iterdir()), lambda count: None)
    expected = estimator.bundle.manifest.traffic.unexplained
    assert sample.traffic.unexplained == pytest.approx(expected, abs=0.01)


def test_gallery_stores_values_beyond_float16(estimator):
    gallery = Gallery.from_bundle(estimator.bundle)
    assert {entry.probability for entry in gallery.index.photos} == {None}
    assert max(entry.value for entry in gallery.index.photos) > 5e5
    assert gallery.read_array("contribution").max() > 2e5


def test_discovery_from_unlabelled_images_finds_both_directions(
    bake_toy, image_directory, tmp_path
):
    rows = [f"{file.name},{n}.5" for n, file in enumerate(image_directory.iterdir())]
    (table := tmp_path / "ages.csv").write_text("\n".join(["image,age", *rows]))
    settings = {"concepts": (), "reference": None, "discovery": {"concepts": 3, "names": False}}
    bundle = bake_estimator(bake_toy, table, images=image_directory, discover=True, **settings)
    red, blue = Explainer.load(bundle, model=Estimator(), engine="torch").explain([RED, BLUE])
    assert "raised mainly by" in red.summary
    assert "lowered mainly by" in blue.summary
    assert bundle.manifest.accuracy is None


@pytest.mark.slow
def test_server_returns_and_logs_value_on_every_route(estimator, tmp_path):
    image, log_file = encode_image(Image.fromarray(RED), "PNG"), tmp_path / "results.jsonl"
    expected = estimator.explain(image)
    values = [prediction.value for prediction in expected.predictions]
    flags = "--model", "task_models:Estimator", "--engine", "torch", "--result-log", log_file
    with Gateway(estimator.bundle.path, *flags, cwd=SUPPORT) as server:
        result = Client(server.url).explain(image)
        stock = httpx.post(
            f"{server.url}/predictions/default", content=image, params={"format": "stock"}
        )
        metadata = httpx.get(f"{server.url}/v2/models/default").json()
        tensor = {
            "name": "image",
            "datatype": "BYTES",
            "shape": [1],
            "data": [b64encode(image).decode()],
        }
        response = httpx.post(f"{server.url}/v2/models/default/infer", json={"inputs": [tensor]})
    assert result.summary == expected.summary
    assert list(stock.json().values()) == pytest.approx(values)
    outputs = {output["name"]: output["data"] for output in response.json()["outputs"]}
    assert list(outputs) == [output["name"] for output in metadata["outputs"]]
    assert (outputs["value"], "probability" in outputs) == (pytest.approx(values), False)
    arguments = "history", log_file, "--concept", expected.concepts[0].name, "--json"
    assert f'"value": {values[0]}' in run_cli(*arguments).stdout
