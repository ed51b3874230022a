"""The naming stage of a bake, with a stand-in for the labeller's network that sees only color."""

import numpy as np
import pytest

import synthetic
import toy
from conceptserve import Explainer
from conceptserve.analysis.evaluate.coverage import measure_coverage
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.storage.array_store import ArrayStore
from conceptserve.methods.annotation.words import LABELLER_GRID
from conceptserve.methods.grids import compute_cell_coverage, normalize_rows
from conceptserve.sources.labeller.model import Labeller
from conceptserve.sources.labeller.vocabulary import load_builtin_words

LABEL_PHRASES = {"warm": "a tomato", "cold": "a xylophone"}
CHANNEL_PHRASES = (["a tomato", "a tomato", "red peel"], ["a lawn"], ["a xylophone"])


@pytest.fixture
def color_labeller(monkeypatch, tmp_path):
    info, embed_texts = open_bundle().manifest.labeller, Labeller.embed_texts
    labeller = Labeller(info.name, info.digest, 56, None, ArrayStore(tmp_path))
    mean = labeller.embed_texts([word.phrase for word in load_builtin_words()], None).mean(axis=0)
    offsets = np.array([labeller.embed_texts(p, None).mean(axis=0) - mean for p in CHANNEL_PHRASES])
    noise = 2 * normalize_rows(np.random.default_rng(0).normal(size=len(mean)))

    def encode(self, pixels):
        is_pure = (pixels - pixels.min(axis=3, keepdims=True) > 200).astype(np.float32)
        cells = compute_cell_coverage(is_pure.transpose(0, 3, 1, 2), LABELLER_GRID)
        cells = cells.reshape(len(pixels), 3, -1).mT @ normalize_rows(offsets) + noise
        rows = normalize_rows(np.concatenate([cells.mean(axis=1, keepdims=True), cells], axis=1))
        return rows + np.repeat(self.center, [1, cells.shape[1]], axis=0)

    def embed_known_texts(self, phrases, progress):
        known = [LABEL_PHRASES.get(p, "a kite" if p in toy.LABELS else p) for p in phrases]
        return embed_texts(self, known, progress)

    monkeypatch.setattr(Labeller, "open", lambda *_: labeller)
    monkeypatch.setattr(Labeller, "encode", encode)
    monkeypatch.setattr(Labeller, "embed_texts", embed_known_texts)


def test_bake_names_details_and_excludes_restated_names_from_coverage(bake_toy, color_labeller):
    bundle = bake_toy(concepts=[], discover=True, discovery={"concepts": 4})
    explainer = Explainer.load(bundle, model=toy.Planted(), engine="torch")
    images = [synthetic.make_patched_image(500, [color])[0] for color in ("red", "blue")]
    red, blue = results = explainer.explain(images)
    assert "because of red peel" in red.summary
    assert "because of the xylophone itself" in blue.summary
    (red_coverage,), (blue_coverage,) = (
        measure_coverage(explainer, *pair) for pair in zip(images, results, strict=True)
    )
    assert red_coverage.listed > 0.7 > 0.3 > blue_coverage.listed
    assert blue_coverage.explained > 0.7
