"""Batch result building, compared with `Result` and a naive implementation."""

import json
from dataclasses import replace

import numpy as np
import pytest

import synthetic
import toy
from conceptserve import Explainer, Result
from conceptserve.core.options import Options
from conceptserve.explain.reporter import Reporter
from conceptserve.explain.result_structs import (
    CONCEPT_LISTS,
    ResultHeader,
    parse_without_concept_lists,
    truncate_result_json,
)
from conceptserve.explain.scorer import ConceptScorer
from conceptserve.methods.locations import LOCATION_SCALE
from helpers import assert_same

ESCAPED_SUFFIX = 'a "%b", ],[ \\ \x1b \n é 猫 "seen": "target":'
OPTION_SETS = [
    {},
    {"concepts": 0, "top_k": 1},
    {"concepts": "all"},
    {"concepts": 2, "heatmaps": True},
    {"target": 1, "versus": 0},
    {"target": 2, "top_k": 9},
    {"explain": False},
]
IMAGE = synthetic.make_patched_image(500, ["red", "blue"])[0]


@pytest.fixture(scope="module")
def planted(toy_bundle):
    """Return an explainer with TCAV results for 2 of 3 classes, and names that need escaping."""
    concepts = [
        concept.replace(name=concept.name + ESCAPED_SUFFIX)
        for concept in toy_bundle.manifest.concepts
    ]
    manifest = toy_bundle.manifest.model_copy(update={"concepts": concepts})
    inference = Explainer.load(toy_bundle, model=toy.Planted(), engine="torch").inference
    return Explainer(replace(toy_bundle, manifest=manifest), inference)


@pytest.mark.parametrize("name", ["explainer", "planted"])
def test_run_json_matches_result_serialization_in_mixed_batch(request, name):
    explainer = request.getfixturevalue(name)
    requests = [(IMAGE, Options(**options)) for options in OPTION_SETS]
    for body, image_request in zip(explainer.run_json(requests), requests, strict=True):
        result = Result.model_validate_json(body, strict=True)
        assert result.model_dump_json().encode() == body
        assert bool(result.summary) == image_request[1].explain
        # The order of low-ranked concepts depends on rounding errors.
        if image_request[1].concepts != "all":
            assert_same(result.model_dump(), explainer.run([image_request])[0].model_dump())


def round_significant(value):
    return pytest.approx(float(f"{value:.6g}"), rel=1e-12, abs=0)


def round_decimals(value):
    return pytest.approx(round(float(value), 5), abs=1e-9)


def describe_concept(bundle, index, **fields):
    keys = {"id", "name", "category", "suggested_name", "model_labelled"}
    return bundle.manifest.concepts[index].model_dump(include=keys) | fields


def get_class_statistics(bundle, class_index, concept_index):
    names, tcav = ("influence", "score", "p_value", "q_value"), bundle.arrays.tcav
    if class_index not in tcav.classes or not bundle.manifest.concepts[concept_index].tested:
        return dict.fromkeys(names)
    row = tcav.classes.tolist().index(class_index)
    return {name: round_significant(getattr(tcav, name)[row, concept_index]) for name in names}


def build_naive_report(bundle, classes, scores, view, options):
    """Build the numeric report fields of one image from its row of `scores`, entry by entry."""
    labels, baselines = bundle.manifest.model.labels, bundle.arrays.cavs.baseline.astype(float)
    limit = len(bundle.manifest.concepts) if options.concepts == "all" else options.concepts
    target, versus = classes.pair.tolist()
    report = {"filter_report": [], "tcav": [], "concepts": [], "seen": []}
    for index, votes in zip(scores.voted_concepts[:limit], scores.vote_mask, strict=False):
        if filters := [
            int(f) for f, vote in zip(scores.voting_filters, votes, strict=True) if vote
        ]:
            fields = {"confidence": len(filters) / len(scores.voting_filters), "filters": filters}
            report["filter_report"].append(describe_concept(bundle, index, **fields))
    for index, influence in zip(
        scores.influential_concepts[:limit], scores.influences, strict=False
    ):
        fields = get_class_statistics(bundle, target, index)
        fields["image_influence"] = round_decimals(influence)
        report["tcav"].append(describe_concept(bundle, index, **fields))

    contributions = [
        round(float(value), 5) for value in scores.contributions[: scores.described_count]
    ]
    for rank, index in enumerate(scores.order[: scores.described_count]):
        if scores.is_detected[rank] and scores.confidences[rank] >= 0.5:
            report["seen"].append(bundle.manifest.concepts[index].id)
        if rank >= limit:
            continue
        left, top, right, bottom = view.window_bounds
        fractions = scores.locations[rank].reshape(3, 2) / LOCATION_SCALE
        points = (fractions * (right - left, bottom - top) + (left, top)).ravel().tolist()
        heatmap = None
        if options.heatmaps:
            rows, columns = scores.heatmaps[rank].shape
            values = pytest.approx(
                [round(float(v), 4) for v in scores.heatmaps[rank].flat], abs=1e-9
            )
            heatmap = {
                "rows": rows,
                "columns": columns,
                "values": values,
                "box": list(view.window_box),
            }
        fields = {
            "confidence": round_decimals(scores.confidences[rank]),
            "contribution": round_decimals(contributions[rank]),
            "peak": pytest.approx(points[:2], abs=1),
            "box": pytest.approx(points[2:], abs=1),
            "heatmap": heatmap,
            "description": None,
        }
        report["concepts"].append(describe_concept(bundle, index, **fields))

    logit, versus_logit = (round(value, 5) for value in classes.pair_logits.tolist())
    baseline, contrast = baselines[target], None
    if options.versus is not None:
        logit, baseline = logit - versus_logit, baseline - baselines[versus]
        contrast = {"label": labels[versus], "index": versus, "logit": round_decimals(versus_logit)}
    remainder = round(float(scores.remaining_contribution), 5)
    report["target"] = {
        "label": labels[target],
        "index": target,
        "logit": round_decimals(logit),
        "baseline": round_decimals(baseline),
        "omitted": round_decimals(sum(contributions[limit:]) + remainder),
        "unexplained": round_decimals(logit - round(baseline, 5) - sum(contributions) - remainder),
        "versus": contrast,
    }
    return report


