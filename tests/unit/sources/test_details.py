"""Labelling the parts and surfaces of whole objects."""

import numpy as np
import pytest

from conceptserve.methods.annotation.details import DetailScorer, find_details
from conceptserve.methods.annotation.words import PRESENCE_THRESHOLD, WordScorer
from conceptserve.methods.concept import Concept

NAMES = ["bird", "car", "beak", "wing", "red feathers", "wheel", "grass"]
BEAK_CELLS, WHEEL_CELLS, GRASS_CELLS = [8, 9], [20, 21], slice(28, 49)


def create_embeddings(whole):
    """Each word has its own axis. The whole outweighs a beak and a wheel in their cells."""
    axes = dict(zip([*NAMES, "other"], np.eye(len(NAMES) + 1), strict=True))
    cells = np.tile(axes[whole] + 0.8 * axes["other"], (49, 1))
    cells[BEAK_CELLS] += 0.4 * axes["beak"]
    cells[WHEEL_CELLS] += 0.4 * axes["wheel"]
    cells[GRASS_CELLS] = axes["grass"] + 0.4 * axes["wing"]
    return np.vstack([axes[whole], cells])


@pytest.mark.parametrize(
    ("whole", "detail", "cells"), [("bird", "beak", BEAK_CELLS), ("car", "wheel", WHEEL_CELLS)]
)
def test_detail_scorer_labels_only_own_details_within_whole(whole, detail, cells):
    scorer = WordScorer(np.eye(len(NAMES), len(NAMES) + 1), np.zeros((2, len(NAMES) + 1)))
    wholes = np.array([np.isin(NAMES, ["bird"]), np.isin(NAMES, ["car"])])
    details = np.array([np.isin(NAMES, NAMES[2:5]), np.isin(NAMES, ["wheel"])])
    is_part = np.isin(NAMES, ["beak", "wing", "wheel"])
    embeddings = create_embeddings(whole)
    plain = scorer(embeddings)
    scores = DetailScorer(scorer, wholes, details, is_part)(embeddings, plain)
    assert set(np.compress(plain.presence >= PRESENCE_THRESHOLD, NAMES)) == {whole, "grass"}
    assert set(np.compress(scores.presence >= PRESENCE_THRESHOLD, NAMES)) == {
        whole,
        "grass",
        detail,
    }
    heatmap = scores.compute_heatmaps(np.array([NAMES.index(detail)])).ravel()
    assert np.flatnonzero(heatmap > 0.1).tolist() == cells


def test_find_details_links_concepts_that_share_group():
    groups = [((0,), ()), ((0, 1), ()), ((), (1,)), ((1,), (0, 1))]
    concepts = [
        Concept(id="0" * 12, name="x", category="x", whole_of=whole_of, detail_of=detail_of)
        for whole_of, detail_of in groups
    ]
    assert np.argwhere(find_details(concepts)).tolist() == [[0, 3], [1, 2], [1, 3], [3, 2]]
