import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms import functional as transforms

import conceptserve
import synthetic
import toy
from conceptserve import Explainer
from conceptserve.bundle.recipe import read_recipe
from conceptserve.core.errors import BundleError, DataError, RecipeError
from conceptserve.engines.torch.engine import TorchEngine


def list_concept_keys(bundle):
    return [str(concept.key) for concept in bundle.manifest.concepts]


@pytest.fixture
def patches(toy_data, tmp_path):
    return shutil.copytree(toy_data / "patches", tmp_path / "patches")


def test_filter_lists_match_naive_paper_equations(tmp_path):
    """Use pretrained weights, and upsample and mask every feature map as in the paper."""
    model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    scores_by_concept = {1: [], 2: [], 3: []}
    for seed in range(10):
        size = (300, 260) if seed % 2 else (256, 340)
        image, mask = (
            synthetic.make_crop(seed, size),
            synthetic.make_patched_image(seed, synthetic.PATCH_COLORS, size)[1],
        )
        synthetic.save_image(image, tmp_path / "set/images" / f"{seed}.png")
        synthetic.save_image(mask, tmp_path / "set/masks" / f"{seed}.png")
        maps = model.forward_features(transform(Image.fromarray(image))[None])
        maps = torch.nn.functional.interpolate(maps, (112, 112), mode="bilinear")[0].numpy()
        input_mask = transforms.center_crop(transforms.resize(Image.fromarray(mask), 256, 0), 224)
        input_mask = np.asarray(input_mask.resize((112, 112), Image.NEAREST))
        for value, scores in scores_by_concept.items():
            if (input_mask == value).sum() >= 50:
                scores.append([feature_map[input_mask == value].mean() for feature_map in maps])
    (tmp_path / "set/classes.txt").write_text("unlabelled\na\nb\nc\n")
    bundle = conceptserve.bake(concepts=tmp_path / "set", min_samples=5, out=tmp_path / "bundle")
    mean = np.array([np.mean(scores, 0) for scores in scores_by_concept.values()])
    filters = bundle.arrays.filters
    np.testing.assert_allclose(filters.mean, mean, atol=1e-4)
    np.testing.assert_allclose(
        filters.variance, [np.var(s, 0) for s in scores_by_concept.values()], atol=1e-3
    )
    np.testing.assert_array_equal(filters.caf, np.argsort(-mean)[:, :30])
    np.testing.assert_allclose(
        np.take_along_axis(mean.T, filters.fac, 1), -np.sort(-mean.T)[:, :2], atol=1e-4
    )


def test_contributions_recover_planted_weights(toy_bundle):
    explainer = Explainer.load(toy_bundle, model=toy.Planted(), engine="torch")
    for seed in range(500, 505):
        image, mask = synthetic.make_patched_image(seed, synthetic.PATCH_COLORS)
        for label, weights in zip(toy.LABELS[:2], toy.PLANTED, strict=False):
            result = explainer.explain(image, target=label)
            assert len(result.concepts) == 3
            assert abs(result.target.unexplained) < 0.1
            for concept in result.concepts:
                color_index = synthetic.PATCH_COLORS.index(concept.name)
                expected = weights[color_index] * (mask == color_index + 1).mean()
                assert concept.contribution == pytest.approx(expected, rel=0.1, abs=0.05)
                assert mask[concept.peak[1], concept.peak[0]] == color_index + 1
                rows, columns = np.nonzero(mask == color_index + 1)
                true_box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                assert concept.box == pytest.approx(true_box, abs=4)


def test_bake_is_deterministic_for_fixed_seed(bake_toy, toy_bundle, tmp_path, monkeypatch):
    assert bake_toy().digest == toy_bundle.digest
    monkeypatch.setenv("CONCEPTSERVE_CACHE_DIR", str(tmp_path))
    assert bake_toy(threads=1).manifest.files == toy_bundle.manifest.files
    assert bake_toy(seed=1).manifest.files != toy_bundle.manifest.files


def test_bake_ignores_file_order_and_duplicates(bake_toy, toy_bundle, patches):
    for kind in ("images", "masks"):
        shutil.copy(patches / kind / "7.png", patches / kind / "copy.png")
        (patches / kind / "1.png").rename(patches / kind / "zz é.PNG")
    assert bake_toy(concepts=patches).manifest.files == toy_bundle.manifest.files


def test_bake_reuses_cached_activations_for_new_settings(bake_toy, toy_bundle, monkeypatch):
    batch_sizes, run = [], TorchEngine.run
    monkeypatch.setattr(
        TorchEngine,
        "run",
        lambda s, p, grad_outputs=None, **kwargs: (
            batch_sizes.append(len(p)) or run(s, p, grad_outputs)
        ),
    )
    assert bake_toy(filters={"per_concept": 2}).arrays.filters.caf.shape == (3, 2)
    assert batch_sizes == [1]  # Only the probe image is run.


def test_bake_rename_keeps_id_and_merge_pools_samples(bake_toy, toy_bundle):
    renamed = bake_toy(names={"rename": {"red": "crimson"}, "exclude": ["object/green"]})
    ids = {concept.name: concept.id for concept in toy_bundle.manifest.concepts}
    assert {c.name: c.id for c in renamed.manifest.concepts} == {
        "blue": ids["blue"],
        "crimson": ids["red"],
    }
    merged = bake_toy(names={"merge": {"cool": ["green", "blue"]}})
    assert {c.name: c.samples for c in merged.manifest.concepts} == {"cool": 44, "red": 30}
    with pytest.raises(RecipeError, match="Did you mean 'green'"):
        bake_toy(names={"exclude": ["gren"]})