@pytest.mark.parametrize("name", ["explainer", "planted"])
def test_batch_results_match_naive_implementation(request, monkeypatch, name):
    explainer, build_results, batches = request.getfixturevalue(name), Reporter.build_results, []

    def record_batch(reporter, scores, requests, model):
        batches.append((scores, requests, build_results(reporter, scores, requests, model)))
        return batches[-1][2]

    monkeypatch.setattr(Reporter, "build_results", record_batch)
    monkeypatch.setattr(explainer.batcher, "size", len(OPTION_SETS))
    images = [IMAGE, synthetic.IMAGE_PATHS[0]] * len(OPTION_SETS)
    explainer.run([(image, Options(**o)) for image, o in zip(images, OPTION_SETS, strict=False)])
    scores, requests, results = batches[0]
    assert len(results) == len(OPTION_SETS)
    for row, (meta, options) in enumerate(requests):
        actual = json.loads(results[row].to_json())
        classes, concepts = (part._make(array[row] for array in part) for part in scores)
        assert actual["predictions"] == [
            {
                "label": explainer.spec.labels[index],
                "index": index,
                "probability": round_significant(classes.probabilities[rank]),
                "logit": round_decimals(classes.logits[rank]),
                "value": None,
            }
            for rank, index in enumerate(classes.classes[: options.top_k])
        ]
        if options.explain:
            expected = build_naive_report(explainer.bundle, classes, concepts, meta.view, options)
            assert {key: actual[key] for key in expected} == expected


def test_class_statistics_match_class_and_concept_indices(planted):
    bundle = planted.bundle
    results = planted.run([(IMAGE, Options(target=target)) for target in (1, 2, 0)])
    assert [result.tcav[0].score is None for result in results] == [False, True, False]
    for target in range(3):
        for index, actual in enumerate(Reporter(bundle).get_tcav_statistics(target)):
            expected = get_class_statistics(bundle, target, index)
            assert actual == {key: value for key, value in expected.items() if value is not None}


def test_partial_decoding_handles_json_syntax_in_names(planted):
    (body,) = planted.run_json([(IMAGE, Options(heatmaps=True))])
    result = Result.model_validate_json(body)
    assert result.concepts[0].name.endswith(ESCAPED_SUFFIX)
    without_lists = result.model_copy(update={name: [] for name in CONCEPT_LISTS})
    assert parse_without_concept_lists(body) == without_lists
    header = ResultHeader.from_json(body)
    assert (header.target.logit, header.seen) == (result.target.logit, result.seen)
    assert not header.has_failed


@pytest.mark.parametrize("options", [{"concepts": 0}, {"concepts": 1}, {"explain": False}])
def test_truncated_result_equals_result_for_same_options(planted, options):
    (full,), (expected,) = (planted.run_json([(IMAGE, Options(**o))]) for o in ({}, options))
    assert truncate_result_json(full, Options(**options)) == expected != full


def test_non_finite_score_fails_only_affected_explanation(planted, monkeypatch):
    attribute = ConceptScorer.attribute

    def attribute_with_infinity(*arguments):
        influence, contributions = attribute(*arguments)
        influence[0] = np.inf
        return influence, contributions

    monkeypatch.setattr(ConceptScorer, "attribute", attribute_with_infinity)
    results = planted.run([(IMAGE, Options())] * 2)
    assert [result.not_explained for result in results] == ["failed", None]
    assert results[0].predictions == results[1].predictions
