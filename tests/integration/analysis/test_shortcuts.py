import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import conceptserve
import planted
import synthetic
import toy
from audits import audit_toy
from conceptserve import Explainer
from conceptserve.analysis.audit import removal, report
from conceptserve.analysis.audit.findings import ConceptMention
from conceptserve.baking.revisions.publish import publish_bundle
from conceptserve.bundle.edits import ConceptEdit
from conceptserve.core.progress import QuietProgress
from conceptserve.methods.concept import Concept
from conceptserve.methods.overlays import find_overlays
from helpers import REPOSITORY

STAGE = QuietProgress().stage
CORNER = 70, 70


def test_removal_erases_masked_color_and_preserves_other_pixels():
    image, mask = synthetic.make_patched_image(3, ["red"])
    filled = removal.fill_region(image, mask > 0)
    assert np.ptp(filled[mask > 0].astype(int), axis=1).max() <= 1
    np.testing.assert_array_equal(filled[mask == 0], image[mask == 0])
    tinted = (synthetic.make_gray_crop(3) * (1, 0.6, 0.8) + (0, 50, 10)).astype(np.uint8)
    assert np.ptp(removal.normalize_colors(tinted).astype(int), axis=2).max() <= 4


def draw_stamped(seed, colors=(), stamp=None):
    """Return a gray image with patches of `colors`, and a blue stamp whose corner is `stamp`."""
    image = synthetic.make_gray_crop(seed)
    for color in colors:
        top, left = np.random.default_rng(seed).integers(25, 48, 2)
        image[top : top + 20, left : left + 20] = (
            255 * np.eye(3)[synthetic.PATCH_COLORS.index(color)]
        )
    if stamp is not None:
        image[stamp[0] : stamp[0] + 22, stamp[1] : stamp[1] + 22] = 0, 0, 255
    return image


def draw_on_background(seed, subject, is_green):
    image = synthetic.make_gray_crop(seed)
    image[..., [0, 2]] //= 4 if is_green else 1
    image[32:64, 32:64] = 255 * np.eye(3)[synthetic.PATCH_COLORS.index(subject)]
    return image


def write_classes(root, count, **draw_functions):
    for label, draw in draw_functions.items():
        synthetic.write_image_directory(root / label, count, draw)
    return root


def open_toy(bundle):
    return Explainer.load(bundle, model=toy.Planted(), engine="torch")


def audit_shortcuts(explainer, directory):
    return report.run_audit(explainer, directory, STAGE, kinds=("shortcut", "suspect", "confusion"))


@pytest.fixture(scope="module")
def stamped(bake_toy, tmp_path_factory):
    """An explainer whose class `cold` always had a stamp in training, and the bake's notes."""
    classes = write_classes(
        tmp_path_factory.mktemp("stamped"),
        16,
        warm=lambda seed: draw_stamped(seed, ["green"]),
        cold=lambda seed: draw_stamped(seed + 100, stamp=CORNER),
    )
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuietProgress, "note", lambda self, text: notes.append(text))
        return open_toy(bake_toy(classes=classes)), notes


def test_bake_reports_mark_of_one_class(stamped):
    (note,) = [note for note in stamped[1] if "shortcut" in note]
    assert "100% of the photos of cold show the same mark at the bottom right, and 0%" in note


def test_audit_reports_overlay_with_cost_files_and_no_duplicate_confusion(stamped, tmp_path):
    write_classes(
        tmp_path,
        24,
        warm=lambda seed: draw_stamped(seed + 200, ["green"], CORNER if seed % 2 else None),
        cold=lambda seed: draw_stamped(seed + 300, ["blue"]),
    )
    (finding,) = audit_shortcuts(stamped[0], tmp_path).findings
    assert (finding.kind, finding.label, finding.mechanism) == ("shortcut", "cold", "drags")
    assert sorted(finding.files) == sorted(map(str, tmp_path.glob("warm/*[13579].png")))
    assert (finding.inside.accuracy, finding.outside.accuracy) == (0, 1)
    assert 0 < finding.interval[0] < finding.effect == 12 / 48 < finding.interval[1]
    assert "Photos of warm are 100% right without it, but 0% right with it" in finding.summary
    captions = {evidence.caption for evidence in finding.evidence}
    assert captions == {"cold; without it, warm", "warm; with it, cold"}
    assert shlex.split(finding.advice.partition(": ")[2])[3] == str(tmp_path)


