import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.compare.comparison import compare_bundles
from conceptserve.baking.concept_sources.naming import merge_duplicate_names
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.errors import DataError
from conceptserve.images.files import find_files
from conceptserve.methods.concept import Concept
from conceptserve.methods.discovery import dictionary, grouping, segments
from conceptserve.methods.grids import normalize_rows


def test_compute_segments_covers_image_without_duplicates():
    masks = segments.compute_segments(synthetic.make_crop(0, (112, 112)), (15, 50, 80))
    assert masks.any(axis=0).all()
    assert 60 < len(masks) <= 160
    jaccard = [(a & b).sum() / (a | b).sum() for n, a in enumerate(masks) for b in masks[:n]]
    assert max(jaccard) <= 0.5


@pytest.mark.parametrize("method", ["kmeans", "agglomerative"])
def test_group_concepts_selects_group_count_by_silhouette(method):
    vectors = np.repeat(np.eye(3), 5, axis=0) + np.random.default_rng(0).normal(0, 0.05, (15, 3))
    groups, silhouettes = grouping.group_concepts(vectors, method, None, seed=0)
    assert max(silhouettes, key=silhouettes.get) == len(set(groups)) == 3


@pytest.mark.parametrize("method", ["dictionary", "crops"])
def test_discovery_finds_planted_concepts(bake_toy, method):
    bundle = bake_toy(
        concepts=[], discover=True, discovery={"method": method, "concepts": 6, "names": False}
    )
    assert {concept.category for concept in bundle.manifest.concepts} == {"discovered"}
    tcav = bundle.arrays.tcav
    assert (tcav.influence > 0).any(axis=0).all()
    explainer = Explainer.load(bundle, model=toy.Planted(), engine="torch")
    image, mask = synthetic.make_patched_image(500, ["blue"])
    top_concept = (result := explainer.explain(image)).concepts[0]
    assert (top_concept.name[:6], top_concept.suggested_name, top_concept.model_labelled) == (
        "cold #",
        None,
        False,
    )
    assert mask[top_concept.peak[1], top_concept.peak[0]]
    assert re.search(r"because of .*unnamed pattern", result.summary)
    assert "#" not in result.summary

    gallery = Gallery.from_bundle(bundle)
    images = gallery.index.photos
    assert [(image.label, image.predicted) for image in images] == [(0, 0)] * 8 + [(1, 1)] * 8
    assert {images[patch.photo].label for patch in gallery.index.patches[top_concept.id][:8]} == {1}
    means = gallery.read_array("contribution").reshape(2, 8, -1).mean(axis=1, dtype=float)
    np.testing.assert_allclose(gallery.read_array("class_contribution"), means, atol=0.001)
    assert means[1].argmax() == bundle.concept_indices[top_concept.id]
    assert not any("gallery" in str(file) for file in bundle.served_files)


def test_discovery_keeps_concepts_of_every_class_without_reference(bake_toy):
    bundle = bake_toy(concepts=[], reference="", discovery={"concepts": 6, "names": False})
    assert {concept.found_in for concept in bundle.manifest.concepts} == {0, 1}


@given(st.integers(0, 2**32 - 1).map(np.random.default_rng), st.booleans())
def test_fit_atoms_finds_each_planted_direction_once(rng, signed):
    planted = normalize_rows(rng.normal(size=(4, 64)) if signed else rng.random((4, 64)) ** 8)
    cells = planted[rng.integers(0, 4, (15, 20))] * rng.uniform(2, 9, (15, 20, 1))
    cells = (cells + rng.normal(0, 0.05, cells.shape)).astype(np.float32)
    atoms = dictionary.fit_atoms(cells, 0, max_atoms=10, min_images=3, rng=rng)
    vectors = np.array([atom.vector for atom in atoms])
    assert (vectors @ planted.T).max(axis=0).min() > 0.8
    assert (vectors @ vectors.T - np.eye(len(atoms))).max() <= dictionary.DUPLICATE_COSINE + 1e-6
    other_class = [replace(atom, label=1) for atom in atoms]
    assert len(dictionary.merge_duplicate_atoms(atoms + other_class)) == len(atoms)