def test_bake_pools_same_name_only_within_category(bake_toy, toy_data, tmp_path):
    extra_dataset = synthetic.write_mask_dataset(tmp_path, 16, first_seed=200)
    bundle = bake_toy(concepts=[toy_data / "patches", extra_dataset, "colours"])
    samples = {str(concept.key): concept.samples for concept in bundle.manifest.concepts}
    assert samples["object/red"] == 38
    assert "colour/red" in samples
    assert "purple" in [dropped.name for dropped in bundle.manifest.dropped]


@pytest.mark.slow
def test_bake_takes_no_negatives_from_source_without_label(bake_toy, toy_data, tmp_path):
    other_dataset = synthetic.write_mask_dataset(tmp_path, 200, first_seed=200)
    (other_dataset / "classes.txt").write_text("unlabelled\nbackground\ngreen\nblue\n")
    bundle = bake_toy(concepts=[toy_data / "patches", other_dataset])
    result = Explainer.load(bundle, model=toy.Planted(), engine="torch").explain(
        synthetic.make_patched_image(900, ["red"])[0]
    )
    assert [(concept.name, concept.confidence > 0.8) for concept in result.concepts] == [
        ("red", True)
    ]


def test_explain_omits_inseparable_concepts(bake_toy, toy_data, tmp_path):
    for seed in range(2000, 2060):
        synthetic.save_image(
            synthetic.make_gray_crop(seed),
            tmp_path / ("odd" if seed % 8 < 4 else "even") / f"{seed}.png",
        )
    bundle = bake_toy(concepts=[toy_data / "patches", tmp_path])
    result = Explainer.load(bundle, model=toy.Planted(), engine="torch").explain(
        synthetic.make_gray_crop(1), concepts="all"
    )
    assert {concept.name for concept in result.concepts} == set(synthetic.PATCH_COLORS)
    assert {"odd", "even"} < {entry.name for entry in result.tcav}


def test_bake_applies_exif_orientation_to_masks(bake_toy, toy_bundle, patches):
    (exif := Image.Exif())[0x0112] = 6
    for file in patches.glob("*/*.png"):
        settings = {"exif": exif} if file.parent.name == "images" else {}
        Image.open(file).transpose(Image.ROTATE_90).save(file, **settings)
    rotated_mean = bake_toy(concepts=patches).arrays.filters.mean
    np.testing.assert_allclose(rotated_mean, toy_bundle.arrays.filters.mean, atol=1e-6)


def test_bake_supports_classifier_tcav_method(bake_toy):
    bundle = bake_toy(tcav={"method": "classifiers"})
    assert list_concept_keys(bundle) == ["object/blue", "object/green", "object/red"]
    assert bundle.arrays.tcav.score[0].tolist() == [0, 1, 1]


def test_bake_skips_few_corrupt_files_and_rejects_many(bake_toy, patches):
    (patches / "images/0.png").write_bytes(b"")
    (patches / "masks/1.png").write_bytes(b"junk")
    synthetic.save_image(np.zeros((10, 96), np.uint8), patches / "masks/2.png")
    skipped = json.loads((bake_toy(concepts=patches).path / "origin.json").read_text())["skipped"]
    assert sorted(name[-5:] for name in skipped) == ["0.png", "1.png", "2.png"]
    for seed in range(20):
        (patches / f"images/{seed}.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"20 of the 60 images.*empty"):
        bake_toy(concepts=patches)


def test_bake_reports_cause_of_invalid_inputs(bake_toy, toy_bundle, toy_data, tmp_path):
    with pytest.raises(BundleError, match="never overwritten"):
        bake_toy(out=toy_bundle.path)
    with pytest.raises(DataError, match="red: 30 of the 50 examples"):
        bake_toy(min_samples=50)
    synthetic.write_image_directory(tmp_path / "wram", 1)
    with pytest.raises(DataError, match="Did you mean 'warm'"):
        bake_toy(classes=tmp_path)
    with pytest.raises(DataError, match="--reference"):
        bake_toy(concepts=toy_data / "reference", classes=[], reference=None)
    with pytest.raises(RecipeError, match="'colours' is a set of concepts"):
        bake_toy(words="colours", labeller=tmp_path)
    with pytest.raises(RecipeError, match=r"Both a\.pt and b\.pt"):
        bake_toy("a.pt", weights="b.pt")


def test_bake_records_absolute_labeller_path(bake_toy, tmp_path, monkeypatch):
    (tmp_path / "siglip").mkdir()
    monkeypatch.chdir(tmp_path)
    bundle = bake_toy(labeller="siglip")
    assert bundle.recipe.labeller.model == str(tmp_path / "siglip")
    assert bundle.manifest.recipe.labeller.model == "(path 4)"


def test_read_recipe_accepts_bom_and_crlf_and_rejects_unknown_keys(tmp_path):
    (file := tmp_path / "recipe.toml").write_bytes(b'\xef\xbb\xbfseed = 3\r\nconcepts = "a"\r\n')
    assert (read_recipe(file).seed, read_recipe(file).concepts[0].path) == (3, "a")
    file.write_text("[tcav]\ndrws = 2000")
    with pytest.raises(RecipeError, match=r"tcav\.drws: unknown key"):
        read_recipe(file)
