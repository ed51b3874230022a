"""Files from earlier releases load completely, and the current format's keys are pinned."""

import json
import shutil

import pytest
import safetensors.numpy
from typer.testing import CliRunner

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.bundle.gallery import Gallery, GalleryImage, GalleryIndex, Patch
from conceptserve.bundle.manifest import (
    FORMAT,
    Accuracy,
    DroppedConcept,
    LabellerInfo,
    compute_manifest_digest,
)
from conceptserve.bundle.storage import open_bundle
from conceptserve.bundle.taught_examples import read_examples
from conceptserve.cli import app
from conceptserve.core.errors import BundleError, RecipeError
from conceptserve.engines.agreement import Agreement
from conceptserve.explorer.notes import NoteStore
from conceptserve.explorer.queries.concepts import ConceptQueries
from conceptserve.models.spec import Branch
from helpers import FIXTURES, RecordingProgress, assert_same, parse_json_lines

FORMAT_1 = FIXTURES / "format-1"
FORMAT_2 = FIXTURES / "format-2"
TOY_OPTIONS = {"model": toy.Staged(), "engine": "torch"}
LATER_KEYS = (
    "model_labelled", "engine", "task", "predicted_labels", "value", "repaired", "description",
    "examples",
)  # fmt: skip


def remove_keys(data, *keys):
    if isinstance(data, dict):
        return {key: remove_keys(value, *keys) for key, value in data.items() if key not in keys}
    return [remove_keys(item, *keys) for item in data] if isinstance(data, list) else data


@pytest.fixture
def format_1_copy(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "released")


@pytest.mark.parametrize("name", ["taught", "published"])
def test_format_1_bundle_reproduces_released_results(name):
    explainer = Explainer.load(FORMAT_1 / name, **TOY_OPTIONS)
    lines = (FORMAT_1 / f"{name}.answers.jsonl").read_text().splitlines()
    for index, options in enumerate([{}, {"versus": "cold"}, {"concepts": "all"}]):
        actual = explainer.explain(FORMAT_1 / f"photo-{index}.png", **options).model_dump()
        expected = json.loads(lines[index])
        assert_summary_states_largest_concept(actual)
        assert actual.pop("novelty") is None
        assert (actual["task"], actual["predicted_labels"]) == ("single_label", [])
        assert_same(remove_keys(actual, "summary", *LATER_KEYS), remove_keys(expected, "summary"))


def test_format_1_gallery_notes_and_teaching_data_load_completely(format_1_copy, tmp_path):
    bundle = open_bundle(format_1_copy / "taught")
    stored = json.loads((bundle.path / "gallery/index.json").read_text())
    index = Gallery.from_bundle(bundle).index
    assert index.model_dump(mode="json", exclude_defaults=True) == stored
    notes = NoteStore(bundle, ConceptQueries(bundle).groups).read()
    (stored_notes,) = json.loads((format_1_copy / "taught.notes.json").read_text())[
        "pages"
    ].values()
    assert notes == remove_keys({kind: stored_notes[kind] for kind in notes}, "direction")
    assert "crimson" in [note["name"] for note in notes["concepts"].values()]
    green = [synthetic.make_patched_image(seed, ["green"] * 4)[0] for seed in range(12)]
    taught = conceptserve.teach(bundle.path, "lawn", green, out=tmp_path / "new", **TOY_OPTIONS)
    assert (taught.bundle.manifest.format, taught.concept.auc) == (FORMAT, 1)


def test_format_1_recipe_rebakes_with_published_edits(toy_data, tmp_path):
    recipe = open_bundle(FORMAT_1 / "published").recipe
    assert recipe.discovery.method == "dictionary"
    data = {"concepts": toy_data / "patches", "reference": toy_data / "reference"}
    new = conceptserve.bake(
        toy.Staged(),
        previous=FORMAT_1 / "published",
        classes=toy_data / "classes",
        **data,
        discovery={"names": False},
        engine="torch",
        progress=(progress := RecordingProgress()),
        out=tmp_path / "new",
    )
    assert "crimson" in [concept.name for concept in new.manifest.concepts]
    # That concept was the gray background, which the current discovery method discards.
    assert any(
        "(renamed to 'warm patch'): the new model has no match" in e
        for e in new.origin.not_carried_over
    )
    early_notes = " ".join(progress.notes_before_first_stage)
    assert all(
        name in early_notes for name in ("'sky'", "'warm #4' (hidden)", "'cold #1' (merged)")
    )


@pytest.mark.parametrize("name", ["taught", "published"])
def test_format_2_bundle_reproduces_released_results(name):
    explainer = Explainer.load(FORMAT_2 / name, engine="torch")
    expected = parse_json_lines((FORMAT_2 / f"{name}.answers.jsonl").read_text())
    for index, options in enumerate([{}, {"versus": "cold"}, {"concepts": "all"}]):
        actual = explainer.explain(FORMAT_1 / f"photo-{index}.png", **options).model_dump()
        assert_summary_states_largest_concept(actual)
        del expected[index]["summary"]
        assert_same(select_keys(actual, expected[index]), expected[index])


def assert_summary_states_largest_concept(result):
    """Check a summary, whose wording has changed since the fixtures were written."""
    largest = max(result["concepts"], key=lambda concept: concept["contribution"])
    reasons = (
        result["summary"].partition("because of ")[2].removeprefix("something that looks like ")
    )
    assert reasons.startswith(largest["description"] or largest["name"])
    assert "#" not in reasons


