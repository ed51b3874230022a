"""Naming from synthetic embeddings, which mix the shipped embeddings of phrases."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from conceptserve.baking.concept_sources.name_evidence import ConceptRegion, NameEvidence
from conceptserve.baking.concept_sources.name_selection import NameSelector
from conceptserve.baking.concept_sources.naming import apply_names
from conceptserve.bundle.edits import ConceptEdit, apply_edits
from conceptserve.bundle.storage import open_bundle
from conceptserve.core.progress import QuietProgress
from conceptserve.methods.annotation import appearance, mosaics
from conceptserve.methods.annotation.names import ImageRegion
from conceptserve.methods.concept import Concept
from conceptserve.methods.grids import normalize_rows
from conceptserve.sources.labeller import class_synonyms, vocabulary
from conceptserve.sources.labeller.model import BUILTIN_EMBEDDINGS_FILENAME
from conceptserve.sources.labeller.word_finder import WordFinder

RED, GREEN, GRAY = (200, 20, 20), (20, 150, 30), (128, 128, 128)
ENTIRE_IMAGE = np.ones((1, 14, 14), np.float32)


class ShippedLabeller:
    """The text side of the default labeller, for the phrases whose embeddings are shipped."""

    def __init__(self):
        with safe_open(vocabulary.get_artifact_path(BUILTIN_EMBEDDINGS_FILENAME), "numpy") as file:
            phrases = json.loads(file.metadata()["phrases"])
            self.texts = dict(zip(phrases, file.get_tensor("texts"), strict=True))
            self.center = file.get_tensor("centre")

    def embed_texts(self, phrases, progress):
        return np.array([self.texts[phrase] for phrase in phrases], np.float32)


@pytest.fixture(scope="module")
def finder():
    return WordFinder.from_words(ShippedLabeller(), [], [], QuietProgress())


def make_pixels(color, noise=30):
    offsets = np.random.default_rng(0).uniform(-noise, noise, (56, 56, 1))
    return (color + offsets).clip(0, 255).astype(np.uint8)


def mix_words(finder, weights):
    """Return a unit offset whose cosine with each named word grows with its weight."""
    indices = {word.name: index for index, word in enumerate(finder.words)}
    mixed = sum(weight * finder.scorer.texts[indices[name]] for name, weight in weights.items())
    noise = normalize_rows(np.random.default_rng(0).normal(size=len(mixed)))
    return normalize_rows(mixed + 3 * noise)


def make_evidence(finder, by_class, crops=(), pixels=None, mask=ENTIRE_IMAGE):
    """Return eight regions for each class's word weights. The first class is the strongest."""
    evidence, center = NameEvidence(), finder.scorer.center
    (look,) = appearance.measure_appearances(make_pixels(GRAY) if pixels is None else pixels, mask)
    for rank, (label, weights) in enumerate(by_class.items()):
        embeddings = np.repeat(center + mix_words(finder, weights), [1, 49], axis=0)
        scores = ImageRegion.from_scores(finder.score(embeddings), np.ones(49), 1 - rank / 10)
        for _ in range(8 if rank else 20):
            evidence.add(ConceptRegion(scores, embeddings[1], look, (0, 0, 1, 1), 0, (label,)))
    if crops:
        halves = [center + mix_words(finder, weights) for weights in crops]
        evidence.mosaics = np.repeat(halves, [1, 49], axis=1)
    return evidence


def name_concepts(finder, items, restated=None, **fields):
    evidence = {f"{index:012x}": item for index, item in enumerate(items)}
    fields = {"name": "thing #1", "unnamed": True} | fields
    concepts = [Concept(id=key, category="discovered", found_in=0, **fields) for key in evidence]
    selector = NameSelector(finder, evidence, np.zeros(len(finder.words)), restated or {})
    return apply_names(concepts, evidence, selector)


def test_detail_and_hypernym_tables_use_builtin_words():
    known = {word.name for word in vocabulary.load_builtin_words()}
    hypernyms = vocabulary.load_hypernyms()
    lists = [*hypernyms.values(), hypernyms]
    lists += [names for group in vocabulary.load_detail_groups() for names in group]
    assert {name for names in lists for name in names} <= known


