"""Example patches and similar training images, from the library."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.bundle.gallery import Gallery
from conceptserve.core.errors import OptionError
from conceptserve.explain.reasons import list_result_reasons

BLUE_IMAGE = synthetic.make_patched_image(300, ["blue"])[0]


@pytest.fixture(scope="module")
def toy_explainer(discovered_bundle):
    return Explainer.load(discovered_bundle, model=toy.Planted(), engine="torch")


def count_blue_pixels(image):
    return (np.asarray(image).astype(int) @ [-1, -1, 1] > 150).sum()


def test_examples_show_listed_concepts_and_leave_result_unchanged(toy_explainer):
    plain, result = (toy_explainer.explain(BLUE_IMAGE, examples=count) for count in (0, 2))
    assert result.model_copy(update={"examples": None}) == plain
    assert [entry.id for entry in result.examples.concepts] == [c.id for c in result.concepts]
    patches = result.examples.concepts[0].patches
    assert len(patches) == len(result.examples.similar) == 2
    for example in (*patches, *result.examples.similar):
        assert (example.label, example.file[:5]) == ("cold", "cold/")
        assert count_blue_pixels(Image.open(io.BytesIO(example.to_bytes()))) > 20
    assert toy_explainer.explain(BLUE_IMAGE, examples=2, explain=False).examples is None
    empty = toy_explainer.explain(BLUE_IMAGE, examples=2, concepts=0).examples
    assert (empty.concepts, empty.similar) == ([], [])


def test_similar_images_match_naive_ranking(toy_explainer, discovered_bundle):
    result = toy_explainer.explain(synthetic.make_patched_image(7, ["red", "blue"])[0], examples=5)
    gallery, expected = Gallery.from_bundle(discovered_bundle), []
    for index, entry in enumerate(gallery.index.photos):
        score = 0
        for concept in result.concepts:
            stored = gallery.read_confidence(index)[discovered_bundle.concept_indices[concept.id]]
            low, high = sorted([stored, max(concept.confidence, 1 / 255)])
            score += abs(concept.contribution) * low / high
        expected.append((score / sum(abs(c.contribution) for c in result.concepts), entry.file))
    expected = sorted(expected, key=lambda row: -row[0])[:5]
    assert [(image.similarity, image.file) for image in result.examples.similar] == [
        (pytest.approx(score, abs=1e-4), file) for score, file in expected
    ]


def test_plot_draws_similar_images_only_on_request(toy_explainer):
    assert toy_explainer.explain(BLUE_IMAGE).plot().size == (960, 540)
    overlay = toy_explainer.explain(BLUE_IMAGE, examples=8).plot()
    assert overlay.size == (960, 720)
    assert count_blue_pixels(overlay.crop((0, 540, 960, 720))) > 500
    assert toy_explainer.explain(BLUE_IMAGE, examples=8).plot(size=256).size == (256, 192)


def test_examples_are_rejected_without_gallery_or_above_limit(explainer, toy_explainer):
    with pytest.raises(OptionError, match="needs a bundle with a gallery"):
        explainer.explain([BLUE_IMAGE], examples=1)
    with pytest.raises(OptionError, match="examples"):
        toy_explainer.explain(BLUE_IMAGE, examples=9)


def test_summary_with_positions_is_independent_of_list_length(toy_explainer, discovered_bundle):
    results = [toy_explainer.explain(BLUE_IMAGE, concepts=count) for count in (64, 0, 1, "all")]
    assert len({result.summary for result in results}) == 1
    reasons = list_result_reasons(results[0], discovered_bundle)
    assert any(reason.position for reason in reasons)
    assert all(reason.position in results[0].summary for reason in reasons)
    assert "#" not in results[0].summary


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rejected_classes": (0,), "restated_classes": (0,)}, "because of blue."),
        ({"rejected_classes": (1,), "description": "a vivid area"}, "because of a vivid area "),
        ({"restated_classes": (1,)}, "because of the blue itself"),
    ],
)
def test_summary_follows_class_specific_fields(toy_explainer, toy_bundle, changes, expected):
    concepts = tuple(concept.replace(**changes) for concept in toy_bundle.manifest.concepts)
    manifest = toy_bundle.manifest.model_copy(update={"concepts": concepts})
    bundle = replace(toy_bundle, manifest=manifest, table=toy_bundle.table.with_concepts(concepts))
    assert expected in Explainer(bundle, toy_explainer.inference).explain(BLUE_IMAGE).summary