def select_keys(actual, expected):
    """Return `actual` without the keys that were added after `expected` was written."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(actual, list) and isinstance(expected, list):
        return [select_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def test_format_2_gallery_notes_examples_and_recipe_load_completely():
    bundle = open_bundle(FORMAT_2 / "taught")
    stored_index = json.loads((bundle.path / "gallery/index.json").read_text())
    index = Gallery.from_bundle(bundle).index.model_dump(mode="json")
    assert select_keys(index, stored_index) == stored_index
    notes = NoteStore(bundle, ConceptQueries(bundle).groups).read()
    (stored_notes,) = json.loads((FORMAT_2 / "taught.notes.json").read_text())["pages"].values()
    assert notes == remove_keys(
        {kind: stored_notes[kind] for kind in ("concepts", "groups")}, "direction"
    )
    (taught,) = bundle.recipe.edits.taught
    assert len(read_examples(bundle.path, taught.key)) == 10
    stored_recipe = json.loads((bundle.path / "manifest.json").read_text())["recipe"]
    assert select_keys(bundle.recipe.to_dict(), stored_recipe) == stored_recipe
    assert bundle.recipe.drift_reference == ()


def test_format_2_result_log_is_searchable():
    arguments = ["history", str(FORMAT_2 / "result-log.jsonl"), "--concept", "sky", "--json"]
    (row,) = parse_json_lines(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert (row["label"], row["contribution"]) == ("cold", 3.91766)


@pytest.fixture
def format_2_root(toy_data, tmp_path):
    """Return a directory in which the relative paths of the format 2 recipe resolve."""
    (tmp_path / "data").symlink_to(toy_data)
    return tmp_path


def test_format_2_recipe_rebakes_with_edits_and_uploads_no_gallery(format_2_root):
    bundle = conceptserve.bake(
        previous=FORMAT_2 / "published", data=format_2_root, engine="torch", out="memory://two/new"
    )
    assert {"crimson", "green", "sky"} <= {concept.name for concept in bundle.manifest.concepts}
    assert bundle.manifest.model.labels == tuple(toy.LABELS)
    assert Gallery.from_bundle(bundle) is None
    assert "data/" not in (bundle.path / "manifest.json").read_text()


def test_format_2_drift_reference_is_not_reverted(format_2_root):
    assert open_bundle(FORMAT_2 / "watched").manifest.traffic.photos == 100
    with pytest.raises(RecipeError, match="does not record the paths for --drift-reference"):
        conceptserve.bake(
            previous=FORMAT_2 / "watched", data=format_2_root, out=format_2_root / "new"
        )


def collect_keys(data, prefix=""):
    """Return the dotted keys of `data`, excluding mappings whose keys are values."""
    if isinstance(data, list):
        return set().union(*(collect_keys(item, prefix) for item in data))
    if not isinstance(data, dict) or prefix.endswith(("recipe.", "seen.", "synonyms.", "files.")):
        return set()
    return {prefix + key for key in data}.union(
        *(collect_keys(v, f"{prefix}{k}.") for k, v in data.items())
    )


def test_current_format_keys_are_pinned(toy_bundle):
    """Changing the keys requires a new format number, a migration and a new key fixture."""
    manifest = json.loads((toy_bundle.path / "manifest.json").read_text())
    arrays = safetensors.numpy.load_file(toy_bundle.path / "arrays.safetensors")
    pinned = (FIXTURES / f"format-{manifest['format']}-keys.txt").read_text().split()
    assert sorted({*collect_keys(manifest), *(f"array:{name}" for name in arrays)}) == pinned


@pytest.mark.parametrize(
    ("record_type", "expected"),
    [
        (Accuracy, "photos correct balanced"),
        (DroppedConcept, "name category reason"),
        (LabellerInfo, "name digest"),
        (Branch, "name layout grid channels call_index transposed flipped_axes"),
        (
            Agreement,
            "engine precision decoding photos enlarged same_top_1 shared_filters logit_error "
            "margin_error",
        ),
        (GalleryIndex, "photos patches groups silhouettes"),
        (Patch, "photo box"),
        (
            GalleryImage,
            "file label labels value predicted predicted_labels probability predicted_probability "
            "logits segments places",
        ),
    ],
)
def test_optional_record_keys_are_pinned(record_type, expected):
    assert set(record_type.model_json_schema()["properties"]) == set(expected.split())


def test_bundle_with_newer_recipe_is_served_but_not_rebaked(toy_bundle, tmp_path):
    file = shutil.copytree(toy_bundle.path, tmp_path / "later") / "manifest.json"
    stored = json.loads(file.read_text())
    stored["recipe"]["a_later_setting"] = 1
    file.write_text(json.dumps(stored | {"digest": compute_manifest_digest(stored)}))
    explainer = Explainer.load(file.parent, model=toy.Planted(), engine="torch")
    assert explainer.explain(synthetic.make_patched_image(1, ["red"])[0]).concepts[0].name == "red"
    with pytest.raises(BundleError, match=r"a_later_setting.*upgrade"):
        conceptserve.bake(toy.Planted(), previous=file.parent, out=tmp_path / "new")
