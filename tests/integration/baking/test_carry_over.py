"""Taught concepts and edits persist across publish and rebake; local data is not uploaded."""

import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.drift import compare_traffic, measure_traffic
from conceptserve.baking.revisions.publish import publish_bundle
from conceptserve.bundle.edits import ConceptEdit
from conceptserve.bundle.storage import rewrite_bundle
from conceptserve.images.files import find_files
from conceptserve.models.loaders.weights import serialize_weights
from conceptserve.serving.observability.metrics import REGISTRY, DriftMeter
from helpers import RecordingProgress

TOY_OPTIONS = {"model": toy.Planted(), "engine": "torch"}
BLUE_IMAGES = [synthetic.make_patched_image(seed, ["blue"] * 4)[0] for seed in range(12)]
UNNAMED_DISCOVERY = {"discover": True, "discovery": {"names": False}}


def get_concept_ids(bundle):
    return {concept.name: concept.id for concept in bundle.manifest.concepts}


def publish_edits(bundle, out, **changes):
    """Publish `changes` to `out`. Their keys and `merged_into` values are concept names."""
    concept_ids, edits = get_concept_ids(bundle), {}
    for name, change in changes.items():
        owner_id = concept_ids.get(change.get("merged_into"), "")
        edits[concept_ids[name]] = ConceptEdit(was=name, **change | {"merged_into": owner_id})
    return publish_bundle(bundle, edits, out)


def explain_patches(bundle, colors, **options):
    return Explainer.load(bundle, **TOY_OPTIONS).explain(
        synthetic.make_patched_image(500, colors)[0], **options
    )


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    """Return weights with permuted channels, which invalidate the original model's CAVs."""
    model, order = toy.Planted().requires_grad_(False), torch.arange(8).roll(3)
    model.features[3].weight[:] = model.features[3].weight[order]
    model.head.weight[:] = 1.5 * model.head.weight[:, order]
    (file := tmp_path_factory.mktemp("weights") / "new.safetensors").write_bytes(
        serialize_weights(model)
    )
    return file


def test_merged_concept_is_reported_for_either_member(toy_bundle, tmp_path):
    new = publish_edits(
        toy_bundle, tmp_path / "new", green={"merged_into": "red"}, red={"name": "warmth"}
    )
    assert list(get_concept_ids(new)) == ["blue", "warmth"]
    for colors in (["red"], ["green"], ["red", "green"]):
        before, after = (
            explain_patches(toy_bundle, colors),
            explain_patches(new, colors, heatmaps=True),
        )
        (merged,) = after.concepts
        assert "mainly because of warmth" in after.summary
        assert merged.contribution == pytest.approx(
            sum(c.contribution for c in before.concepts), abs=1e-4
        )
        assert merged.confidence == max(concept.confidence for concept in before.concepts)
        assert merged.peak in [concept.peak for concept in before.concepts]
        assert (max(merged.heatmap.values), after.seen) == (1, [merged.id])
        assert after.tcav[0].image_influence == before.tcav[0].image_influence


def test_rebake_replays_edits_on_new_weights(bake_toy, other_weights, tmp_path):
    baked = bake_toy(concepts=[], **UNNAMED_DISCOVERY)
    red, green, blue = (
        explain_patches(baked, [color]).concepts[0].name for color in synthetic.PATCH_COLORS
    )
    taught = conceptserve.teach(
        baked.path, "sky", BLUE_IMAGES, out=tmp_path / "taught", **TOY_OPTIONS
    ).bundle
    changes = {red: {"name": "ember"}, green: {"merged_into": red}, blue: {"hidden": True}}
    published = publish_edits(taught, tmp_path / "published", **changes)
    shutil.rmtree(taught.path)

    latest = published
    for out in ("second", "third"):
        settings = {
            "weights": other_weights,
            "progress": (progress := RecordingProgress()),
            **TOY_OPTIONS,
        }
        latest = conceptserve.bake(previous=latest.path, out=tmp_path / out, **settings)
        assert not [note for note in progress.all if "(renamed" in note or "(hidden" in note]
        assert latest.manifest.model.weights_digest != baked.manifest.model.weights_digest
        top_concepts = [
            explain_patches(latest, [color]).concepts[0] for color in synthetic.PATCH_COLORS
        ]
        assert [concept.name for concept in top_concepts] == ["ember", "ember", "sky"]
        assert top_concepts[0].id == get_concept_ids(baked)[red]
        assert [concept.id for concept in latest.manifest.set_aside if concept.hidden] == [
            get_concept_ids(baked)[blue]
        ]


def test_publish_keeps_duplicate_names_merged_by_bake(discovered_bundle, tmp_path):
    first_name, second_name, *_ = (c.name for c in discovered_bundle.manifest.concepts if c.unnamed)
    changes = {first_name: {"name": "a spot"}, second_name: {"name": "spot"}}
    named = publish_edits(discovered_bundle, tmp_path / "named", **changes)
    rebaked = conceptserve.bake(previous=named.path, out=tmp_path / "again", **TOY_OPTIONS)
    assert len({"a spot", "spot"} & get_concept_ids(rebaked).keys()) == 1
    assert get_concept_ids(publish_bundle(rebaked, {}, tmp_path / "published")) == get_concept_ids(
        rebaked
    )