def test_noun_that_restates_class_gives_way_to_its_own_detail_in_measured_hue(finder):
    crop = {"tomato": 1, "berries": 0.8, "yellow peel": 0.6, "red peel": 0.4}
    evidence = make_evidence(finder, {0: {"tomato": 1}}, [crop, crop], make_pixels(RED))
    assert name_concepts(finder, [evidence])[0].name == "tomato"
    (concept,) = name_concepts(finder, [evidence], {"tomato": (0,)})
    assert (concept.name, concept.word_category) == ("red peel", "material")
    assert (concept.unnamed, concept.model_labelled, concept.rejected_classes) == (False, True, ())


def test_detail_must_hold_in_held_out_mosaic(finder):
    def select_name(*details):
        crops = [{"car": 0.5, detail: 2} for detail in details]
        evidence = make_evidence(finder, {0: {"car": 1}}, crops)
        return name_concepts(finder, [evidence], {"car": (0,)})[0].name

    assert select_name("number plate", "number plate") == "number plate"
    assert select_name("number plate", "tyre") != "number plate"


def test_concepts_with_one_noun_differ_by_detail(finder):
    items = [
        make_evidence(finder, {0: {"tin can": 1}}, [{"tin can": 0.5, detail: 2}] * 2)
        for detail in ("label", "ring pull")
    ]
    concepts = name_concepts(finder, items)
    assert [c.phrase for c in concepts] == ["the label on a tin can", "the ring pull of a tin can"]
    assert [vocabulary.get_word_category(concept) for concept in concepts] == ["mark", "part"]


def test_mark_below_top_word_names_only_concept_that_it_fits_best(finder):
    weights = [{"forest": 1, "date stamp": weight} for weight in (0.8, 0.9)]
    concepts = name_concepts(finder, [make_evidence(finder, {0: w}) for w in weights])
    assert [concept.name for concept in concepts] == ["forest", "date stamp"]


def test_whole_without_group_gets_no_part_of_another_whole(finder):
    crop = {"xylophone": 1, "piano keys": 1}
    evidence = make_evidence(finder, {0: {"xylophone": 1}}, [crop, crop])
    assert name_concepts(finder, [evidence], {"xylophone": (0,)})[0].name != "piano keys"


def test_scene_noun_stays_whole_and_keeps_its_category(finder):
    items = [make_evidence(finder, {0: {"forest": 1}}, [{d: 2}] * 2) for d in ("leaves", "bark")]
    concepts = name_concepts(finder, items)
    assert [(c.name, c.word_category) for c in concepts] == [("forest", "scene")] * 2


@pytest.mark.parametrize("fields", [{}, {"name": "kettle", "unnamed": False, "model_labelled": 1}])
def test_name_is_rejected_only_in_class_that_contradicts_it(finder, fields):
    by_class = {0: {"kettle": 1}, 1: {"kettle": 0.9}, 2: {"cucumber": 1}}
    evidence = make_evidence(finder, by_class, pixels=make_pixels(GREEN))
    (concept,) = name_concepts(finder, [evidence], **fields)
    assert (concept.name, concept.rejected_classes) == ("kettle", (2,))
    assert concept.description == "a finely textured, dark green area"
    (renamed,) = apply_edits([concept], {concept.id: ConceptEdit(was="kettle", name="spout")})
    assert (renamed.rejected_classes, renamed.word_category) == ((), None)


def test_name_of_one_class_is_rejected_in_another(finder):
    evidence = make_evidence(finder, {0: {"xylophone": 1}, 1: {"xylophone": 1}})
    (concept,) = name_concepts(finder, [evidence], {"xylophone": (0,)})
    assert (concept.name, concept.rejected_classes) == ("xylophone", (1,))


def test_featureless_region_is_backdrop_unless_it_is_a_scene(finder):
    pixels, mask = make_pixels(GRAY), np.zeros_like(ENTIRE_IMAGE)
    pixels[:28], mask[:, :5] = 230, 1
    items = [
        make_evidence(finder, {0: {w: 1}}, (), pixels, mask) for w in ("watermark", "blue sky")
    ]
    concepts = name_concepts(finder, items)
    assert [concept.phrase for concept in concepts] == ["the empty backdrop", "blue sky"]
    assert concepts[0].description == "a smooth, white area"


