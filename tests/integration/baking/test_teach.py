import json
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.baking.revisions.teach import create_taught_concept, teach_examples
from conceptserve.baking.revisions.teach_result import TeachResult, check_detector
from conceptserve.bundle.arrays import flatten_arrays
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import open_bundle
from conceptserve.bundle.taught_examples import TaughtExample
from conceptserve.core.errors import BundleError, DataError, OptionError
from conceptserve.core.progress import QuietProgress
from conceptserve.images.files import find_files, list_subdirectories
from conceptserve.sources.dataset import WindowImage
from helpers import run_cli

TOY_OPTIONS = {"model": toy.Planted(), "engine": "torch"}
BLUE_IMAGES = [synthetic.make_patched_image(seed, ["blue"] * 4)[0] for seed in range(12)]


@pytest.fixture(scope="module")
def base_bundle(bake_toy):
    return bake_toy(names={"exclude": ["blue"]})


def test_teach_adds_tested_concept_and_preserves_others(base_bundle, tmp_path):
    taught = conceptserve.teach(
        base_bundle.path, "sky", BLUE_IMAGES, out=tmp_path / "new", **TOY_OPTIONS
    )
    bundle, old = taught.bundle, base_bundle
    image, mask = synthetic.make_patched_image(500, ["blue"])
    result = Explainer.load(bundle, **TOY_OPTIONS).explain(image)
    top_concept = result.concepts[0]
    assert (top_concept.name, result.tcav[0].name, result.target.label) == ("sky", "sky", "cold")
    assert mask[top_concept.peak[1], top_concept.peak[0]]
    assert result.tcav[0].q_value < 0.05
    after, before = flatten_arrays(bundle.table.take([0, 1]).arrays), flatten_arrays(old.arrays)
    for recomputed_key in ("filters.fac", "tcav.q_value"):
        del after[recomputed_key], before[recomputed_key]
    np.testing.assert_equal(after, before)
    gallery = Gallery.from_bundle(bundle)
    assert {
        gallery.index.photos[patch.photo].label for patch in gallery.index.patches[top_concept.id]
    } == {1}
    reordered = conceptserve.teach(
        old.path, "sky", BLUE_IMAGES[::-1], out=tmp_path / "again", **TOY_OPTIONS
    )
    assert reordered.bundle.digest == bundle.digest


@pytest.mark.parametrize(
    ("name", "images", "error", "message"),
    [
        ("plain", [synthetic.make_gray_crop(seed) for seed in range(20)], DataError, "cannot tell"),
        ("sky", BLUE_IMAGES[:9] + BLUE_IMAGES[:3], DataError, "there are 9"),
        ("sky", BLUE_IMAGES[:5] + [b"junk"] * 7, DataError, "cannot be used"),
        (" ", BLUE_IMAGES, OptionError, "printable"),
        ("red", BLUE_IMAGES, OptionError, "already has"),
    ],
)
def test_teach_writes_nothing_for_rejected_input(
    base_bundle, tmp_path, name, images, error, message
):
    category = base_bundle.manifest.concepts[0].category
    with pytest.raises(error, match=message):
        conceptserve.teach(
            base_bundle.path, name, images, category=category, out=tmp_path / "new", **TOY_OPTIONS
        )
    assert not list(tmp_path.iterdir())


def make_class_image(seed):
    """Return an image and its mask. An odd seed adds green, which both classes have."""
    colors = ["red" if seed % 4 < 2 else "blue"] + ["green"] * (seed % 2)
    return synthetic.make_patched_image(seed, colors, (64, 64))


def crop_green_patch(seed):
    image, mask = make_class_image(seed)
    box = np.add(Image.fromarray(mask == 2).getbbox(), (-2, -2, 2, 2)).clip(0, 64)
    return Image.fromarray(image).crop(box.tolist())