def test_gallery_segments_patches_heatmap_and_contribution_agree(bake_toy, toy_data):
    bundle = bake_toy(concepts=[], discovery={"names": False})
    gallery, explainer = (
        Gallery.from_bundle(bundle),
        Explainer.load(bundle, model=toy.Planted(), engine="torch"),
    )
    for index, image in enumerate(gallery.index.photos):
        (trace,) = explainer.trace_images([toy_data / "classes" / image.file], heatmaps=True)
        top_concept = trace.result.concepts[0]
        column, row = np.divide(top_concept.peak, 96)
        assert (
            image.segments[gallery.read_segment_map(index)[int(112 * row), int(112 * column)]]
            == top_concept.id
        )
        box = next(
            patch.box for patch in gallery.index.patches[top_concept.id] if patch.photo == index
        )
        assert np.multiply(box, 96) == pytest.approx(top_concept.box, abs=1)
        # The contribution sums the coefficients; the heatmap is their excess over the mean.
        cavs = bundle.arrays.cavs
        offsets = (trace.features - cavs.reference).reshape(-1, len(cavs.reference))
        coefficients = np.array([nnls(cavs.vectors.T, offset)[0] for offset in offsets])[
            :, bundle.concept_indices[top_concept.id]
        ]
        directional_derivative = (
            trace.gradients[0, 0] @ cavs.vectors[bundle.concept_indices[top_concept.id]]
        )
        assert top_concept.contribution == pytest.approx(
            directional_derivative * coefficients.sum(), rel=0.01
        )
        excess = (coefficients - coefficients.mean()).clip(min=0)
        np.testing.assert_allclose(top_concept.heatmap.values, excess / excess.max(), atol=0.02)


def test_bake_assigns_unlabelled_images_to_predicted_classes(bake_toy, toy_data, tmp_path):
    for file in find_files(toy_data / "classes"):
        shutil.copy(file, tmp_path / f"{file.parent.name}{file.name}")
    bundle = bake_toy(concepts=[], classes=tmp_path, reference="", discovery={"names": False})
    assert (bundle.arrays.tcav.photos.tolist(), bundle.manifest.accuracy) == ([8, 8], None)
    assert {concept.found_in for concept in bundle.manifest.concepts} == {0, 1}


@pytest.mark.slow
def test_bake_computes_baseline_for_imbalanced_classes_without_reference(bake_toy, tmp_path):
    for label, color, count in (("warm", "red", 100), ("cold", "blue", 15)):
        synthetic.write_image_directory(
            tmp_path / label,
            count,
            lambda seed, c=color: synthetic.make_patched_image(seed, [c])[0],
        )
    bundle = bake_toy(concepts=[], classes=tmp_path, reference="", discovery={"names": False})
    result = Explainer.load(bundle, model=toy.Planted(), engine="torch").explain(
        synthetic.make_patched_image(5, ["red"])[0]
    )
    assert result.target.baseline < 0.5 * result.target.logit
    shutil.rmtree(tmp_path / "cold")
    with pytest.raises(DataError, match="--reference"):
        bake_toy(concepts=[], classes=tmp_path, reference="", discovery={"names": False})


@pytest.mark.slow
def test_tcav_is_significant_for_two_classes_without_reference(real_data, tmp_path):
    settings = {"discovery": {"names": False, "photos": 15}, "gallery": False}
    tcav = conceptserve.bake(classes=real_data / "textured", **settings, out=tmp_path).arrays.tcav
    assert tcav.q_value[[0, 1], tcav.influence.argmax(axis=1)].max() < 0.01


@pytest.mark.slow
def test_compare_bundles_reports_gained_and_lost_concepts(bake_toy):
    ablated = toy.Planted().requires_grad_(False)
    ablated.features[3].weight[1] = 0  # Ablate the green channel.
    old, new = (
        bake_toy(m, concepts=[], discovery={"names": False}) for m in (toy.Planted(), ablated)
    )
    green = Explainer.load(old, model=toy.Planted(), engine="torch").explain(
        synthetic.make_patched_image(5, ["green"])[0]
    )
    load = partial(Explainer.load, model=toy.Planted(), engine="torch")
    comparison = compare_bundles({"old": old, "new": new}, {}, {}, load).data
    changes = comparison["concepts"]
    assert changes["lost"] == [green.concepts[0].name]
    assert comparison["average_precision"] == {}, "concepts that share only a number were compared"
    assert (
        compare_bundles({"new": new, "old": old}, {}, {}, load).data["concepts"]["gained"]
        == changes["lost"]
    )


@pytest.mark.figures
def test_starter_dictionary_bakes_without_concept_data(toy_data, tmp_path):
    reference = synthetic.write_image_directory(tmp_path / "photos", 60)
    bundle = conceptserve.bake(concepts="starter", reference=reference, out=tmp_path / "bundle")
    assert {concept.category for concept in bundle.manifest.concepts} == {"colour", "texture"}
    explainer = Explainer.load(bundle)
    for file, name in (("chessboard_RGB.png", "chequered"), ("brick.png", "bricked")):
        concepts = explainer.explain(synthetic.SAMPLES / file, concepts="all").concepts
        textures = sorted(
            (c for c in concepts if c.category == "texture"), key=lambda c: -c.confidence
        )
        assert name in [concept.name for concept in textures[:2]]


def test_merge_duplicate_names_keeps_previous_id():
    new, old = (
        Concept(id=digit * 12, name="waves", category="found", found_in=0, model_labelled=True)
        for digit in "12"
    )
    assert [c.merged_into for c in merge_duplicate_names([new, old], [old])] == [old.id, None]
    assert [c.merged_into for c in merge_duplicate_names([new, old], [])] == [None, new.id]
