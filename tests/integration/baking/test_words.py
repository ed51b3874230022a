"""Concepts from phrases, using the real labeller on synthetic images."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import conceptserve
import synthetic
from conceptserve import Explainer
from conceptserve.baking import planning, preview
from conceptserve.core.errors import DataError, ModelError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import QuietProgress
from conceptserve.sources.labeller import model as labelling
from conceptserve.sources.labeller.model import Labeller
from conceptserve.sources.labeller.vocabulary import DEFAULT_LABELLER

IMAGE_SIZE, IMAGE_COUNT = 256, 24
CHESS_PHRASE = "a chessboard pattern"


def make_image(seed):
    """Return an image and a corner box, which contains a chessboard if `seed` is odd."""
    image = Image.fromarray(synthetic.make_crop(seed // 2, (IMAGE_SIZE, IMAGE_SIZE)))
    left, top = (16 + 112 * bit for bit in divmod(seed // 2 % 4, 2))
    for row, column in np.ndindex(8, 8) if seed % 2 else ():
        x, y = left + 14 * column, top + 14 * row
        ImageDraw.Draw(image).rectangle(
            (x, y, x + 13, y + 13), ("black", "white")[(row + column) % 2]
        )
    return np.asarray(image), (left, top, left + 112, top + 112)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("words")
    synthetic.write_image_directory(root / "photos", IMAGE_COUNT, lambda seed: make_image(seed)[0])
    (root / "words.txt").write_text(f"{CHESS_PHRASE}\ttexture\na submarine made of cheese\n")
    return root


def bake_words(data_root, out, **changes):
    settings = {
        "words": data_root / "words.txt",
        "reference": data_root / "photos",
        "min_samples": 8,
    }
    return conceptserve.bake(**settings | changes, out=out)


@pytest.fixture(scope="module")
def bundle(data_root):
    return bake_words(data_root, data_root / "bundle")


@pytest.fixture
def forbid_encoding(bundle, monkeypatch):
    monkeypatch.setattr(Labeller, "encode", lambda *_: pytest.fail("The labeller ran again."))


def assert_concept_located(bundle, name):
    explainer = Explainer.load(bundle)
    image, (left, top, right, bottom) = make_image(3)
    concept = next(
        concept
        for concept in explainer.explain(image, concepts="all").concepts
        if concept.name == name
    )
    assert (concept.model_labelled, concept.confidence > 0.5) == (True, True)
    assert left <= concept.peak[0] < right
    assert top <= concept.peak[1] < bottom
    assert concept.id not in explainer.explain(make_image(2)[0]).seen


@pytest.mark.figures
def test_bake_keeps_matching_phrase_and_drops_unmatched_phrase(bundle):
    assert [str(concept.key) for concept in bundle.manifest.concepts] == [f"texture/{CHESS_PHRASE}"]
    assert [(dropped.name, dropped.reason) for dropped in bundle.manifest.dropped] == [
        ("a submarine made of cheese", "0 of the 8 examples needed")
    ]
    assert bundle.manifest.labeller.name == DEFAULT_LABELLER
    assert_concept_located(bundle, CHESS_PHRASE)


@pytest.mark.figures
def test_bake_reuses_embeddings_and_prefers_labelled_examples(data_root, forbid_encoding, tmp_path):
    (examples := tmp_path / "examples/chessboard").mkdir(parents=True)
    for file in (data_root / "photos").glob("*[13579].png"):
        (examples / file.name).write_bytes(file.read_bytes())
    (tmp_path / "words.txt").write_text("chessboard\n")
    mixed = bake_words(
        data_root,
        tmp_path / "mixed",
        words=[tmp_path / "words.txt", "everyday"],
        concepts=examples.parent,
    )
    (labelled_concept,) = [
        concept for concept in mixed.manifest.concepts if concept.name == "chessboard"
    ]
    assert (labelled_concept.model_labelled, labelled_concept.samples) == (False, IMAGE_COUNT // 2)
    assert "are used instead" in next(
        e.reason for e in mixed.manifest.dropped if e.name == "chessboard"
    )


@pytest.mark.figures
def test_teach_finds_phrase_in_unlabelled_images(data_root, forbid_encoding, tmp_path):
    taught = conceptserve.teach(
        None, CHESS_PHRASE, data_root / "photos", find=True, out=tmp_path / "new"
    )
    assert 10 <= taught.concept.samples <= IMAGE_COUNT // 2
    assert_concept_located(taught.bundle, CHESS_PHRASE)
    with pytest.raises(
        DataError, match=f"finds 'a submarine made of cheese' in 0 of the {IMAGE_COUNT}"
    ):
        conceptserve.teach(
            None, "a submarine made of cheese", data_root / "photos", find=True, out=tmp_path / "no"
        )


@pytest.mark.figures
def test_bake_reports_too_few_images_for_builtin_words(data_root, forbid_encoding, tmp_path):
    with pytest.raises(DataError, match="No built-in word occurs in enough images"):
        conceptserve.bake(
            words="everyday",
            photos=data_root / "photos",
            min_samples=IMAGE_COUNT + 1,
            out=tmp_path / "no",
        )


@pytest.mark.figures
def test_dry_run_counts_images_to_label(data_root, bundle, tmp_path):
    report = preview.build_preview(
        planning.create_plan(words="everyday", photos=data_root / "photos"), tmp_path / "m.png"
    ).data
    assert (report["images_to_label"], report["words"] > 1500) == (IMAGE_COUNT, True)


@pytest.mark.figures
def test_labeller_matches_transformers_and_naive_region_pooling(bundle):
    from transformers import SiglipVisionModel

    labeller = Labeller.open(DEFAULT_LABELLER, Runtime(), QuietProgress())
    pixels = synthetic.make_crop(0, (224, 224))[None]
    model = SiglipVisionModel.from_pretrained(DEFAULT_LABELLER).requires_grad_(False)
    outputs = model(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
    # Pooling a region's mean token equals pooling over uniform copies of that token.
    corner = outputs.last_hidden_state.reshape(14, 14, -1)[:2, 2:4].mean((0, 1))
    expected = torch.cat([outputs.pooler_output, model.head(corner[None, None])])
    actual = labeller.encode(pixels)[0, [0, 2]]
    np.testing.assert_allclose(actual, torch.nn.functional.normalize(expected), atol=1e-4)


def test_labeller_open_reports_missing_or_unsupported_model(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"(?s)hf download .*--labeller FOLDER.*--no-names"):
        labelling.Labeller.open("google/siglip-not-here", Runtime(), QuietProgress())
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(ModelError, match="needs a SigLIP"):
        labelling.Labeller.open(str(tmp_path), Runtime(), QuietProgress())
