"""A bake requires explicit preprocessing and rejects an invalid model or dataset."""

import inspect
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms
from typer import Typer
from typer.testing import CliRunner

import conceptserve
import synthetic
import toy
from conceptserve.baking.config.model_loading import load_model
from conceptserve.baking.config.request import resolve_request
from conceptserve.baking.validation.accuracy import check_accuracy
from conceptserve.bundle.recipe import Recipe
from conceptserve.bundle.storage import open_bundle
from conceptserve.cli.analyze import inspect as inspect_command
from conceptserve.cli.bake import bake
from conceptserve.cli.verify import verify
from conceptserve.core.errors import DataError, ModelError
from conceptserve.models.settings import ModelSettings
from helpers import FIXTURES

SQUASH = transforms.Compose(
    [transforms.Resize((48, 48)), transforms.ToTensor(), transforms.Normalize([0.5], [0.25])]
)
NORMALIZATION_FLAGS = ("--mean", "0.5,0.5,0.5", "--std", "0.25,0.25,0.25")


def invoke_command(command, *arguments):
    """Run `command` in this process, to avoid importing torch again."""
    (app := Typer()).command()(command)
    arguments = list(map(str, arguments))
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "300"}, catch_exceptions=False)


@pytest.fixture(scope="module")
def finetuned(tmp_path_factory):
    """Return a small timm model with custom weights, and the CLI flags that load it."""
    torch.manual_seed(0)
    model, directory = (
        timm.create_model("test_convnext", num_classes=3),
        tmp_path_factory.mktemp("w"),
    )
    torch.save(model.state_dict(), directory / "best.pt")
    return model.eval(), ("--model", "test_convnext", "--weights", directory / "best.pt")


@pytest.fixture(scope="module")
def fast_flags(tmp_path_factory):
    patches = synthetic.write_mask_dataset(tmp_path_factory.mktemp("few") / "patches", 10)
    return "--concepts", patches, "--min-samples", 2, "--engine", "torch"


@pytest.mark.parametrize("flags", [(), ("--size", 48)])
def test_bake_rejects_custom_weights_without_preprocessing(finetuned, fast_flags, tmp_path, flags):
    with pytest.raises(ModelError, match=r"(?s)--transform MODULE:NAME.*--mean.*pretrained"):
        invoke_command(bake, *finetuned[1], *fast_flags, *flags, "--out", tmp_path / "bundle")


@pytest.mark.parametrize(
    "flags",
    [("--transform", f"{__name__}:SQUASH"), ("--size", 48, *NORMALIZATION_FLAGS)],
    ids=["read", "hand"],
)
def test_served_logits_match_custom_transform(finetuned, fast_flags, tmp_path, flags):
    output = invoke_command(
        bake, *finetuned[1], *fast_flags, *flags, "--out", tmp_path / "bundle"
    ).output
    assert "squash to 48×48" in output
    image = Image.fromarray(synthetic.make_crop(0, (150, 90)))
    explainer = conceptserve.Explainer.load(tmp_path / "bundle", engine="torch")
    predictions = explainer.explain(image, top_k=3).predictions
    expected_logits = finetuned[0](SQUASH(image)[None])[0].detach()
    np.testing.assert_allclose(
        [p.logit for p in predictions], expected_logits[[p.index for p in predictions]], atol=1e-3
    )

    repeated_request = resolve_request(finetuned[1][3], previous=tmp_path / "bundle")
    assert repeated_request.recipe.model.transform is None  # A bundle stores no import path.
    assert load_model(repeated_request).spec.preprocessing == explainer.spec.preprocessing
    other_request = resolve_request("resnet18", previous=tmp_path / "bundle")
    assert other_request.inherited_preprocessing is None
    with pytest.raises(ModelError, match="Add --transform"):
        invoke_command(verify, tmp_path / "bundle", synthetic.IMAGE_PATHS[0])


def test_rebake_does_not_inherit_color_profiles_of_format_1():
    old = open_bundle(FIXTURES / "format-1/taught")
    stored = old.manifest.model.preprocessing
    assert stored.colour_profiles
    repeated = load_model(resolve_request(toy.Staged(), previous=old.path))
    assert repeated.spec.preprocessing == stored.model_copy(update={"colour_profiles": False})


def test_bake_checks_transform_on_input_images(bake_toy):
    def rotate_input_images(image):
        return toy.transform(image.rotate(180) if image.size == (96, 96) else image)

    with pytest.raises(ModelError, match=r"On .*patches.*, your transform differs"):
        bake_toy(transform=rotate_input_images, preprocessing=None)


