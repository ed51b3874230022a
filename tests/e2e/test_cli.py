import json
import shutil

import pytest
import torch
from PIL import Image

import synthetic
import toy
from conceptserve.bundle.storage import open_bundle
from conceptserve.cli.explain import print_result
from helpers import assert_same, parse_json_lines, run_cli

CAT = synthetic.IMAGE_PATHS[0]


def test_explain_json_keeps_input_order_and_isolates_bad_images(explainer, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"")
    shutil.copy(CAT, tmp_path / "b.PNG")
    process = run_cli(
        "explain", synthetic.IMAGE_PATHS[1], tmp_path, "missing.png", "--json", status=1
    )
    coffee, empty, cat, missing = parse_json_lines(process.stdout)
    assert coffee["file"] == str(synthetic.IMAGE_PATHS[1])
    assert "empty" in empty["error"]["detail"]
    assert missing["error"]["code"] == "invalid_image"
    assert_same(cat, explainer.explain(CAT).model_dump() | {"file": str(tmp_path / "b.PNG")})


def test_explain_escapes_filenames_in_tables_and_writes_overlays(explainer, tmp_path):
    image = shutil.copy(CAT, tmp_path / "[bold]\x1b[2J$x$.png")
    output = run_cli("explain", image, "--overlay", tmp_path, env={"COLUMNS": "200"}).stdout
    assert r"[bold]\x1b[2J" in output
    assert explainer.explain(CAT).summary in output
    assert image.read_bytes() == CAT.read_bytes()
    assert Image.open(image.with_stem(f"{image.stem}-2")).size == (1600, 900)


def test_print_result_fits_each_concept_on_one_80_column_line(explainer, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = explainer.explain(CAT)
    print_result(CAT, result, full=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "* marks a model-labelled concept, whose name may be wrong." in lines
    for concept in result.concepts:
        prefix = f"{concept.name}{'*' * concept.model_labelled} {concept.category} "
        box = " ".join(map(str, concept.box))
        assert any(line.startswith(prefix) and line.endswith(box) for line in lines)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["explain"], 2, "Missing argument"),
        (["explain", CAT, "--concepts", "some"], 2, "or 'all'"),
        (["explain", CAT, "--target", "zebr"], 2, "Did you mean 'zebra'"),
        (["explain", CAT, "--bundle", "nowhere"], 1, "not a bundle"),
        (["bake", "--model", "resnet81", "--concepts", ".", "--out", "unused"], 1, "Did you mean"),
    ],
)
def test_cli_errors_set_exit_code_and_name_cause(explainer, arguments, status, cause):
    process = run_cli(*arguments, status=status)
    assert cause in process.stderr
    assert not process.stdout


@pytest.mark.slow
def test_explain_suggests_model_flag_when_hub_is_offline(tmp_path):
    offline_env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    process = run_cli(
        "explain", CAT, status=1, env=offline_env | {"CONCEPTSERVE_CACHE_DIR": str(tmp_path)}
    )
    assert "pass the file as --model" in process.stderr


@pytest.mark.slow
def test_inspect_reports_expected_textures_and_filters(tmp_path):
    data = json.loads(
        run_cli("inspect", "--json", "--full", "--html", tmp_path / "report.html").stdout
    )
    for label, expected in (("zebra", {"striped", "banded"}), ("honeycomb", {"honeycombed"})):
        top_texture = next(
            concept for concept in data["tcav"][label] if concept["category"] == "texture"
        )
        assert top_texture["name"] in expected
        assert top_texture["q_value"] <= 0.05
    assert len(data["filters"]) == 512
    assert len(data["concepts"][0]["filters"]) == 30
    top_concepts = {filter_entry["concepts"][0]["name"] for filter_entry in data["filters"]}
    assert data["dissection"]["dis_cae"]["unique_detectors"] == len(top_concepts)
    assert (tmp_path / "report.html").read_text().count("data:image/svg") == 2


@pytest.mark.slow
def test_bake_from_recipe_then_rebake_and_compare(toy_data, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(toy.LABELS))
    model = toy.Planted()
    torch.save(model.state_dict(), tmp_path / "first.pt")
    (tmp_path / "recipe.toml").write_text(f"""
        concepts = "{toy_data}/patches"
        classes = "{toy_data}/classes"
        names.rename.red = "<b>red</b>"
        [model]
        architecture = "toy:Planted"
        weights = "first.pt"
        labels = "labels.txt"
        preprocessing = {{ size = 64, mode = "squash", mean = [0, 0, 0], std = [1, 1, 1] }}
    """)
    old, new, model_flags = tmp_path / "old", tmp_path / "new", ("--model", "toy:Planted")
    assert "Running the model" in run_cli("bake", tmp_path / "recipe.toml", "--out", old).stderr
    model.head.weight.data *= -1
    torch.save(model.state_dict(), tmp_path / "second.pt")
    # The recipe names a factory, but code named by a bundle never runs; the stored graph is used.
    rebake_args = ("bake", "--from", old, "--weights", tmp_path / "second.pt", "--out", new)
    run_cli(*rebake_args, "--allow-low-accuracy", cwd=tmp_path)
    before, after = (open_bundle(path).arrays.tcav.influence for path in (old, new))
    assert after == pytest.approx(-before, abs=1e-4)

    unseen, report_path = (
        synthetic.write_mask_dataset(tmp_path / "unseen", 16, 700),
        tmp_path / "compared.html",
    )
    data = json.loads(
        run_cli(
            "compare", old, new, "--dataset", unseen, "--json", "--html", report_path, *model_flags
        ).stdout
    )
    for bundle in data["bundles"]:
        assert bundle["evaluation"]["concepts"]["report_recall"] == 1
        assert bundle["evaluation"]["concepts"]["pointing"] == 1
    assert "&lt;b&gt;red" in report_path.read_text()
    assert "<b>red" not in report_path.read_text()


@pytest.mark.slow
def test_verify_passes_only_with_matching_transform(explainer, toy_bundle, toy_data):
    assert json.loads(run_cli("verify", "default", *synthetic.IMAGE_PATHS, "--json").stdout)[
        "passed"
    ]
    verify_args = (
        "verify",
        toy_bundle.path,
        toy_data / "classes",
        "--model",
        "toy:Planted",
        "--transform",
    )
    run_cli(*verify_args, "toy:transform")
    assert (
        "Beyond the tolerance" in run_cli(*verify_args, "toy:mirrored_transform", status=1).stdout
    )


@pytest.mark.slow
def test_precision_records_agreement_in_new_bundle(toy_bundle, toy_data, tmp_path):
    command = ("precision", toy_bundle.path, toy_data / "classes", "--engine", "torch")
    run_cli(*command, "--model", "toy:Planted", "--out", tmp_path / "new", status=1)
    agreement = open_bundle(tmp_path / "new").manifest.agreements[-1]
    assert (agreement.decoding, agreement.enlarged, agreement.photos, agreement.is_acceptable) == (
        "fast",
        True,
        16,
        False,
    )