def test_unnamed_region_along_border_is_frame_edge(finder):
    border = ENTIRE_IMAGE.copy()
    border[:, 1:-1, 1:-1] = 0
    items = [make_evidence(finder, {0: {"dog": 0}}, mask=m) for m in (border, ENTIRE_IMAGE)]
    edge, other = name_concepts(finder, items)
    assert (edge.phrase, other.unnamed) == ("the edge of the frame", True)


@pytest.mark.parametrize(
    ("axes", "direction"), [((0, 1, 2), "vertical"), ((1, 0, 2), "horizontal")]
)
def test_describe_appearance_reports_line_direction(axes, direction):
    pixels = np.zeros((56, 56, 3), np.uint8)
    pixels[:, ::14] = 255
    regions = appearance.measure_appearances(pixels.transpose(axes), ENTIRE_IMAGE)
    assert appearance.describe_appearance(regions) == f"a black area with {direction} lines"


def test_describe_appearance_omits_colors_that_regions_do_not_share():
    images = [make_pixels(color, 10) for color in (RED, GREEN)]
    regions = [appearance.measure_appearances(image, ENTIRE_IMAGE)[0] for image in images]
    assert appearance.describe_appearance(regions[:1]).endswith("red area")
    assert "red" not in (appearance.describe_appearance(regions) or "")


@given(st.integers(1, 30), st.integers(1, 30), st.data())
def test_find_crop_box_contains_single_peak(height, width, data):
    row, column = (data.draw(st.integers(0, size - 1)) for size in (height, width))
    weights = np.zeros((height, width))
    weights[row, column] = 1
    left, top, right, bottom = mosaics.find_crop_box(weights)
    assert 0 <= left < (column + 0.5) / width < right <= 1
    assert 0 <= top < (row + 0.5) / height < bottom <= 1


def test_create_mosaic_tiles_crops_of_color_and_grayscale_images():
    color, gray = np.zeros((40, 80, 3), np.uint8), np.full((30, 30, 1), 99, np.uint8)
    color[:, 40:] = RED
    mosaic = mosaics.create_mosaic([(color, (0.6, 0, 1, 1)), (gray, (0, 0, 0.5, 0.5))], 32)
    assert mosaic[8::16, 8::16].tolist() == [[list(RED), [99] * 3]] * 2


@pytest.mark.parametrize(
    ("label", "included", "excluded"),
    [
        ("tank", {"military tank"}, {"caterpillar tracks", "turret", "truck"}),
        ("beagle", {"hound", "dog"}, {"dog's face", "floppy ears", "lawn"}),
        ("oystercatcher", {"wading bird", "bird"}, {"beak", "beach"}),
        ("garbage truck", {"refuse truck", "truck"}, {"rubbish bin", "wheel"}),
    ],
)
def test_find_restated_classes_finds_synonyms_and_hypernyms(label, included, excluded):
    spec = open_bundle().manifest.model.model_copy(update={"labels": ("7", label)})
    restated = class_synonyms.find_restated_classes(ShippedLabeller(), spec, QuietProgress())
    assert included <= restated.keys()
    assert not excluded & restated.keys()
    assert set(restated.values()) == {(1,)}


@pytest.mark.parametrize(
    ("label", "expected"), [("Luna Moth", {"moth"}), ("fire engine", set()), ("mammoth", set())]
)
def test_select_head_nouns_matches_only_whole_objects(label, expected):
    assert class_synonyms.select_head_nouns(label, vocabulary.load_builtin_words()) == expected


def test_get_label_phrase_resolves_wordnet_ids():
    labels = "n02088364", "n00000000", "pitted_surface", "tabby, tabby cat"
    expected = ["beagle", "n00000000", "pitted surface", "tabby"]
    assert list(map(class_synonyms.get_label_phrase, labels)) == expected


def test_mark_restated_classes_skips_colors():
    concepts = [Concept(id="0" * 12, name="orange", category=c) for c in ("food", "colour")]
    marked = class_synonyms.mark_restated_classes(concepts, {"orange": (3,)})
    assert [concept.restated_classes for concept in marked] == [(3,), ()]
