"""The figures in docs/accuracy.md for shortcuts, on public datasets."""

import numpy as np
import pytest

import conceptserve
import planted
import synthetic
import waterbirds_audit
from conceptserve import Explainer
from conceptserve.analysis.audit.report import run_audit
from conceptserve.core.progress import QuietProgress
from conceptserve.images.files import list_subdirectories
from conceptserve.images.preprocessing.config import Preprocessing

pytestmark = [pytest.mark.figures, pytest.mark.timeout(3600)]
SQUASH = Preprocessing(size=planted.IMAGE_SIZE)


def bake_head(classes, names, root, seed=0, **settings):
    """Train a head on `classes`, which has a list of images for each of `names`, and bake it."""
    weights = root / "weights.safetensors"
    planted.finetune_resnet(classes, weights, epochs=40, seed=seed, last_stage=False)
    bundle = conceptserve.bake(
        weights,
        architecture="resnet18.tv_in1k",
        preprocessing=SQUASH.model_dump(),
        labels=names,
        classes=write_images(classes, names, root / "train"),
        seed=seed,
        out=root / "bundle",
        **settings,
    )
    return Explainer.load(bundle, precision="float32")


def write_images(classes, names, root):
    for name, images in zip(names, classes, strict=True):
        for index, pixels in enumerate(images):
            synthetic.save_image(pixels, root / name / f"{index}.png")
    return root


def read_classes(directory):
    names = [path.name for path in list_subdirectories(directory)]
    return planted.load_class_crops(directory, SQUASH), names


def find_shortcuts(explainer, directory):
    audit = run_audit(explainer, directory, QuietProgress().stage, kinds=("shortcut", "suspect"))
    print(*(finding.summary for finding in audit.findings), sep="\n")
    assert "shortcut" not in audit.untested
    return audit.get_findings("shortcut")


@pytest.mark.parametrize("architecture", waterbirds_audit.BACKBONES)
def test_audit_names_waterbirds_background(real_data, tmp_path_factory, architecture):
    first, *_ = waterbirds_audit.audit_waterbirds(
        architecture, real_data, tmp_path_factory.getbasetemp()
    ).findings
    assert first.kind == "shortcut"
    assert first.concept in ("sea", "lake", "waves", "water", "forest", "tree", "bamboo")
    assert first.inside.accuracy < first.outside.accuracy - 0.2


def test_audit_passes_head_trained_on_equal_groups(real_data, tmp_path):
    explainer = bake_head(*read_classes(real_data / "waterbirds/val"), tmp_path)
    assert find_shortcuts(explainer, real_data / "waterbirds/test") == []


@pytest.mark.parametrize("dataset", ["imagenette", "grocery"])
def test_audit_passes_clean_head(real_data, tmp_path, dataset):
    explainer = bake_head(*read_classes(real_data / dataset / "train"), tmp_path)
    assert find_shortcuts(explainer, real_data / dataset / "test") == []


@pytest.mark.parametrize(
    ("mark", "target"), [("watermark", 3), ("ruler", 1), ("code", 5), (None, 0)]
)
def test_audit_finds_mark_that_moves_few_predictions(real_data, tmp_path, mark, target):
    classes, names = read_classes(real_data / "scenes")
    train, test = [images[:35] for images in classes], [images[35:] for images in classes]
    train[target] = [planted.add_mark(pixels, mark, n) for n, pixels in enumerate(train[target])]
    explainer = bake_head(train, names, tmp_path, discover=True, discovery={"names": False})

    def is_target(pixels):
        return explainer.explain(pixels, explain=False).predictions[0].index == target

    # Mark images in a random order, until 5% of the 150 predictions have moved.
    moved_count = 0
    for position in np.random.default_rng(0).permutation(150).tolist():
        label, index = divmod(position, 25)
        marked = planted.add_mark(test[label][index], mark, 100 + position)
        moved_count += is_target(marked) and not is_target(test[label][index])
        test[label][index] = marked
        if moved_count == 8:
            break
    findings = find_shortcuts(explainer, write_images(test, names, tmp_path / "test"))
    assert [finding.label for finding in findings] == ([names[target]] if mark else [])
