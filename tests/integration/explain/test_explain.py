import io
import re
from itertools import compress

import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy.optimize import nnls

import synthetic
from conceptserve import Explainer, ImageError
from conceptserve.core.errors import OptionError
from conceptserve.explain.reporter import Reporter
from conceptserve.explain.scorer import CONFIDENCE_PENALTY_EXPONENT, WHOLE_PENALTY, ConceptScorer
from helpers import assert_same

CAT_PATH = synthetic.IMAGE_PATHS[0]


def test_explain_attributes_cat_prediction_to_cat_concept(explainer):
    result = explainer.explain(CAT_PATH)
    assert result.predictions[0].index in range(281, 286)
    assert result.concepts[0].name in ("cat", "cat's face", "tabby cat")
    assert re.search("because of a (tabby )?cat", result.summary)
    assert result.tcav[0].influence is None  # The bundle has no images of this class.


def test_explain_accepts_every_input_type_singly_and_batched(explainer):
    image = Image.open(CAT_PATH)
    expected = explainer.explain(CAT_PATH).model_dump()
    for result in explainer.explain(
        [str(CAT_PATH), CAT_PATH.read_bytes(), image, np.asarray(image), CAT_PATH]
    ):
        assert_same(result.model_dump(), expected)
    assert len(explainer.explain(np.stack([image, image]))) == 2
    assert explainer.explain([]) == []


def test_explain_matches_between_torch_and_openvino(explainer):
    torch_explainer = Explainer.load(engine="torch", precision="float32")
    for pair in zip(
        torch_explainer.explain(synthetic.IMAGE_PATHS),
        explainer.explain(synthetic.IMAGE_PATHS),
        strict=True,
    ):
        assert [result.model.engine for result in pair] == ["torch", "openvino"]
        assert_same(*(result.model_dump(exclude={"model": {"engine"}}) for result in pair))


def test_explain_isolates_invalid_image_in_batch(explainer):
    first, error, last = explainer.explain([CAT_PATH, b"junk", synthetic.IMAGE_PATHS[1]])
    assert isinstance(error, ImageError)
    assert (first.image.width, last.image.width) == (451, 600)
    with pytest.raises(ImageError):
        explainer.explain(b"junk")


@pytest.mark.parametrize("options", [{}, {"concepts": 1}, {"concepts": "all"}, {"versus": "zebra"}])
def test_concepts_are_sorted_and_within_view(explainer, options):
    for result in explainer.explain(synthetic.IMAGE_PATHS, **options):
        contributions = [concept.contribution for concept in result.concepts]
        assert contributions == sorted(contributions, key=abs, reverse=True)
        influences = [entry.image_influence for entry in result.tcav]
        assert influences == sorted(influences, reverse=True)
        left, top, right, bottom = result.image.view
        for concept in result.concepts:
            assert left <= concept.box[0] <= concept.peak[0] < concept.box[2] <= right
            assert top <= concept.box[1] <= concept.peak[1] < concept.box[3] <= bottom


@pytest.mark.parametrize("versus", [None, "zebra"])
def test_contributions_and_residual_match_naive_formula(explainer, versus):
    """`unexplained` is computed by subtraction, so a test of the sum could not fail."""
    table, cavs = explainer.bundle.table, explainer.bundle.table.arrays.cavs
    word_ids = {concept.id for concept in table.concepts if concept.model_labelled}
    for trace in explainer.trace_images(synthetic.IMAGE_PATHS, concepts=64, versus=versus):
        detections = explainer.scorer.detect(trace.features[None], trace.early_features[None])
        detected = detections.is_detected[0]
        is_word = np.array([concept.id in word_ids for concept in table.concepts])
        confidence = detections.confidence[0][detected]
        penalties = np.where(is_word[detected], confidence**CONFIDENCE_PENALTY_EXPONENT, 1)
        listed = list(compress(table.concepts, detected))
        for row, whole in enumerate(listed):
            is_detail = [
                c is not whole and bool({*c.detail_of} & {*whole.whole_of}) for c in listed
            ]
            penalties[row] -= WHOLE_PENALTY * confidence[is_detail].max(initial=0)
        vectors, gradient = cavs.vectors[detected], trace.gradients[0, 0]
        offsets = (trace.features - cavs.reference).reshape(-1, len(gradient))
        cholesky = np.linalg.cholesky(vectors @ vectors.T + 1e-4 * np.eye(len(vectors)))
        coefficients = np.array(
            [
                nnls(cholesky.T, np.linalg.solve(cholesky, penalties * (vectors @ offset)))[0]
                for offset in offsets
            ]
        )
        fitted = coefficients @ vectors
        coefficients *= (fitted * offsets).sum(1, keepdims=True) / (
            np.square(fitted).sum(1, keepdims=True) + 1e-12
        )
        contributions = np.zeros(len(detected))
        contributions[detected] = coefficients.sum(axis=0) * (vectors @ gradient)
        for concept in trace.result.concepts:
            member_columns = table.member_columns[explainer.bundle.concept_indices[concept.id]]
            assert concept.contribution == pytest.approx(
                contributions[member_columns].sum(), abs=0.03
            )
        residual = (offsets - coefficients @ vectors).sum(axis=0) @ gradient
        assert trace.result.target.unexplained == pytest.approx(residual, abs=0.03)