def test_bake_dry_run_and_inspect_print_preprocessing_and_accuracy(
    toy_data, fast_flags, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_data / "classes", "classes")
    shutil.copy(min((tmp_path / "classes/warm").iterdir()), "classes/cold/copy.png")
    (tmp_path / "labels.txt").write_text("\n".join(toy.LABELS))
    flags = "--model", "toy:Planted", "--transform", "toy:transform", "--labels", "labels.txt"
    flags = *flags, *fast_flags, "--classes", "classes"
    dry_run_output, bake_output = (
        invoke_command(bake, *flags, *extra_flags).output
        for extra_flags in (["--dry-run"], ["--out", "bundle"])
    )
    for output in (dry_run_output, bake_output, invoke_command(inspect_command, "bundle").output):
        assert "squash to 64×64" in output
        assert "94.1% (16 of 17 photos)" in output
    for output in (dry_run_output, bake_output):
        assert "warm: 8, cold: 9" in output
        assert "more than one class (1): " in output
        assert "too small to test, with fewer than 10 photos (2): warm, cold" in output


def test_bake_rejects_swapped_labels(bake_toy):
    with pytest.raises(ModelError, match=r"(?s)0 of 16.*'cold' as 'warm'.*order.*preprocessing"):
        bake_toy(labels=["cold", "warm", "neither"], allow_low_accuracy=False)
    assert bake_toy(labels=["cold", "warm", "neither"]).manifest.accuracy.correct == 0


@pytest.mark.parametrize(
    ("predictions", "labels", "should_raise"),
    [
        ([0] * 100, [0] * 90 + [1] * 5 + [2] * 5, True),  # Always the majority class.
        # Two classes are swapped.
        ([0] * 80 + [2] * 8 + [1] * 8, [0] * 80 + [1] * 8 + [2] * 8, True),
        ([0] * 20 + [2] * 10, [0] * 10 + [1] * 10 + [2] * 10, False),  # One class fails.
        ([1] * 20, [1] * 20, False),
        ([0] * 4, [1] * 4, False),  # Too few samples.
    ],
)
def test_check_accuracy_rejects_chance_level_predictions(
    toy_bundle, predictions, labels, should_raise
):
    try:
        check_accuracy(predictions, labels, toy_bundle.manifest.model, allow_low=False)
    except ModelError:
        assert should_raise
    else:
        assert not should_raise


@pytest.mark.parametrize(
    ("convert_depth", "max_value"),
    [(lambda grey: grey.astype(np.uint16) * 16, 4095), (lambda grey: grey.astype("f"), 255)],
    ids=["12 bits", "floats"],
)
def test_bake_requires_value_range_for_high_bit_depth(bake_toy, tmp_path, convert_depth, max_value):
    gray_images = [synthetic.make_crop(seed, (96, 96))[..., 0] for seed in range(3)]
    for index, gray in enumerate(gray_images):
        Image.fromarray(convert_depth(gray)).save(tmp_path / f"{index}.tif")
    with pytest.raises(DataError, match=f"--value-range 0,{max_value}"):
        bake_toy(traffic=tmp_path)
    preprocessing = toy.PREPROCESSING | {"value_range": [0, max_value]}
    bundle = bake_toy(traffic=tmp_path, preprocessing=preprocessing)
    explainer = conceptserve.Explainer.load(bundle, model=toy.Planted(), engine="torch")
    high_depth_result, uint8_result = (
        explainer.explain(source) for source in (tmp_path / "0.tif", gray_images[0])
    )
    assert high_depth_result.predictions == uint8_result.predictions


def test_verify_reports_decoding_difference_for_transparent_image(toy_bundle, tmp_path):
    image = synthetic.make_patched_image(0, ["red"])[0]
    Image.fromarray(image).save(tmp_path / "plain.png")
    Image.fromarray(np.dstack([image, 0 * image[..., 0]])).save(tmp_path / "clear.png")
    flags = "--model", "toy:Planted", "--transform", "toy:transform", "--json"
    report = json.loads(invoke_command(verify, toy_bundle.path, tmp_path, *flags).stdout)
    transparent, opaque = report["images"]
    assert not report["passed"]
    assert "white" in transparent["cause"]
    assert opaque["difference"] < 0.001
    assert report["compared_with"]["transform"] == "toy:transform"


def test_bake_declares_and_documents_every_setting():
    parameters = inspect.signature(conceptserve.bake).parameters
    assert parameters.keys() >= {*Recipe.model_fields, *ModelSettings.model_fields}
    assert [name for name in parameters if f"  {name}: " not in conceptserve.bake.__doc__] == []


def test_resolve_request_merges_arguments_into_recipe_file(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('concepts = ["masks"]')
    merged = resolve_request(recipe=recipe, first_id=0, embed_weights=True)
    assert merged.recipe.concepts[0].first_id == 0
    assert merged.recipe.model.embed_weights