@pytest.mark.slow
def test_rebake_lists_dropped_edits_before_first_stage(bake_toy, tmp_path):
    baked = bake_toy(gallery=False, **UNNAMED_DISCOVERY)
    files = [
        synthetic.save_image(image, tmp_path / "blue" / f"{n}.png")
        for n, image in enumerate(BLUE_IMAGES)
    ]
    first = conceptserve.teach(
        baked.path, "sky", BLUE_IMAGES, out=tmp_path / "one", **TOY_OPTIONS
    ).bundle
    second = conceptserve.teach(
        first.path, "sea", files, out=tmp_path / "two", **TOY_OPTIONS
    ).bundle
    assert not find_files(second.path)
    changes = {"cold #1": {"name": "ice"}, "red": {"hidden": True}}
    published = publish_edits(second, tmp_path / "three", **changes)
    progress = RecordingProgress()
    new = conceptserve.bake(
        previous=published.path,
        discover=False,
        progress=progress,
        out=tmp_path / "new",
        **TOY_OPTIONS,
    )
    assert list(get_concept_ids(new)) == ["blue", "green", "sea"]
    dropped_notes = [
        note for note in progress.notes_before_first_stage if note.startswith("Not carried over")
    ]
    assert len(dropped_notes) == len(new.origin.not_carried_over) == 2
    assert "'sky'" in dropped_notes[0]
    assert "'cold #1' (renamed to 'ice')" in dropped_notes[1]


def test_unchanged_traffic_does_not_drift_after_edit(bake_toy, toy_data, tmp_path):
    traffic = find_files(toy_data / "classes")
    old = bake_toy(traffic=toy_data / "classes")
    hidden = publish_edits(old, tmp_path / "hidden", blue={"hidden": True})
    sample = measure_traffic(Explainer.load(hidden, **TOY_OPTIONS), traffic, lambda steps: None)
    assert sample.traffic.unexplained > old.manifest.traffic.unexplained + 0.3
    assert not compare_traffic(hidden, sample).data["drifted"]
    meter = DriftMeter("edited", old.manifest, None)
    series = "conceptserve_unexplained_reference_ratio", {"model": "edited"}
    assert REGISTRY.get_sample_value(*series) == old.manifest.traffic.unexplained
    DriftMeter("edited", hidden.manifest, meter)
    assert REGISTRY.get_sample_value(*series) is None

    renamed = publish_edits(old, tmp_path / "renamed", blue={"name": "sky"})
    assert renamed.manifest.traffic == old.manifest.traffic
    merged = publish_edits(old, tmp_path / "merged", blue={"merged_into": "red"})
    assert list(merged.manifest.traffic.seen) == [get_concept_ids(old)["green"]]
    taught = conceptserve.teach(
        old.path, "sky", BLUE_IMAGES, out=tmp_path / "taught", **TOY_OPTIONS
    )
    assert taught.bundle.manifest.traffic.unexplained is None


def test_upload_omits_images_and_local_paths_by_default(bake_toy, toy_bundle, toy_data, tmp_path):
    def list_uploaded_entries(name):
        files = fsspec.filesystem("memory").find(f"/leaks/{name}")
        texts = [fsspec.open(f"memory://{f}").open().read() for f in files if f.endswith(".json")]
        assert str(toy_data.parent).encode() not in b"".join(texts)
        return {Path(file).relative_to(f"/leaks/{name}").parts[0] for file in files}

    served = {file.name for file in toy_bundle.served_files}
    taught = conceptserve.teach(
        toy_bundle.path, "sky", BLUE_IMAGES, out=tmp_path / "new", **TOY_OPTIONS
    ).bundle
    bake_toy(out="memory://leaks/baked")
    conceptserve.teach(
        toy_bundle.path, "sky", BLUE_IMAGES, out="memory://leaks/taught", **TOY_OPTIONS
    )
    publish_edits(taught, "memory://leaks/published", red={"name": "ember"})
    rewrite_bundle(taught, "memory://leaks/copied", taught.manifest)
    assert [list_uploaded_entries(name) for name in ("baked", "taught", "published", "copied")] == [
        served
    ] * 4
    bake_toy(out="memory://leaks/asked", gallery=True)
    assert list_uploaded_entries("asked") == {*served, "gallery"}


def test_rebake_reuses_local_paths_absent_from_manifest(toy_bundle, toy_data, tmp_path):
    assert str(toy_data) not in json.dumps(toy_bundle.manifest.stored_recipe)
    assert toy_bundle.recipe.classes == (str(toy_data / "classes"),)
    rebaked = conceptserve.bake(previous=toy_bundle.path, out=tmp_path / "again", **TOY_OPTIONS)
    np.testing.assert_array_equal(rebaked.arrays.cavs.vectors, toy_bundle.arrays.cavs.vectors)