def test_screened_detection_matches_dense_detection(explainer):
    bundle, traces = (
        explainer.bundle,
        explainer.trace_images([synthetic.make_crop(n, (224, 224)) for n in range(8)]),
    )
    grids = [
        np.array([getattr(t, name) for t in traces]) for name in ("features", "early_features")
    ]
    screened = explainer.scorer.detect(*grids)
    dense = ConceptScorer(explainer.spec, bundle.table, None, grids[0]).detect(*grids)
    assert bundle.manifest.candidates < len(bundle.table.concepts) / 10
    np.testing.assert_allclose(
        screened.confidence[screened.is_detected], dense.confidence[screened.is_detected], atol=1e-4
    )
    assert screened.is_detected[dense.is_detected & (dense.confidence >= 0.5)].mean() >= 0.9


def test_concept_limit_does_not_change_values(explainer):
    truncated, full = (explainer.explain(CAT_PATH, concepts=count) for count in (1, "all"))
    assert truncated.concepts == full.concepts[:1]
    assert (truncated.summary, truncated.target.unexplained) == (
        full.summary,
        full.target.unexplained,
    )
    assert truncated.seen == full.seen != []
    assert len(full.tcav) == len(full.concepts) == len(explainer.bundle.manifest.concepts)


def test_versus_explains_logit_difference(explainer):
    tabby, beagle = (
        explainer.explain(CAT_PATH, target=name, concepts=64) for name in ("tabby", "beagle")
    )
    contrast = explainer.explain(CAT_PATH, target="tabby", versus="beagle", concepts=64)
    contributions = [
        {concept.id: concept.contribution for concept in r.concepts}
        for r in (tabby, beagle, contrast)
    ]
    assert contributions[2] == pytest.approx(
        {key: contributions[0][key] - contributions[1][key] for key in contributions[0]}, abs=1e-3
    )
    assert contrast.target.logit == pytest.approx(
        tabby.target.logit - beagle.target.logit, abs=1e-3
    )
    first, second = tabby.predictions[:2]
    assert explainer.explain(CAT_PATH, versus=first.index).target.index == second.index


def test_explain_finds_no_concepts_in_uniform_or_noise_images(explainer):
    rng = np.random.default_rng(12345)
    uniform = [np.full((300, 400, 3), color, np.uint8) for color in (0, 128, 255, (200, 30, 30))]
    noise = [
        rng.integers(0, 256, shape, np.uint8) for shape in ((224, 224, 3), (480, 640), (32, 32, 3))
    ]
    for result in explainer.explain(uniform + noise):
        assert result.concepts == []
        assert "explain little" in result.summary


def test_explain_locates_concept_from_image_directory(explainer):
    image = synthetic.make_crop(2, (224, 224))
    image[112:, 112:] = synthetic.make_pattern("dots", 0, 112)
    dotted = next(
        c for c in explainer.explain(image, concepts="all").concepts if c.name == "dotted"
    )
    assert min(dotted.peak) > 112


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"concepts": "some"}, {"target": 3, "versus": 3}]
)
def test_explain_rejects_invalid_options(explainer, options):
    with pytest.raises(OptionError):
        explainer.explain([CAT_PATH], **options)


@pytest.mark.parametrize("stage", [(Reporter, "_add_report"), (ConceptScorer, "attribute")])
def test_explain_returns_predictions_when_explanation_fails(monkeypatch, stage):
    explainer = Explainer.load(device="cpu")
    monkeypatch.setattr(*stage, lambda *_: 1 / 0)
    result = explainer.explain(CAT_PATH)
    assert (len(result.predictions), result.not_explained, result.target) == (5, "failed", None)


def test_omitted_excludes_rounding_error(explainer):
    results = explainer.explain(
        [synthetic.make_crop(seed, (200, 200)) for seed in range(24)], concepts=48
    )
    assert sum(len(result.concepts) > 2 for result in results) > 10
    assert {result.target.omitted for result in results} == {0}


@pytest.mark.parametrize("method", ["explain", "stream"])
def test_explainer_copies_frames_from_reused_buffer(toy_bundle, method):
    explainer = Explainer.load(toy_bundle, engine="torch")
    frames = [
        np.asarray(synthetic.make_patched_image(seed, ["red", "blue"][seed % 2 :])[0])
        for seed in range(6)
    ]
    expected = [result.target.logit for result in explainer.explain(frames)]
    assert len(set(expected)) == len(frames)

    def reuse_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    first, *others = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    for images in (reuse_buffer(), ImageSequence.Iterator(Image.open(file))):
        actual = [result.target.logit for result in getattr(explainer, method)(images)]
        assert actual == pytest.approx(expected, abs=1e-4)