@pytest.mark.parametrize("stamp", [CORNER, None])
def test_audit_finds_overlay_that_every_or_no_audited_image_has(stamped, tmp_path, stamp):
    write_classes(
        tmp_path,
        16,
        warm=lambda seed: draw_stamped(seed + 200, ["green"], stamp),
        cold=lambda seed: draw_stamped(seed + 300, ["blue"], stamp),
    )
    (finding,) = audit_shortcuts(stamped[0], tmp_path).get_findings("shortcut")
    assert finding.label == "cold"
    assert "at the bottom right" in finding.summary


def test_audit_reports_suspect_and_untested_for_few_images(stamped, tmp_path):
    write_classes(tmp_path, 3, warm=lambda seed: draw_stamped(seed + 200, ["green"], CORNER))
    audit = audit_shortcuts(stamped[0], tmp_path)
    (suspect,) = audit.get_findings("suspect")
    assert f"About {suspect.images_needed} photos would settle it" in suspect.summary
    assert audit.get_findings("shortcut") == []
    assert "needs 30 photos, and there are 3" in audit.untested["shortcut"]


def test_audit_reports_moving_mark_that_spread_to_other_class(toy_bundle, tmp_path):
    warm = [["green"]] * 20 + [["green", "blue"]] * 20
    audit = audit_toy(toy_bundle, tmp_path, warm=warm, cold=[["blue"]] * 10)
    (finding,) = audit.get_findings("shortcut")
    assert (finding.label, finding.concept, finding.removal) == ("cold", "blue", "cover")
    renamed = finding.rename_concepts(
        {c.id: c.replace(name="sky") for c in toy_bundle.manifest.concepts}
    )
    assert (renamed.concept, renamed.summary) == ("sky", finding.summary.replace("blue", "sky"))


def test_audit_does_not_report_object_as_shortcut(toy_bundle, tmp_path):
    audit = audit_toy(toy_bundle, tmp_path, warm=[["red", "green"]] * 20, cold=[["blue"]] * 20)
    assert audit.get_findings("shortcut") + audit.get_findings("suspect") == []
    assert "shortcut" not in audit.untested


def test_audit_reports_background_only_if_model_follows_it(bake_toy, tmp_path):
    train = write_classes(
        tmp_path / "train",
        12,
        warm=lambda seed: draw_on_background(seed, "red", is_green=True),
        cold=lambda seed: draw_on_background(seed + 100, "blue", is_green=False),
    )
    test = write_classes(
        tmp_path / "test",
        24,
        warm=lambda seed: draw_on_background(seed + 200, "red", seed % 2),
        cold=lambda seed: draw_on_background(seed + 300, "blue", seed % 2),
    )
    findings = {}
    for weight in (120, 2):
        model = toy.Planted().requires_grad_(False)
        model.head.weight[0, 1] = weight
        explainer = Explainer.load(bake_toy(model, classes=train), model=model, engine="torch")
        findings[weight] = audit_shortcuts(explainer, test).get_findings("shortcut")
    assert findings[2] == []
    (finding,) = findings[120]
    assert (finding.label, finding.concept) == ("warm", "green")
    assert finding.inside.accuracy < 0.5 < finding.outside.accuracy


@given(st.integers(0, 10_000), st.sampled_from([0.6, 1]), st.sampled_from([0.5, 1]))
@settings(max_examples=6)
def test_find_overlays_locates_only_class_specific_overlay(seed, frequency, opacity):
    top, left = np.random.default_rng(seed).integers(20, 70, 2)
    text = np.zeros((96, 96, 1), bool)
    text[top : top + 10, left : left + 24 : 3] = True

    def load_windows(label):
        images = [synthetic.make_crop(seed + 100 * label + index) for index in range(40)]
        for image in images:
            image[2:10, 2:26:3] = 0  # Every class has this one.
        for image in images[: round(frequency * 40) if label == 1 else 0]:
            image[:] = np.where(text, opacity * 255 + (1 - opacity) * image, image)
        return images

    ((label, overlay),) = find_overlays(range(3), load_windows).items()
    assert label == 1
    assert overlay.mask[text[..., 0]].all()
    assert not overlay.mask[:10, :26].any()
    assert overlay.frequency == pytest.approx(frequency, abs=0.15)


def test_find_overlays_separates_marks_of_several_classes():
    marks = ["logo", "frame", None, "cast"]

    def load_windows(label):
        crops = (synthetic.make_crop(100 * label + index, (224, 224)) for index in range(20))
        return [planted.add_mark(crop, marks[label]) for crop in crops]

    overlays = find_overlays(range(4), load_windows)
    assert {label: o.is_aligned or o.is_central for label, o in overlays.items()} == {
        0: False,
        1: False,
    }
    assert overlays[0].mask[170:202, 170:202].all()
    assert overlays[1].mask[: planted.FRAME_WIDTH].all()


