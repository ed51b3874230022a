"""Word files, the built-in vocabulary, word scoring and name selection."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from scipy.special import softmax

from conceptserve.bundle.storage import open_bundle
from conceptserve.core.errors import DataError
from conceptserve.methods.annotation import names, words
from conceptserve.methods.annotation.words import CloseUpScorer
from conceptserve.methods.grids import normalize_rows
from conceptserve.serving.observability.metrics import MAX_CONCEPTS, select_monitored_concepts
from conceptserve.sources.labeller.class_synonyms import get_label_phrase
from conceptserve.sources.labeller.model import BUILTIN_EMBEDDINGS_FILENAME
from conceptserve.sources.labeller.vocabulary import (
    get_artifact_path,
    load_builtin_words,
    normalize_phrase,
    read_words,
)

EXPECTED_WORDS = [("a hairline crack", "defect"), ("rust, flaking", "defect"), ("Öl", "material")]


def parse_words(tmp_path, data):
    (file := tmp_path / "words.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(word.name, word.category) for word in read_words(file)]


@pytest.mark.parametrize(
    "text",
    [
        "[defect]\na hairline crack\nrust, flaking\n[material]\nÖl",
        "\ufeff# Ours\r\n[ defect ]\r\n  a  hairline\xa0crack \r\n\r\n"
        "rust, flaking\r\nO\u0308l, material\r\n",
        "a hairline crack\tdefect\nrust, flaking\tdefect\nÖl\tmaterial\nA Hairline Crack\tdefect\n",
        'phrase,category\na hairline crack,defect\n"rust, flaking",defect\nÖl,material\n,\n',
        "Our words\nCategory ;Phrase;Seen;\ndefect;a hairline crack;x\n"
        "defect;rust, flaking\nmaterial;Öl",
        "a hairline crack;defect\nrust, flaking;defect\nÖl;material\n",
        "a hairline crack, defect\nrust, flaking, defect\nÖl, material\n",
    ],
)
def test_read_words_parses_text_and_csv_layouts(tmp_path, text):
    assert parse_words(tmp_path, text) == EXPECTED_WORDS


def test_read_words_preserves_spelling_and_inherits_builtin_category(tmp_path):
    assert parse_words(tmp_path, "dog\nA Watermark\nburr") == [
        ("dog", "animal"),
        ("A Watermark", "mark"),
        ("burr", "concept"),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# nothing\n", "no words"),
        ("crack".encode("utf-16"), "UTF-8"),
        ("fine\n" + "long " * 30, "Line 2"),
        ("[discovered]\ncrack", "discovered"),
    ],
)
def test_read_words_reports_cause_of_invalid_file(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        parse_words(tmp_path, data)


def test_builtin_vocabulary_matches_embeddings_and_excludes_sensitive_terms():
    vocabulary = load_builtin_words()
    assert (
        1500 <= len({normalize_phrase(word.name) for word in vocabulary}) == len(vocabulary) <= 3000
    )
    with safe_open(get_artifact_path(BUILTIN_EMBEDDINGS_FILENAME), "numpy") as file:
        labels = map(get_label_phrase, open_bundle().manifest.model.labels)
        expected = {*(word.phrase for word in vocabulary), *labels}
        assert set(json.loads(file.metadata()["phrases"])) == expected
        assert file.metadata()["labeller"] == open_bundle().manifest.labeller.digest
    sensitive_pattern = (
        r"\b(wo)?m[ae]n\b|\b(boy|girl|child|baby|old|young|fat|ugly|wheelchair|nun|veil)\b"
    )
    assert not [word.name for word in vocabulary if re.search(sensitive_pattern, word.name)]


def test_monitored_concepts_are_capped_and_prioritize_human_labeled():
    manifest = open_bundle().manifest
    monitored = select_monitored_concepts(manifest)
    assert len(monitored) == MAX_CONCEPTS < len(manifest.concepts)
    assert {c for c in manifest.concepts if c.detectable and not c.model_labelled} < set(monitored)


@given(st.integers(0, 2**32 - 1).map(np.random.default_rng))
def test_word_scorer_presence_matches_naive_formula(rng):
    texts, embeddings = (
        normalize_rows(rng.normal(size=(9, 16))),
        normalize_rows(rng.normal(size=(50, 16))),
    )
    center = rng.normal(0, 0.1, (2, 16))
    scores = words.WordScorer(texts, center)(embeddings)
    image_probabilities = softmax(27 * texts @ normalize_rows(embeddings[0] - center[0]))
    cell_probabilities = np.array(
        [
            softmax(27 * texts @ normalize_rows(embedding - center[1]))
            for embedding in embeddings[1:]
        ]
    )
    expected = [
        0.7 * np.mean(sorted(cell_probabilities[:, n])[-3:]) + 0.3 * image_probabilities[n]
        for n in range(9)
    ]
    np.testing.assert_allclose(scores.presence, expected, atol=1e-4)
    assert scores.compute_heatmaps(np.array([4]))[0].argmax() == cell_probabilities[:, 4].argmax()


def test_close_up_scorer_reports_only_plausible_custom_words():
    texts = np.eye(60, dtype=np.float32)
    crack, giraffe, rough, moon, dog = texts[[0, 1, 2, 30, 31]]
    pattern_mask = np.isin(np.arange(60), range(2, 22))
    base_scorer = words.WordScorer(texts, np.zeros((2, 60), np.float32))

    def create_embeddings(direction):
        return np.tile(normalize_rows(direction), (50, 1))

    def fit_close_up_scorer(sample):
        return CloseUpScorer.from_sample(base_scorer, texts, 2, pattern_mask, pattern_mask, sample)

    steel = rough + 0.97 * moon - 0.3 * giraffe
    plain, cracked, mottled = (
        create_embeddings(steel + 0.2 * direction) for direction in (0, crack, giraffe)
    )
    scorer = fit_close_up_scorer([plain, cracked, mottled] * 5)
    assert (
        base_scorer(cracked).presence[0]
        < words.PRESENCE_THRESHOLD
        < base_scorer(cracked).presence[30]
    )
    detected = [
        np.flatnonzero(scorer(embeddings).presence >= words.PRESENCE_THRESHOLD)
        for embeddings in (plain, cracked, mottled)
    ]
    assert [indices.tolist() for indices in detected] == [[], [0], []]
    np.testing.assert_array_equal(
        scorer(create_embeddings(dog)).cells, base_scorer(create_embeddings(dog)).cells
    )
    assert fit_close_up_scorer([create_embeddings(dog)] * 50 + [plain] * 10) is None
    # A sample of many different patterns does not count as close-ups.
    assert (
        fit_close_up_scorer([create_embeddings(direction) for direction in texts[pattern_mask]])
        is None
    )


def create_regions(*rows):
    return [names.ImageRegion(1, np.array(list(row)), np.array(list(row.values()))) for row in rows]


def test_select_names_requires_support_on_held_out_images():
    low_thresholds, high_thresholds = np.zeros(3), np.ones(3)
    assert [
        n.word_index for n in names.select_names(create_regions(*[{1: 0.5}] * 8), high_thresholds)
    ] == [1]
    assert names.select_names(create_regions(*[{1: 0.5}, {2: 0.02}] * 4), low_thresholds) == []
    assert names.select_names(create_regions(*[{1: 0.5}] * 4), low_thresholds) == []
    # A low-probability word is selected only if it reaches its per-word threshold.
    weak_regions = create_regions(*[{1: 0.06}] * 8)
    assert (
        len(names.select_names(weak_regions, low_thresholds)),
        names.select_names(weak_regions, high_thresholds),
    ) == (1, [])