@pytest.fixture(scope="module")
def bundle_without_reference(bake_toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for seed in range(64):
        label = "warm" if seed % 4 < 2 else "cold"
        synthetic.save_image(make_class_image(seed)[0], root / label / f"{seed}.png")
    discovery = {"concepts": 2, "names": False}
    return bake_toy(classes=root, concepts=None, reference=None, discovery=discovery)


def assert_green_is_detected(bundle):
    (concept,) = (c for c in bundle.manifest.concepts if c.name == "moss")
    images = [make_class_image(seed)[0] for seed in range(100, 140)]
    results = Explainer.load(bundle, **TOY_OPTIONS).explain(images)
    is_seen = np.array([concept.id in result.seen for result in results])
    assert is_seen[1::2].mean() >= 0.8
    assert is_seen[::2].mean() <= 0.05


@pytest.mark.slow
def test_teach_detects_concept_that_half_of_class_images_show(bundle_without_reference, tmp_path):
    explainer = Explainer.load(bundle_without_reference, **TOY_OPTIONS)
    gallery, examples = Gallery.from_bundle(bundle_without_reference), []
    for index, entry in enumerate(gallery.index.photos):
        mask = make_class_image(int(Path(entry.file).stem))[1]
        if box := Image.fromarray(mask == 2).getbbox():
            image = WindowImage(gallery.get_thumbnail_path(index))
            examples.append(TaughtExample(image, (tuple(np.divide(box, 64)),)))
    concept = create_taught_concept(explainer.bundle, "moss", "thing", model_labelled=False)
    taught = teach_examples(
        explainer, concept, examples[::2][:12], tmp_path / "new", QuietProgress()
    )
    assert taught.summary == (
        "'moss' is reported in 12 of 12 held-out examples, and in 32 of 64 class images."
    )
    assert_green_is_detected(taught.bundle)
    rebaked = conceptserve.bake(previous=taught.bundle.path, out=tmp_path / "again", **TOY_OPTIONS)
    assert_green_is_detected(rebaked)


def test_teach_finds_small_patches_in_gallery(bundle_without_reference, tmp_path):
    patches = [crop_green_patch(seed) for seed in range(201, 225, 2)]
    taught = conceptserve.teach(
        bundle_without_reference.path, "moss", patches, out=tmp_path / "new", **TOY_OPTIONS
    )
    assert_green_is_detected(taught.bundle)


def test_teach_rejects_random_class_images(bundle_without_reference, tmp_path):
    images = [make_class_image(seed)[0] for seed in range(200, 212)]
    with pytest.raises(DataError, match="cannot tell"):
        conceptserve.teach(
            bundle_without_reference.path, "any", images, out=tmp_path / "new", **TOY_OPTIONS
        )


@pytest.mark.parametrize(("reported_count", "is_accepted"), [(7, False), (9, True)])
def test_low_held_out_recall_is_an_error_or_a_warning(base_bundle, reported_count, is_accepted):
    concept = base_bundle.manifest.concepts[0].replace(samples=12)
    if is_accepted:
        check_detector(concept, reported_count, has_gallery=True)
        assert "often be missed" in TeachResult(base_bundle, concept, concept, 0, 9).summary
    else:
        with pytest.raises(DataError, match="only 7 of 12 held-out"):
            check_detector(concept, reported_count, has_gallery=True)


def test_teach_uses_cav_method_of_recipe(bake_toy, base_bundle, tmp_path):
    classifier_bundle = bake_toy(names={"exclude": ["blue"]}, tcav={"method": "classifiers"})
    means, fitted = (
        conceptserve.teach(
            old.path, "sky", BLUE_IMAGES, out=tmp_path / name, **TOY_OPTIONS
        ).bundle.arrays
        for name, old in (("means", base_bundle), ("fitted", classifier_bundle))
    )
    assert 1e-5 < np.abs(means.cavs.vectors[-1] - fitted.cavs.vectors[-1]).max() < 0.5
    # No permutation test of 2,000 draws can give so small a p-value.
    assert fitted.tcav.p_value[1, -1] < 1e-6 < means.tcav.p_value[1, -1]


def test_teach_without_gallery_stores_no_images(base_bundle, tmp_path):
    files = [
        synthetic.save_image(image, tmp_path / f"blue/{index}.png")
        for index, image in enumerate(BLUE_IMAGES)
    ]
    first = conceptserve.teach(
        base_bundle.path, "sky", files, out=tmp_path / "first", **TOY_OPTIONS
    )
    assert len(find_files(first.bundle.path / "taught")) == len(files)
    second = conceptserve.teach(
        first.bundle.path, "sea", files, gallery=False, out=tmp_path / "second", **TOY_OPTIONS
    )
    assert find_files(second.bundle.path) == []
    repeated = conceptserve.bake(
        previous=second.bundle.path, out=tmp_path / "repeated", **TOY_OPTIONS
    )
    assert find_files(repeated.path) == []
    assert {"sky", "sea"} <= {concept.name for concept in repeated.manifest.concepts}


def test_teach_rejects_output_inside_source_bundle(base_bundle):
    with pytest.raises(BundleError, match="inside the bundle"):
        conceptserve.teach(
            base_bundle.path, "sky", BLUE_IMAGES, out=base_bundle.path / "new", **TOY_OPTIONS
        )


@pytest.mark.slow
def test_teach_command_extends_default_bundle(explainer, tmp_path):
    directory = synthetic.write_pattern_directories(tmp_path, 12, ["checks"]) / "checks"
    result = run_cli(
        "teach", "default", "Küchen fliese", directory, "--out", tmp_path / "new", "--json"
    )
    assert json.loads(result.stdout)["auc"] > 0.99
    taught = Explainer.load(tmp_path / "new", precision="float32")
    concept_id = taught.bundle.manifest.concepts[-1].id
    assert concept_id in taught.explain(synthetic.make_pattern("checks", 99)).seen
    zebra = taught.explain(synthetic.IMAGE_PATHS[0], target="zebra", concepts="all")
    assert concept_id not in zebra.seen
    assert [entry.id for entry in zebra.tcav if entry.q_value is None] == [concept_id]
    assert len(taught.bundle.manifest.monitored_concepts) == len(
        open_bundle().manifest.monitored_concepts
    )


@pytest.mark.figures
@pytest.mark.timeout(1200)
def test_teach_learns_each_texture_from_twenty_images(real_data, tmp_path):
    textures, negative_files = (
        list_subdirectories(real_data / "textures"),
        find_files(real_data / "coco/dev/images"),
    )
    reference = tmp_path / "reference"
    reference.mkdir()
    for file in find_files(real_data / "imagenet-sample")[::3]:
        (reference / file.name).symlink_to(file)
    aucs, durations, traces = {}, [], None
    for texture in textures:
        (others := tmp_path / f"without-{texture.name}").mkdir()
        for other_texture in set(textures) - {texture}:
            (others / other_texture.name).symlink_to(other_texture)
        bundle = conceptserve.bake(concepts=others, reference=reference, out=f"{others}-old")
        files, start_time = find_files(texture), time.perf_counter()
        new = conceptserve.teach(bundle.path, texture.name, files[:20], out=f"{others}-new").bundle
        durations.append(time.perf_counter() - start_time)
        explainer = Explainer.load(new, precision="float32")
        traces = traces or explainer.trace_images(negative_files[:240])
        tested = [*explainer.trace_images(files[20:]), *traces]
        detect = explainer.scorer.detect
        scores = [
            detect(r.features[None], r.early_features[None]).confidence[0, -1] for r in tested
        ]
        aucs[texture.name] = roc_auc_score(np.arange(len(tested)) < 30, scores)
    print(aucs, np.mean(list(aucs.values())), max(durations))
    assert min(aucs.values()) >= 0.95
    assert np.mean(list(aucs.values())) >= 0.985