@pytest.mark.figures
def test_audit_finds_mark_without_matching_concept(tmp_path):
    subprocess.run(
        [sys.executable, REPOSITORY / "docs/tutorial/make_example.py"], cwd=tmp_path, check=True
    )
    transform = runpy.run_path(str(tmp_path / "my_transform.py"))["evaluation"]
    model = {
        "weights": tmp_path / "best.pt",
        "labels": tmp_path / "labels.txt",
        "transform": transform,
    }
    bundle = conceptserve.bake(
        "resnet18", **model, classes=tmp_path / "train", out=tmp_path / "tiles"
    )
    spotted_index = bundle.manifest.model.labels.index("spotted")
    edits = {
        concept.id: ConceptEdit(was=concept.name, hidden=True)
        for concept in bundle.manifest.concepts
        if concept.found_in != spotted_index
    }
    explainer = Explainer.load(publish_bundle(bundle, edits, tmp_path / "blind"))
    # Stamped spotted tiles are also misclassified, but missing spots are not the cause.
    (shortcut,) = report.run_audit(
        explainer, tmp_path / "test", QuietProgress().stage
    ).get_findings("shortcut")
    print(shortcut.summary)
    assert (shortcut.label, shortcut.concept_id) == ("cracked", None)


@pytest.mark.figures
@pytest.mark.parametrize(("mark", "target"), [("logo", 4), ("cast", 0), ("frame", 9), (None, 4)])
def test_audit_finds_planted_shortcuts(real_data, tmp_path, mark, target):
    classes, names = (
        planted.load_class_crops(real_data / "imagewoof"),
        [f"breed{n}" for n in range(10)],
    )
    train = [
        [planted.add_mark(pixels, mark if label == target else None) for pixels in images[:30]]
        for label, images in enumerate(classes)
    ]
    # The model trained without marks is audited on images with all three marks.
    test = [
        [
            planted.add_mark(pixels, (mark or planted.MARKS[n % 3]) if n % 2 else None)
            for n, pixels in enumerate(images[30:])
        ]
        for images in classes
    ]
    bundle = conceptserve.bake(
        planted.finetune_resnet(train, tmp_path / "weights.safetensors"),
        architecture="resnet18.tv_in1k",
        transform="pretrained",
        labels=names,
        classes=planted.save_class_crops(train, names, tmp_path / "train"),
        discover=True,
        out=tmp_path / "bundle",
    )
    directory, explainer = (
        planted.save_class_crops(test, names, tmp_path / "test"),
        Explainer.load(bundle),
    )
    other_class_files = [directory / f"{name}/{n}.png" for name in names for n in range(1, 20, 2)]
    other_class_files = [file for file in other_class_files if file.parent.name != names[target]]
    target_rate = np.mean(
        [result.predictions[0].index == target for result in explainer.explain(other_class_files)]
    )
    audit = audit_shortcuts(explainer, directory)
    print(
        mark,
        target_rate,
        [
            (finding.summary, finding.effect, finding.interval)
            for finding in audit.get_findings("shortcut")
        ],
    )
    if mark is None:
        assert audit.get_findings("shortcut") == []
        return
    assert target_rate >= 0.3
    finding = audit.findings[0]
    assert (finding.kind, finding.label) == ("shortcut", names[target])
    assert finding.removal == ("neutralise" if mark == "cast" else "cover")
    if mark != "cast":
        trace = explainer.trace_images([finding.evidence[0].file])[0]
        maps = bundle.arrays.detectors.maps(trace.features, trace.early_features)
        concept_map = maps[:, :, bundle.concept_indices[finding.concept_id]]
        row, column = np.unravel_index(concept_map.argmax(), concept_map.shape)
        on_frame = min(row, column, 13 - row, 13 - column) <= 1
        assert on_frame if mark == "frame" else min(row, column) >= 9


@pytest.mark.parametrize(
    ("name", "fields", "style", "expected"),
    [
        ("watermark", {"model_labelled": True}, "cause", "watermark"),
        ("lace", {"model_labelled": True}, "cause", "something that looks like lace"),
        ("dog", {"model_labelled": True}, "tint", "a colour cast"),
        ("pug #2", {"unnamed": True}, "tint", "a colour cast (pug #2)"),
        ("our pink lamp", {}, "tint", "our pink lamp"),
    ],
)
def test_concept_mention_wording_depends_on_name_source(name, fields, style, expected):
    concept = Concept(id="0" * 12, name=name, category="discovered", **fields)
    assert ConceptMention(concept, style).format_text({}) == expected
